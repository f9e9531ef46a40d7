/* Seeded random graphs against the reference. $SNUG_RANDOM_COUNT and $SNUG_RANDOM_SEED choose which. A failing graph
 * is shrunk and saved as random-SEED.json, which snug reads, and `test_random FILE SEED` tries again. */
#include "testing.h"

#include <sys/wait.h>
#include <unistd.h>

#include "differential/trial.h"
#include "formats/json_text.h"

enum { USUAL_COUNT = 300, PATIENCE_SECONDS = 120, MOST_FAILURES = 5 };

static int try_file(const char *path, uint64_t seed) {
    Pool *pool = pool_create(NULL);
    alarm(PATIENCE_SECONDS);
    if (setjmp(*on_failure(pool, &pool_error))) {
        fprintf(stderr, "%s\n", pool_error.message);
        return pool_abandon(pool);
    }
    Trial trial = start_trial(pool, parse_lenient_json(pool, map_file(pool, path)), seed);
    run_trials(&trial);
    pool_free(pool);
    return EXIT_SUCCESS;
}

static const char *file_for(Pool *pool, uint64_t seed) {
    return pool_printf(pool, "random-%llu.json", (unsigned long long)seed);
}

/* In a process of its own, so that a crash or a hang can be shrunk like any other fault. */
static bool passes(Pool *pool, const json_t *graph, uint64_t seed, bool silent) {
    char *arguments[] = {"test_random", (char *)file_for(pool, seed),
                         pool_printf(pool, "%llu", (unsigned long long)seed), NULL};
    assert_int_equal(json_dump_file(graph, arguments[1], JSON_COMPACT), 0);
    int status = -1;
    pid_t child = fork();
    if (!child) {
        if (silent) close(STDERR_FILENO);
        execv("/proc/self/exe", arguments);
        _exit(EXIT_FAILURE);
    }
    assert_true(child > 0 && waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status) && !silent) print_error("%s\n", strsignal(WTERMSIG(status)));
    return !status;
}

/* Without an op, its result is an input. Constant ops stay while they are read, since shapes depend on them. */
static json_t *without_op(Pool *pool, const json_t *graph, size_t dropped) {
    json_t *smaller = own_json(pool, json_deep_copy(graph)), *ops = json_object_get(smaller, "graph"), *op, *input;
    const json_t *gone = json_array_get(json_object_get(graph, "graph"), dropped);
    const json_t *result = json_array_get(json_object_get(gone, "outputs"), 0);
    bool is_literal = !json_array_size(json_object_get(gone, "inputs"));
    size_t i, k;
    json_array_foreach(ops, i, op) json_array_foreach(json_object_get(op, "inputs"), k,
                                                      input) if (is_literal && json_equal(input, result)) return NULL;
    json_array_remove(ops, dropped);
    return json_array_size(ops) ? smaller : NULL;
}

static const json_t *shrink(Pool *pool, const json_t *graph, uint64_t seed) {
    for (size_t before = 0, count; (count = json_array_size(json_object_get(graph, "graph"))) != before; before = count)
        for (size_t i = count; i--;) {
            const json_t *smaller = without_op(pool, graph, i);
            if (smaller && !passes(pool, smaller, seed, true)) graph = smaller;
        }
    return graph;
}

static uint64_t setting(const char *name, uint64_t fallback) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : fallback;
}

static void random_graphs_match_the_reference(void **state) {
    USE_POOL;
    uint64_t first = setting("SNUG_RANDOM_SEED", 0), count = setting("SNUG_RANDOM_COUNT", USUAL_COUNT);
    int failures = 0;
    for (uint64_t seed = first; seed < first + count && failures < MOST_FAILURES; seed++) {
        Pool *own = pool_child(pool);
        const json_t *graph = random_graph(own, seed);
        if (passes(own, graph, seed, true)) {
            unlink(file_for(own, seed));
        } else {
            print_error("%s: ", file_for(own, seed));
            passes(own, shrink(own, graph, seed), seed, false);
            failures++;
        }
        pool_free(own);
    }
    assert_int_equal(failures, 0);
}

int main(int argc, char **argv) {
    if (argc == 3) return try_file(argv[1], strtoull(argv[2], NULL, 10));
    const struct CMUnitTest tests[] = {POOL_TEST(random_graphs_match_the_reference)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
