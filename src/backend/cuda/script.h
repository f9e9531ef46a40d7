/* A CUDA solver writes the script of a step: the kernels and library calls that compute all of it.
 *
 * It does so twice, with one function. The draft gives the offer its time and scratch. The second writing comes after
 * memory is planned, when strides and alignments are final. */
#pragma once

#include "backend/cuda/device.h"
#include "backend/solver.h"

enum { SCRATCH = -1, SCRATCH_ALIGNMENT = 256, WIDEST_ACCESS = 16 };

typedef struct {
    int source;     /* an input of the step, n_in for its result, or SCRATCH */
    int64_t offset; /* in bytes, of a part of the scratch */
} Address;

typedef struct {
    Address address;
    Dtype dtype;
    Shape shape, strides; /* axes of extent 1 have stride 0 */
    int alignment;        /* of its first element, in bytes, up to WIDEST_ACCESS */
    bool starts_odd;      /* in the upper half of a byte */
    bool is_constant;
    bool is_tf32;  /* f32 that is rounded so when it is stored */
    bool may_move; /* in a draft: the planner may yet change its strides and alignment */
} Operand;

/* What one kernel computes; as in a Node, inputs from n_core on belong to `expr`. */
typedef struct {
    Operand in[MAX_OPERANDS], out;
    int n_in, n_core;
    Expr expr;
    Dtype core;
    int64_t slab_stride; /* how far apart the parts of a split sum are stored */
    bool adds_atomically;
} Work;

typedef struct {
    int64_t blocks, splits;
    int threads, shared_bytes;
} Grid;

typedef struct Launch {
    const Fill *fill;
    Address addresses[MAX_OPERANDS + 1];
    int n_addresses;

    const char *source; /* of a kernel */
    CUfunction function;
    Grid grid;
    int64_t pass;

    bool (*call)(const struct Launch *launch, void **operands, CUstream stream); /* or else a library's; false fails */
    const void *state;
} Launch;

typedef struct Script {
    Pool *pool;
    const Device *device;
    const Node *node;
    int variant;
    Work work; /* the whole step */
    bool is_draft;
    double to_beat; /* a solver that is slow to ask may decline if it would take longer */

    double seconds;
    int64_t scratch_bytes;
    uint32_t overwrites;
    Shape weight_order;
    int64_t *decisions;
    int n_decisions;
    Launch *launches;
    int n_launches;
} Script;

const char *offer_script(const Problem *problem, Proposal *proposal);

#define CUDA_SOLVER(name, prim, variants, write) \
    { name, prim, variants, .propose = offer_script, .script = (write) }

/* The second writing. */
Script write_script(Pool *pool, const Device *device, const Fill *fill);

/* Returns `choice` in the draft, and the same again in the second writing: for all that the scratch depends on. */
int64_t decide(Script *script, int64_t choice);

/* A part of the scratch, at a multiple of SCRATCH_ALIGNMENT, dense in the given order of axes. */
Operand take_scratch(Script *script, Dtype dtype, Shape shape, Shape order);

/* If input 1 is constant, it is stored densely in this order of its axes. */
void order_weights(Script *script, Shape order);

bool is_in_order(const Operand *x, const Shape *order); /* densely, and aligned for the widest access */

#define LAUNCH_SECONDS 1.3e-6

/* Counts a launch's time: the longer of its arithmetic and of moving the work's operands. */
void add_seconds(Script *script, const Work *work, double arithmetic);

void add_launch(Script *script, const Work *work, Launch launch);

static inline int element_bytes(Dtype dtype) { return (int)bytes_of(dtype, 1); }
