/* Limits are read from made-up /proc and /sys trees, as systemd, Docker and Kubernetes lay them out. */
#include "testing.h"

#include <ftw.h>
#include <stdlib.h>

#include "base/cgroup.h"
#include "base/file.h"

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    return (void)info, (void)type, (void)walk, remove(path);
}

static void remove_tree(void *root) { nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

static void put(Pool *pool, const char *root, const char *name, const char *text) {
    const char *path = pool_printf(pool, "%s/%s", root, name);
    make_directories(pool, pool_printf(pool, "%.*s", (int)(basename(path) - path), path));
    replace_file(pool, path, text, strlen(text));
}

static const char *new_root(Pool *pool, const char *groups) {
    char *root = mkdtemp(pool_printf(pool, "cgroup-XXXXXX"));
    assert_non_null(root);
    pool_defer(pool, remove_tree, root);
    put(pool, root, "proc/self/cgroup", groups);
    return root;
}

static void a_container_sees_its_own_group_as_the_top(void **state) {
    USE_POOL;
    const char *root = new_root(pool, "0::/\n");
    assert_int_equal(cgroup_cpus(pool, root), INT64_MAX);
    put(pool, root, "sys/fs/cgroup/cpu.max", "max 100000\n");
    put(pool, root, "sys/fs/cgroup/memory.max", "max\n");
    assert_int_equal(cgroup_cpus(pool, root), INT64_MAX);
    assert_int_equal(cgroup_bytes(pool, root), INT64_MAX);
    put(pool, root, "sys/fs/cgroup/cpu.max", "400000 100000\n");
    assert_int_equal(cgroup_cpus(pool, root), 4);
    put(pool, root, "sys/fs/cgroup/cpu.max", "50000 100000\n");
    assert_int_equal(cgroup_cpus(pool, root), 1);
}

static void a_limit_further_up_counts(void **state) {
    USE_POOL;
    const char *root = new_root(pool, "0::/system.slice/a:b.service\n");
    put(pool, root, "sys/fs/cgroup/system.slice/a:b.service/cpu.max", "800000 100000\n");
    put(pool, root, "sys/fs/cgroup/system.slice/cpu.max", "250000 100000\n");
    put(pool, root, "sys/fs/cgroup/system.slice/a:b.service/memory.max", "1073741824\n");
    assert_int_equal(cgroup_cpus(pool, root), 2);
    assert_int_equal(cgroup_bytes(pool, root), 1 << 30);
}

static void version_1_has_a_tree_for_each_controller(void **state) {
    USE_POOL;
    const char *root = new_root(pool, "5:cpuset:/other\n4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n");
    put(pool, root, "sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
    put(pool, root, "sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
    put(pool, root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put(pool, root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
    assert_int_equal(cgroup_cpus(pool, root), INT64_MAX);
    put(pool, root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n");
    put(pool, root, "sys/fs/cgroup/memory/docker/abc/memory.limit_in_bytes", "536870912\n");
    assert_int_equal(cgroup_cpus(pool, root), 3);
    assert_int_equal(cgroup_bytes(pool, root), 512 << 20);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(a_container_sees_its_own_group_as_the_top),
        POOL_TEST(a_limit_further_up_counts),
        POOL_TEST(version_1_has_a_tree_for_each_controller),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
