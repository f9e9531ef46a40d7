/* Narrow types on vectors. A lane holds a float as f32, and an integer or boolean as s32. */
#pragma once

#include "backend/kernels/simd.h"

typedef uint8_t vu8 __attribute__((vector_size(LANES)));
typedef uint16_t vu16 __attribute__((vector_size(2 * LANES)));

INLINE vu32 blend_bits(vi32 mask, vu32 yes, vu32 no) { return (vu32)blend(mask, (vf32)yes, (vf32)no); }

/* As bits, which may be no float's. */
INLINE vf32 repeated(const float *p) { return (vf32)((vi32){0} + ((vi32)load_first(p, 1))[0]); }

INLINE float power_of_two(int exponent) { return __builtin_ldexpf(1, exponent); }

INLINE vf32 decode_float(NarrowFloat format, int bits, vu32 x) {
    vu32 code = x & ((1U << (bits - 1)) - 1), zero = {0};
    vf32 normal = (vf32)((code << (23 - format.fraction_bits)) + ((127U - format.bias) << 23));
    vf32 subnormal = __builtin_convertvector((vi32)code, vf32) * power_of_two(1 - format.bias - format.fraction_bits);
    vf32 magnitude = blend(code >> format.fraction_bits == zero, subnormal, normal);
    vi32 infinite = (code == format.largest + 1) & (code != format.nan);
    magnitude = blend(code > format.largest, blend(infinite, splat(INFINITY), splat(NAN)), magnitude);
    return with_sign(magnitude, (vf32)(x << (32 - bits)));
}

INLINE vu32 round_off(vu32 x, int dropped) { return (x + ((1U << (dropped - 1)) - 1) + (x >> dropped & 1)) >> dropped; }

INLINE vu32 encode_float(NarrowFloat format, int bits, vf32 x) {
    vf32 magnitude = vabs(x);
    vu32 code = round_off((vu32)magnitude - ((127U - format.bias) << 23), 23 - format.fraction_bits), zero = {0};
    /* Adding a number whose last place is the smallest subnormal leaves the code in the low bits. */
    vf32 unit = splat(power_of_two(24 - format.bias - format.fraction_bits));
    code = blend_bits(magnitude < power_of_two(1 - format.bias), (vu32)(magnitude + unit) - (vu32)unit, code);
    code = blend_bits(code > format.largest, zero + format.largest + 1, code);
    return blend_bits(is_nan(x), zero + format.nan, code | (vu32)x >> 31 << (bits - 1));
}

/* Has x as a bf16 in its high half. If that is odd, a tie is nudged into rounding up. */
INLINE vu32 rounded_high_half(vf32 x) {
    vu32 bits = (vu32)x, nan = (vu32){0} + (narrow_float(SNUG_BF16).nan << 16);
    return (vu32)if_nan(x, (vf32)nan, (vf32)((bits | (bits >> 16 & 1)) + 0x7fff));
}

/* From the bits in memory to a lane. */
INLINE vf32 decode(Dtype dtype, vu32 x) {
#ifdef HAS_HALVES
    if (dtype == SNUG_F16) return from_half((vf32)x);
#endif
    switch (dtype) {
    case SNUG_BF16: return (vf32)(x << 16);
    case SNUG_F16: return decode_float(narrow_float(dtype), 16, x);
    case SNUG_F8_E4M3:
    case SNUG_F8_E5M2: return decode_float(narrow_float(dtype), 8, x);
    case SNUG_S8: return (vf32)((vi32)(x << 24) >> 24);
    case SNUG_U8: return (vf32)(x & 255);
    case SNUG_BOOLEAN: return (vf32)(-(x != 0));
    default: return (vf32)x;
    }
}

INLINE vu32 encode(Dtype dtype, vf32 x) {
#ifdef HAS_HALVES
    if (dtype == SNUG_F16) return (vu32)to_half(x);
#endif
    switch (dtype) {
    case SNUG_BF16: return rounded_high_half(x) >> 16;
    case SNUG_F16: return encode_float(narrow_float(dtype), 16, x);
    case SNUG_F8_E4M3:
    case SNUG_F8_E5M2: return encode_float(narrow_float(dtype), 8, x);
    default: return (vu32)x;
    }
}

/* The lane that storing and loading would give. */
INLINE vf32 round_to(Dtype dtype, vf32 x) {
    return dtype == SNUG_BF16 ? (vf32)(rounded_high_half(x) & 0xffff0000) : decode(dtype, encode(dtype, x));
}

INLINE vu32 load_narrow(const char *p, int64_t stride, int size, int count) {
#ifdef HAS_NARROW_MOVES
    if (stride == 1) return (vu32)load_low(p, size, count);
#endif
    vu8 bytes = {0};
    vu16 halves = {0};
    void *gathered = size == 1 ? (void *)&bytes : (void *)&halves;
    if (stride == 1) memcpy(gathered, p, count * size);
    for (int i = 0; stride != 1 && i < count; i++) memcpy((char *)gathered + i * size, p + i * stride * size, size);
    return __builtin_convertvector(size == 1 ? __builtin_convertvector(bytes, vu16) : halves, vu32);
}

INLINE void store_narrow(char *p, int64_t stride, int size, int count, vu32 bits) {
#ifdef HAS_NARROW_MOVES
    if (stride == 1) {
        store_low(p, size, count, (vf32)bits);
        return;
    }
#endif
    vu16 halves = __builtin_convertvector(bits, vu16);
    vu8 bytes = __builtin_convertvector(halves, vu8);
    const void *packed = size == 1 ? (void *)&bytes : (void *)&halves;
    if (stride == 1) memcpy(p, packed, count * size);
    for (int i = 0; stride != 1 && i < count; i++) memcpy(p + i * stride * size, (const char *)packed + i * size, size);
}

INLINE int narrow_size(Dtype dtype) { return is_half_float(dtype) ? 2 : 1; }

/* Between dense memory and lanes, for f32 or a narrower type. */
INLINE vf32 load_lanes(Dtype dtype, const char *p, int count) {
    if (dtype == SNUG_F32) return load_some((const float *)p, count);
#ifdef HAS_WIDENING_MOVES
    if (dtype == SNUG_F16) return load_halves(p, count);
    if (dtype == SNUG_S8) return load_signed_bytes(p, count);
#endif
    return decode(dtype, load_narrow(p, 1, narrow_size(dtype), count));
}

INLINE void store_lanes(Dtype dtype, char *p, int count, vf32 x) {
    if (dtype == SNUG_F32) store_some((float *)p, count, x);
#ifdef HAS_WIDENING_MOVES
    else if (dtype == SNUG_F16)
        store_halves(p, count, x);
#endif
    else
        store_narrow(p, 1, narrow_size(dtype), count, encode(dtype, x));
}

INLINE vf32 load_widened(Dtype dtype, const char *p, int64_t stride, int count) {
    vf32 x =
        stride == 1 ? load_lanes(dtype, p, count) : decode(dtype, load_narrow(p, stride, narrow_size(dtype), count));
    return is_int8(dtype) ? __builtin_convertvector((vi32)x, vf32) : x;
}
