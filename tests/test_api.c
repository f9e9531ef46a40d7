/* The promises of the public API about memory, threads and binding. */
#include "testing.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { SIDE = 24, CHANNELS = 32, ELEMENTS = SIDE * SIDE * CHANNELS, WEIGHTS = 9 * CHANNELS * CHANNELS, THREADS = 4 };

/* ---- Counting every allocation in the process, OpenMP's and OpenBLAS's included ---- */

static atomic_long allocations;

#ifdef IS_SANITIZED
void __sanitizer_malloc_hook(const volatile void *memory, size_t bytes) { allocations += memory && bytes; }
#else
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static void *counted(void *memory) {
    allocations++;
    return memory;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t nmemb, size_t size) { return counted(__libc_calloc(nmemb, size)); }
void *realloc(void *ptr, size_t size) { return counted(__libc_realloc(ptr, size)); }
void *memalign(size_t alignment, size_t size) { return counted(__libc_memalign(alignment, size)); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
int posix_memalign(void **memptr, size_t alignment, size_t size) { return !(*memptr = memalign(alignment, size)); }
#endif

/* ---- y = conv(relu(conv(x, w)), w) + x ---- */

static snug_status compile_block(const snug_options *options, snug_program **program) {
    const snug_tensor x = {"x", SNUG_F32, 4, {1, SIDE, SIDE, CHANNELS}};
    const snug_tensor w = {"w", SNUG_F32, 4, {3, 3, CHANNELS, CHANNELS}, .constant = true};
    const int64_t ones[] = {1, 1};
    const char *const names[] = {"strides", "dilations", "pads_begin", "pads_end"};
    snug_attr window[COUNT(names)];
    for (int i = 0; i < COUNT(names); i++) window[i] = (snug_attr){names[i], SNUG_ATTR_INTS, 2, ones};
    const snug_op ops[] = {
        {"Add", "last", (const char *[]){"c", "x"}, (const char *[]){"y"}, NULL, 2, 1},
        {"Convolution", "first", (const char *[]){"x", "w"}, (const char *[]){"a"}, window, 2, 1, COUNT(window)},
        {"ReLU", "relu", (const char *[]){"a"}, (const char *[]){"b"}, NULL, 1, 1},
        {"Convolution", "second", (const char *[]){"b", "w"}, (const char *[]){"c"}, window, 2, 1, COUNT(window)},
    };
    snug_graph *graph;
    assert_ok(snug_graph_create(&graph, &pool_error));
    assert_ok(snug_graph_add_tensor(graph, &x, NULL, &pool_error));
    assert_ok(snug_graph_add_tensor(graph, &w, NULL, &pool_error));
    for (int i = 0; i < COUNT(ops); i++) assert_ok(snug_graph_add_op(graph, &ops[i], &pool_error));
    snug_status status = snug_compile(graph, options, program, &pool_error);
    snug_graph_free(graph);
    return status;
}

static float *filled(Pool *pool, int count, float value) {
    float *values = NEW(pool, float, count);
    for (int i = 0; i < count; i++) values[i] = value;
    return values;
}

static float *seeded(Pool *pool, int count) {
    float *values = NEW(pool, float, count);
    for (int i = 0; i < count; i++) values[i] = (float)drand48() - 0.5F;
    return values;
}

static void free_program(void *program) { snug_program_free(program); }

static snug_program *bound_block(Pool *pool, snug_options options, const float *w) {
    snug_program *program;
    assert_ok(compile_block(&options, &program));
    pool_defer(pool, free_program, program);
    assert_ok(snug_bind(program, (const void *[]){NULL, w}, &pool_error));
    return program;
}

static snug_status execute(const snug_program *program, const float *x, float *y, void *arena) {
    return snug_execute(program, (const void *[]){x, NULL}, (void *[]){y}, arena, &pool_error);
}

static char *poisoned_arena(Pool *pool, const snug_program *program) {
    void *arena = aligned_alloc(SNUG_ALIGNMENT, round_up((int64_t)snug_arena_bytes(program), SNUG_ALIGNMENT));
    pool_defer(pool, free, arena);
    return memset(arena, 0xff, snug_arena_bytes(program));
}

/* ---- Tests ---- */

static void execute_allocates_nothing(void **state) {
    USE_POOL;
    for (int threads = 1; threads <= 3; threads++) {
        long at_start = allocations;
        const snug_program *program = bound_block(pool, (snug_options){.threads = threads}, seeded(pool, WEIGHTS));
        float *x = seeded(pool, ELEMENTS), *y = filled(pool, ELEMENTS, NAN);
        void *arena = poisoned_arena(pool, program);
        assert_ok(execute(program, x, y, NULL)); /* OpenMP may start its threads */
        long before = allocations;
        assert_true(before > at_start);
        for (int run = 0; run < 4; run++) assert_ok(execute(program, x, y, run % 2 ? arena : NULL));
        assert_int_equal(allocations, before);
    }
}

typedef struct {
    const snug_program *program;
    float *x, *y, *expected;
    void *arena;
    int wrong;
} Caller;

static void *run_repeatedly(void *argument) {
    Caller *caller = argument;
    for (int run = 0; run < 25; run++) {
        memset(caller->y, 0xff, ELEMENTS * sizeof(float));
        caller->wrong += execute(caller->program, caller->x, caller->y, caller->arena) ||
                         memcmp((char *)caller->y, (char *)caller->expected, ELEMENTS * sizeof(float)) != 0;
    }
    return NULL;
}

static void threads_that_share_a_program_get_the_serial_result(void **state) {
    USE_POOL;
    const snug_program *program = bound_block(pool, (snug_options){.threads = 2}, seeded(pool, WEIGHTS));
    for (int own_arenas = 0; own_arenas < 2; own_arenas++) {
        Caller callers[THREADS];
        pthread_t threads[THREADS];
        for (Caller *c = callers; c != callers + THREADS; c++) {
            *c = (Caller){program, seeded(pool, ELEMENTS), NEW(pool, float, ELEMENTS), filled(pool, ELEMENTS, NAN)};
            if (own_arenas) c->arena = poisoned_arena(pool, program);
            assert_ok(execute(program, c->x, c->expected, NULL));
        }
        for (int i = 0; i < THREADS; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, run_repeatedly, &callers[i]), 0);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
        for (int i = 0; i < THREADS; i++) assert_int_equal(callers[i].wrong, 0);
    }
}

/* With x of ones and w of one positive value, a pixel away from the border is 1 + (9 * CHANNELS * w)^2. */
static void assert_inner_pixel(Pool *pool, const snug_program *program, void *arena, float expected) {
    float *y = filled(pool, ELEMENTS, NAN);
    assert_ok(execute(program, filled(pool, ELEMENTS, 1), y, arena));
    assert_true(fabsf(y[(5 * SIDE + 5) * CHANNELS] - expected) < 1e-5F * expected);
}

static void weights_change_only_when_they_are_bound(void **state) {
    USE_POOL;
    float *w = filled(pool, WEIGHTS, 1.0F / CHANNELS);
    snug_program *program = bound_block(pool, (snug_options){0}, w);
    for (int i = 0; i < WEIGHTS; i++) w[i] *= 2;
    assert_inner_pixel(pool, program, NULL, 1 + 9 * 9);
    assert_ok(snug_bind(program, (const void *[]){NULL, w}, &pool_error));
    assert_inner_pixel(pool, program, NULL, 1 + 18 * 18);
}

typedef struct {
    size_t live, budget;
} Account;

static void *allocate(void *context, size_t bytes, size_t alignment) {
    Account *account = context;
    void *memory;
    if (account->live + bytes > account->budget || posix_memalign(&memory, alignment, bytes)) return NULL;
    account->live += bytes;
    return memset(memory, 0xff, bytes);
}

static void release(void *context, void *memory, size_t bytes) {
    ((Account *)context)->live -= bytes;
    free(memory);
}

static void the_callers_allocator_supplies_exactly_the_stated_bytes(void **state) {
    USE_POOL;
    for (int caller_arena = 0; caller_arena < 2; caller_arena++) {
        Account account = {0, SIZE_MAX};
        Pool *own = pool_child(pool);
        snug_options options = {.caller_arena = caller_arena, .allocator = {allocate, release, &account}};
        const snug_program *program = bound_block(own, options, filled(pool, WEIGHTS, 1.0F / CHANNELS));
        assert_inner_pixel(pool, program, caller_arena ? poisoned_arena(pool, program) : NULL, 1 + 9 * 9);
        assert_int_equal(account.live, snug_persistent_bytes(program) + (caller_arena ? 0 : snug_arena_bytes(program)));
        pool_free(own);
        assert_int_equal(account.live, 0);
    }
}

static void an_allocator_that_refuses_is_an_error(void **state) {
    (void)state;
    Account account = {0, 1024};
    snug_program *program;
    assert_int_equal(compile_block(&(snug_options){.allocator = {allocate, release, &account}}, &program),
                     SNUG_NO_MEMORY);
    assert_null(program);
    assert_int_equal(account.live, 0);
}

static void an_arena_may_start_anywhere_on_request(void **state) {
    USE_POOL;
    const snug_program *program =
        bound_block(pool, (snug_options){.unaligned_arena = true}, filled(pool, WEIGHTS, 1.0F / CHANNELS));
    for (int offset = 1; offset <= SNUG_ALIGNMENT; offset *= 4) {
        char *arena = NEW(pool, char, offset + snug_arena_bytes(program) + 1),
             *end = arena + offset + snug_arena_bytes(program);
        assert_inner_pixel(pool, program, arena + offset, 1 + 9 * 9);
        assert_true(!arena[offset - 1] && !*end);
    }
}

static void programs_of_one_shape_keep_their_own_weights(void **state) {
    USE_POOL;
    float *w = filled(pool, WEIGHTS, 1.0F / CHANNELS);
    const snug_program *first = bound_block(pool, (snug_options){0}, w);
    for (int i = 0; i < WEIGHTS; i++) w[i] *= 2;
    assert_inner_pixel(pool, bound_block(pool, (snug_options){0}, w), NULL, 1 + 18 * 18);
    assert_inner_pixel(pool, first, NULL, 1 + 9 * 9);
}

static void misuse_is_refused(void **state) {
    USE_POOL;
    float *x = seeded(pool, ELEMENTS), *y = seeded(pool, ELEMENTS), *w = seeded(pool, WEIGHTS);
    snug_program *program;
    assert_ok(compile_block(&(snug_options){.caller_arena = true}, &program));
    pool_defer(pool, free_program, program);
    char *arena = poisoned_arena(pool, program);
    assert_int_equal(execute(program, x, y, arena), SNUG_INVALID);
    assert_contains(pool_error.message, "bind");
    assert_int_equal(snug_bind(program, (const void *[]){NULL, NULL}, &pool_error), SNUG_INVALID);
    assert_contains(pool_error.message, "'w'");
    assert_ok(snug_bind(program, (const void *[]){NULL, w}, &pool_error));
    assert_int_equal(execute(program, x, y, NULL), SNUG_INVALID);
    assert_int_equal(execute(program, x, y, arena + 4), SNUG_INVALID);
    assert_int_equal(execute(program, NULL, y, arena), SNUG_INVALID);
    assert_int_equal(execute(program, x, x + 1, arena), SNUG_INVALID);
    assert_ok(execute(program, x, y, arena));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(execute_allocates_nothing),
        POOL_TEST(threads_that_share_a_program_get_the_serial_result),
        POOL_TEST(weights_change_only_when_they_are_bound),
        POOL_TEST(the_callers_allocator_supplies_exactly_the_stated_bytes),
        POOL_TEST(an_allocator_that_refuses_is_an_error),
        POOL_TEST(an_arena_may_start_anywhere_on_request),
        POOL_TEST(programs_of_one_shape_keep_their_own_weights),
        POOL_TEST(misuse_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
