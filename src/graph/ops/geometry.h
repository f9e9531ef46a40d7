/* Where the windows of a convolution or a pool lie, from the attributes of either dialect. */
#pragma once

#include "graph/ops/compose.h"

typedef struct {
    int rank; /* the spatial axes */
    Taps taps[MAX_SPATIAL];
    int64_t pad_end[MAX_SPATIAL];
    int64_t extents[MAX_SPATIAL]; /* of the result */
} Geometry;

/* The extents between the batch and the channels of x[N][spatial...][C]. */
Shape spatial_shape(Graph *g, const Node *x);

/* Windows of size `kernel` that slide over `input`, as in a convolution or a pool. */
Geometry slide(Graph *g, const Call *call, Shape kernel, Shape input);

/* Windows that each element of `input` is spread over, as in a transposed convolution. */
Geometry spread(Graph *g, const Call *call, Shape kernel, Shape input);

/* Fails unless the gradient dy[N][spatial...][C] has the extents of the result. */
void check_gradient(Graph *g, const Geometry *geometry, const Node *dy);

Value convolve_by(Graph *g, Direction direction, const Geometry *geometry, int64_t groups, Value a, Value b,
                  const int64_t *extents);

#define ONEDNN_WINDOWS                                                                                     \
    ATTR("strides", INTS, REQUIRED), ATTR("pads_begin", INTS, REQUIRED), ATTR("pads_end", INTS, REQUIRED), \
        ATTR("auto_pad", ONE_OF("None|VALID|SAME_UPPER|SAME_LOWER")), DATA_FORMAT

#define ONNX_WINDOWS                                                    \
    ATTR("strides", INTS), ATTR("dilations", INTS), ATTR("pads", INTS), \
        ATTR("auto_pad", ONE_OF("NOTSET|VALID|SAME_UPPER|SAME_LOWER"))

#define ONNX_CONVOLUTION ATTR("kernel_shape", INTS), ONNX_WINDOWS, ATTR("group", INT, 1)
#define ONNX_POOL ATTR("kernel_shape", INTS, REQUIRED), ONNX_WINDOWS, ATTR("ceil_mode", FLAG)
