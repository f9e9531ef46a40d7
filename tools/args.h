/* Subcommands and their command lines. */
#pragma once

#include "base/pool.h"

typedef struct {
    const char *name;  /* without the dashes; a table ends with NULL here */
    const char *value; /* what --help calls its value, or NULL for a switch */
    const char *help;
    char letter; /* of its short form, or 0 */
} Flag;

typedef struct Args Args;

/* `run` returns when it has succeeded. To fail it calls fail() on args->pool (exit 1) or usage_error() (exit 2). */
typedef struct {
    const char *name, *operands, *summary, *example;
    int min_operands, max_operands;
    const Flag *flags[4]; /* tables: its own, then those that it shares */
    void (*run)(const Args *args);
} Command;

typedef struct {
    const Flag *flag;
    const char *value;
} GivenFlag;

struct Args {
    Pool *pool;
    const Command *command;
    const char *typed; /* the command's name as it was given */
    char **operands;
    GivenFlag *given;
    int n_operands, n_given;
    bool is_from_file; /* then wrong usage is a failure like any other */
};

typedef struct {
    const Flag **flags;
    int count;
} FlagList;

FlagList list_flags(Pool *pool, const Command *command); /* --help included */

/* Completes `start`, which has a pool and a command. argv[0] is its name. With --help, the operands are not read. */
Args parse_args(const Args *start, int argc, char **argv);

_Noreturn void usage_error(const Args *args, const char *format, ...) PRINTF(2);

/* "; did you mean 'NAME'?" for the name that is nearest to `typed`, or "" if none is near. */
const char *suggestion(Pool *pool, const char *typed, const char *const *names, int count);

/* The last value given, "" for a switch that was given, or else NULL. */
const char *flag(const Args *args, const char *name);

/* These return `fallback` for a flag that was not given, and make a bad value a usage error. */
int64_t integer_flag(const Args *args, const char *name, int64_t fallback, int64_t lowest, int64_t highest);
int64_t size_flag(const Args *args, const char *name, int64_t fallback); /* 4096, 512KiB, 1.5M, 2MB */

/* The index of the value among those of the flag's `value`, such as "text|json"; 0 if it was not given. */
int choice_flag(const Args *args, const char *name);
