/* What the tool and the rest of the API know of a program beyond snug.h. */
#pragma once

#include <pthread.h>

#include "api/pipeline.h"
#include "backend/execute.h"

typedef struct Extents Extents;

struct snug_program {
    Pool *pool;
    snug_options options;
    const Plan *plan;
    char *persistent, *arena; /* the first is NULL if its parts lie in the stores of share_constants() */
    char **addresses;         /* of the persistent buffers, by their index in the plan */
    int64_t shared_bytes;
    bool has_constant_inputs, is_bound;
    pthread_mutex_t *arena_lock;
    const Extents *extents;
    const Gpu *gpu; /* or NULL; with one, `persistent` is its memory */
    GpuProgram *on_gpu;
};

/* Turns the failure of a public call into one of the pool. */
static inline void check(Pool *pool, snug_status status, const snug_error *error) {
    if (status) fail(pool, status, "%s", error->message);
}

/* For pool_defer(). */
static inline void free_graph(void *graph) { snug_graph_free(graph); }
static inline void free_program(void *program) { snug_program_free(program); }

/* snug_compile for any source of primitives. Pages of the model's files, if one is given, go as they are packed. */
snug_status compile_source(Source source, const Model *model, const snug_options *options, snug_program **program,
                           snug_error *error);

/* The same, failing through `pool` and freed with it. */
snug_program *compile_in_pool(Pool *pool, Source source, snug_options options);

/* snug_tune for any source of primitives. */
void tune_source(Pool *pool, Source source, snug_options options, const void *const *inputs,
                 const snug_tuning_observer *observer);

/* The given options, or NULL, with those of a saved program in place of the defaults. */
snug_options options_for(const Model *model, const snug_options *given);

/* The solvers that a saved program had, tuned or not, if they suit this code, processor and options; otherwise none. */
Choices saved_choices(Pool *pool, const struct Saved *saved, const snug_options *options);

/* Makes the packed weights of a saved model the persistent block, if they suit the program's plan. Either way it checks
 * the weights that will be read. */
bool adopt_saved(snug_program *program, const Model *model);

/* Fails if so many bytes could not all be in memory at once. */
void require_memory(Pool *pool, int64_t bytes);

/* Memory from the program's allocator, until `pool` is freed. NULL for 0 bytes. */
void *allocate_block(Pool *pool, const snug_allocator *allocator, int64_t bytes);

/* A block of zeros for each port. */
void **zeroed_ports(Pool *pool, const Port *ports, int count);

/* Refuses a run in which a buffer that is written overlaps another. It needs room, which is NULL for a few ports. */
const Extents *room_for_extents(Pool *pool, const Graph *g);
snug_status check_overlaps(const Execution *x, const Extents *room, snug_error *error);

/* Puts all the persistent buffers in one block. */
void set_persistent(snug_program *program, char *block);

/* Runs some or all stages of the constant block, after which the program counts as bound. */
void run_constants(Pool *pool, snug_program *program, const Block *stages, const void *const *inputs,
                   const Model *model);

/* Runs all of them. A GPU's constants are computed on the host, and then copied to it. */
void bind_constants(Pool *pool, snug_program *program, const void *const *inputs);

/* Binds a program without constant inputs, computing only what no other program of the model has. */
void share_constants(snug_program *program, const Model *model);

/* snug_execute, adding each step's time to `seconds`, by node id, if that is not NULL. */
snug_status execute_timed(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                          double *seconds, snug_error *error);

/* snug_execute, and the time of that. On a GPU, it is that of a replay with the tensors already there. */
snug_status time_execution(const snug_program *program, const void *const *inputs, void *const *outputs, void *arena,
                           double *seconds, snug_error *error);

typedef struct {
    double seconds, floor_seconds, flops;
} StepProfile;

/* Times runs for about a second, and fills in the median for each step. The floor is the longer of two times: that of
 * its arithmetic at the peak rate, with Winograd's 4x4 tile where one fits, and that of reading its weights from
 * memory. */
snug_status profile_program(const snug_program *program, const void *const *inputs, void *const *outputs,
                            StepProfile *by_node_id, snug_error *error);
