/* Adds or stores f32 updates, in order, a row at a time where one index serves the row. */
#include "backend/walk.h"

static Cost cost(const Node *node, const Box *box) {
    enum { PER_UPDATE = 3, ELEMENTS_PER_CYCLE = 8 };
    double elements = (double)box_volume(box);
    double updates = elements * (double)volume(&node->in[2]->shape) / (double)volume(&node->shape);
    return (Cost){CYCLE * (PER_UPDATE * updates + elements / ELEMENTS_PER_CYCLE)};
}

/* Part of a tensor, whose rows are the axis that is scattered along. */
static Matrix plane_of(const Tensor *t, const Shape *at, int axis) {
    int last = at->rank - 1;
    return (Matrix){(char *)t->data + offset_at(t, at) * (dtypes[t->dtype].bits / 8), t->strides[axis],
                    axis == last ? 1 : t->strides[last], t->dtype};
}

static bool scatter_plane(const Job *job, const Shape *at, int64_t columns) {
    const Node *node = job->node;
    const Kernels *kernels = state_of(node);
    int axis = node->along.axis;
    Matrix x = plane_of(&job->in[0], at, axis), indices = plane_of(&job->in[1], at, axis),
           updates = plane_of(&job->in[2], at, axis), y = plane_of(job->out, at, axis);
    int64_t extent = node->shape.dim[axis], together = indices.column_stride ? 1 : columns;
    bool adds = node->along.fold == FOLD_SUM;
    if (axis == at->rank - 1)
        kernels->copy(&(Matrix){y.data, 0, 1}, &(Matrix){x.data, 0, x.row_stride}, 1, extent);
    else
        kernels->copy(&y, &x, extent, columns);
    for (int64_t row = 0; row < node->in[2]->shape.dim[axis]; row++) {
        const int64_t *which = (const int64_t *)indices.data + row * indices.row_stride;
        const float *from = (const float *)updates.data + row * updates.row_stride;
        for (int64_t column = 0; column < columns; column += together) {
            int64_t index = which[column * indices.column_stride];
            if (index < -extent || index >= extent) return false;
            float *to = (float *)y.data + (index < 0 ? index + extent : index) * y.row_stride;
            if (together == 1)
                to[column] = adds ? to[column] + from[column] : from[column];
            else
                for (int64_t i = 0; i < columns; i++) to[i] = adds ? to[i] + from[i] : from[i];
        }
    }
    return true;
}

static bool run(const Job *job) {
    int axis = job->node->along.axis, last = job->box->rank - 1;
    int64_t columns = axis == last ? 1 : length(columns_of(job->box));
    Box rest = *job->box;
    rest.axis[last].hi = rest.axis[last].lo + 1;
    rest.axis[axis] = (Span){0, 1};
    Shape at = box_start(&rest);
    do
        if (!scatter_plane(job, &at, columns)) return false;
    while (next_index(&rest, &at));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    if (node->dtype != SNUG_F32 || node->in[1]->dtype != SNUG_S64) return "is not of f32 by s64";
    if (node->along.fold != FOLD_SUM && node->along.fold != FOLD_REPLACE) return "neither adds nor replaces";
    Shape grain = row_grain(node, problem->cpu->kernels->lanes);
    grain.dim[node->along.axis] = node->shape.dim[node->along.axis];
    set_offer(proposal, grain, cost, run, problem->cpu->kernels);
    proposal->dense_inputs = 1U << 2;
    return NULL;
}

const Solver scatter_solver = {"scatter", PRIM_SCATTER, .variants = 1, .propose = propose};
