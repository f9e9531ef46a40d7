/* A problem as a graph. It is made of primitives, since no op states every problem: a descriptor may crop its input,
 * and int8 has gradients here. */
#include "conv_problem.h"
#include "graph/builders.h"

static Shape tensor_shape(const ConvProblem *p, int which) {
    Shape shape = {p->spatial + 2, {p->batch}};
    for (int i = 0; i < p->spatial; i++) {
        if (which == CONV_W)
            shape.dim[i] = p->taps[i].size;
        else
            shape.dim[i + 1] = which == CONV_X ? p->in[i] : p->out[i];
    }
    bool counts_inputs = which == CONV_W ? p->transposed : which == CONV_X;
    shape.dim[p->spatial + 1] = counts_inputs ? p->in_channels : p->out_channels;
    if (which == CONV_W) shape.dim[p->spatial] = (p->transposed ? p->out_channels : p->in_channels) / p->groups;
    return shape;
}

/* The weights' layouts are those of an image, with their last axis as the batch. */
static snug_tensor tensor_port(Pool *pool, const ConvProblem *p, int which, Dtype dtype) {
    static const char *const names[CONV_TENSORS] = {"x", "w", "y"};
    Shape shape = tensor_shape(p, which);
    snug_tensor port = {names[which], dtype, shape.rank, .strided = true};
    memcpy(port.shape, shape.dim, sizeof port.shape);
    int64_t stride = 1;
    for (int place = shape.rank - 1; place >= 0; place--) {
        int axis = p->channels_last[which] || !place ? place : place == 1 ? shape.rank - 1 : place - 1;
        if (which == CONV_W) axis = (axis + shape.rank - 1) % shape.rank;
        port.strides[axis] = stride;
        stride = checked_mul(pool, stride, shape.dim[axis]);
    }
    return port;
}

/* Integers saturate. */
static Value narrowed(Graph *g, Value x, Dtype dtype) {
    return x->dtype == dtype ? x : cast(g, cast(g, x, SNUG_F32), dtype);
}

static Value with_bias(Graph *g, Value y, Dtype dtype) {
    return add(g, y,
               cast(g, add_input(g, &(snug_tensor){"bias", dtype, 1, {last_extent(y)}, .constant = true}), y->dtype));
}

static Value bias_gradient(Graph *g, Value dy) {
    Value sums =
        reduce(g, FOLD_SUM, is_float(dy->dtype) ? dy : cast(g, dy, SNUG_S32), (1U << (dy->shape.rank - 1)) - 1);
    return reshape(g, sums, SHAPE(last_extent(dy)));
}

Graph *conv_graph(Pool *pool, const void *problem) {
    /* The two operands and the result. A transposed convolution is the data gradient of an ordinary one from y to x. */
    static const int roles[][CONV_TENSORS] = {
        {CONV_X, CONV_W, CONV_Y}, {CONV_Y, CONV_W, CONV_X}, {CONV_X, CONV_Y, CONV_W}};
    const ConvProblem *p = problem;
    Graph *g = graph_create(pool);
    bool of_weights = p->direction == CONV_BACKWARD_WEIGHTS;
    snug_tensor ports[CONV_TENSORS];
    for (int i = 0; i < CONV_TENSORS; i++) {
        int which = roles[p->direction][i];
        ports[i] = tensor_port(pool, p, which, p->dtype[is_float(p->dtype[CONV_X]) ? which : i]);
    }
    ports[1].constant = !of_weights && !p->variable_weights;
    Value a = add_input(g, &ports[0]), b = add_input(g, &ports[1]);
    Conv conv = {p->transposed && !of_weights ? !p->direction : p->direction, p->groups};
    memcpy(conv.taps, p->taps, sizeof conv.taps);
    bool swaps = p->transposed && of_weights;
    Value result = convolve(g, &conv, swaps ? b : a, swaps ? a : b, ports[2].shape + 1);
    Dtype dtype = ports[2].dtype;
    if (p->bias && p->direction == CONV_FORWARD) result = with_bias(g, result, dtype);
    Shape strides = shape_from(ports[2].rank, ports[2].strides), order = storage_order(&result->shape, &strides);
    add_output(g, &(snug_tensor){ports[2].name}, transpose(g, narrowed(g, result, dtype), order));
    if (p->bias && of_weights) add_output(g, &(snug_tensor){"bias"}, narrowed(g, bias_gradient(g, b), dtype));
    return g;
}
