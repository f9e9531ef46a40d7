/* Each step's time beside the least that it could take. */
#include <math.h>
#include <stdlib.h>

#include "api/program.h"
#include "backend/cpu.h"
#include "backend/edge_guard.h"
#include "base/units.h"

static double winograd_share(const Node *step) {
    double share = 1;
    for (int i = (int)max64(step->shape.rank - 4, 0);
         step->prim == PRIM_CONV && step->conv.groups == 1 && i < step->shape.rank - 2; i++) {
        Taps taps = step->conv.taps[i];
        if (taps.size == 3 && taps.stride == 1 && taps.dilation == 1) share *= 6.0 / (4 * 3);
    }
    return share;
}

static StepProfile profile_of(const Cpu *cpu, const Node *step, double seconds) {
    double weights = 0, products = is_edge_guard(step) ? 0 : products_of(step), threads = cpu->machine.threads;
    for (int i = 0; i < step->n_in; i++) {
        const Node *x = step->in[i]->prim == PRIM_PACK ? step->in[i]->in[0] : step->in[i];
        if (x->constant && step->prim != PRIM_GATHER) weights += (double)node_bytes(viewed(x));
    }
    double arithmetic = CYCLE * products * winograd_share(step) / (2 * cpu->kernels->lanes);
    return (StepProfile){seconds, fmax(arithmetic, weights / cpu->machine.memory_bandwidth) / threads, 2 * products};
}

snug_status profile_program(const snug_program *program, const void *const *inputs, void *const *outputs,
                            StepProfile *by_node_id, snug_error *error) {
    enum { FEWEST_RUNS = 3, MOST_RUNS = 101 };
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    const Graph *g = program->plan->graph;
    const Cpu *cpu = cpu_for(pool, &program->options);
    double *runs[MOST_RUNS], samples[MOST_RUNS], deadline = seconds_now() + 1;
    int count = 0;
    snug_status status = SNUG_OK;
    for (; !status && count < MOST_RUNS && (count < FEWEST_RUNS || seconds_now() < deadline); count++)
        status = execute_timed(program, inputs, outputs, NULL, runs[count] = NEW(pool, double, g->n_nodes), error);
    EACH_NODE (node, g) {
        if (!is_step(node) || node->constant) continue;
        for (int i = 0; i < count; i++) samples[i] = runs[i][node->id];
        qsort(samples, count, sizeof *samples, compare_doubles);
        by_node_id[node->id] = profile_of(cpu, node, samples[count / 2]);
        if (program->gpu) by_node_id[node->id].floor_seconds = 0;
    }
    pool_free(pool);
    return status;
}
