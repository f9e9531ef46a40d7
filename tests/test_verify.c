/* The verifier accepts a sound plan that is written out by hand, and catches each fault that is planted in it. */
#include "testing.h"

#include "graph/builders.h"
#include "passes/passes.h"

enum { ROWS = 4, WIDTH = 16, ROW_BYTES = WIDTH * sizeof(float) };
enum { X, Y, WINDOW, POOLED, SCRATCH, N_BUFFERS };

/* a = -x; b = the maximum of three rows of a; y = b + x. The first two form a chain, in which a has a window of three
 * rows, and the last is split between two lanes. */
typedef struct {
    Plan plan;
    Buffer buffers[N_BUFFERS];
    Stage stages[2];
    Phase phases[2];
    Lane lanes[3];
    Task chain[8], sum[2];
    snug_inplace_pair pair;
    Value a, b, y;
} Fixture;

static Cost no_scratch(const Node *node, const Box *box) { return (void)node, (void)box, (Cost){0}; }
static Cost some_scratch(const Node *node, const Box *box) { return (void)node, (void)box, (Cost){0, ROW_BYTES}; }

static const Offer elementwise = {"map", .cost = no_scratch, .overwrites = 3}, pooling = {"pool", .cost = some_scratch};

static Task fill(Pool *pool, Value node, int lo, int hi, const Place *places) {
    Box box = whole_box(&node->shape);
    box.axis[1] = (Span){lo, hi};
    return (Task){.fill = {node, box, pool_copy(pool, places, node->n_in + 1, sizeof(Place)), {SCRATCH}}};
}

static Place *places_of(const Task *task) { return (Place *)task->fill.places; }

static Fixture *sound_plan(Pool *pool) {
    Fixture *f = NEW(pool, Fixture, 1);
    Graph *g = graph_create(pool);
    Value x = add_input(g, &(snug_tensor){"x", SNUG_F32, 3, {1, ROWS, WIDTH}});
    f->a = unary(g, OP_NEG, x);
    f->b = window(g, FOLD_MAX, f->a, &(Taps){3, 1, 1, 1}, (int64_t[]){ROWS});
    f->y = add(g, f->b, x);
    add_output(g, &(snug_tensor){"y"}, f->y);
    sweep(g);
    f->a->offer = f->y->offer = &elementwise;
    f->b->offer = &pooling;

    f->buffers[X] = (Buffer){BUFFER_INPUT, .size = ROWS * ROW_BYTES};
    f->buffers[Y] = (Buffer){BUFFER_OUTPUT, .size = ROWS * ROW_BYTES};
    f->buffers[WINDOW] = (Buffer){BUFFER_TEMPORARY, .size = 3 * ROW_BYTES};
    f->buffers[SCRATCH] = (Buffer){BUFFER_TEMPORARY, .size = ROW_BYTES, .offset = 3 * ROW_BYTES};
    f->buffers[POOLED] = (Buffer){BUFFER_TEMPORARY, .size = ROWS * ROW_BYTES, .offset = 4 * ROW_BYTES, .last = 1};
    f->chain[0] = fill(pool, f->a, 0, 3, (Place[]){{X}, {WINDOW}});
    f->chain[1] = fill(pool, f->b, 0, 2, (Place[]){{WINDOW}, {POOLED}});
    f->chain[2] = (Task){true, .slide = {WINDOW, ROW_BYTES, 0, 2 * ROW_BYTES}};
    f->chain[3] = fill(pool, f->a, 3, 4, (Place[]){{X}, {WINDOW, -WIDTH}});
    f->chain[4] = fill(pool, f->b, 2, 4, (Place[]){{WINDOW, -WIDTH}, {POOLED}});
    for (int i = 0; i < 2; i++) f->sum[i] = fill(pool, f->y, 2 * i, 2 * i + 2, (Place[]){{POOLED}, {X}, {Y}});
    f->lanes[0] = (Lane){f->chain, 5};
    f->lanes[1] = (Lane){&f->sum[0], 1};
    f->lanes[2] = (Lane){&f->sum[1], 1};
    for (int i = 0; i < 2; i++) {
        f->phases[i] = (Phase){&f->lanes[i], i + 1};
        f->stages[i] = (Stage){.phases = &f->phases[i], .n_phases = 1};
    }
    f->plan = (Plan){g, f->buffers, N_BUFFERS, .main = {f->stages, 2, 8 * ROW_BYTES}, .pairs = &f->pair, .n_pairs = 1};
    verify_plan(pool, &f->plan);
    return f;
}

#define assert_caught(fault, message)                         \
    do {                                                      \
        Fixture *f = sound_plan(pool);                        \
        fault;                                                \
        assert_fails(verify_plan(pool, &f->plan), (message)); \
    } while (0)

static void a_lifetime_one_step_short(void **state) {
    USE_POOL;
    assert_caught(f->buffers[POOLED].last = 0, "outside its lifetime");
    assert_caught(f->buffers[POOLED].first = 1, "outside its lifetime");
}

static void buffers_that_overlap_while_live(void **state) {
    USE_POOL;
    assert_caught(f->buffers[POOLED].offset = 2 * ROW_BYTES, "while it reads it");
    assert_caught(f->buffers[SCRATCH].offset = 0, "while it reads it");
    assert_caught(f->buffers[SCRATCH].offset = 4 * ROW_BYTES, "but finds nothing");
}

static void a_window_one_row_small(void **state) {
    USE_POOL;
    assert_caught(f->buffers[WINDOW].size -= ROW_BYTES, "reaches outside buffer");
    assert_caught(f->chain[2].slide.bytes -= ROW_BYTES, "finds other rows of it");
    assert_caught(f->chain[2].slide.from = 0, "finds other rows of it");
    assert_caught(f->chain[0].fill.box.axis[1].hi--, "but finds nothing");
}

/* With b in y's buffer the plan is sound, but x may no longer be there too. */
static void pool_into_the_output(Pool *pool, Fixture *f) {
    places_of(&f->chain[1])[1] = places_of(&f->chain[4])[1] = (Place){Y};
    places_of(&f->sum[0])[0] = places_of(&f->sum[1])[0] = (Place){Y};
    f->plan.n_pairs = 0;
    verify_plan(pool, &f->plan);
}

static void unsafe_in_place_pairs(void **state) {
    USE_POOL;
    const Offer apart = {"map", .cost = no_scratch, .overwrites = 1};
    assert_caught(f->y->offer = &apart, "while it reads it");
    assert_caught((pool_into_the_output(pool, f), f->plan.n_pairs = 1), "reads input");
    assert_caught(f->pair.output = 1, "cannot be a pair");
}

static void lanes_that_race(void **state) {
    USE_POOL;
    assert_caught(f->sum[0].fill.box.axis[1].hi++, "races");
    assert_caught((f->lanes[0].n_tasks = 4, f->lanes[1] = (Lane){&f->chain[4], 1}, f->phases[0].n_lanes = 2), "races");
}

static void outputs_that_are_not_all_written(void **state) {
    USE_POOL;
    assert_caught(f->sum[1].fill.box.axis[2].hi--, "output 0 ends up holding input");
    assert_caught((f->plan.n_pairs = 0, f->phases[1].n_lanes = 1), "output 0 ends up holding nothing");
}

static void memory_that_a_run_may_not_touch(void **state) {
    USE_POOL;
    assert_caught(places_of(&f->chain[0])[1] = (Place){X}, "writes input 0");
    assert_caught(f->buffers[X].class = BUFFER_LITERAL, "reads a literal");
    assert_caught(f->plan.graph->inputs[0].tensor.constant = !(f->plan.n_pairs = 0), "is not there then");
    assert_caught(f->buffers[POOLED].class = BUFFER_PERSISTENT, "writes persistent");
    assert_caught(f->buffers[POOLED].offset -= 4, "not aligned");
    assert_caught(f->plan.main.arena_bytes--, "outside its block");
    assert_caught(places_of(&f->sum[0])[1].offset = 1, "in the wrong place");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(a_lifetime_one_step_short),
        POOL_TEST(buffers_that_overlap_while_live),
        POOL_TEST(a_window_one_row_small),
        POOL_TEST(unsafe_in_place_pairs),
        POOL_TEST(lanes_that_race),
        POOL_TEST(outputs_that_are_not_all_written),
        POOL_TEST(memory_that_a_run_may_not_touch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
