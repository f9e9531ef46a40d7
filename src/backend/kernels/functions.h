/* Elementary functions on vectors. The polynomials are minimax fits, good to a few units in the last place. */
#pragma once

#include "backend/kernels/simd.h"

typedef double vf64 __attribute__((vector_size(2 * sizeof(vf32))));

#define POLYNOMIAL(x, ...) horner(x, (const float[]){__VA_ARGS__}, COUNT(((const float[]){__VA_ARGS__})))

INLINE vf32 horner(vf32 x, const float *coefficients, int count) {
    vf32 sum = splat(coefficients[count - 1]);
    UNROLL for (int i = count - 2; i >= 0; i--) sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

/* For |x| < 2^22. Cheaper than vround where that is two instructions or a call. */
INLINE vf32 nearest_whole(vf32 x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

INLINE vf32 exp2_of_fraction(vf32 x) {
    return POLYNOMIAL(x, 1, 0.693151295f, 0.240164444f, 0.0557999164f, 0.00901702791f, 0.00186713098f);
}

/* A subnormal result may be 0. */
INLINE vf32 vexp2(vf32 x) {
#ifdef HAS_FRACTION
    return vscale(exp2_of_fraction(fraction_of(x)), x);
#else
    const float biasing = 0x1.8p23f + 127; /* rounds, and leaves a float's exponent in the low bits */
    x = vclamp(x, -126.75f, 128.25f);
    vf32 whole = (x - 0x1.fffffep-2f) + biasing; /* just under a half, so that 2^0 is exactly 1 */
    return exp2_of_fraction(x - (whole - biasing)) * (vf32)((vu32)whole << 23);
#endif
}

/* Returns p and n such that e^x = (1 + p) * 2^n. ln 2 is split so that its product with n is exact. */
INLINE vf32 reduce_exp(vf32 x, vf32 *n) {
    x = vclamp(x, -110, 90);
    *n = nearest_whole(x * (float)M_LOG2E);
    vf32 r = add_scaled(add_scaled(x, -0.693359375f, *n), 2.12194440e-4f, *n);
    return r * POLYNOMIAL(r, 1, 0.5f, 0.166665435f, 0.0416662805f, 0.00836658571f, 0.00139464508f);
}

INLINE vf32 vexp(vf32 x) {
    vf32 n, p = reduce_exp(x, &n);
    return vscale(1 + p, n);
}

INLINE vf32 vexpm1(vf32 x) {
    vf32 n, p = reduce_exp(x, &n);
    return blend(n == 0, p, vscale(1 + p, n) - 1);
}

INLINE vf32 vlog(vf32 x) {
    vi32 subnormal = x < 0x1p-126f;
    vu32 bits = (vu32)blend(subnormal, x * 0x1p24f, x);
    vi32 exponent = (vi32)(bits - 0x3f3504f3) >> 23; /* leaves a mantissa between 1/sqrt 2 and sqrt 2 */
    vf32 mantissa = (vf32)(bits - ((vu32)exponent << 23)), s = (mantissa - 1) / (mantissa + 1);
    vf32 y = s * POLYNOMIAL(s * s, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9) +
             __builtin_convertvector(exponent - (subnormal & 24), vf32) * (float)M_LN2;
    y = blend(x < INFINITY, y, x);
    return blend(x == 0, splat(-INFINITY), blend(x < 0, splat(NAN), y));
}

/* The quotient undoes the rounding of 1 + x. */
INLINE vf32 vlog1p(vf32 x) {
    vf32 u = 1 + x;
    return blend((u == 1) | (u == INFINITY), x, vlog(u) * (x / (u - 1)));
}

/* The quotient fits up to 9, and has passed 1 by 12. */
INLINE vf32 vtanh(vf32 x) {
    x = vclamp(x, -12, 12);
    vf32 above = POLYNOMIAL(x * x, 1, 0.133839801f, 0.00349899614f, 2.0661264e-05f, 1.34198253e-08f);
    vf32 below = POLYNOMIAL(x * x, 1, 0.46717301f, 0.0258902069f, 0.000329103845f, 7.80473044e-07f);
    return vclamp(x * above / below, -1, 1);
}

INLINE vf32 one_plus_exp_minus(vf32 x) { return 1 + vexp2(x * (float)-M_LOG2E); }

/* The chance that a standard normal variable exceeds x >= 0, within 2e-6 near 0 and 1e-5 of itself up to 6. */
INLINE vf32 normal_tail(vf32 x) {
    vf32 slope = POLYNOMIAL(at_most(x, splat(14.5f)), -1.1511538f, -0.458855271f, -0.0533508658f, 0.00803797971f,
                            -0.000729928608f, 1.19585566e-05f, 5.25770429e-06f, -5.44347472e-07f, 1.74560171e-08f);
    return vexp2(multiply_add(x, slope, splat(-1)));
}

INLINE vf32 normal_share(vf32 x) { return vabs((vf32)((x > 0) & (vi32)splat(1)) - normal_tail(vabs(x))); }
INLINE vf32 vgelu(vf32 x) { return x * normal_share(x); }

INLINE vf32 vgelu_slope(vf32 x) {
    const float log2_of_peak = -1.32574806f; /* of the normal density */
    return multiply_add(x, vexp2(multiply_add(x * (float)(-M_LOG2E / 2), x, splat(log2_of_peak))), normal_share(x));
}

INLINE vf32 verf(vf32 x) {
    vf32 small = x * POLYNOMIAL(x * x, 1.12837911f, -0.376125157f, 0.11281053f, -0.0266497061f, 0.0045161196f);
    return blend(vabs(x) < 0.6f, small, with_sign(1 - 2 * normal_tail(vabs(x) * (float)M_SQRT2), x));
}

/* Takes whole quarter turns off in doubles. Angles too large for that, and those that are not finite, go one by one. */
INLINE vf32 vsine(vf32 x, bool is_cosine) {
    vi32 is_near = vabs(x) < 1e6f;
    vf32 near = (vf32)((vi32)x & is_near), turns = nearest_whole(near * (float)M_2_PI);
    vf32 r = __builtin_convertvector(
        __builtin_convertvector(near, vf64) - __builtin_convertvector(turns, vf64) * M_PI_2, vf32);
    vu32 quadrant = (vu32) __builtin_convertvector(turns, vi32) + (uint32_t)is_cosine;
    vf32 y = blend((quadrant & 1) == 0, r * POLYNOMIAL(r * r, 1, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880),
                   POLYNOMIAL(r * r, 1, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320));
    y = (vf32)((vu32)y ^ quadrant >> 1 << 31);
    for (uint32_t far = nonzero_lanes((vf32)~is_near); far; far &= far - 1) {
        int i = __builtin_ctz(far);
        y[i] = is_cosine ? cosf(x[i]) : sinf(x[i]);
    }
    return y;
}

static __attribute__((cold, noinline, unused)) vf32 remainders_one_by_one(vf32 a, vf32 b) {
    for (int i = 0; i < LANES; i++) a[i] = fmodf(a[i], b[i]);
    return a;
}

/* A fused multiply-add is exact here, while the quotient has no more digits than a float. That may be one too high. */
INLINE vf32 vremainder(vf32 a, vf32 b) {
    vf32 quotient = vabs(a) / vabs(b);
    if (!all_finite(quotient * 0x1p105f + vabs(b)) || !FUSES) return remainders_one_by_one(a, b);
    vf32 rest = multiply_add(-vround(quotient), vabs(b), vabs(a));
    return with_sign(vabs(if_less(rest, splat(0), rest + vabs(b), rest)), a);
}
