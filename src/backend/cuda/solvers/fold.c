/* Contractions on the plain cores, and sums that are split for want of other parallel work. */
#include <stdlib.h>

#include "backend/cuda/solvers/parts.h"

/* How the threads share a contraction. */
typedef struct {
    Contraction c; /* with all outputs as rows */
    bool multiplies, adjacent;
    int width, lanes;
} Folding;

/* Neighbouring threads get neighbours in the left operand, which is most of what is read. */
static Contraction with_one_walk(const Contraction *c) {
    Contraction flat = *c;
    flat.batch = flat.columns = flat.rows = (Walk){0};
    const Walk *walks[] = {&c->columns, &c->rows, &c->batch};
    for (int w = 0; w < COUNT(walks); w++) {
        for (const Digit *digit = walks[w]->digits; digit < walks[w]->digits + walks[w]->count; digit++) {
            Digit *place = &flat.rows.digits[flat.rows.count++];
            for (; place > flat.rows.digits && llabs(place[-1].strides[LEFT]) > llabs(digit->strides[LEFT]); place--)
                *place = place[-1];
            *place = *digit;
        }
    }
    return flat;
}

/* How far apart the loads of neighbouring threads are, if they differ in the walk's fastest digit. */
static int64_t spread(const Walk *walk, bool multiplies) {
    if (!walk->count) return 2 * WARP + 1;
    return min64(llabs(first_stride(walk, LEFT)), WARP) + multiplies * min64(llabs(first_stride(walk, RIGHT)), WARP);
}

static int run_width(const Work *work, const Contraction *c) {
    const Digit *first = c->rows.digits;
    if (!c->rows.count || first->out_step != 1 || first->position_step || llabs(first->strides[LEFT]) > 1) return 1;
    int64_t multiples = first->extent | c->out.dim[first->out_axis];
    for (const Digit *other = first + 1; other < first + c->rows.count; other++)
        if (other->out_axis == first->out_axis) multiples |= other->out_step;
    return widest_run(work, multiples);
}

static Folding share_out(const Device *device, const Work *work, const Contraction *c, int64_t splits) {
    enum { FEWEST_TERMS = 4, FEWEST_TEAMS = 8 };
    Folding f = {*c, work->n_core > 1};
    int64_t depth = ceil_div(walk_count(&c->depth), splits);
    f.adjacent = depth >= WARP && spread(&c->depth, f.multiplies) < spread(&f.c.rows, f.multiplies);
    f.width = f.adjacent ? 1 : run_width(work, &f.c);
    int64_t teams = walk_count(&f.c.rows) / f.width * splits;
    int64_t wanted = max64(enough_threads(device) / teams, f.adjacent ? WARP : 1);
    int64_t most = f.adjacent ? USUAL_THREADS : USUAL_THREADS / FEWEST_TEAMS;
    f.lanes = power_of_two_below(min64(min64(wanted, most), depth / FEWEST_TERMS));
    return f;
}

static double arithmetic_seconds(const Device *device, const Folding *f, int64_t splits) {
    const double cycles_per_step = 8, cycles_per_term = 2, waiting_per_step = 300;
    double depth = (double)walk_count(&f->c.depth), runs = (double)walk_count(&f->c.rows) / f->width;
    double scattered = (double)spread(f->adjacent ? &f->c.depth : &f->c.rows, f->multiplies) / f->width;
    double issuing = runs * depth * (cycles_per_step + cycles_per_term * f->width + 4 * scattered) / 64;
    return fmax(issuing / device->processors, waiting_per_step * depth / f->lanes / (double)splits) / device->hertz;
}

static void add_fold(Script *script, const Work *work, const Contraction *c, Fold fold, int64_t splits) {
    Folding f = share_out(script->device, work, c, splits);
    add_seconds(script, work, arithmetic_seconds(script->device, &f, splits));
    Walk outputs = f.c.rows;
    Digit *first = outputs.digits;
    Kernel k = begin_kernel(script, work, first->out_axis, f.width);
    for (Side side = LEFT; side <= RIGHT; side++) {
        say(&k, "constexpr Index %c_STEP = %lld, %c_AT_ONCE = %d;", "AB"[side], (long long)first -> strides[side],
            "AB"[side], has_packed_runs(&f.c, &f.c.rows, &work->in[side && f.multiplies], side, f.width));
        first->strides[side] *= f.width;
    }
    first->extent /= f.width;
    first->out_step *= f.width;
    say(&k, "using Factor = In%d;\nconstexpr bool MULTIPLIES = %d;", f.multiplies, f.multiplies);
    say(&k, "constexpr Fold FOLD = Fold(%d);", fold);
    say_walk(&k, "Outputs", &outputs);
    write_contraction(&k, c, splits);
    Grid grid = say_teams(&k, walk_count(&outputs), f.lanes, f.adjacent);
    grid.splits = splits;
    end_kernel(&k, "fold.cuh", grid, 1);
}

/* In the order of `out`, and through x alike. */
static Walk walk_over(const Operand *out, const Operand *x) {
    Walk walk = walk_result(out, -1);
    for (Digit *digit = walk.digits; digit < walk.digits + walk.count; digit++)
        digit->strides[LEFT] = x->strides.dim[digit->out_axis];
    return walk;
}

/* It is a sum of one term, or of none. */
Operand with_padded_rows(Script *script, const Operand *x, Shape order, int64_t extent) {
    int axis = (int)order.dim[order.rank - 1];
    Shape shape = x->shape;
    shape.dim[axis] = extent;
    Work work = {{*x}, take_scratch(script, x->dtype, shape, order), .n_in = 1, .n_core = 1, .core = x->dtype};
    Contraction c = {.rows = walk_over(&work.out, x), .limits = {x->shape.dim[axis]}};
    c.rows.digits->position_step = 1;
    add_fold(script, &work, &c, FOLD_SUM, 1);
    return work.out;
}

/* ---- Split sums ---- */

double slab_seconds(const Device *device, const Work *work, int64_t splits) {
    const double slab_passes = 1.6;
    return slab_passes * (double)splits * (double)bytes_of(work->core, volume(&work->out.shape)) / device->bandwidth;
}

/* Near enough to the result's order that the last kernel moves whole sectors of both, but with a product's rows or its
 * columns as neighbours, which is how it stores them. */
static Shape slab_order(const Operand *out) {
    Shape order = identity_order(out->shape.rank);
    for (int place = 0; place < order.rank && out->strides.dim[order.rank - 1] > 1; place++)
        order.dim[place] = (place + order.rank - 1) % order.rank;
    return order;
}

Work begin_split(Script *script, const Work *work, Fold fold, int64_t splits) {
    if (splits == 1) return *work;
    Work parts = *work;
    parts.n_in = work->n_core;
    parts.expr = (Expr){0};
    parts.out = take_scratch(script, work->core, work->out.shape, slab_order(&work->out));
    parts.adds_atomically = script->device->options.atomics && fold == FOLD_SUM && work->core == SNUG_F32;
    if (parts.adds_atomically) {
        add_map(script, (Work){.out = parts.out, .expr = {1, &(Instr){OP_CONSTANT, SNUG_F32}}, SNUG_F32});
        return parts;
    }
    parts.slab_stride = (script->scratch_bytes - parts.out.address.offset) / element_bytes(work->core);
    take_scratch(script, work->core, SHAPE(splits - 1, parts.slab_stride), identity_order(2));
    script->seconds += slab_seconds(script->device, work, splits);
    return parts;
}

void end_split(Script *script, const Work *work, const Work *parts, Fold fold, int64_t splits) {
    if (splits == 1) return;
    Work last = epilogue_on(script, work, &parts->out);
    if (parts->adds_atomically) {
        add_map(script, last);
        return;
    }
    /* The map's first input becomes the fold's own. */
    Instr *instrs = (Instr *)last.expr.instrs;
    for (int at = 0; at < last.expr.count; at++)
        if (instrs[at].op == OP_LOAD && !instrs[at].imm.i) instrs[at].op = OP_RESULT;
    last.n_core = 1;
    last.core = work->core;
    Contraction c = {.rows = walk_over(&work->out, &parts->out), .depth = {{{splits, {parts->slab_stride}}}, 1}};
    add_fold(script, &last, &c, fold, 1);
}

/* ---- Solvers ---- */

static int64_t count_splits(const Device *device, const Work *work, const Contraction *c, Fold fold) {
    enum { FEWEST_TERMS = 16, WORTH_A_LAUNCH = 4, MOST = 1024 };
    if (fold == FOLD_ARGMAX || dtypes[work->core].bits < 32) return 1;
    Folding f = share_out(device, work, c, 1);
    int64_t threads = walk_count(&f.c.rows) / f.width * f.lanes;
    int64_t possible = walk_count(&c->depth) / f.lanes / FEWEST_TERMS;
    return possible < WORTH_A_LAUNCH ? 1 : clamp64(enough_threads(device) / threads, 1, min64(possible, MOST));
}

static const char *write_fold(Script *script) {
    const Node *node = script->node;
    const Work *work = &script->work;
    Fold fold = node->prim == PRIM_REDUCE   ? node->reduce.fold
                : node->prim == PRIM_WINDOW ? node->window.fold
                                            : FOLD_SUM;
    if (has_weights(node)) order_weights(script, identity_order(node->shape.rank));
    Contractions all = contractions_of(script, work);
    for (int i = 0; i < all.count; i++) all.parts[i] = with_one_walk(&all.parts[i]);
    int64_t splits = decide(script, count_splits(script->device, work, all.parts, fold));
    Work parts = begin_split(script, work, fold, splits);
    for (int i = 0; i < all.count; i++) add_fold(script, &parts, &all.parts[i], fold, splits);
    end_split(script, work, &parts, fold, splits);
    return NULL;
}

const Solver cuda_reduce_solver = CUDA_SOLVER("cuda_reduce", PRIM_REDUCE, 1, write_fold);
const Solver cuda_pool_solver = CUDA_SOLVER("cuda_pool", PRIM_WINDOW, 1, write_fold);
const Solver cuda_matmul_solver = CUDA_SOLVER("cuda_matmul", PRIM_MATMUL, 1, write_fold);
const Solver cuda_conv_solver = CUDA_SOLVER("cuda_conv", PRIM_CONV, 1, write_fold);
