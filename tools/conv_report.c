#include "conv_report.h"

#include <jansson.h>

#include "backend/tuning_keys.h"
#include "base/units.h"

static double gflops(const ConvProblem *p, double seconds) {
    double products = (double)p->batch * (double)p->in_channels * (double)p->out_channels / (double)p->groups;
    for (int i = 0; i < p->spatial; i++)
        products *= (double)p->taps[i].size * (double)(p->transposed ? p->in[i] : p->out[i]);
    return 2e-9 * products / seconds;
}

static const char *layout_name(const ConvProblem *p) {
    return p->channels_last[CONV_X] != p->channels_last[CONV_Y] ? "mixed layouts"
           : p->channels_last[CONV_X]                           ? "channels last"
                                                                : "channels first";
}

void print_conv_text(Pool *pool, const ConvProblem *p, const Result *results, int count) {
    printf("%s%s%s\n%s%s, %s, %s\n", p->name, *p->name ? " " : "", descriptor_of(pool, p),
           p->transposed ? "transposed " : "", direction_names[p->direction], dtypes[p->dtype[CONV_X]].name,
           layout_name(p));
    printf("  %-22s %10s %9s %11s %11s %8s\n", "solver (* is chosen)", "ms", "GFLOP/s", "workspace", "weights",
           "error");
    for (const Result *r = results; r < results + count; r++) {
        printf("%c %-22s ", r->chosen ? '*' : ' ', r->solver);
        if (r->declined)
            printf("declines: the problem %s\n", r->declined);
        else
            printf("%10.3f %9.1f %11s %11s %8s%s\n", r->seconds * 1e3, gflops(p, r->seconds),
                   size_text(pool, r->workspace), size_text(pool, r->packed),
                   r->verified ? pool_printf(pool, "%.1e", r->error) : "-", r->wrong ? " WRONG" : "");
    }
    putchar('\n');
}

void print_conv_json(Pool *pool, const ConvProblem *p, const Result *results, int count) {
    json_t *axes = json_array(), *rows = json_array();
    for (int i = 0; i < p->spatial; i++)
        json_array_append_new(axes, json_pack("{sI sI sI sI sI sI}", "in", (json_int_t)p->in[i], "out",
                                              (json_int_t)p->out[i], "kernel", (json_int_t)p->taps[i].size, "stride",
                                              (json_int_t)p->taps[i].stride, "dilation",
                                              (json_int_t)p->taps[i].dilation, "pad", (json_int_t)p->taps[i].pad));
    for (const Result *r = results; r < results + count; r++)
        json_array_append_new(
            rows, r->declined ? json_pack("{ss ss}", "solver", r->solver, "declined", r->declined)
                              : json_pack("{ss sb sf sf sI sI so?}", "solver", r->solver, "chosen", r->chosen, "ms",
                                          r->seconds * 1e3, "gflops", gflops(p, r->seconds), "workspace_bytes",
                                          (json_int_t)r->workspace, "weight_bytes", (json_int_t)r->packed, "error",
                                          r->verified ? json_real(r->error) : NULL));
    json_t *line = json_pack(
        "{so? ss ss ss ss sb sI sI sI sI so so}", "name", json_string(p->name), "descriptor", descriptor_of(pool, p),
        "direction", direction_names[p->direction], "dtype", dtypes[p->dtype[CONV_X]].name, "layout", layout_name(p),
        "transposed", p->transposed, "batch", (json_int_t)p->batch, "groups", (json_int_t)p->groups, "in_channels",
        (json_int_t)p->in_channels, "out_channels", (json_int_t)p->out_channels, "axes", axes, "solvers", rows);
    if (!line) fail(pool, SNUG_NO_MEMORY, "out of memory");
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    json_decref(line);
    putchar('\n');
}
