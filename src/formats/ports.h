/* The memory of ports, whatever their strides. */
#pragma once

#include "base/shape.h"

static inline Shape port_shape(const snug_tensor *port) { return shape_from(port->rank, port->shape); }

/* The size of a constant's data, which has no gaps. Fails on extents that are negative or too large. */
int64_t constant_bytes(Pool *pool, const snug_tensor *constant);

void *port_buffer(Pool *pool, const snug_tensor *port); /* zeroed, and aligned to SNUG_ALIGNMENT */

/* Visits the elements in logical order: for (Cursor c = first_element(port); !c.done; next_element(&c)) */
typedef struct {
    const snug_tensor *port;
    Shape index;
    int64_t offset; /* in elements */
    bool done;
} Cursor;

Cursor first_element(const snug_tensor *port);
void next_element(Cursor *cursor);
