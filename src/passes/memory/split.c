/* Cuts a box into a piece per thread. Shares are fixed, so a thread tends to stay on the rows that it produced. */
#include <math.h>
#include <stdlib.h>

#include "passes/memory/planner.h"

static int64_t grains(const Node *step, const Box *box, int axis) {
    return ceil_div(length(box->axis[axis]), max64(step->offer->grain.dim[axis], 1));
}

/* The first piece is the largest. */
Box piece_of(const Node *step, const Box *box, const Shape *pieces, int64_t index) {
    Box piece = *box;
    for (int axis = box->rank - 1; axis >= 0; index /= pieces->dim[axis--]) {
        int64_t count = pieces->dim[axis], which = index % count;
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

/* A gather may read anywhere in its table, but reads only what it picks, and the rest of a cache line per index. */
static int64_t picked_bytes(const Node *gather, const Box *box) {
    Box indices = needed_box(gather, 1, box);
    return bytes_moved(gather, box) + SNUG_ALIGNMENT * box_volume(&indices);
}

/* A product of batches claims all of its packed operand, but reads only the matrices of the box. */
static int64_t own_matrices(const Node *product, const Box *box, int64_t bytes) {
    const Node *b = product->in[WEIGHTS]->in[0];
    if (b->constant || b->shape.rank != box->rank) return bytes;
    for (int axis = 0; axis < box->rank - 2; axis++)
        if (b->shape.dim[axis] > 1) bytes = bytes / b->shape.dim[axis] * length(box->axis[axis]);
    return bytes;
}

Traffic traffic_of(const Node *step, const Box *box) {
    Traffic traffic = {0, bytes_moved(step, box)};
    for (int i = 0; i < step->n_in; i++) {
        Box needed = needed_box(step, i, box);
        int64_t bytes = bytes_moved(step->in[i], &needed);
        if (step->prim == PRIM_GATHER && i == 0) bytes = min64(bytes, picked_bytes(step, box));
        if (step->prim == PRIM_MATMUL && i == WEIGHTS && step->piece.whole_depth)
            bytes = bytes / step->piece.whole_depth * last_extent(step->in[0]);
        if (step->prim == PRIM_MATMUL && i == WEIGHTS && step->in[i]->prim == PRIM_PACK)
            bytes = own_matrices(step, box, bytes);
        *(step->in[i]->constant ? &traffic.weights : &traffic.activations) += bytes;
    }
    return traffic;
}

/* Threads own rows by default. A piece waits for its halo; one cut across that also waits for most of its input, and
 * makes its readers wait, unless it follows a producer that was cut the same way. */
static double foreign_bytes(const Planner *p, const Node *step, const Box *box, const Box *piece, const Shape *pieces,
                            int band_axis) {
    if (step->prim == PRIM_PACK) return 0; /* it claims all of its inputs, but a piece reads only its share */
    int last = box->rank - 1;
    double across = (double)(pieces->dim[last] * (band_axis == UNBANDED ? 1 : pieces->dim[band_axis])), bytes = 0;
    double for_readers = (double)bytes_moved(step, piece) * (1 - 1 / across);
    for (int i = 0; i < step->n_in && volume(pieces) > 1; i++) {
        const Node *x = step->in[i];
        if (x->constant || storage_of(p, x)->class == BUFFER_INPUT) continue;
        Box needed = needed_box(step, i, piece), all = needed_box(step, i, box);
        double read = (double)bytes_moved(x, &needed), own = (double)bytes_moved(x, &all) / (double)volume(pieces);
        bool cuts_columns = x->shape.rank && length(needed.axis[needed.rank - 1]) < length(all.axis[all.rank - 1]);
        if (cuts_columns && band_axis == UNBANDED && storage_of(p, x)->by_columns) {
            for_readers = i ? for_readers : 0;
            continue;
        }
        bytes += fmax(read - own, read * (1 - 1 / across));
    }
    return bytes + for_readers;
}

static double try_split(const Planner *p, const Node *step, const Box *box, Split *split, int band_axis) {
    const Machine *machine = &p->options.machine;
    Box piece = piece_of(step, box, &split->pieces, 0);
    Traffic traffic = traffic_of(step, &piece);
    split->wait_seconds = foreign_bytes(p, step, box, &piece, &split->pieces, band_axis) / machine->peer_bandwidth;
    double seconds = step->offer->cost(step, &piece).seconds;
    return with_weights(p, seconds, (double)traffic.weights) + split->wait_seconds +
           (double)traffic.activations / machine->shared_bandwidth;
}

/* Weights are prefetched, so the arithmetic hides them until it runs short. */
double with_weights(const Planner *p, double seconds, double bytes) {
    const Machine *m = &p->options.machine;
    return overlapped(seconds, bytes / (p->weight_bytes > m->shared_cache ? m->memory_bandwidth : m->shared_bandwidth));
}

static int largest_factor(int n) {
    int largest = 1;
    for (int factor = 2; n > 1; factor++)
        for (; n % factor == 0; n /= factor) largest = factor;
    return largest;
}

/* Each prime factor of the thread count goes to the axis where it helps most; outer axes win ties. */
Split choose_split(const Planner *p, const Node *step, const Box *box, int band_axis) {
    const Machine *machine = &p->options.machine;
    Split best = {{.rank = box->rank}};
    for (int axis = 0; axis < box->rank; axis++) best.pieces.dim[axis] = 1;
    if (machine->threads == 1 || !box->rank) return best;
    double least = try_split(p, step, box, &best, band_axis) - machine->barrier_seconds;
    for (int left = machine->threads, factor; left > 1 && least > 0; left /= factor) {
        factor = largest_factor(left);
        const Shape before = best.pieces;
        for (int axis = 0; axis < box->rank; axis++) {
            Split split = {before};
            split.pieces.dim[axis] = min64(before.dim[axis] * factor, grains(step, box, axis));
            if (split.pieces.dim[axis] <= before.dim[axis]) continue;
            double seconds = try_split(p, step, box, &split, band_axis);
            if (seconds >= least) continue;
            best = split;
            least = seconds * 0.98;
        }
    }
    return best;
}

void note_column_splits(const Planner *p) {
    for (int at = 0; at < p->main.count; at++) {
        const Node *step = p->main.steps[at];
        Box all = whole_box(&step->shape);
        alias_of(p, step)->storage->by_columns =
            all.rank && choose_split(p, step, &all, UNBANDED).pieces.dim[all.rank - 1] > 1;
    }
}
