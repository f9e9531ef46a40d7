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

/* In pieces, since a masked store is microcode on AMD's processors before Zen 4. */
INLINE void store_first(float *p, int count, vf32 x) {
    __m128 rest = _mm256_castps256_ps128(x);
    if (count & 8) _mm256_storeu_ps(p, x);
    if (count & 4) _mm_storeu_ps(p, rest), rest = _mm256_extractf128_ps(x, 1);
    if (count & 2) _mm_storeu_si64(p + (count & 4), (__m128i)rest), rest = _mm_movehl_ps(rest, rest);
    if (count & 1) _mm_storeu_si32(p + (count & 6), (__m128i)rest);
}

INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf32 at_least(vf32 x, vf32 lo) { return _mm256_max_ps(lo, x); }
INLINE vf32 at_most(vf32 x, vf32 hi) { return _mm256_min_ps(hi, x); }
INLINE vf32 vsqrt(vf32 x) { return _mm256_sqrt_ps(x); }
INLINE vf32 vround(vf32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE bool all_finite(vf32 x) { return !_mm256_movemask_ps(_mm256_cmp_ps(x * 0, x * 0, _CMP_UNORD_Q)); }
INLINE vf32 multiply_pairs(vf32 a, vf32 b) { return (vf32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#define HAS_LANE_BITS
INLINE uint32_t nonzero_lanes(vf32 x) { return _mm256_movemask_ps(_mm256_cmp_ps(x, (vf32){0}, _CMP_NEQ_UQ)); }

/* The compiler spends three instructions on a blend(). */
#define HAS_MASKS
INLINE vf32 if_nan(vf32 x, vf32 yes, vf32 no) { return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(x, x, _CMP_UNORD_Q)); }
INLINE vf32 if_less(vf32 a, vf32 b, vf32 yes, vf32 no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
INLINE vf32 if_true(vf32 bits, vf32 yes, vf32 no) {
    return _mm256_blendv_ps(yes, no, (vf32)_mm256_cmpeq_epi32((__m256i)bits, (__m256i){0}));
}

INLINE __m128i load_bytes(const void *p, int bytes) {
    __m128i packed = {0};
    if (bytes == 8) return _mm_loadl_epi64(p);
    memcpy(&packed, p, bytes);
    return packed;
}

INLINE void store_bytes(void *p, int bytes, __m128i packed) { memcpy(p, &packed, bytes); }

/* The low `size` bytes of the first `count` lanes, which are 1 or 2 each. */
#define HAS_NARROW_MOVES
INLINE vf32 load_low(const void *p, int size, int count) {
    __m128i packed = load_bytes(p, count * size);
    return (vf32)(size == 1 ? _mm256_cvtepu8_epi32(packed) : _mm256_cvtepu16_epi32(packed));
}

INLINE __m128i low_parts(vf32 x, int size) {
    __m256i picked = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi64x(size == 1 ? 0x0c080400 : 0x0d0c090805040100));
    __m128i low = _mm256_castsi256_si128(picked), high = _mm256_extracti128_si256(picked, 1);
    return size == 1 ? _mm_unpacklo_epi32(low, high) : _mm_unpacklo_epi64(low, high);
}

INLINE void store_low(void *p, int size, int count, vf32 x) { store_bytes(p, count * size, low_parts(x, size)); }

/* f16 in the low half of each lane. Every processor with AVX2 converts those. */
#define HAS_HALVES
INLINE vf32 from_half(vf32 x) { return _mm256_cvtph_ps(low_parts(x, 2)); }
INLINE vf32 to_half(vf32 x) { return (vf32)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#define HAS_WIDENING_MOVES
INLINE vf32 load_signed_bytes(const void *p, int count) { return (vf32)_mm256_cvtepi8_epi32(load_bytes(p, count)); }
INLINE vf32 load_halves(const void *p, int count) { return _mm256_cvtph_ps(load_bytes(p, 2 * count)); }
INLINE void store_halves(void *p, int count, vf32 x) {
    store_bytes(p, 2 * count, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
