/* (w x) s and (w s) x agree unless w s overflows: infinite weights of both signs then sum to NaN. */
#include "graph/reference.h"
#include "passes/match.h"

#define LARGEST_SCALE 0x1p64

/* A gather along an axis of extent 1 passes the scale on, or fails the binding where its index is not 0. */
static Value checked_when_bound(Graph *g, Value scale) {
    Value is_huge = less(g, scalar_like(g, scale, LARGEST_SCALE), unary(g, OP_ABS, scale));
    Value in[] = {scale, cast(g, is_huge, SNUG_S32)};
    const char *fault = "a scale is infinite or nearly so, and cannot be folded into weights; give its value with the "
                        "graph, or compile with `exact`";
    return add_node(g, (Node){PRIM_GATHER, scale->dtype, scale->shape, .in = in, .n_in = 2, .n_core = 2,
                              .along = {.fault = fault}});
}

Value foldable_scale(Graph *g, Value scale) {
    const void *values = evaluate(g, scale);
    if (!values) return g->is_exact ? NULL : checked_when_bound(g, scale);
    for (int64_t i = 0; i < last_extent(scale); i++)
        if (fabs(load_number(scale->dtype, values, i).f) > LARGEST_SCALE) return NULL;
    return scale;
}
