/* A solver is one way to compute a primitive. It makes an offer for a step, and then fills any box that the offer
 * allows; threads, tiling and memory are not its concern. */
#pragma once

#include "backend/cpu.h"
#include "backend/gpu.h"

/* Axes of extent 1 have stride 0, so broadcast operands are indexed like the result. */
typedef struct Job {
    const Node *node;
    const Box *box;
    const Tensor *in, *out; /* `out` follows the last of `in` */
    void *scratch;
} Job;

typedef struct {
    Pool *pool;
    const Cpu *cpu;
    const Node *node;
    int variant;
    bool exact;
    const struct Solver *solver;
    const Gpu *gpu;
    double to_beat; /* the seconds of the best offer so far, or infinity if any will do */
} Problem;

/* A step other than a map has a result with dense rows, unless it `takes_any_result`. */
typedef struct {
    Offer offer;
    bool is_rough;         /* its rounding errors are about ten times those of direct sums */
    uint32_t dense_inputs; /* bit i: input i needs dense rows too, and is copied if it lacks them */
    bool takes_any_result; /* a convolution that does not is copied into an output with other strides than its own */

    /* If `pack.run` is set, a step with this offer turns input 1 into an f32 tensor of shape `packed`, which the solver
     * gets instead. For constant weights that happens once, and programs for other shapes share it. So if anything
     * decides its layout but `packed`, the types, and a convolution's variant, Conv and backward image, `pack.variant`
     * must tell. */
    Offer pack;
    Shape packed;
    int64_t packed_channels; /* see Node.pack */
    double unread_weights;   /* the share that it expects to skip */
    bool pack_sums;          /* it reads both operands, stands in for both, and holds parts of the result's sums */

    Shape weight_order; /* unless it is empty, constant input 1 is copied to be dense in this order of its axes */
} Proposal;

struct Script;

typedef struct Solver {
    const char *name;
    Prim prim;
    int variants;
    int revision; /* raised when timings of it go stale */
    /* Returns why the solver declines, or NULL. Neither result nor inputs are empty. */
    const char *(*propose)(const Problem *problem, Proposal *proposal);
    bool on_request; /* asked only when it is forced or has been timed, since asking loads a library */
    const char *(*script)(struct Script *script); /* of a GPU's solvers, and only those */
} Solver;

extern const Solver *const solvers[], *const gpu_solvers[]; /* each ends with NULL */

static inline void set_offer(Proposal *proposal, Shape grain, Cost (*cost)(const Node *, const Box *),
                             bool (*run)(const Job *), const void *state) {
    proposal->offer.grain = grain;
    proposal->offer.cost = cost;
    proposal->offer.run = run;
    proposal->offer.state = state;
}

static inline const void *state_of(const Node *node) { return node->offer->state; }
static inline float *floats_at(const Tensor *t, int64_t offset) { return (float *)t->data + offset; }

static inline void *element_at(const Tensor *t, const Shape *at) {
    return (char *)t->data + offset_at(t, at) * (dtypes[t->dtype].bits / 8);
}

/* A grain of 1 on every axis but the last. */
static inline Shape row_grain(const Node *node, int64_t columns) {
    Shape grain = {.rank = node->shape.rank};
    for (int axis = 0; axis < grain.rank; axis++) grain.dim[axis] = axis == grain.rank - 1 ? columns : 1;
    return grain;
}

static inline Span columns_of(const Box *box) { return box->rank ? box->axis[box->rank - 1] : (Span){0, 1}; }
static inline int64_t rows_of(const Box *box) { return box_volume(box) / length(columns_of(box)); }

/* Lays out scratch: the same calls give the size when `base` is NULL, and the parts when it is not. */
typedef struct {
    char *base;
    int64_t bytes;
} Workspace;

static inline void *take(Workspace *workspace, int64_t count, size_t size) {
    char *part = workspace->base ? workspace->base + workspace->bytes : NULL;
    workspace->bytes += round_up(count * (int64_t)size, SNUG_ALIGNMENT);
    return part;
}

#define TAKE(workspace, type, count) ((type *)take(workspace, count, sizeof(type)))
