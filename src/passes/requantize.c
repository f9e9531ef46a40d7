/* What lies between integers and their next rounding is mostly scales and shifts by constants. They are gathered into a
 * factor for each term and one offset, which changes only what lies within an f32's error of a tie. */
#include "graph/reference.h"
#include "passes/match.h"
#include "passes/passes.h"

enum { DEEPEST = 10 };

/* A number times a constant that has a value for each channel, if there is one. */
typedef struct {
    double number;
    Value channels;
} Factor;

typedef struct {
    Value terms, offset; /* sums, or NULL */
} Linear;

static Value times(Graph *g, Value x, Factor factor) {
    if (!factor.channels && factor.number == 1) return x;
    Value number = scalar(g, SNUG_F32, factor.number);
    return mul(g, x, factor.channels ? mul(g, factor.channels, number) : number);
}

static void add_to(Graph *g, Value *sum, Value x) { *sum = *sum ? add(g, x, *sum) : x; }

/* A calibration on a dead tensor may give it the scale 0. Terms that are divided apart would then be Inf - Inf. */
static bool is_safe_divisor(Graph *g, Value c) {
    const float *values = evaluate(g, c);
    for (int64_t i = 0; values && i < volume(&c->shape); i++)
        if (fabsf(values[i]) < 0x1p-64f) return false;
    return true;
}

static bool extend(Graph *g, Factor *factor, Opcode op, Value c) {
    Number value;
    if (is_scalar(c, &value)) {
        factor->number *= op == OP_MUL ? value.f : 1 / value.f;
        return fabs(factor->number) <= 0x1p64;
    }
    if (!c->constant || !is_per_channel(c) || (op == OP_DIV && !is_safe_divisor(g, c))) return false;
    factor->channels = binary(g, op, factor->channels ? factor->channels : scalar(g, SNUG_F32, 1), c);
    return true;
}

/* The offset joins the first term, with which it is one multiply-add. */
static Value total_of(Graph *g, Linear sum) {
    Value terms = sum.terms;
    if (!sum.offset || !terms) return terms;
    if (!is_op(terms, OP_ADD)) return add(g, terms, sum.offset);
    return add(g, terms->in[0], add(g, terms->in[1], sum.offset));
}

static bool add_term(Graph *g, Linear *sum, Value x, Factor factor, int depth);

/* A positive factor passes through a bound. */
static bool add_bounded(Graph *g, Linear *sum, const Node *x, Factor factor, int depth) {
    Number bound;
    Linear inner = {0};
    if (x->dtype != SNUG_F32 || factor.channels || !(factor.number > 0) || !is_scalar(x->in[1], &bound) ||
        !add_term(g, &inner, x->in[0], factor, depth) || !inner.terms)
        return false;
    Opcode op = is_op(x, OP_MAX) ? OP_MAX : OP_MIN;
    add_to(g, &sum->terms, binary(g, op, total_of(g, inner), scalar(g, SNUG_F32, bound.f * factor.number)));
    return true;
}

static bool is_shifted_sum(const Node *x) {
    return x->dtype == SNUG_S32 && (is_op(x, OP_ADD) || is_op(x, OP_SUB)) && x->in[1]->constant;
}

/* Whether it is a sum or an elementary function, whose rounding no graph specifies. */
static bool is_approximate(const Node *x) {
    for (Opcode op = OP_EXP; op <= OP_GELU; op++)
        if (is_op(x, op)) return true;
    return x->prim == PRIM_CONV || x->prim == PRIM_MATMUL || x->prim == PRIM_NORM;
}

/* Adds factor * x. False unless x is linear in integers and in approximate values. */
static bool add_term(Graph *g, Linear *sum, Value x, Factor factor, int depth) {
    if (depth++ == DEEPEST) return false;
    if (x->constant) {
        add_to(g, &sum->offset, times(g, cast(g, x, SNUG_F32), factor));
        return true;
    }
    bool is_f32 = x->dtype == SNUG_F32;
    if (is_f32 ? is_op(x, OP_ADD) || is_op(x, OP_SUB) : is_shifted_sum(x)) {
        Factor second = {is_op(x, OP_SUB) ? -factor.number : factor.number, factor.channels};
        return add_term(g, sum, x->in[1], second, depth) && add_term(g, sum, x->in[0], factor, depth);
    }
    if (is_f32 && (is_op(x, OP_MUL) || is_op(x, OP_DIV)))
        return extend(g, &factor, is_op(x, OP_MUL) ? OP_MUL : OP_DIV, x->in[1]) &&
               add_term(g, sum, x->in[0], factor, depth);
    if (is_f32 && (is_op(x, OP_MAX) || is_op(x, OP_MIN))) return add_bounded(g, sum, x, factor, depth);
    if (is_f32 && is_op(x, OP_CAST) && !is_float(x->in[0]->dtype)) return add_term(g, sum, x->in[0], factor, depth);
    if (is_float(x->dtype) && !(is_f32 && is_approximate(x))) return false;
    add_to(g, &sum->terms, times(g, cast(g, x, SNUG_F32), factor));
    return true;
}

/* The number that x is, or `otherwise` if x is NULL. NaN if it is not one known number. */
static double number_in(Graph *g, Value x, double otherwise) {
    const float *value = x && volume(&x->shape) == 1 ? evaluate(g, x) : NULL;
    return value ? *value : x ? NAN : otherwise;
}

/* The bytes that the sum gives back, once it is rounded and `zero` is added; or NULL. */
static Value unchanged_levels(Graph *g, Linear sum, Value zero, const Node *result) {
    Value x = sum.terms;
    double factor = number_in(g, peel(&x, OP_MUL), 1);
    if (!is_op(x, OP_CAST) || x->in[0]->dtype != result->dtype || !same_extents(x, result)) return NULL;
    double level = number_in(g, zero, 0), shift = number_in(g, sum.offset, 0) + level;
    return level == floor(level) && fabs(factor - 1) * UINT8_MAX + fabs(shift) < 0.25 ? x->in[0] : NULL;
}

static Value gather_constants(Graph *g, Value node, void *context) {
    Linear sum = {0};
    if (node->constant || !is_op(node, OP_CAST) || !is_int8(node->dtype)) return KEEP;
    Value shifted = node->in[0], rounded = is_op(shifted, OP_ADD) ? shifted->in[0] : shifted;
    if (!is_op(rounded, OP_ROUND) || rounded->dtype != SNUG_F32 || !add_term(g, &sum, rounded->in[0], (Factor){1}, 0) ||
        !sum.terms)
        return KEEP;
    *(bool *)context = true;
    Value zero = shifted == rounded ? NULL : shifted->in[1], same = unchanged_levels(g, sum, zero, node);
    if (same) return same;
    Value y = unary(g, OP_ROUND, total_of(g, sum));
    /* A number that was gathered may have been repeated, and have given the result its shape. */
    return broadcast(g, cast(g, zero ? add(g, y, zero) : y, node->dtype), node->shape);
}

/* Whether x is a few maps away from bytes. */
static bool is_dequantized(const Node *x) {
    for (int depth = 0; depth < DEEPEST && x->prim == PRIM_MAP && x->n_in && x->dtype == SNUG_F32; depth++)
        if (is_int8((x = x->in[0])->dtype)) return true;
    return false;
}

/* Parts that were bytes are requantised one by one, and so are never joined as floats. */
static Value map_parts(Graph *g, Value map, void *context) {
    (void)context;
    if (map->prim != PRIM_MAP || !map->n_in || map->in[0]->prim != PRIM_CONCAT || map->in[0]->uses > 1) return KEEP;
    const Node *whole = map->in[0];
    for (int i = 1; i < map->n_in; i++)
        if (volume(&map->in[i]->shape) != 1) return KEEP;
    Value *parts = NEW(g->pool, Value, whole->n_in);
    for (int i = 0; i < whole->n_in; i++)
        if (!is_dequantized(whole->in[i])) return KEEP;
    for (int i = 0; i < whole->n_in; i++) {
        Node part = *map;
        part.in = pool_copy(g->pool, map->in, map->n_in, sizeof(Value));
        part.in[0] = whole->in[i];
        part.shape = whole->in[i]->shape;
        part.name = NULL;
        parts[i] = add_node(g, part);
    }
    return concat(g, parts, whole->n_in, whole->along.axis);
}

void requantize(Graph *g) {
    bool changed = false;
    rewrite(g, map_parts, NULL);
    rewrite(g, gather_constants, &changed);
    if (changed) fold_constants(g);
}
