/* snug as a guest in a process that forks, has threads of its own, and has its own idea of floats. */
#include "testing.h"

#include <fenv.h>
#include <float.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/program.h"
#include "backend/blas.h"
#include "backend/cpu.h"
#include "base/guest.h"
#include "differential/trial.h"

enum { THREADS = 4, CHANNELS = 16, SIDE = 40, ELEMENTS = CHANNELS * SIDE * SIDE, BYTES = ELEMENTS * sizeof(float) };

/* Three convolutions, which take several barriers, with what they give on an undisturbed thread. */
typedef struct {
    Trial trial;
    snug_options options;
    Outcome usual;
} Network;

static Network network(Pool *pool, snug_options options) {
    Sketch s = new_sketch(pool);
    Wire *x = sketch_input(&s, SNUG_F32, SHAPE(1, CHANNELS, SIDE, SIDE));
    for (int i = 0; i < 3; i++) {
        Wire *w = sketch_weights(&s, SNUG_F32, SHAPE(CHANNELS, CHANNELS, 3, 3), 0.1);
        x = OP(&s, "Tanh", OP_WITH(&s, "Conv", INTS_ATTR("pads", SHAPE(1, 1, 1, 1)), x, w));
    }
    Network n = {start_trial(pool, s.graph, 0), options};
    n.usual = run_trial(&n.trial, options);
    assert_int_equal(n.usual.program->plan->main.threads > 1, options.threads > 1);
    return n;
}

static bool gives_the_usual(const Network *n, const snug_program *program, bool brings_arena) {
    char *y = memset(malloc(BYTES), 0xff, BYTES);
    void *arena = aligned_alloc(SNUG_ALIGNMENT, round_up((int64_t)snug_arena_bytes(program), SNUG_ALIGNMENT));
    bool same = !snug_execute(program, n->trial.inputs, (void *[]){y}, brings_arena ? arena : NULL, NULL) &&
                !memcmp(y, n->usual.outputs[0], BYTES);
    free(arena);
    free(y);
    return same;
}

static bool runs_as_usual(const Network *n) { return gives_the_usual(n, n->usual.program, true); }

static bool compiles_as_usual(const Network *n) {
    snug_program *program;
    bool same = !snug_compile(n->trial.model, &n->options, &program, NULL) &&
                !snug_bind(program, n->trial.inputs, NULL) && gives_the_usual(n, program, false);
    snug_program_free(program);
    return same;
}

/* ---- Threads ---- */

static void assert_child_succeeds(pid_t child) {
    int status = -1;
    assert_true(child > 0 && waitpid(child, &status, 0) == child);
    assert_int_equal(status, 0);
}

static void a_forked_child_waits_for_no_team_and_no_lock(void **state) {
    USE_POOL;
    Network n = network(pool, (snug_options){THREADS});
    snug_program *program = compile_in_pool(pool, model_source(n.trial.model), n.options);
    assert_ok(snug_bind(program, n.trial.inputs, &pool_error));
    pthread_mutex_lock(program->arena_lock); /* as if another thread were in a run */
    pid_t child = fork();
    if (!child) {
        alarm(120);
        start_trial(pool, n.trial.graph, 0); /* the reference, which also evaluates constants, has threads too */
        _exit(!(gives_the_usual(&n, program, false) && compiles_as_usual(&n)));
    }
    pthread_mutex_unlock(program->arena_lock);
    assert_child_succeeds(child);
}

static void a_run_inside_a_parallel_region_writes_everything(void **state) {
    USE_POOL;
    Network n = network(pool, (snug_options){THREADS});
    for (int levels = 2; levels > 0; levels--) {
        omp_set_max_active_levels(levels);
        int right = 0;
#pragma omp parallel for num_threads(3) reduction(+ : right)
        for (int i = 0; i < 3; i++) right += runs_as_usual(&n) && compiles_as_usual(&n);
        assert_int_equal(right, 3);
    }
}

static void *use_repeatedly(void *n) {
    bool right = compiles_as_usual(n);
    for (int run = 0; run < 3; run++) right &= runs_as_usual(n);
    return right ? n : NULL;
}

static void assert_callers_agree(Network *n, int count) {
    pthread_t callers[20];
    int right = 0;
    for (int i = 0; i < count; i++) assert_int_equal(pthread_create(&callers[i], NULL, use_repeatedly, n), 0);
    for (int i = 0; i < count; i++) {
        void *result;
        right += !pthread_join(callers[i], &result) && result;
    }
    assert_int_equal(right, count);
}

static void threads_may_compile_one_graph_and_run_one_program(void **state) {
    USE_POOL;
    Network n = network(pool, (snug_options){2});
    assert_callers_agree(&n, THREADS);
}

static void many_threads_may_be_in_blas(void **state) {
    USE_POOL;
    assert_null(load_blas());
    Network n = network(pool, (snug_options){1, .solver = "im2col"});
    assert_callers_agree(&n, 20);
}

static void the_default_threads_follow_an_affinity_that_has_shrunk(void **state) {
    USE_POOL;
    cpu_set_t before, one = {0};
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    int cpu = sched_getcpu();
    CPU_SET(cpu, &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int threads = detect_cpu(pool, NULL, 0)->machine.threads;
    sched_setaffinity(0, sizeof before, &before);
    assert_int_equal(threads, 1);
}

/* ---- Floats ---- */

static bool flushes(void) {
    volatile float tiny = FLT_MIN;
    return tiny / 4 == 0;
}

static int count_flushing_threads(void) {
    int count = 0;
#pragma omp parallel num_threads(THREADS) reduction(+ : count)
    count += flushes();
    return count;
}

static void the_callers_rounding_and_traps_change_nothing_and_are_kept(void **state) {
    USE_POOL;
    Network n = network(pool, (snug_options){THREADS});
    FloatState before = own_floats(true);
    fesetround(FE_UPWARD);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    bool same = runs_as_usual(&n) && compiles_as_usual(&n);
    int raised = fetestexcept(FE_ALL_EXCEPT);
    volatile float one = 1;
    bool kept = one + 0x1p-30F > 1 && flushes();
    fesetenv(FE_DFL_ENV);
    restore_floats(&before);
    assert_true(same && kept);
    assert_int_equal(raised, 0);
}

static void subnormals_are_flushed_on_request_by_every_thread_and_only_in_the_run(void **state) {
    USE_POOL;
    enum { MANY = 1 << 18 };
    Sketch s = new_sketch(pool);
    OP(&s, "Mul", sketch_input(&s, SNUG_F32, SHAPE(MANY / 256, 256)), sketch_float(&s, 0x1p100));
    float *x = NEW(pool, float, MANY), *y = NEW(pool, float, MANY);
    for (int i = 0; i < MANY; i++) x[i] = 0x1p-140F;
    for (int flush = 0; flush < 2; flush++) {
        const snug_program *program = compile_sketch(&s, (snug_options){THREADS, .flush_subnormals = flush});
        assert_true(program->plan->main.threads > 1);
        assert_ok(snug_execute(program, (const void *[]){x}, (void *[]){y}, NULL, &pool_error));
        for (int i = 0; i < MANY; i++) assert_true(y[i] == (flush ? 0 : 0x1p-40F));
        assert_int_equal(count_flushing_threads(), 0);
    }
}

/* ---- Buffers ---- */

static void one_overlap_is_found_among_many_ports(void **state) {
    USE_POOL;
    enum { PORTS = 500, WIDTH = 4 };
    Sketch s = new_sketch(pool);
    float *memory = NEW(pool, float, 2 * PORTS * WIDTH);
    const void *inputs[PORTS];
    void *outputs[PORTS];
    for (int i = 0; i < PORTS; i++) {
        OP(&s, "Neg", sketch_input(&s, SNUG_F32, SHAPE(WIDTH)));
        inputs[i] = memory + i % 7; /* inputs may overlap each other */
        outputs[i] = memory + (PORTS + i * 7 % PORTS) * WIDTH;
    }
    const snug_program *program = compile_sketch(&s, (snug_options){1});
    inputs[3] = outputs[3];
    assert_ok(snug_execute(program, inputs, outputs, NULL, &pool_error));
    inputs[100] = outputs[3];
    assert_int_equal(snug_execute(program, inputs, outputs, NULL, &pool_error), SNUG_INVALID);
    assert_contains(pool_error.message, "output '7' overlaps '200'");
    inputs[100] = memory;
    outputs[499] = (float *)outputs[0] - 1;
    assert_int_equal(snug_execute(program, inputs, outputs, NULL, &pool_error), SNUG_INVALID);
    assert_contains(pool_error.message, "output '1' overlaps '999'");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(a_forked_child_waits_for_no_team_and_no_lock),
        POOL_TEST(a_run_inside_a_parallel_region_writes_everything),
        POOL_TEST(threads_may_compile_one_graph_and_run_one_program),
        POOL_TEST(many_threads_may_be_in_blas),
        POOL_TEST(the_default_threads_follow_an_affinity_that_has_shrunk),
        POOL_TEST(the_callers_rounding_and_traps_change_nothing_and_are_kept),
        POOL_TEST(subnormals_are_flushed_on_request_by_every_thread_and_only_in_the_run),
        POOL_TEST(one_overlap_is_found_among_many_ports),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
