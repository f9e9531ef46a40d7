#include "backend/cuda/contraction.h"

#include "backend/solvers/geometry.h"

void add_digit(Walk *walk, Digit digit) {
    if (digit.extent != 1) walk->digits[walk->count++] = digit;
}

int64_t walk_count(const Walk *walk) {
    int64_t count = 1;
    for (int i = 0; i < walk->count; i++) count *= walk->digits[i].extent;
    return count;
}

Walk walk_result(const Operand *out, int skipped) {
    Walk walk = {0};
    Shape order = storage_order(&out->shape, &out->strides);
    for (int place = order.rank - 1; place >= 0; place--) {
        int axis = (int)order.dim[place];
        if (axis != skipped) add_digit(&walk, (Digit){out->shape.dim[axis], .out_axis = axis, .out_step = 1});
    }
    return walk;
}

/* ---- Runs ---- */

/* How many digits such a run spans, or -1. */
static int digits_of_run(const Walk *walk, Side side, int count) {
    int used = 0;
    for (int64_t covered = 1; covered % count; covered *= walk->digits[used++].extent) {
        const Digit *digit = &walk->digits[used];
        if (used == walk->count || digit->strides[side] != covered * first_stride(walk, side) ||
            (side == LEFT && digit->position_step))
            return -1;
    }
    return used;
}

bool has_runs(const Walk *walk, Side side, int count) { return digits_of_run(walk, side, count) >= 0; }

bool has_packed_runs(const Contraction *c, const Walk *walk, const Operand *x, Side side, int count) {
    int used = digits_of_run(walk, side, count);
    if (used < 0 || dtypes[x->dtype].bits < 8 || (count > 1 && first_stride(walk, side) != 1) ||
        x->alignment < min64(count * element_bytes(x->dtype), WIDEST_ACCESS) || c->offsets[side] % count)
        return false;
    const Walk *all[] = {&c->batch, &c->rows, &c->columns, &c->depth};
    for (int w = 0; w < COUNT(all); w++)
        for (int i = all[w] == walk ? used : 0; i < all[w]->count; i++)
            if (all[w]->digits[i].strides[side] % count) return false;
    return true;
}

/* ---- Steps without an image ---- */

static Contraction of_reduction(const Node *node, const Work *work) {
    Contraction c = {0};
    const Operand *x = work->in;
    for (int64_t axis = x->shape.rank - 1, terms = 1; axis >= 0; axis--) {
        bool is_folded = node->reduce.axes >> axis & 1;
        int64_t other = work->n_core > 1 ? work->in[1].strides.dim[axis] : is_folded ? terms : 0;
        add_digit(is_folded ? &c.depth : &c.rows,
                  (Digit){x->shape.dim[axis], {x->strides.dim[axis], other}, (int)axis, !is_folded});
        if (is_folded) terms *= x->shape.dim[axis];
    }
    return c;
}

/* Matrices that share their right operand are one taller matrix. */
static Contraction of_matmul(const Work *work) {
    Contraction c = {0};
    const int64_t *a = work->in[0].strides.dim, *b = work->in[1].strides.dim, *extents = work->out.shape.dim;
    int column = work->out.shape.rank - 1, row = column - 1;
    add_digit(&c.depth, (Digit){work->in[0].shape.dim[column], {a[column], b[row]}});
    add_digit(&c.columns, (Digit){extents[column], {0, b[column]}, column, 1});
    add_digit(&c.rows, (Digit){extents[row], {a[row], 0}, row, 1});
    for (int axis = row - 1; axis >= 0; axis--)
        add_digit(b[axis] ? &c.batch : &c.rows, (Digit){extents[axis], {a[axis], b[axis]}, axis, 1});
    return c;
}

/* ---- Steps whose left operand is an image ---- */

/* Makes the digit move through spatial axis `axis` of the image too. */
static Digit over_image(Digit digit, const Operand *x, int axis, int64_t step) {
    digit.strides[LEFT] = step * x->strides.dim[axis + 1];
    digit.position_axis = axis;
    digit.position_step = step;
    return digit;
}

static void start_image(Contraction *c, const Operand *x, int axis, int64_t pad) {
    c->position[axis] = -pad;
    c->offsets[LEFT] -= pad * x->strides.dim[axis + 1];
    c->limits[axis] = x->shape.dim[axis + 1];
}

/* Positions are not counted on an axis where all are inside, or none. */
static void drop_needless_limit(Contraction *c, int axis) {
    Digit *moving[4 * MAX_SPATIAL];
    int count = 0;
    int64_t lowest = c->position[axis], highest = lowest;
    Walk *all[] = {&c->batch, &c->rows, &c->depth};
    for (int w = 0; w < COUNT(all); w++) {
        for (Digit *digit = all[w]->digits; digit < all[w]->digits + all[w]->count; digit++) {
            if (!digit->position_step || digit->position_axis != axis) continue;
            *(digit->position_step < 0 ? &lowest : &highest) += digit->position_step * (digit->extent - 1);
            moving[count++] = digit;
        }
    }
    bool is_empty = !c->limits[axis];
    if (!is_empty && (lowest < 0 || highest >= c->limits[axis])) return;
    while (count) moving[--count]->position_step = 0;
    c->position[axis] = -is_empty;
    c->limits[axis] = is_empty;
}

static Contraction with_limits(Contraction c, const Work *work) {
    for (int axis = 0; axis < work->out.shape.rank - 2; axis++) drop_needless_limit(&c, axis);
    return c;
}

static Contraction of_window(const Node *node, const Work *work) {
    Contraction c = {0};
    const Operand *x = work->in;
    int last = x->shape.rank - 1;
    add_digit(&c.rows, (Digit){x->shape.dim[last], {x->strides.dim[last]}, last, 1});
    for (int64_t axis = last - 2, pitch = 1; axis >= 0; pitch *= x->shape.dim[axis-- + 1]) {
        Taps taps = node->window.taps[axis];
        Digit pixel = {node->shape.dim[axis + 1], {0, taps.stride * pitch}, (int)axis + 1, 1};
        add_digit(&c.rows, over_image(pixel, x, (int)axis, taps.stride));
        add_digit(&c.depth, over_image((Digit){taps.size, {0, taps.dilation * pitch}}, x, (int)axis, taps.dilation));
        start_image(&c, x, (int)axis, taps.pad);
        c.offsets[RIGHT] -= taps.pad * pitch;
    }
    add_digit(&c.rows, (Digit){x->shape.dim[0], {x->strides.dim[0]}, 0, 1});
    return with_limits(c, work);
}

/* The "v4r4r2" scheme: the rows are a filter's elements, and the depth is all pixels. */
static Contraction of_weight_gradient(const Node *node, const Work *work) {
    Contraction c = {.counts_padding = true};
    const Operand *x = &work->in[0], *dy = &work->in[1];
    int last = x->shape.rank - 1;
    int64_t inputs = node->shape.dim[last - 1], outputs = last_extent(node) / node->conv.groups;
    int64_t x_channel = x->strides.dim[last], dy_channel = dy->strides.dim[last];
    add_digit(&c.batch, (Digit){node->conv.groups, {inputs * x_channel, outputs * dy_channel}, last, outputs});
    add_digit(&c.columns, (Digit){outputs, {0, dy_channel}, last, 1});
    add_digit(&c.rows, (Digit){inputs, {x_channel}, last - 1, 1});
    for (int axis = last - 2; axis >= 0; axis--) {
        Taps taps = node->conv.taps[axis];
        Digit pixel = {dy->shape.dim[axis + 1], {0, dy->strides.dim[axis + 1]}};
        add_digit(&c.rows, over_image((Digit){taps.size, .out_axis = axis, .out_step = 1}, x, axis, taps.dilation));
        add_digit(&c.depth, over_image(pixel, x, axis, taps.stride));
        start_image(&c, x, axis, taps.pad);
    }
    add_digit(&c.depth, (Digit){x->shape.dim[0], {x->strides.dim[0], dy->strides.dim[0]}});
    return with_limits(c, work);
}

/* Neighbouring pixel classes of one axis (see geometry.h) that differ only in where they start, and by equal steps. */
typedef struct {
    int64_t first, count;
    int64_t pixels, spacing; /* of each class */
    Taps taps;
    TapRange range;
    int64_t tap_shift, pad_shift; /* from one class to the next */
} ClassRun;

typedef struct {
    ClassRun *runs;
    int count;
} ClassRuns;

static bool extends(ClassRun *run, const ClassRun *next) {
    int64_t tap_shift = next->range.first - run->range.first, pad_shift = next->taps.pad - run->taps.pad;
    if (next->pixels != run->pixels || next->taps.size != run->taps.size) return false;
    if (run->count == 1) run->tap_shift = tap_shift, run->pad_shift = pad_shift;
    return tap_shift == run->count * run->tap_shift && pad_shift == run->count * run->pad_shift;
}

static ClassRuns classes_of(Pool *pool, const Node *node, int axis) {
    Taps taps = node->conv.taps[axis];
    int64_t extent = node->shape.dim[axis + 1];
    ClassRuns found = {0};
    if (node->conv.direction == CONV_FORWARD) {
        APPEND(pool, found.runs, found.count, (ClassRun){0, 1, extent, 1, taps, {0, -1}});
        return found;
    }
    for (int64_t pixel = 0; pixel < min64(taps.stride, extent); pixel++) {
        ClassRun class = {pixel, 1, ceil_div(extent - pixel, taps.stride), taps.stride};
        class.taps = backward_taps(taps, pixel, &class.range);
        if (found.count && extends(&found.runs[found.count - 1], &class))
            found.runs[found.count - 1].count++;
        else
            APPEND(pool, found.runs, found.count, class);
    }
    return found;
}

static void add_axis(Contraction *c, const Work *work, int axis, const ClassRun *run) {
    const Operand *x = work->in;
    int64_t tap = work->in[WEIGHTS].strides.dim[axis];
    Digit pixel = {run->pixels, .out_axis = axis + 1, .out_step = run->spacing};
    Digit class = {run->count, {0, run->tap_shift * tap}, axis + 1, 1};
    add_digit(&c->rows, over_image(pixel, x, axis, run->taps.stride));
    add_digit(&c->depth, over_image((Digit){run->taps.size, {0, -run->range.step * tap}}, x, axis, run->taps.dilation));
    add_digit(&c->batch, over_image(class, x, axis, -run->pad_shift));
    start_image(c, x, axis, run->taps.pad);
    c->offsets[RIGHT] += run->range.first * tap;
    c->out.dim[axis + 1] = run->first;
}

/* Forward, and the "v4r1" data gradient: the rows are pixels, and the depth is taps by channels. */
static Contraction of_classes(const Node *node, const Work *work, const ClassRuns *axes, const Shape *which) {
    bool forward = node->conv.direction == CONV_FORWARD;
    Contraction c = {.fill = node->conv.fill, .counts_padding = forward};
    const Operand *x = work->in;
    const int64_t *w = work->in[WEIGHTS].strides.dim;
    int last = x->shape.rank - 1;
    int64_t groups = node->conv.groups, inputs = x->shape.dim[last] / groups, outputs = last_extent(node) / groups;
    int64_t channel = x->strides.dim[last];
    add_digit(&c.batch, (Digit){groups, {inputs * channel, (forward ? outputs : inputs) * w[last]}, last, outputs});
    add_digit(&c.columns, (Digit){outputs, {0, w[last - !forward]}, last, 1});
    add_digit(&c.depth, (Digit){inputs, {channel, w[last - forward]}});
    for (int axis = last - 2; axis >= 0; axis--) add_axis(&c, work, axis, &axes[axis].runs[which->dim[axis]]);
    add_digit(&c.rows, (Digit){x->shape.dim[0], {x->strides.dim[0]}, 0, 1});
    return with_limits(c, work);
}

Contractions contractions_of(const Script *script, const Work *work) {
    const Node *node = script->node;
    Contractions found = {0};
    if (node->prim != PRIM_CONV || node->conv.direction == CONV_BACKWARD_WEIGHTS) {
        APPEND(script->pool, found.parts, found.count,
               node->prim == PRIM_REDUCE   ? of_reduction(node, work)
               : node->prim == PRIM_WINDOW ? of_window(node, work)
               : node->prim == PRIM_MATMUL ? of_matmul(work)
                                           : of_weight_gradient(node, work));
        return found;
    }
    ClassRuns axes[MAX_SPATIAL] = {0};
    Box all = {.rank = node->shape.rank - 2};
    for (int axis = 0; axis < all.rank; axis++)
        all.axis[axis].hi = (axes[axis] = classes_of(script->pool, node, axis)).count;
    Shape which = box_start(&all);
    do APPEND(script->pool, found.parts, found.count, of_classes(node, work, axes, &which));
    while (next_index(&all, &which));
    return found;
}
