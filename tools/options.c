#include "options.h"

#include <strings.h>

enum { MOST_THREADS = 1024 };

const Flag graph_flags[] = {
    {"input", "NAME=FILE.npy", "the value of an input or constant; may be repeated"},
    {"shape", "NAME=1x3x224x224", "the shape of an input; may be repeated"},
    {"seed", "N", "for the values of inputs that are not given (default 0)"},
    {NULL},
};

const Flag compile_flags[] = {
    {"threads", "N", "default: the CPUs that the process may use"},
    {"arena-limit", "SIZE|min", "the most temporary memory, such as 2MiB"},
    {"memory-limit", "SIZE", "the most arena plus persistent memory"},
    {"planner", "packed|refcount|none", "how temporaries share the arena"},
    {"exact", NULL, "rule out Winograd and its kin"},
    {"no-chains", NULL, "run each op over its whole tensor"},
    {"flush-subnormals", NULL, "take subnormal floats for zero, which some processors are slow on"},
    {"solver", "NAME", "force this solver on every op that it accepts"},
    {"isa", "NAME", "cap the instruction set: avx512, avx2, neon or baseline; sm_90 or sm_80"},
    {"device", "cpu|cuda", "where to run"},
    {"tf32", NULL, "let a GPU round the operands of f32 products to 11 bits"},
    {"atomics", NULL, "let a GPU add the parts of a sum in any order"},
    {NULL},
};

/* In snug_options 0 means no limit, and no plan can tell a limit of one byte from one of none. */
static int64_t limit_flag(const Args *args, const char *name) {
    return flag(args, name) ? max64(size_flag(args, name, 0), 1) : 0;
}

snug_options compile_options(const Args *args) {
    const char *arena_limit = flag(args, "arena-limit");
    return (snug_options){
        .threads = (int)integer_flag(args, "threads", 0, 1, MOST_THREADS),
        .planner = choice_flag(args, "planner"),
        .arena_limit = arena_limit && !strcasecmp(arena_limit, "min") ? SNUG_SMALLEST : limit_flag(args, "arena-limit"),
        .memory_limit = limit_flag(args, "memory-limit"),
        .exact = flag(args, "exact"),
        .no_chains = flag(args, "no-chains"),
        .flush_subnormals = flag(args, "flush-subnormals"),
        .solver = flag(args, "solver"),
        .isa = flag(args, "isa"),
        .device = choice_flag(args, "device"),
        .tf32 = flag(args, "tf32"),
        .atomics = flag(args, "atomics"),
    };
}
