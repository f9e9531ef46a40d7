/* CUDA's dialect and kernels/ptx.cuh, for a C++ compiler. It includes no large header, to compile quickly. */
#pragma once

#include "emulator.h"

#define INLINE inline
#define UNROLL
#define __shared__ static
#define __syncthreads sync_block
#define memcpy __builtin_memcpy

#define KERNEL(threads, blocks)                                                            \
    static void body(Arguments);                                                           \
    extern "C" const int argument_bytes = sizeof(Arguments);                               \
    extern "C" void kernel(const void *arguments) { body(*(const Arguments *)arguments); } \
    static void body

#define UNARY(name)                                               \
    INLINE float name(float x) { return __builtin_##name##f(x); } \
    INLINE double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                          \
    INLINE float name(float a, float b) { return __builtin_##name##f(a, b); } \
    INLINE double name(double a, double b) { return __builtin_##name(a, b); }

// clang-format off
UNARY(fabs) UNARY(rint) UNARY(floor) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(sin) UNARY(cos)
UNARY(tanh) UNARY(erf) UNARY(erfc) BINARY(fmin) BINARY(fmax) BINARY(fmod) BINARY(pow)
#define fabsf __builtin_fabsf
#define copysignf __builtin_copysignf
#define fminf __builtin_fminf
#define rintf __builtin_rintf
#define ldexpf __builtin_ldexpf
    // clang-format on

    INLINE float fma(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}
INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

INLINE float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
INLINE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
INLINE double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
INLINE long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

INLINE void atomicAnd(unsigned *to, unsigned x) { *to &= x; }
INLINE void atomicOr(unsigned *to, unsigned x) { *to |= x; }
INLINE void atomicAdd(float *to, float x) { *to += x; }

INLINE unsigned __shfl_xor_sync(unsigned, unsigned x, int distance) {
    return exchange({{x}})[threadIdx.x % 32 ^ distance].words[0];
}

INLINE float widen_f16(unsigned short bits) { return decode_f16(bits); }
INLINE unsigned short round_to_f16(float x) { return encode_f16(x); }
INLINE unsigned short round_to_bf16(float x) { return encode_bf16(x); }
INLINE unsigned pair_of_bf16(float low, float high) { return encode_bf16(low) | unsigned(encode_bf16(high)) << 16; }
INLINE unsigned round_to_tf32(float x) { return x == x ? (__float_as_uint(x) + 0x1000) & 0xffffe000 : 0x7fffe000; }
INLINE void await_previous_kernel() {}
