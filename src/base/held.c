#include "base/held.h"

#include "base/units.h"

typedef struct {
    snug_allocator allocator;
    void *memory;
    size_t bytes;
} Held;

static void release(void *object) {
    const Held *held = object;
    if (held->memory) held->allocator.release(held->allocator.context, held->memory, held->bytes);
}

void *hold_block(Pool *pool, const snug_allocator *allocator, int64_t bytes) {
    if (!allocator->allocate != !allocator->release)
        fail(pool, SNUG_INVALID, "an allocator needs both of its functions");
    if (!bytes) return NULL;
    Held *held = NEW(pool, Held, 1);
    *held = (Held){*allocator, .bytes = bytes};
    pool_defer(pool, release, held);
    held->memory = held->allocator.allocate(held->allocator.context, bytes, SNUG_ALIGNMENT);
    if (!held->memory) fail(pool, SNUG_NO_MEMORY, "out of memory: %s wanted", size_text(pool, bytes));
    if ((uintptr_t)held->memory % SNUG_ALIGNMENT)
        fail(pool, SNUG_INVALID, "the allocator gave memory that is not aligned");
    return held->memory;
}
