/* Depthwise convolution. */
#include "backend/kernels/stretch.h"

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
        find_stretch(&s, size, stride);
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
