/* Windows that treat each channel alone: depthwise convolution and pooling. */
#include "backend/kernels/simd.h"

/* Networks halve 224 pixels down to 7. */
enum { PIXELS = 7, MAX_TAPS = 7 };

INLINE vf32 load_column(const WindowRow *r, const float *row, int64_t column, int64_t channel, int count) {
    return row && (uint64_t)column < (uint64_t)r->in_width ? load_some(row + column * r->in_stride + channel, count)
                                                           : splat(0);
}

/* Loads each input column once, for all the pixels that use it. Left to fuse the sums itself, the compiler would do so
 * for some pixels only, and bits would depend on the box. */
INLINE void add_sliding(vf32 *sums, const WindowRow *r, const float *row, const float *weights, int64_t first,
                        int64_t channel, int count, int size, int stride) {
    vf32 w[MAX_TAPS];
    UNROLL for (int k = 0; k < size; k++) w[k] = load(weights + k * LANES);
    UNROLL for (int column = 0; column < (PIXELS - 1) * stride + size; column++) {
        vf32 x = load_column(r, row, first + column, channel, count);
        UNROLL for (int i = 0; i < PIXELS; i++) if (column >= i * stride && column < i * stride + size) sums[i] =
            multiply_add(x, w[column - i * stride], sums[i]);
    }
}

/* `size` 0 stands for any window, and any number of pixels. The sums take their terms in the same order either way. */
INLINE void convolve(const WindowRow *r, int64_t pixel, int pixels, int64_t channel, int count, int size, int stride) {
    vf32 sums[PIXELS] = {0};
    const float *weights = r->weights + channel / LANES * r->weight_stride;
    int64_t first = r->first + pixel * r->stride;
    for (int64_t y = 0; y < r->n_rows; y++, weights += r->size * LANES) {
        if (size) add_sliding(sums, r, r->rows[y], weights, first, channel, count, size, stride);
        for (int64_t k = 0; !size && k < r->size; k++)
            UNROLL for (int i = 0; i < PIXELS; i++) if (i < pixels) sums[i] =
                multiply_add(load_column(r, r->rows[y], first + i * r->stride + k * r->dilation, channel, count),
                             load(weights + k * LANES), sums[i]);
    }
    if (pixels == PIXELS) {
        finish_tile(sums, PIXELS, 1, count, &r->finish, pixel, channel, r->out, r->out_stride);
        return;
    }
    UNROLL for (int i = 0; i < PIXELS; i++) if (i < pixels)
        finish_tile(&sums[i], 1, 1, count, &r->finish, pixel + i, channel, r->out, r->out_stride);
}

INLINE void convolve_row(const WindowRow *row, int size, int stride) {
    for (int64_t pixel = 0; pixel < row->pixels; pixel += PIXELS) {
        WindowRow r = *row;
        int pixels = (int)min64(PIXELS, r.pixels - pixel);
        /* Columns that only the missing pixels would use may belong to another thread. */
        r.in_width = clamp64(r.first + (pixel + pixels - 1) * r.stride + (r.size - 1) * r.dilation + 1, 0, r.in_width);
        EACH_VECTOR(channel, count, r.channels, convolve(&r, pixel, pixels, channel, count, size, stride));
    }
}

void KERNEL(depthwise)(const WindowRow *row) {
    int64_t size = row->dilation == 1 ? row->size : 0, stride = row->stride;
    if (size == 3 && stride == 1)
        convolve_row(row, 3, 1);
    else if (size == 3 && stride == 2)
        convolve_row(row, 3, 2);
    else if (size == 5 && stride == 1)
        convolve_row(row, 5, 1);
    else if (size == 5 && stride == 2)
        convolve_row(row, 5, 2);
    else if (size == 7 && stride == 1)
        convolve_row(row, 7, 1);
    else
        convolve_row(row, 0, 0);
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
