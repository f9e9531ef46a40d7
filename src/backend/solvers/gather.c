/* Gathers elements of whole bytes, a row at a time where one index serves the row. */
#include "backend/walk.h"

static bool copies_rows(const Node *node) {
    return node->along.axis < node->shape.rank - 1 && last_extent(node->in[1]) == 1 &&
           last_extent(node->in[0]) == last_extent(node) && has_dense_rows(node->in[0]);
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_INDEX = 4, BYTES_PER_CYCLE = 32 };
    int64_t indices = copies_rows(node) ? rows_of(box) : box_volume(box);
    return (Cost){CYCLE *
                  (PER_INDEX * (double)indices + (double)bytes_of(node->dtype, box_volume(box)) / BYTES_PER_CYCLE)};
}

/* A line of `count` indices, each of which stands for `size` bytes. Steps count bytes, but that of the indices. */
typedef struct {
    const char *from;
    char *to;
    const Tensor *indices;
    int64_t first, count, extent;
    int64_t from_step, to_step, index_step, pitch;
} Line;

static inline __attribute__((always_inline)) bool gather_line(Line line, int64_t size) {
    const Tensor indices = *line.indices;
    for (int64_t at = line.first; line.count > 0; line.count--, at += line.index_step) {
        int64_t index = indices.dtype == SNUG_S64 ? ((const int64_t *)indices.data)[at]
                                                  : load_number(indices.dtype, indices.data, at).i;
        if (index < 0) index += line.extent;
        if ((uint64_t)index >= (uint64_t)line.extent) return false;
        memcpy(line.to, line.from + index * line.pitch, size);
        line.from += line.from_step;
        line.to += line.to_step;
    }
    return true;
}

/* Lines run along the last axis or, if whole rows are copied, along the one before it. */
static bool run(const Job *job) {
    const Tensor *indices = &job->in[1], *y = job->out;
    int axis = job->node->along.axis, last = job->box->rank - 1, along = last - copies_rows(job->node);
    int64_t size = dtypes[y->dtype].bits / 8, bytes = along < last ? size * length(columns_of(job->box)) : size;
    Shape strides = shape_from(last + 1, job->in->strides);
    Tensor x = {job->in->data, job->in->offset, strides.dim};
    strides.dim[axis] = 0;
    Line line = {.indices = indices,
                 .count = length(job->box->axis[along]),
                 .extent = job->node->in[0]->shape.dim[axis],
                 .from_step = strides.dim[along] * size,
                 .to_step = y->strides[along] * size,
                 .index_step = indices->strides[along],
                 .pitch = job->in->strides[axis] * size};
    Box rest = *job->box;
    for (int inner = along; inner <= last; inner++) rest.axis[inner].hi = rest.axis[inner].lo + 1;
    int outer = (int)max64(along - 1, 0);
    int64_t lines = take_line(&rest, outer, (Tensor[]){x, *indices, *y}, 3);
    Shape at = box_start(&rest);
    do {
        int64_t from = offset_at(&x, &at), to = offset_at(y, &at);
        line.first = offset_at(indices, &at);
        for (int64_t i = 0; i < lines; i++, line.first += indices->strides[outer]) {
            line.from = (const char *)x.data + (from + i * strides.dim[outer]) * size;
            line.to = (char *)y->data + (to + i * y->strides[outer]) * size;
            if (!(bytes == sizeof(float) ? gather_line(line, sizeof(float)) : gather_line(line, bytes))) return false;
        }
    } while (next_index(&rest, &at));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    set_offer(proposal, row_grain(problem->node, problem->cpu->kernels->lanes), cost, run, NULL);
    return dtypes[problem->node->dtype].bits < 8 ? "has 4-bit elements" : NULL;
}

const Solver gather_solver = {"gather", PRIM_GATHER, .variants = 1, .propose = propose};
