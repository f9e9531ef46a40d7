#include "passes/match.h"

Value beside(const Node *node, Opcode op, double wanted) {
    for (int i = op == OP_DIV; i < 2 && is_op(node, op); i++) {
        Number value;
        if (is_scalar(node->in[i], &value) && fabs(as_double(node->dtype, value) / wanted - 1) < 1e-6)
            return same_extents(node, node->in[1 - i]) ? node->in[1 - i] : NULL;
    }
    return NULL;
}

Value before_widening(Graph *g, Value x) {
    enum { MOST_VIEWS = 6 };
    const Node *views[MOST_VIEWS];
    int count = 0;
    Value source = x;
    for (; count < MOST_VIEWS && is_view(source); source = source->in[0]) views[count++] = source;
    if (!is_op(source, OP_CAST) || source->dtype != SNUG_F32) return x;
    source = source->in[0];
    if (!is_half_float(source->dtype)) return x;
    while (count) source = same_view(g, views[--count], source);
    return source;
}

void narrow_both(Graph *g, Value pair[2]) {
    Value a = before_widening(g, pair[0]), b = before_widening(g, pair[1]);
    if (a->dtype == b->dtype) pair[0] = a, pair[1] = b;
}

/* Long lists keep their ends, so that naming a chain of any length takes linear time. */
const char *joined_origins(Pool *pool, const char *first, const char *then) {
    enum { LONG = 200 };
    if (!first || !then) return first ? first : then;
    size_t a = strlen(first), b = strlen(then);
    if (a >= b && !strcmp(first + a - b, then)) return first;
    const char *cut = a > LONG ? strstr(first, " + ") : NULL;
    return cut ? pool_printf(pool, "%.*s + ... + %s", (int)(cut - first), first, then)
               : pool_printf(pool, "%s + %s", first, then);
}
