/* What the builders check of their operands. */
#pragma once

#include "graph/builders.h"

#define INPUTS(...) .in = (Value[]){__VA_ARGS__}, .n_in = COUNT(((Value[]){__VA_ARGS__}))
#define CORE(...) INPUTS(__VA_ARGS__), .n_core = COUNT(((Value[]){__VA_ARGS__}))

#define REQUIRE(g, condition, ...) ((condition) ? (void)0 : fail((g)->pool, SNUG_INVALID, __VA_ARGS__))

static inline const char *shape_of(Graph *g, const Node *x) { return shape_text(g->pool, &x->shape); }

static inline void check_axis(Graph *g, const Node *x, int axis) {
    REQUIRE(g, axis >= 0 && axis < x->shape.rank, "shape %s has no axis %d", shape_of(g, x), axis);
}

static inline void check_same_type(Graph *g, const Node *a, const Node *b) {
    REQUIRE(g, a->dtype == b->dtype, "operands have different types, %s and %s", dtypes[a->dtype].name,
            dtypes[b->dtype].name);
}

/* x with leading axes of extent 1. */
Value with_rank(Graph *g, Value x, int rank);
