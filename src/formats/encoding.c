#include "formats/encoding.h"

#include <string.h>

static double decode_float(int bytes, uint64_t bits) {
    if (bytes < 8) return load_number(bytes == 2 ? SNUG_F16 : SNUG_F32, &bits, 0).f;
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

Number decode_number(Encoding encoding, const void *data, int64_t index, Dtype dtype) {
    uint64_t bits = 0;
    int unused = 64 - 8 * encoding.bytes;
    memcpy(&bits, (const char *)data + index * encoding.bytes, encoding.bytes);
    if (encoding.big_endian) bits = __builtin_bswap64(bits) >> unused;
    if (encoding.kind == 'f') return convert_number(dtype, SNUG_F32, (Number){.f = decode_float(encoding.bytes, bits)});
    if (encoding.kind == 'u' && bits > INT64_MAX) bits = INT64_MAX;
    int64_t value = encoding.kind == 'i' ? (int64_t)(bits << unused) >> unused : (int64_t)bits;
    return convert_number(dtype, SNUG_S64, (Number){.i = value});
}
