/* Binding and executing, after checking the caller's pointers. */
#include "api/program.h"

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

snug_status execute_timed(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                          double *seconds, snug_error *error) {
    if (check_runnable(program, error)) return SNUG_INVALID;
    if (!program->is_bound)
        return report(error, SNUG_INVALID, "the program has constant inputs, and needs snug_bind first");
    if (arena && program->options.unaligned_arena) arena = (char *)arena + -(uintptr_t)arena % SNUG_ALIGNMENT;
    Execution execution = {program->plan,
                           inputs,
                           outputs,
                           program->addresses,
                           arena ? arena : program->arena,
                           seconds,
                           .flushes = program->options.flush_subnormals};
    if (!execution.arena && program->plan->main.arena_bytes)
        return report(error, SNUG_INVALID, "the program was compiled for the caller's arena, but that is NULL");
    if ((uintptr_t)arena % SNUG_ALIGNMENT)
        return report(error, SNUG_INVALID, "the arena is not aligned to %d bytes, and unaligned_arena is not set",
                      SNUG_ALIGNMENT);
    if (check_ports(&execution, error) || check_overlaps(&execution, program->extents, error)) return SNUG_INVALID;

    if (!arena) pthread_mutex_lock(program->arena_lock);
    const Node *faulty = execute_block(&execution, &program->plan->main);
    if (!arena) pthread_mutex_unlock(program->arena_lock);
    return faulty ? report(error, SNUG_INVALID, "%s: %s", origin_of(faulty), fault_of(faulty)) : SNUG_OK;
}

snug_status snug_execute(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                         snug_error *error) {
    return execute_timed(program, inputs, outputs, arena, NULL, error);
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
    char *arena = allocate_block(temporary, &program->options.allocator, stages->arena_bytes);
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
