/* Moves that work element by element, or only move elements. */
#include "maker.h"

/* ---- Elementwise ---- */

Wire *activated(Maker *m, Wire *x) {
    if (!is_float(x->dtype)) return OP(m->s, "Identity", x);
    if (one_in(m->dice, 12))
        return OP_WITH(m->s, "Clip", json_pack("{sf sf}", "min", PICK_OF(double, m, -1, 0, 0.5), "max", 0.25), x);
    if (one_in(m->dice, 6)) return OP(m->s, PICK(m, "Gelu", "Swish", "Elu", "Softplus", "HardSigmoid", "Mish"), x);
    return OP(m->s,
              PICK(m, "Relu", "Relu", "Neg", "Abs", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Erf", "Identity"), x);
}

static Wire *operand(Maker *m, Wire *x) {
    if (!one_in(m->dice, 3)) return sibling(m, x, -1);
    if (x->dtype == SNUG_F32 && one_in(m->dice, 4)) return sketch_float(m->s, PICK_OF(double, m, 0, 1, -1, 0.5, -1.5));
    Shape shape = {roll(m->dice, 0, x->shape.rank)};
    if (one_in(m->dice, 2)) shape.rank = x->shape.rank;
    for (int i = 0; i < shape.rank; i++)
        shape.dim[i] = one_in(m->dice, 2) ? 1 : x->shape.dim[x->shape.rank - shape.rank + i];
    return fresh(m, x->dtype, shape, 1);
}

Wire *combined(Maker *m, Wire *x) {
    const char *kind = PICK(m, "Add", "Add", "Add", "Sub", "Mul", "Max", "Min");
    Wire *other = operand(m, x);
    if (!strcmp(kind, "Mul") && other->tolerance) other = OP(m->s, "Sigmoid", other);
    if (x->dtype == SNUG_F32 && one_in(m->dice, 12))
        return OP(m->s, "Div", x, OP(m->s, "Add", OP(m->s, "Abs", OP(m->s, "Tanh", other)), sketch_float(m->s, 1)));
    return one_in(m->dice, 2) ? OP(m->s, kind, x, other) : OP(m->s, kind, other, x);
}

Wire *selected(Maker *m, Wire *x) {
    Wire *a = sibling(m, x, -1), *b = operand(m, x);
    return a->tolerance || b->tolerance ? NULL : OP(m->s, "Where", OP(m->s, "Less", a, b), x, b);
}

Wire *converted(Maker *m, Wire *x) {
    const int types[] = {FLOAT16, BFLOAT16, FLOAT, UINT8, INT8, INT32, INT64};
    if (x->dtype != SNUG_F32) {
        Wire *wide = OP_WITH(m->s, "Cast", INT_ATTR("to", FLOAT), x);
        return is_float(x->dtype) ? wide : OP(m->s, "Sin", wide);
    }
    int type = roll(m->dice, 0, x->tolerance ? 2 : COUNT(types) - 1);
    if (type > 2) {
        x = OP(m->s, "Mul", x, sketch_float(m->s, 8));
        x->tolerance = 0; /* by a power of two */
    }
    return OP_WITH(m->s, "Cast", INT_ATTR("to", types[type]), x);
}

/* To bytes and back. What was rounded before may land on the next level. */
Wire *requantized(Maker *m, Wire *x) {
    if (x->dtype != SNUG_F32) return NULL;
    const double step = 1.0 / 64;
    Wire *scale = sketch_float(m->s, step), *zero = fresh(m, SNUG_S8, (Shape){0}, 30);
    if (one_in(m->dice, 2))
        zero = OP_WITH(m->s, "Cast", INT_ATTR("to", UINT8), sketch_ints(m->s, SHAPE(roll(m->dice, 0, 160))));
    Wire *levels = OP(m->s, "QuantizeLinear", x, scale, zero);
    levels->tolerance = x->tolerance ? x->tolerance + 2 * step : 0;
    return OP(m->s, "DequantizeLinear", levels, scale, zero);
}

/* ---- Movement ---- */

Wire *transposed(Maker *m, Wire *x) {
    return x->shape.rank ? OP_WITH(m->s, "Transpose", INTS_ATTR("perm", shuffled_axes(m, x->shape.rank)), x) : NULL;
}

/* Moves a factor from one axis to the next, drops an axis that is used up, or adds one. */
Wire *reshaped(Maker *m, Wire *x) {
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

Wire *sliced(Maker *m, Wire *x) {
    if (!is_full(x, 1)) return NULL;
    int axis = any_axis(m, x), step = one_in(m->dice, 3) ? roll(m->dice, 1, 2) * (one_in(m->dice, 2) ? -1 : 1) : 1;
    int64_t extent = x->shape.dim[axis], lo = 0, hi = extent;
    if (one_in(m->dice, 2)) lo = roll(m->dice, 0, extent / 2);
    if (one_in(m->dice, 2)) hi = one_in(m->dice, 20) ? lo : roll(m->dice, (lo + extent + 1) / 2, extent);
    Wire *start = sketch_ints(m->s, SHAPE(step > 0 ? lo : hi - 1 - extent));
    Wire *end = sketch_ints(m->s, SHAPE(step > 0 ? hi : lo - 1 - extent)), *axes = sketch_ints(m->s, SHAPE(axis));
    return OP(m->s, "Slice", x, start, end, axes, sketch_ints(m->s, SHAPE(step)));
}

Wire *expanded(Maker *m, Wire *x) {
    Shape shape = x->shape.rank ? x->shape : SHAPE(1);
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.dim[axis] == 1) shape.dim[axis] = roll(m->dice, 1, 3);
    return OP(m->s, "Expand", x, sketch_ints(m->s, shape));
}

Wire *joined(Maker *m, Wire *x) {
    if (!x->shape.rank) return NULL;
    int axis = x->shape.rank > 1 && one_in(m->dice, 2) ? 1 : any_axis(m, x), count = roll(m->dice, 2, 3);
    Wire *parts[4] = {0};
    for (int i = 0; i < count; i++) {
        parts[i] = sibling(m, x, axis);
        if (one_in(m->dice, 3)) parts[i] = activated(m, parts[i]);
    }
    parts[roll(m->dice, 0, count - 1)] = x;
    return sketch_op(m->s, OPSET, "Concat", INT_ATTR("axis", axis), parts);
}

Wire *padded(Maker *m, Wire *x) {
    if (!is_full(x, 1) || 2 * x->shape.rank > MAX_RANK) return NULL;
    Shape pads = {2 * x->shape.rank};
    for (int i = 0; i < pads.rank; i++) pads.dim[i] = i % x->shape.rank >= x->shape.rank - 2 ? roll(m->dice, 0, 2) : 0;
    const char *mode = PICK(m, "constant", "constant", "constant", "edge", "wrap");
    Wire *value = one_in(m->dice, 3) ? fresh(m, x->dtype, (Shape){0}, 1) : NULL;
    return OP_WITH(m->s, "Pad", json_pack("{ss}", "mode", mode), x, sketch_ints(m->s, pads), value);
}

/* Positions along an axis of x, in a tensor that has x's extents on the others. */
static Wire *positions(Maker *m, const Wire *x, int axis) {
    Shape shape = x->shape;
    shape.dim[axis] = roll(m->dice, 1, shape.dim[axis] + 1);
    return fresh(m, one_in(m->dice, 4) ? SNUG_S32 : SNUG_S64, shape, (double)x->shape.dim[axis] - 1);
}

Wire *scattered(Maker *m, Wire *x) {
    if (!is_full(x, 1)) return NULL;
    int axis = any_axis(m, x);
    json_t *attrs = json_pack("{ss}", "reduction", PICK(m, "none", "add", "add", "max"));
    if (one_in(m->dice, 3)) {
        Wire *rows = fresh(m, SNUG_S64, SHAPE(x->shape.dim[0], 1), (double)x->shape.dim[0] - 1);
        return OP_WITH(m->s, "ScatterND", attrs, x, rows, sibling(m, x, -1));
    }
    Wire *indices = positions(m, x, axis);
    json_object_set_new(attrs, "axis", json_integer(axis));
    return OP_WITH(m->s, "ScatterElements", attrs, x, indices, fresh(m, x->dtype, indices->shape, 1));
}

Wire *gathered(Maker *m, Wire *x) {
    if (!is_full(x, 1)) return NULL;
    int axis = any_axis(m, x);
    if (one_in(m->dice, 3)) return OP_WITH(m->s, "GatherElements", INT_ATTR("axis", axis), x, positions(m, x, axis));
    Shape indices = {roll(m->dice, 1, MAX_RANK)};
    for (int i = 0; i < indices.rank; i++) indices.dim[i] = roll(m->dice, -x->shape.dim[axis], x->shape.dim[axis] - 1);
    return OP_WITH(m->s, "Gather", INT_ATTR("axis", axis), x, sketch_ints(m->s, indices));
}
