/* Each allocation of a task fails in turn, the libraries' included. The task must then report that or give its usual
 * result, and leave no memory or descriptor behind. */
#include "testing.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "differential/sketch.h"
#include "formats/saved.h"

/* ---- The process's allocator ---- */

#ifdef __SANITIZE_ADDRESS__
#define REAL(name) __interceptor_##name
#else
#define REAL(name) __libc_##name
#endif
#define REPLACEMENT __attribute__((no_sanitize("address", "undefined"))) /* it runs before the sanitizers start */

void *REAL(malloc)(size_t), *REAL(calloc)(size_t, size_t), *REAL(realloc)(void *, size_t), REAL(free)(void *);

static int64_t until_failure, live_blocks;

REPLACEMENT static bool fails_now(void) {
    if (--until_failure) return false;
    errno = ENOMEM;
    return true;
}

REPLACEMENT static void *counted(void *block) {
    live_blocks += block != NULL;
    return block;
}

REPLACEMENT void *malloc(size_t size) { return fails_now() ? NULL : counted(REAL(malloc)(size)); }
REPLACEMENT void *calloc(size_t nmemb, size_t size) { return fails_now() ? NULL : counted(REAL(calloc)(nmemb, size)); }
REPLACEMENT void *realloc(void *ptr, size_t size) {
    return !ptr ? malloc(size) : fails_now() ? NULL : REAL(realloc)(ptr, size);
}

REPLACEMENT void free(void *ptr) {
    live_blocks -= ptr != NULL;
    REAL(free)(ptr);
}

/* The linker sends snug's own calls here. */
void *__real_mmap64(void *, size_t, int, int, int, off_t);

void *__wrap_mmap64(void *address, size_t bytes, int protection, int flags, int descriptor, off_t offset) {
    return fails_now() ? MAP_FAILED : __real_mmap64(address, bytes, protection, flags, descriptor, offset);
}

/* ---- Tasks, which add what they see to a checksum ---- */

#define TRY(call)                            \
    do {                                     \
        if ((task->status = (call))) return; \
    } while (0)

typedef struct {
    const char *path;
    snug_options options;
    snug_graph *graph;
    snug_program *program;
    snug_status status;
    uint64_t seen;
} Task;

enum { MOST_PORTS = 8, MOST_FLOATS = 4096 };

static void see_text(Task *task, char *text) {
    task->seen = checksum(text, strlen(text), task->seen);
    snug_text_free(text);
}

static void see_file(Task *task, const char *path) {
    int64_t kept = until_failure;
    until_failure = 0;
    Pool *pool = pool_create(NULL);
    MappedFile file = map_file(pool, path);
    task->seen = checksum(file.data, file.size, task->seen);
    pool_free(pool);
    unlink(path);
    until_failure = kept;
}

static void compile_and_run(Task *task) {
    static float x[MOST_FLOATS], y[MOST_FLOATS];
    const void *inputs[MOST_PORTS];
    for (int i = 0; i < MOST_PORTS; i++) inputs[i] = x;
    for (int i = 0; i < MOST_FLOATS; i++) x[i] = (float)(i % 7) / 8, y[i] = 0;
    TRY(snug_graph_load(task->path, &task->graph, &pool_error));
    TRY(snug_compile(task->graph, &task->options, &task->program, &pool_error));
    TRY(snug_bind(task->program, inputs, &pool_error));
    TRY(snug_execute(task->program, inputs, (void *[]){y}, NULL, &pool_error));
    task->seen = checksum(y, sizeof y, 0);
}

static void describe(Task *task) {
    static const char *const formats[] = {"text", "json", "csv", "dot", "html"};
    char *text;
    TRY(snug_graph_load(task->path, &task->graph, &pool_error));
    TRY(snug_compile(task->graph, &task->options, &task->program, &pool_error));
    for (int i = 0; i < COUNT(formats); i++) {
        TRY(snug_dump(task->program, &(snug_dump_options){formats[i], "café"}, &text, &pool_error));
        see_text(task, text);
    }
    TRY(snug_dump_graph(task->graph, &task->options, "fuse", "json", &text, &pool_error));
    see_text(task, text);
}

static void build_and_write(Task *task) {
    const snug_attr alpha = {"alpha", SNUG_ATTR_FLOATS, 1, .floats = (float[]){0.25F}};
    const snug_op op = {"LeakyReLU", "café", (const char *[]){"x"}, (const char *[]){"y"}, &alpha, 1, 1, 1};
    const snug_partition *partitions;
    size_t count;
    TRY(snug_graph_create(&task->graph, &pool_error));
    TRY(snug_graph_add_tensor(task->graph, &(snug_tensor){"x", SNUG_F32, 1, {8}}, NULL, &pool_error));
    TRY(snug_graph_add_op(task->graph, &op, &pool_error));
    TRY(snug_graph_partition(task->graph, &partitions, &count, &pool_error));
    task->seen = count;
    TRY(snug_graph_save_json(task->graph, task->path, &pool_error));
    see_file(task, task->path);
    TRY(snug_save(task->graph, &task->options, task->path, &pool_error));
    see_file(task, task->path);
}

/* ---- Trials ---- */

static Task attempt(void (*work)(Task *), Task task, int64_t failing) {
    until_failure = failing;
    work(&task);
    snug_program_free(task.program);
    snug_graph_free(task.graph);
    return task;
}

static int lowest_free_descriptor(void) {
    int descriptor = dup(STDERR_FILENO);
    close(descriptor);
    return descriptor;
}

static void fail_each_allocation(void (*work)(Task *), Task task) {
    Task usual = attempt(work, task, 0);
    assert_ok(usual.status);
    int64_t count = -until_failure, blocks = live_blocks;
    int descriptor = lowest_free_descriptor();
    for (int64_t failing = 1; failing <= count; failing++) {
        Task tried = attempt(work, task, failing);
        until_failure = 0;
        if (tried.status ? tried.status != SNUG_NO_MEMORY : tried.seen != usual.seen)
            fail_msg("allocation %d of %d: %s", (int)failing, (int)count,
                     tried.status ? pool_error.message : "another result");
        if (live_blocks != blocks || lowest_free_descriptor() != descriptor)
            fail_msg("allocation %d of %d leaks: %s", (int)failing, (int)count, pool_error.message);
    }
}

static void remove_file(void *path) { unlink(path); }

static const char *own_file(Pool *pool, const char *extension) {
    char *path = pool_printf(pool, "allocation-%d.%s", getpid(), extension);
    pool_defer(pool, remove_file, path);
    return path;
}

static const char *json_file(Pool *pool) {
    Sketch s = new_sketch(pool);
    Wire *x = sketch_input(&s, SNUG_F32, SHAPE(1, 4, 12, 12));
    x = OP(&s, "Conv", x, sketch_weights(&s, SNUG_F32, SHAPE(8, 4, 3, 3), 1));
    OP(&s, "Softmax", OP(&s, "Mul", x, sketch_float(&s, 1.2345678901234567e-3)));
    json_object_set_new(json_array_get(json_object_get(s.graph, "graph"), 0), "name",
                        json_string("a name of more than 16 bytes, café"));
    json_object_set_new(json_array_get(json_object_get(s.graph, "graph"), 1), "name", json_string("just 14 bytes."));
    const char *path = own_file(pool, "json");
    assert_int_equal(json_dump_file(s.graph, path, 0), 0);
    return path;
}

static void while_a_json_graph_is_compiled(void **state) {
    USE_POOL;
    fail_each_allocation(compile_and_run, (Task){json_file(pool), {1, .arena_limit = SNUG_SMALLEST}});
}

static void while_a_saved_program_is_opened(void **state) {
    USE_POOL;
    snug_graph *graph;
    const char *path = own_file(pool, "snug");
    assert_ok(snug_graph_load(json_file(pool), &graph, &pool_error));
    assert_ok(snug_save(graph, NULL, path, &pool_error));
    snug_graph_free(graph);
    fail_each_allocation(compile_and_run, (Task){path, {1}});
}

static void while_a_plan_is_dumped(void **state) {
    USE_POOL;
    fail_each_allocation(describe, (Task){json_file(pool), {1}});
}

static void while_a_graph_is_built_and_written(void **state) {
    USE_POOL;
    fail_each_allocation(build_and_write, (Task){own_file(pool, "out"), {1}});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(while_a_json_graph_is_compiled),
        POOL_TEST(while_a_saved_program_is_opened),
        POOL_TEST(while_a_plan_is_dumped),
        POOL_TEST(while_a_graph_is_built_and_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
