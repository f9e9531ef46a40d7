/* Windows that treat each channel alone: depthwise convolution and pooling. */
#include "backend/kernels/simd.h"

/* Networks halve 224 pixels down to 7. */
enum { PIXELS = 7, MAX_TAPS = 7 };

/* Some pixels of each line. */
typedef struct {
    const WindowRow *row;
    int64_t pixel, first; /* the first of them, and its first column */
    int pixels;
    uint32_t columns; /* bit i: column first + i is in the input, and one of these pixels reads it */
} Stretch;

INLINE void finish_line(const Stretch *s, vf32 *sums, int64_t line, int64_t channel, int count) {
    const WindowRow *r = s->row;
    const Finish *f = &r->finish;
    finish_tile(sums, PIXELS, s->pixels, 1, count, f, moved(f->bias, channel),
                moved(f->addend, line * f->addend_line_stride + s->pixel * f->addend_stride + channel),
                r->out + line * r->out_line_stride + s->pixel * r->out_stride + channel, r->out_stride);
}

/* Loads each input once, for all the pixels that use it. */
INLINE void convolve_square(const Stretch *s, int64_t channel, int count, int size, int stride, int lines) {
    const WindowRow *r = s->row;
    const float *weights = r->weights + channel / LANES * r->weight_stride;
    int64_t in_stride = r->in_stride, start = s->first * in_stride + channel;
    UNROLL for (int line = 0; line < lines; line++) if (s->pixels == PIXELS) prefetch_tile(
        r->out + line * r->out_line_stride + s->pixel * r->out_stride + channel, r->out_stride, PIXELS, 1, true);
    vf32 sums[DEPTHWISE_LINES][PIXELS], w[DEPTHWISE_LINES][MAX_TAPS];
    UNROLL for (int i = 0; i < lines * PIXELS; i++) sums[i / PIXELS][i % PIXELS] = splat(0);
    UNROLL for (int y = 0; y < (lines - 1) * stride + size; y++) {
        uint32_t columns = r->rows[y] ? s->columns : 0;
        const float *at = (r->rows[y] ? r->rows[y] : weights) + start;
        ADVANCE(columns, 0);
        UNROLL for (int column = 0; column < (PIXELS - 1) * stride + size; column++) {
            vf32 x = __builtin_expect(columns >> column & 1, 1) ? load_some(at, count) : splat(0);
            ADVANCE(at, in_stride);
            UNROLL for (int line = 0; line < lines; line++) {
                int j = y - line * stride;
                if (j < 0 || j >= size) continue;
                if (column < size) w[line][column] = load(weights + (j * size + column) * LANES);
                UNROLL for (int i = 0; i < PIXELS; i++) if (column >= i * stride && column < i * stride + size)
                    sums[line][i] = multiply_add(x, w[line][column - i * stride], sums[line][i]);
            }
        }
    }
    UNROLL for (int line = 0; line < lines; line++) finish_line(s, sums[line], line, channel, count);
}

static void convolve_any(const Stretch *s, int64_t line, int64_t channel, int count) {
    const WindowRow *r = s->row;
    const float *weights = r->weights + channel / LANES * r->weight_stride;
    vf32 sums[PIXELS] = {0};
    for (int64_t y = 0; y < r->n_rows; y++) {
        const float *row = r->rows[y + line * r->stride];
        for (int64_t k = 0; k < r->size; k++, weights += LANES) {
            int64_t column = s->first + k * r->dilation;
            UNROLL for (int i = 0; i < PIXELS; i++) {
                bool exists = row && i < s->pixels && (uint64_t)column < (uint64_t)r->in_width;
                vf32 x = exists ? load_some(row + column * r->in_stride + channel, count) : splat(0);
                sums[i] = multiply_add(x, load(weights), sums[i]);
                ADVANCE(column, r->stride);
            }
        }
    }
    finish_line(s, sums, line, channel, count);
}

/* `size` 0 stands for any window. The sums take their terms in the same order either way. */
INLINE void convolve(const WindowRow *r, int size, int stride) {
    for (Stretch s = {r}; s.pixel < r->pixels; s.pixel += PIXELS) {
        s.first = r->first + s.pixel * r->stride;
        s.pixels = (int)min64(PIXELS, r->pixels - s.pixel);
        int reach = (s.pixels - 1) * stride + size;
        s.columns = ((1U << clamp64(r->in_width - s.first, 0, reach)) - 1) & ~0U << clamp64(-s.first, 0, reach);
        if (size && r->lines == DEPTHWISE_LINES)
            EACH_VECTOR(channel, count, r->channels,
                        convolve_square(&s, channel, count, size, stride, DEPTHWISE_LINES));
        else if (size)
            EACH_VECTOR(channel, count, r->channels, convolve_square(&s, channel, count, size, stride, 1));
        for (int64_t line = 0; !size && line < r->lines; line++)
            EACH_VECTOR(channel, count, r->channels, convolve_any(&s, line, channel, count));
    }
}

#define EACH_SQUARE(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1)
#define DEFINE_SQUARE(size, stride)                                                             \
    static __attribute__((noinline)) void convolve_##size##_by_##stride(const WindowRow *row) { \
        convolve(row, size, stride);                                                            \
    }
#define CHOOSE_SQUARE(k, s) \
    if (row->size == (k) && row->stride == (s)) run = convolve_##k##_by_##s;

EACH_SQUARE(DEFINE_SQUARE)

void KERNEL(depthwise)(const WindowRow *row) {
    void (*run)(const WindowRow *) = NULL;
    if (row->dilation == 1 && row->n_rows == row->size) {
        EACH_SQUARE(CHOOSE_SQUARE)
    }
    run ? run(row) : convolve(row, 0, 0);
}

enum { POOL_VECTORS = 4 };

INLINE void pool_vectors(const WindowRow *r, Opcode op, int64_t column, int64_t taps, int64_t channel, int vectors,
                         int count, float *out) {
    vf32 folded[POOL_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) folded[j] = splat(identity_of(op));
    for (int64_t y = 0; y < r->n_rows; y++) {
        for (int64_t k = 0; r->rows[y] && k < taps; k++) {
            const float *x = r->rows[y] + (column + k * r->dilation) * r->in_stride + channel;
            UNROLL for (int j = 0; j < vectors; j++) folded[j] =
                combine(op, folded[j], load_some(x + j * LANES, count));
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) store_some(out + channel + j * LANES, count, folded[j]);
}

INLINE void pool_row(const WindowRow r, Opcode op) {
    for (int64_t pixel = 0; pixel < r.pixels; pixel++) {
        int64_t first = r.first + pixel * r.stride, lo = 0, hi = r.size, channel = 0;
        if (first < 0) lo = ceil_div(-first, r.dilation);
        if (first + (hi - 1) * r.dilation >= r.in_width) hi = ceil_div(r.in_width - first, r.dilation);
        first += lo * r.dilation;
        float *out = r.out + pixel * r.out_stride;
        for (; channel + POOL_VECTORS * LANES <= r.channels; channel += POOL_VECTORS * LANES)
            pool_vectors(&r, op, first, hi - lo, channel, POOL_VECTORS, LANES, out);
        EACH_VECTOR(at, count, r.channels - channel, pool_vectors(&r, op, first, hi - lo, channel + at, 1, count, out));
    }
}

void KERNEL(pool)(const WindowRow *row, Opcode op) { op == OP_MAX ? pool_row(*row, OP_MAX) : pool_row(*row, OP_ADD); }

typedef int64_t vi64 __attribute__((vector_size(2 * sizeof(vf32))));

INLINE void find_winners(const Contenders *c, int64_t channel, int count, int64_t *out) {
    vf32 best = c->count ? load_some(c->pixels[0] + channel, count) : splat(0);
    vi32 winner = (vi32){0} + (c->count ? c->positions[0] : -1);
    for (int64_t i = 1; i < c->count; i++) {
        vf32 x = load_some(c->pixels[i] + channel, count);
        vi32 wins = ~(x <= best) & ~is_nan(best);
        best = blend(wins, x, best);
        winner = (wins & c->positions[i]) | (~wins & winner);
    }
    vi64 wide = __builtin_convertvector(winner, vi64);
    memcpy(out + channel, &wide, count * sizeof *out);
}

void KERNEL(winners)(const Contenders *contenders, int64_t channels, int64_t *out) {
    EACH_VECTOR(at, count, channels, find_winners(contenders, at, count, out));
}
