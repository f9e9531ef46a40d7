/* Vectors for the instruction set that this file is compiled for. The header in isa/ gives what the compiler's vector
 * extensions lack. at_least() and at_most() keep a NaN in x, and ignore one in the bound. */
#pragma once

#include <math.h>
#include <string.h>

#include "backend/kernels/kernels.h"

/* Inlined and unrolled kernels take minutes to instrument for a sanitizer, and touch the same bytes. */
#ifdef IS_SANITIZED
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif

#include ISA_HEADER

typedef int32_t vi32 __attribute__((vector_size(sizeof(vf32))));
typedef uint32_t vu32 __attribute__((vector_size(sizeof(vf32))));
typedef vf32 unaligned_vf32 __attribute__((aligned(1), may_alias));

INLINE vf32 splat(float x) { return x - (vf32){0}; }
INLINE vf32 load(const float *p) { return *(const unaligned_vf32 *)p; }
INLINE void store(float *p, vf32 x) { *(unaligned_vf32 *)p = x; }

/* These touch only `count` lanes, from 1 to LANES. The others load as 0. */
INLINE vf32 load_some(const float *p, int count) { return count >= LANES ? load(p) : load_first(p, count); }
INLINE void store_some(float *p, int count, vf32 x) { count >= LANES ? store(p, x) : store_first(p, count, x); }

/* Steps a pointer where the compiler cannot see it. It would otherwise work out each of a tile's dozens of addresses
 * ahead of the loop and keep them all on the stack. */
#define ADVANCE(pointer, step)                \
    do {                                      \
        (pointer) += (step);                  \
        __asm__ volatile("" : "+r"(pointer)); \
    } while (0)

/* Runs the statement for each vector of `total` elements, with the whole ones compiled apart from the last. */
#define EACH_VECTOR(at, count, total, ...)                                      \
    do {                                                                        \
        int64_t at = 0;                                                         \
        for (const int count = LANES; (at) + LANES <= (total); (at) += LANES) { \
            __VA_ARGS__;                                                        \
        }                                                                       \
        const int count = (int)((total) - (at));                                \
        if ((count) > 0 && (count) < LANES) {                                   \
            __VA_ARGS__;                                                        \
        }                                                                       \
    } while (0)

INLINE vf32 add_scaled(vf32 sum, float factor, vf32 x) {
    if (__builtin_constant_p(factor) && fabsf(factor) == 1) return factor > 0 ? sum + x : sum - x;
    return multiply_add(splat(factor), x, sum);
}

INLINE vf32 blend(vi32 mask, vf32 yes, vf32 no) { return (vf32)((mask & (vi32)yes) | (~mask & (vi32)no)); }
INLINE vf32 vabs(vf32 x) { return (vf32)((vi32)x & INT32_MAX); }
INLINE vf32 with_sign(vf32 magnitude, vf32 sign) { return (vf32)((vi32)magnitude | ((vi32)sign & INT32_MIN)); }
INLINE vf32 vclamp(vf32 x, float lo, float hi) { return at_most(at_least(x, splat(lo)), splat(hi)); }
INLINE vi32 is_nan(vf32 x) { return x != x; } /* NOLINT(misc-redundant-expression) */

#ifndef HAS_MASKS
INLINE vf32 if_nan(vf32 x, vf32 yes, vf32 no) { return blend(is_nan(x), yes, no); }
INLINE vf32 if_less(vf32 a, vf32 b, vf32 yes, vf32 no) { return blend(a < b, yes, no); }
INLINE vf32 if_true(vf32 bits, vf32 yes, vf32 no) { return blend((vi32)bits != 0, yes, no); }
#endif

#ifndef HAS_SCALE_AND_MAX
/* x * 2^exponent for a whole exponent within 250 of 0, in two steps so that results can overflow and underflow. */
INLINE vf32 vscale(vf32 x, vf32 exponent) {
    vi32 whole = __builtin_convertvector(exponent, vi32), half = whole >> 1;
    return x * (vf32)((vu32)(half + 127) << 23) * (vf32)((vu32)(whole - half + 127) << 23);
}

/* NaN if either is. */
INLINE vf32 vmax(vf32 a, vf32 b) { return (vf32)((vi32)at_least(a, b) | is_nan(b)); }
INLINE vf32 vmin(vf32 a, vf32 b) { return (vf32)((vi32)at_most(a, b) | is_nan(b)); }
#endif

INLINE vi32 lane_numbers(void) {
    vi32 numbers = {0};
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

#ifndef HAS_LANE_BITS
INLINE uint32_t nonzero_lanes(vf32 x) {
    vi32 bits = (x != 0) & ((vi32){0} + 1) << lane_numbers();
    UNROLL for (int i = 1; i < LANES; i++) bits[0] |= bits[i];
    return bits[0];
}
#endif

INLINE vf32 combine(Opcode op, vf32 a, vf32 b) {
    return op == OP_ADD ? a + b : op == OP_MUL ? a * b : op == OP_MAX ? vmax(a, b) : vmin(a, b);
}

INLINE float identity_of(Opcode op) {
    return op == OP_ADD ? 0 : op == OP_MUL ? 1 : op == OP_MAX ? -INFINITY : INFINITY;
}

/* Lane i is lane index[i] of a followed by b. */
INLINE vf32 shuffle(vf32 a, vf32 b, vi32 index) {
#ifdef __clang__
    vf32 x = a;
    for (int i = 0; i < LANES; i++) x[i] = index[i] < LANES ? a[index[i]] : b[index[i] - LANES];
    return x;
#else
    return __builtin_shuffle(a, b, index);
#endif
}

enum { CACHE_LINE = 64 };

/* Walks through a GEMM's upcoming memory, a little with each step of the depth. */
typedef struct {
    uintptr_t at, step;
} Prefetcher;

INLINE Prefetcher start_prefetching(const Gemm *g, int64_t steps) {
    if (!g->upcoming_bytes) return (Prefetcher){(uintptr_t)g->b, 0};
    return (Prefetcher){(uintptr_t)g->upcoming, min64(ceil_div(g->upcoming_bytes, max64(steps, 1)), CACHE_LINE)};
}

INLINE void prefetch_next(Prefetcher *prefetcher) {
    __builtin_prefetch((const void *)prefetcher->at, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    prefetcher->at += prefetcher->step;
}

INLINE void prefetch_tile(const float *row, int64_t stride, int rows, int vectors, bool for_writing) {
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors * LANES; j += CACHE_LINE / sizeof *row) for_writing
            ? __builtin_prefetch(row + j, 1)
            : __builtin_prefetch(row + j);
        ADVANCE(row, stride);
    }
}

/* Finishes the first `filled` rows of a tile of `rows` by `vectors` sums, and stores them. The last vector has `last`
 * lanes. `bias` and `addend` are the finish's, moved to the tile. */
INLINE void finish_tile(vf32 *sums, int rows, int filled, int vectors, int last, const Finish *finish,
                        const float *bias, const float *addend, float *out, int64_t out_stride) {
#define LANES_IN(j) ((j) == vectors - 1 ? last : LANES)
    int64_t addend_stride = finish->addend_stride;
    UNROLL for (int j = 0; j < vectors; j++) {
        if (!bias) break;
        vf32 x = load_some(bias + j * LANES, LANES_IN(j));
        UNROLL for (int i = 0; i < rows; i++) sums[i * vectors + j] += x;
    }
    UNROLL for (int i = 0; i < rows; i++) {
        if (!addend || i == filled) break;
        UNROLL for (int j = 0; j < vectors; j++) sums[i * vectors + j] += load_some(addend + j * LANES, LANES_IN(j));
        ADVANCE(addend, addend_stride);
    }
    if (finish->lo > -INFINITY)
        UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = at_least(sums[i], splat(finish->lo));
    if (finish->hi < INFINITY)
        UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = at_most(sums[i], splat(finish->hi));
    UNROLL for (int i = 0; i < rows; i++) {
        if (i == filled) break;
        UNROLL for (int j = 0; j < vectors; j++) store_some(out + j * LANES, LANES_IN(j), sums[i * vectors + j]);
        ADVANCE(out, out_stride);
    }
#undef LANES_IN
}

/* An optional operand, further on. */
INLINE const float *moved(const float *p, int64_t offset) { return p ? p + offset : NULL; }

#define PANEL_VECTORS (REGISTERS / 8)
#define DEPTHWISE_LINES (REGISTERS / 16)

extern const int KERNEL(tile_rows)[PANEL_VECTORS + 1];
extern const WinogradForm KERNEL(winograd_forms)[];
extern const GradientForm KERNEL(gradient_forms)[];
void KERNEL(gemm)(const Gemm *gemm);
void KERNEL(sparse_gemm)(const Gemm *gemm, bool keeps_zeros);
bool KERNEL(has_spare_adders)(void);
void KERNEL(strassen_gemm)(const Gemm *gemm);
void KERNEL(match_rows)(const float *x, int64_t stride, int64_t pairs, int64_t depth, bool *alike);
void KERNEL(widen_weights)(const NarrowPart *part);
void KERNEL(byte_gemm)(const ByteGemm *gemm);
void KERNEL(byte_lanes)(const ByteGemm *gemm);
bool KERNEL(raises_freely)(void);
void KERNEL(raising_gemm)(const ByteGemm *gemm);
bool KERNEL(multiplies_bf16)(void);
void KERNEL(bf16_gemm)(const ByteGemm *gemm);
void KERNEL(interleave_bytes)(const BytePlanes *from, uint32_t *to, int64_t to_stride, int64_t rows, int64_t columns);
void KERNEL(group_gemm)(const GroupGemm *gemm);
void KERNEL(group_gradient)(const GroupGemm *gemm, int64_t first, int64_t terms);
void KERNEL(winograd_fused)(const Gemm *gemm, int64_t a_point, int64_t c_point);
void KERNEL(depthwise)(const WindowRow *row);
void KERNEL(pool)(const WindowRow *row, Opcode op, Dtype dtype);
void KERNEL(winners)(const Contenders *contenders, int64_t channels, int64_t *out);
void KERNEL(map)(const MapProgram *program, const Matrix *matrices, const Matrix *out, int64_t rows, int64_t columns,
                 void *scratch);
void KERNEL(copy)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns);
void KERNEL(move)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns);
bool KERNEL(gather)(const Lookup *lookup);
bool KERNEL(scatter)(const Lookup *lookup, Opcode op);
void KERNEL(resample)(const Lookup *lookup);
void KERNEL(accumulate)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns);
void KERNEL(widen)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns);
void KERNEL(copy_bytes)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns);
bool KERNEL(truncate)(int64_t *to, const float *from, int64_t count);
void KERNEL(fold)(const Reducing *reducing);
void KERNEL(add_to_totals)(double *totals, const float *x, float *y, int64_t count);
void KERNEL(rank)(const Ranking *ranking);
void KERNEL(products)(const Products *products);
void KERNEL(weigh_keys)(const OnlineSoftmax *softmax, int64_t keys, bool is_first);
void KERNEL(scale_columns)(float *x, int64_t rows, int64_t width, const float *factors);
void KERNEL(softmax)(const Normalising *normalising);
void KERNEL(standardise)(const Normalising *normalising);
void KERNEL(norm_gradient)(const NormGradient *gradient);
