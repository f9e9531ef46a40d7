/* Single operations on dense bytes, of which a vector holds four times as many as the interpreter's lanes do. */
#include "backend/kernels/steps.h"

typedef uint8_t Bytes __attribute__((vector_size(sizeof(vf32))));

INLINE Bytes combine_bytes(Opcode op, bool on_booleans, Bytes a, Bytes b) {
    if (on_booleans) a = (Bytes)(a != 0) & 1, b = (Bytes)(b != 0) & 1;
    return op == OP_ADD ? a + b : op == OP_SUB ? a - b : op == OP_AND ? a & b : op == OP_OR ? a | b : a ^ b;
}

INLINE void map_row(Opcode op, const ByteMap map, char *out, const char *a, const char *b, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += sizeof(Bytes)) {
        Bytes second = b ? (Bytes)load((const float *)(b + at)) : (Bytes){0} + map.number;
        store((float *)(out + at),
              (vf32)combine_bytes(op, map.on_booleans, (Bytes)load((const float *)(a + at)), second));
    }
}

int64_t KERNEL(map_bytes)(const ByteMap *map, char *out, const char *a, const char *b, int64_t count) {
    int64_t bytes = round_down(count, sizeof(Bytes));
    switch (map->op) {
    case OP_ADD: map_row(OP_ADD, *map, out, a, b, bytes); break;
    case OP_SUB: map_row(OP_SUB, *map, out, a, b, bytes); break;
    case OP_AND: map_row(OP_AND, *map, out, a, b, bytes); break;
    case OP_OR: map_row(OP_OR, *map, out, a, b, bytes); break;
    default: map_row(OP_XOR, *map, out, a, b, bytes);
    }
    return bytes;
}
