/* Each move adds a few ops to a wire, and returns NULL if it does not apply. Values stay near 1 and jumps (comparisons,
 * casts to integers) see only exact data, so that a difference from the reference is a fault and not bad luck. */
#include <math.h>

#include "../dice.h"
#include "sketch.h"

enum { MAX_WIRES = 64, MAX_ELEMENTS = 60000, MAX_PRODUCTS = 4000000 };

typedef struct {
    Sketch *s;
    Dice *dice;
    Wire *wires[MAX_WIRES];
    int n_wires;
} Maker;

#define PICK(m, ...) ((const char *[]){__VA_ARGS__})[roll((m)->dice, 0, COUNT(((const char *[]){__VA_ARGS__})) - 1)]

static int any_axis(Maker *m, const Wire *x) { return roll(m->dice, 0, x->shape.rank - 1); }
static int64_t last(const Wire *x) { return x->shape.dim[x->shape.rank - 1]; }
static bool is_full(const Wire *x, int least_rank) { return x->shape.rank >= least_rank && volume(&x->shape); }
static bool is_real(const Wire *x, int least_rank) { return is_float(x->dtype) && is_full(x, least_rank); }
static bool is_image(const Wire *x) { return is_real(x, 3) && x->shape.rank <= 5; }
static int width(Maker *m) { return one_in(m->dice, 2) ? 8 * roll(m->dice, 1, 5) : roll(m->dice, 1, 70); }

static Shape shuffled_axes(Maker *m, int rank) {
    Shape order = {rank};
    for (int i = 0; i < rank; i++) {
        int j = roll(m->dice, 0, i);
        order.dim[i] = order.dim[j];
        order.dim[j] = i;
    }
    return order;
}

/* Sometimes gives a port its axes in another order, with gaps. */
static Wire *vary_layout(Maker *m, Wire *x) {
    if (!one_in(m->dice, 6) || !is_full(x, 1)) return x;
    Shape order = shuffled_axes(m, x->shape.rank), strides = order;
    for (int64_t i = 0, stride = 1; i < order.rank; stride *= x->shape.dim[order.dim[i++]])
        strides.dim[order.dim[i]] = stride += one_in(m->dice, 6);
    json_object_set_new(x->json, "stride", json_ints(strides));
    return x;
}

static Wire *fresh(Maker *m, Dtype dtype, Shape shape, double scale) {
    Wire *x = sketch_weights(m->s, dtype, shape, scale);
    if (one_in(m->dice, 5)) json_object_del(x->json, "property_type");
    return vary_layout(m, x);
}

/* An earlier wire of the same type, and of the same shape except on `free_axis`; perhaps x itself. */
static Wire *sibling(Maker *m, Wire *x, int free_axis) {
    Wire *found = x;
    for (int i = 0, seen = 0; i < m->n_wires; i++) {
        Shape shape = m->wires[i]->shape;
        if (free_axis >= 0) shape.dim[free_axis] = x->shape.dim[free_axis];
        if (m->wires[i] == x && !one_in(m->dice, 4)) continue;
        if (m->wires[i]->dtype == x->dtype && same_shape(&shape, &x->shape) && one_in(m->dice, ++seen))
            found = m->wires[i];
    }
    return found;
}

/* ---- Elementwise ---- */

static Wire *unary(Maker *m, Wire *x) {
    if (!is_float(x->dtype)) return OP(m->s, "Identity", x);
    return OP(m->s,
              PICK(m, "Relu", "Relu", "Neg", "Abs", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Erf", "Identity"), x);
}

static Wire *operand(Maker *m, Wire *x) {
    if (!one_in(m->dice, 3)) return sibling(m, x, -1);
    Shape shape = {roll(m->dice, 0, x->shape.rank)};
    if (one_in(m->dice, 2)) shape.rank = x->shape.rank;
    for (int i = 0; i < shape.rank; i++)
        shape.dim[i] = one_in(m->dice, 2) ? 1 : x->shape.dim[x->shape.rank - shape.rank + i];
    return fresh(m, x->dtype, shape, 1);
}

static Wire *binary(Maker *m, Wire *x) {
    const char *kind = PICK(m, "Add", "Add", "Add", "Sub", "Mul", "Max", "Min");
    Wire *other = operand(m, x);
    if (!strcmp(kind, "Mul") && other->tolerance) other = OP(m->s, "Sigmoid", other);
    return one_in(m->dice, 2) ? OP(m->s, kind, x, other) : OP(m->s, kind, other, x);
}

static Wire *select_between(Maker *m, Wire *x) {
    Wire *a = sibling(m, x, -1), *b = operand(m, x);
    return a->tolerance || b->tolerance ? NULL : OP(m->s, "Where", OP(m->s, "Less", a, b), x, b);
}

static Wire *cast(Maker *m, Wire *x) {
    enum { FLOAT = 1, UINT8 = 2, INT8 = 3, INT32 = 6, INT64 = 7, FLOAT16 = 10, BFLOAT16 = 16 };
    const int types[] = {FLOAT16, BFLOAT16, FLOAT, UINT8, INT8, INT32, INT64};
    if (x->dtype != SNUG_F32) {
        Wire *wide = OP_WITH(m->s, "Cast", INT_ATTR("to", FLOAT), x);
        return is_float(x->dtype) ? wide : OP(m->s, "Sin", wide);
    }
    int type = roll(m->dice, 0, x->tolerance ? 2 : COUNT(types) - 1);
    if (type > 2) {
        x = OP(m->s, "Mul", x, OP_WITH(m->s, "Constant", json_pack("{sf}", "value_float", 8.0), NULL));
        x->tolerance = 0; /* by a power of two */
    }
    return OP_WITH(m->s, "Cast", INT_ATTR("to", types[type]), x);
}

/* ---- Movement ---- */

static Wire *transposed(Maker *m, Wire *x) {
    return x->shape.rank ? OP_WITH(m->s, "Transpose", INTS_ATTR("perm", shuffled_axes(m, x->shape.rank)), x) : NULL;
}

/* Moves a factor from one axis to the next, drops an axis that is used up, or adds one. */
static Wire *reshaped(Maker *m, Wire *x) {
    if (!is_full(x, 1)) return NULL;
    Shape shape = {0};
    int64_t carried = 1;
    for (int axis = 0, chosen = any_axis(m, x); axis < x->shape.rank; axis++) {
        int64_t extent = x->shape.dim[axis] * carried;
        carried = axis == chosen ? roll(m->dice, 1, extent) : 1;
        while (extent % carried) carried++;
        if (extent > carried || axis != chosen) shape.dim[shape.rank++] = extent / carried;
        if (axis == chosen && x->shape.rank < 5 && one_in(m->dice, 2)) shape.dim[shape.rank++] = carried, carried = 1;
    }
    if (carried > 1 || !shape.rank) shape.dim[shape.rank++] = carried;
    return OP(m->s, "Reshape", x, sketch_ints(m->s, shape));
}

static Wire *sliced(Maker *m, Wire *x) {
    if (!is_full(x, 1)) return NULL;
    int axis = any_axis(m, x), step = one_in(m->dice, 3) ? roll(m->dice, 1, 2) * (one_in(m->dice, 2) ? -1 : 1) : 1;
    int64_t extent = x->shape.dim[axis], lo = 0, hi = extent;
    if (one_in(m->dice, 2)) lo = roll(m->dice, 0, extent / 2);
    if (one_in(m->dice, 2)) hi = one_in(m->dice, 20) ? lo : roll(m->dice, (lo + extent + 1) / 2, extent);
    Wire *start = sketch_ints(m->s, SHAPE(step > 0 ? lo : hi - 1 - extent));
    Wire *end = sketch_ints(m->s, SHAPE(step > 0 ? hi : lo - 1 - extent)), *axes = sketch_ints(m->s, SHAPE(axis));
    return OP(m->s, "Slice", x, start, end, axes, sketch_ints(m->s, SHAPE(step)));
}

static Wire *expanded(Maker *m, Wire *x) {
    Shape shape = x->shape.rank ? x->shape : SHAPE(1);
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.dim[axis] == 1) shape.dim[axis] = roll(m->dice, 1, 3);
    return OP(m->s, "Expand", x, sketch_ints(m->s, shape));
}

static Wire *joined(Maker *m, Wire *x) {
    if (!x->shape.rank) return NULL;
    int axis = x->shape.rank > 1 && one_in(m->dice, 2) ? 1 : any_axis(m, x), count = roll(m->dice, 2, 3);
    Wire *parts[4] = {0};
    for (int i = 0; i < count; i++) {
        parts[i] = sibling(m, x, axis);
        if (one_in(m->dice, 3)) parts[i] = unary(m, parts[i]);
    }
    parts[roll(m->dice, 0, count - 1)] = x;
    return sketch_op(m->s, "Concat", INT_ATTR("axis", axis), parts);
}

static Wire *padded(Maker *m, Wire *x) {
    if (!is_full(x, 1) || 2 * x->shape.rank > MAX_RANK) return NULL;
    Shape pads = {2 * x->shape.rank};
    for (int i = 0; i < pads.rank; i++) pads.dim[i] = i % x->shape.rank >= x->shape.rank - 2 ? roll(m->dice, 0, 2) : 0;
    return OP(m->s, "Pad", x, sketch_ints(m->s, pads));
}

static Wire *gathered(Maker *m, Wire *x) {
    if (!is_full(x, 1)) return NULL;
    int axis = any_axis(m, x);
    Shape indices = {roll(m->dice, 1, MAX_RANK)};
    for (int i = 0; i < indices.rank; i++) indices.dim[i] = roll(m->dice, -x->shape.dim[axis], x->shape.dim[axis] - 1);
    return OP_WITH(m->s, "Gather", INT_ATTR("axis", axis), x, sketch_ints(m->s, indices));
}

/* ---- Windows and products ---- */

/* Mostly keeps the extents, so that branches can meet again. */
static json_t *window_attrs(Maker *m, const Wire *x, Shape *kernel, bool dilates) {
    int rank = x->shape.rank - 2, size = one_in(m->dice, 3) ? 1 : one_in(m->dice, 6) ? 5 : 3;
    int stride = one_in(m->dice, 5) ? 2 : 1;
    bool odd = one_in(m->dice, 4);
    Shape strides = *kernel = (Shape){rank}, dilations = {rank}, pads = {2 * rank};
    for (int i = 0; i < rank; i++) {
        kernel->dim[i] = odd ? roll(m->dice, 1, min64(x->shape.dim[i + 2], 4)) : size;
        strides.dim[i] = odd ? roll(m->dice, 1, 3) : stride;
        dilations.dim[i] = 1 + (dilates && odd && 2 * kernel->dim[i] <= x->shape.dim[i + 2] && one_in(m->dice, 2));
        pads.dim[i] = odd ? roll(m->dice, 0, kernel->dim[i] - 1) : size / 2;
        pads.dim[rank + i] = odd ? roll(m->dice, 0, kernel->dim[i] - 1 - (dilates ? pads.dim[i] : 0)) : size / 2;
    }
    return json_pack("{so so so so*}", "kernel_shape", json_ints(*kernel), "strides", json_ints(strides), "pads",
                     json_ints(pads), "dilations", dilates ? json_ints(dilations) : NULL);
}

static Wire *convolved(Maker *m, Wire *x) {
    if (!is_image(x)) return NULL;
    bool up = one_in(m->dice, 10);
    int64_t channels = x->shape.dim[1], groups = one_in(m->dice, 4) ? roll(m->dice, 1, channels) : 1;
    while (channels % groups) groups++;
    int64_t filters = one_in(m->dice, 2) ? channels : round_up(width(m), groups);
    Shape kernel, w = up ? SHAPE(channels, filters / groups) : SHAPE(filters, channels / groups);
    json_t *attrs = window_attrs(m, x, &kernel, true);
    if (volume(&x->shape) * volume(&kernel) * filters / groups > MAX_PRODUCTS) return json_decref(attrs), NULL;
    for (int i = 0; i < kernel.rank; i++) w.dim[w.rank++] = kernel.dim[i];
    json_object_set_new(attrs, "group", json_integer(groups));
    Wire *weights = fresh(m, x->dtype, w, sqrt(3.0 * filters / volume(&w)));
    Wire *bias = one_in(m->dice, 2) ? fresh(m, x->dtype, SHAPE(filters), 1) : NULL;
    return OP_WITH(m->s, up ? "ConvTranspose" : "Conv", attrs, x, weights, bias);
}

static Wire *pooled(Maker *m, Wire *x) {
    if (!is_image(x)) return NULL;
    if (one_in(m->dice, 4)) return OP(m->s, "Mul", x, OP(m->s, "Sigmoid", OP(m->s, "GlobalAveragePool", x)));
    const char *kind = PICK(m, "MaxPool", "AveragePool");
    return OP_WITH(m->s, kind, window_attrs(m, x, &(Shape){0}, false), x);
}

static Wire *multiplied(Maker *m, Wire *x) {
    if (!is_real(x, 1) || volume(&x->shape) * 200 > MAX_PRODUCTS) return NULL;
    int rank = x->shape.rank;
    if (rank < 2 || x->shape.dim[rank - 2] > 70 || !one_in(m->dice, 4)) {
        Shape shape = SHAPE(last(x), last(x) <= 70 && one_in(m->dice, 2) ? last(x) : width(m));
        return OP(m->s, "MatMul", x, fresh(m, x->dtype, shape, sqrt(3.0 / last(x))));
    }
    Shape swap = identity_order(rank);
    swap.dim[rank - 2]++, swap.dim[rank - 1]--;
    Wire *keys = OP(m->s, "Softmax", sibling(m, x, -1));
    Wire *scores = OP(m->s, "MatMul", x, OP_WITH(m->s, "Transpose", INTS_ATTR("perm", swap), keys));
    Wire *shares = OP(m->s, "Softmax", scores);
    return OP(m->s, "MatMul", shares, sibling(m, x, -1));
}

/* ---- Folds ---- */

static Wire *normalised(Maker *m, Wire *x) {
    if (!is_real(x, 1)) return NULL;
    int axis = one_in(m->dice, 3) ? any_axis(m, x) : -1, kind = roll(m->dice, 0, x->shape.rank > 1 ? 2 : 1);
    if (!kind) return OP_WITH(m->s, PICK(m, "Softmax", "LogSoftmax"), INT_ATTR("axis", axis), x);
    Wire *terms[4];
    for (int i = 0; i < 4; i++) terms[i] = fresh(m, x->dtype, SHAPE(kind == 1 ? last(x) : x->shape.dim[1]), 1);
    json_t *epsilon = json_pack("{sf}", "epsilon", 0.25);
    if (kind == 1) return OP_WITH(m->s, "LayerNormalization", epsilon, x, terms[0], terms[1]);
    return OP_WITH(m->s, "BatchNormalization", epsilon, x, terms[0], terms[1], terms[2], OP(m->s, "Abs", terms[3]));
}

static Wire *reduced(Maker *m, Wire *x) {
    if (!is_real(x, 1)) return NULL;
    int axis = any_axis(m, x), other = any_axis(m, x), keep = !one_in(m->dice, 3);
    if (!x->tolerance && one_in(m->dice, 3)) return OP_WITH(m->s, "ArgMax", INT_ATTR("axis", axis), x);
    if (x->shape.dim[axis] < 8 && one_in(m->dice, 3))
        return OP(m->s, "CumSum", x, OP_WITH(m->s, "Constant", INT_ATTR("value_int", axis), NULL));
    json_t *axes = json_ints(axis == other ? SHAPE(axis) : SHAPE(axis, other));
    return OP_WITH(m->s, PICK(m, "ReduceMean", "ReduceMax"), json_pack("{so si}", "axes", axes, "keepdims", keep), x);
}

/* ---- Graphs ---- */

typedef enum { ODD, IMAGES, TOKENS, TALL_IMAGES, FLAVOURS } Flavour;

static const struct {
    Wire *(*apply)(Maker *m, Wire *x);
    int odds[FLAVOURS];
} moves[] = {
    {unary, {12, 20, 14, 10}}, {binary, {16, 20, 20, 14}},  {select_between, {3, 1, 1, 0}},
    {cast, {5, 1, 2, 0}},      {transposed, {9, 1, 4, 0}},  {reshaped, {9, 1, 4, 0}},
    {sliced, {9, 3, 3, 1}},    {expanded, {3, 0, 1, 0}},    {joined, {9, 8, 4, 5}},
    {padded, {2, 2, 1, 1}},    {gathered, {2, 0, 1, 0}},    {convolved, {6, 44, 1, 60}},
    {pooled, {3, 10, 1, 8}},   {multiplied, {5, 1, 28, 0}}, {normalised, {5, 5, 14, 2}},
    {reduced, {5, 1, 2, 0}},
};

static Wire *random_move(Maker *m, Flavour flavour, Wire *x) {
    int total = 0, chosen = 0;
    for (int i = 0; i < COUNT(moves); i++) total += moves[i].odds[flavour];
    for (int left = roll(m->dice, 0, total - 1); left >= moves[chosen].odds[flavour];)
        left -= moves[chosen++].odds[flavour];
    return moves[chosen].apply(m, x);
}

static Shape input_shape(Maker *m, Flavour flavour) {
    const Shape most[] = {SHAPE(6, 5, 7, 6, 3), SHAPE(3, 20, 48, 24), SHAPE(3, 90, 70), SHAPE(2, 12, 60, 14)};
    Shape shape = most[flavour];
    if (flavour == ODD) shape.rank = roll(m->dice, 0, shape.rank);
    for (int axis = 0; axis < shape.rank; axis++) shape.dim[axis] = roll(m->dice, 1, shape.dim[axis]);
    if (flavour == TALL_IMAGES) shape.dim[2] += 60; /* many bands, so that windows slide */
    if (flavour != ODD && one_in(m->dice, 2)) shape.dim[0] = 1;
    return shape;
}

json_t *random_graph(Pool *pool, uint64_t seed) {
    Sketch sketch = new_sketch(pool);
    Dice dice = seeded_dice(seed);
    Maker m = {&sketch, &dice};
    Flavour flavour = roll(&dice, 0, FLAVOURS - 1);
    Shape shape = input_shape(&m, flavour);
    do m.wires[m.n_wires++] = vary_layout(&m, sketch_input(&sketch, SNUG_F32, shape));
    while (m.n_wires < 3 && one_in(&dice, 3));
    if (one_in(&dice, 4)) m.wires[m.n_wires++] = sketch_weights(&sketch, SNUG_F32, shape, 1);

    int n_inputs = m.n_wires, wanted = n_inputs + roll(&dice, 1, 20);
    for (int tries = 0; m.n_wires < wanted && (tries < 100 || m.n_wires == n_inputs); tries++) {
        Wire *x =
            m.wires[one_in(&dice, flavour == TALL_IMAGES ? 12 : 5) ? roll(&dice, 0, m.n_wires - 1) : m.n_wires - 1];
        if (volume(&x->shape) > MAX_ELEMENTS && m.n_wires > n_inputs) continue;
        Wire *y = random_move(&m, flavour, x);
        if (y) m.wires[m.n_wires++] = y;
    }
    for (int i = n_inputs; i < m.n_wires; i++)
        if (i == m.n_wires - 1 || one_in(&dice, 12)) sketch_output(&sketch, vary_layout(&m, m.wires[i]));
    return sketch.graph;
}
