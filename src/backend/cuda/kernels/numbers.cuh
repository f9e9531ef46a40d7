/* The element types and the operations of expressions, as base/dtype.h and base/expr.h define them. A type is stored as
 * Bits and computed as a Value. */
#pragma once

#include "ptx.cuh"

typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;
typedef long long int64;

template <bool FIRST, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Pick = typename Either<FIRST, A, B>::Type;

template <class T> constexpr bool IS_REAL = T(0.5) != T(0);
template <class T> using Unsigned = Pick<sizeof(T) == 8, uint64, uint32>;

template <class T> constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

INLINE float infinity() { return __uint_as_float(0x7f800000); }
INLINE float not_a_number() { return __uint_as_float(0x7fc00000); }

/* ---- Types ---- */

template <class B, class V> struct Float {
    using Bits = B;
    using Value = V;
    static constexpr int BITS = 8 * sizeof(B);
    static INLINE V lowest() { return -infinity(); }
    static INLINE V highest() { return infinity(); }
};

struct f64 : Float<uint64, double> {
    static INLINE double decode(uint64 bits) { return __longlong_as_double(bits); }
    static INLINE uint64 encode(double x) { return __double_as_longlong(x); }
};

struct f32 : Float<uint32, float> {
    static INLINE float decode(uint32 bits) { return __uint_as_float(bits); }
    static INLINE uint32 encode(float x) { return __float_as_uint(x); }
};

struct tf32 : f32 {
    static INLINE uint32 encode(float x) { return round_to_tf32(x); }
};

struct f16 : Float<uint16, float> {
    static INLINE float decode(uint16 bits) { return widen_f16(bits); }
    static INLINE uint16 encode(float x) { return round_to_f16(x); }
};

struct bf16 : Float<uint16, float> {
    static INLINE float decode(uint16 bits) { return __uint_as_float(uint32(bits) << 16); }
    static INLINE uint16 encode(float x) { return round_to_bf16(x); }
};

/* The GPU's own conversions saturate. */
template <int FRACTION, int BIAS, int LARGEST, int NAN_CODE> struct Float8 : Float<uint8, float> {
    static INLINE float decode(uint8 bits) {
        int code = bits & 127, step = code >> FRACTION ? (code >> FRACTION) - 1 : 0;
        float x = ldexpf(float(code - (step << FRACTION)), step + 1 - BIAS - FRACTION);
        if (code > LARGEST) x = code == LARGEST + 1 && code != NAN_CODE ? infinity() : not_a_number();
        return bits & 128 ? -x : x;
    }
    static INLINE uint8 encode(float x) {
        if (x != x) return NAN_CODE;
        float size = fminf(fabsf(x), 1e6f);
        int exponent = int(__float_as_uint(size) >> 23) - 127;
        if (exponent < 1 - BIAS) exponent = 1 - BIAS;
        int code = ((exponent + BIAS - 1) << FRACTION) + int(rintf(ldexpf(size, FRACTION - exponent)));
        return (__float_as_uint(x) >> 24 & 128) | least(code, LARGEST + 1);
    }
};

using f8_e4m3 = Float8<3, 7, 0x7e, 0x7f>;
using f8_e5m2 = Float8<2, 15, 0x7b, 0x7e>;

template <class B, int WIDTH, bool IS_SIGNED> struct Integer {
    using Bits = B;
    using Value = Pick<(WIDTH - IS_SIGNED > 31), int64, int>;
    static constexpr int BITS = WIDTH, SPARE = 8 * sizeof(Value) - WIDTH;
    static INLINE Value highest() { return Unsigned<Value>(-1) >> (SPARE + IS_SIGNED); }
    static INLINE Value lowest() { return IS_SIGNED ? -highest() - 1 : 0; }
    static INLINE B encode(Value x) { return x & (Unsigned<Value>(-1) >> SPARE); }
    static INLINE Value decode(B bits) { return IS_SIGNED ? Value(Unsigned<Value>(bits) << SPARE) >> SPARE : bits; }
};

using s64 = Integer<uint64, 64, true>;
using s32 = Integer<uint32, 32, true>;
using u32 = Integer<uint32, 32, false>;
using s16 = Integer<uint16, 16, true>;
using u16 = Integer<uint16, 16, false>;
using s8 = Integer<uint8, 8, true>;
using u8 = Integer<uint8, 8, false>;
using s4 = Integer<uint8, 4, true>;
using u4 = Integer<uint8, 4, false>;

struct boolean : Integer<uint8, 8, false> {
    static INLINE int highest() { return 1; }
    static INLINE uint8 encode(int x) { return x != 0; }
    static INLINE int decode(uint8 bits) { return bits != 0; }
};

template <class T> constexpr bool IS_BOOLEAN = false;
template <> constexpr bool IS_BOOLEAN<boolean> = true;

template <class T> INLINE typename T::Value rounded(typename T::Value x) { return T::decode(T::encode(x)); }

/* Between instructions a narrow float has the precision of f32. */
template <class T> INLINE typename T::Value wrapped(typename T::Value x) {
    return IS_REAL<typename T::Value> ? x : rounded<T>(x);
}

/* An inexact result gets an odd last bit, so that rounding it once more gives what rounding x would. */
INLINE float on_the_way_down(double x) {
    float near = x;
    if (near == x || x != x) return near;
    return __uint_as_float((__float_as_uint(near) - (fabs(double(near)) > fabs(x))) | 1);
}

template <class To, class From> INLINE typename To::Value cast(typename From::Value x) {
    using Result = typename To::Value;
    using Source = typename From::Value;
    x = rounded<From>(x);
    if (IS_BOOLEAN<To>) return x != 0;
    if (IS_REAL<Result> && To::BITS < 32 && (sizeof x == 8 || (!IS_REAL<Source> && From::BITS == 32)))
        return rounded<To>(on_the_way_down(x));
    if (IS_REAL<Result> || !IS_REAL<Source>) return rounded<To>(Result(x));
    if (x <= Source(To::lowest())) return To::lowest();
    return x >= Source(To::highest()) ? To::highest() : x == x ? Result(x) : 0;
}

/* ---- Operations: integers are computed without a sign, where overflow is defined ---- */

template <class T> using Wrapping = Pick<IS_REAL<T>, T, Unsigned<T>>;

template <class T> INLINE T negate(T x) { return -Wrapping<T>(x); }
template <class T> INLINE T add(T a, T b) { return Wrapping<T>(a) + Wrapping<T>(b); }
template <class T> INLINE T subtract(T a, T b) { return Wrapping<T>(a) - Wrapping<T>(b); }
template <class T> INLINE T multiply(T a, T b) { return Wrapping<T>(a) * Wrapping<T>(b); }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T both(T a, T b) { return a & b; }
template <class T> INLINE T either(T a, T b) { return a | b; }
template <class T> INLINE T just_one(T a, T b) { return a ^ b; }
template <class T> INLINE int equal(T a, T b) { return a == b; }
template <class T> INLINE int less(T a, T b) { return a < b; }
template <class T> INLINE int less_equal(T a, T b) { return a <= b; }
template <class T> INLINE T where(int condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> INLINE T silu(T x) { return x * sigmoid(x); }
template <class T> INLINE T gelu(T x) { return x / 2 * erfc(x * T(-0.70710678118654752)); }
template <class T> INLINE T gelu_slope(T x) {
    return erfc(x * T(-0.70710678118654752)) / 2 + x * exp(-x * x / 2) * T(0.39894228040143268);
}
template <class T> INLINE T hardswish(T x) { return x * (fmin(fmax(x + 3, T(0)), T(6)) * T(1 / 6.0)); }

template <class T> INLINE T divide(T a, T b) { return IS_REAL<T> || (b != 0 && b != -1) ? a / b : multiply(a, b); }

template <class T> INLINE T absolute(T x) {
    if constexpr (IS_REAL<T>) return fabs(x);
    return x < 0 ? negate(x) : x;
}

template <class T> INLINE T multiply_add(T a, T b, T sum) {
    if constexpr (IS_REAL<T>) return fma(a, b, sum);
    return add(multiply(a, b), sum);
}

template <class T> INLINE T remainder_of(T a, T b) {
    if constexpr (IS_REAL<T>)
        return fmod(a, b);
    else
        return b == 0 || b == -1 ? 0 : a % b;
}

template <class T> INLINE T modulo(T a, T b) {
    T rest = remainder_of(a, b);
    return rest && (rest ^ b) < 0 ? rest + b : rest;
}

template <class T> INLINE T power(T base, T exponent) {
    if constexpr (IS_REAL<T>) return pow(base, exponent);
    T result = exponent >= 0 || base == 1 || base == -1;
    for (Unsigned<T> bits = exponent; bits; bits >>= 1, base = multiply(base, base))
        if (bits & 1) result = multiply(result, base);
    return result;
}

template <class T> INLINE T shift(T x, T count) {
    constexpr int BITS = 8 * sizeof x;
    if (count < 0) return x >> (count > -BITS ? -count : BITS - 1);
    return count < BITS ? Unsigned<T>(x) << count : 0;
}

/* The order in which NaN is the largest. */
template <class T> INLINE bool sorts_before(T a, T b) { return a < b || (b != b && a == a); }

enum Fold { FOLD_SUM, FOLD_PRODUCT, FOLD_MAX, FOLD_MIN, FOLD_ARGMAX, FOLD_REPLACE };

template <Fold FOLD, class T> INLINE T combine(T so_far, T x) {
    if (FOLD == FOLD_SUM) return add(so_far, x);
    if (FOLD == FOLD_PRODUCT) return multiply(so_far, x);
    return FOLD == FOLD_MAX ? maximum(so_far, x) : FOLD == FOLD_MIN ? minimum(so_far, x) : x;
}
