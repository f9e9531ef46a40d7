/* Rewrites that hand a convolution to its solvers in the form that they are fastest in. simplify() applies them. */
#include "passes/match.h"

static bool is_weight_gradient(const Node *x) {
    return x->prim == PRIM_CONV && x->conv.direction == CONV_BACKWARD_WEIGHTS;
}

/* The 16-bit floats that x, or what x views, was cast from. Otherwise x. */
static Value before_widening(Graph *g, Value x) {
    const Node *map = is_view(x) ? x->in[0] : x;
    if (!is_op(map, OP_CAST) || (map->in[0]->dtype != SNUG_F16 && map->in[0]->dtype != SNUG_BF16) ||
        map->dtype != SNUG_F32)
        return x;
    return is_view(x) ? same_view(g, x, map->in[0]) : map->in[0];
}

/* A weight gradient reads all of both operands, so no chain could cast them band by band; its solvers do that. */
static Value read_narrow_floats(Graph *g, const Node *conv) {
    Node narrow = *conv;
    narrow.in = (Value[]){before_widening(g, conv->in[0]), before_widening(g, conv->in[1])};
    return narrow.in[0] == conv->in[0] && narrow.in[1] == conv->in[1] ? KEEP : add_node(g, narrow);
}

/* The byte kernel wastes its lanes on a narrow group. But so few products stay below 2^24, where f32 is exact. */
static Value multiply_in_floats(Graph *g, const Node *conv) {
    enum { MOST_TERMS = (1 << 24) / (255 * 255), WIDEST_GROUP = 8 };
    int64_t groups = conv->conv.groups, columns = last_extent(conv);
    if (!is_int8(conv->in[0]->dtype) || !is_int8(conv->in[1]->dtype) || groups == 1 ||
        columns > WIDEST_GROUP * groups || volume(&conv->in[1]->shape) > MOST_TERMS * columns)
        return KEEP;
    Value y =
        convolve(g, &conv->conv, cast(g, conv->in[0], SNUG_F32), cast(g, conv->in[1], SNUG_F32), conv->shape.dim + 1);
    return cast(g, y, conv->dtype);
}

Value simplify_conv(Graph *g, const Node *conv) {
    return (is_weight_gradient(conv) ? read_narrow_floats : multiply_in_floats)(g, conv);
}

/* With one tap, exchanging the operands transposes the gradient, and so spares the copy into a framework's [K][C]. */
Value simplify_transpose(Graph *g, const Node *view) {
    const Node *dw = view->in[0];
    int last = dw->shape.rank - 1;
    if (!is_weight_gradient(dw) || dw->uses > 1 || dw->conv.groups > 1) return KEEP;
    Shape places = inverse_order(view->order), exchange = identity_order(last + 1);
    if (places.dim[last] > places.dim[last - 1]) return KEEP;
    Value x = dw->in[0], dy = dw->in[1];
    Conv conv = dw->conv;
    for (int axis = 1; axis < last; axis++) {
        Taps taps = conv.taps[axis - 1];
        if (taps.size > 1 || taps.pad || (dy->shape.dim[axis] - 1) * taps.stride >= x->shape.dim[axis]) return KEEP;
    }
    for (int axis = 1; axis < last; axis++) {
        x = slice(g, x, axis, 0, dy->shape.dim[axis], conv.taps[axis - 1].stride);
        conv.taps[axis - 1].stride = 1;
    }
    exchange.dim[last] = last - 1;
    exchange.dim[last - 1] = last;
    Node exchanged = {PRIM_CONV,
                      dw->dtype,
                      permuted(&dw->shape, &exchange),
                      .in = (Value[]){dy, x},
                      .n_in = 2,
                      .n_core = 2,
                      .conv = conv,
                      .origin = dw->origin};
    return transpose(g, transpose(g, add_node(g, exchanged), exchange), *view->order);
}
