#pragma once

#include <arm_neon.h>

#define KERNEL(name) name##_neon
#define ISA_NAME "neon"
#define LANES 4
#define REGISTERS 32
#define FUSES 1
typedef float vf32 __attribute__((vector_size(16)));

INLINE vf32 load_first(const float *p, int count) {
    return (vf32){p[0], count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, count > 3 ? p[3] : 0};
}

INLINE void store_first(float *p, int count, vf32 x) { memcpy(p, &x, count * sizeof *p); }
INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) { return vfmaq_f32(c, a, b); }

/* NEON's own maximum treats a NaN alike on both sides. */
INLINE vf32 at_least(vf32 x, vf32 lo) { return vbslq_f32(vcltq_f32(x, lo), lo, x); }
INLINE vf32 at_most(vf32 x, vf32 hi) { return vbslq_f32(vcgtq_f32(x, hi), hi, x); }
INLINE vf32 vsqrt(vf32 x) { return vsqrtq_f32(x); }
INLINE vf32 vround(vf32 x) { return vrndnq_f32(x); }
INLINE bool all_finite(vf32 x) { return vaddvq_f32(x * 0) == 0; }

INLINE vf32 multiply_pairs(vf32 a, vf32 b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (vf32)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#define HAS_HALVES
INLINE vf32 from_half(vf32 x) { return vcvt_f32_f16((float16x4_t)vmovn_u32((uint32x4_t)x)); }
INLINE vf32 to_half(vf32 x) { return (vf32)vmovl_u16((uint16x4_t)vcvt_f16_f32(x)); }
