/* One OpenMP region per run. Each thread takes its lanes of a phase and then waits for the others. */
#include "backend/execute.h"

#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "backend/solver.h"
#include "base/fork.h"
#include "base/guest.h"
#include "base/units.h"

typedef struct {
    _Alignas(SNUG_ALIGNMENT) atomic_llong arrivals;
    _Alignas(SNUG_ALIGNMENT) const Node *_Atomic faulty;
    const Execution *execution;
} Team;

static char *address_of(const Execution *x, int id) {
    const Buffer *buffer = &x->plan->buffers[id];
    switch (buffer->class) {
    case BUFFER_INPUT: return (char *)x->inputs[buffer->port];
    case BUFFER_OUTPUT: return x->outputs[buffer->port];
    case BUFFER_LITERAL: return (char *)buffer->holds->data;
    case BUFFER_PERSISTENT: return x->persistent[id];
    default: return buffer->size ? x->arena + buffer->offset : NULL;
    }
}

static void run_fill(Team *team, const Fill *fill) {
    const Node *node = fill->node;
    Tensor tensors[MAX_OPERANDS + 1];
    for (int i = 0; i <= node->n_in; i++) {
        const Node *value = i < node->n_in ? node->in[i] : node;
        tensors[i] = (Tensor){address_of(team->execution, fill->places[i].buffer), fill->places[i].offset,
                              value->strides.dim, value->dtype};
    }
    char *scratch = address_of(team->execution, fill->scratch.buffer);
    Job job = {node, &fill->box, tensors, tensors + node->n_in, scratch ? scratch + fill->scratch.offset : NULL};
    if (!node->offer->run(&job)) team->faulty = node;
}

static void run_task(Team *team, const Task *task) {
    if (task->slides) {
        char *window = address_of(team->execution, task->slide.buffer);
        memmove(window + task->slide.to, window + task->slide.from, task->slide.bytes);
    } else {
        run_fill(team, &task->fill);
    }
}

/* Spins, since the wait is usually shorter than a system call, but not for long: a thread may have lost its core. */
static void wait_for_team(Team *team, int64_t arrivals) {
    enum { SPINS = 2000 };
    atomic_fetch_add_explicit(&team->arrivals, 1, memory_order_release);
    for (int64_t spins = 0; atomic_load_explicit(&team->arrivals, memory_order_acquire) < arrivals; spins++) {
        if (spins > SPINS) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

/* Thread 0 keeps the clock. A wait is charged to the step before it, and a slide to the step that it makes room for. */
typedef struct {
    double *seconds, since;
    int step;
} Stopwatch;

static void lap(Stopwatch *watch, const Task *task) {
    if (!watch->seconds || (task && task->slides)) return;
    double now = seconds_now();
    if (task) watch->step = task->fill.node->id;
    watch->seconds[watch->step] += now - watch->since;
    watch->since = now;
}

static void run_thread(Team *team, const Block *block, int thread, int threads) {
    const Execution *x = team->execution;
    FloatState callers = own_floats(x->flushes);
    Stopwatch watch = {thread ? NULL : x->seconds, x->seconds ? seconds_now() : 0};
    int64_t arrivals = 0;
    int lanes_before = 0;
    for (const Stage *stage = block->stages; stage && stage < block->stages + block->n_stages; stage++) {
        for (const Phase *phase = stage->phases; phase < stage->phases + stage->n_phases; phase++) {
            if (threads > 1 && lanes_before && max64(lanes_before, phase->n_lanes) > 1) {
                wait_for_team(team, arrivals += threads);
                lap(&watch, NULL);
            }
            lanes_before = phase->n_lanes;
            for (int lane = thread; lane < phase->n_lanes; lane += threads) {
                for (int i = 0; i < phase->lanes[lane].n_tasks; i++) {
                    run_task(team, &phase->lanes[lane].tasks[i]);
                    lap(&watch, &phase->lanes[lane].tasks[i]);
                }
            }
            if (x->after_phase && !thread) x->after_phase(x->context, phase);
        }
    }
    restore_floats(&callers);
}

const Node *execute_block(const Execution *execution, const Block *block) {
    Team team = {.execution = execution};
    if (block->threads > 1 && may_use_threads()) {
#pragma omp parallel num_threads(block->threads)
        run_thread(&team, block, omp_get_thread_num(), omp_get_num_threads());
    } else {
        run_thread(&team, block, 0, 1);
    }
    return team.faulty;
}
