/* Keeps each thread on the bytes that it wrote last. Before a core can write a line that another has in its cache it
 * has to fetch it from there, which between dies is slower than from memory. */
#pragma once

#include "graph/plan.h"

/* Bytes that move as one. Threads `first_owner` and on write an equal stripe of them each. */
typedef struct {
    Buffer place; /* its size, lifetime and offset */
    int first_owner, owners;
} Tenant;

/* Stands in for the threads that write a tensor by columns, or band by band. */
static inline int all_threads(const Machine *machine) { return machine->threads; }

/* Moves tenants that are validly placed within `arena_bytes`, and leaves them so. */
void keep_with_owners(Pool *parent, Tenant *tenants, int count, int64_t arena_bytes, const Machine *machine);
