/* Winograd's transforms, for any tile whose interpolation points are 0, pairs +a and -a, and infinity, in that order.
 * With P(x) the product of x^2 - a^2 over all pairs, and Q(x) the same without one pair, the inputs are weighted by the
 * coefficients of P, (x^2 +- a x) Q and x P. The loops over points are constant, so the compiler works those out. */
#include "backend/kernels/simd.h"

enum { MAX_POINTS = 12, MAX_PAIRS = 5 };

/* Chosen for low error, among numbers whose products are exact. */
INLINE float pair_point(int points, int pair) {
    static const float table[MAX_PAIRS + 1][MAX_PAIRS] = {
        {0}, {1}, {0.625f, 1.5f}, {0.5f, 1, 2}, {0.4375f, 0.8125f, 1.25f, 2.5f}, {0.375f, 0.6875f, 1, 1.5f, 2.75f}};
    return table[points / 2 - 1][pair];
}

/* The coefficients, by powers of x^2, of the product without pair `skipped`. */
INLINE void even_product(int points, int skipped, float *product) {
    UNROLL for (int i = 0; i <= MAX_PAIRS; i++) product[i] = i == 0;
    UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        float a = pair_point(points, pair);
        UNROLL for (int i = MAX_PAIRS; i >= 0; i--) if (pair != skipped) product[i] =
            (i ? product[i - 1] : 0) - a * a * product[i];
    }
}

/* The sum of every other x, weighted by a product of `degree` pairs, whose leading coefficient is 1. */
INLINE vf32 weighted(const vf32 *x, const float *product, int degree) {
    vf32 sum = x[2 * degree];
    UNROLL for (int i = 0; i < degree; i++) sum = add_scaled(sum, product[i], x[2 * i]);
    return sum;
}

INLINE void transform_input_line(WinogradAxis axis, const vf32 *x, vf32 *v) {
    int pairs = axis.points / 2 - 1;
    float product[MAX_PAIRS + 1];
    v[0] = x[0];
    if (axis.points == 1) return;
    even_product(axis.points, -1, product);
    v[0] = weighted(x, product, pairs);
    v[axis.points - 1] = weighted(x + 1, product, pairs);
    UNROLL for (int pair = 0; pair < pairs; pair++) {
        even_product(axis.points, pair, product);
        vf32 even = weighted(x + 2, product, pairs - 1), odd = weighted(x + 1, product, pairs - 1);
        v[2 * pair + 1] = add_scaled(even, pair_point(axis.points, pair), odd);
        v[2 * pair + 2] = add_scaled(even, -pair_point(axis.points, pair), odd);
    }
}

/* The filter as a polynomial, at each point. */
INLINE void transform_weight_line(WinogradAxis axis, const vf32 *w, vf32 *u) {
    int taps = axis.points - axis.outputs + 1;
    u[0] = w[0];
    u[axis.points - 1] = w[taps - 1];
    UNROLL for (int pair = 0; pair < axis.points / 2 - 1; pair++) {
        float a = pair_point(axis.points, pair), power = 1;
        vf32 halves[2] = {w[0], w[1]};
        UNROLL for (int k = 2; k < taps; k++) {
            if (k % 2 == 0) power *= a * a;
            halves[k % 2] = add_scaled(halves[k % 2], power, w[k]);
        }
        u[2 * pair + 1] = add_scaled(halves[0], a, halves[1]);
        u[2 * pair + 2] = add_scaled(halves[0], -a, halves[1]);
    }
}

/* Each point's share is divided by the value there of the polynomial that weighted the inputs. */
INLINE void transform_output_line(WinogradAxis axis, const vf32 *m, vf32 *y) {
    float product[MAX_PAIRS + 1];
    y[0] = m[0];
    if (axis.points == 1) return;
    even_product(axis.points, -1, product);
    UNROLL for (int k = 0; k < axis.outputs; k++) y[k] = k == axis.outputs - 1 ? m[axis.points - 1] : splat(-0.f);
    y[0] = add_scaled(y[0], 1 / product[0], m[0]);
    UNROLL for (int pair = 0; pair < axis.points / 2 - 1; pair++) {
        double a = pair_point(axis.points, pair), scale = 1 / (2 * a * a);
        UNROLL for (int other = 0; other < axis.points / 2 - 1; other++) if (other != pair) scale /=
            a * a - (double)pair_point(axis.points, other) * pair_point(axis.points, other);
        vf32 halves[2] = {m[2 * pair + 1] + m[2 * pair + 2], m[2 * pair + 1] - m[2 * pair + 2]};
        UNROLL for (int k = 0; k < axis.outputs; k++, scale *= a) y[k] = add_scaled(y[k], (float)scale, halves[k % 2]);
    }
}

INLINE void load_points(vf32 *line, int count, const float **from, int64_t stride) {
    UNROLL for (int i = 0; i < count; i++) {
        line[i] = load(*from);
        ADVANCE(*from, stride);
    }
}

INLINE void store_points(const vf32 *line, int count, float **to, int64_t stride) {
    UNROLL for (int i = 0; i < count; i++) {
        store(*to, line[i]);
        ADVANCE(*to, stride);
    }
}

/* What is taken to the points. In a weight gradient, a tile of dy is the filter. */
typedef enum { IMAGE, FILTER } Operand;

INLINE int extent_of(Operand operand, WinogradAxis axis) {
    return operand == IMAGE ? axis.points : axis.points - axis.outputs + 1;
}

INLINE void transform_line(Operand operand, WinogradAxis axis, const vf32 *x, vf32 *v) {
    operand == IMAGE ? transform_input_line(axis, x, v) : transform_weight_line(axis, x, v);
}

/* `x` is where the tile's corner would be. Bit j of columns[i] says that pixel j of row i exists, unless all do. */
INLINE void transform_vector(Operand operand, WinogradAxis down, WinogradAxis across, const float *x,
                             const Patch *patch, const uint32_t *columns, int count, float *to, int64_t point_stride) {
    vf32 half[MAX_POINTS][MAX_POINTS], line[MAX_POINTS], v[MAX_POINTS];
    int64_t pixel_stride = patch->pixel_stride, row_stride = patch->row_stride;
    int height = extent_of(operand, down), width = extent_of(operand, across);
    UNROLL for (int i = 0; i < height; i++) {
        const float *pixel = x;
        uint32_t exists = columns ? columns[i] : 0;
        if (columns) ADVANCE(exists, 0);
        UNROLL for (int j = 0; j < width; j++) {
            line[j] = !columns || __builtin_expect(exists >> j & 1, 1) ? load_some(pixel, count) : splat(0);
            ADVANCE(pixel, pixel_stride);
        }
        ADVANCE(x, row_stride);
        transform_line(operand, across, line, v);
        UNROLL for (int j = 0; j < across.points; j++) half[j][i] = v[j];
    }
    UNROLL for (int j = 0; j < across.points; j++) {
        transform_line(operand, down, half[j], v);
        store_points(v, down.points, &to, point_stride);
    }
}

INLINE void transform_patch(Operand operand, WinogradAxis down, WinogradAxis across, const Patch *x, int64_t channels,
                            float *to, int64_t point_stride) {
    int height = extent_of(operand, down);
    int64_t at = 0;
    if (!x->lo[0] && !x->lo[1] && x->hi[0] == height && x->hi[1] == extent_of(operand, across))
        for (; at + LANES <= channels; at += LANES)
            transform_vector(operand, down, across, x->first + at, x, NULL, LANES, to + at, point_stride);
    if (at == channels) return;
    uint32_t columns[MAX_POINTS];
    UNROLL for (int i = 0; i < height; i++) columns[i] =
        i >= x->lo[0] && i < x->hi[0] ? (1U << x->hi[1]) - (1U << x->lo[1]) : 0;
    const float *corner = x->first + at - x->lo[0] * x->row_stride - x->lo[1] * x->pixel_stride;
    EACH_VECTOR(i, count, channels - at,
                transform_vector(operand, down, across, corner + i, x, columns, count, to + at + i, point_stride));
}

INLINE void transform_weights(WinogradAxis down, WinogradAxis across, const float *w, int64_t depth, int64_t width,
                              int64_t columns, float *to, int64_t point_stride) {
    Patch taps = {.row_stride = extent_of(FILTER, across) * width, .pixel_stride = width};
    for (int64_t k = 0; k < depth; k++, w += extent_of(FILTER, down) * taps.row_stride, to += width)
        for (int64_t at = 0; at < columns; at += LANES)
            transform_vector(FILTER, down, across, w + at, &taps, NULL, LANES, to + at, point_stride);
}

INLINE bool transform_output_vector(WinogradAxis down, WinogradAxis across, const float *from, int64_t point_stride,
                                    int64_t channel, int count, const Patch *y, const Finish *f) {
    vf32 half[MAX_POINTS][MAX_POINTS], line[MAX_POINTS], v[MAX_POINTS], probe = splat(-0.f);
    UNROLL for (int j = 0; j < across.points; j++) {
        load_points(line, down.points, &from, point_stride);
        transform_output_line(down, line, v);
        UNROLL for (int i = 0; i < down.outputs; i++) half[i][j] = v[i];
        probe += v[0] + v[down.outputs - 1]; /* between them, they depend on the whole column */
    }
    if (!all_finite(probe)) return false;
    float *row = y->first + channel;
    UNROLL for (int i = 0; i < down.outputs; i++) {
        if (i == y->hi[0]) break;
        transform_output_line(across, half[i], v);
        finish_tile(v, across.outputs, y->hi[1], 1, count, f, moved(f->bias, channel),
                    moved(f->addend, i * f->addend_line_stride + channel), row, y->pixel_stride);
        ADVANCE(row, y->row_stride);
    }
    return true;
}

INLINE uint32_t transform_output(WinogradAxis down, WinogradAxis across, const float *from, int64_t point_stride,
                                 int64_t channels, const Patch *y, const Finish *finish) {
    uint32_t failed = 0;
    EACH_VECTOR(at, count, channels,
                failed |=
                (uint32_t)!transform_output_vector(down, across, from + at, point_stride, at, count, y, finish)
                << at / LANES);
    return failed;
}

/* Points and outputs down, then across. */
#define EACH_FORM(X) \
    X(6, 4, 6, 4) X(4, 2, 4, 2) X(8, 6, 8, 6) X(8, 4, 8, 4) X(1, 1, 6, 4) X(1, 1, 8, 4) X(1, 1, 12, 6) X(12, 6, 1, 1)

#define DEFINE_INPUT_AND_OUTPUT(p, o, q, r)                                                                           \
    static void input_##p##o##q##r(const Patch *x, int64_t channels, float *to, int64_t point_stride) {               \
        transform_patch(IMAGE, (WinogradAxis){p, o}, (WinogradAxis){q, r}, x, channels, to, point_stride);            \
    }                                                                                                                 \
    static uint32_t output_##p##o##q##r(const float *from, int64_t point_stride, int64_t channels, const Patch *y,    \
                                        const Finish *finish) {                                                       \
        return transform_output((WinogradAxis){p, o}, (WinogradAxis){q, r}, from, point_stride, channels, y, finish); \
    }
#define DEFINE_FORM(p, o, q, r)                                                                                    \
    DEFINE_INPUT_AND_OUTPUT(p, o, q, r)                                                                            \
    static void weights_##p##o##q##r(const float *w, int64_t depth, int64_t width, int64_t columns, float *to,     \
                                     int64_t point_stride) {                                                       \
        transform_weights((WinogradAxis){p, o}, (WinogradAxis){q, r}, w, depth, width, columns, to, point_stride); \
    }
#define LIST_FORM(p, o, q, r) {{{p, o}, {q, r}}, input_##p##o##q##r, weights_##p##o##q##r, output_##p##o##q##r},

EACH_FORM(DEFINE_FORM)
const WinogradForm KERNEL(winograd_forms)[] = {EACH_FORM(LIST_FORM){{{0}}}};

/* The points of one column. Of each transform across, the compiler keeps only the part that gives that column. */
INLINE void multiply_column(const Gemm *g, WinogradAxis axis, int column, int64_t a_point, int64_t c_point) {
    int taps = extent_of(FILTER, axis);
    vf32 sums[MAX_POINTS][FUSED_TILES], line[MAX_POINTS], half[MAX_POINTS], u[MAX_POINTS];
    const float *a[MAX_POINTS], *w = g->b;
    UNROLL for (int i = 0; i < axis.points; i++) {
        a[i] = g->a + (column * axis.points + i) * a_point;
        UNROLL for (int tile = 0; tile < FUSED_TILES; tile++) sums[i][tile] = splat(0);
    }
    int64_t fetched = taps * taps * LANES / axis.points;
    const float *upcoming = (const float *)g->upcoming + column * g->depth * fetched;
    for (int64_t k = 0; k < g->depth; k++, w += taps * taps * LANES, upcoming += fetched) {
        UNROLL for (int at = 0; at < fetched; at += LANES) __builtin_prefetch(upcoming + at, 0, 2);
        UNROLL for (int i = 0; i < taps; i++) {
            UNROLL for (int j = 0; j < taps; j++) line[j] = load(w + (i * taps + j) * LANES);
            transform_weight_line(axis, line, u);
            half[i] = u[column];
        }
        transform_weight_line(axis, half, u);
        UNROLL for (int i = 0; i < axis.points; i++) {
            UNROLL for (int tile = 0; tile < FUSED_TILES; tile++) sums[i][tile] =
                multiply_add(splat(a[i][tile * FUSED_SLICE + k]), u[i], sums[i][tile]);
        }
    }
    UNROLL for (int i = 0; i < axis.points; i++) {
        int64_t at = (column * axis.points + i) * c_point;
        finish_tile(sums[i], FUSED_TILES, FUSED_TILES, 1, LANES, &(Finish){.addend_stride = LANES, -INFINITY, INFINITY},
                    NULL, moved(g->finish.addend, at), g->c + at, LANES);
    }
}

void KERNEL(winograd_fused)(const Gemm *gemm, int64_t a_point, int64_t c_point) {
    UNROLL for (int column = 0; column < 6; column++) if (REGISTERS >= 32)
        multiply_column(gemm, (WinogradAxis){6, 4}, column, a_point, c_point);
}

/* ---- Weight gradients ---- */

#define EACH_GRADIENT_FORM(X) X(6, 3, 6, 3) X(1, 1, 6, 3) X(1, 1, 10, 7) X(10, 7, 1, 1)

#define DEFINE_GRADIENT_FORM(p, o, q, r)                                                                     \
    DEFINE_INPUT_AND_OUTPUT(p, o, q, r)                                                                      \
    static void gradient_##p##o##q##r(const Patch *dy, int64_t channels, float *to, int64_t point_stride) {  \
        transform_patch(FILTER, (WinogradAxis){p, o}, (WinogradAxis){q, r}, dy, channels, to, point_stride); \
    }
#define LIST_GRADIENT_FORM(p, o, q, r) \
    {{{p, o}, {q, r}}, input_##p##o##q##r, gradient_##p##o##q##r, output_##p##o##q##r},

EACH_GRADIENT_FORM(DEFINE_GRADIENT_FORM)
const GradientForm KERNEL(gradient_forms)[] = {EACH_GRADIENT_FORM(LIST_GRADIENT_FORM)};
