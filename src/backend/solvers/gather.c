/* Gathers elements of whole bytes, a row at a time where one index serves the row. */
#include "backend/walk.h"

static bool copies_rows(const Node *node) {
    return node->along.axis < node->shape.rank - 1 && last_extent(node->in[1]) == 1 &&
           last_extent(node->in[0]) == last_extent(node) && has_dense_rows(node->in[0]);
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_INDEX = 20, BYTES_PER_CYCLE = 32 };
    int64_t indices = copies_rows(node) ? rows_of(box) : box_volume(box);
    return (Cost){CYCLE *
                  (PER_INDEX * (double)indices + (double)bytes_of(node->dtype, box_volume(box)) / BYTES_PER_CYCLE)};
}

static bool run(const Job *job) {
    const Tensor *x = &job->in[0], *indices = &job->in[1], *y = job->out;
    int axis = job->node->along.axis, last = job->box->rank - 1, size = dtypes[y->dtype].bits / 8;
    int64_t extent = job->node->in[0]->shape.dim[axis], columns = length(columns_of(job->box));
    int64_t together = copies_rows(job->node) ? columns : 1, x_step = axis == last ? 0 : x->strides[last];
    Box rest = *job->box;
    rest.axis[last].hi = rest.axis[last].lo + 1;
    Shape at = box_start(&rest);
    do {
        int64_t from = offset_at(x, &at) - at.dim[axis] * x->strides[axis], to = offset_at(y, &at),
                which = offset_at(indices, &at);
        for (int64_t column = 0; column < columns; column += together) {
            int64_t index = load_number(indices->dtype, indices->data, which + column * indices->strides[last]).i;
            if (index < -extent || index >= extent) return false;
            int64_t source = from + column * x_step + (index < 0 ? index + extent : index) * x->strides[axis];
            memcpy((char *)y->data + (to + column) * size, (char *)x->data + source * size, together * size);
        }
    } while (next_index(&rest, &at));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    set_offer(proposal, row_grain(problem->node, problem->cpu->kernels->lanes), cost, run, NULL);
    return dtypes[problem->node->dtype].bits < 8 ? "has 4-bit elements" : NULL;
}

const Solver gather_solver = {"gather", PRIM_GATHER, .variants = 1, .propose = propose};
