/* Products on snug's own tensor-core kernel, with a variant for each size of tile. */
#include "backend/cuda/solvers/gemm.h"

static const struct {
    int rows, columns;
} tiles[] = {{128, 128}, {128, 256}, {128, 64}, {64, 64}, {64, 128}, {64, 32}, {256, 128}, {256, 64}};

static Shape tile_of(const Script *script) {
    return SHAPE(tiles[script->variant].rows, tiles[script->variant].columns);
}

/* Infinite if the tile does not fit. */
static double split_seconds(const Script *script, const Work *work, Contractions all, int64_t splits) {
    const Device *device = script->device;
    double seconds = splits > 1 ? LAUNCH_SECONDS + slab_seconds(device, work, splits) : 0;
    for (int i = 0; i < all.count; i++) {
        TiledGemm gemm = plan_gemm(device, work, &all.parts[i], tile_of(script), splits);
        seconds += gemm.blocks ? gemm_seconds(device, &gemm) : INFINITY;
    }
    return seconds;
}

/* The depth is split if there are too few tiles for the processors. */
static int64_t best_splits(const Script *script, const Work *work, Contractions all) {
    enum { MOST_BLOCKS = 4 };
    TiledGemm whole = plan_gemm(script->device, work, all.parts, tile_of(script), 1);
    int64_t most = min64(whole.stages, MOST_BLOCKS * script->device->processors / whole.tiles), best = 1;
    double least = split_seconds(script, work, all, 1);
    for (int64_t splits = 2; splits <= most; splits += 1 + splits / 32) {
        double seconds = split_seconds(script, work, all, splits);
        if (seconds < least) least = seconds, best = splits;
    }
    return least < INFINITY ? best : 0;
}

static const char *multiply(Script *script, const Work *work) {
    Contractions all = contractions_of(script, work);
    int64_t splits = decide(script, script->is_draft ? best_splits(script, work, all) : 0);
    if (!splits) return "needs more registers or shared memory than such a tile leaves";
    Work parts = begin_split(script, work, FOLD_SUM, splits);
    for (int i = 0; i < all.count; i++) {
        TiledGemm gemm = plan_gemm(script->device, work, &all.parts[i], tile_of(script), splits);
        /* Only strides that the planner has changed can make the tile too large now. */
        if (!gemm.blocks) gemm = plan_gemm(script->device, work, &all.parts[i], SHAPE(64, 32), splits);
        add_gemm(script, &parts, &gemm);
    }
    end_split(script, work, &parts, FOLD_SUM, splits);
    return NULL;
}

Shape filter_order(const Node *conv, bool outputs_first) {
    int last = conv->shape.rank - 1;
    Shape order = {last + 1, {last - !outputs_first}};
    for (int place = 1; place < last; place++) order.dim[place] = place - 1;
    order.dim[last] = last - outputs_first;
    return order;
}

/* Tiles are copied fastest along the depth. */
static Shape depth_last(const Node *node) {
    return node->prim == PRIM_MATMUL ? by_columns(node->shape.rank)
                                     : filter_order(node, node->conv.direction == CONV_FORWARD);
}

/* Reads the operands where they lie, whatever their layout. */
static const char *write_direct(Script *script) {
    const char *why_not = find_precision(script->device, &script->work, &(Precision){0});
    if (why_not) return why_not;
    if (has_weights(script->node)) order_weights(script, depth_last(script->node));
    return multiply(script, &script->work);
}

/* So many channels can be copied into a tile in wide pieces. */
static int64_t copyable(int64_t channels, Dtype dtype) {
    int64_t widest = WIDEST_ACCESS / element_bytes(dtype);
    return round_up(channels, channels > widest / 2 ? widest : widest / 2);
}

/* tf32 that is rounded in the copy need not pass through the kernel's registers. */
static Operand prepared(Script *script, const Operand *x, Shape order, Precision precision) {
    const Node *conv = script->node;
    if (!has_weights(conv)) return in_order(script, x, order);
    int64_t channels = last_extent(conv->in[LEFT]), padded = copyable(channels, conv->in[LEFT]->dtype);
    if (padded > channels && conv->conv.groups == 1) return with_padded_rows(script, x, order, padded);
    if (precision != TF32) return in_order(script, x, order);
    Operand copy = take_scratch(script, SNUG_F32, x->shape, order);
    copy.is_tf32 = true;
    add_copy(script, &copy, x);
    return copy;
}

/* A weight gradient's depth is all pixels, and dy has no padding: so with its channels first it may do as it is. */
static bool copies_well(Script *script, const Work *work) {
    const Contraction *c = contractions_of(script, work).parts;
    const Operand *dy = &work->in[RIGHT];
    return decide(script, has_packed_runs(c, &c->depth, dy, RIGHT, WIDEST_ACCESS / 2 / element_bytes(dy->dtype)));
}

/* Copies them to channels-last first. The kernel stores the result in any layout, so that needs no copy. */
static const char *write_transposing(Script *script) {
    const Node *node = script->node;
    Precision precision;
    const char *why_not = find_precision(script->device, &script->work, &precision);
    if (why_not) return why_not;
    if (has_weights(node)) order_weights(script, depth_last(node));
    Work work = script->work;
    Shape channels_last = identity_order(node->shape.rank);
    work.in[LEFT] = prepared(script, &work.in[LEFT], channels_last, precision);
    if (has_weights(node) || precision == TF32 || !copies_well(script, &work))
        work.in[RIGHT] =
            prepared(script, &work.in[RIGHT], has_weights(node) ? depth_last(node) : channels_last, precision);
    return script->scratch_bytes ? multiply(script, &work) : "has nothing to transpose";
}

const Solver tensor_matmul_solver = CUDA_SOLVER("tensor_matmul", PRIM_MATMUL, COUNT(tiles), write_direct);
const Solver tensor_conv_solver = CUDA_SOLVER("tensor_conv", PRIM_CONV, COUNT(tiles), write_direct);
const Solver transposing_conv_solver = CUDA_SOLVER("transposing_conv", PRIM_CONV, COUNT(tiles), write_transposing);
