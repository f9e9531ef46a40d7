/* A plan says where every value lives and which thread fills which box when. The memory passes make it; the executor,
 * the verifier and the dump read it. */
#pragma once

#include <math.h>

#include "graph/graph.h"

typedef enum {
    BUFFER_INPUT,
    BUFFER_OUTPUT,
    BUFFER_LITERAL,    /* a constant's data, where the graph has it: only the constant block may read it */
    BUFFER_PERSISTENT, /* written by the constant block, read by every run */
    BUFFER_TEMPORARY,  /* in the arena of its block */
} BufferClass;

typedef struct {
    BufferClass class;
    int port;          /* of an input or output */
    const Node *holds; /* the first value in it; NULL for scratch */
    int64_t size, offset;
    int first, last; /* the stages, inclusive, in which a temporary is live */
    int stream;      /* 1 + the thread that has it to itself, as a window or as scratch; or 0 */
} Buffer;

/* With the node's strides, this makes a Tensor. */
typedef struct {
    int buffer;
    int64_t offset; /* in elements */
} Place;

/* One call of a step's solver. */
typedef struct {
    const Node *node;
    Box box;
    const Place *places; /* of each input, then of the result */
    Place scratch;       /* counts bytes; aligned */
} Fill;

/* Moves the rows that a window still needs to its front, as memmove does. Counts bytes from the start of the buffer. */
typedef struct {
    int buffer;
    int64_t from, to, bytes;
} Slide;

/* What one thread does between two barriers, in order. */
typedef struct {
    bool slides;
    union {
        Fill fill;
        Slide slide;
    };
} Task;

typedef struct {
    Task *tasks;
    int n_tasks;
} Lane;

/* Lanes run at the same time, or in any order if threads are short. */
typedef struct {
    Lane *lanes;
    int n_lanes;
} Phase;

/* One step, or a chain of steps that run band by band: the unit of time for lifetimes. */
typedef struct {
    const Node **steps;
    Phase *phases;
    int n_steps, n_phases;
    double seconds; /* by the cost model */
} Stage;

typedef struct {
    Stage *stages;
    int n_stages;
    int64_t arena_bytes;
    int threads; /* the most lanes in any phase */
} Block;

static inline double block_seconds(const Block *block) {
    double seconds = 0;
    for (int i = 0; i < block->n_stages; i++) seconds += block->stages[i].seconds;
    return seconds;
}

typedef struct {
    const Graph *graph;
    Buffer *buffers;
    int n_buffers;
    Place *places;   /* by node id */
    Block constants; /* runs when constants are bound, in an arena of its own */
    Block main;
    int64_t persistent_bytes;
    snug_inplace_pair *pairs;
    int n_pairs;
    bool *crowded; /* by node id: the steps whose scratch is in the way of the limit; NULL if it cost nothing */
    int threads;   /* the most lanes in any phase */
    struct Tenancy *tenancy; /* for settle_arena() */
    const char *warning;     /* of trouble that did not stop the planning, or NULL */
} Plan;

/* What the cost model knows of the machine. */
typedef struct {
    int threads;
    int64_t nearest_cache, private_cache, shared_cache; /* bytes: L1, L2 and L3 */
    double shared_bandwidth, memory_bandwidth;          /* bytes per second and thread */
    double peer_bandwidth;                              /* for what another thread has just written */
    double task_seconds, barrier_seconds, fork_seconds;
} Machine;

/* The time of arithmetic and of prefetching beside it: the longer, and a little more where they are close. */
static inline double overlapped(double a, double b) { return sqrt(sqrt(a * a * a * a + b * b * b * b)); }
