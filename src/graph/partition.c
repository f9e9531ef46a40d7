/* Each op gets a stage: even if it is supported, odd if not, and the earliest that its inputs allow. The supported ops
 * of a stage form one partition. No split has fewer, since a path through the graph visits each of the odd stages. */
#include "graph/partition.h"

#include <limits.h>

#include "graph/ops/op.h"

typedef struct {
    bool is_needed, is_constant;
    int stage;
    int first_reader; /* the earliest stage that reads one of its results */
    int part;
} Placement;

typedef struct {
    Pool *pool;
    const Model *model;
    const ModelOp **writers, **sorted;
    Placement *placements; /* by op */
    bool *is_exported;     /* by tensor: whether it is needed outside its writer's partition */
    int *listed_in;        /* by tensor: the last partition that took it as an input, plus one */
} Split;

static Placement *placement(const Split *s, const ModelOp *op) {
    return op ? &s->placements[op - s->model->ops] : NULL;
}
static Placement *writer_of(const Split *s, const ModelTensor *t) {
    return t ? placement(s, s->writers[t->index]) : NULL;
}

/* ---- Stages ---- */

static void find_earliest_stages(const Split *s) {
    for (int at = 0; at < s->model->n_ops; at++) {
        const ModelOp *op = s->sorted[at];
        Placement *p = placement(s, op);
        bool is_supported = find_row(op);
        *p = (Placement){!op->n_outputs && !is_end(op), is_supported, !is_supported, INT_MAX};
        for (int i = 0; i < op->n_inputs; i++) {
            const ModelTensor *t = op->inputs[i];
            const Placement *writer = writer_of(s, t);
            p->is_constant &= writer ? writer->is_constant : !t || t->data || t->tensor.constant;
            if (writer) p->stage = (int)max64(p->stage, round_up(writer->stage, 2) + !is_supported);
        }
    }
}

/* What follows from constants alone moves to its first reader, which can then fold it or fuse it. */
static void find_needs(const Split *s) {
    int n_outputs;
    ModelTensor **outputs = model_outputs(s->pool, s->model, &n_outputs);
    for (int i = 0; i < n_outputs; i++) {
        s->is_exported[outputs[i]->index] = true;
        if (writer_of(s, outputs[i])) writer_of(s, outputs[i])->is_needed = true;
    }
    for (int at = s->model->n_ops - 1; at >= 0; at--) {
        const ModelOp *op = s->sorted[at];
        Placement *p = placement(s, op);
        if (p->is_constant && p->first_reader != INT_MAX) p->stage = (int)round_down(p->first_reader, 2);
        for (int i = 0; p->is_needed && i < op->n_inputs; i++) {
            Placement *writer = writer_of(s, op->inputs[i]);
            if (!writer) continue;
            writer->is_needed = true;
            writer->first_reader = (int)min64(writer->first_reader, p->stage);
        }
    }
}

/* Numbers the partitions in the order of their stages, and returns how many there are. */
static int number_parts(const Split *s) {
    int n_stages = 2 * s->model->n_ops + 1, *next_part = NEW(s->pool, int, n_stages + 1);
    EACH_OP (op, s->model) {
        const Placement *p = placement(s, op);
        if (p->is_needed) next_part[p->stage + 1] = p->stage % 2 ? next_part[p->stage + 1] + 1 : 1;
    }
    for (int stage = 0; stage < n_stages; stage++) next_part[stage + 1] += next_part[stage];
    EACH_OP (op, s->model) {
        Placement *p = placement(s, op);
        if (p->is_needed) p->part = p->stage % 2 ? next_part[p->stage]++ : next_part[p->stage];
    }
    return next_part[n_stages];
}

static void find_exports(const Split *s) {
    EACH_OP (op, s->model)
        for (int i = 0; placement(s, op)->is_needed && i < op->n_inputs; i++) {
            const Placement *writer = writer_of(s, op->inputs[i]);
            if (writer && writer->part != placement(s, op)->part) s->is_exported[op->inputs[i]->index] = true;
        }
}

/* ---- Describing a partition ---- */

static const char **names_of(Pool *pool, ModelTensor *const *tensors, int count) {
    const char **names = NEW(pool, const char *, count);
    for (int i = 0; i < count; i++) names[i] = tensors[i] ? tensors[i]->tensor.name : NULL;
    return names;
}

static snug_op public_op(Pool *pool, const ModelOp *op) {
    snug_attr *attrs = NEW(pool, snug_attr, op->n_attrs);
    for (int i = 0; i < op->n_attrs; i++) attrs[i] = op->attrs[i].attr;
    return (snug_op){op->kind,
                     op->name,
                     names_of(pool, op->inputs, op->n_inputs),
                     names_of(pool, op->outputs, op->n_outputs),
                     attrs,
                     op->n_inputs,
                     op->n_outputs,
                     op->n_attrs,
                     op->opset};
}

/* Whatever it was derived from, a result that crosses a border has a new value on each run. */
static snug_tensor description(const Split *s, const ModelTensor *t) {
    snug_tensor tensor = writer_of(s, t) ? t->tensor : resolved_input(s->model, t);
    tensor.constant &= !writer_of(s, t);
    return tensor;
}

static void list_ports(const Split *s, snug_partition *part, int number) {
    snug_tensor *inputs = NULL, *outputs = NULL;
    const void **values = NULL;
    int n_values = 0;
    for (size_t at = 0; at < part->n_ops; at++) {
        const ModelOp *op = &s->model->ops[part->op_indices[at]];
        for (int i = 0; i < op->n_inputs; i++) {
            const ModelTensor *t = op->inputs[i];
            const Placement *writer = writer_of(s, t);
            if (!t || (writer && writer->part == number) || (t->data && part->supported) ||
                s->listed_in[t->index] == number + 1)
                continue;
            s->listed_in[t->index] = number + 1;
            APPEND(s->pool, inputs, part->n_inputs, description(s, t));
            APPEND(s->pool, values, n_values, t->data);
        }
        for (int i = 0; i < op->n_outputs; i++)
            if (op->outputs[i] && (s->is_exported[op->outputs[i]->index] || !part->supported))
                APPEND(s->pool, outputs, part->n_outputs, description(s, op->outputs[i]));
    }
    part->inputs = inputs;
    part->input_values = values;
    part->outputs = outputs;
}

static ModelTensor **adopt_tensors(const Split *s, Model *part, ModelTensor *const *tensors, int count) {
    ModelTensor **own = NEW(part->pool, ModelTensor *, count);
    for (int i = 0; i < count; i++) {
        if (!tensors[i]) continue;
        own[i] = model_tensor(part, tensors[i]->tensor.name);
        own[i]->tensor = description(s, tensors[i]);
        own[i]->data = tensors[i]->data;
        memcpy(own[i]->symbols, tensors[i]->symbols, sizeof own[i]->symbols);
    }
    return own;
}

/* Its tensors are mentioned in the order in which list_ports() meets them, so its programs' ports have that order. */
static Model *model_of(const Split *s, const snug_partition *part) {
    Pool *pool = pool_child(s->pool);
    Model *model = NEW(pool, Model, 1);
    *model = (Model){pool, s->model->path, s->model->serial, .files = s->model->files, .n_files = s->model->n_files};
    for (size_t at = 0; at < part->n_ops; at++) {
        ModelOp op = s->model->ops[part->op_indices[at]];
        op.inputs = adopt_tensors(s, model, op.inputs, op.n_inputs);
        op.outputs = adopt_tensors(s, model, op.outputs, op.n_outputs);
        APPEND(pool, model->ops, model->n_ops, op);
    }
    EACH_OP (op, model)
        for (int i = 0; i < op->n_outputs; i++) {
            ModelTensor *result = op->outputs[i];
            if (result && s->is_exported[find_tensor(s->model, result->tensor.name)->index]) mark_output(model, result);
        }
    return model;
}

snug_partition *partition_model(Pool *pool, const Model *model, size_t *count) {
    Split s = {pool,
               model,
               find_writers(pool, model),
               .placements = NEW(pool, Placement, model->n_ops),
               .is_exported = NEW(pool, bool, model->n_tensors),
               .listed_in = NEW(pool, int, model->n_tensors)};
    s.sorted = sorted_ops(pool, model, s.writers);
    find_earliest_stages(&s);
    find_needs(&s);
    int n_parts = number_parts(&s);
    find_exports(&s);

    snug_partition *parts = NEW(pool, snug_partition, n_parts);
    size_t **members = NEW(pool, size_t *, n_parts);
    for (int at = 0; at < model->n_ops; at++) {
        const Placement *p = placement(&s, s.sorted[at]);
        if (!p->is_needed) continue;
        parts[p->part].supported = p->stage % 2 == 0;
        APPEND(pool, members[p->part], parts[p->part].n_ops, s.sorted[at] - model->ops);
    }
    for (int number = 0; number < n_parts; number++) {
        snug_partition *part = &parts[number];
        snug_op *ops = NEW(pool, snug_op, part->n_ops);
        for (size_t at = 0; at < part->n_ops; at++) ops[at] = public_op(pool, &model->ops[members[number][at]]);
        part->ops = ops;
        part->op_indices = members[number];
        list_ports(&s, part, number);
        if (part->supported) part->graph = model_of(&s, part);
    }
    *count = n_parts;
    return parts;
}
