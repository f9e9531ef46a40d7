/* Resizing, one axis at a time: each output is a weighted sum of a few inputs, found at compile time. */
#include "graph/ops/compose.h"

/* In the order of the attributes' choices. A filter's number is also its radius. */
typedef enum { NEAREST, LINEAR, CUBIC } Filter;
typedef enum { HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, PYTORCH, SYMMETRIC, HALF_PIXEL_NN, CROP } Mapping;
typedef enum { HALF_DOWN, HALF_UP, ROUND_DOWN, ROUND_UP, UP_IF_SHRINKING } Rounding;

typedef struct {
    int64_t in, out;
    double span;     /* in times the scale, which `out` rounds */
    double from, to; /* the part that CROP reads, as fractions */
} Axis;

typedef struct {
    Filter filter;
    Mapping mapping;
    Rounding rounding;
    bool antialias, exclude_outside;
    double cubic;
    Axis axes[MAX_RANK];
} Resize;

/* Output o is the sum over k of weights[k][o] times input sources[k][o], unless that is -1. */
typedef struct {
    int64_t taps, outputs, *sources;
    double *weights;
} Table;

/* A scale such as 0.6 is not exact in f32, but dividing by it in f32 lands on the pixel that was meant. */
static double unscaled(const Resize *r, const Axis *a, double x) {
    x = x * (double)a->in / a->span;
    return r->filter == NEAREST && r->mapping != SYMMETRIC && a->span != (double)a->out ? (float)x : x;
}

static double source_of(const Resize *r, const Axis *a, int64_t output) {
    double o = (double)output, in = (double)a->in, last = (double)a->out - 1, centre = unscaled(r, a, o + 0.5) - 0.5;
    switch (r->mapping) {
    case ALIGN_CORNERS: return a->out == 1 ? 0 : o * (in - 1) / last;
    case ASYMMETRIC: return unscaled(r, a, o);
    case PYTORCH: return a->out > 1 ? centre : 0;
    case SYMMETRIC: return centre + in / 2 * (1 - (double)a->out / a->span);
    case HALF_PIXEL_NN: return centre + 0.5;
    case CROP: return (in - 1) * (a->out == 1 ? (a->from + a->to) / 2 : a->from + o * (a->to - a->from) / last);
    default: return centre;
    }
}

static double filter_weight(const Resize *r, double distance) {
    double d = fabs(distance), a = r->cubic;
    if (r->filter == LINEAR) return fmax(1 - d, 0);
    return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

static double nearest(Rounding rounding, const Axis *a, double x) {
    switch (rounding) {
    case HALF_DOWN: return ceil(x - 0.5);
    case HALF_UP: return floor(x + 0.5);
    case ROUND_DOWN: return floor(x);
    case ROUND_UP: return ceil(x);
    default: return a->span < (double)a->in ? ceil(x) : floor(x);
    }
}

static Table new_table(Pool *pool, int64_t taps, int64_t outputs) {
    int64_t size = checked_mul(pool, taps, outputs);
    if (size > 1 << 24) fail(pool, SNUG_UNSUPPORTED, "a resized axis may have at most 2^24 taps over all its outputs");
    return (Table){taps, outputs, NEW(pool, int64_t, size), NEW(pool, double, size)};
}

static Table make_table(Pool *pool, const Resize *r, const Axis *a) {
    double squeeze = r->antialias ? fmin(a->span / (double)a->in, 1) : 1;
    int64_t half = (int64_t)ceil(r->filter / squeeze), taps = max64(2 * half, 1);
    Table t = new_table(pool, taps, a->out);
    for (int64_t o = 0; o < a->out; o++) {
        double x = fmin(fmax(source_of(r, a, o), -2), (double)a->in + 1), total = 0;
        for (int64_t k = 0; k < taps; k++) {
            int64_t source =
                r->filter == NEAREST ? (int64_t)nearest(r->rounding, a, x) : (int64_t)floor(x) - half + 1 + k;
            double weight = r->filter == NEAREST ? 1 : filter_weight(r, ((double)source - x) * squeeze);
            if (r->filter != NEAREST && r->exclude_outside && (source < 0 || source >= a->in)) weight = 0;
            t.sources[k * a->out + o] = clamp64(source, 0, a->in - 1);
            t.weights[k * a->out + o] = weight;
            total += weight;
        }
        for (int64_t k = 0; k < taps && total != 0; k++) t.weights[k * a->out + o] /= total;
    }
    return t;
}

/* What each input gets back from the outputs that read it. */
static Table transposed(Pool *pool, const Table *t, int64_t inputs) {
    int64_t *readers = new_table(pool, 1, inputs).sources, most = 1;
    for (int64_t at = 0; at < t->taps * t->outputs; at++) most = max64(most, ++readers[t->sources[at]]);
    Table back = new_table(pool, most, inputs);
    for (int64_t at = 0; at < most * inputs; at++) back.sources[at] = -1;
    /* In the order of the outputs, so that the same tap of neighbouring inputs reads neighbours. */
    for (int64_t o = t->outputs - 1; o >= 0; o--) {
        for (int64_t at = o; at < t->taps * t->outputs; at += t->outputs) {
            int64_t place = --readers[t->sources[at]] * inputs + t->sources[at];
            back.sources[place] = o;
            back.weights[place] = t->weights[at];
        }
    }
    return back;
}

static bool is_unchanged(const Axis *a) {
    return a->in == a->out && a->span == (double)a->in && a->from == 0 && a->to == 1;
}

static bool repeats_each(const Table *t, const Axis *a) {
    bool repeats = t->taps == 1 && a->out && a->out % a->in == 0;
    for (int64_t o = 0; repeats && o < a->out; o++) repeats = t->sources[o] == o / (a->out / a->in);
    return repeats;
}

/* Knowing which rows it reads lets a chain pass through the step. */
static Value with_reach(Value step, const Table *t) {
    Span reach = NO_SPAN;
    for (int64_t at = 0; at < t->taps * t->outputs; at++) {
        int64_t offset = t->sources[at] - level_with(step, at % t->outputs);
        if (t->sources[at] >= 0) reach = hull(reach, (Span){offset, offset + 1});
    }
    if (reach.lo < reach.hi) step->along.reach = reach;
    return step;
}

static Value weigh(Graph *g, Value x, int axis, const Table *t) {
    Shape shape = list_shape(x, axis, t->taps * t->outputs);
    Value sources = constant(g, SNUG_S64, shape, t->sources), weights = constant(g, SNUG_F64, shape, t->weights);
    return with_reach(resample(g, x, sources, weights, axis, t->outputs), t);
}

static Value sources_of(Graph *g, const Table *t) { return constant(g, SNUG_S64, SHAPE(t->outputs), t->sources); }

/* The taps of a pixel are all the pairs of those of its row and its column. */
static Table for_pixels(Pool *pool, const Table *rows, const Table *columns, int64_t width) {
    Table t = new_table(pool, rows->taps * columns->taps, rows->outputs * columns->outputs);
    for (int64_t at = 0; at < t.taps * t.outputs; at++) {
        int64_t tap = at / t.outputs, pixel = at % t.outputs;
        int64_t down = tap / columns->taps * rows->outputs + pixel / columns->outputs,
                across = tap % columns->taps * columns->outputs + pixel % columns->outputs;
        t.sources[at] = rows->sources[down] * width + columns->sources[across];
        t.weights[at] = rows->weights[down] * columns->weights[across];
    }
    return t;
}

/* One pass picks or blends the pixels of x[N][H][W][C], where their list is small, and small beside the result. */
static Value resize_pixels(Graph *g, const Resize *r, Value x) {
    enum { MOST_PIXELS = 1 << 13, FEWEST_CHANNELS = 16, MOST_TAPS = 4 };
    const Axis *down = &r->axes[1], *across = &r->axes[2];
    if (r->mapping == CROP || rank_of(x) != 4 || !is_unchanged(&r->axes[0]) || !is_unchanged(&r->axes[3]) ||
        last_extent(x) < FEWEST_CHANNELS || is_unchanged(down) || is_unchanged(across) ||
        down->out * across->out > MOST_PIXELS || (r->filter != NEAREST && !is_dense(&x->shape, &x->strides)))
        return NULL;
    Table rows = make_table(g->pool, r, down), columns = make_table(g->pool, r, across);
    if ((repeats_each(&rows, down) && repeats_each(&columns, across)) || rows.taps * columns.taps > MOST_TAPS)
        return NULL;
    Table pixels = for_pixels(g->pool, &rows, &columns, across->in);
    x = regroup(g, x, 1, 3, SHAPE(1, down->in * across->in));
    if (r->filter == NEAREST)
        return gather(g, x, reshape(g, sources_of(g, &pixels), SHAPE(1, down->out, across->out, 1)), 2);
    return regroup(g, weigh(g, x, 2, &pixels), 1, 3, SHAPE(down->out, across->out));
}

static Value extrapolate(Graph *g, const Call *call, const Resize *r, Value y, int axis) {
    const Axis *a = &r->axes[axis];
    bool *is_inside = NEW(g->pool, bool, a->out);
    for (int64_t o = 0; o < a->out; o++)
        is_inside[o] = source_of(r, a, o) >= 0 && source_of(r, a, o) <= (double)a->in - 1;
    Value mask = along(g, constant(g, SNUG_BOOLEAN, SHAPE(a->out), is_inside), y, axis);
    return keep_if(g, mask, y, attr_float(call, "extrapolation_value"));
}

/* An inner axis has the shortest runs to move, so it is done while the tensor is smallest. */
static Shape order_of_passes(const Resize *r, int rank) {
    Shape order = {0};
    for (int axis = 0; axis < rank; axis++)
        if (r->axes[axis].out < r->axes[axis].in) order.dim[order.rank++] = axis;
    for (int axis = rank - 1; axis >= 0; axis--)
        if (r->axes[axis].out >= r->axes[axis].in) order.dim[order.rank++] = axis;
    return order;
}

static Value resize(Graph *g, const Call *call, const Resize *r, Value x) {
    Value at_once = resize_pixels(g, r, x);
    if (at_once) return at_once;
    Shape repeats = x->shape;
    Shape order = order_of_passes(r, rank_of(x));
    for (int i = 0; i < order.rank; i++) {
        int axis = (int)order.dim[i];
        const Axis *a = &r->axes[axis];
        repeats.dim[axis] = 1;
        if (is_unchanged(a)) continue;
        Table t = make_table(g->pool, r, a);
        if (r->mapping != CROP && repeats_each(&t, a)) {
            repeats.dim[axis] = a->out / a->in;
            continue;
        }
        Value y = r->filter == NEAREST ? with_reach(take(g, x, sources_of(g, &t), axis), &t) : weigh(g, x, axis, &t);
        x = r->mapping == CROP ? extrapolate(g, call, r, y, axis) : y;
    }
    return repeat(g, x, &repeats, REPEAT_EACH);
}

/* ---- From attributes to axes ---- */

static Resize unchanged(const Node *x) {
    Resize r = {0};
    for (int axis = 0; axis < rank_of(x); axis++) {
        int64_t extent = extent_of(x, axis);
        r.axes[axis] = (Axis){extent, extent, (double)extent, 0, 1};
    }
    return r;
}

static void set_size(Graph *g, Axis *a, double size, double span) {
    REQUIRE(g, size >= 0 && size <= INT32_MAX && (a->in || size == 0), "an extent of %lld cannot be resized to %g",
            (long long)a->in, size);
    a->out = (int64_t)size;
    a->span = size == 0 ? (double)a->in : span;
}

/* The one scale for all the axes that keep_aspect_ratio_policy asks for: the least or the greatest of theirs. */
static double shared_scale(const Call *call, const Resize *r, const Shape *axes, Ints sizes) {
    double shared = NAN;
    for (int i = 0; i < axes->rank; i++) {
        double own = (double)sizes.at[i] / (double)r->axes[axes->dim[i]].in;
        shared = attr_is(call, "keep_aspect_ratio_policy", "not_larger") ? fmin(shared, own) : fmax(shared, own);
    }
    return shared;
}

/* oneDNN maps coordinates by the rounded size, and ONNX by the scale itself. */
static void set_sizes(Graph *g, const Call *call, Resize *r, const Shape *axes, Ints sizes, Floats scales) {
    REQUIRE(g, !sizes.count != !scales.count, "it needs either sizes or scales");
    REQUIRE(g, sizes.count + scales.count == axes->rank, "there are %lld sizes or scales for %d axes",
            (long long)(sizes.count + scales.count), axes->rank);
    for (int i = 0; i < axes->rank; i++) {
        Axis *a = &r->axes[axes->dim[i]];
        if (scales.count) {
            double size = floorf((float)a->in * scales.at[i]);
            set_size(g, a, size, is_onnx(call) ? (double)a->in * scales.at[i] : size);
        } else {
            bool is_shared = attr_choice(call, "keep_aspect_ratio_policy");
            double span = is_shared ? (double)a->in * shared_scale(call, r, axes, sizes) : (double)sizes.at[i];
            set_size(g, a, round(span), span);
        }
    }
}

static void set_regions(Graph *g, const Call *call, Resize *r, const Shape *axes) {
    Floats roi = static_floats(g, call, 1, NULL);
    REQUIRE(g, roi.count == 2L * axes->rank, "roi has %lld entries for %d axes", (long long)roi.count, axes->rank);
    for (int i = 0; i < axes->rank; i++) {
        r->axes[axes->dim[i]].from = roi.at[i];
        r->axes[axes->dim[i]].to = roi.at[axes->rank + i];
    }
}

/* Upsample, and Resize in opset 10, have their scales second and know one mapping. */
static Value onnx_resize(Graph *g, const Call *call) {
    Value x = call->in[0];
    bool is_old = call->row->variant || call->op->opset < 11;
    Resize r = unchanged(x);
    r.filter = attr_choice(call, "mode");
    r.mapping = is_old ? ASYMMETRIC : attr_choice(call, "coordinate_transformation_mode");
    r.rounding = is_old ? UP_IF_SHRINKING : attr_choice(call, "nearest_mode");
    r.antialias = attr_int(call, "antialias");
    r.exclude_outside = attr_int(call, "exclude_outside");
    r.cubic = attr_float(call, "cubic_coeff_a");

    Shape axes = listed_axes(g->pool, attr_ints(call, "axes"), rank_of(x));
    set_sizes(g, call, &r, &axes, static_ints(g, call, 3, NULL), static_floats(g, call, is_old ? 1 : 2, "scales"));
    if (r.mapping == CROP) set_regions(g, call, &r, &axes);
    if (r.filter != NEAREST && !is_float(x->dtype)) {
        Value y = resize(g, call, &r, cast(g, x, dtypes[x->dtype].bits < 32 ? SNUG_F32 : SNUG_F64));
        return cast(g, unary(g, OP_ROUND, y), x->dtype);
    }
    if (rank_of(x) < 4 || r.filter != NEAREST) return resize(g, call, &r, x);

    /* Repeating elements splits and joins axes, which a later change of layout could not pass. */
    Axis channels = r.axes[1];
    memmove(r.axes + 1, r.axes + 2, (rank_of(x) - 2) * sizeof channels);
    r.axes[rank_of(x) - 1] = channels;
    return from_channels_last(g, call, resize(g, call, &r, to_channels_last(g, call, x)));
}

/* For x[N][spatial...][C]. `like`, if not NULL, has the sizes, should they be given only at run time. */
static Resize onednn_resize(Graph *g, const Call *call, const Node *x, const Node *like) {
    Resize r = unchanged(x);
    r.filter = attr_is(call, "mode", "nearest") ? NEAREST : LINEAR;
    r.mapping = attr_choice(call, "coordinate_transformation_mode");
    r.rounding = HALF_UP;
    Shape axes = {.rank = rank_of(x) - 2};
    for (int i = 0; i < axes.rank; i++) axes.dim[i] = i + 1;
    int input = call->row->variant;
    Ints sizes = like && is_run_time(g, call, input) ? (Ints){axes.rank, like->shape.dim + 1}
                                                     : static_ints(g, call, input, "sizes");
    set_sizes(g, call, &r, &axes, sizes, attr_floats(call, "scales"));
    return r;
}

static Value interpolate(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]), like = NULL;
    if (is_run_time(g, call, 1))
        like = to_channels_last(g, call, filled(g, SNUG_F32, stated_shape(g, call, 1, NULL, rank_of(x)), 0));
    Resize r = onednn_resize(g, call, x, like);
    return from_channels_last(g, call, resize(g, call, &r, x));
}

static Value interpolate_backward(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]), dy = to_channels_last(g, call, call->in[1]);
    require_rank(g, dy, rank_of(x), "the gradient");
    Resize r = onednn_resize(g, call, x, dy);
    for (int axis = 0; axis < rank_of(x); axis++) {
        const Axis *a = &r.axes[axis];
        REQUIRE(g, extent_of(dy, axis) == a->out, "the gradient has an extent of %lld where the forward op gives %lld",
                (long long)extent_of(dy, axis), (long long)a->out);
        if (is_unchanged(a)) continue;
        Table t = make_table(g->pool, &r, a);
        t = transposed(g->pool, &t, a->in);
        dy = weigh(g, dy, axis, &t);
    }
    return from_channels_last(g, call, dy);
}

#define INTERPOLATION                                                                                           \
    ATTRS({"mode", ONE_OF("nearest|linear|bilinear|trilinear"), REQUIRED}, {"sizes", INTS}, {"scales", FLOATS}, \
          {"coordinate_transformation_mode", ONE_OF("half_pixel|align_corners")}, DATA_FORMAT)

const Op resize_ops[] = {
    {"Interpolate", NULL, interpolate, "x sizes!?", INTERPOLATION, .variant = 1},
    {"InterpolateBackward", NULL, interpolate_backward, "x dy sizes!?", "dx", INTERPOLATION, .variant = 2},
    {NULL, "Resize", onnx_resize, "x roi!? scales!? sizes!?",
     ATTRS({"mode", ONE_OF("nearest|linear|cubic")},
           {"coordinate_transformation_mode", ONE_OF("half_pixel|align_corners|asymmetric|pytorch_half_pixel|"
                                                     "half_pixel_symmetric|tf_half_pixel_for_nn|tf_crop_and_resize")},
           {"nearest_mode", ONE_OF("round_prefer_floor|round_prefer_ceil|floor|ceil")}, {"axes", INTS},
           {"keep_aspect_ratio_policy", ONE_OF("stretch|not_larger|not_smaller")}, {"antialias", FLAG},
           {"exclude_outside", FLAG}, {"cubic_coeff_a", FLOAT, -0.75}, {"extrapolation_value", FLOAT, 0}),
     INTEGERS | MIXED},
    {NULL, "Upsample", onnx_resize, "x scales!?", ATTRS({"mode", ONE_OF("nearest|linear")}, {"scales", FLOATS}),
     INTEGERS | MIXED, 1},
    {0},
};
