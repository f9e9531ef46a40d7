/* Elements as files hold them, which may be in types that snug lacks. */
#pragma once

#include "base/dtype.h"

typedef struct {
    char kind; /* as in NumPy: 'f', 'i', 'u' or 'b' */
    int bytes; /* 1, 2, 4 or 8; at least 2 for a float */
    bool big_endian;
} Encoding;

/* Element `index` of `data`, converted to `dtype`. An unsigned value beyond s64 saturates. */
Number decode_number(Encoding encoding, const void *data, int64_t index, Dtype dtype);
