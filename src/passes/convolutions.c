/* Rewrites that hand a convolution to its solvers in the form that they are fastest in. simplify() applies them. */
#include "passes/match.h"

static bool is_weight_gradient(const Node *x) {
    return x->prim == PRIM_CONV && x->conv.direction == CONV_BACKWARD_WEIGHTS;
}

/* The outputs along a spatial axis that have a tap within the input's extent. */
static Span touching_input(const Node *conv, int axis) {
    Taps taps = conv->conv.taps[axis - 1];
    int64_t extent = conv->shape.dim[axis],
            lo = clamp64(ceil_div(taps.pad - (taps.size - 1) * taps.dilation, taps.stride), 0, extent);
    return (Span){lo, clamp64(ceil_div(conv->in[0]->shape.dim[axis] + taps.pad, taps.stride), lo, extent)};
}

/* Outputs that read only padding are all alike. Where they are many, one is computed, and frames the others. */
static Value skip_padding(Graph *g, const Node *conv) {
    Box inner = whole_box(&conv->shape);
    Conv cropped = conv->conv;
    Shape extents = conv->shape, pixel = conv->in[0]->shape;
    pixel.dim[0] = 1;
    for (int axis = 1; axis < inner.rank - 1; axis++) {
        inner.axis[axis] = touching_input(conv, axis);
        cropped.taps[axis - 1].pad -= inner.axis[axis].lo * cropped.taps[axis - 1].stride;
        extents.dim[axis] = length(inner.axis[axis]);
        pixel.dim[axis] = 1;
    }
    if (!volume(&extents) || 4 * volume(&extents) > 3 * volume(&conv->shape)) return KEEP;
    Value blank = convolve(g, &cropped, broadcast(g, scalar_like(g, conv->in[0], cropped.fill), pixel), conv->in[1],
                           pixel.dim + 1);
    Value y = convolve(g, &cropped, conv->in[0], conv->in[1], extents.dim + 1);
    for (int axis = inner.rank - 2; axis > 0; axis--) {
        Shape before = y->shape, after = y->shape;
        before.dim[axis] = inner.axis[axis].lo;
        after.dim[axis] = conv->shape.dim[axis] - inner.axis[axis].hi;
        y = concat(g, (Value[]){broadcast(g, blank, before), y, broadcast(g, blank, after)}, 3, axis);
    }
    return y;
}

/* Where the taps along a line of a data gradient neither overlap nor leave gaps, the pixels that they reach are one
 * pixel of as many times the channels. That fills more of the vectors, if the channels are few. */
static Value join_pixels(Graph *g, const Node *dx) {
    enum { FEW = 16 };
    int across = dx->shape.rank - 2;
    Conv conv = dx->conv;
    Taps taps = conv.taps[across - 1];
    Value dy = dx->in[0], w = dx->in[1];
    if (conv.groups > 1 || last_extent(dx) > FEW || taps.size == 1 || taps.size != taps.stride || taps.dilation > 1 ||
        taps.pad || dx->shape.dim[across] != dy->shape.dim[across] * taps.size)
        return KEEP;
    Shape filter = w->shape, extents = dx->shape;
    filter.dim[across - 1] = 1;
    filter.dim[across] *= taps.size;
    extents.dim[across] /= taps.size;
    conv.taps[across - 1] = (Taps){1, 1, 1, 0};
    return reshape(g, convolve(g, &conv, dy, reshape(g, w, filter), extents.dim + 1), dx->shape);
}

/* With one tap, exchanging the operands transposes the gradient. */
static Value exchange_operands(Graph *g, const Node *dw) {
    int last = dw->shape.rank - 1;
    Value x = dw->in[0], dy = dw->in[1];
    Conv conv = dw->conv;
    if (conv.groups > 1) return KEEP;
    for (int axis = 1; axis < last; axis++) {
        Taps taps = conv.taps[axis - 1];
        if (taps.size > 1 || taps.pad || (dy->shape.dim[axis] - 1) * taps.stride >= x->shape.dim[axis]) return KEEP;
    }
    for (int axis = 1; axis < last; axis++) {
        x = slice(g, x, axis, 0, dy->shape.dim[axis], conv.taps[axis - 1].stride);
        conv.taps[axis - 1].stride = 1;
    }
    Shape exchange = identity_order(last + 1);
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
    return transpose(g, add_node(g, exchanged), exchange);
}

/* Vectors run along the columns, so where one side has few channels, the rows are the place for it. */
static bool suits_rows(int64_t channels, int64_t others) {
    enum { FEW = 48 };
    return channels < FEW && channels < others;
}

Value simplify_conv(Graph *g, const Node *conv) {
    if (!is_weight_gradient(conv))
        return conv->conv.direction == CONV_FORWARD ? skip_padding(g, conv) : join_pixels(g, conv);
    Node dw = *conv;
    /* It reads all of both operands, so no chain could cast them band by band; its solvers do that. */
    dw.in = (Value[]){before_widening(g, conv->in[0]), before_widening(g, conv->in[1])};
    Value exchanged = suits_rows(last_extent(dw.in[1]), last_extent(dw.in[0])) ? exchange_operands(g, &dw) : KEEP;
    return exchanged || (dw.in[0] == conv->in[0] && dw.in[1] == conv->in[1]) ? exchanged : add_node(g, dw);
}

/* An exchange also spares the copy into a framework's [K][C]. */
Value simplify_transpose(Graph *g, const Node *view) {
    const Node *dw = view->in[0];
    if (!is_weight_gradient(dw) || dw->uses > 1 || suits_rows(last_extent(dw->in[0]), last_extent(dw))) return KEEP;
    Shape places = inverse_order(view->order);
    Value exchanged = places.dim[places.rank - 1] < places.dim[places.rank - 2] ? exchange_operands(g, dw) : KEEP;
    return exchanged ? transpose(g, exchanged, *view->order) : KEEP;
}
