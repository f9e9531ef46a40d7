/* Which part of an input a box of the result needs. Threading, chains and the verifier all rest on this. */
#include "graph/graph.h"

static Span whole_axis(const Node *x, int axis) { return (Span){0, x->shape.dim[axis]}; }

static Span broadcast_span(const Node *node, const Node *x, int axis, const Box *box) {
    return x->shape.dim[axis] == node->shape.dim[axis] ? box->axis[axis] : whole_axis(x, axis);
}

static Span read_by(Taps taps, Span outputs) {
    return (Span){outputs.lo * taps.stride - taps.pad,
                  (outputs.hi - 1) * taps.stride - taps.pad + (taps.size - 1) * taps.dilation + 1};
}

static Span reading(Taps taps, Span inputs) {
    return (Span){ceil_div(inputs.lo + taps.pad - (taps.size - 1) * taps.dilation, taps.stride),
                  floor_div(inputs.hi - 1 + taps.pad, taps.stride) + 1};
}

/* The channels of an operand that belong to the groups which the result's channels touch. */
static Span group_channels(const Node *node, const Node *x, int axis, const Box *box) {
    int64_t groups = node->conv.groups, per_group = max64(last_extent(node) / groups, 1);
    int64_t read_per_group = x->shape.dim[axis] / groups;
    Span channels = box->axis[box->rank - 1];
    return (Span){channels.lo / per_group * read_per_group, ceil_div(channels.hi, per_group) * read_per_group};
}

static Span conv_span(const Node *node, int input, int axis, const Box *box) {
    const Node *x = node->in[input];
    bool is_channels = axis == x->shape.rank - 1;
    Direction direction = node->conv.direction;
    if (input > WEIGHTS) return whole_axis(x, axis);
    if (is_channels && (input == 0 || direction == CONV_BACKWARD_DATA)) return group_channels(node, x, axis, box);
    if (is_channels) return box->axis[axis];
    if (input == 1 || direction == CONV_BACKWARD_WEIGHTS) return whole_axis(x, axis);
    if (axis == 0) return box->axis[0];
    return (direction == CONV_FORWARD ? read_by : reading)(node->conv.taps[axis - 1], box->axis[axis]);
}

static Span attention_span(const Node *node, int input, int axis, const Box *box) {
    const Node *x = node->in[input];
    bool counts_keys = axis == node->attention.axis && (input == KEYS || input == VALUES);
    return counts_keys || axis == x->shape.rank - 1 ? whole_axis(x, axis) : broadcast_span(node, x, axis, box);
}

static Span part_span(const Node *concat, int input, Span span) {
    int64_t start = 0;
    for (int i = 0; i < input; i++) start += concat->in[i]->shape.dim[concat->along.axis];
    return (Span){span.lo - start, span.hi - start};
}

/* A pack's first axis counts blocks of `channels` result channels. */
static Span pack_span(const Node *node, const Node *pack, int axis, const Box *box) {
    Span channels = box->axis[box->rank - 1];
    if (node->prim == PRIM_MATMUL)
        channels = (Span){channels.lo + node->piece.column, channels.hi + node->piece.column};
    if (axis > 0 || !pack->pack.channels) return whole_axis(pack, axis);
    return (Span){channels.lo / pack->pack.channels, ceil_div(channels.hi, pack->pack.channels)};
}

static Span reached(const Node *node, Span outputs) {
    Span reach = node->along.reach;
    return (Span){level_with(node, outputs.lo) + reach.lo, level_with(node, outputs.hi - 1) + reach.hi};
}

Span needed_span(const Node *node, int input, int axis, const Box *box) {
    const Node *x = node->in[input];
    int last = x->shape.rank - 1;
    if (x->prim == PRIM_PACK) return pack_span(node, x, axis, box);
    if (input >= node->n_core) return broadcast_span(node, x, axis, box);
    switch (node->prim) {
    case PRIM_CONCAT: return axis == node->along.axis ? part_span(node, input, box->axis[axis]) : box->axis[axis];
    case PRIM_REDUCE: return node->reduce.axes >> axis & 1 ? whole_axis(x, axis) : broadcast_span(node, x, axis, box);
    case PRIM_WINDOW:
        return axis == 0 || axis == last ? box->axis[axis] : read_by(node->window.taps[axis - 1], box->axis[axis]);
    case PRIM_NORM:
    case PRIM_NORM_GRADIENT: return axis == last ? whole_axis(x, axis) : broadcast_span(node, x, axis, box);
    case PRIM_MATMUL:
        return input > WEIGHTS || axis == last - input ? whole_axis(x, axis) : broadcast_span(node, x, axis, box);
    case PRIM_ATTENTION: return attention_span(node, input, axis, box);
    case PRIM_CONV: return conv_span(node, input, axis, box);
    case PRIM_PACK: return whole_axis(x, axis);
    default:
        if (axis != node->along.axis || (node->prim == PRIM_GATHER && input == 1))
            return broadcast_span(node, x, axis, box);
        return input == 0 && axis < last && length(node->along.reach) ? reached(node, box->axis[axis])
                                                                      : whole_axis(x, axis);
    }
}

Box needed_box(const Node *node, int input, const Box *box) {
    const Shape *shape = &node->in[input]->shape;
    Box needed = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++) {
        Span span = needed_span(node, input, axis, box);
        int64_t lo = clamp64(span.lo, 0, shape->dim[axis]);
        needed.axis[axis] = (Span){lo, clamp64(span.hi, lo, shape->dim[axis])};
    }
    return needed;
}
