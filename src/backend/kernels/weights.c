/* Narrow weights, widened into a part of a GEMM's panel. */
#include "backend/kernels/convert.h"

/* Two to a byte, the low half first. Each ends up in the top four bits of its lane. */
INLINE vi32 load_nibbles(const char *p, int count) {
    vi32 lane = lane_numbers();
    uint32_t words[2] = {0};
    memcpy(words, p, (count + 1) / 2);
    return (vi32)(blend_bits(lane < 8, (vu32){0} + words[0], (vu32){0} + words[1]) << (vu32)(28 - 4 * (lane & 7)));
}

INLINE vf32 load_weights(Dtype dtype, const char *p, int count) {
    if (dtype == SNUG_F32) return load_some((const float *)p, count);
    if (dtype == SNUG_S4) return __builtin_convertvector(load_nibbles(p, count) >> 28, vf32);
    if (dtype == SNUG_U4) return __builtin_convertvector((vi32)((vu32)load_nibbles(p, count) >> 28), vf32);
    return load_widened(dtype, p, 1, count);
}

INLINE vf32 parameter_at(const float *p, int64_t stride, int count) { return stride ? load_some(p, count) : splat(*p); }

INLINE void widen_strip(const NarrowPart *part, Dtype dtype, int bits, int64_t column, int count, int64_t stride) {
    bool is_scaled = bits < 16 || stride;
    const char *from = (const char *)part->weights + column * bits / 8;
    int64_t from_step = part->row_stride * bits / 8, width = part->width, ahead = part->ahead;
    float *to = part->panel + column;
    int64_t block = stride ? part->column + column : (part->column + column) / part->block_columns;
    int64_t offset = part->row / part->block_rows * part->parameter_stride + block;
    for (int64_t left = part->rows, run = part->block_rows - part->row % part->block_rows; left > 0;
         run = part->block_rows, offset += part->parameter_stride) {
        vf32 scale = is_scaled ? parameter_at(part->scales + offset, stride, count) : splat(1);
        vf32 zero = is_scaled ? parameter_at(part->zeros + offset, stride, count) : splat(0);
        for (run = min64(run, left), left -= run; run > 0; run--, from += from_step, to += width) {
            vf32 x = load_weights(dtype, from, count);
            __builtin_prefetch(from + ahead, 0, 2);
            store(to, is_scaled ? (x - zero) * scale : x);
        }
    }
}

INLINE void widen_part(const NarrowPart *part, Dtype dtype, int bits) {
    if (bits < 32 && part->scales && part->block_columns == 1)
        EACH_VECTOR(column, count, part->columns, widen_strip(part, dtype, bits, column, count, 1));
    else
        EACH_VECTOR(column, count, part->columns, widen_strip(part, dtype, bits, column, count, 0));
}

void KERNEL(widen_weights)(const NarrowPart *part) {
    switch (part->dtype) {
    case SNUG_F32: widen_part(part, SNUG_F32, 32); break;
    case SNUG_F16: widen_part(part, SNUG_F16, 16); break;
    case SNUG_BF16: widen_part(part, SNUG_BF16, 16); break;
    case SNUG_S8: widen_part(part, SNUG_S8, 8); break;
    case SNUG_U8: widen_part(part, SNUG_U8, 8); break;
    case SNUG_S4: widen_part(part, SNUG_S4, 4); break;
    default: widen_part(part, SNUG_U4, 4);
    }
}
