/* Tuning runs the whole program once per candidate, forced on every step that it accepts. So each step is timed where
 * it stands: with its weights as cold as they will be, and with the copies and packs that its solver adds. */
#include <math.h>

#include "api/program.h"
#include "backend/edge_guard.h"
#include "backend/tuning_keys.h"
#include "base/guest.h"
#include "base/units.h"

/* The steps of one program that share a key. */
typedef struct {
    snug_tuned_step step;
    Candidate untuned;
    bool is_taken;     /* by the candidate on trial */
    double sum, least; /* of all the steps, in this run and in the candidate's best */
    UT_hash_handle hh;
} Record;

typedef struct {
    Pool *pool;
    Source source;
    const void *const *inputs;
    TuningDb *db;
    Record *records;
} Tuning;

static Record *find_record(const Tuning *t, const Node *node) {
    Record *record = NULL;
    if (node->problem && !node->constant) HASH_FIND_STR(t->records, node->problem, record);
    return record;
}

static void list_records(Tuning *t, const Graph *g) {
    Pool *pool = t->pool;
    EACH_NODE (node, g) {
        if (!is_tunable(node->prim, g->is_for_gpu) || node->constant || is_edge_guard(node)) continue;
        Record *record = find_record(t, node);
        if (!record) {
            record = NEW(pool, Record, 1);
            record->step = (snug_tuned_step){node->origin ? node->origin : "", node->problem, .best_seconds = INFINITY};
            record->untuned.on_gpu = g->is_for_gpu;
            while (next_candidate(&record->untuned) && !is_offer_of(node->offer, record->untuned)) continue;
            record->step.untuned_solver = candidate_name(pool, record->untuned);
            HASH_ADD_KEYPTR(hh, t->records, node->problem, strlen(node->problem), record);
        }
        record->step.count++;
    }
}

static bool mark_taken(const Tuning *t, const Graph *g, Candidate candidate) {
    bool any = false;
    for (Record *r = t->records; r; r = r->hh.next) r->is_taken = false, r->least = INFINITY;
    EACH_NODE (node, g) {
        Record *record = is_tunable(node->prim, g->is_for_gpu) ? find_record(t, node) : NULL;
        if (record && is_offer_of(node->offer, candidate)) any = record->is_taken = true;
    }
    return any;
}

static void time_steps(Pool *pool, const Tuning *t, snug_program *program) {
    enum { FEWEST_RUNS = 3, MOST_RUNS = 200 };
    const Graph *g = program->plan->graph;
    const void *const *inputs = t->inputs ? t->inputs : (const void *const *)zeroed_ports(pool, g->inputs, g->n_inputs);
    void **outputs = zeroed_ports(pool, g->outputs, g->n_outputs);
    if (program->has_constant_inputs) bind_constants(pool, program, inputs);
    double *seconds = NEW(pool, double, g->n_nodes), deadline = seconds_now() + (program->gpu ? 0 : 0.2);
    for (int run = 0; run < MOST_RUNS && (run < FEWEST_RUNS || seconds_now() < deadline); run++) {
        snug_error error;
        memset(seconds, 0, g->n_nodes * sizeof *seconds);
        check(pool, execute_timed(program, inputs, outputs, NULL, seconds, &error), &error);
        for (Record *r = t->records; r; r = r->hh.next) r->sum = 0;
        EACH_NODE (node, g)
            if (find_record(t, node)) find_record(t, node)->sum += seconds[node->id];
        for (Record *r = t->records; r; r = r->hh.next) r->least = fmin(r->least, r->sum);
    }
}

static void try_candidate(Tuning *t, snug_options options, Candidate candidate) {
    Pool *pool = pool_child(t->pool);
    options.solver = candidate_name(t->pool, candidate);
    options.plan_only = true;
    if (mark_taken(t, compile_in_pool(pool, t->source, options)->plan->graph, candidate)) {
        options.plan_only = false;
        time_steps(pool, t, compile_in_pool(pool, t->source, options));
    }
    pool_free(pool);
    for (Record *r = t->records; r; r = r->hh.next) {
        if (!r->is_taken) continue;
        double seconds = r->least / r->step.count;
        record_seconds(t->db, r->step.problem, candidate_key(t->pool, candidate), seconds);
        if (!strcmp(options.solver, r->step.untuned_solver)) r->step.untuned_seconds = seconds;
        if (seconds >= r->step.best_seconds) continue;
        r->step.best_seconds = seconds;
        r->step.best_solver = options.solver;
    }
}

void tune_source(Pool *pool, Source source, snug_options options, const void *const *inputs,
                 const snug_tuning_observer *observer) {
    source.is_being_tuned = true;
    Tuning t = {pool, source, inputs, open_tuning_db(pool)};
    /* A candidate is timed whatever memory it takes: compilation weighs the two. */
    options.arena_limit = options.memory_limit = 0;
    options.solver = NULL;
    options.caller_arena = false;
    options.plan_only = true;
    list_records(&t, compile_in_pool(pool, source, options)->plan->graph);
    size_t done = 0, total = 0;
    const Candidate start = {.on_gpu = options.device != SNUG_CPU};
    for (Candidate c = start; next_candidate(&c);) total += is_tunable(c.solver->prim, c.on_gpu);
    for (Candidate c = start; t.records && next_candidate(&c);) {
        if (!is_tunable(c.solver->prim, c.on_gpu)) continue;
        if (observer->progress) observer->progress(observer->context, candidate_name(pool, c), done++, total);
        try_candidate(&t, options, c);
    }
    save_tuning_db(t.db);
    for (const Record *r = t.records; r && observer->result; r = r->hh.next)
        if (r->step.best_solver) observer->result(observer->context, &r->step);
    if (t.db->warning && observer->warning) observer->warning(observer->context, t.db->warning);
}

snug_status snug_tune(const snug_graph *graph, const snug_options *options, const void *const *inputs,
                      const snug_tuning_observer *observer, snug_error *error) {
    AS_GUEST;
    if (!graph) return report(error, SNUG_INVALID, "snug_tune needs a graph");
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    tune_source(pool, model_source(graph), options_for(graph, options), inputs,
                observer ? observer : &(snug_tuning_observer){0});
    pool_free(pool);
    return SNUG_OK;
}
