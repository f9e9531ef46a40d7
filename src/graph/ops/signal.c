/* Window functions and Fourier transforms. A transform is a product with its matrix, which suits the frame sizes of
 * speech models. The last axis of a signal holds its real part and perhaps an imaginary one. */
#include "graph/ops/compose.h"

typedef enum { HANN, HAMMING, BLACKMAN } Taper;

enum { MAX_POINTS = 4096 };

static Value taper(Graph *g, const Call *call) {
    double terms[][3] = {[HANN] = {0.5, 0.5}, [HAMMING] = {25.0 / 46, 21.0 / 46}, [BLACKMAN] = {0.42, 0.5, 0.08}};
    if (call->op->opset >= 29) {
        terms[HAMMING][0] = attr_float(call, "alpha");
        terms[HAMMING][1] = attr_float(call, "beta");
    }
    const double *term = terms[call->row->variant];
    int64_t size = static_int(g, call, 0, NULL);
    Dtype dtype = onnx_dtype(g->pool, attr_int(call, "output_datatype"));
    Value angle =
        times(g, iota(g, wide_float(dtype), SHAPE(size), 0), 2 * M_PI / ((double)size - !attr_int(call, "periodic")));
    Value overtone = times(g, unary(g, OP_COS, times(g, angle, 2)), term[2]);
    return cast(g, plus(g, sub(g, overtone, times(g, unary(g, OP_COS, angle), term[1])), term[0]), dtype);
}

static int64_t checked_points(Graph *g, int64_t points) {
    REQUIRE(g, points > 0, "the transform's length must be positive");
    if (points > MAX_POINTS) fail(g->pool, SNUG_UNSUPPORTED, "a transform may have at most %d points", MAX_POINTS);
    return points;
}

/* [inputs][parts of x][outputs * 2]: multiplies input j by e^(direction 2 pi i j k / points) for output k. */
static Value fourier_matrix(Graph *g, const Node *x, int64_t points, int64_t inputs, int64_t outputs, int direction) {
    int64_t parts = last_extent(x);
    REQUIRE(g, parts == 1 || parts == 2, "the last extent of shape %s is neither 1 (real) nor 2 (complex)",
            shape_of(g, x));
    Shape shape = SHAPE(inputs, parts, 2 * outputs);
    void *matrix = NEW(g->pool, char, bytes_of(x->dtype, volume(&shape)));
    for (int64_t j = 0, at = 0; j < inputs; j++)
        for (int part = 0; part < parts; part++)
            for (int64_t k = 0; k < outputs; k++) {
                double angle = 2 * M_PI * direction * (double)(j * k % points) / (double)points + part * M_PI_2;
                store_number(x->dtype, matrix, at++, (Number){.f = cos(angle)});
                store_number(x->dtype, matrix, at++, (Number){.f = sin(angle)});
            }
    return constant(g, x->dtype, shape, matrix);
}

/* Each bin of a one-sided spectrum also stands for its mirror image, unless it is its own. */
static Value count_mirrors(Graph *g, Value x, int axis, int64_t points) {
    Value bin = coordinates(g, x->dtype, x, axis);
    return where(g, both(g, above(g, bin, 0), below(g, bin, (double)points / 2)), times(g, x, 2), x);
}

static Value fourier_transform(Graph *g, const Call *call) {
    Value x = call->in[0];
    int64_t given_axis = call->in[2]            ? static_int(g, call, 2, NULL)
                         : call->op->opset < 20 ? attr_int(call, "axis")
                                                : -2;
    int axis = wrap_axis(g->pool, given_axis, rank_of(x)), last = rank_of(x) - 1;
    REQUIRE(g, axis != last, "the last axis holds the real and imaginary parts");
    bool inverse = attr_int(call, "inverse"), onesided = attr_int(call, "onesided"), to_real = inverse && onesided;
    int64_t extent = extent_of(x, axis);
    int64_t points = checked_points(g, call->in[1] ? static_int(g, call, 1, NULL)
                                       : to_real   ? 2 * (extent - 1)
                                                   : extent);
    int64_t inputs = min64(extent, to_real ? points / 2 + 1 : points),
            outputs = onesided && !inverse ? points / 2 + 1 : points;

    x = slice(g, x, axis, 0, inputs, 1);
    Value matrix = merge_axes(g, fourier_matrix(g, x, points, inputs, outputs, inverse ? 1 : -1), 0, 2);
    if (to_real) x = count_mirrors(g, x, axis, points);
    Value y = numpy_matmul(g, merge_axes(g, move_axis(g, x, axis, last - 1), last - 1, last + 1), matrix);
    y = move_axis(g, regroup(g, y, last - 1, last, SHAPE(outputs, 2)), last - 1, axis);
    return times(g, to_real ? slice(g, y, last, 0, 1, 1) : y, inverse ? 1 / (double)points : 1);
}

/* Sliding the matrix along the signal is a convolution. */
static Value short_time_transform(Graph *g, const Call *call) {
    Value x = call->in[0], taper_values = call->in[2];
    if (rank_of(x) == 2) x = regroup(g, x, 2, 2, SHAPE(1));
    require_rank(g, x, 3, "the signal");
    int64_t frame = taper_values ? volume(&taper_values->shape) : extent_of(x, 1);
    int64_t points = checked_points(g, call->in[3] ? static_int(g, call, 3, NULL) : frame);
    int64_t bins = attr_int(call, "onesided") ? points / 2 + 1 : points;
    Value matrix = fourier_matrix(g, x, points, points, bins, -1);
    if (taper_values) matrix = mul(g, matrix, along(g, taper_values, matrix, 0));
    Conv conv = {CONV_FORWARD, 1, {{points, static_int(g, call, 1, NULL), 1, 0}}};
    int64_t frames = output_extent(g, conv.taps[0], extent_of(x, 1), 0);
    return regroup(g, convolve(g, &conv, x, matrix, &frames), 2, 3, SHAPE(bins, 2));
}

#define TAPER ATTR("periodic", FLAG, 1), ATTR("output_datatype", INT, 1)

const Op signal_ops[] = {
    {NULL, "HannWindow", taper, "size!", ATTRS(TAPER), ANY_TYPE, HANN},
    {NULL, "HammingWindow", taper, "size!", ATTRS(TAPER, {"alpha", FLOAT, 0.54}, {"beta", FLOAT, 0.46}), ANY_TYPE,
     HAMMING},
    {NULL, "BlackmanWindow", taper, "size!", ATTRS(TAPER), ANY_TYPE, BLACKMAN},
    {NULL, "DFT", fourier_transform, "x length!? axis!?",
     ATTRS({"axis", INT, 1}, {"inverse", FLAG}, {"onesided", FLAG})},
    {NULL, "STFT", short_time_transform, "x step! window? length!?", ATTRS({"onesided", FLAG, 1})},
    {0},
};
