#include "base/shape.h"

#include <stdlib.h>

Shape shape_from(int rank, const int64_t *numbers) {
    Shape shape = {.rank = rank};
    for (int axis = 0; axis < rank; axis++) shape.dim[axis] = numbers[axis];
    return shape;
}

bool same_shape(const Shape *a, const Shape *b) {
    return a->rank == b->rank && !memcmp(a->dim, b->dim, a->rank * sizeof *a->dim);
}

Shape dense_strides(const Shape *shape) {
    Shape strides = {.rank = shape->rank};
    int64_t stride = 1;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        strides.dim[axis] = stride;
        stride *= max64(shape->dim[axis], 1);
    }
    return strides;
}

Shape permuted(const Shape *shape, const Shape *order) {
    Shape result = {.rank = order->rank};
    for (int axis = 0; axis < order->rank; axis++) result.dim[axis] = shape->dim[order->dim[axis]];
    return result;
}

Shape identity_order(int rank) {
    Shape order = {.rank = rank};
    for (int axis = 0; axis < rank; axis++) order.dim[axis] = axis;
    return order;
}

Shape inverse_order(const Shape *order) {
    Shape inverse = {.rank = order->rank};
    for (int axis = 0; axis < order->rank; axis++) inverse.dim[order->dim[axis]] = axis;
    return inverse;
}

const char *shape_text(Pool *pool, const Shape *shape) {
    const char *text = shape->rank ? "" : "scalar";
    for (int axis = 0; axis < shape->rank; axis++) {
        const char *extent = shape->dim[axis] < 0 ? "?" : pool_printf(pool, "%lld", (long long)shape->dim[axis]);
        text = pool_printf(pool, "%s%s%s", text, axis ? "x" : "", extent);
    }
    return text;
}

bool is_dense(const Shape *shape, const Shape *strides) {
    int64_t stride = 1;
    for (int axis = shape->rank - 1; axis >= 0; stride *= shape->dim[axis--])
        if (shape->dim[axis] != 1 && strides->dim[axis] != stride) return volume(shape) == 0;
    return true;
}

Shape storage_order(const Shape *shape, const Shape *strides) {
    Shape order = identity_order(shape->rank);
    for (int i = 0; i < order.rank; i++) {
        for (int j = i + 1; j < order.rank && shape->dim[i] != 1; j++) {
            int64_t outer = order.dim[i], inner = order.dim[j];
            if (shape->dim[inner] == 1 || llabs(strides->dim[outer]) >= llabs(strides->dim[inner])) continue;
            order.dim[i] = inner;
            order.dim[j] = outer;
        }
    }
    return order;
}

int64_t span_of(const Shape *shape, const Shape *strides) {
    if (!volume(shape)) return 0;
    int64_t span = 1;
    for (int axis = 0; axis < shape->rank; axis++) span += (shape->dim[axis] - 1) * llabs(strides->dim[axis]);
    return span;
}

/* From the inside out, each new axis takes its elements from a run of old axes that follow each other in memory. */
bool restride(const Shape *from, const Shape *strides, const Shape *to, Shape *result) {
    Shape found = dense_strides(to);
    int64_t run = 1, stride = 1;
    for (int axis = to->rank - 1, old = from->rank - 1; axis >= 0 && volume(to); axis--) {
        for (; run % to->dim[axis]; run *= from->dim[old--]) {
            if (run == 1) stride = strides->dim[old];
            if (from->dim[old] != 1 && strides->dim[old] != stride * run) return false;
        }
        found.dim[axis] = stride;
        stride *= to->dim[axis];
        run /= to->dim[axis];
    }
    *result = found;
    return true;
}
