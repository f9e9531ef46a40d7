/* benchdnn's options and batch files. */
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "conv_problem.h"

const Flag benchdnn_flags[] = {
    {"batch", "FILE", "a benchdnn batch file; an operand may also name one"},
    {"mb", "N", "replaces the batch of the descriptors"},
    {"dir", "FWD_D|FWD_B|BWD_D|BWD_W|BWD_WB", "as -F and -b; the default for descriptors is forward"},
    {"dt", "TYPE[:TYPE:TYPE]", "f32, f16, bf16, s8 or u8: for all, or input:weights:output"},
    {"stag", "abx|axb", "as -I"},
    {"wtag", "abx|axb", "as -f"},
    {"dtag", "abx|axb", "as -O"},
    {NULL},
};

enum { DEEPEST_INCLUDE = 16, MOST_PROBLEMS = 1 << 20, MOST_FILES = 1 << 10, LONGEST_WORD = 1 << 12 };

/* Each option is a list, and a descriptor runs with every combination. */
typedef enum { OPTION_MB, OPTION_DIR, OPTION_DT, OPTION_STAG, OPTION_WTAG, OPTION_DTAG, OPTIONS } Option;

static const char *option_name(Option option) { return benchdnn_flags[option + 1].name; }

typedef struct {
    const Args *args;
    Pool *pool;
    const ConvProblem *defaults;
    const char *options[OPTIONS];
    const char *place;        /* the word being read */
    const char **directories; /* of the files opened so far */
    int n_directories, depth;
    ConvProblems found;
} Reader;

/* ---- Options ---- */

static bool is_one_of(Pool *pool, const char *word, const char *words) {
    return strcasestr(pool_printf(pool, " %s ", words), pool_printf(pool, " %s ", word));
}

static bool set_direction(Pool *pool, ConvProblem *p, const char *value) {
    static const char *const names[] = {"FWD_D FWD_I FWD_B", "BWD_D", "BWD_W BWD_WB"};
    p->directions = 0;
    for (int d = 0; d < COUNT(names); d++) p->directions |= (unsigned)is_one_of(pool, value, names[d]) << d;
    p->bias = is_one_of(pool, value, "FWD_B BWD_WB");
    return p->directions;
}

static bool set_types(Pool *pool, ConvProblem *p, char *value) {
    int count = 0;
    for (; value && count < CONV_TENSORS; count++) {
        const char *name = strsep(&value, ":");
        if (!is_one_of(pool, name, "f32 f16 bf16 s8 u8 s32")) return false;
        for (p->dtype[count] = 0; strcasecmp(dtypes[p->dtype[count]].name, name) != 0;) p->dtype[count]++;
    }
    if (count == 1) {
        p->dtype[CONV_W] = p->dtype[CONV_X];
        p->dtype[CONV_Y] = is_float(p->dtype[CONV_X]) ? p->dtype[CONV_X] : SNUG_S32;
    }
    return !value && count != 2;
}

static bool set_option(Pool *pool, ConvProblem *p, Option option, char *value) {
    if (option == OPTION_DIR) return set_direction(pool, p, value);
    if (option == OPTION_DT) return set_types(pool, p, value);
    if (option == OPTION_MB) {
        int64_t batch = read_count(pool, (const char **)&value);
        p->batch = batch ? batch : p->batch;
        return !*value;
    }
    bool last = is_one_of(pool, value, "any axb acb acdb acdeb nwc nhwc ndhwc owi ohwi odhwi");
    p->channels_last[option - OPTION_STAG] = last;
    return last || is_one_of(pool, value, "abx abc abcd abcde ncw nchw ncdhw oiw oihw oidhw goiw goihw goidhw");
}

static void add_combinations(Reader *r, const ConvProblem *base, Option option) {
    while (option < OPTIONS && !r->options[option]) option++;
    if (option == OPTIONS) {
        if (r->found.count == MOST_PROBLEMS) fail(r->pool, SNUG_INVALID, "more than %d problems", MOST_PROBLEMS);
        APPEND(r->pool, r->found.problems, r->found.count, *base);
        return;
    }
    for (char *list = pool_text(r->pool, r->options[option]); list;) {
        ConvProblem p = *base;
        if (!set_option(r->pool, &p, option, strsep(&list, ",")))
            fail(r->pool, SNUG_UNSUPPORTED, "--%s=%s is not supported", option_name(option), r->options[option]);
        add_combinations(r, &p, option + 1);
    }
}

/* Back to the command line's. */
static void reset_options(Reader *r) {
    for (int option = 0; option < OPTIONS; option++) r->options[option] = flag(r->args, option_name(option));
}

ConvProblems with_benchdnn_options(const Args *args, const ConvProblem *problem) {
    Reader r = {args, args->pool};
    reset_options(&r);
    add_combinations(&r, problem, 0);
    return r.found;
}

/* ---- Batch files ---- */

static void read_file(Reader *r, const char *name);

static void read_word(Reader *r, char *word) {
    if (strncmp(word, "--", 2) != 0) {
        ConvProblem p = read_descriptor(r->pool, word, r->defaults);
        add_combinations(r, &p, 0);
        return;
    }
    const char *name = strsep(&word, "=") + 2, *value = word && *word ? word : NULL;
    Option option = 0;
    while (option < OPTIONS && strcmp(name, option_name(option)) != 0) option++;
    if (option < OPTIONS)
        r->options[option] = value;
    else if (!strcmp(name, "reset"))
        reset_options(r);
    else if (!strcmp(name, "batch") && value)
        read_file(r, value);
    else if (value || strcmp(name, "conv") != 0)
        fprintf(stderr, "snug: warning: %s: this option is ignored\n", r->place);
}

static const char *find_file(const Reader *r, const char *name) {
    for (int i = r->n_directories - 1; i >= 0 && *name != '/' && access(name, F_OK); i--) {
        const char *path = pool_printf(r->pool, "%s%s", r->directories[i], name);
        if (!access(path, F_OK)) return path;
    }
    return name;
}

static void read_words(Reader *r, const char *path, char *text) {
    const char *joined = "";
    for (int line = 1; text; line++) {
        char *rest = strsep(&text, "\n");
        for (char *word; (word = strtok_r(rest, " \t\r\f\v", &rest)) && *word != '#';) {
            word = pool_printf(r->pool, "%s%s", joined, word);
            char *last = word + strlen(word) - 1;
            set_place(r->pool, r->place = pool_printf(r->pool, "%s:%d: '%.80s'", path, line, word));
            if (last - word > LONGEST_WORD) fail(r->pool, SNUG_INVALID, "longer than %d characters", LONGEST_WORD);
            bool continues = *last == '\\';
            joined = continues ? word : "";
            if (continues) *last = 0;
            if (!continues) read_word(r, word);
        }
    }
    if (*joined) fail(r->pool, SNUG_INVALID, "the file ends after a backslash");
}

static void read_file(Reader *r, const char *name) {
    if (++r->depth > DEEPEST_INCLUDE || r->n_directories == MOST_FILES)
        fail(r->pool, SNUG_INVALID, "batch files nest over %d deep or number over %d", DEEPEST_INCLUDE, MOST_FILES);
    const char *path = find_file(r, name), *slash = strrchr(path, '/');
    APPEND(r->pool, r->directories, r->n_directories,
           pool_printf(r->pool, "%.*s", slash ? (int)(slash - path) + 1 : 0, path));
    char *text = text_of(r->pool, map_file(r->pool, path));
    if (!text) fail(r->pool, SNUG_INVALID, "%s is not UTF-8 text", path);
    if (is_conv_log(text))
        read_conv_log(r->args, path, text, &r->found);
    else
        read_words(r, path, text);
    r->depth--;
}

/* One that comes from a log keeps its line as its place. */
static void read_operand(Reader *r, char *word) {
    r->place = pool_printf(r->pool, "'%.80s'", word);
    if (!r->args->is_from_file) set_place(r->pool, r->place);
    read_word(r, word);
}

ConvProblems read_benchdnn_problems(const Args *args, const ConvProblem *defaults) {
    Reader r = {args, args->pool, defaults};
    reset_options(&r);
    for (int i = 0; i < args->n_given; i++)
        if (args->given[i].flag == benchdnn_flags) read_file(&r, args->given[i].value);
    for (int i = 0; i < args->n_operands; i++) {
        char *operand = args->operands[i];
        if (!args->is_from_file) set_place(r.pool, NULL);
        if (!args->is_from_file && !access(operand, F_OK))
            read_file(&r, operand);
        else if (is_conv_log(operand))
            read_conv_log(args, "the argument", operand, &r.found);
        else
            read_operand(&r, operand);
    }
    set_place(r.pool, NULL);
    if (!r.found.count) fail(r.pool, SNUG_INVALID, "the files describe no problem");
    return r.found;
}
