/* What the formats share: the facts that follow from a plan's main block, and words for its nodes. */
#pragma once

#include "formats/dump/dump.h"

typedef struct {
    const Buffer *buffer;
    const char *name, *ops;
    bool is_scratch, is_window;
    int *writers; /* steps */
    int n_writers;
} BufferFacts;

typedef struct {
    const Node *node;
    int stage, fills;
    bool chained;
    const Fill *first;      /* NULL if it has no elements */
    const Node *overwrites; /* the input whose very elements the result replaces, or NULL */
    int64_t scratch_bytes;  /* of one thread */
    double seconds;         /* its share of the stage's estimate */
} StepFacts;

typedef struct {
    const Plan *plan;
    StepFacts *steps;
    BufferFacts *buffers; /* those that a run uses, and the ports */
    int n_steps, n_buffers;
    int *step_of;        /* by node id; -1 for the others */
    int *listed_as;      /* by index in the plan's buffers; -1 for the others */
    int *first_step;     /* by stage, and one beyond */
    int64_t *live_bytes; /* by stage */
    int peak_stage;
    int64_t bound_bytes, external_bytes;
    double seconds;
} Survey;

Survey survey_plan(Pool *pool, const Plan *plan);

static inline bool is_temporary(const BufferFacts *facts) { return facts->buffer->class == BUFFER_TEMPORARY; }

static inline const char *kind_name(const BufferFacts *facts) {
    return facts->is_scratch ? "scratch" : facts->is_window ? "window" : "tensor";
}

const char *class_name(BufferClass class);

/* "step 3" or "steps 3 to 7", for stages that are both included. */
const char *steps_text(Pool *pool, const Survey *survey, int first, int last);

/* ---- Words. All are valid UTF-8. ---- */

const char *node_label(Pool *pool, const Node *node); /* its tensor's name, or else its op's */
const char *node_ops(Pool *pool, const Node *node);
const char *type_text(Pool *pool, const Node *node); /* "f32 1x56x56x64" */

/* The primitive with its parameters, and its expression as a formula. */
const char *primitive_text(Pool *pool, const Node *node);
const char *formula_text(Pool *pool, const Node *node);

/* The name of what an instruction of the node's expression computes; NULL if it only fetches a value. */
const char *operation_name(const Node *node, int instr);
const char *operations_text(Pool *pool, const Node *node); /* "add max" */

/* Without control characters, and cut at the front to at most `width` columns. */
const char *shortened(Pool *pool, const char *text, int width);

/* The same, and filled with blanks to that width. */
const char *column(Pool *pool, const char *text, int width);
