/* Gives a block's temporaries their offsets. The buffers that a thread has to itself in a stage lie together, in a
 * zone. The placer sees all of a stage's zones as one buffer; afterwards each may move on its own. */
#include "passes/memory/affinity.h"
#include "passes/memory/place.h"
#include "passes/memory/planner.h"

typedef struct {
    Buffer all;
    int64_t bytes, latest; /* of one zone, and the offset in it of the buffer that was added last */
    int count, first_tenant;
} Zones;

/* The gap keeps a core's prefetcher off the lines that another writes. */
static int64_t pitch_of(const Zones *zones) {
    enum { WIDEST_GAP = 32 << 10 };
    return zones->bytes + min64(round_down(zones->bytes / 2, SNUG_ALIGNMENT), WIDEST_GAP);
}

/* The threads' copies of a buffer follow each other. Each gets its offset within the zone. */
static void add_to_zone(Zones *zones, Buffer *buffer) {
    if (buffer->stream == 1) {
        zones->latest = zones->bytes;
        zones->bytes += round_up(buffer->size, SNUG_ALIGNMENT);
    }
    buffer->offset = zones->latest;
    zones->count = (int)max64(zones->count, buffer->stream);
    zones->all = (Buffer){
        .size = (zones->count - 1) * pitch_of(zones) + zones->bytes, .first = buffer->first, .last = buffer->last};
}

/* By buffer, how many threads write a range of rows of it each; -1 if they share it in another way. */
static int *count_writers(Pool *pool, const Plan *plan, const Block *block) {
    int *writers = NEW(pool, int, plan->n_buffers);
    for (const Stage *stage = block->stages; stage < block->stages + block->n_stages; stage++) {
        for (const Phase *phase = stage->phases; phase < stage->phases + stage->n_phases; phase++) {
            const Lane *lane = &phase->lanes[phase->n_lanes - 1];
            for (int i = 0; i < lane->n_tasks; i++) {
                const Task *task = &lane->tasks[i];
                if (task->slides) continue;
                const Box *box = &task->fill.box;
                bool by_rows = stage->n_phases == 1 && (!box->rank || !box->axis[box->rank - 1].lo);
                writers[task->fill.places[task->fill.node->n_in].buffer] =
                    by_rows || phase->n_lanes == 1 ? phase->n_lanes : -1;
            }
        }
    }
    return writers;
}

static Tenant whole_tenant(const Buffer *buffer, int writers, const Machine *machine) {
    Tenant tenant = {*buffer, writers < 0 ? all_threads(machine) : 0, (int)max64(writers, 1)};
    tenant.place.size = round_up(buffer->size, SNUG_ALIGNMENT);
    return tenant;
}

static Tenant zone_tenant(const Zones *zones, int thread) {
    Tenant tenant = {zones->all, thread, 1};
    tenant.place.offset += thread * pitch_of(zones);
    tenant.place.size = thread + 1 < zones->count ? pitch_of(zones) : zones->bytes;
    return tenant;
}

/* What settle_arena() may move, and which buffers go with each. */
typedef struct Tenancy {
    Machine machine;
    Tenant *tenants;
    int count;
    int first_buffer, n_buffers;
    int *tenant_of; /* by buffer, from the first; -1 for an empty one */
} Tenancy;

/* Adds the offset of its tenant to that of each buffer, or takes it off. */
static void shift_buffers(Plan *plan, const Tenancy *t, int sign) {
    for (int i = 0; i < t->n_buffers; i++)
        if (t->tenant_of[i] >= 0)
            plan->buffers[t->first_buffer + i].offset += sign * t->tenants[t->tenant_of[i]].place.offset;
}

/* Also gives the buffers in zones their offsets in the arena. */
static Tenancy find_tenants(Draft *d, int first_buffer, const Block *block, Zones *zones) {
    int n_buffers = d->plan->n_buffers - first_buffer;
    Tenancy t = {d->planner->options.machine, NEW(d->pool, Tenant, n_buffers), 0, first_buffer, n_buffers,
                 NEW(d->pool, int, n_buffers)};
    const int *writers = count_writers(d->pool, d->plan, block) + first_buffer;
    Buffer *buffers = d->plan->buffers + first_buffer;
    for (int i = 0; i < n_buffers; i++) {
        t.tenant_of[i] = !buffers[i].stream && buffers[i].size ? t.count : -1;
        if (t.tenant_of[i] >= 0) t.tenants[t.count++] = whole_tenant(&buffers[i], writers[i], &t.machine);
    }
    for (Zones *own = zones; own < zones + block->n_stages; own++) {
        own->first_tenant = t.count;
        for (int thread = 0; thread < own->count; thread++) t.tenants[t.count++] = zone_tenant(own, thread);
    }
    for (int i = 0; i < n_buffers; i++) {
        if (!buffers[i].stream) continue;
        t.tenant_of[i] = zones[buffers[i].first].first_tenant + buffers[i].stream - 1;
        buffers[i].offset += t.tenants[t.tenant_of[i]].place.offset;
    }
    return t;
}

void settle_arena(Pool *pool, Plan *plan) {
    Tenancy *t = plan->tenancy;
    if (!t) return;
    shift_buffers(plan, t, -1);
    keep_with_owners(pool, t->tenants, t->count, plan->main.arena_bytes, &t->machine);
    shift_buffers(plan, t, 1);
}

int64_t place_arena(Draft *d, int first_buffer, const Block *block) {
    int stages = block->n_stages, count = 0;
    if (!stages) return 0;
    Buffer *first = d->plan->buffers + first_buffer, *end = d->plan->buffers + d->plan->n_buffers;
    Buffer **placed = NEW(d->pool, Buffer *, end - first + stages);
    snug_planner planner = d->planner->options.planner;
    for (Buffer *buffer = end; buffer != first;)
        if (!(--buffer)->stream || planner != SNUG_PLANNER_PACKED) placed[count++] = buffer;
    if (planner != SNUG_PLANNER_PACKED) return place_buffers(d->pool, placed, count, planner);

    Zones *zones = NEW(d->pool, Zones, stages);
    for (Buffer *buffer = first; buffer != end; buffer++)
        if (buffer->stream) add_to_zone(&zones[buffer->first], buffer);
    for (int stage = 0; stage < stages; stage++)
        if (zones[stage].count) placed[count++] = &zones[stage].all;
    int64_t bytes = place_buffers(d->pool, placed, count, planner);
    Tenancy tenancy = find_tenants(d, first_buffer, block, zones);
    if (block == &d->plan->main) d->plan->tenancy = pool_copy(d->pool, &tenancy, 1, sizeof tenancy);
    return bytes;
}
