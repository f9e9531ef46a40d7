/* A process that runs for long does not grow. */
#include "testing.h"

#include <stdlib.h>
#include <unistd.h>

#include "differential/sketch.h"

enum { LEVEL = 512 << 10, MOST_FLOATS = 1 << 16 };

static int64_t resident_bytes(void) {
    char line[128], *rest;
    FILE *file = fopen("/proc/self/statm", "re");
    assert_true(file && fgets(line, sizeof line, file));
    fclose(file);
    strtoll(line, &rest, 10);
    return strtoll(rest, NULL, 10) * getpagesize();
}

static void assert_level(int64_t before) {
    int64_t growth = resident_bytes() - before;
    print_message("# resident memory grew by %lld KiB\n", (long long)growth >> 10);
    assert_true(growth < LEVEL);
}

static Sketch two_convolutions(Pool *pool) {
    Sketch s = new_sketch(pool);
    Wire *x = sketch_input(&s, SNUG_F32, SHAPE(1, 2, 4, 4));
    x = OP(&s, "Relu", OP(&s, "Conv", x, sketch_input(&s, SNUG_F32, SHAPE(8, 2, 3, 3))));
    OP(&s, "Conv", x, sketch_input(&s, SNUG_F32, SHAPE(2, 8, 1, 1)));
    return s;
}

static void run(const snug_program *program) {
    static float x[MOST_FLOATS], y[MOST_FLOATS];
    assert_ok(snug_execute(program, (const void *[]){x, x, x}, (void *[]){y}, NULL, &pool_error));
}

static void a_million_runs(void **state) {
    USE_POOL;
    Sketch s = two_convolutions(pool);
    const snug_program *program = compile_sketch(&s, (snug_options){0});
    run(program);
    int64_t before = resident_bytes();
    for (int i = 0; i < 1000000; i++) run(program);
    assert_level(before);
}

static void run_shape(Model *model, int batch, int height, int width) {
    snug_program *program;
    assert_ok(snug_graph_set_shape(model, "0", 4, (int64_t[]){batch, 2, height, width}, &pool_error));
    assert_ok(snug_compile(model, &(snug_options){1}, &program, &pool_error));
    run(program);
    snug_program_free(program);
}

static void ten_thousand_shapes(void **state) {
    USE_POOL;
    Sketch s = two_convolutions(pool);
    Model *model = read_sketch(pool, s.graph);
    for (int i = 0; i < model->n_tensors; i++)
        if (model->tensors[i]->tensor.shape[0] == 1) model->tensors[i]->tensor.rank = SNUG_UNKNOWN;
    int64_t before = 0;
    for (int i = 0; i < 11000; i++) {
        int shape = i * 7919 % 11000; /* each once, large and small mixed */
        if (i == 1000) before = resident_bytes();
        run_shape(model, 1 + shape % 4, 3 + shape / 4 % 50, 3 + shape / 200);
    }
    assert_level(before);
}

int main(void) {
    const struct CMUnitTest tests[] = {POOL_TEST(a_million_runs), POOL_TEST(ten_thousand_shapes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
