/* Saving a program, and taking up the packed weights of one that was saved. */
#include <stdlib.h>

#include "api/identity.h"
#include "api/program.h"
#include "api/source_id.h"
#include "backend/cpu.h"
#include "formats/saved.h"

snug_options options_for(const Model *model, const snug_options *given) {
    snug_options options = given ? *given : (snug_options){0};
    if (!model->saved) return options;
    const snug_options *saved = &model->saved->options;
    if (!options.threads) options.threads = saved->threads;
    if (!options.planner) options.planner = saved->planner;
    if (!options.arena_limit) options.arena_limit = saved->arena_limit;
    if (!options.memory_limit) options.memory_limit = saved->memory_limit;
    bool on_cpu = options.device == SNUG_CPU;
    if (on_cpu && !options.solver) options.solver = saved->solver;
    if (on_cpu && !options.isa && !getenv("SNUG_ISA")) options.isa = saved->isa;
    options.exact |= saved->exact;
    options.no_chains |= saved->no_chains;
    options.flush_subnormals |= saved->flush_subnormals;
    return options;
}

/* Identifies the code and the kernels. Never 0. */
static uint64_t maker(Pool *pool, const snug_options *options) {
    const Gpu *gpu = detect_gpu(pool, options);
    return mix_text(mix_text(0, SOURCE_ID), gpu ? gpu->key : detect_cpu(pool, options->isa, 1)->kernels->name) | 1;
}

Choices saved_choices(Pool *pool, const Saved *saved, const snug_options *options) {
    const snug_options *then = &saved->options;
    bool same_terms = options->arena_limit == then->arena_limit && options->memory_limit == then->memory_limit &&
                      options->exact == then->exact && options->solver == then->solver;
    return same_terms && saved->maker == maker(pool, options) ? saved->choices : (Choices){0};
}

/* Covers all that decides the persistent block's bytes, given the model: the maker, every solver, and where each value
 * lies in the block. Never 0. */
static uint64_t fingerprint(Pool *pool, const snug_program *program) {
    const Plan *plan = program->plan;
    uint64_t hash = maker(pool, &program->options);
    EACH_NODE (node, plan->graph) {
        if (node->offer) hash = mix_text(hash + node->offer->variant, node->offer->name);
        Place place = plan->places[node->id];
        const Buffer *buffer = &plan->buffers[place.buffer];
        if (!node->constant || buffer->class != BUFFER_PERSISTENT) continue;
        hash = mix_shape(hash, &SHAPE(node->id, node->prim, node->dtype, buffer->offset, place.offset));
        hash = mix_shape(mix_shape(hash, &node->shape), &node->strides);
    }
    return hash | 1;
}

bool adopt_saved(snug_program *program, const Model *model) {
    Pool *pool = program->pool;
    const Saved *saved = model->saved;
    bool adopts = !program->gpu && saved->fingerprint == fingerprint(pool, program) &&
                  !program->options.allocator.allocate && !program->has_constant_inputs &&
                  (int64_t)saved->packed.bytes.size == program->plan->persistent_bytes;
    const char *place = set_place(pool, model->path);
    if (adopts) {
        Blob packed = {map_again(pool, saved->packed.bytes), saved->packed.checksum};
        check_blob(pool, &packed);
        set_persistent(program, (char *)packed.bytes.data);
        program->is_bound = true;
    } else {
        check_weights(pool, model);
    }
    set_place(pool, place);
    return adopts;
}

static void save(Pool *pool, const Model *model, const snug_options *options, const char *path) {
    if (model->saved) check_weights(pool, model); /* or damage would get a fresh checksum */
    Saved saved = {options_for(model, options)};
    saved.options.plan_only = false;
    saved.options.caller_arena = true;
    const snug_program *program = compile_in_pool(pool, model_source(model), saved.options);
    saved.maker = maker(pool, &saved.options);
    saved.choices = program->plan->graph->choices;
    if (program->gpu) saved.options.solver = saved.options.isa = NULL; /* the file has to open on a CPU too */
    if (program->is_bound && !program->gpu) {
        saved.fingerprint = fingerprint(pool, program);
        saved.packed.bytes = (MappedFile){(const uint8_t *)program->persistent, program->plan->persistent_bytes};
    }
    write_saved(pool, path, model, &saved);
}

snug_status snug_save(const snug_graph *graph, const snug_options *options, const char *path, snug_error *error) {
    if (!graph || !path) return report(error, SNUG_INVALID, "snug_save needs a graph and a path");
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    save(pool, graph, options, path);
    pool_free(pool);
    return SNUG_OK;
}
