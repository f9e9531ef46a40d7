#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "conv_problem.h"
#include "help.h"
#include "progress.h"

/* Each is defined in the file of its name. */
extern const Command run_command, bench_command, dump_command, compile_command, tune_command, conv_command,
    pack_command;

static const Command *const commands[] = {
    &run_command, &bench_command, &dump_command, &compile_command, &tune_command, &conv_command, &pack_command,
};

static const Command *find_command(Pool *pool, const char *name) {
    const char *names[COUNT(commands)];
    for (int i = 0; i < COUNT(commands); i++) {
        names[i] = commands[i]->name;
        if (!strcmp(is_conv_driver(name) ? "conv" : name, names[i])) return commands[i];
    }
    usage_error(&(Args){pool}, "unknown command '%s'%s", name, suggestion(pool, name, names, COUNT(names)));
}

static void dispatch(Pool *pool, int argc, char **argv) {
    if (argc < 2) usage_error(&(Args){pool}, "a command is missing");
    if (argc > 2 && !strcmp(argv[1], "help")) {
        print_help(&(Args){pool, find_command(pool, argv[2])});
    } else if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        print_overview(commands, COUNT(commands));
    } else if (!strcmp(argv[1], "--manual")) {
        print_manual(pool, commands, COUNT(commands));
    } else if (!strcmp(argv[1], "--version")) {
        puts("snug " SNUG_VERSION);
    } else {
        Args args = parse_args(&(Args){pool, find_command(pool, argv[1])}, argc - 1, argv + 1);
        (flag(&args, "help") ? print_help : args.command->run)(&args);
    }
    clear_progress();
    if (fflush(stdout) || ferror(stdout)) fail(pool, SNUG_IO, "cannot write the results: %s", strerror(errno));
}

static bool succeeds(Pool *pool, snug_error *error, int argc, char **argv) {
    if (setjmp(*on_failure(pool, error))) return false;
    dispatch(pool, argc, argv);
    return true;
}

int main(int argc, char **argv) {
    snug_error error;
    Pool *pool = pool_create(&error);
    bool ok = pool && succeeds(pool, &error, argc, argv);
    pool_free(pool);
    if (ok) return EXIT_SUCCESS;
    clear_progress();
    fprintf(stderr, "snug: %s\n", error.message);
    return EXIT_FAILURE;
}
