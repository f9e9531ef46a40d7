#include "backend/walk.h"

Blocks first_block(const Box *box, int64_t rows) {
    Blocks blocks = {*box, box, box->rank - 2, 1};
    for (rows = max64(rows, 1); blocks.axis > 0 && length(box->axis[blocks.axis]) <= rows; blocks.axis--)
        rows /= length(box->axis[blocks.axis]);
    if (blocks.axis < 0) return blocks;
    int64_t extent = length(box->axis[blocks.axis]);
    blocks.step = ceil_div(extent, ceil_div(extent, rows));
    for (int axis = 0; axis <= blocks.axis; axis++)
        blocks.block.axis[axis].hi = box->axis[axis].lo + (axis == blocks.axis ? blocks.step : 1);
    return blocks;
}

bool next_block(Blocks *blocks) {
    for (int axis = blocks->axis; axis >= 0; axis--) {
        Span whole = blocks->box->axis[axis], *span = &blocks->block.axis[axis];
        bool wraps = span->hi == whole.hi;
        span->lo = wraps ? whole.lo : span->hi;
        span->hi = min64(span->lo + (axis == blocks->axis ? blocks->step : 1), whole.hi);
        if (!wraps) return true;
    }
    return false;
}

static int64_t take_axis(Box *rest, int axis) {
    int64_t extent = length(rest->axis[axis]);
    rest->axis[axis].hi = rest->axis[axis].lo + 1;
    return extent;
}

int64_t take_line(Box *rest, int axis, const Tensor *tensors, int count) {
    int64_t line = take_axis(rest, axis);
    for (int outer = axis - 1; outer >= 0; outer--) {
        if (length(rest->axis[outer]) == 1) continue;
        for (int i = 0; i < count; i++)
            if (tensors[i].strides[outer] != tensors[i].strides[axis] * line) return line;
        line *= take_axis(rest, outer);
    }
    return line;
}

static Runs run_along(const Box *box, int axis, const Tensor *tensors, int count) {
    Runs runs = {*box, box_start(box), axis, 1};
    take_axis(&runs.rest, box->rank - 1);
    runs.rows = take_line(&runs.rest, axis, tensors, count);
    return runs;
}

Runs first_run(const Box *box, const Tensor *tensors, int count) {
    int axis = (int)max64(box->rank - 2, 0);
    while (axis > 0 && length(box->axis[axis]) == 1) axis--;
    return run_along(box, axis, tensors, count);
}

Runs first_long_run(const Box *box, const Tensor *tensors, int count) {
    enum { SHORT = 32 };
    Runs runs = first_run(box, tensors, count);
    for (int axis = runs.axis - 1; axis >= 0 && runs.rows < SHORT; axis--)
        if (length(box->axis[axis]) > 2 * runs.rows) runs = run_along(box, axis, tensors, count);
    return runs;
}

Tensor lay_out_box(const Box *box, void *room, Dtype dtype, int64_t pitch, int64_t *strides) {
    Tensor t = {room, -columns_of(box).lo, strides, dtype};
    strides[box->rank - 1] = 1;
    for (int axis = box->rank - 2; axis >= 0; pitch *= length(box->axis[axis--])) {
        strides[axis] = pitch;
        t.offset -= box->axis[axis].lo * pitch;
    }
    return t;
}

/* The axis of a tensor of `rank` that a lifted axis stands for, or -1. */
static int source_axis(int rank, int axis) {
    int source = axis - (IMAGE_RANK - rank);
    return axis == BATCH ? 0 : source > 0 ? source : -1;
}

Box lifted_box(const Box *box) {
    Box lifted = {.rank = IMAGE_RANK};
    for (int axis = 0; axis < IMAGE_RANK; axis++) {
        int source = source_axis(box->rank, axis);
        lifted.axis[axis] = source < 0 ? (Span){0, 1} : box->axis[source];
    }
    return lifted;
}

static void lift(const int64_t *numbers, int rank, int64_t filler, int64_t *lifted) {
    for (int axis = 0; axis < IMAGE_RANK; axis++)
        lifted[axis] = source_axis(rank, axis) < 0 ? filler : numbers[source_axis(rank, axis)];
}

Shape lifted_shape(const Shape *shape) {
    Shape lifted = {.rank = IMAGE_RANK};
    lift(shape->dim, shape->rank, 1, lifted.dim);
    return lifted;
}

Shape lifted_strides(const int64_t *strides, int rank) {
    Shape lifted = {.rank = IMAGE_RANK};
    lift(strides, rank, 0, lifted.dim);
    return lifted;
}

void lift_taps(const Taps *taps, int rank, Taps lifted[IMAGE_RANK]) {
    for (int axis = 0; axis < IMAGE_RANK; axis++) {
        int source = axis == CHANNEL ? -1 : source_axis(rank, axis);
        lifted[axis] = source > 0 ? taps[source - 1] : (Taps){1, 1, 1, 0};
    }
}

void lift_job(const Job *job, ImageJob *lifted) {
    const Node *node = job->node;
    lifted->box = lifted_box(job->box);
    for (int i = 0; i <= node->n_in; i++) {
        lifted->tensors[i] = job->in[i];
        if (i < node->n_in && node->in[i]->prim == PRIM_PACK) continue;
        lift(job->in[i].strides, job->box->rank, 0, lifted->strides[i]);
        lifted->tensors[i].strides = lifted->strides[i];
    }
    lifted->job = (Job){node, &lifted->box, lifted->tensors, lifted->tensors + node->n_in, job->scratch};
}
