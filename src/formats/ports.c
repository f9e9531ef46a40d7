#include "formats/ports.h"

int64_t constant_bytes(Pool *pool, const snug_tensor *constant) {
    int64_t bits = dtypes[constant->dtype].bits;
    for (int axis = 0; axis < constant->rank; axis++) {
        if (constant->shape[axis] < 0) fail(pool, SNUG_INVALID, "tensor '%s' has a negative extent", constant->name);
        bits = checked_mul(pool, bits, constant->shape[axis]);
    }
    return ceil_div(bits, 8);
}

void *port_buffer(Pool *pool, const snug_tensor *port) {
    Shape shape = port_shape(port), strides = shape_from(port->rank, port->strides);
    char *memory = NEW(pool, char, bytes_of(port->dtype, span_of(&shape, &strides)) + SNUG_ALIGNMENT);
    return memory + -(uintptr_t)memory % SNUG_ALIGNMENT;
}

Cursor first_element(const snug_tensor *port) {
    Shape shape = port_shape(port);
    return (Cursor){port, {port->rank}, 0, volume(&shape) == 0};
}

void next_element(Cursor *cursor) {
    const snug_tensor *port = cursor->port;
    for (int axis = port->rank - 1; axis >= 0; axis--) {
        cursor->offset += port->strides[axis];
        if (++cursor->index.dim[axis] < port->shape[axis]) return;
        cursor->offset -= port->shape[axis] * port->strides[axis];
        cursor->index.dim[axis] = 0;
    }
    cursor->done = true;
}
