/* Element types, and single elements of any of them. */
#pragma once

#include "base/base.h"

typedef snug_dtype Dtype;

enum { DTYPE_COUNT = SNUG_U16 + 1 };

typedef struct {
    const char *name; /* as JSON graphs spell it */
    int bits;
    bool is_float;
    int64_t lowest, highest; /* of the other types */
} DtypeInfo;

extern const DtypeInfo dtypes[DTYPE_COUNT];

static inline bool is_float(Dtype dtype) { return dtypes[dtype].is_float; }
static inline bool is_rare(Dtype dtype) { return dtype >= SNUG_F64; } /* left to the reference solver */
static inline Dtype wide_float(Dtype dtype) { return dtype == SNUG_F64 ? SNUG_F64 : SNUG_F32; } /* to compute in */
/* Whether the vector kernels can hold it in a 32-bit lane. */
static inline bool fits_lane(Dtype dtype) { return dtype != SNUG_S64 && dtypes[dtype].bits >= 8 && !is_rare(dtype); }

static inline bool is_half_float(Dtype dtype) { return dtype == SNUG_F16 || dtype == SNUG_BF16; }
static inline bool is_int8(Dtype dtype) { return dtype == SNUG_S8 || dtype == SNUG_U8; }
static inline int64_t bytes_of(Dtype dtype, int64_t elements) { return ceil_div(elements * dtypes[dtype].bits, 8); }

/* A float type below f32. Codes are without the sign; one past `largest` is infinity or, if there is none, NaN. */
typedef struct {
    int fraction_bits, bias;
    uint32_t largest, nan;
} NarrowFloat;

static inline NarrowFloat narrow_float(Dtype dtype) {
    switch (dtype) {
    case SNUG_F16: return (NarrowFloat){10, 15, 0x7bff, 0x7e00};
    case SNUG_BF16: return (NarrowFloat){7, 127, 0x7f7f, 0x7fc0};
    case SNUG_F8_E4M3: return (NarrowFloat){3, 7, 0x7e, 0x7f};
    default: return (NarrowFloat){2, 15, 0x7b, 0x7e};
    }
}

/* One value of a known type: `f` for the float types, `i` for the others. */
typedef union {
    double f;
    int64_t i;
} Number;

static inline double as_double(Dtype dtype, Number x) { return is_float(dtype) ? x.f : (double)x.i; }

/* `index` counts elements, and `data` need not be aligned. Storing rounds a float to even and wraps an integer. */
Number load_number(Dtype dtype, const void *data, int64_t index);
void store_number(Dtype dtype, void *data, int64_t index, Number x);

/* Floats round to even; an overflow gives infinity, or NaN in f8_e4m3. A float becomes an integer by truncating and
 * saturating, with 0 for NaN. Integers wrap. Anything but zero is true. */
Number convert_number(Dtype to, Dtype from, Number x);
