/* Shows plans and graphs to people and to tools: see docs/dump.md. No weight is read. */
#pragma once

#include <stdio.h>

#include "graph/model.h"
#include "graph/plan.h"

typedef struct {
    int64_t arena_bytes;
    double seconds;
} Tradeoff;

/* A plan, with what only other plans or a run can tell about it. */
typedef struct {
    const Plan *plan;
    const char *title;
    int64_t refcount_bytes, no_reuse_bytes;
    const Tradeoff *tradeoffs; /* by rising size and falling time */
    int n_tradeoffs;
    const double *measured; /* seconds by node id, or NULL */
} Report;

void dump_text(Pool *pool, FILE *out, const Report *report);
void dump_json(Pool *pool, FILE *out, const Report *report);
void dump_csv(Pool *pool, FILE *out, const Report *report);
void dump_dot(Pool *pool, FILE *out, const Report *report);
void dump_html(Pool *pool, FILE *out, const Report *report);

/* Says where the tensor of that name lives, and why. `model` may be NULL. */
void explain_tensor(Pool *pool, FILE *out, const Plan *plan, const Model *model, const char *name);

void dump_graph_text(Pool *pool, FILE *out, const Graph *g);
void dump_graph_json(Pool *pool, FILE *out, const Graph *g);
void dump_graph_dot(Pool *pool, FILE *out, const Graph *g);
