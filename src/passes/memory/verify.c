/* Replays a plan on shadow memory, in which every buffer has its place and an address is a bit. Each phase is first
 * shown to be free of races, so one order of its lanes stands for all. The ports of an in-place pair share their
 * addresses here: what is safe then is safe apart too. */
#include "passes/memory/shadow.h"
#include "passes/passes.h"

/* The value whose elements a node's are: its source if it is a view, the outermost concatenation if it is a part. */
typedef struct {
    const Node *value;
    int64_t offset; /* in elements */
} Home;

typedef struct {
    Pool *pool;
    const Plan *plan;
    Home *homes;               /* by node id */
    int64_t *inputs, *outputs; /* the address of each port; -1 for an input that nothing can overwrite */
    int64_t persistent, arena; /* addresses too */
    Shadow memory;
    Shadow writers; /* which lane of the phase writes where */
    const Block *block;
    int stage, lane;
    bool shared; /* the phase has other lanes */
    const Node *step;
} Verifier;

/* Bits of a buffer that a task touches, and what they should hold. */
typedef struct {
    Region region;
    Mark mark;
    bool tracked; /* it is not empty, and its content can change */
} Access;

static const char *describe(const Verifier *v, const Node *node) {
    const char *name = node->name ? node->name : node->origin;
    return pool_printf(v->pool, "%s %d (%s)", prim_name(node->prim), node->id, name ? name : "unnamed");
}

static const char *describe_mark(const Verifier *v, int value) {
    return value ? describe(v, v->plan->graph->nodes[value - 1]) : "nothing";
}

static _Noreturn void reject(const Verifier *v, const char *fault) {
    if (!v->block) fail(v->pool, SNUG_INTERNAL, "unsafe plan: %s", fault);
    fail(v->pool, SNUG_INTERNAL, "unsafe plan: in %sstage %d, %s %s", v->block == &v->plan->main ? "" : "constant ",
         v->stage, v->step ? describe(v, v->step) : "a slide", fault);
}

#define REQUIRE(v, condition, ...) ((condition) ? (void)0 : reject(v, pool_printf((v)->pool, __VA_ARGS__)))

static int bits_of(const Node *node) { return dtypes[node->dtype].bits; }

static bool same_layout(const Node *a, const Shape *strides) {
    for (int axis = 0; axis < a->shape.rank; axis++)
        if (a->shape.dim[axis] > 1 && a->strides.dim[axis] != strides->dim[axis]) return false;
    return true;
}

static int64_t port_bytes(const Port *port) {
    Shape shape = shape_from(port->tensor.rank, port->tensor.shape);
    Shape strides = shape_from(port->tensor.rank, port->tensor.strides);
    return bytes_of(port->tensor.dtype, span_of(&shape, &strides));
}

/* ---- Where things are ---- */

static void house_parts(Verifier *v, const Node *concat) {
    Home home = v->homes[concat->id];
    int axis = concat->along.axis;
    for (int i = 0; i < concat->n_in; home.offset += concat->in[i++]->shape.dim[axis] * concat->strides.dim[axis]) {
        const Node *part = concat->in[i], *source = part;
        if (!volume(&part->shape)) continue;
        REQUIRE(v, same_layout(part, &concat->strides), "%s lacks the strides of %s", describe(v, part),
                describe(v, concat));
        int64_t offset = home.offset;
        for (; is_view(source) && volume(&source->in[0]->shape) == volume(&part->shape); source = source->in[0])
            offset -= view_offset(source);
        REQUIRE(v, source->prim >= PRIM_CONCAT && !v->homes[source->id].value, "%s cannot be computed inside %s",
                describe(v, source), describe(v, concat));
        v->homes[source->id] = (Home){home.value, offset};
    }
}

static void find_homes(Verifier *v) {
    const Graph *g = v->plan->graph;
    v->homes = NEW(v->pool, Home, g->n_nodes);
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        if (!v->homes[id].value) v->homes[id].value = g->nodes[id];
        if (g->nodes[id]->prim == PRIM_CONCAT) house_parts(v, g->nodes[id]);
    }
    EACH_NODE (node, g) {
        if (!is_view(node) || !volume(&node->shape)) continue;
        Node derived = *node;
        REQUIRE(v, derive_strides(&derived) && same_layout(node, &derived.strides), "%s has false strides",
                describe(v, node));
        v->homes[node->id] = v->homes[node->in[0]->id];
        v->homes[node->id].offset += view_offset(node);
    }
}

static Mark mark_of(const Verifier *v, const Node *node, int64_t address) {
    Home home = v->homes[node->id];
    return (Mark){home.value->id + 1, address - home.offset * bits_of(node)};
}

static int64_t reserve(Pool *pool, int64_t *end, int64_t bytes) {
    int64_t start = *end;
    *end = checked_add(pool, start, checked_mul(pool, bytes, 8));
    checked_mul(pool, *end, 4); /* leaves room for origins outside their buffers */
    return start;
}

static void lay_out_ports(Verifier *v, int64_t *end) {
    const Graph *g = v->plan->graph;
    v->inputs = memset(NEW(v->pool, int64_t, g->n_inputs), -1, g->n_inputs * sizeof(int64_t));
    v->outputs = NEW(v->pool, int64_t, g->n_outputs);
    for (int i = 0; i < g->n_outputs; i++) v->outputs[i] = reserve(v->pool, end, port_bytes(&g->outputs[i]));
    bool *paired = NEW(v->pool, bool, g->n_outputs);
    for (int i = 0; i < v->plan->n_pairs; i++) {
        size_t input = v->plan->pairs[i].input, output = v->plan->pairs[i].output;
        REQUIRE(v,
                input < (size_t)g->n_inputs && output < (size_t)g->n_outputs && v->inputs[input] < 0 &&
                    !paired[output] && !g->inputs[input].tensor.constant &&
                    port_bytes(&g->inputs[input]) == port_bytes(&g->outputs[output]),
                "input %zu and output %zu cannot be a pair", input, output);
        v->inputs[input] = v->outputs[output];
        paired[output] = true;
    }
    EACH_NODE (node, g) {
        if (node->prim != PRIM_INPUT || v->inputs[node->port] < 0 || !volume(&node->shape)) continue;
        Region region;
        Box box = whole_box(&node->shape);
        box_region(&region, v->inputs[node->port], bits_of(node), &node->strides, &box);
        shadow_write(v->pool, &v->memory, &region, mark_of(v, node, v->inputs[node->port]));
    }
}

static int64_t placed(const Verifier *v, const Buffer *buffer, int64_t block_address, int64_t block_bytes) {
    int index = (int)(buffer - v->plan->buffers);
    REQUIRE(v, buffer->offset % SNUG_ALIGNMENT == 0, "uses buffer %d, which is not aligned", index);
    REQUIRE(v, buffer->offset >= 0 && buffer->size <= block_bytes - buffer->offset,
            "uses buffer %d, which lies outside its block", index);
    return block_address + buffer->offset * 8;
}

/* Checks that the current task may use a buffer, and returns its address; -1 if it is never written. */
static int64_t open_buffer(const Verifier *v, int index, bool writes) {
    REQUIRE(v, index >= 0 && index < v->plan->n_buffers, "uses buffer %d, which does not exist", index);
    const Buffer *buffer = &v->plan->buffers[index];
    const Graph *g = v->plan->graph;
    bool every_run = v->block == &v->plan->main;
    switch (buffer->class) {
    case BUFFER_INPUT:
        REQUIRE(v, !writes, "writes input %d", buffer->port);
        REQUIRE(v, g->inputs[buffer->port].tensor.constant != every_run, "reads input %d, which is not there then",
                buffer->port);
        return v->inputs[buffer->port];
    case BUFFER_LITERAL: REQUIRE(v, !writes && !every_run, "%s a literal", writes ? "writes" : "reads"); return -1;
    case BUFFER_OUTPUT:
        REQUIRE(v, every_run, "uses output %d, which is not there then", buffer->port);
        REQUIRE(v, buffer->size <= port_bytes(&g->outputs[buffer->port]), "overruns output %d", buffer->port);
        return v->outputs[buffer->port];
    case BUFFER_PERSISTENT:
        REQUIRE(v, !writes || !every_run, "writes persistent buffer %d", index);
        return placed(v, buffer, v->persistent, v->plan->persistent_bytes);
    case BUFFER_TEMPORARY: break;
    }
    REQUIRE(v, buffer->first <= v->stage && v->stage <= buffer->last, "uses buffer %d outside its lifetime", index);
    return placed(v, buffer, v->arena, v->block->arena_bytes);
}

/* ---- Accesses ---- */

static void require_inside(const Verifier *v, const Region *region, int buffer, int64_t address) {
    REQUIRE(v, region->start >= address && region_end(region) - address <= v->plan->buffers[buffer].size * 8,
            "reaches outside buffer %d", buffer);
}

static void access_bytes(const Verifier *v, Access *access, Place place, int64_t bytes, bool writes) {
    access->mark = (Mark){0};
    access->tracked = bytes > 0;
    if (!access->tracked) return;
    int64_t address = open_buffer(v, place.buffer, writes);
    contiguous_region(&access->region, address + place.offset * 8, bytes * 8);
    require_inside(v, &access->region, place.buffer, address);
}

static void access_box(const Verifier *v, Access *access, const Node *node, Place place, const Box *box, bool writes) {
    access->tracked = box_volume(box) > 0;
    if (!access->tracked) return;
    int64_t address = open_buffer(v, place.buffer, writes), origin = address + place.offset * bits_of(node);
    box_region(&access->region, origin, bits_of(node), &node->strides, box);
    require_inside(v, &access->region, place.buffer, address);
    access->mark = mark_of(v, node, origin);
    access->tracked = address >= 0;

    const Buffer *buffer = &v->plan->buffers[place.buffer];
    const Node *value = v->homes[node->id].value;
    bool in_its_source = value->prim == PRIM_INPUT      ? buffer->class == BUFFER_INPUT && buffer->port == value->port
                         : value->prim == PRIM_CONSTANT ? buffer->class == BUFFER_LITERAL && buffer->holds == value
                                                        : false;
    bool given = value->prim <= PRIM_CONSTANT || buffer->class == BUFFER_INPUT || buffer->class == BUFFER_LITERAL;
    REQUIRE(v, !given || (in_its_source && access->mark.origin == address), "looks for %s in the wrong place",
            describe(v, node));
}

/* A fill writes its result and its scratch; a slide, its destination. */
static void find_writes(Verifier *v, const Task *task, Access *result, Access *scratch) {
    v->step = task->slides ? NULL : task->fill.node;
    if (task->slides) {
        access_bytes(v, result, (Place){task->slide.buffer, task->slide.to}, task->slide.bytes, true);
        scratch->tracked = false;
        return;
    }
    const Fill *fill = &task->fill;
    const Node *node = fill->node;
    for (int axis = 0; axis < node->shape.rank; axis++) {
        Span span = fill->box.axis[axis];
        REQUIRE(v, span.lo >= 0 && span.hi <= node->shape.dim[axis], "fills a box outside its shape");
    }
    access_box(v, result, node, fill->places[node->n_in], &fill->box, true);
    access_bytes(v, scratch, fill->scratch, node->offer->cost(node, &fill->box).scratch, true);
    REQUIRE(v,
            !scratch->tracked || (v->plan->buffers[fill->scratch.buffer].class == BUFFER_TEMPORARY &&
                                  fill->scratch.offset % SNUG_ALIGNMENT == 0),
            "has scratch that is not aligned");
}

/* ---- Races ---- */

static void require_no_race(const Verifier *v, const Region *region) {
    int other;
    REQUIRE(v, !v->shared || shadow_holds(&v->writers, region, (Expected){{v->lane + 1}, .or_nothing = true}, &other),
            "races in lane %d with lane %d", v->lane, other - 1);
}

static void claim(Verifier *v, const Region *region) {
    require_no_race(v, region);
    shadow_write(v->pool, &v->writers, region, (Mark){v->lane + 1});
}

static void claim_writes(Verifier *v, const Task *task) {
    Access result, scratch;
    find_writes(v, task, &result, &scratch);
    if (scratch.tracked) claim(v, &scratch.region);
    if (result.tracked) claim(v, &result.region);
    if (result.tracked && result.region.start % 8) { /* storing half a byte rewrites the other half */
        contiguous_region(&result.region, round_down(result.region.start, 8), 8);
        claim(v, &result.region);
    }
}

/* ---- Replay ---- */

static bool may_meet(const Access *a, const Access *b) {
    return a->tracked && b->tracked && a->region.start < region_end(&b->region) &&
           b->region.start < region_end(&a->region);
}

static bool may_overwrite(const Fill *fill, int i, const Access *read, const Access *result) {
    const Node *node = fill->node, *input = node->in[i];
    return node->offer->overwrites >> i & 1 && bits_of(input) == bits_of(node) &&
           same_shape(&input->shape, &node->shape) && same_layout(input, &node->strides) &&
           read->region.start == result->region.start;
}

static void replay_fill(Verifier *v, const Fill *fill, const Access *result, const Access *scratch) {
    const Node *node = fill->node;
    Access reads[MAX_OPERANDS];
    int found;
    REQUIRE(v, node->n_in <= MAX_OPERANDS, "has too many operands");
    for (int i = 0; i < node->n_in; i++) {
        Box box = needed_box(node, i, &fill->box);
        access_box(v, &reads[i], node->in[i], fill->places[i], &box, false);
        if (!reads[i].tracked) continue;
        require_no_race(v, &reads[i].region);
        REQUIRE(v, shadow_holds(&v->memory, &reads[i].region, (Expected){reads[i].mark}, &found),
                "reads %s but finds %s", describe(v, node->in[i]),
                found == reads[i].mark.value ? "other rows of it" : describe_mark(v, found));
    }
    shadow_write(v->pool, &v->memory, &result->region, result->mark);
    if (scratch->tracked) shadow_write(v->pool, &v->memory, &scratch->region, scratch->mark);

    /* A solver reads and writes in any order, so its operands must also be whole afterwards. */
    for (int i = 0; i < node->n_in; i++) {
        bool at_risk = may_meet(&reads[i], result) || may_meet(&reads[i], scratch);
        if (!at_risk || may_overwrite(fill, i, &reads[i], result)) continue;
        REQUIRE(v, shadow_holds(&v->memory, &reads[i].region, (Expected){reads[i].mark}, &found),
                "overwrites %s while it reads it", describe(v, node->in[i]));
    }
}

static void replay_task(Verifier *v, const Task *task) {
    Access result, scratch, source;
    find_writes(v, task, &result, &scratch);
    if (!result.tracked) return;
    if (!task->slides) {
        replay_fill(v, &task->fill, &result, &scratch);
        return;
    }
    access_bytes(v, &source, (Place){task->slide.buffer, task->slide.from}, task->slide.bytes, false);
    if (!source.tracked) return;
    require_no_race(v, &source.region);
    shadow_move(v->pool, &v->memory, result.region.start, source.region.start, task->slide.bytes * 8);
}

static void each_task(Verifier *v, const Phase *phase, void (*visit)(Verifier *, const Task *)) {
    for (v->lane = 0; v->lane < phase->n_lanes; v->lane++)
        for (int i = 0; i < phase->lanes[v->lane].n_tasks; i++) visit(v, &phase->lanes[v->lane].tasks[i]);
}

static void replay_block(Verifier *v, const Block *block, int64_t arena) {
    v->block = block;
    v->arena = arena;
    for (v->stage = 0; v->stage < block->n_stages; v->stage++)
        for (int i = 0; i < block->stages[v->stage].n_phases; i++) {
            const Phase *phase = &block->stages[v->stage].phases[i];
            v->shared = phase->n_lanes > 1;
            shadow_clear(v->pool, &v->writers);
            if (v->shared) each_task(v, phase, claim_writes);
            each_task(v, phase, replay_task);
        }
    v->block = NULL;
}

/* The output is all there, in the port's layout, and any gaps in that layout are untouched. */
static void check_output(Verifier *v, int index) {
    const Port *port = &v->plan->graph->outputs[index];
    const Node *node = port->value;
    if (!volume(&node->shape)) return;
    Shape strides = shape_from(port->tensor.rank, port->tensor.strides);
    REQUIRE(v, same_layout(node, &strides), "output %d lacks the strides of its port", index);
    Region region;
    Box box = whole_box(&node->shape);
    int found;
    box_region(&region, v->outputs[index], bits_of(node), &strides, &box);
    REQUIRE(v, shadow_holds(&v->memory, &region, (Expected){mark_of(v, node, v->outputs[index])}, &found),
            "output %d ends up holding %s", index, describe_mark(v, found));
    if (!region.depth) return;
    shadow_write(v->pool, &v->memory, &region, (Mark){0});
    contiguous_region(&region, region.start, region_end(&region) - region.start);
    REQUIRE(v, shadow_holds(&v->memory, &region, (Expected){0}, &found), "%s is left in the gaps of output %d",
            describe_mark(v, found), index);
}

void verify_plan(Pool *pool, const Plan *plan) {
    Verifier v = {pool_child(pool), plan};
    shadow_clear(v.pool, &v.memory);
    find_homes(&v);
    int64_t end = 0, constant_arena = reserve(pool, &end, plan->constants.arena_bytes);
    v.persistent = reserve(pool, &end, plan->persistent_bytes);
    int64_t arena = reserve(pool, &end, plan->main.arena_bytes);
    lay_out_ports(&v, &end);
    replay_block(&v, &plan->constants, constant_arena);
    replay_block(&v, &plan->main, arena);
    for (int i = 0; i < plan->graph->n_outputs; i++) check_output(&v, i);
    pool_free(v.pool);
}
