/* From the user's graph to a verified plan. */
#pragma once

#include "backend/choose.h"
#include "graph/model.h"
#include "graph/plan.h"

/* Makes the primitives to compile. Meeting a limit may take several tries, each from a fresh graph. */
typedef struct {
    Graph *(*make)(Pool *pool, const void *context);
    const void *context;
    bool is_being_tuned; /* steps get their keys, but stored timings are not read */
    Choices choices;     /* of a saved program, which stand if they still meet the limits */
} Source;

Source model_source(const Model *model);

/* Beside a GPU, it computes the constants, on one thread. */
const Cpu *cpu_for(Pool *pool, const snug_options *options);

/* `tuning` may be NULL. */
Preferences preferences_of(Pool *pool, const snug_options *options, const TuningDb *tuning);

/* The graph as it is after the named pass. */
Graph *lower(Pool *pool, Source source, const Preferences *preferences, const char *last_pass);

/* The same for a name that a user gave. */
Graph *lower_until(Pool *pool, Source source, const snug_options *options, const char *last_pass);

/* `gpu`, unless it is NULL, gets the one that the plan is for, or NULL. */
const Plan *make_plan(Pool *pool, Source source, const snug_options *options, const Gpu **gpu);
