#include "formats/ports.h"

Shape port_shape(const snug_tensor *port) {
    Shape shape = {port->rank};
    memcpy(shape.dim, port->shape, sizeof shape.dim);
    return shape;
}

void *port_buffer(Pool *pool, const snug_tensor *port) {
    Shape shape = port_shape(port), strides = {port->rank};
    memcpy(strides.dim, port->strides, sizeof strides.dim);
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
