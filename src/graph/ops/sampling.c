/* Sampling an image at positions that are computed at run time, and folding patches back into one. */
#include "graph/ops/geometry.h"

typedef enum { OUTSIDE_ZEROS, OUTSIDE_BORDER, OUTSIDE_REFLECTION } Outside;

/* Pixels, as row-major positions in the spatial axes so far, and their shares of the samples. */
typedef struct {
    Value position, weight;
    Value exists; /* or NULL if all do */
} Neighbours;

/* Grids run from -1 to 1, between the outermost pixels' centres or between their outer edges. */
static double pixels_per_unit(const Call *call, int64_t extent) {
    return (double)(extent - attr_int(call, "align_corners")) / 2;
}

/* Keys' cubic with a = -3/4, for the nearer or the farther pair of taps. */
static Value cubic_weight(Graph *g, Value distance, bool is_near) {
    const double near[] = {1.25, -2.25, 0, 1}, far[] = {-0.75, 3.75, -6, 3}, *terms = is_near ? near : far;
    Value weight = scalar_like(g, distance, terms[0]);
    for (int i = 1; i < 4; i++) weight = plus(g, mul(g, weight, distance), terms[i]);
    return weight;
}

static Value reflected(Graph *g, const Call *call, Value pixel, int64_t extent) {
    double edge = attr_int(call, "align_corners") ? 0 : 0.5, half_period = fmax(2 * pixels_per_unit(call, extent), 1);
    Value phase = with_scalar(g, OP_REM, unary(g, OP_ABS, plus(g, pixel, edge)), 2 * half_period);
    return plus(g, negate(g, unary(g, OP_ABS, plus(g, phase, -half_period))), half_period - edge);
}

/* The `count` pixels that surround each of `at`, coordinates in pixels, side by side on `axis`. */
static Neighbours neighbours_of(Graph *g, const Call *call, Value at, int64_t extent, int axis, int count) {
    Value offsets = plus(g, iota(g, at->dtype, list_shape(at, axis, count), axis), 1 - 0.5 * count);
    Value pixel = count == 1 ? unary(g, OP_ROUND, at) : add(g, unary(g, OP_FLOOR, at), offsets);
    Value distance = unary(g, OP_ABS, sub(g, at, pixel));
    Value weight = count == 1 ? scalar_like(g, at, 1) : one_minus(g, distance);
    if (count == 4)
        weight = where(g, below(g, distance, 1), cubic_weight(g, distance, true), cubic_weight(g, distance, false));
    Outside outside = attr_choice(call, "padding_mode");
    Value inside =
        clamp(g, outside == OUTSIDE_REFLECTION ? reflected(g, call, pixel, extent) : pixel, 0, (double)extent - 1);
    return (Neighbours){cast(g, inside, SNUG_S32), weight,
                        outside == OUTSIDE_ZEROS ? binary(g, OP_EQUAL, inside, pixel) : NULL};
}

/* Taps are worked out as [N][neighbours along each axis...][samples]. */
static Value grid_sample(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]), grid = call->in[1];
    Shape extents = spatial_shape(g, x);
    int last = rank_of(x) - 1, count = (int[]){2, 2, 1, 4, 4}[attr_choice(call, "mode")];
    REQUIRE(g, rank_of(grid) == rank_of(x) && last_extent(grid) == extents.rank && volume(&extents) <= INT32_MAX,
            "a grid of shape %s does not suit shape %s", shape_of(g, grid), shape_of(g, call->in[0]));
    Shape samples = list_shape(x, last, extent_product(grid, 1, last));
    samples.dim[0] = extent_of(grid, 0);
    Neighbours all = {0};
    for (int axis = 0; axis < extents.rank; axis++) {
        int64_t extent = extents.dim[axis];
        Value unit = reshape(g, slice(g, grid, last, extents.rank - 1 - axis, 1, 1), samples);
        Value at = plus(g, times(g, unit, pixels_per_unit(call, extent)), (double)(extent - 1) / 2);
        Neighbours own = neighbours_of(g, call, at, extent, axis + 1, count);
        all = !axis ? own
                    : (Neighbours){add(g, times(g, all.position, (double)extent), own.position),
                                   mul(g, all.weight, own.weight), own.exists ? both(g, all.exists, own.exists) : NULL};
    }
    Value position = all.exists ? keep_if(g, all.exists, all.position, -1) : all.position;
    Shape taps = SHAPE(samples.dim[0], extent_product(position, 1, last + 1), 1);
    Value y = resample(g, merge_axes(g, x, 1, last), reshape(g, position, taps),
                       reshape(g, broadcast(g, all.weight, position->shape), taps), 1, samples.dim[last]);
    return from_channels_last(g, call, regroup(g, y, 1, 2, spatial_shape(g, grid)));
}

static Value affine_grid(Graph *g, const Call *call) {
    Value theta = call->in[0];
    Value image =
        to_channels_last(g, call, filled(g, theta->dtype, to_shape(g->pool, static_ints(g, call, 1, NULL)), 0));
    Shape extents = spatial_shape(g, image), columns = image->shape;
    require_shape(g, theta, SHAPE(extent_of(image, 0), extents.rank, extents.rank + 1), "theta");
    for (int axis = 1; axis < columns.rank; axis++) columns.dim[axis] = axis > extents.rank ? extents.rank : 1;
    Value grid = reshape(g, slice(g, theta, 2, extents.rank, 1, 1), columns);
    for (int axis = 0; axis < extents.rank; axis++) {
        int64_t extent = extents.dim[axis];
        Value at = plus(g, coordinates(g, theta->dtype, image, axis + 1), (double)(1 - extent) / 2);
        Value column = reshape(g, slice(g, theta, 2, extents.rank - 1 - axis, 1, 1), columns);
        grid = add(g, grid, mul(g, column, extent > 1 ? times(g, at, 1 / pixels_per_unit(call, extent)) : at));
    }
    return grid;
}

/* Adds the patches into the padded image, then cuts the padding off. */
static Value fold_patches(Graph *g, const Call *call) {
    Value x = call->in[0];
    Shape image = to_shape(g->pool, static_ints(g, call, 1, NULL)),
          kernel = to_shape(g->pool, static_ints(g, call, 2, NULL));
    require_rank(g, x, 3, "x");
    REQUIRE(g, image.rank && image.rank <= MAX_SPATIAL, "the image must have 1 to %d axes", MAX_SPATIAL);
    int64_t taps = volume(&filled(g, x->dtype, kernel, 0)->shape);
    Geometry geometry = slide(g, call, kernel, filled(g, x->dtype, image, 0)->shape);
    Shape patches = kernel, padded = SHAPE(extent_of(x, 0), extent_of(x, 1) / taps);
    for (int i = 0; i < image.rank; i++) append_axis(g->pool, &patches, geometry.extents[i]);
    Value position = integer(g, SNUG_S64, 0);
    for (int i = 0; i < image.rank; i++) {
        append_axis(g->pool, &padded, checked_add(g->pool, image.dim[i] + geometry.taps[i].pad, geometry.pad_end[i]));
        Value at = add(g, times(g, iota(g, SNUG_S64, patches, i), (double)geometry.taps[i].dilation),
                       times(g, iota(g, SNUG_S64, patches, image.rank + i), (double)geometry.taps[i].stride));
        position = add(g, times(g, position, (double)padded.dim[2 + i]), at);
    }
    Value zeros = merge_axes(g, filled(g, x->dtype, padded, 0), 2, padded.rank);
    Value updates = regroup(g, x, 1, 3, SHAPE(padded.dim[1], volume(&position->shape)));
    Value y = reshape(g, scatter(g, FOLD_SUM, zeros, with_rank(g, flatten(g, position), 3), updates, 2), padded);
    for (int i = 0; i < image.rank; i++) y = slice(g, y, 2 + i, geometry.taps[i].pad, image.dim[i], 1);
    return y;
}

const Op sampling_ops[] = {
    {NULL, "GridSample", grid_sample, "x grid",
     ATTRS({"mode", ONE_OF("linear|bilinear|nearest|cubic|bicubic")},
           {"padding_mode", ONE_OF("zeros|border|reflection")}, {"align_corners", FLAG}),
     MIXED},
    {NULL, "AffineGrid", affine_grid, "theta size!", "grid", ATTRS({"align_corners", FLAG})},
    {NULL, "Col2Im", fold_patches, "x image_shape! block_shape!",
     ATTRS({"strides", INTS}, {"dilations", INTS}, {"pads", INTS}), INTEGERS},
    {0},
};
