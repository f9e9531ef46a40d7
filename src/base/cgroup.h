/* What a container or a service manager allows the process: the least of its control group and those above it, in
 * either version of cgroups. `root` is put before /proc and /sys. With no limit, the result is INT64_MAX. */
#pragma once

#include "base/pool.h"

int64_t cgroup_cpus(Pool *pool, const char *root); /* whole ones, and at least 1 */
int64_t cgroup_bytes(Pool *pool, const char *root);
