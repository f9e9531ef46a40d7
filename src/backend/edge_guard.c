#include "backend/edge_guard.h"

#include "backend/elementwise.h"
#include "graph/builders.h"
#include "graph/reference.h"

/* A guard is the gradient's node with two more inputs, which its epilogue does not read. */
static int quick_input(const Node *guard) { return guard->n_in - 2; }
static int total_input(const Node *guard) { return guard->n_in - 1; }

static Cost cost(const Node *guard, const Box *box) {
    const Epilogue *copying = state_of(guard);
    return (Cost){CYCLE * (double)ceil_div(box_volume(box), copying->kernels->lanes)};
}

static bool run(const Job *job) {
    const Tensor *quick = &job->in[quick_input(job->node)], *total = &job->in[total_input(job->node)];
    if (!isfinite(*floats_at(total, total->offset))) return reference_fill(job->node, job->in, job->out, job->box);
    Shape corner = box_start(job->box);
    if (element_at(quick, &corner) != element_at(job->out, &corner))
        run_tail_from(state_of(job->node), job, quick, job->box, NULL);
    return true;
}

bool is_edge_guard(const Node *step) { return step->offer && step->offer->run == run; }

static bool reaches_beyond_dy(const Node *dx) {
    for (int axis = 1; axis < dx->shape.rank - 1; axis++) {
        Taps taps = dx->conv.taps[axis - 1];
        if ((taps.size - 1) * taps.dilation - taps.pad >= taps.stride ||
            floor_div(dx->shape.dim[axis] - 1 + taps.pad, taps.stride) >= dx->in[0]->shape.dim[axis])
            return true;
    }
    return false;
}

/* NULL if it is known to be finite. A sum that only overflows costs time, and nothing else. */
static Value doubtful_total(Graph *g, Value weights) {
    Value total = cast(g, (Value)viewed(weights), SNUG_F32);
    for (int axis = 0; axis < total->shape.rank; axis++) total = reduce(g, FOLD_SUM, total, 1U << axis);
    const float *known = evaluate(g, total);
    if (known && isfinite(*known)) return NULL;
    Shape ones = weights->shape;
    for (int axis = 0; axis < ones.rank; axis++) ones.dim[axis] = 1;
    return reshape(g, total, ones);
}

static Value guard_gradient(Graph *g, Value dx, void *context) {
    if (dx->prim != PRIM_CONV || dx->conv.direction != CONV_BACKWARD_DATA || core_dtype(dx) != SNUG_F32 ||
        !volume(&dx->shape) || !reaches_beyond_dy(dx))
        return KEEP;
    Value total = doubtful_total(g, dx->in[WEIGHTS]);
    if (!total) return KEEP;
    Value quick = add_node(g, *dx);
    quick->is_part = quick->is_final = false;
    Node guard = *dx;
    guard.n_in += 2;
    guard.in = memcpy(NEW(g->pool, Value, guard.n_in), dx->in, dx->n_in * sizeof(Value));
    guard.in[quick_input(&guard)] = quick;
    guard.in[total_input(&guard)] = total;
    const Epilogue *copying = context;
    Offer offer = {"edge_guard", .grain = row_grain(dx, copying->kernels->lanes), cost, 1U << quick_input(&guard), run,
                   copying};
    /* A band would be copied, while the whole is made in the output. */
    if (dx->is_final && is_dense(&dx->shape, &dx->strides)) offer.grain = dx->shape;
    guard.offer = pool_copy(g->pool, &offer, 1, sizeof offer);
    Value result = add_node(g, guard);
    result->strides = dx->strides;
    return result;
}

void guard_edges(Graph *g, const Preferences *preferences) {
    Epilogue copying = {preferences->cpu->kernels, .bias = -1, .addend = -1};
    rewrite(g, guard_gradient, pool_copy(g->pool, &copying, 1, sizeof copying));
}
