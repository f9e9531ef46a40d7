/* Turns the user's ops into primitives, and holds each result against what the model declares. */
#include "graph/ops/compose.h"

typedef struct {
    const Op *row;
    bool is_needed, is_done;
    int next_input; /* those before it have values */
} OpState;

typedef struct {
    Graph *g;
    Pool *scratch;
    const Model *model;
    const ModelOp **writers; /* by tensor */
    Value *values;           /* by tensor */
    OpState *states;         /* by op */
    const ModelOp **unvisited;
    int n_unvisited;
} Expansion;

static OpState *state_of(const Expansion *e, const ModelOp *op) { return &e->states[op - e->model->ops]; }
static bool is_if(const ModelOp *op) { return op->opset && !strcmp(op->kind, "If"); }

/* ---- What is needed, and whether it is supported ---- */

static void need_op(Expansion *e, const ModelOp *op) {
    if (!op || state_of(e, op)->is_needed) return;
    state_of(e, op)->is_needed = true;
    e->unvisited[e->n_unvisited++] = op;
}

static void need_tensor(Expansion *e, const ModelTensor *t) { need_op(e, t ? e->writers[t->index] : NULL); }

/* Names each kind once, with its count and its first op. */
_Noreturn static void refuse_unsupported(const Expansion *e) {
    typedef struct {
        const ModelOp *first;
        int count;
        UT_hash_handle hh;
    } Kind;
    Pool *pool = e->scratch;
    Kind *kinds = NULL, *kind;
    EACH_OP (op, e->model) {
        if (!state_of(e, op)->is_needed || state_of(e, op)->row) continue;
        HASH_FIND_STR(kinds, op->kind, kind);
        if (!kind) {
            kind = pool_copy(pool, &(Kind){op}, 1, sizeof *kind);
            HASH_ADD_KEYPTR(hh, kinds, op->kind, strlen(op->kind), kind);
        }
        kind->count++;
    }
    const char *list = "";
    for (kind = kinds; kind && strlen(list) < sizeof(snug_error); kind = kind->hh.next) {
        const ModelOp *op = kind->first;
        const char *name = op->name && *op->name ? op->name : op->id, *where = "";
        /* With many kinds, their names alone fill a message. */
        if (name && HASH_COUNT(kinds) <= 8)
            where = kind->count > 1 ? pool_printf(pool, " ('%.50s' and %d more)", name, kind->count - 1)
                                    : pool_printf(pool, " ('%.50s')", name);
        list = pool_printf(pool, "%s%s%s%s", list, *list ? ", " : "", op->kind, where);
    }
    set_place(pool, e->model->path);
    fail(pool, SNUG_UNSUPPORTED, "unsupported op%s: %s", HASH_COUNT(kinds) > 1 ? "s" : "", list);
}

/* Follows the newly needed ops back to the inputs. Which branch of an If is needed shows only later. */
static void spread_needs(Expansion *e) {
    bool is_supported = true;
    while (e->n_unvisited) {
        const ModelOp *op = e->unvisited[--e->n_unvisited];
        is_supported &= state_of(e, op)->row != NULL;
        for (int i = 0; i < (is_if(op) ? 1 : op->n_inputs); i++) need_tensor(e, op->inputs[i]);
    }
    if (!is_supported) refuse_unsupported(e);
}

static void check_ops(Expansion *e) {
    EACH_OP (op, e->model) {
        if (op->opset > NEWEST_OPSET)
            fail(e->scratch, SNUG_UNSUPPORTED, "opset %d is newer than %d, the newest supported", op->opset,
                 NEWEST_OPSET);
        const Op *row = state_of(e, op)->row = find_row(op);
        if (!row) continue;
        set_place(e->scratch, op_place(e->scratch, e->model, op));
        check_op(e->scratch, row, op);
        set_place(e->scratch, e->model->path);
    }
}

/* ---- Tensors ---- */

static void add_inputs(Expansion *e) {
    int count;
    ModelTensor **inputs = model_inputs(e->scratch, e->model, &count);
    for (int i = 0; i < count; i++) {
        snug_tensor input = complete_input(e->scratch, e->model, inputs[i]);
        e->values[inputs[i]->index] = add_input(e->g, &input);
    }
}

static Value value_of(Expansion *e, const ModelTensor *t) {
    if (t->data && !e->values[t->index]) e->values[t->index] = literal(e->g, t);
    return e->values[t->index];
}

static void define(Expansion *e, const ModelTensor *t, Value x) {
    Graph *g = e->g;
    const snug_tensor *declared = &t->tensor;
    REQUIRE(g, x, "with these inputs and attributes it has no result to put in '%s'", declared->name);
    REQUIRE(g, !declared->dtype || declared->dtype == x->dtype, "its result '%s' is %s, but is declared as %s",
            declared->name, type_of(x), dtypes[declared->dtype].name);
    REQUIRE(g, fits_declaration(&x->shape, declared), "its result '%s' has shape %s, but is declared with %s",
            declared->name, shape_of(g, x), declared_shape_text(g->pool, declared));
    give_name(x, pool_text(g->pool, declared->name));
    e->values[t->index] = x;
}

/* ---- Ops ---- */

static bool is_mixed(const Call *call) { return call->row->traits & (is_onnx(call) ? MIXED : MIXED | MIXED_IN_ONEDNN); }

/* Returns the type that the op's float results have unless they are declared otherwise. */
static Dtype widen_inputs(Graph *g, const Call *call) {
    REQUIRE(g, call->in[0], "its first input is missing");
    Dtype first = call->in[0]->dtype;
    REQUIRE(g, is_float(first) || call->row->traits & INTEGERS, "input '%s' is %s, not a float type",
            call->op->inputs[0]->tensor.name, dtypes[first].name);
    for (int i = 0; i < call->op->n_inputs; i++) {
        Value x = call->in[i];
        if (!x || !is_float(x->dtype)) continue;
        REQUIRE(g, x->dtype == first || is_mixed(call), "input '%s' is %s, but input '%s' is %s",
                call->op->inputs[i]->tensor.name, type_of(x), call->op->inputs[0]->tensor.name, dtypes[first].name);
        call->in[i] = cast(g, x, wide_float(is_float(first) ? first : x->dtype));
    }
    return is_float(first) ? first : SNUG_F32;
}

/* The type of a mixed op's further results: f32 for statistics. ONNX's others carry on a state, which is a last input.
 */
static Dtype state_dtype(const Call *call) {
    for (int i = call->op->n_inputs; is_onnx(call) && !find_spec(call->row, "stash_type") && i--;)
        if (call->in[i] && is_float(call->in[i]->dtype)) return call->in[i]->dtype;
    return SNUG_F32;
}

static Value round_result(Graph *g, const Call *call, int index, Dtype usual, Dtype state) {
    Value x = call->out[index];
    if (!x || !is_float(x->dtype)) return x;
    if (!is_mixed(call)) return cast(g, x, usual);
    Dtype declared = call->op->outputs[index]->tensor.dtype;
    return cast(g, x, is_float(declared) ? declared : index ? state : usual);
}

static void expand_op(Expansion *e, const ModelOp *op) {
    Graph *g = e->g;
    Value *operands = NEW(e->scratch, Value, (int64_t)op->n_inputs + op->n_outputs + 2 * MAX_NAMED_OPERANDS);
    Call call = {g->pool, state_of(e, op)->row, op, operands, operands + op->n_inputs + MAX_NAMED_OPERANDS};
    g->origin = pool_text(g->pool, op->name && *op->name ? op->name : op->kind);
    for (int i = 0; i < op->n_inputs; i++) call.in[i] = op->inputs[i] ? value_of(e, op->inputs[i]) : NULL;

    bool as_given = call.row->traits & ANY_TYPE;
    Dtype state = state_dtype(&call), usual = as_given ? SNUG_UNDEFINED : widen_inputs(g, &call);
    call.out[0] = call.row->expand(g, &call);
    for (int i = 0; i < op->n_outputs; i++)
        if (op->outputs[i]) define(e, op->outputs[i], as_given ? call.out[i] : round_result(g, &call, i, usual, state));
}

/* An op that has to be expanded before `op` can be, or NULL. */
static const ModelOp *next_dependency(Expansion *e, const ModelOp *op) {
    OpState *state = state_of(e, op);
    for (; state->next_input < op->n_inputs; state->next_input++) {
        const ModelTensor *t = op->inputs[state->next_input];
        if (!t || !e->writers[t->index] || e->values[t->index]) continue;
        if (is_if(op) && state->next_input) {
            Call call = {e->g->pool, state->row, op, (Value[]){value_of(e, op->inputs[0])}};
            int first = taken_branch(e->g, &call);
            if (state->next_input < first || state->next_input >= first + op->n_outputs) continue;
            for (int i = 0; i < op->n_outputs; i++) need_tensor(e, op->inputs[first + i]);
            spread_needs(e);
        }
        return e->writers[t->index];
    }
    return NULL;
}

/* In sorted order, an op has to wait for others only if it is an If. */
static void expand_needed(Expansion *e, const ModelOp *const *sorted) {
    const ModelOp **stack = NEW(e->scratch, const ModelOp *, e->model->n_ops);
    for (int i = 0, depth = 0; i < e->model->n_ops; i++) {
        const OpState *state = state_of(e, sorted[i]);
        if (state->is_needed && !state->is_done) stack[depth++] = sorted[i];
        while (depth) {
            const ModelOp *op = stack[depth - 1];
            set_place(e->scratch, op_place(e->scratch, e->model, op));
            const ModelOp *dependency = next_dependency(e, op);
            if (dependency) {
                stack[depth++] = dependency;
                continue;
            }
            expand_op(e, op);
            state_of(e, op)->is_done = true;
            depth--;
        }
    }
    set_place(e->scratch, e->model->path);
    e->g->origin = NULL;
}

static Expansion expand_model(Pool *pool, Pool *scratch, const Model *model) {
    const char *place = set_place(pool, model->path);
    Expansion e = {
        .g = graph_create(pool),
        .scratch = scratch,
        .model = model,
        .writers = find_writers(scratch, model),
        .values = NEW(scratch, Value, model->n_tensors),
        .states = NEW(scratch, OpState, model->n_ops),
        .unvisited = NEW(scratch, const ModelOp *, model->n_ops),
    };
    const ModelOp **sorted = sorted_ops(scratch, model, e.writers);
    check_ops(&e);

    int n_outputs;
    ModelTensor **outputs = model_outputs(scratch, model, &n_outputs);
    for (int i = 0; i < n_outputs; i++) need_tensor(&e, outputs[i]);
    EACH_OP (op, model)
        if (!op->n_outputs && !is_end(op)) need_op(&e, op); /* it can only be there for a side effect */
    spread_needs(&e);
    REQUIRE(e.g, n_outputs, "the graph has no outputs");

    add_inputs(&e);
    expand_needed(&e, sorted);
    for (int i = 0; i < n_outputs; i++) add_output(e.g, &outputs[i]->tensor, value_of(&e, outputs[i]));
    set_place(pool, place);
    return e;
}

Graph *expand(Pool *pool, const Model *model) {
    Pool *scratch = pool_child(pool);
    Graph *g = expand_model(pool, scratch, model).g;
    pool_free(scratch);
    sweep(g);
    return g;
}

const Value *infer_tensors(Pool *pool, const Model *model) { return expand_model(pool, pool, model).values; }
