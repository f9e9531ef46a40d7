#include "backend/cpu.h"

#include <omp.h>
#include <sched.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/cgroup.h"

extern const Kernels kernels_avx512, kernels_avx2, kernels_neon, kernels_baseline;

static const Kernels *best_kernels(Pool *pool, const char *cap) {
    enum { BASELINE, NEON, AVX2, AVX512 }; /* by width, so that any cap means something on any processor */
    static const char *const levels[] = {"baseline", "neon", "avx2", "avx512"};
    int level = COUNT(levels) - 1;
    while (cap && *cap && strcasecmp(cap, levels[level]) != 0)
        if (--level < 0) fail(pool, SNUG_INVALID, "instruction set '%s' is not avx512, avx2, neon or baseline", cap);
#ifdef __x86_64__
    if (level >= AVX512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return &kernels_avx512;
    if (level >= AVX2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi"))
        return &kernels_avx2;
#else
    if (level >= NEON) return &kernels_neon;
#endif
    return &kernels_baseline;
}

/* The mask may have shrunk since OpenMP started. If OpenMP binds its threads, this one's mask says nothing. */
static int allowed_cpus(void) {
    cpu_set_t mask;
    return omp_get_proc_bind() || sched_getaffinity(0, sizeof mask, &mask) ? omp_get_num_procs() : CPU_COUNT(&mask);
}

/* Threads beyond the affinity mask or a container's quota would spin its time away. */
static int usable_threads(Pool *pool) {
    int64_t asked = min64(omp_get_max_threads(), omp_get_thread_limit());
    return (int)min64(min64(asked, allowed_cpus()), cgroup_cpus(pool, ""));
}

const Cpu *detect_cpu(Pool *pool, const char *isa, int threads) {
    enum { MAX_THREADS = 1024 };
    if (threads < 0 || threads > MAX_THREADS) fail(pool, SNUG_INVALID, "threads must be from 1 to %d", MAX_THREADS);
    Cpu *cpu = NEW(pool, Cpu, 1);
    cpu->kernels = best_kernels(pool, isa ? isa : getenv("SNUG_ISA"));
    cpu->machine = (Machine){
        .threads = threads ? threads : usable_threads(pool),
        .nearest_cache = clamp64(sysconf(_SC_LEVEL1_DCACHE_SIZE), 32 << 10, 64 << 10),
        .private_cache = clamp64(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20),
        .shared_cache = clamp64(sysconf(_SC_LEVEL3_CACHE_SIZE) / 3, 4 << 20, 12 << 20), /* others use it too */
        .shared_bandwidth = 70e9,
        .memory_bandwidth = 20e9,
        .peer_bandwidth = 12e9,
        .task_seconds = 0.15e-6,
        .barrier_seconds = 1.5e-6, /* with the stalls that follow one */
        .fork_seconds = 2e-6,
    };
    return cpu;
}
