/* Finds an op's row, and checks the op against it. */
#include <strings.h>

#include "graph/ops/op.h"

extern const Op arithmetic_ops[], activation_ops[], product_ops[], convolution_ops[], pooling_ops[], norm_ops[],
    reduction_ops[], reshaping_ops[], slicing_ops[], indexing_ops[], source_ops[], resize_ops[], conversion_ops[],
    quantized_ops[], attention_ops[], recurrent_ops[], sampling_ops[], signal_ops[], training_ops[];

const Family families[] = {
    {"Arithmetic and logic", arithmetic_ops},
    {"Activations", activation_ops},
    {"Matrix products", product_ops},
    {"Convolution", convolution_ops},
    {"Pooling", pooling_ops},
    {"Normalisation", norm_ops},
    {"Reduction", reduction_ops},
    {"Reshaping", reshaping_ops},
    {"Slicing and joining", slicing_ops},
    {"Indexing", indexing_ops},
    {"Constants and shapes", source_ops},
    {"Resizing", resize_ops},
    {"Conversion and quantisation", conversion_ops},
    {"Quantised ops", quantized_ops},
    {"Sampling", sampling_ops},
    {"Attention", attention_ops},
    {"Recurrent layers", recurrent_ops},
    {"Signals", signal_ops},
    {"Dropout and losses", training_ops},
    {0},
};

const Op *find_row(const ModelOp *op) {
    for (const Family *family = families; family->title; family++)
        for (const Op *row = family->rows; row->inputs; row++) {
            const char *kind = op->opset ? row->onnx : row->onednn;
            if (kind && *kind == *op->kind && !strcmp(kind, op->kind)) return row;
        }
    return NULL;
}

const AttrSpec *find_spec(const Op *row, const char *name) {
    for (const AttrSpec *spec = row->attrs; spec && spec->name; spec++)
        if (!strcmp(spec->name, name)) return spec;
    return NULL;
}

Operand nth_operand(const char *operands, int index) {
    for (const char *at = operands ? operands : "y"; *at; at += strspn(at, " "), index--) {
        size_t size = strcspn(at, " ");
        Operand operand = {at, (int)strcspn(at, " !?*"), memchr(at, '!', size), memchr(at, '?', size),
                           memchr(at, '*', size)};
        if (index == 0 || operand.repeats) return operand;
        at += size;
    }
    return (Operand){0};
}

static void check_operands(Pool *pool, const char *side, const char *names, ModelTensor *const *given, int count) {
    for (int i = 0;; i++) {
        Operand operand = nth_operand(names, i);
        bool is_done = !operand.length || (operand.repeats && i && nth_operand(names, i - 1).repeats);
        if (i >= count && is_done) return;
        if (!operand.length) fail(pool, SNUG_INVALID, "it has %d %ss, but takes at most %d", count, side, i);
        if (!operand.is_optional && (i >= count || !given[i]))
            fail(pool, SNUG_INVALID, "%s %d (%.*s) is missing", side, i, operand.length, operand.name);
    }
}

/* -1 if it is not among them. */
static int choice_index(const char *choices, const char *text) {
    for (int index = 0; *choices; index++, choices += *choices == '|') {
        size_t size = strcspn(choices, "|");
        if (strlen(text) == size && !strncasecmp(choices, text, size)) return index;
        choices += size;
    }
    return -1;
}

int attr_choice(const Call *call, const char *name) {
    const ModelAttr *given = find_attr(call, name);
    return given ? choice_index(find_spec(call->row, name)->choices, given->attr.string) : 0;
}

bool attr_is(const Call *call, const char *name, const char *choice) {
    const AttrSpec *spec = find_spec(call->row, name);
    return spec && attr_choice(call, name) == choice_index(spec->choices, choice);
}

static void check_attr(Pool *pool, const AttrSpec *spec, const ModelAttr *given) {
    static const struct {
        const char *text;
        snug_attr_type type;
        bool is_single;
    } kinds[] = {
        [FLAG] = {"a flag", SNUG_ATTR_INTS, true},
        [INT] = {"an integer", SNUG_ATTR_INTS, true},
        [INTS] = {"a list of integers", SNUG_ATTR_INTS},
        [FLOAT] = {"a float", SNUG_ATTR_FLOATS, true},
        [FLOATS] = {"a list of floats", SNUG_ATTR_FLOATS},
        [TEXT] = {"a string", SNUG_ATTR_STRING},
        [TENSOR] = {"a tensor"},
    };
    const snug_attr *attr = &given->attr;
    bool fits = given->tensor ? spec->kind == TENSOR
                              : spec->kind != TENSOR && attr->type == kinds[spec->kind].type &&
                                    (attr->count == 1 || !kinds[spec->kind].is_single);
    if (!fits) fail(pool, SNUG_INVALID, "attribute '%s' must be %s", attr->name, kinds[spec->kind].text);
    if (spec->choices && choice_index(spec->choices, attr->string) < 0)
        fail(pool, SNUG_INVALID, "attribute '%s' is '%s', not one of %s", attr->name, attr->string, spec->choices);
}

void check_op(Pool *pool, const Op *row, const ModelOp *op) {
    const Call call = {pool, row, op};
    check_operands(pool, "input", row->inputs, op->inputs, op->n_inputs);
    check_operands(pool, "output", row->outputs, op->outputs, op->n_outputs);
    for (const ModelAttr *given = op->attrs; given && given < op->attrs + op->n_attrs; given++) {
        const char *name = given->attr.name;
        const AttrSpec *spec = find_spec(row, name);
        /* oneDNN adds these two to every op of a graph that it has partitioned. */
        if (!spec && !op->opset && choice_index("partition_id|backend", name) >= 0) continue;
        if (!spec) fail(pool, SNUG_INVALID, "attribute '%s' is unknown", name);
        if (find_attr(&call, name) != given) fail(pool, SNUG_INVALID, "attribute '%s' is given twice", name);
        check_attr(pool, spec, given);
    }
    for (const AttrSpec *spec = row->attrs; spec && spec->name; spec++)
        if (spec->required && !find_attr(&call, spec->name))
            fail(pool, SNUG_INVALID, "attribute '%s' is missing", spec->name);
}
