/* Moves matrices between layouts, and widens narrow ones. */
#include "backend/kernels/convert.h"
#include "base/shape.h"

/* Interleaving halves twice transposes each 4x4 block, and dealing out whole blocks then puts those in their places.
 * Processors have quick instructions for just these two shuffles. */
INLINE void transpose_square(vf32 *square) {
    enum { BLOCKS = LANES / 4 };
    vi32 lane = lane_numbers(), interleaving = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * LANES,
         dealing = lane + (lane & ~3);
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vf32 next[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
            int pair = (i & ~3) + i / 2 % 2, block = i / 4, even = block * 2 % BLOCKS * 4 + i % 4;
            next[i] = round < 4 ? shuffle(square[pair], square[pair + 2], interleaving + i % 2 * 2)
                                : shuffle(square[even], square[even + 4], dealing + block * 2 / BLOCKS * 4);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

/* Reads `columns` lines of `rows` elements and writes `rows` lines of `columns`. */
INLINE void transpose_block(float *to, int64_t to_stride, const float *from, int64_t from_stride, int rows,
                            int columns) {
    vf32 square[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        square[i] = i < columns ? load_some(from, rows) : splat(0);
        ADVANCE(from, from_stride);
    }
    transpose_square(square);
    UNROLL for (int i = 0; i < LANES; i++) {
        if (i < rows) store_some(to, columns, square[i]);
        ADVANCE(to, to_stride);
    }
}

/* The side whose lines lie further apart is the less likely to be in cache. A few of those are followed at a time. */
static void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows,
                      int64_t columns) {
    enum { AHEAD = 32 };
    bool writes_far = to_stride > from_stride;
    for (int64_t strip = 0, step = writes_far ? columns : 2 * LANES; strip < columns; strip += step) {
        for (int64_t row = 0; row < rows; row += LANES) {
            for (int64_t column = strip; column < min64(strip + step, columns); column += LANES) {
                float *corner = to + row * to_stride + column;
                const float *source = from + column * from_stride + row;
                int height = (int)min64(rows - row, LANES), width = (int)min64(columns - column, LANES);
                if (height < LANES || width < LANES) {
                    transpose_block(corner, to_stride, source, from_stride, height, width);
                    continue;
                }
                writes_far ? prefetch_tile(corner + AHEAD, to_stride, LANES, 1, true)
                           : prefetch_tile(source + AHEAD, from_stride, LANES, 1, false);
                transpose_block(corner, to_stride, source, from_stride, LANES, LANES);
            }
        }
    }
}

/* A line of `channels` elements for each of a vector of pixels, as the first layer of a network wants its planes. */
INLINE void interleave(float *to, const float *from, int64_t plane_stride, int channels, int count) {
    vf32 planes[3];
    UNROLL for (int c = 0; c < channels; c++) planes[c] = load_some(from + c * plane_stride, count);
    UNROLL for (int j = 0; j < channels; j++) {
        vi32 element = lane_numbers() + j * LANES, pixel = element / channels, channel = element % channels;
        vf32 x = shuffle(planes[0], planes[1], pixel + (channel & 1) * LANES);
        if (channels > 2)
            x = shuffle(x, planes[2], (vi32)blend(channel == 2, (vf32)(pixel + LANES), (vf32)lane_numbers()));
        if (count * channels > j * LANES)
            store_some(to + j * LANES, (int)min64(count * channels - j * LANES, LANES), x);
    }
}

/* One shuffle takes all the elements that lie within two vectors. */
static void thin_out(float *to, const float *from, int stride, int64_t length) {
    vi32 offsets = lane_numbers() * stride & (2 * LANES - 1);
    for (int64_t at = 0, most = (2 * LANES - 1) / stride + 1; at < length; at += most, from += most * stride) {
        int count = (int)min64(length - at, most), span = (count - 1) * stride + 1;
        vf32 second = span > LANES ? load_first(from + LANES, span - LANES) : splat(0);
        store_first(to + at, count, shuffle(load_first(from, (int)min64(span, LANES)), second, offsets));
    }
}

INLINE void copy_line(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t length) {
    if (to_stride == 1 && from_stride == 1)
        EACH_VECTOR(at, count, length, store_some(to + at, count, load_some(from + at, count)));
    else if (to_stride == 1 && from_stride == 0)
        EACH_VECTOR(at, count, length, store_some(to + at, count, repeated(from)));
    else if (to_stride == 1 && from_stride > 1 && from_stride <= LANES / 4)
        thin_out(to, from, (int)from_stride, length);
    else
        for (int64_t at = 0; at < length; at++) memcpy(to + at * to_stride, from + at * from_stride, sizeof *to);
}

void KERNEL(copy)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    const Matrix y = *to, x = *from; /* which no store can change */
    float *out = y.data;
    const float *in = x.data;
    bool transposes = y.column_stride == 1 && x.row_stride == 1 && x.column_stride != 1 && rows > 1;
    if (transposes && columns == 3 && y.row_stride == 3)
        EACH_VECTOR(at, count, rows, interleave(out + 3 * at, in + at, x.column_stride, 3, count));
    else if (transposes && columns == 2 && y.row_stride == 2)
        EACH_VECTOR(at, count, rows, interleave(out + 2 * at, in + at, x.column_stride, 2, count));
    else if (transposes)
        transpose(out, y.row_stride, in, x.column_stride, rows, columns);
    else if (y.row_stride == 1 && y.column_stride != 1 && x.column_stride == 1 && rows > 1)
        transpose(out, y.column_stride, in, x.row_stride, columns, rows);
    else if (columns <= 2)
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column++)
                memcpy(out + row * y.row_stride + column * y.column_stride,
                       in + row * x.row_stride + column * x.column_stride, sizeof *out);
    else
        for (int64_t row = 0; row < rows; row++)
            copy_line(out + row * y.row_stride, y.column_stride, in + row * x.row_stride, x.column_stride, columns);
}

/* Transposes a block of elements of which a lane holds several, with strides in bytes. Each place in a lane has its
 * turn, in which the elements at that place of neighbouring lines are packed into one lane. */
INLINE void transpose_packed(char *to, int64_t to_stride, const char *from, int64_t from_stride, int rows, int columns,
                             int size) {
    const int packed = 4 / size, bits = 8 * size;
    for (int place = 0; place < packed; place++) {
        vf32 square[LANES];
        const char *line = from;
        UNROLL for (int i = 0; i < LANES; i++) {
            vu32 lanes = {0};
            UNROLL for (int j = 0; j < packed; j++) {
                if (i * packed >= columns) break;
                vu32 x = (vu32)load_some((const float *)line, rows / packed);
                lanes |= (x >> place * bits & ((1U << bits) - 1)) << j * bits;
                ADVANCE(line, from_stride);
            }
            square[i] = (vf32)lanes;
        }
        transpose_square(square);
        char *out = to + place * to_stride;
        UNROLL for (int i = 0; i < LANES; i++) {
            if (i * packed < rows) store_some((float *)out, columns / packed, square[i]);
            ADVANCE(out, packed * to_stride);
        }
    }
}

/* A square of elements that take two lanes each. Interleaving its halves often enough transposes it. */
INLINE void transpose_wide(char *to, int64_t to_stride, const char *from, int64_t from_stride) {
    enum { SIDE = LANES / 2 };
    vi32 lane = lane_numbers(), interleaving = (lane >> 2) * 2 + (lane & 1) + (lane >> 1 & 1) * LANES;
    vf32 square[SIDE], next[SIDE];
    UNROLL for (int i = 0; i < SIDE; i++) square[i] = load((const float *)(from + i * from_stride));
    UNROLL for (int round = 1; round < SIDE; round *= 2) {
        UNROLL for (int i = 0; i < SIDE; i++) next[i] =
            shuffle(square[i / 2], square[(i + SIDE) / 2], interleaving + i % 2 * SIDE);
        UNROLL for (int i = 0; i < SIDE; i++) square[i] = next[i];
    }
    UNROLL for (int i = 0; i < SIDE; i++) store((float *)(to + i * to_stride), square[i]);
}

INLINE char *element_of(const Matrix *m, int64_t row, int64_t column, int size) {
    return (char *)m->data + (row * m->row_stride + column * m->column_stride) * size;
}

/* In strips, so that only a few lines are followed of a source that lies the other way. */
INLINE void move_elements(Matrix to, Matrix from, Span rows, Span columns, int size) {
    int64_t width = from.row_stride == 1 ? 16 : length(columns);
    for (int64_t strip = columns.lo; strip < columns.hi; strip += width)
        for (int64_t row = rows.lo; row < rows.hi; row++)
            for (int64_t column = strip, end = min64(strip + width, columns.hi); column < end; column++)
                memcpy(element_of(&to, row, column, size), element_of(&from, row, column, size), size);
}

/* A transpose leaves to the scalar loops the edges that fill no lane or, of wide elements, no vector. */
INLINE void move_as(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns, int size) {
    const int side = 4 * LANES / size, unit = size < 4 ? 4 / size : side;
    bool transposes = to->column_stride == 1 && from->row_stride == 1 && min64(rows, columns) >= 8;
    int64_t height = transposes ? rows & -unit : 0, width = transposes ? columns & -unit : 0;
    int64_t to_stride = to->row_stride * size, from_stride = from->column_stride * size;
    for (int64_t row = 0; row < height; row += side) {
        for (int64_t column = 0; column < width; column += side) {
            char *corner = element_of(to, row, column, size), *source = element_of(from, row, column, size);
            if (size > 4)
                transpose_wide(corner, to_stride, source, from_stride);
            else if (row + side <= height && column + side <= width)
                transpose_packed(corner, to_stride, source, from_stride, side, side, size);
            else
                transpose_packed(corner, to_stride, source, from_stride, (int)min64(height - row, side),
                                 (int)min64(width - column, side), size);
        }
    }
    move_elements(*to, *from, (Span){0, height}, (Span){width, columns}, size);
    move_elements(*to, *from, (Span){height, rows}, (Span){0, columns}, size);
}

static void repeat_element(char *to, const char *from, int64_t bytes, int size) {
    memcpy(to, from, size);
    for (int64_t done = size; done < bytes; done *= 2) memcpy(to + done, to, min64(done, bytes - done));
}

void KERNEL(move)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    int size = dtypes[to->dtype].bits / 8;
    if (size == 4)
        KERNEL(copy)(to, from, rows, columns);
    else if (to->column_stride == 1 && from->column_stride == 1 && columns > 4)
        for (int64_t row = 0; row < rows; row++)
            memmove(element_of(to, row, 0, size), element_of(from, row, 0, size), columns * size);
    else if (to->column_stride == 1 && !from->column_stride && columns > 64)
        for (int64_t row = 0; row < rows; row++)
            repeat_element(element_of(to, row, 0, size), element_of(from, row, 0, size), columns * size, size);
    else if (size == 8)
        move_as(to, from, rows, columns, 8);
    else
        size == 2 ? move_as(to, from, rows, columns, 2) : move_as(to, from, rows, columns, 1);
}

INLINE void widen_as(Dtype dtype, int size, const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    for (int64_t row = 0, stride = from->column_stride; row < rows; row++) {
        const char *in = (const char *)from->data + row * from->row_stride * size;
        float *out = (float *)to->data + row * to->row_stride;
        EACH_VECTOR(at, count, columns,
                    store_some(out + at, count, load_widened(dtype, in + at * stride * size, stride, count)));
    }
}

static void widen_rows(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    switch (from->dtype) {
    case SNUG_F16: widen_as(SNUG_F16, 2, to, from, rows, columns); break;
    case SNUG_BF16: widen_as(SNUG_BF16, 2, to, from, rows, columns); break;
    case SNUG_S8: widen_as(SNUG_S8, 1, to, from, rows, columns); break;
    default: widen_as(SNUG_U8, 1, to, from, rows, columns);
    }
}

/* A matrix that lies the other way is widened along its memory, and then transposed. */
void KERNEL(widen)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    enum { STRIP = 4 * LANES };
    if (from->row_stride != 1 || from->column_stride == 1 || rows == 1) {
        widen_rows(to, from, rows, columns);
        return;
    }
    float strip[LANES * STRIP];
    for (int64_t column = 0; column < columns; column += LANES) {
        for (int64_t row = 0; row < rows; row += STRIP) {
            int64_t height = min64(rows - row, STRIP), width = min64(columns - column, LANES);
            char *corner = element_of(from, row, column, dtypes[from->dtype].bits / 8);
            widen_rows(&(Matrix){strip, STRIP, 1}, &(Matrix){corner, from->column_stride, 1, from->dtype}, width,
                       height);
            transpose((float *)to->data + row * to->row_stride + column, to->row_stride, strip, STRIP, height, width);
        }
    }
}

/* Rows that overlap are taken in turns, since a load would wait for the store just before it. */
void KERNEL(accumulate)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    int64_t turns = ceil_div(round_up(columns, LANES), max64(to->row_stride, 1));
    for (int64_t turn = 0; turn < turns; turn++) {
        float *out = (float *)to->data + turn * to->row_stride;
        const float *in = (const float *)from->data + turn * from->row_stride;
        for (int64_t row = turn; row < rows;
             row += turns, out += turns * to->row_stride, in += turns * from->row_stride)
            EACH_VECTOR(at, count, columns,
                        store_some(out + at, count, load_some(out + at, count) + load_some(in + at, count)));
    }
}

bool KERNEL(truncate)(int64_t *to, const float *from, int64_t count) {
    typedef int64_t vi64 __attribute__((vector_size(2 * sizeof(vf32))));
    vi32 all_fit = ~(vi32){0};
    EACH_VECTOR(at, some, count, {
        vf32 x = load_some(from + at, some);
        vi32 fits = vabs(x) < 0x1p31f;
        vi64 whole = __builtin_convertvector(__builtin_convertvector((vf32)((vi32)x & fits), vi32), vi64);
        memcpy(to + at, &whole, some * sizeof *to);
        all_fit &= fits;
    });
    return !nonzero_lanes((vf32)~all_fit);
}
