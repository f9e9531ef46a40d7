/* Seeded random graphs against the reference. $SNUG_RANDOM_COUNT and $SNUG_RANDOM_SEED choose which, and
 * $SNUG_RANDOM_ON_GPU where. A failing graph is shrunk and saved as random-SEED.json, which snug reads, and
 * `test_random FILE SEED` tries again. */
#include "testing.h"

#include <errno.h>
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include "differential/trial.h"
#include "formats/json_text.h"

enum { USUAL_COUNT = SEEDS(1000), PATIENCE_SECONDS = 300, MOST_FAILURES = 5, HEAP_BYTES = 128 << 20 };
enum { PROGRESS = 9 }; /* a file descriptor that nothing else writes to */

/* Tries a file if one is named, and otherwise the seed's own graph. */
static int try_graph(const char *path, uint64_t seed) {
    Pool *pool = pool_create(NULL);
    alarm(PATIENCE_SECONDS);
    if (setjmp(*on_failure(pool, &pool_error))) {
        fprintf(stderr, "%s\n", pool_error.message);
        return pool_abandon(pool);
    }
    const json_t *graph = path ? parse_lenient_json(pool, map_file(pool, path)) : random_graph(pool, seed);
    Trial trial = start_trial(pool, graph, seed);
    (getenv("SNUG_RANDOM_ON_GPU") ? run_gpu_trials : run_trials)(&trial);
    pool_free(pool);
    return EXIT_SUCCESS;
}

/* Writes a byte for each seed that passes, so that a parent knows which one failed or crashed. */
static int try_seeds(uint64_t seed, uint64_t end) {
    for (; seed < end; seed++)
        if (try_graph(NULL, seed) || (write(PROGRESS, ".", 1) != 1 && errno != EBADF)) return EXIT_FAILURE;
    return EXIT_SUCCESS;
}

static char *decimal(Pool *pool, uint64_t number) { return pool_printf(pool, "%llu", (unsigned long long)number); }

static char *file_for(Pool *pool, uint64_t seed) { return pool_printf(pool, "random-%s.json", decimal(pool, seed)); }

/* Runs this program anew, so that a crash or a hang can be shrunk like any other fault. Counts the seeds it passes. */
static bool succeeds(char *const *arguments, bool silent, uint64_t *passed) {
    int status = -1, ends[2];
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    if (!child) {
        dup2(ends[1], PROGRESS);
        dup2(STDERR_FILENO, STDOUT_FILENO); /* which carries the report of cmocka */
        if (silent) close(STDOUT_FILENO), close(STDERR_FILENO);
        execv("/proc/self/exe", arguments);
        _exit(EXIT_FAILURE);
    }
    close(ends[1]);
    for (char byte; read(ends[0], &byte, 1) == 1;) ++*passed;
    close(ends[0]);
    assert_true(child > 0 && waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status) && !silent) print_error("%s\n", strsignal(WTERMSIG(status)));
    return !status;
}

static bool passes(Pool *pool, const json_t *graph, uint64_t seed, bool silent) {
    char *arguments[] = {"test_random", file_for(pool, seed), decimal(pool, seed), NULL};
    assert_int_equal(json_dump_file(graph, arguments[1], JSON_COMPACT), 0);
    return succeeds(arguments, silent, &(uint64_t){0});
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
    for (uint64_t seed = first, end = first + count; failures < MOST_FAILURES && seed < end; seed++, failures++) {
        char *arguments[] = {"test_random", "seeds", decimal(pool, seed), decimal(pool, end), NULL};
        if (succeeds(arguments, false, &seed)) break;
        print_error("%s: ", file_for(pool, seed));
        passes(pool, shrink(pool, random_graph(pool, seed), seed), seed, false);
    }
    assert_int_equal(failures, 0);
}

int main(int argc, char **argv) {
    mallopt(M_TRIM_THRESHOLD, HEAP_BYTES); /* or each graph would fault its pages in again */
    mallopt(M_MMAP_THRESHOLD, HEAP_BYTES / 8);
    if (argc == 3) return try_graph(argv[1], strtoull(argv[2], NULL, 10));
    if (argc == 4) return try_seeds(strtoull(argv[2], NULL, 10), strtoull(argv[3], NULL, 10));
    const struct CMUnitTest tests[] = {POOL_TEST(random_graphs_match_the_reference)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
