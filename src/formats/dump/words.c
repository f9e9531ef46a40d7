#include "formats/dump/survey.h"
#include "formats/json_text.h"

const char *node_ops(Pool *pool, const Node *node) { return node->origin ? as_utf8(pool, node->origin) : ""; }

const char *node_label(Pool *pool, const Node *node) {
    if (node->name) return as_utf8(pool, node->name);
    return pool_printf(pool, "%s%s(%s)", node_ops(pool, node), node->origin ? " " : "", prim_name(node->prim));
}

const char *type_text(Pool *pool, const Node *node) {
    return pool_printf(pool, "%s %s", dtypes[node->dtype].name, shape_text(pool, &node->shape));
}

static const char *taps_text(Pool *pool, const Taps *taps, int rank) {
    Shape size = {rank}, stride = {rank};
    for (int axis = 0; axis < rank; axis++) size.dim[axis] = taps[axis].size, stride.dim[axis] = taps[axis].stride;
    const char *text = shape_text(pool, &size);
    return volume(&stride) > 1 ? pool_printf(pool, "%s stride %s", text, shape_text(pool, &stride)) : text;
}

const char *primitive_text(Pool *pool, const Node *node) {
    static const char *const folds[] = {"sum", "product", "max", "min", "argmax", "replace"};
    static const char *const norms[] = {"softmax", "log-softmax", "layer norm", "RMS norm"};
    static const char *const directions[] = {"", " backward data", " backward weights"};
    const char *name = prim_name(node->prim), *text = "";
    switch (node->prim) {
    case PRIM_TRANSPOSE:
        for (int axis = 0; axis < node->order->rank; axis++)
            text = pool_printf(pool, "%s %d", text, (int)node->order->dim[axis]);
        return pool_printf(pool, "%s%s", name, text);
    case PRIM_SLICE:
        return pool_printf(pool, "%s axis %d from %lld by %lld", name, node->slice.axis, (long long)node->slice.start,
                           (long long)node->slice.step);
    case PRIM_REDUCE:
        return pool_printf(pool, "%s %s%s", name, folds[node->reduce.fold],
                           node->n_core > SUM_CENTRES ? " of deviations" : "");
    case PRIM_WINDOW:
        return pool_printf(pool, "%s pool %s", folds[node->window.fold],
                           taps_text(pool, node->window.taps, node->shape.rank - 2));
    case PRIM_NORM: return norms[node->norm.kind];
    case PRIM_NORM_GRADIENT: return pool_printf(pool, "%s gradient", norms[node->norm.kind]);
    case PRIM_CONV:
        if (node->conv.groups > 1) text = pool_printf(pool, " in %lld groups", (long long)node->conv.groups);
        return pool_printf(pool, "%s%s %s%s", name, directions[node->conv.direction],
                           taps_text(pool, node->conv.taps, node->shape.rank - 2), text);
    default:
        if (node->prim != PRIM_CONCAT && (node->prim < PRIM_GATHER || node->prim > PRIM_ARGSORT)) return name;
        return pool_printf(pool, "%s axis %d", name, node->along.axis);
    }
}

const char *operation_name(const Node *node, int instr) {
    static const char *const names[OP_SELECT + 1] = {
        [OP_NEG] = "neg",       [OP_ABS] = "abs",
        [OP_ROUND] = "round",   [OP_FLOOR] = "floor",
        [OP_SQRT] = "sqrt",     [OP_EXP] = "exp",
        [OP_EXPM1] = "expm1",   [OP_LOG] = "log",
        [OP_LOG1P] = "log1p",   [OP_SIN] = "sin",
        [OP_COS] = "cos",       [OP_TANH] = "tanh",
        [OP_ERF] = "erf",       [OP_SIGMOID] = "sigmoid",
        [OP_SILU] = "silu",     [OP_GELU_SLOPE] = "gelu_slope",
        [OP_GELU] = "gelu",     [OP_HARDSWISH] = "hardswish",
        [OP_ADD] = "add",       [OP_SUB] = "sub",
        [OP_MUL] = "mul",       [OP_DIV] = "div",
        [OP_REM] = "rem",       [OP_POW] = "pow",
        [OP_MAX] = "max",       [OP_MIN] = "min",
        [OP_AND] = "and",       [OP_OR] = "or",
        [OP_XOR] = "xor",       [OP_MOD] = "mod",
        [OP_SHIFT] = "shift",   [OP_EQUAL] = "equal",
        [OP_LESS] = "less",     [OP_LESS_EQUAL] = "less_equal",
        [OP_SELECT] = "select",
    };
    const Instr *at = &node->expr.instrs[instr];
    return at->op == OP_CAST ? dtypes[at->dtype].name : names[at->op];
}

const char *operations_text(Pool *pool, const Node *node) {
    const char *text = "";
    for (int i = 0; i < node->expr.count; i++)
        if (operation_name(node, i))
            text = pool_printf(pool, "%s%s%s", text, *text ? " " : "", operation_name(node, i));
    return text;
}

/* With a point, whatever the host's locale. */
static const char *number_text(Pool *pool, Dtype dtype, Number x) {
    if (!is_float(dtype)) return pool_printf(pool, "%lld", (long long)x.i);
    char *text = pool_printf(pool, "%g", x.f), *comma = strchr(text, ',');
    if (comma) *comma = '.';
    return text;
}

static const char *term_text(Pool *pool, const Node *node, int index, const char *const *terms) {
    const Instr *instr = &node->expr.instrs[index];
    switch (instr->op) {
    case OP_LOAD: return pool_printf(pool, "%%%d", node->in[instr->imm.i]->id);
    case OP_RESULT: return "_";
    case OP_CONSTANT: return number_text(pool, instr->dtype, instr->imm);
    case OP_INDEX: return pool_printf(pool, "index(%d)", (int)instr->imm.i);
    default: break;
    }
    const char *text = terms[instr->arg[0]];
    for (int i = 1; i < arity(instr->op); i++) text = pool_printf(pool, "%s, %s", text, terms[instr->arg[i]]);
    return pool_printf(pool, "%s(%s)", operation_name(node, index), text);
}

/* An operation that is used twice gets a name, or the text could double with each. */
const char *formula_text(Pool *pool, const Node *node) {
    const char *terms[MAX_INSTRS] = {0}, *definitions = "";
    int uses[MAX_INSTRS] = {0}, count = node->expr.count;
    for (int i = 0; i < count; i++)
        for (int k = 0; k < arity(node->expr.instrs[i].op); k++) uses[node->expr.instrs[i].arg[k]]++;
    for (int i = 0; i < count; i++) {
        terms[i] = term_text(pool, node, i, terms);
        if (uses[i] < 2 || !operation_name(node, i)) continue;
        definitions = pool_printf(pool, "%st%d = %s; ", definitions, i, terms[i]);
        terms[i] = pool_printf(pool, "t%d", i);
    }
    return count ? pool_printf(pool, "%s%s", definitions, terms[count - 1]) : "";
}

/* Errs on the wide side: a character of three or more bytes may take two columns. */
static int columns_of(char byte) { return (uint8_t)byte >= 0xE0 ? 2 : ((uint8_t)byte & 0xC0) != 0x80; }

static int64_t width_of(const char *text) {
    int64_t width = 0;
    while (*text) width += columns_of(*text++);
    return width;
}

const char *shortened(Pool *pool, const char *text, int width) {
    int64_t rest = width_of(text);
    const char *dots = rest > width ? "..." : "";
    while (*text && (rest + (int)strlen(dots) > width || !columns_of(*text))) rest -= columns_of(*text++);
    char *plain = pool_printf(pool, "%s%s", dots, text);
    for (char *at = plain; *at; at++) {
        bool is_c1 = (uint8_t)at[0] == 0xC2 && (uint8_t)at[1] < 0xA0;
        if (is_c1) at[1] = (char)0xBF;
        if ((uint8_t)*at < ' ' || *at == 0x7F) *at = '?';
    }
    return plain;
}

const char *column(Pool *pool, const char *text, int width) {
    text = shortened(pool, text, width);
    return pool_printf(pool, "%s%*s", text, width - (int)width_of(text), "");
}
