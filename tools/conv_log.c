/* The logs of MIOpen (MIOPEN_ENABLE_LOGGING_CMD=1) and oneDNN (ONEDNN_VERBOSE=1). A line about a convolution becomes
 * the command line that states it. */
#include "base/hash.h"
#include "conv_problem.h"

static const char miopen_mark[] = "MIOpenDriver ", onednn_mark[] = "_verbose,";

/* An operand is found as "src:f32:a:blocked:acdb::f0" or, in older logs, "src_f32::blocked:acdb:f0". */
static const char *type_of(Pool *pool, const char *operands, const char *name) {
    const char *at = strstr(operands, name);
    if (!at || !at[strlen(name)]) fail(pool, SNUG_INVALID, "the line does not describe '%s'", name);
    at += strlen(name) + 1;
    return pool_printf(pool, "%.*s", (int)strcspn(at, ": "), at);
}

/* A blocked layout is oneDNN's form of channels last. */
static const char *layout_of(const char *operands, const char *name) {
    const char *at = strstr(operands, name), *plain = strstr(at, ":abc");
    return plain && plain < strchrnul(at, ' ') ? "abx" : "axb";
}

static const char *onednn_command(Pool *pool, char *fields) {
    enum { KIND, IMPLEMENTATION, DIRECTION, OPERANDS, ATTRIBUTES, ALGORITHM, DESCRIPTOR, FIELDS };
    const char *field[FIELDS];
    for (int i = 0; i < FIELDS; i++) field[i] = strsep(&fields, ",");
    if (!field[DESCRIPTOR] || !strstr(field[DESCRIPTOR], "_ic") || strchr(field[DESCRIPTOR], ' '))
        fail(pool, SNUG_INVALID, "the line has no descriptor in its usual place");
    const char *operands = field[OPERANDS];
    bool has_bias = strstr(operands, "bia") && strcmp(type_of(pool, operands, "bia"), "undef") != 0;
    const char *direction = !strcmp(field[DIRECTION], "backward_data")      ? "BWD_D"
                            : !strcmp(field[DIRECTION], "backward_weights") ? (has_bias ? "BWD_WB" : "BWD_W")
                                                                            : (has_bias ? "FWD_B" : "FWD_D");
    const char *types = pool_printf(pool, "%s:%s:%s", type_of(pool, operands, "src"), type_of(pool, operands, "wei"),
                                    type_of(pool, operands, "dst"));
    return pool_printf(pool, "conv --dir=%s --dt=%s --stag=%s --dtag=%s %s", direction, types,
                       layout_of(operands, "src"), layout_of(operands, "dst"), field[DESCRIPTOR]);
}

/* NULL if the line is about something else. */
static const char *command_in(Pool *pool, char *line) {
    char *driver = strstr(line, miopen_mark), *fields = strstr(line, ",convolution,");
    if (driver) return strncmp(driver += strlen(miopen_mark), "conv", 4) ? NULL : driver;
    return fields && strstr(line, onednn_mark) && strstr(line, ",exec,") ? onednn_command(pool, fields + 1) : NULL;
}

static ConvProblems problems_of(const Args *outer, const char *command, bool has_descriptor) {
    Pool *pool = outer->pool;
    char *rest = pool_text(pool, command), **words = NULL;
    int count = 0;
    for (char *word; (word = strtok_r(rest, " \t", &rest));) APPEND(pool, words, count, word);
    if (!is_conv_driver(*words)) fail(pool, SNUG_UNSUPPORTED, "driver '%s' is not supported", *words);
    Args args = parse_args(&(Args){pool, outer->command, .is_from_file = true}, count, words);
    if (args.n_operands != has_descriptor || flag(&args, "batch")) usage_error(&args, "this is not one convolution");
    ConvProblem problem = read_miopen_problem(&args, *words);
    problem.variable_weights = flag(outer, "variable-weights");
    return has_descriptor ? read_benchdnn_problems(&args, &problem) : with_benchdnn_options(&args, &problem);
}

bool is_conv_log(const char *text) {
    for (const char *line = text; *line; line += strcspn(line, "\n"), line += *line != 0) {
        size_t size = strcspn(line, "#\n");
        if (memmem(line, size, miopen_mark, strlen(miopen_mark)) ||
            memmem(line, size, onednn_mark, strlen(onednn_mark)))
            return true;
    }
    return false;
}

void read_conv_log(const Args *args, const char *path, char *text, ConvProblems *found) {
    typedef struct {
        UT_hash_handle hh;
    } Seen;
    Pool *pool = args->pool;
    Seen *commands = NULL, *seen;
    for (int number = 1; text; number++) {
        char *line = strsep(&text, "\n");
        line[strcspn(line, "\r")] = 0;
        Pool *scratch = pool_child(pool);
        set_place(pool, pool_printf(scratch, "%s:%d", path, number));
        bool has_descriptor = !strstr(line, miopen_mark);
        const char *command = command_in(scratch, line);
        if (command) HASH_FIND_STR(commands, command, seen);
        if (command && !seen) {
            command = pool_text(pool, command);
            seen = NEW(pool, Seen, 1);
            HASH_ADD_KEYPTR(hh, commands, command, strlen(command), seen);
            ConvProblems more = problems_of(args, command, has_descriptor);
            for (int i = 0; i < more.count; i++) APPEND(pool, found->problems, found->count, more.problems[i]);
        }
        set_place(pool, NULL);
        pool_free(scratch);
    }
}
