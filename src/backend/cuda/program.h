/* A plan on the GPU: its launches, and the CUDA graphs that replay them. */
#pragma once

#include <pthread.h>

#include "backend/cuda/script.h"

enum { REPLAYS = 8 };

/* A CUDA graph holds addresses, so there is one for each of the last few sets of them. */
typedef struct {
    CUgraphExec graph;
    char **addresses;
    int64_t last_use; /* 0 if it has none */
} Replay;

struct GpuProgram {
    const Device *device;
    const Plan *plan;
    Launch *launches;
    int n_launches, n_ports;
    char *persistent, *arena;
    bool checks_indices;
    int *fault; /* in the host's memory: 1 + the id of a step that met an index out of range, or 0 */

    pthread_mutex_t *lock; /* guards all below */
    char **addresses;      /* of this run: the inputs, the outputs, and the arena */
    char **stand_ins;      /* by port: device memory for a tensor that kernels cannot use where it is */
    CUstream recorder;
    CUstream owner;   /* the last stream that used the program's own arena or stand-ins */
    pthread_t thread; /* whose stream that was, if it is CUDA's per-thread one */
    bool has_owner;
    CUevent events[2];
    Replay replays[REPLAYS];
    int64_t runs;
};

GpuProgram *load_program(Pool *pool, const Gpu *gpu, const Plan *plan, void **persistent);
const char *run_program(GpuProgram *program, const RunRequest *run, void *stream, const Node **faulty);

/* ---- launch.c: these use the program's `addresses` ---- */

CUresult issue_launches(const GpuProgram *program, CUstream stream);
CUresult replay(GpuProgram *program, CUstream stream);
CUresult time_replays(GpuProgram *program, CUstream stream, double *seconds);
CUresult time_steps(GpuProgram *program, CUstream stream, double *by_node_id);
