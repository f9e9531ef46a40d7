#include "base/cgroup.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* "" if it cannot be read. These files report no size, so they cannot be mapped. */
static char *read_setting(Pool *pool, const char *folder, const char *name) {
    char text[4096];
    int descriptor = open(pool_printf(pool, "%s/%s", folder, name), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return NEW(pool, char, 1);
    ssize_t size = read(descriptor, text, sizeof text);
    close(descriptor);
    return pool_printf(pool, "%.*s", (int)max64(size, 0), text);
}

/* "max", -1 and a missing file all mean that there is no limit. */
static int64_t cpus_in(Pool *pool, const char *folder, bool is_unified) {
    char *rest;
    int64_t quota = strtoll(read_setting(pool, folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us"), &rest, 10);
    if (quota <= 0) return INT64_MAX;
    int64_t period = strtoll(is_unified ? rest : read_setting(pool, folder, "cpu.cfs_period_us"), NULL, 10);
    return period > 0 ? max64(quota / period, 1) : INT64_MAX;
}

static int64_t bytes_in(Pool *pool, const char *folder, bool is_unified) {
    int64_t bytes = strtoll(read_setting(pool, folder, is_unified ? "memory.max" : "memory.limit_in_bytes"), NULL, 10);
    return bytes > 0 ? bytes : INT64_MAX;
}

/* Each line of /proc/self/cgroup is NUMBER:CONTROLLER,...:PATH, with no controller for the unified hierarchy. A
 * container may see only the end of that path, mounted as the top, which the walk upwards reaches too. */
static int64_t least_limit(Pool *parent, const char *root, const char *controller,
                           int64_t (*limit_in)(Pool *, const char *, bool)) {
    Pool *pool = pool_child(parent);
    int64_t least = INT64_MAX;
    const char *wanted = pool_printf(pool, ",%s,", controller);
    for (char *lines = read_setting(pool, root, "proc/self/cgroup"), *path; (path = strsep(&lines, "\n"));) {
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        if (!path || (*controllers && !strstr(pool_printf(pool, ",%s,", controllers), wanted))) continue;
        const char *top = pool_printf(pool, "%s/sys/fs/cgroup/%s", root, *controllers ? controller : "");
        for (char *end = strchr(path, '\0'); end; end = strrchr(path, '/')) {
            *end = '\0';
            if (strcmp(path, "/") != 0)
                least = min64(least, limit_in(pool, pool_printf(pool, "%s%s", top, path), !*controllers));
        }
    }
    pool_free(pool);
    return least;
}

int64_t cgroup_cpus(Pool *pool, const char *root) { return least_limit(pool, root, "cpu", cpus_in); }
int64_t cgroup_bytes(Pool *pool, const char *root) { return least_limit(pool, root, "memory", bytes_in); }
