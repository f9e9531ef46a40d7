/* Sums and maxima of windows, and where the maxima are. */
#include "backend/kernels/stretch.h"
#include "backend/kernels/typed.h"

enum { POOL_VECTORS = 4, MOST_COLUMNS = (PIXELS - 1) * 2 + 3, AHEAD = 2 * PIXELS };

INLINE vf32 weighted(const WindowRow *r, Opcode op, int64_t pixel, vf32 x) {
    return op == OP_ADD ? x * r->weights[pixel * r->weight_stride] : x;
}

/* Folds each column once, for all the pixels that use it. */
INLINE void pool_stretch(const Stretch *s, Dtype dtype, Opcode op, int size, int stride, int64_t channel, int count) {
    const WindowRow *r = s->row;
    const int width = (PIXELS - 1) * stride + size;
    int64_t in_step = r->in_stride * size_of(dtype);
    vf32 columns[MOST_COLUMNS];
    UNROLL for (int i = 0; i < width; i++) columns[i] = splat(identity_of(op));
    for (int64_t y = 0; y < r->n_rows; y++) {
        if (!r->rows[y]) continue;
        const char *at = element(dtype, r->rows[y], s->first * r->in_stride + channel);
        uint32_t present = s->columns;
        ADVANCE(present, 0);
        UNROLL for (int i = 0; i < width; i++) {
            if (__builtin_expect(present >> i & 1, 1))
                columns[i] = combine(op, columns[i], load_typed(dtype, at, 0, count));
            ADVANCE(at, in_step);
        }
    }
    /* The processor does not foresee this order. Only the last row is new to the cache. */
    const void *last_row = r->rows[r->n_rows - 1] ? r->rows[r->n_rows - 1] : r->out;
    const char *ahead = element(dtype, last_row, (s->first + AHEAD * stride) * r->in_stride + channel);
    int64_t out = s->pixel * r->out_stride + channel;
    UNROLL for (int i = 0; i < PIXELS; i++) {
        if (i == s->pixels) break;
        UNROLL for (int k = 0; k < stride; k++) {
            __builtin_prefetch(ahead);
            ADVANCE(ahead, in_step);
        }
        __builtin_prefetch(element(dtype, r->out, out + AHEAD * r->out_stride), 1);
        vf32 folded = columns[i * stride];
        UNROLL for (int k = 1; k < size; k++) folded = combine(op, folded, columns[i * stride + k]);
        store_typed(dtype, r->out, out, count, weighted(r, op, s->pixel + i, folded));
        ADVANCE(out, r->out_stride);
    }
}

INLINE void pool_stretches(const WindowRow *r, Dtype dtype, Opcode op, int size, int stride) {
    for (Stretch s = {r}; s.pixel < r->pixels; s.pixel += PIXELS) {
        find_stretch(&s, size, stride);
        EACH_VECTOR(channel, count, r->channels, pool_stretch(&s, dtype, op, size, stride, channel, count));
    }
}

INLINE void pool_vectors(const WindowRow *r, Dtype dtype, Opcode op, int64_t column, int64_t taps, int64_t channel,
                         int vectors, int count, int64_t pixel) {
    vf32 folded[POOL_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) folded[j] = splat(identity_of(op));
    for (int64_t y = 0; y < r->n_rows; y++) {
        for (int64_t k = 0; r->rows[y] && k < taps; k++) {
            const void *x = element(dtype, r->rows[y], (column + k * r->dilation) * r->in_stride + channel);
            UNROLL for (int j = 0; j < vectors; j++) folded[j] =
                combine(op, folded[j], load_typed(dtype, x, j * LANES, count));
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) store_typed(dtype, r->out, pixel * r->out_stride + channel + j * LANES,
                                                         count, weighted(r, op, pixel, folded[j]));
}

INLINE void pool_pixels(const WindowRow *r, Dtype dtype, Opcode op) {
    for (int64_t pixel = 0; pixel < r->pixels; pixel++) {
        int64_t first = r->first + pixel * r->stride, lo = 0, hi = r->size, channel = 0;
        if (first < 0) lo = ceil_div(-first, r->dilation);
        if (first + (hi - 1) * r->dilation >= r->in_width) hi = ceil_div(r->in_width - first, r->dilation);
        first += lo * r->dilation;
        for (; channel + POOL_VECTORS * LANES <= r->channels; channel += POOL_VECTORS * LANES)
            pool_vectors(r, dtype, op, first, hi - lo, channel, POOL_VECTORS, LANES, pixel);
        EACH_VECTOR(at, count, r->channels - channel,
                    pool_vectors(r, dtype, op, first, hi - lo, channel + at, 1, count, pixel));
    }
}

/* The usual windows that overlap share their columns. */
INLINE void pool_row(const WindowRow r, Dtype dtype, Opcode op) {
    if (r.size != 3 || r.dilation != 1 || r.stride > 2)
        pool_pixels(&r, dtype, op);
    else
        r.stride == 1 ? pool_stretches(&r, dtype, op, 3, 1) : pool_stretches(&r, dtype, op, 3, 2);
}

void KERNEL(pool)(const WindowRow *row, Opcode op, Dtype dtype) {
    switch (dtype) {
    case SNUG_F16: pool_row(*row, SNUG_F16, OP_MAX); break;
    case SNUG_BF16: pool_row(*row, SNUG_BF16, OP_MAX); break;
    default: op == OP_MAX ? pool_row(*row, SNUG_F32, OP_MAX) : pool_row(*row, SNUG_F32, OP_ADD);
    }
}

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
