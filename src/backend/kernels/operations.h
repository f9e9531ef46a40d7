/* What an expression's operations do to a vector. */
#pragma once

#include "backend/kernels/convert.h"
#include "backend/kernels/functions.h"

INLINE vf32 on_floats(Opcode op, vf32 a, vf32 b) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return vabs(a);
    case OP_ROUND: return vround(a);
    case OP_FLOOR: return blend(vround(a) > a, vround(a) - 1, vround(a));
    case OP_SQRT: return vsqrt(a);
    case OP_EXP: return vexp(a);
    case OP_EXPM1: return vexpm1(a);
    case OP_LOG: return vlog(a);
    case OP_LOG1P: return vlog1p(a);
    case OP_TANH: return vtanh(a);
    case OP_ERF: return verf(a);
    case OP_SIGMOID: return 1 / one_plus_exp_minus(a);
    case OP_SILU: return a / one_plus_exp_minus(a);
    case OP_GELU_SLOPE: return vgelu_slope(a);
    case OP_GELU: return vgelu(a);
    case OP_HARDSWISH: return a * vclamp((a + 3) * (1.f / 6), 0, 1);
    case OP_SUB: return a - b;
    case OP_DIV: return a / b;
    case OP_ADD:
    case OP_MUL:
    case OP_MAX:
    case OP_MIN: return combine(op, a, b);
    case OP_EQUAL: return (vf32)(-(a == b));
    case OP_LESS: return (vf32)(-(a < b));
    case OP_LESS_EQUAL: return (vf32)(-(a <= b));
    case OP_SIN:
    case OP_COS: return vsine(a, op == OP_COS);
    case OP_REM: return vremainder(a, b);
    default:
        for (int i = 0; i < LANES; i++) a[i] = powf(a[i], b[i]);
        return a;
    }
}

/* A double holds the quotient closely enough for its whole part to be right. Dividing by 0 or -1 is multiplying. */
INLINE vu32 any_quotient(vi32 a, vi32 b) {
    vi32 multiplies = (b == 0) | (b == -1), divisor = (vi32)blend_bits(multiplies, (vu32){0} + 1, (vu32)b);
    vf64 exact = __builtin_convertvector(a, vf64) / __builtin_convertvector(divisor, vf64);
    return blend_bits(multiplies, (vu32)a * (vu32)b, (vu32) __builtin_convertvector(exact, vi32));
}

/* So does a float, if the dividend is small. */
INLINE vu32 quotient(vi32 a, vi32 b) {
    vf32 dividend = __builtin_convertvector(a, vf32), rough = dividend / __builtin_convertvector(b, vf32);
    /* The product overflows for a large dividend, as the quotient does for a divisor of 0. */
    bool is_small = all_finite(dividend * 0x1p104f + rough);
    return __builtin_expect(is_small, true) ? (vu32) __builtin_convertvector(rough, vi32) : any_quotient(a, b);
}

INLINE vu32 remainder_of(vi32 a, vi32 b) {
    return (vu32)if_true((vf32)b, (vf32)((vu32)a - quotient(a, b) * (vu32)b), splat(0));
}

INLINE vu32 modulo(vi32 a, vi32 b) {
    vu32 rest = remainder_of(a, b), correction = (vu32)(((vi32)rest ^ b) >> 31 & b);
    return (vu32)if_true((vf32)rest, (vf32)(rest + correction), splat(0));
}

INLINE vu32 shifted(vi32 a, vi32 count) {
    vu32 left = (vu32)a << (count & 31) & (vu32)(count < 32);
    return blend_bits(count >= 0, left,
                      (vu32)(a >> (vi32)(blend_bits(count < -31, (vu32){0} + 31, -(vu32)count) & 31)));
}

INLINE vu32 on_integers(Opcode op, vi32 a, vi32 b) {
    switch (op) {
    case OP_NEG: return -(vu32)a;
    case OP_ABS: return blend_bits(a < 0, -(vu32)a, (vu32)a);
    case OP_ADD: return (vu32)a + (vu32)b;
    case OP_SUB: return (vu32)a - (vu32)b;
    case OP_MUL: return (vu32)a * (vu32)b;
    case OP_MAX: return blend_bits(a > b, (vu32)a, (vu32)b);
    case OP_MIN: return blend_bits(a < b, (vu32)a, (vu32)b);
    case OP_AND: return (vu32)(a & b);
    case OP_OR: return (vu32)(a | b);
    case OP_XOR: return (vu32)(a ^ b);
    case OP_EQUAL: return (vu32)(-(a == b));
    case OP_LESS: return (vu32)(-(a < b));
    case OP_LESS_EQUAL: return (vu32)(-(a <= b));
    case OP_DIV: return quotient(a, b);
    case OP_REM: return remainder_of(a, b);
    case OP_MOD: return modulo(a, b);
    default: return shifted(a, b);
    }
}

/* Truncates and saturates. The largest float below 2^31 stands in for the one that would overflow. */
INLINE vf32 to_s32(vf32 x) {
    vf32 inside = if_nan(x, splat(0), vclamp(x, -0x1p31f, 0x1.fffffep30f));
    return (vf32)(__builtin_convertvector(inside, vi32) | ((x >= 0x1p31f) & INT32_MAX));
}

INLINE vf32 to_byte(vf32 x, vf32 lo, vf32 hi) {
    return if_nan(x, splat(0), (vf32) __builtin_convertvector(at_most(at_least(x, lo), hi), vi32));
}

/* Adding a number whose last place is 1 rounds, and leaves the integer in the low bits. */
INLINE vf32 quantise(vf32 x, vf32 lo, vf32 hi, vu32 zero) {
    vu32 level = (vu32)(at_most(at_least(x, lo), hi) + 0x1.8p23f) - ((vu32)splat(0x1.8p23f) - zero);
    return if_nan(x, splat(0), (vf32)level);
}
