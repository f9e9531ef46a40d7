/* The Winograd solver's offer and weights. Variant 2 * f stores the transformed weights of form f, and the next one
 * makes them in scratch. The last variant is form 0 with them in registers. */
#include "backend/solvers/winograd.h"

#include <math.h>

enum { FORMS = 8 };

static void pack_class(const Winograd *s, const Job *job, int64_t index) {
    const Panels *p = panels_of(s);
    float *panel = floats_at(job->out, job->out->offset + index * p->size + s->offset);
    pack_panel(p, job->node->in[0], job->in, index, s->taps, panel);
    for (int64_t slice = 0; s->weights == WEIGHTS_STORED && slice < s->sources * s->slices; slice++)
        s->form->transform_weights(panel + filter_slice(s, slice), slice_depth(s, slice), p->width, p->width,
                                   panel + stored_slice(s, slice), slice_depth(s, slice) * p->width);
}

static bool run_pack(const Job *job) {
    const Winograd *classes = state_of(job->node);
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++)
        for (int64_t c = 0; c < classes->geometry.n_classes; c++) pack_class(&classes[c], job, i);
    return true;
}

/* Per point, and per vector of transformed weights or tiles. */
static const double weight_cycles = 2.5, fused_cycles = 4;
static double transform_cycles(const Winograd *s) { return 0.5 + 0.45 * sqrt((double)s->points); }

static Cost class_cost(const Winograd *s, const Box *box) {
    const Panels *p = panels_of(s);
    Box tiles = tiles_of(&s->tiling, box), block = first_tiles(s, &tiles).block;
    Workspace workspace = {0};
    winograd_scratch(s, &block, &workspace);
    int64_t count = rows_of(&block), columns = length(columns_of(box)), lanes = p->kernels->lanes;
    double in = (double)(s->sources * ceil_div(p->depth, lanes)), out = (double)ceil_div(columns, lanes);
    double weights = (double)(s->sources * p->depth) * out, cycles = fused_cycles * weights;
    if (s->weights != WEIGHTS_IN_REGISTERS)
        cycles = (double)(s->sources * s->slices) *
                     gemm_cycles(p->kernels, count, columns, p->width, ceil_div(p->depth, s->slices)) +
                 (s->weights == WEIGHTS_IN_SCRATCH ? weight_cycles * weights : 0);
    cycles += transform_cycles(s) * (double)count * (in + out);
    double blocks = (double)rows_of(&tiles) / (double)count,
           stored = (double)s->points * weights * (double)lanes * sizeof(float);
    double seconds = CYCLE * (double)s->points * cycles;
    /* Every block streams the stored weights through the cache again. */
    if (s->weights == WEIGHTS_STORED) seconds = overlapped(seconds, stored / s->weight_bandwidth);
    return (Cost){blocks * seconds + tail_seconds(&s->epilogue, box), workspace.bytes};
}

static Cost cost(const Node *node, const Box *box) {
    const Winograd *classes = state_of(node);
    const Geometry *g = &classes->geometry;
    Cost total = {0};
    Box lifted = lifted_box(box);
    if (!g->is_strided_backward) return box_volume(&lifted) ? class_cost(classes, &lifted) : total;
    for (int64_t c = 0; c < g->n_classes; c++) {
        Box pixels = class_box(g, &g->classes[c], lifted);
        Cost own = box_volume(&pixels) ? class_cost(&classes[c], &pixels) : (Cost){0};
        total = (Cost){total.seconds + own.seconds, max64(total.scratch, own.scratch)};
    }
    return total;
}

/* Of reading the same bytes again and again. */
static double bandwidth_for(const Machine *machine, int64_t bytes) {
    if (bytes < machine->private_cache) return INFINITY;
    return bytes < machine->shared_cache / 2 ? machine->shared_bandwidth : machine->memory_bandwidth;
}

/* Lists the source's taps piece by piece. */
static void order_taps(Pool *pool, Winograd *s, const PixelClass *class) {
    Panels *p = &s->geometry.panels;
    int64_t *order = NEW(pool, int64_t, s->sources * s->taps), across = s->tiling.taps[WIDTH];
    for (int64_t i = 0; i < s->sources * s->taps; i++) {
        const Piece *piece = &s->tiling.pieces[i / s->taps];
        int64_t within[IMAGE_RANK] = {[HEIGHT] = i % s->taps / across, [WIDTH] = i % across}, tap = 0;
        for (int axis = DEPTH; axis <= WIDTH; axis++)
            tap = tap * class->taps[axis].size + piece->first[axis] + within[axis] * class->taps[axis].stride;
        bool exists = within[HEIGHT] < piece->count[HEIGHT] && within[WIDTH] < piece->count[WIDTH];
        order[i] = !exists ? -1 : p->tap_order ? p->tap_order[class->first_tap + tap] : tap;
    }
    p->tap_order = order;
    p->taps = s->sources * s->taps;
}

/* Completes `s` for one class, and returns the floats that it takes of a panel. */
static int64_t describe_class(const Problem *problem, Winograd *s, const PixelClass *class) {
    enum { STORED_SLICE = 128, SCRATCH_SLICE = 32 };
    Box all = whole_box(&problem->node->shape), own = class_box(&s->geometry, class, lifted_box(&all));
    Shape pixels = {IMAGE_RANK};
    for (int axis = 0; axis < IMAGE_RANK; axis++) pixels.dim[axis] = own.axis[axis].hi;
    Windows windows = class_windows(&s->geometry, class);
    s->tiling = tile_windows(problem->pool, &windows, &pixels, s->form->axis, false);
    s->points = s->tiling.points;
    s->taps = s->tiling.taps[HEIGHT] * s->tiling.taps[WIDTH];
    s->sources = s->tiling.n_pieces;
    order_taps(problem->pool, s, class);
    int64_t depth = panels_of(s)->depth, most = s->weights == WEIGHTS_STORED ? STORED_SLICE : SCRATCH_SLICE;
    s->slice = round_up(ceil_div(depth, ceil_div(depth, most)), problem->cpu->kernels->lanes);
    if (s->weights == WEIGHTS_IN_REGISTERS) s->slice = FUSED_SLICE;
    s->slices = ceil_div(depth, s->slice);
    return (s->weights == WEIGHTS_STORED ? stored_slice : filter_slice)(s, s->sources * s->slices);
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    const Kernels *kernels = problem->cpu->kernels;
    WinogradWeights weights = problem->variant == 2 * FORMS ? WEIGHTS_IN_REGISTERS : problem->variant % 2;
    const WinogradForm *form = &kernels->winograd_forms[problem->variant / 2 % FORMS];
    if (weights == WEIGHTS_IN_REGISTERS && !kernels->winograd_fused) return "needs 32 vector registers";
    if (weights == WEIGHTS_IN_REGISTERS && last_extent(node->in[0]) < kernels->lanes) return "has too few channels";
    if (problem->exact) return "is ruled out by the exact math mode";
    if (node->conv.groups > 1) return "is grouped";
    if (node->conv.direction == CONV_BACKWARD_WEIGHTS) return "is a weight gradient";
    if (!fits_form(windows_of(problem).taps, form->axis, false)) return "has a filter that the tile does not fit";
    Geometry geometry;
    Epilogue epilogue;
    const char *why_not = find_geometry(problem, &geometry);
    if (why_not || (why_not = plan_epilogue(problem, true, &epilogue))) return why_not;
    if (has_unreached_pixels(&geometry)) return "has pixels that no tap reaches";

    Panels *p = &geometry.panels;
    offer_pack(p, weights == WEIGHTS_IN_REGISTERS ? kernels->lanes : panel_width(kernels, p->columns), proposal);
    Winograd *s = NEW(problem->pool, Winograd, geometry.n_classes);
    int64_t size = 0;
    for (int64_t c = 0; c < geometry.n_classes; c++) {
        s[c] = (Winograd){epilogue, geometry, .form = form, .weights = weights, .offset = size};
        size += describe_class(problem, &s[c], &geometry.classes[c]);
    }
    for (int64_t c = 0; c < geometry.n_classes; c++) {
        replace_pack(&s[c].geometry.panels, size, run_pack, s, proposal);
        s[c].weight_bandwidth = bandwidth_for(&problem->cpu->machine, bytes_of(SNUG_F32, volume(&proposal->packed)));
    }

    Shape grain = row_grain(node, kernels->lanes);
    for (int axis = WIDTH, own = grain.rank - 2; axis >= HEIGHT && own > 0; axis--, own--)
        grain.dim[own] = s->tiling.tile[axis] * geometry.spacing[axis];
    set_offer(proposal, grain, cost, winograd_fill, s);
    proposal->dense_inputs = 1;
    proposal->is_rough = form->axis[0].points + form->axis[1].points > 12;
    proposal->offer.overwrites = overwritable_addend(&epilogue);
    return NULL;
}

const Solver winograd_solver = {"winograd", PRIM_CONV, .variants = 2 * FORMS + 1, .propose = propose};
