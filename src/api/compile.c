/* Making a program, and what can be asked of it. */
#include "api/program.h"
#include "base/fork.h"
#include "base/guest.h"
#include "base/units.h"

snug_status snug_parse_size(const char *text, int64_t *bytes, snug_error *error) {
    if (!text || !bytes) return report(error, SNUG_INVALID, "snug_parse_size needs a text and a place for the size");
    AS_GUEST;
    if (parse_size(text, bytes)) return SNUG_OK;
    return report(error, SNUG_INVALID, "'%s' is not a size such as 4096, 512KiB or 1.5MiB", text);
}

static const char *own_text(Pool *pool, const char *text) { return text ? pool_text(pool, text) : NULL; }

/* A later snug_bind runs the constant block again, when the graph may be gone. */
static void keep_literals(const Graph *g) {
    EACH_NODE (node, g)
        if (node->prim == PRIM_CONSTANT) node->data = pool_copy(g->pool, node->data, node_bytes(node), 1);
}

void set_persistent(snug_program *program, char *block) {
    program->persistent = block;
    for (int i = 0; i < program->plan->n_buffers; i++) {
        const Buffer *buffer = &program->plan->buffers[i];
        if (buffer->class == BUFFER_PERSISTENT && buffer->size) program->addresses[i] = block + buffer->offset;
    }
}

static void bind_or_keep(Pool *pool, snug_program *program) {
    if (program->has_constant_inputs)
        keep_literals(program->plan->graph);
    else
        bind_constants(pool, program, NULL);
}

/* A program that can be bound again shares nothing, so that binding it changes no other. */
static void fill_persistent(Pool *pool, snug_program *program, const Model *model) {
    if (model && model->saved && adopt_saved(program, model)) return;
    if (model && !program->has_constant_inputs) {
        share_constants(program, model);
        return;
    }
    set_persistent(program, allocate_block(pool, &program->options.allocator, program->plan->persistent_bytes));
    bind_or_keep(pool, program);
}

static void load_on_cpu(Pool *pool, snug_program *program, const Model *model) {
    const Plan *plan = program->plan;
    require_memory(
        pool, checked_add(pool, plan->persistent_bytes, max64(plan->main.arena_bytes, plan->constants.arena_bytes)));
    fill_persistent(pool, program, model);
    if (!program->options.caller_arena)
        program->arena = allocate_block(pool, &program->options.allocator, plan->main.arena_bytes);
}

/* A file holds no packed weights for a GPU, so adopting it only checks the others. */
static void load_on_gpu(Pool *pool, snug_program *program, const Model *model) {
    if (model && model->saved) adopt_saved(program, model);
    program->on_gpu = program->gpu->load(pool, program->gpu, program->plan, (void **)&program->persistent);
    bind_or_keep(pool, program);
}

static snug_program *build(Pool *pool, Source source, const Model *model, const snug_options *options) {
    if (model && model->saved) source.choices = saved_choices(pool, model->saved, options);
    snug_program *program = NEW(pool, snug_program, 1);
    *program = (snug_program){pool, *options, .arena_lock = new_lock(pool)};
    program->plan = make_plan(pool, source, options, &program->gpu);
    program->options.solver = own_text(pool, options->solver);
    program->options.isa = own_text(pool, options->isa);
    const Graph *g = program->plan->graph;
    for (int i = 0; i < g->n_inputs; i++) program->has_constant_inputs |= g->inputs[i].tensor.constant;
    if (options->plan_only) return program;

    program->extents = room_for_extents(pool, g);
    program->addresses = NEW(pool, char *, program->plan->n_buffers);
    (program->gpu ? load_on_gpu : load_on_cpu)(pool, program, model);
    return program;
}

snug_status compile_source(Source source, const Model *model, const snug_options *options, snug_program **program,
                           snug_error *error) {
    AS_GUEST;
    *program = NULL;
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    *program = build(pool, source, model, options ? options : &(snug_options){0});
    return SNUG_OK;
}

snug_program *compile_in_pool(Pool *pool, Source source, snug_options options) {
    snug_program *program;
    snug_error error;
    snug_status status = compile_source(source, NULL, &options, &program, &error);
    check(pool, status, &error);
    pool_defer(pool, free_program, program);
    return program;
}

snug_status snug_compile(const snug_graph *graph, const snug_options *options, snug_program **program,
                         snug_error *error) {
    if (program) *program = NULL;
    if (!graph || !program)
        return report(error, SNUG_INVALID, "snug_compile needs a graph and a place for the program");
    snug_options chosen = options_for(graph, options);
    return compile_source(model_source(graph), graph, &chosen, program, error);
}

void snug_program_free(snug_program *program) {
    if (program) pool_free(program->pool);
}

const char *snug_program_warning(const snug_program *program) { return program->plan->warning; }

bool snug_checks_indices(const snug_program *program) { return checks_indices(program->plan->graph); }

size_t snug_input_count(const snug_program *program) { return program->plan->graph->n_inputs; }
size_t snug_output_count(const snug_program *program) { return program->plan->graph->n_outputs; }
size_t snug_persistent_bytes(const snug_program *program) { return program->plan->persistent_bytes; }
size_t snug_shared_bytes(const snug_program *program) { return program->shared_bytes; }

size_t snug_arena_bytes(const snug_program *program) {
    int64_t bytes = program->plan->main.arena_bytes;
    return bytes && program->options.unaligned_arena ? bytes + SNUG_ALIGNMENT - 1 : bytes;
}

const snug_tensor *snug_input(const snug_program *program, size_t index) {
    return index < snug_input_count(program) ? &program->plan->graph->inputs[index].tensor : NULL;
}

const snug_tensor *snug_output(const snug_program *program, size_t index) {
    return index < snug_output_count(program) ? &program->plan->graph->outputs[index].tensor : NULL;
}

size_t snug_tensor_bytes(const snug_tensor *tensor) {
    Shape shape = shape_from(tensor->rank, tensor->shape), strides = shape_from(tensor->rank, tensor->strides);
    return bytes_of(tensor->dtype, tensor->strided ? span_of(&shape, &strides) : volume(&shape));
}

const snug_inplace_pair *snug_inplace_pairs(const snug_program *program, size_t *count) {
    *count = program->plan->n_pairs;
    return program->plan->pairs;
}
