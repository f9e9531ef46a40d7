/* Plain C on 128-bit vectors, for any processor. */
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define KERNEL(name) name##_baseline
#define ISA_NAME "baseline"
#define LANES 4
#define REGISTERS 16
#define FUSES 0 /* multiply_add() rounds twice */
typedef float vf32 __attribute__((vector_size(16)));

#define EACH_LANE(expression)                            \
    for (int i = 0; i < LANES; i++) x[i] = (expression); \
    return x

INLINE vf32 load_first(const float *p, int count) {
    vf32 x = {0};
    memcpy(&x, p, count * sizeof *p);
    return x;
}

INLINE void store_first(float *p, int count, vf32 x) { memcpy(p, &x, count * sizeof *p); }
INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) { return a * b + c; }
INLINE vf32 at_least(vf32 x, vf32 lo) { EACH_LANE(x[i] < lo[i] ? lo[i] : x[i]); }
INLINE vf32 at_most(vf32 x, vf32 hi) { EACH_LANE(x[i] > hi[i] ? hi[i] : x[i]); }
INLINE vf32 vsqrt(vf32 x) { EACH_LANE(sqrtf(x[i])); }
INLINE vf32 vround(vf32 x) { EACH_LANE(rintf(x[i])); }
INLINE bool all_finite(vf32 x) { return x[0] * 0 + x[1] * 0 + x[2] * 0 + x[3] * 0 == 0; }

/* Each lane holds two s16, and gets the sum of their products as an s32. */
INLINE vf32 multiply_pairs(vf32 a, vf32 b) {
#ifdef __SSE2__
    return (vf32)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    typedef int32_t lanes __attribute__((vector_size(16)));
    lanes x = (lanes)a, y = (lanes)b;
    return (vf32)((x >> 16) * (y >> 16) + (((x & 0xffff) ^ 0x8000) - 0x8000) * (((y & 0xffff) ^ 0x8000) - 0x8000));
#endif
}
