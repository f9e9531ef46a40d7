/* Arithmetic for kernels that a constant type specialises. A vf32 holds the bits of f32, s32, f64 or s64 elements, or
 * f16 and bf16 ones as f32. Integers wrap, and NaN passes through maxima and minima. */
#pragma once

#include "backend/kernels/convert.h"

typedef double Doubles __attribute__((vector_size(sizeof(vf32))));
typedef int64_t Longs __attribute__((vector_size(sizeof(vf32))));
typedef uint64_t UnsignedLongs __attribute__((vector_size(sizeof(vf32))));

INLINE int lanes_of(Dtype dtype) { return dtype == SNUG_F64 || dtype == SNUG_S64 ? 2 : 1; } /* of one element */
INLINE int per_vector(Dtype dtype) { return LANES / lanes_of(dtype); }

INLINE int64_t size_of(Dtype dtype) { return is_half_float(dtype) ? 2 : 4 * lanes_of(dtype); }
INLINE void *element(Dtype dtype, const void *first, int64_t index) { return (char *)first + index * size_of(dtype); }
INLINE void *row_of(Dtype dtype, const Matrix *m, int64_t row) { return element(dtype, m->data, row * m->row_stride); }

/* Runs the statement with `dtype` as a constant, for f32, f16 or bf16. */
#define BY_TYPE(dtype, given, ...)                                               \
    UNROLL for (int i_ = 0; i_ < 3; i_++) {                                      \
        const Dtype dtype = i_ == 0 ? SNUG_F32 : i_ == 1 ? SNUG_F16 : SNUG_BF16; \
        if ((dtype) == (given)) {                                                \
            __VA_ARGS__;                                                         \
        }                                                                        \
    }

INLINE vf32 load_typed(Dtype dtype, const void *first, int64_t index, int count) {
    const void *p = element(dtype, first, index);
    return is_half_float(dtype) ? load_widened(dtype, p, 1, count) : load_some(p, count * lanes_of(dtype));
}

INLINE void store_typed(Dtype dtype, void *first, int64_t index, int count, vf32 x) {
    void *p = element(dtype, first, index);
    is_half_float(dtype) ? store_lanes(dtype, p, count, x) : store_some(p, count * lanes_of(dtype), x);
}

INLINE vf32 splat_element(Dtype dtype, const void *first, int64_t index) {
    union {
        int32_t narrow;
        int64_t wide;
    } bits;
    memcpy(&bits, element(dtype, first, index), sizeof(float) * lanes_of(dtype));
    return lanes_of(dtype) == 2 ? (vf32)((Longs){0} + bits.wide) : (vf32)((vi32){0} + bits.narrow);
}

INLINE vf32 typed_identity(Dtype dtype, Opcode op) {
    bool is_bound = op == OP_MAX || op == OP_MIN;
    switch (dtype) {
    case SNUG_F64: return (vf32)((Doubles){0} + (double)identity_of(op));
    case SNUG_S32: return (vf32)((vi32){0} + (!is_bound ? op == OP_MUL : op == OP_MAX ? INT32_MIN : INT32_MAX));
    case SNUG_S64: return (vf32)((Longs){0} + (!is_bound ? op == OP_MUL : op == OP_MAX ? INT64_MIN : INT64_MAX));
    default: return splat(identity_of(op));
    }
}

#define SUM_OR_PRODUCT(type) (vf32)(op == OP_ADD ? (type)a + (type)b : (type)a * (type)b)
#define BEATS(type) (vi32)(op == OP_MAX ? (type)a > (type)b : (type)a < (type)b)

/* By OP_ADD, OP_MUL, OP_MAX or OP_MIN. */
INLINE vf32 combine_typed(Dtype dtype, Opcode op, vf32 a, vf32 b) {
    bool picks = op == OP_MAX || op == OP_MIN;
    switch (dtype) {
    case SNUG_F64: /* NOLINTNEXTLINE(misc-redundant-expression) */
        return picks ? blend(BEATS(Doubles) | (vi32)((Doubles)a != (Doubles)a), a, b) : SUM_OR_PRODUCT(Doubles);
    case SNUG_S32: return picks ? blend(BEATS(vi32), a, b) : SUM_OR_PRODUCT(vu32);
    case SNUG_S64: return picks ? blend(BEATS(Longs), a, b) : SUM_OR_PRODUCT(UnsignedLongs);
    default: return combine(op, a, b);
    }
}

#undef SUM_OR_PRODUCT
#undef BEATS

/* Every element of the result is the fold of all of x's. */
INLINE vf32 fold_lanes(Dtype dtype, Opcode op, vf32 x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) if (step >= lanes_of(dtype)) x =
        combine_typed(dtype, op, x, shuffle(x, x, lane_numbers() ^ step));
    return x;
}
