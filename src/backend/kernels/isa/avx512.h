#pragma once

#include <immintrin.h>

#define KERNEL(name) name##_avx512
#define ISA_NAME "avx512"
#define LANES 16
#define REGISTERS 32
#define FUSES 1
typedef float vf32 __attribute__((vector_size(64)));

INLINE vf32 load_first(const float *p, int count) { return _mm512_maskz_loadu_ps((1U << count) - 1, p); }
INLINE void store_first(float *p, int count, vf32 x) { _mm512_mask_storeu_ps(p, (1U << count) - 1, x); }
INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf32 at_least(vf32 x, vf32 lo) { return _mm512_max_ps(lo, x); }
INLINE vf32 at_most(vf32 x, vf32 hi) { return _mm512_min_ps(hi, x); }
INLINE vf32 vsqrt(vf32 x) { return _mm512_sqrt_ps(x); }
INLINE vf32 vround(vf32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE bool all_finite(vf32 x) { return _mm512_cmp_ps_mask(x * 0, x * 0, _CMP_UNORD_Q) == 0; }

/* A vector is a whole cache line, which can go to memory without being fetched first. */
#define HAS_STREAMING
INLINE void stream(float *aligned, vf32 x) { _mm512_stream_ps(aligned, x); }

/* Additions do not compete with multiply-adds. */
#define HAS_SPARE_ADDERS __builtin_cpu_is("amd")

#define HAS_LANE_BITS
INLINE uint32_t nonzero_lanes(vf32 x) { return _mm512_cmp_ps_mask(x, (vf32){0}, _CMP_NEQ_UQ); }

/* The compiler spends two instructions on a blend(), where a mask needs one or none. */
#define HAS_MASKS
INLINE vf32 if_nan(vf32 x, vf32 yes, vf32 no) {
    return (vf32)_mm512_mask_mov_epi32((__m512i)yes, _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q), (__m512i)no);
}
INLINE vf32 if_less(vf32 a, vf32 b, vf32 yes, vf32 no) {
    return _mm512_mask_mov_ps(no, _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), yes);
}
INLINE vf32 if_true(vf32 bits, vf32 yes, vf32 no) {
    return _mm512_mask_mov_ps(no, _mm512_test_epi32_mask((__m512i)bits, (__m512i)bits), yes);
}

#define HAS_SCALE_AND_MAX
INLINE vf32 vscale(vf32 x, vf32 exponent) { return _mm512_scalef_ps(x, exponent); }
INLINE vf32 vmax(vf32 a, vf32 b) { return _mm512_mask_max_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b); }
INLINE vf32 vmin(vf32 a, vf32 b) { return _mm512_mask_min_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b); }

/* x - floor(x), and 0 for an infinity. This vscale() takes the floor of any exponent by itself. */
#define HAS_FRACTION
INLINE vf32 fraction_of(vf32 x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }

/* To positive bounds, which compare like their bits. More of a core's units take integers than floats. */
#define HAS_POSITIVE_CLAMP
INLINE vf32 clamp_positive(vf32 x, vf32 lo, vf32 hi) {
    return (vf32)_mm512_min_epi32(_mm512_max_epi32((__m512i)x, (__m512i)lo), (__m512i)hi);
}

/* On integers. The instruction for bytes is not in every processor, so it is kept from the compiler. */
INLINE vf32 multiply_pairs(vf32 a, vf32 b) { return (vf32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#define HAS_BYTE_PRODUCTS __builtin_cpu_supports("avx512vnni")
INLINE vf32 add_byte_products(vf32 sum, vf32 a, vf32 b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* Each lane holds two bf16. Subnormals count as 0. */
#define HAS_BF16_PRODUCTS __builtin_cpu_supports("avx512bf16")
INLINE vf32 add_bf16_products(vf32 sum, vf32 a, vf32 b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* The same processors round to bf16. False if x has a subnormal or a NaN, which they would treat in their own way. */
INLINE bool try_to_store_bf16(void *p, vf32 x) {
    enum { QUIET_NAN = 1, SUBNORMAL = 32, SIGNALLING_NAN = 128 };
    __m256i halves;
    if (__builtin_expect(_mm512_fpclass_ps_mask(x, QUIET_NAN | SUBNORMAL | SIGNALLING_NAN), 0)) return false;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
    _mm256_storeu_si256(p, halves);
    return true;
}

/* The low `size` bytes of the first `count` lanes, which are 1 or 2 each. */
#define HAS_NARROW_MOVES
INLINE vf32 load_low(const void *p, int size, int count) {
    __mmask16 mask = (1U << count) - 1;
    return (vf32)(size == 1 ? _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, p))
                            : _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, p)));
}

INLINE void store_low(void *p, int size, int count, vf32 x) {
    __mmask16 mask = (1U << count) - 1;
    size == 1 ? _mm_mask_storeu_epi8(p, mask, _mm512_cvtepi32_epi8((__m512i)x))
              : _mm256_mask_storeu_epi16(p, mask, _mm512_cvtepi32_epi16((__m512i)x));
}

/* Between a row of up to 64 bytes and up to four vectors with a lane for each. Shuffles of bytes stay within quarters
 * of a vector, so the row's quads are transposed. */
#define HAS_BYTE_ROWS
INLINE __m512i transpose_quads(__m512i x) {
    return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), x);
}

INLINE void store_byte_row(void *p, const vf32 *lanes, int vectors, int count, int raise) {
    __m512i picks = _mm512_set1_epi32(0x0c080400), row = _mm512_shuffle_epi8((__m512i)lanes[0], picks);
    UNROLL for (int j = 1; j < vectors; j++) row =
        _mm512_mask_shuffle_epi8(row, 0x000f000f000f000fULL << 4 * j, (__m512i)lanes[j], picks);
    _mm512_mask_storeu_epi8(p, ~0ULL >> (64 - count),
                            _mm512_add_epi8(transpose_quads(row), _mm512_set1_epi8((char)raise)));
}

INLINE vf32 load_byte_row(const void *p, int count) {
    return (vf32)transpose_quads(_mm512_maskz_loadu_epi8(~0ULL >> (64 - count), p));
}

/* Four such rows give the bytes of each lane. */
INLINE void interleave_byte_rows(const vf32 *rows, vf32 *lanes) {
    __m512i a = (__m512i)rows[0], b = (__m512i)rows[1], c = (__m512i)rows[2], d = (__m512i)rows[3];
    lanes[0] = (vf32)_mm512_unpacklo_epi16(_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d));
    lanes[1] = (vf32)_mm512_unpackhi_epi16(_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d));
    lanes[2] = (vf32)_mm512_unpacklo_epi16(_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d));
    lanes[3] = (vf32)_mm512_unpackhi_epi16(_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d));
}

/* f16 in the low half of each lane. */
#define HAS_HALVES
INLINE vf32 from_half(vf32 x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x)); }
INLINE vf32 to_half(vf32 x) { return (vf32)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#define HAS_WIDENING_MOVES
INLINE vf32 load_signed_bytes(const void *p, int count) {
    return (vf32)_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8((1U << count) - 1, p));
}

INLINE vf32 load_halves(const void *p, int count) {
    return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16((1U << count) - 1, p));
}

INLINE void store_halves(void *p, int count, vf32 x) {
    _mm256_mask_storeu_epi16(p, (1U << count) - 1, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
