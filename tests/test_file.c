#include "testing.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

static char directory[] = "/tmp/snug-test-XXXXXX";

static const char *in_directory(Pool *pool, const char *name) { return pool_printf(pool, "%s/%s", directory, name); }

static void assert_holds(Pool *pool, const char *path, const char *text) {
    MappedFile file = map_file(pool, path);
    release_pages(&file);
    assert_int_equal(file.size, strlen(text));
    assert_memory_equal(file.data, text, file.size);
}

static void maps_a_pipe(void **state) {
    USE_POOL;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], "piped", 5), 5);
    close(ends[1]);
    assert_holds(pool, pool_printf(pool, "/dev/fd/%d", ends[0]), "piped");
    close(ends[0]);
}

static void names_what_it_cannot_read_or_write(void **state) {
    USE_POOL;
    assert_fails(map_file(pool, directory), "Is a directory");
    assert_fails(map_file(pool, in_directory(pool, "missing")), "missing: cannot open: No such file");
    assert_fails(replace_file(pool, in_directory(pool, "no/where"), "", 0), "no/where: cannot write");
}

static void replaces_a_file_only_when_finished(void **state) {
    USE_POOL;
    const char *path = in_directory(pool, "file"), *link = in_directory(pool, "link");
    replace_file(pool, path, "", 0);
    Pool *abandoned = pool_child(pool);
    fputs("half", begin_file(abandoned, path)->stream);
    pool_free(abandoned);
    assert_holds(pool, path, "");
    assert_int_equal(symlink(path, link), 0);
    replace_file(pool, link, "new", 3);
    assert_holds(pool, path, "new");
    assert_int_equal(unlink(path) || unlink(link), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(maps_a_pipe),
        POOL_TEST(names_what_it_cannot_read_or_write),
        POOL_TEST(replaces_a_file_only_when_finished),
    };
    /* The directory can be removed only if no temporary file was left in it. */
    return !mkdtemp(directory) || cmocka_run_group_tests(tests, NULL, NULL) || rmdir(directory);
}
