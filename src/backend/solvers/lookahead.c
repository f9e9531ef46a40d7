#include "backend/solvers/lookahead.h"

/* Those of the box's first plane and of any that continue it, unless they are mostly gaps. */
static Lines lines_of(const Tensor *t, const Box *box) {
    int64_t pixels = length(box->axis[WIDTH]), channels = length(box->axis[CHANNEL]);
    int64_t floats = (pixels - 1) * t->strides[WIDTH] + channels;
    if (t->dtype != SNUG_F32 || t->strides[CHANNEL] > 1 || !box_volume(box) || floats <= 0 ||
        floats > 2 * pixels * channels)
        return (Lines){0};
    Shape first = box_start(box);
    Lines lines = {floats_at(t, offset_at(t, &first)), length(box->axis[HEIGHT]), t->strides[HEIGHT], floats};
    for (int axis = HEIGHT; axis >= BATCH && (t->strides[axis] == lines.floats || length(box->axis[axis]) == 1); axis--)
        lines = (Lines){lines.first, 1, 0, lines.floats * length(box->axis[axis])};
    return lines;
}

Lookahead plan_lookahead(const Tensor *first, const Box *first_box, const Tensor *second, const Box *second_box,
                         int64_t calls) {
    Lines a = lines_of(first, first_box), b = lines_of(second, second_box);
    /* The last portion of each line is short. */
    return (Lookahead){
        {a, b}, .portion = ceil_div(a.count * a.floats + b.count * b.floats, max64(calls - a.count - b.count, 1))};
}

void take_portion(Lookahead *lookahead, Gemm *gemm) {
    while (lookahead->box < COUNT(lookahead->boxes) && !lookahead->boxes[lookahead->box].count) lookahead->box++;
    if (lookahead->box == COUNT(lookahead->boxes)) return;
    Lines *lines = &lookahead->boxes[lookahead->box];
    gemm->upcoming = lines->first + lookahead->done;
    gemm->upcoming_bytes = min64(lookahead->portion, lines->floats - lookahead->done) * (int64_t)sizeof(float);
    lookahead->done += lookahead->portion;
    if (lookahead->done < lines->floats) return;
    lookahead->done = 0;
    lines->first += lines->stride;
    lines->count--;
}
