/* Binding and executing, after checking the caller's pointers. */
#include "api/program.h"
#include "base/units.h"

static const char *origin_of(const Node *step) { return step->origin ? step->origin : prim_name(step->prim); }
static const char *fault_of(const Node *step) {
    return step->along.fault ? step->along.fault : "an index is out of range";
}

static snug_status check_pointer(const Port *port, const void *data, const char *role, snug_error *error) {
    if (!port->bytes) return SNUG_OK;
    if (!data) return report(error, SNUG_INVALID, "%s '%s' is NULL", role, port->tensor.name);
    if ((uintptr_t)data & (bytes_of(port->tensor.dtype, 1) - 1))
        return report(error, SNUG_INVALID, "%s '%s' is not aligned for %s", role, port->tensor.name,
                      dtypes[port->tensor.dtype].name);
    return SNUG_OK;
}

static snug_status check_ports(const Execution *x, snug_error *error) {
    const Graph *g = x->plan->graph;
    if ((g->n_inputs && !x->inputs) || (g->n_outputs && !x->outputs))
        return report(error, SNUG_INVALID, "the list of inputs or outputs is NULL");
    for (int i = 0; i < g->n_inputs; i++)
        if (!g->inputs[i].tensor.constant && check_pointer(&g->inputs[i], x->inputs[i], "input", error))
            return SNUG_INVALID;
    for (int i = 0; i < g->n_outputs; i++)
        if (check_pointer(&g->outputs[i], x->outputs[i], "output", error)) return SNUG_INVALID;
    return SNUG_OK;
}

static snug_status check_runnable(const snug_program *program, snug_error *error) {
    if (!program) return report(error, SNUG_INVALID, "the program is NULL");
    return program->options.plan_only ? report(error, SNUG_INVALID, "the program was compiled as a plan only")
                                      : SNUG_OK;
}

static snug_status report_run(const Node *faulty, snug_error *error) {
    return faulty ? report(error, SNUG_INVALID, "%s: %s", origin_of(faulty), fault_of(faulty)) : SNUG_OK;
}

static snug_status run_on_gpu(const snug_program *program, const RunRequest *run, void *stream, snug_error *error) {
    const Node *faulty;
    const char *failure = program->gpu->run(program->on_gpu, run, stream, &faulty);
    return failure ? report(error, SNUG_INTERNAL, "CUDA cannot run the program: %s", failure)
                   : report_run(faulty, error);
}

static snug_status run_on_cpu(const snug_program *program, const Execution *execution, double *seconds,
                              snug_error *error) {
    bool takes_turns = program->arena && execution->arena == program->arena;
    double start = seconds ? seconds_now() : 0;
    if (takes_turns) pthread_mutex_lock(program->arena_lock);
    const Node *faulty = execute_block(execution, &program->plan->main);
    if (takes_turns) pthread_mutex_unlock(program->arena_lock);
    if (seconds) *seconds = seconds_now() - start;
    return report_run(faulty, error);
}

static snug_status execute(const snug_program *program, RunRequest run, void *stream, snug_error *error) {
    if (check_runnable(program, error)) return SNUG_INVALID;
    if (!program->is_bound)
        return report(error, SNUG_INVALID, "the program has constant inputs, and needs snug_bind first");
    if (run.arena && program->options.unaligned_arena)
        run.arena = (char *)run.arena + -(uintptr_t)run.arena % SNUG_ALIGNMENT;
    if (!run.arena && program->options.caller_arena && program->plan->main.arena_bytes)
        return report(error, SNUG_INVALID, "the program was compiled for the caller's arena, but that is NULL");
    if ((uintptr_t)run.arena % SNUG_ALIGNMENT)
        return report(error, SNUG_INVALID, "the arena is not aligned to %d bytes, and unaligned_arena is not set",
                      SNUG_ALIGNMENT);
    Execution execution = {program->plan,
                           run.inputs,
                           run.outputs,
                           program->addresses,
                           run.arena ? run.arena : program->arena,
                           run.step_seconds,
                           .flushes = program->options.flush_subnormals};
    if (check_ports(&execution, error) || check_overlaps(&execution, program->extents, error)) return SNUG_INVALID;
    return program->gpu ? run_on_gpu(program, &run, stream, error)
                        : run_on_cpu(program, &execution, run.seconds, error);
}

snug_status execute_timed(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                          double *seconds, snug_error *error) {
    return execute(program, (RunRequest){inputs, outputs, arena, .waits = true, .step_seconds = seconds}, NULL, error);
}

snug_status time_execution(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                           double *seconds, snug_error *error) {
    return execute(program, (RunRequest){inputs, outputs, arena, .waits = true, .seconds = seconds}, NULL, error);
}

snug_status snug_execute(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                         snug_error *error) {
    return execute(program, (RunRequest){inputs, outputs, arena, .waits = true}, NULL, error);
}

snug_status snug_enqueue(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                         void *stream, snug_error *error) {
    return execute(program, (RunRequest){inputs, outputs, arena}, stream, error);
}

snug_status snug_wait(const snug_program *program, void *stream, snug_error *error) {
    if (check_runnable(program, error)) return SNUG_INVALID;
    return program->gpu ? run_on_gpu(program, NULL, stream, error) : SNUG_OK;
}

typedef struct {
    const Model *model;
    int64_t packed; /* bytes, since the files' pages last went */
} Loading;

static void release_sources(void *context, const Phase *phase) {
    enum { ENOUGH = 2 << 20 };
    Loading *loading = context;
    for (int i = 0; i < phase->n_lanes; i++) {
        const Fill *fill = &phase->lanes[i].tasks->fill;
        loading->packed += bytes_of(fill->node->dtype, box_volume(&fill->box));
    }
    if (loading->packed < ENOUGH) return;
    loading->packed = 0;
    for (int i = 0; i < loading->model->n_files; i++) release_pages(&loading->model->files[i]);
}

void run_constants(Pool *pool, snug_program *program, const Block *stages, const void *const *inputs,
                   const Model *model) {
    const Plan *plan = program->plan;
    Pool *temporary = pool_child(pool);
    char *arena = allocate_block(temporary, program->gpu ? &(snug_allocator){0} : &program->options.allocator,
                                 stages->arena_bytes);
    Execution execution = {plan,
                           inputs,
                           NULL,
                           program->addresses,
                           arena,
                           .after_phase = model ? release_sources : NULL,
                           &(Loading){model}};
    const Node *faulty = execute_block(&execution, stages);
    pool_free(temporary);
    program->is_bound = !faulty;
    if (faulty) fail(pool, SNUG_INVALID, "%s: %s", origin_of(faulty), fault_of(faulty));
}

/* The constant inputs may be on the GPU. */
static const void *const *inputs_on_host(Pool *pool, const snug_program *program, const void *const *inputs) {
    const Graph *g = program->plan->graph;
    void **copies = NEW(pool, void *, g->n_inputs);
    for (int i = 0; i < g->n_inputs; i++) {
        if (!g->inputs[i].tensor.constant || !g->inputs[i].bytes) continue;
        copies[i] = allocate_block(pool, &(snug_allocator){0}, g->inputs[i].bytes);
        program->gpu->copy(pool, program->gpu, copies[i], inputs[i], g->inputs[i].bytes);
    }
    return (const void *const *)copies;
}

void bind_constants(Pool *pool, snug_program *program, const void *const *inputs) {
    const Plan *plan = program->plan;
    if (!program->gpu) {
        run_constants(pool, program, &plan->constants, inputs, NULL);
        return;
    }
    Pool *host = pool_child(pool);
    snug_program twin = *program;
    program->is_bound = false;
    set_persistent(&twin, allocate_block(host, &(snug_allocator){0}, plan->persistent_bytes));
    run_constants(host, &twin, &plan->constants, inputs_on_host(host, program, inputs), NULL);
    program->gpu->copy(host, program->gpu, program->persistent, twin.persistent, plan->persistent_bytes);
    program->is_bound = true;
    pool_free(host);
}

snug_status snug_bind(snug_program *program, const void *const *inputs, snug_error *error) {
    if (check_runnable(program, error)) return SNUG_INVALID;
    if (!program->has_constant_inputs) return SNUG_OK;
    const Graph *g = program->plan->graph;
    for (int i = 0; i < g->n_inputs; i++)
        if (g->inputs[i].tensor.constant && check_pointer(&g->inputs[i], inputs ? inputs[i] : NULL, "constant", error))
            return SNUG_INVALID;
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    bind_constants(pool, program, inputs);
    pool_free(pool);
    return SNUG_OK;
}
