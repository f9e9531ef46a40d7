#include "passes/memory/place.h"

#include "passes/memory/packing.h"

static int64_t aligned_size(const Buffer *buffer) { return round_up(buffer->size, SNUG_ALIGNMENT); }

/* Sizes count units of SNUG_ALIGNMENT, so any offset will do. */
static Item *items_of(Pool *pool, Buffer **buffers, int count) {
    Item *items = NEW(pool, Item, count);
    for (int i = 0; i < count; i++)
        items[i] = (Item){{buffers[i]->first, buffers[i]->last + 1}, ceil_div(buffers[i]->size, SNUG_ALIGNMENT), 1};
    return items;
}

static int64_t place_packed(Pool *pool, Buffer **buffers, int count) {
    Item *items = items_of(pool, buffers, count);
    int64_t units = pack_items(pool, items, count, LEAST_CAPACITY, WORK_PER_SECOND / 500).height;
    int64_t bytes = checked_mul(pool, units, SNUG_ALIGNMENT);
    for (int i = 0; i < count; i++) buffers[i]->offset = items[i].offset * SNUG_ALIGNMENT;
    return bytes;
}

static int64_t place_apart(Pool *pool, Buffer **buffers, int count) {
    int64_t end = 0;
    for (int i = 0; i < count; i++) {
        buffers[i]->offset = end;
        end = checked_add(pool, end, aligned_size(buffers[i]));
    }
    return end;
}

/* ---- oneDNN Graph's policy: whole slots, which are never split or merged ---- */

enum { SLOT_MISMATCH = 16 }; /* a slot serves requests within this factor of its size */

typedef struct {
    int64_t *sizes;
    int *vacant; /* by size, then in order of release */
    int count, n_vacant;
} Slots;

static int first_vacancy_above(const Slots *slots, int64_t size) {
    int lo = 0;
    for (int hi = slots->n_vacant; lo < hi;) {
        int middle = (lo + hi) / 2;
        if (slots->sizes[slots->vacant[middle]] <= size)
            lo = middle + 1;
        else
            hi = middle;
    }
    return lo;
}

/* The smallest vacant slot that fits, or else the largest that does not, which grows, or else a new one. */
static int request_slot(Slots *slots, int64_t size) {
    int at = first_vacancy_above(slots, size - 1), slot;
    bool fits = at < slots->n_vacant && ceil_div(slots->sizes[slots->vacant[at]], SLOT_MISMATCH) <= size;
    if (fits || (at-- > 0 && slots->sizes[slots->vacant[at]] >= size / SLOT_MISMATCH)) {
        slot = slots->vacant[at];
        memmove(&slots->vacant[at], &slots->vacant[at + 1], (--slots->n_vacant - at) * sizeof(int));
    } else {
        slot = slots->count++;
    }
    slots->sizes[slot] = max64(slots->sizes[slot], size);
    return slot;
}

static void release_slot(Slots *slots, int slot) {
    int at = first_vacancy_above(slots, slots->sizes[slot]);
    memmove(&slots->vacant[at + 1], &slots->vacant[at], (slots->n_vacant++ - at) * sizeof(int));
    slots->vacant[at] = slot;
}

static int64_t place_in_slots(Pool *pool, Buffer **buffers, int count) {
    int64_t *times = NEW(pool, int64_t, 2 * (int64_t)count);
    for (int i = 0; i < count; i++) {
        times[i] = -buffers[i]->first; /* the lower indices, since a stage requests before it releases */
        times[count + i] = -buffers[i]->last;
    }
    const int *events = falling_order(pool, times, 2 * count);
    Slots slots = {NEW(pool, int64_t, count), NEW(pool, int, count)};
    int *slot_of = NEW(pool, int, count);
    for (int e = 0; e < 2 * count; e++) {
        int i = events[e] % count;
        if (!buffers[i]->size) continue;
        if (events[e] < count)
            slot_of[i] = request_slot(&slots, buffers[i]->size);
        else
            release_slot(&slots, slot_of[i]);
    }
    int64_t *starts = NEW(pool, int64_t, slots.count + 1);
    for (int slot = 0; slot < slots.count; slot++)
        starts[slot + 1] = checked_add(pool, starts[slot], round_up(slots.sizes[slot], SNUG_ALIGNMENT));
    for (int i = 0; i < count; i++) buffers[i]->offset = starts[slot_of[i]];
    return starts[slots.count];
}

int64_t place_buffers(Pool *pool, Buffer **buffers, int count, snug_planner planner) {
    Pool *work = pool_child(pool);
    for (int i = 0; i < count; i++) buffers[i]->offset = 0;
    int64_t bytes = planner == SNUG_PLANNER_NONE       ? place_apart(work, buffers, count)
                    : planner == SNUG_PLANNER_REFCOUNT ? place_in_slots(work, buffers, count)
                                                       : place_packed(work, buffers, count);
    pool_free(work);
    return bytes;
}
