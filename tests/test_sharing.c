/* Programs of one graph for different shapes share their packed weights, and nothing else. */
#include "testing.h"

#include <stdlib.h>
#include <unistd.h>

#include "backend/choose.h"

enum { CHANNELS = 32, FILTER = 9 * CHANNELS * CHANNELS, LARGEST = 2 * 40 * 40 * CHANNELS };

static float weights[FILTER], input[LARGEST], results[2][LARGEST];
static size_t live_bytes;

static void *allocate(void *context, size_t bytes, size_t alignment) {
    *(size_t *)context += bytes;
    return memset(aligned_alloc(alignment, (size_t)round_up((int64_t)bytes, (int64_t)alignment)), 0xff, bytes);
}

static void release(void *context, void *memory, size_t bytes) {
    *(size_t *)context -= bytes;
    free(memory);
}

static void fill(float *values, int count) {
    static unsigned short seed[3];
    for (int i = 0; i < count; i++) values[i] = (float)erand48(seed) - 0.5f;
}

/* y = kind(x, w), for any batch and image. */
static snug_graph *make_graph(const char *kind, bool has_values) {
    const snug_tensor x = {"x", SNUG_F32, 4, {SNUG_UNKNOWN, SNUG_UNKNOWN, SNUG_UNKNOWN, CHANNELS}};
    const snug_tensor w = {"w", SNUG_F32, 4, {3, 3, CHANNELS, CHANNELS}, .constant = true};
    const int64_t ones[] = {1, 1};
    const snug_attr attrs[] = {{"strides", SNUG_ATTR_INTS, 2, ones},
                               {"dilations", SNUG_ATTR_INTS, 2, ones},
                               {"pads_begin", SNUG_ATTR_INTS, 2, ones},
                               {"pads_end", SNUG_ATTR_INTS, 2, ones}};
    snug_graph *graph;
    assert_ok(snug_graph_create(&graph, &pool_error));
    assert_ok(snug_graph_add_tensor(graph, &x, NULL, &pool_error));
    assert_ok(snug_graph_add_tensor(graph, &w, has_values ? weights : NULL, &pool_error));
    snug_op op = {kind, "op", (const char *[]){"x", "w"}, (const char *[]){"y"}, attrs, 2, 1, COUNT(attrs)};
    assert_ok(snug_graph_add_op(graph, &op, &pool_error));
    fill(input, LARGEST);
    return graph;
}

static snug_program *compile_for(snug_graph *graph, int64_t batch, int64_t side, const char *solver) {
    snug_program *program;
    snug_options options = {2, .solver = solver, .allocator = {allocate, release, &live_bytes}};
    assert_ok(snug_graph_set_shape(graph, "x", 4, (int64_t[]){batch, side, side, CHANNELS}, &pool_error));
    assert_ok(snug_compile(graph, &options, &program, &pool_error));
    return program;
}

static bool agree(const snug_program *a, const snug_program *b) {
    assert_ok(snug_execute(a, (const void *[]){input, NULL}, (void *[]){results[0]}, NULL, &pool_error));
    assert_ok(snug_execute(b, (const void *[]){input, NULL}, (void *[]){results[1]}, NULL, &pool_error));
    return !memcmp(results[0], results[1], snug_tensor_bytes(snug_output(a, 0)));
}

static void weights_are_packed_once_and_outlive_their_maker(void **state) {
    (void)state;
    fill(weights, FILTER);
    snug_graph *graph = make_graph("Convolution", true), *other = make_graph("Convolution", true);
    snug_program *first = compile_for(graph, 1, 8, "implicit_gemm"),
                 *second = compile_for(graph, 2, 20, "implicit_gemm");
    assert_int_equal(snug_shared_bytes(first), 0);
    assert_int_equal(snug_shared_bytes(second), snug_persistent_bytes(second));
    assert_int_equal(live_bytes, snug_persistent_bytes(first) + snug_arena_bytes(first) + snug_arena_bytes(second));
    snug_program_free(first);
    snug_graph_free(graph);
    snug_program *alone = compile_for(other, 2, 20, "implicit_gemm");
    assert_int_equal(snug_shared_bytes(alone), 0);
    assert_true(agree(second, alone));
    snug_program_free(second);
    snug_program_free(alone);
    snug_graph_free(other);
    assert_int_equal(live_bytes, 0);
}

static void every_solver_finds_its_own_layout(void **state) {
    (void)state;
    static const int64_t sides[] = {1, 7, 40};
    for (int backward = 0; backward < 2; backward++) {
        const char *kind = backward ? "ConvTranspose" : "Convolution";
        snug_graph *graph = make_graph(kind, true), *other = make_graph(kind, true);
        Pool *pool = pool_create(NULL);
        snug_program **programs = NULL;
        int count = 0;
        for (Candidate c = {0}; next_candidate(&c);) {
            for (int i = 0; i < COUNT(sides) && c.solver->prim == PRIM_CONV; i++) {
                const char *name = pool_printf(pool, "%s:%d", c.solver->name, c.variant);
                APPEND(pool, programs, count, compile_for(graph, 1 + i % 2, sides[i], name));
                snug_program *alone = compile_for(other, 1 + i % 2, sides[i], name);
                assert_true(agree(programs[count - 1], alone));
                snug_program_free(alone);
            }
        }
        while (count) snug_program_free(programs[--count]);
        snug_graph_free(graph);
        snug_graph_free(other);
        pool_free(pool);
    }
}

static void new_values_at_an_old_address_count(void **state) {
    (void)state;
    snug_graph *graph = make_graph("Convolution", true);
    snug_program *before = compile_for(graph, 1, 8, NULL);
    weights[FILTER / 2] += 1;
    snug_program *after = compile_for(graph, 1, 8, NULL);
    assert_false(agree(before, after));
    snug_program_free(before);
    snug_program_free(after);
    snug_graph_free(graph);
}

/* Of a file with new weights, which lie at the same place in each. */
static snug_graph *load_new_weights(void) {
    char path[] = "/tmp/snug-weights-XXXXXX";
    close(mkstemp(path));
    fill(weights, FILTER);
    snug_graph *made = make_graph("Convolution", true), *loaded;
    assert_ok(snug_graph_set_shape(made, "x", 4, (int64_t[]){1, 8, 8, CHANNELS}, &pool_error));
    assert_ok(snug_save(made, NULL, path, &pool_error));
    assert_ok(snug_graph_load(path, &loaded, &pool_error));
    unlink(path);
    snug_graph_free(made);
    return loaded;
}

static void partitions_of_different_files_keep_their_own_weights(void **state) {
    (void)state;
    snug_program *wholes[2], *parts[2];
    for (int i = 0; i < COUNT(parts); i++) {
        snug_graph *graph = load_new_weights();
        const snug_partition *partitions;
        size_t count;
        assert_ok(snug_graph_partition(graph, &partitions, &count, &pool_error));
        parts[i] = compile_for(partitions->graph, 1, 8, NULL);
        wholes[i] = compile_for(graph, 1, 8, NULL);
        snug_graph_free(graph);
        assert_true(agree(parts[i], wholes[i]));
    }
    assert_false(agree(parts[0], parts[1]));
    for (int i = 0; i < COUNT(parts); i++) snug_program_free(parts[i]), snug_program_free(wholes[i]);
}

static void binding_one_program_leaves_the_others(void **state) {
    (void)state;
    snug_graph *graph = make_graph("Convolution", false);
    snug_program *programs[3];
    for (int i = 0; i < COUNT(programs); i++) {
        programs[i] = compile_for(graph, 1, 8, NULL);
        assert_ok(snug_bind(programs[i], (const void *[]){NULL, weights}, &pool_error));
    }
    assert_true(agree(programs[0], programs[1]));
    fill(weights, FILTER);
    assert_ok(snug_bind(programs[0], (const void *[]){NULL, weights}, &pool_error));
    assert_false(agree(programs[0], programs[1]));
    assert_true(agree(programs[1], programs[2]));
    for (int i = 0; i < COUNT(programs); i++) snug_program_free(programs[i]);
    snug_graph_free(graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_are_packed_once_and_outlive_their_maker),
        cmocka_unit_test(every_solver_finds_its_own_layout),
        cmocka_unit_test(new_values_at_an_old_address_count),
        cmocka_unit_test(partitions_of_different_files_keep_their_own_weights),
        cmocka_unit_test(binding_one_program_leaves_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
