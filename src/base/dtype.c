#include "base/dtype.h"

#include <math.h>
#include <string.h>

const DtypeInfo dtypes[DTYPE_COUNT] = {
    [SNUG_UNDEFINED] = {"undef", 0, false, 0, 0},
    [SNUG_F32] = {"f32", 32, true, 0, 0},
    [SNUG_F16] = {"f16", 16, true, 0, 0},
    [SNUG_BF16] = {"bf16", 16, true, 0, 0},
    [SNUG_F8_E4M3] = {"f8_e4m3", 8, true, 0, 0},
    [SNUG_F8_E5M2] = {"f8_e5m2", 8, true, 0, 0},
    [SNUG_S64] = {"s64", 64, false, INT64_MIN, INT64_MAX},
    [SNUG_S32] = {"s32", 32, false, INT32_MIN, INT32_MAX},
    [SNUG_S8] = {"s8", 8, false, INT8_MIN, INT8_MAX},
    [SNUG_U8] = {"u8", 8, false, 0, UINT8_MAX},
    [SNUG_S4] = {"s4", 4, false, -8, 7},
    [SNUG_U4] = {"u4", 4, false, 0, 15},
    [SNUG_BOOLEAN] = {"boolean", 8, false, 0, 1},
    [SNUG_F64] = {"f64", 64, true, 0, 0},
    [SNUG_U32] = {"u32", 32, false, 0, UINT32_MAX},
    [SNUG_S16] = {"s16", 16, false, INT16_MIN, INT16_MAX},
    [SNUG_U16] = {"u16", 16, false, 0, UINT16_MAX},
};

static double decode_narrow(Dtype dtype, uint64_t bits) {
    NarrowFloat format = narrow_float(dtype);
    uint32_t sign = 1U << (dtypes[dtype].bits - 1), code = bits & (sign - 1);
    int step = (int)max64(code >> format.fraction_bits, 1) - 1;
    double x = ldexp(code - (step << format.fraction_bits), step + 1 - format.bias - format.fraction_bits);
    if (code > format.largest) x = code == format.largest + 1 && code != format.nan ? INFINITY : NAN;
    return bits & sign ? -x : x;
}

static uint64_t encode_narrow(Dtype dtype, double x) {
    NarrowFloat format = narrow_float(dtype);
    uint64_t sign = signbit(x) ? 1U << (dtypes[dtype].bits - 1) : 0;
    if (isnan(x)) return format.nan;
    if (isinf(x)) return sign | (format.largest + 1);
    int exponent = (int)max64(x == 0 ? INT32_MIN : ilogb(x), 1 - format.bias);
    int64_t code = ((int64_t)(exponent + format.bias - 1) << format.fraction_bits) +
                   llrint(ldexp(fabs(x), format.fraction_bits - exponent));
    return sign | min64(code, format.largest + 1);
}

static int64_t wrap(Dtype dtype, uint64_t bits) {
    if (dtype == SNUG_BOOLEAN) return bits != 0;
    int unused = 64 - dtypes[dtype].bits;
    return dtypes[dtype].lowest < 0 ? (int64_t)(bits << unused) >> unused : (int64_t)(bits << unused >> unused);
}

Number load_number(Dtype dtype, const void *data, int64_t index) {
    const uint8_t *bytes = data;
    if (dtype == SNUG_F32) {
        float x;
        memcpy(&x, bytes + index * sizeof x, sizeof x);
        return (Number){.f = x};
    }
    int size = dtypes[dtype].bits / 8;
    uint64_t bits = size ? 0 : bytes[index / 2] >> (index % 2 * 4);
    memcpy(&bits, bytes + index * size, size);
    if (dtype == SNUG_F64) return (Number){.i = (int64_t)bits};
    return is_float(dtype) ? (Number){.f = decode_narrow(dtype, bits)} : (Number){.i = wrap(dtype, bits)};
}

void store_number(Dtype dtype, void *data, int64_t index, Number x) {
    uint8_t *bytes = data;
    if (dtype == SNUG_F32) {
        float rounded = (float)x.f;
        memcpy(bytes + index * sizeof rounded, &rounded, sizeof rounded);
        return;
    }
    uint64_t bits = is_float(dtype) && dtype != SNUG_F64 ? encode_narrow(dtype, x.f) : (uint64_t)wrap(dtype, x.i);
    int size = dtypes[dtype].bits / 8, shift = (int)(index % 2 * 4);
    memcpy(bytes + index * size, &bits, size);
    if (!size) bytes[index / 2] = (bytes[index / 2] & ~(15 << shift)) | (bits & 15) << shift;
}

Number convert_number(Dtype to, Dtype from, Number x) {
    double real = as_double(from, x);
    if (to == SNUG_F32) return (Number){.f = is_float(from) ? (float)x.f : (float)x.i};
    if (to == SNUG_F64) return (Number){.f = real};
    if (is_float(to)) return (Number){.f = decode_narrow(to, encode_narrow(to, real))};
    if (to == SNUG_BOOLEAN) return (Number){.i = real != 0};
    if (!is_float(from)) return (Number){.i = wrap(to, x.i)};
    if (real <= (double)dtypes[to].lowest) return (Number){.i = dtypes[to].lowest};
    if (real >= (double)dtypes[to].highest) return (Number){.i = dtypes[to].highest};
    return (Number){.i = isnan(real) ? 0 : (int64_t)real};
}
