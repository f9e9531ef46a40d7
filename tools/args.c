#include "args.h"

#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/units.h"

enum { EXIT_USAGE = 2, FIRST_LONG_CODE = 256, LONGEST_NAME = 32 };

void usage_error(const Args *args, const char *format, ...) {
    const char *space = args->command ? " " : "", *name = args->command ? args->command->name : "";
    snug_error error;
    va_list values;
    va_start(values, format);
    vsnprintf(error.message, sizeof error.message, format, values);
    va_end(values);
    if (args->is_from_file) fail(args->pool, SNUG_INVALID, "%s", error.message);
    fprintf(stderr, "snug%s%s: %s\nTry 'snug%s%s --help'.\n", space, name, error.message, space, name);
    pool_free(args->pool);
    exit(EXIT_USAGE);
}

static int64_t edit_distance(const char *typed, const char *name) {
    int64_t row[LONGEST_NAME + 1], length = (int64_t)strnlen(name, LONGEST_NAME);
    for (int j = 0; j <= LONGEST_NAME; j++) row[j] = j;
    for (; *typed; typed++) {
        int64_t diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            int64_t replacing = diagonal + (*typed != name[j - 1]);
            diagonal = row[j];
            row[j] = min64(replacing, min64(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

const char *suggestion(Pool *pool, const char *typed, const char *const *names, int count) {
    const char *best = NULL;
    int64_t nearest = 3 + (int64_t)strlen(typed) / 8;
    for (int i = 0; i < count; i++) {
        int64_t distance = edit_distance(typed, names[i]);
        if (distance >= nearest) continue;
        nearest = distance;
        best = names[i];
    }
    return best ? pool_printf(pool, "; did you mean '%s'?", best) : "";
}

static const Flag help_flag = {"help", NULL, "show this help", 'h'};

FlagList list_flags(Pool *pool, const Command *command) {
    FlagList list = {0};
    for (int table = 0; table < COUNT(command->flags); table++)
        for (const Flag *f = command->flags[table]; f && f->name; f++) APPEND(pool, list.flags, list.count, f);
    APPEND(pool, list.flags, list.count, &help_flag);
    return list;
}

static _Noreturn void reject_flag(const Args *args, FlagList list, const char *typed) {
    if (optopt && optopt < FIRST_LONG_CODE) usage_error(args, "unknown option '-%c'", optopt);
    if (optopt) usage_error(args, "--%s takes no value", list.flags[optopt - FIRST_LONG_CODE]->name);
    const char **names = NEW(args->pool, const char *, list.count);
    for (int i = 0; i < list.count; i++) names[i] = pool_printf(args->pool, "--%s", list.flags[i]->name);
    typed = pool_printf(args->pool, "%.*s", (int)strcspn(typed, "="), typed);
    usage_error(args, "unknown option '%s'%s", typed, suggestion(args->pool, typed, names, list.count));
}

static const Flag *flag_of_code(FlagList list, int code) {
    for (int i = 0; i < list.count; i++)
        if (code == FIRST_LONG_CODE + i || code == list.flags[i]->letter) return list.flags[i];
    return NULL;
}

Args parse_args(const Args *start, int argc, char **argv) {
    Pool *pool = start->pool;
    const Command *command = start->command;
    Args args = {pool, command, argv[0], .is_from_file = start->is_from_file};
    FlagList list = list_flags(pool, command);
    struct option *options = NEW(pool, struct option, list.count + 1);
    const char *letters = ":";
    for (int i = 0; i < list.count; i++) {
        const Flag *f = list.flags[i];
        options[i] = (struct option){f->name, f->value ? required_argument : no_argument, NULL, FIRST_LONG_CODE + i};
        if (f->letter) letters = pool_printf(pool, "%s%c%s", letters, f->letter, f->value ? ":" : "");
    }
    optind = 0;
    for (int code; (code = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        const Flag *f = flag_of_code(list, code);
        if (code == ':') usage_error(&args, "%s needs a value", argv[optind - 1]);
        if (!f) reject_flag(&args, list, argv[optind - 1]);
        APPEND(pool, args.given, args.n_given, (GivenFlag){f, f->value ? optarg : ""});
    }
    if (flag(&args, "help")) return args;
    args.operands = argv + optind;
    args.n_operands = argc - optind;
    if (args.n_operands < command->min_operands) usage_error(&args, "%s is missing", command->operands);
    if (args.n_operands > command->max_operands)
        usage_error(&args, "unexpected argument '%s'", args.operands[command->max_operands]);
    return args;
}

static const GivenFlag *last_given(const Args *args, const char *name) {
    for (int i = args->n_given - 1; i >= 0; i--)
        if (!strcmp(args->given[i].flag->name, name)) return &args->given[i];
    return NULL;
}

const char *flag(const Args *args, const char *name) {
    const GivenFlag *given = last_given(args, name);
    return given ? given->value : NULL;
}

int64_t integer_flag(const Args *args, const char *name, int64_t fallback, int64_t lowest, int64_t highest) {
    const char *text = flag(args, name);
    if (!text) return fallback;
    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (errno || end == text || *end || value < lowest || value > highest)
        usage_error(args, "--%s takes a whole number from %lld to %lld, not '%s'", name, (long long)lowest,
                    (long long)highest, text);
    return value;
}

int64_t size_flag(const Args *args, const char *name, int64_t fallback) {
    const char *text = flag(args, name);
    int64_t bytes = fallback;
    if (text && !parse_size(text, &bytes))
        usage_error(args, "--%s takes a size such as 4096, 512KiB or 1.5MiB, not '%s'", name, text);
    return bytes;
}

int choice_flag(const Args *args, const char *name) {
    const GivenFlag *given = last_given(args, name);
    if (!given) return 0;
    char *choices = pool_text(args->pool, given->flag->value);
    for (int index = 0; choices; index++)
        if (!strcasecmp(strsep(&choices, "|"), given->value)) return index;
    usage_error(args, "--%s takes %s, not '%s'", name, given->flag->value, given->value);
}
