#pragma once

#include <immintrin.h>

#define KERNEL(name) name##_avx2
#define ISA_NAME "avx2"
#define LANES 8
#define REGISTERS 16
#define FUSES 1
typedef float vf32 __attribute__((vector_size(32)));

INLINE __m256i first_lanes(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vf32 load_first(const float *p, int count) { return _mm256_maskload_ps(p, first_lanes(count)); }
INLINE void store_first(float *p, int count, vf32 x) { _mm256_maskstore_ps(p, first_lanes(count), x); }
INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf32 at_least(vf32 x, vf32 lo) { return _mm256_max_ps(lo, x); }
INLINE vf32 at_most(vf32 x, vf32 hi) { return _mm256_min_ps(hi, x); }
INLINE vf32 vsqrt(vf32 x) { return _mm256_sqrt_ps(x); }
INLINE vf32 vround(vf32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE bool all_finite(vf32 x) { return !_mm256_movemask_ps(_mm256_cmp_ps(x * 0, x * 0, _CMP_UNORD_Q)); }
INLINE vf32 multiply_pairs(vf32 a, vf32 b) { return (vf32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#define HAS_LANE_BITS
INLINE uint32_t nonzero_lanes(vf32 x) { return _mm256_movemask_ps(_mm256_cmp_ps(x, (vf32){0}, _CMP_NEQ_UQ)); }

/* The low `size` bytes of the first `count` lanes, which are 1 or 2 each. */
#define HAS_NARROW_MOVES
INLINE vf32 load_low(const void *p, int size, int count) {
    __m128i packed = {0};
    if (size == 1 && count == LANES) return (vf32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(p));
    memcpy(&packed, p, count * size);
    return (vf32)(size == 1 ? _mm256_cvtepu8_epi32(packed) : _mm256_cvtepu16_epi32(packed));
}

INLINE __m128i low_parts(vf32 x, int size) {
    __m256i low = (__m256i)x & _mm256_set1_epi32(size == 1 ? UINT8_MAX : UINT16_MAX);
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    return size == 1 ? _mm_packus_epi16(halves, halves) : halves;
}

INLINE void store_low(void *p, int size, int count, vf32 x) {
    __m128i packed = low_parts(x, size);
    memcpy(p, &packed, count * size);
}

/* f16 in the low half of each lane. Every processor with AVX2 converts those. */
#define HAS_HALVES
INLINE vf32 from_half(vf32 x) { return _mm256_cvtph_ps(low_parts(x, 2)); }
INLINE vf32 to_half(vf32 x) { return (vf32)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
