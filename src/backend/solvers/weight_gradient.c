#include "backend/solvers/weight_gradient.h"

/* Slabs start at multiples of this along a line or a column, where Winograd's tiles do. */
enum { SLAB_GRAIN = 4 };

static int64_t slab_grain(int axis) { return axis >= HEIGHT ? SLAB_GRAIN : 1; }

static Box slab_pixels(const WeightGradient *s, int64_t slab) {
    Box pixels = whole_box(&s->pixels);
    int64_t extent = s->pixels.dim[s->slab_axis], grain = slab_grain(s->slab_axis), grains = ceil_div(extent, grain);
    pixels.axis[s->slab_axis] =
        (Span){grains * slab / s->slabs * grain, min64(grains * (slab + 1) / s->slabs * grain, extent)};
    return pixels;
}

/* As many as take little memory, have enough to sum, and cut some axis about evenly. */
static void choose_slabs(WeightGradient *s) {
    enum { MOST_SLABS = 16, MOST_FLOATS = 1 << 18, FEWEST_PIXELS = 256, EVEN_ENOUGH = 8 };
    int64_t pixels = volume(&s->pixels) / s->pixels.dim[CHANNEL];
    for (s->slabs = s->is_integer ? 1 : MOST_SLABS; s->slabs > 1; s->slabs /= 2) {
        if (s->slabs * volume(&s->filter) > MOST_FLOATS || s->slabs * FEWEST_PIXELS > pixels) continue;
        for (s->slab_axis = BATCH; s->slab_axis <= WIDTH; s->slab_axis++) {
            int64_t grains = ceil_div(s->pixels.dim[s->slab_axis], slab_grain(s->slab_axis));
            if (grains % s->slabs == 0 || grains >= EVEN_ENOUGH * s->slabs) return;
        }
    }
    s->slab_axis = BATCH;
}

/* The last axes of a box, a shape or strides, as those of a lifted filter. */
static Box filter_box(const Box *box) {
    Box filter = {.rank = IMAGE_RANK};
    for (int axis = 0, own = box->rank - IMAGE_RANK; axis < IMAGE_RANK; axis++, own++)
        filter.axis[axis] = own < 0 ? (Span){0, 1} : box->axis[own];
    return filter;
}

static Shape last_axes(const int64_t *numbers, int rank, int wanted, int64_t filler) {
    Shape last = {wanted};
    for (int axis = 0, own = rank - wanted; axis < wanted; axis++, own++)
        last.dim[axis] = own < 0 ? filler : numbers[own];
    return last;
}

static void sum_slab(const WeightGradient *s, const Job *job, int64_t slab, int64_t offset) {
    int rank = job->node->in[0]->shape.rank;
    Shape x = lifted_strides(job->in[0].strides, rank), dy = lifted_strides(job->in[1].strides, rank);
    Shape dw = last_axes(job->out->strides, job->box->rank, IMAGE_RANK, 0);
    Summation part = {job->in[0],           job->in[1],           *job->out,
                      filter_box(job->box), slab_pixels(s, slab), .scratch = job->scratch};
    part.x.strides = x.dim;
    part.dy.strides = dy.dim;
    part.dw.strides = dw.dim;
    part.dw.offset += offset;
    Span all = columns_of(job->box), *columns = &part.filter.axis[FILTER_OUT];
    for (; columns->lo < all.hi; columns->lo = columns->hi) {
        int64_t group = columns->lo / s->group_columns;
        columns->hi = s->method.spans_groups ? all.hi : min64((group + 1) * s->group_columns, all.hi);
        part.first_channel = group * s->filter.dim[FILTER_IN];
        s->method.sum(s, &part);
    }
}

static Cost slab_cost(const WeightGradient *s, const Box *box, Span slabs) {
    Box filter = filter_box(box);
    int64_t columns = length(columns_of(box)),
            at_once = s->method.spans_groups ? columns : min64(columns, s->group_columns);
    filter.axis[FILTER_OUT] = (Span){0, at_once};
    Cost total = {0};
    for (int64_t slab = slabs.lo; slab < slabs.hi; slab++) {
        Box pixels = slab_pixels(s, slab);
        Cost cost = s->method.cost(s, &filter, &pixels);
        total = (Cost){total.seconds + cost.seconds * (double)columns / (double)at_once,
                       max64(total.scratch, cost.scratch)};
    }
    return total;
}

/* ---- The step that fills the slabs, which is [slab] followed by the lifted filter ---- */

static bool run_slabs(const Job *job) {
    for (int64_t slab = job->box->axis[0].lo; slab < job->box->axis[0].hi; slab++)
        sum_slab(state_of(job->node), job, slab, slab * job->out->strides[0]);
    return true;
}

static Cost slabs_cost(const Node *node, const Box *box) { return slab_cost(state_of(node), box, box->axis[0]); }

/* ---- The convolution's own step ---- */

static void add_slabs(const WeightGradient *s, const Job *job) {
    Tensor slabs = job->in[0];
    slabs.strides += 1 + IMAGE_RANK - job->box->rank;
    Box rest = *job->box;
    int64_t columns = take_line(&rest, rest.rank - 1, (Tensor[]){slabs, *job->out}, 2);
    Shape at = box_start(&rest);
    do {
        Matrix terms = {floats_at(&slabs, offset_at(&slabs, &at)), job->in[0].strides[0], 1, SNUG_F32};
        s->windows.kernels->fold(&(Reducing){OP_ADD, s->slabs, columns, element_at(job->out, &at), terms});
    } while (next_index(&rest, &at));
}

static float *take_piece(const WeightGradient *s, Workspace *workspace) {
    return TAKE(workspace, float, taps_in(s) * s->piece_channels * s->piece_columns);
}

/* The columns are dense, and the other axes lie as in the result, so that the move is one transpose. */
static Tensor lay_out_piece(const Node *node, const Box *piece, float *room, Shape *strides) {
    Shape order = storage_order(&node->shape, &node->strides), first = box_start(piece);
    int last = order.rank - 1;
    int64_t stride = length(piece->axis[last]);
    strides->dim[last] = 1;
    for (int place = last; place >= 0; place--) {
        if (order.dim[place] == last) continue;
        strides->dim[order.dim[place]] = stride;
        stride *= length(piece->axis[order.dim[place]]);
    }
    return (Tensor){room, -offset_at(&(Tensor){.strides = strides->dim}, &first), strides->dim, SNUG_F32};
}

static void fill_by_pieces(const WeightGradient *s, const Job *job) {
    Workspace workspace = {job->scratch};
    float *room = take_piece(s, &workspace);
    void *scratch = take(&workspace, 0, 1);
    Box piece = *job->box;
    Span *in = &piece.axis[piece.rank - 2], *out = in + 1, channels = *in, columns = *out;
    for (; out->lo < columns.hi; out->lo = out->hi) {
        out->hi = min64(out->lo + s->piece_columns, columns.hi);
        for (in->lo = channels.lo; in->lo < channels.hi; in->lo = in->hi) {
            in->hi = min64(in->lo + s->piece_channels, channels.hi);
            Shape strides;
            Tensor sums = lay_out_piece(job->node, &piece, room, &strides);
            sum_slab(s, &(Job){job->node, &piece, job->in, &sums, scratch}, 0, 0);
            run_tail_from(&s->epilogue, job, &sums, &piece, scratch);
        }
    }
}

static bool run(const Job *job) {
    const WeightGradient *s = state_of(job->node);
    if (s->piece_channels) {
        fill_by_pieces(s, job);
        return true;
    }
    if (s->slabs > 1)
        add_slabs(s, job);
    else
        sum_slab(s, job, 0, 0);
    run_tail(&s->epilogue, job, job->box, job->scratch);
    return true;
}

static Cost cost(const Node *node, const Box *box) {
    const WeightGradient *s = state_of(node);
    Workspace registers = {0}, piece = {0};
    take_registers(&s->epilogue, &registers);
    take_piece(s, &piece);
    Cost sums = s->slabs > 1 ? (Cost){2 * CYCLE * (double)(s->slabs * box_volume(box)) / s->windows.kernels->lanes}
                             : slab_cost(s, box, (Span){0, 1});
    double moving = s->piece_channels ? CYCLE * (double)box_volume(box) / 4 : 0;
    return (Cost){sums.seconds + moving + tail_seconds(&s->epilogue, box),
                  piece.bytes + max64(sums.scratch, registers.bytes)};
}

const char *describe_gradient(const Problem *problem, WeightGradient *s) {
    const Node *node = problem->node, *x = node->in[0], *dy = node->in[1];
    if (node->conv.direction != CONV_BACKWARD_WEIGHTS) return "is not a weight gradient";
    bool is_integer = core_dtype(node) == SNUG_S32 && is_int8(x->dtype) && is_int8(dy->dtype);
    if (!is_integer && core_dtype(node) != SNUG_F32) return "is neither in f32 nor in int8";
    *s = (WeightGradient){windows_of(problem),
                          last_axes(node->shape.dim, node->shape.rank, IMAGE_RANK, 1),
                          lifted_shape(&dy->shape),
                          last_extent(node) / node->conv.groups,
                          needs_staging(x),
                          needs_staging(dy),
                          is_integer,
                          problem->cpu->kernels->gemm};
    s->width = panel_width(problem->cpu->kernels, s->group_columns);
    choose_slabs(s);
    return NULL;
}

/* A large gradient reaches a framework's layout a piece at a time, while that is in cache. */
static void choose_pieces(const Node *node, WeightGradient *s, Shape *grain) {
    enum { CHANNELS = 48, FLOATS = 112 << 10, MOST_TAPS = 32 };
    if (is_dense(&node->shape, &node->strides) || s->slabs > 1 || s->is_integer || node->conv.groups > 1 ||
        taps_in(s) > MOST_TAPS || volume(&s->filter) < 2 * FLOATS)
        return;
    memcpy(grain->dim, s->filter.dim, FILTER_IN * sizeof *grain->dim);
    s->piece_channels = round_up(CHANNELS, grain->dim[FILTER_IN]);
    int64_t columns = min64(FLOATS / (taps_in(s) * s->piece_channels), s->group_columns);
    s->piece_columns = max64(round_down(columns, grain->dim[FILTER_OUT]), grain->dim[FILTER_OUT]);
}

const char *offer_gradient(const Problem *problem, WeightGradient *s, Proposal *proposal) {
    Shape grain = s->method.grain;
    if (problem->node->conv.groups > 1 && !s->method.spans_groups && s->group_columns % grain.dim[FILTER_OUT])
        grain.dim[FILTER_OUT] = s->group_columns;
    choose_pieces(problem->node, s, &grain);
    proposal->takes_any_result = s->piece_channels;
    if (s->slabs > 1) {
        proposal->pack_sums = true;
        proposal->packed = last_axes(s->filter.dim, IMAGE_RANK, IMAGE_RANK + 1, s->slabs);
        proposal->pack = (Offer){"slabs", .grain = last_axes(grain.dim, IMAGE_RANK, IMAGE_RANK + 1, 1),
                                 .cost = slabs_cost, .run = run_slabs, .state = s};
        grain = SHAPE(1, 1, 1, 1, s->windows.kernels->lanes);
    }
    set_offer(proposal, last_axes(grain.dim, IMAGE_RANK, problem->node->shape.rank, 1), cost, run, s);
    return plan_epilogue(problem, false, &s->epilogue);
}

Lookahead look_ahead(const WeightGradient *s, const Summation *summation, Box next, bool wraps, int64_t gemms) {
    Span *along = &next.axis[s->slab_axis];
    int64_t shift = wraps ? length(summation->pixels.axis[s->slab_axis]) : 0;
    *along = (Span){along->lo + shift, min64(along->hi + shift, s->pixels.dim[s->slab_axis])};
    if (length(*along) <= 0) return (Lookahead){0};
    Span in = summation->filter.axis[FILTER_IN], out = next.axis[CHANNEL] = summation->filter.axis[FILTER_OUT];
    in.hi += (out.hi - 1) / s->group_columns * s->filter.dim[FILTER_IN];
    in.lo += summation->first_channel;
    Box read = read_box(&s->windows, &next, in);
    return plan_lookahead(&summation->dy, &next, &summation->x, &read, gemms);
}
