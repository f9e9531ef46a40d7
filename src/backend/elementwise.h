/* Expressions in the form that the kernels run: the whole of a map, and the epilogue of any other step. */
#pragma once

#include "backend/solver.h"

/* The start of an epilogue may be done in registers, as a Finish. The rest, its tail, runs in place on the result. */
typedef struct {
    const Kernels *kernels;
    int bias, addend; /* inputs, or -1 */
    float lo, hi;
    const MapProgram *tail; /* or NULL; matrix n_in is the result */
    double cycles;          /* of the tail, per vector */
} Epilogue;

/* Returns why the kernels cannot run the node's expression, or NULL. */
const char *plan_epilogue(const Problem *problem, bool in_registers, Epilogue *epilogue);

/* The inputs that a solver which stores sums through finish_at() may overwrite. */
static inline uint32_t overwritable_addend(const Epilogue *e) { return e->addend < 0 ? 0 : 1U << e->addend; }

/* For the result from element `at` on, with rows that step along `axis`. */
static inline Finish finish_at(const Epilogue *e, const Job *job, const Shape *at, int axis) {
    Finish finish = {.lo = e->lo, .hi = e->hi};
    if (e->bias >= 0) finish.bias = floats_at(&job->in[e->bias], job->in[e->bias].offset + at->dim[at->rank - 1]);
    if (e->addend >= 0) {
        const Tensor *addend = &job->in[e->addend];
        finish.addend = floats_at(addend, offset_at(addend, at));
        finish.addend_stride = addend->strides[axis];
        finish.addend_line_stride = axis ? addend->strides[axis - 1] : 0;
    }
    return finish;
}

void *take_registers(const Epilogue *epilogue, Workspace *workspace);
double tail_seconds(const Epilogue *epilogue, const Box *box);
void run_tail(const Epilogue *epilogue, const Job *job, const Box *box, void *registers);

/* The same, for a solver that left its sums somewhere else than in the result. With no tail, it copies them. */
void run_tail_from(const Epilogue *epilogue, const Job *job, const Tensor *sums, const Box *box, void *registers);

/* Compiles the instructions after `done` for the interpreter; `done` stands for the result matrix, if it is not -1. */
const MapProgram *compile_map(const Problem *problem, int done, double *cycles);
