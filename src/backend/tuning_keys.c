#include "backend/tuning_keys.h"

#include <ctype.h>
#include <stdio.h>

const char *const direction_names[] = {"forward", "backward-data", "backward-weights"};

/* x86 states a name, and Arm a part number. */
static const char *processor_model(Pool *pool) {
    char line[256], model[sizeof line] = "unknown";
    FILE *file = fopen("/proc/cpuinfo", "re");
    while (file && fgets(line, sizeof line, file))
        if (sscanf(line, "model name : %[^\n]", model) == 1 || sscanf(line, "CPU part : %[^\n]", model) == 1) break;
    if (file) fclose(file);
    for (char *at = model; *at; at++)
        if (!isascii(*at)) *at = '?';
    return pool_text(pool, model);
}

const char *machine_key(Pool *pool, const Cpu *cpu) {
    return pool_printf(pool, "%s, %s, %d threads", processor_model(pool), cpu->kernels->name, cpu->machine.threads);
}

/* Axes that are not row-major show as strides. */
static const char *operand_text(Pool *pool, const Node *x) {
    const char *strides =
        is_dense(&x->shape, &x->strides) ? "" : pool_printf(pool, "/%s", shape_text(pool, &x->strides));
    return pool_printf(pool, "%s%s %s%s", x->constant ? "const " : "", dtypes[x->dtype].name,
                       shape_text(pool, &x->shape), strides);
}

static const char *geometry_text(Pool *pool, const Node *conv) {
    const char *text =
        pool_printf(pool, "%s g%lld", direction_names[conv->conv.direction], (long long)conv->conv.groups);
    for (const Taps *t = conv->conv.taps; t < conv->conv.taps + (conv->shape.rank - 2); t++)
        text = pool_printf(pool, "%s k%llds%lldd%lldp%lld", text, (long long)t->size, (long long)t->stride,
                           (long long)t->dilation, (long long)t->pad);
    return text;
}

const char *problem_key(Pool *pool, const Node *step, const char *machine) {
    const char *key =
        pool_printf(pool, "%s | %s", machine, step->prim == PRIM_CONV ? geometry_text(pool, step) : "matmul");
    for (int i = 0; i < step->n_in; i++) key = pool_printf(pool, "%s, %s", key, operand_text(pool, step->in[i]));
    key = pool_printf(pool, "%s -> %s", key, operand_text(pool, step));
    for (int i = 0; i < step->expr.count; i++)
        key = pool_printf(pool, "%s%s%d", key, i ? "." : ", epilogue ", step->expr.instrs[i].op);
    return key;
}

const char *candidate_name(Pool *pool, Candidate c) {
    return c.solver->variants > 1 ? pool_printf(pool, "%s:%d", c.solver->name, c.variant) : c.solver->name;
}

const char *candidate_key(Pool *pool, Candidate c) {
    return pool_printf(pool, "%s r%d", candidate_name(pool, c), c.solver->revision);
}
