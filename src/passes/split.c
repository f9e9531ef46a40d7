/* Cuts a box into a piece per thread. Shares are fixed, so a thread tends to stay on the rows that it produced. */
#include <stdlib.h>

#include "passes/memory.h"

static int64_t grains(const Node *step, const Box *box, int axis) {
    return ceil_div(length(box->axis[axis]), max64(step->offer->grain.dim[axis], 1));
}

/* The first piece is the largest. */
Box piece_of(const Node *step, const Box *box, const Shape *split, int64_t index) {
    Box piece = *box;
    for (int axis = box->rank - 1; axis >= 0; index /= split->dim[axis--]) {
        int64_t count = split->dim[axis], which = index % count;
        if (count == 1) continue;
        int64_t total = grains(step, box, axis), grain = step->offer->grain.dim[axis];
        Span whole = box->axis[axis];
        piece.axis[axis] = (Span){whole.lo + ceil_div(total * which, count) * grain,
                                  min64(whole.lo + ceil_div(total * (which + 1), count) * grain, whole.hi)};
    }
    return piece;
}

/* Memory moves in cache lines, so a narrow slice of each row costs more than its size. */
static int64_t bytes_moved(const Node *x, const Box *box) {
    int64_t elements = 1, line = SNUG_ALIGNMENT * 8 / dtypes[x->dtype].bits;
    for (int axis = 0; axis < box->rank; axis++) {
        int64_t count = length(box->axis[axis]), stride = llabs(x->strides.dim[axis]);
        if (stride) elements *= stride == 1 && count < x->shape.dim[axis] ? count + line : count;
    }
    return bytes_of(x->dtype, elements);
}

Traffic traffic_of(const Node *step, const Box *box) {
    Traffic traffic = {0, bytes_moved(step, box)};
    for (int i = 0; i < step->n_in; i++) {
        Box needed = needed_box(step, i, box);
        *(step->in[i]->constant ? &traffic.weights : &traffic.activations) += bytes_moved(step->in[i], &needed);
    }
    return traffic;
}

/* Weights are prefetched and shared; activations that another thread wrote are waited for. */
static double piece_seconds(const Machine *machine, const Node *step, const Box *box, const Shape *split, int avoid) {
    Box piece = piece_of(step, box, split, 0);
    Traffic traffic = traffic_of(step, &piece);
    double bytes = (double)traffic.activations + 0.5 * (double)traffic.weights;
    bool crosses = split->dim[box->rank - 1] > 1 || (avoid >= 0 && split->dim[avoid] > 1);
    return step->offer->cost(step, &piece).seconds + (crosses ? 1.5 : 1) * bytes / machine->shared_bandwidth;
}

static int largest_factor(int n) {
    int largest = 1;
    for (int factor = 2; n > 1; factor++)
        for (; n % factor == 0; n /= factor) largest = factor;
    return largest;
}

/* Each prime factor of the thread count goes to the axis where it helps most; outer axes win ties. */
Shape choose_split(const Machine *machine, const Node *step, const Box *box, int avoid) {
    Shape best = {.rank = box->rank};
    for (int axis = 0; axis < box->rank; axis++) best.dim[axis] = 1;
    if (machine->threads == 1 || !box->rank) return best;
    double least = piece_seconds(machine, step, box, &best, avoid) - machine->barrier_seconds;
    for (int left = machine->threads, factor; left > 1 && least > 0; left /= factor) {
        factor = largest_factor(left);
        const Shape before = best;
        for (int axis = 0; axis < box->rank; axis++) {
            Shape split = before;
            split.dim[axis] = min64(split.dim[axis] * factor, grains(step, box, axis));
            double seconds =
                split.dim[axis] > before.dim[axis] ? piece_seconds(machine, step, box, &split, avoid) : least;
            if (seconds >= least) continue;
            best = split;
            least = seconds * 0.98;
        }
    }
    return best;
}
