/* The Winograd solver's offer and weights. Variant 2 * f stores the transformed weights of form f, and the next one
 * makes them in scratch. The last variant is form 0 with them in registers. */
#include "backend/solvers/winograd.h"

#include <math.h>

enum { FORMS = 8 };

static bool run_pack(const Job *job) {
    const Winograd *s = state_of(job->node);
    const Panels *p = panels_of(s);
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++) {
        float *panel = floats_at(job->out, job->out->offset + i * p->size);
        pack_panel(p, job->node->in[0], job->in, i, s->taps, panel);
        for (int64_t slice = 0; s->weights == WEIGHTS_STORED && slice < s->sources * s->slices; slice++)
            s->form->transform_weights(panel + filter_slice(s, slice), slice_depth(s, slice), p->width,
                                       panel + stored_slice(s, slice), slice_depth(s, slice) * p->width);
    }
    return true;
}

/* Per point, and per vector of transformed weights or tiles. */
static const double weight_cycles = 2.5, fused_cycles = 4;
static double transform_cycles(const Winograd *s) { return 0.5 + 0.45 * sqrt((double)s->points); }

static Cost cost(const Node *node, const Box *box) {
    const Winograd *s = state_of(node);
    const Panels *p = panels_of(s);
    Box pixels = lifted_box(box), tiles = tiles_of(s, &pixels), block = first_tiles(s, &tiles).block;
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

/* Of reading the same bytes again and again. */
static double bandwidth_for(const Machine *machine, int64_t bytes) {
    if (bytes < machine->private_cache) return INFINITY;
    return bytes < machine->shared_cache / 2 ? machine->shared_bandwidth : machine->memory_bandwidth;
}

static bool suits(WinogradAxis axis, Taps taps) {
    return axis.points == 1 || (taps.size == axis.points - axis.outputs + 1 && taps.stride == 1 && taps.dilation == 1);
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { STORED_SLICE = 128, SCRATCH_SLICE = 32 };
    const Node *node = problem->node;
    const Kernels *kernels = problem->cpu->kernels;
    WinogradWeights weights = problem->variant == 2 * FORMS ? WEIGHTS_IN_REGISTERS : problem->variant % 2;
    const WinogradForm *form = &kernels->winograd_forms[problem->variant / 2 % FORMS];
    if (weights == WEIGHTS_IN_REGISTERS && !kernels->winograd_fused) return "needs 32 vector registers";
    if (problem->exact) return "is ruled out by the exact math mode";
    if (node->conv.groups > 1) return "is grouped";
    if (node->conv.direction == CONV_BACKWARD_WEIGHTS ||
        volume(&node->in[1]->shape) == last_extent(node) * last_extent(node->in[0]))
        return "has no filter to transform";
    Geometry geometry;
    const char *why_not = find_geometry(problem, &geometry);
    if (why_not) return why_not;
    const Taps *taps = geometry.classes->taps;
    if (geometry.is_strided_backward || !suits(form->axis[0], taps[HEIGHT]) || !suits(form->axis[1], taps[WIDTH]) ||
        (form->axis[1].points == 1 && taps[WIDTH].size > 1))
        return "has a filter that the tile does not fit";

    Winograd *s = NEW(problem->pool, Winograd, 1);
    *s = (Winograd){.geometry = geometry,
                    .form = form,
                    .weights = weights,
                    .points = 1,
                    .taps = 1,
                    .outputs = {1, 1, form->axis[0].outputs, form->axis[1].outputs, 1},
                    .result = lifted_shape(&node->shape)};
    for (int i = 0; i < 2; i++) {
        s->points *= form->axis[i].points;
        s->taps *= form->axis[i].points - form->axis[i].outputs + 1;
    }
    Panels *p = &s->geometry.panels;
    s->sources = p->taps / s->taps;
    s->slice =
        round_up(ceil_div(p->depth, ceil_div(p->depth, weights == WEIGHTS_STORED ? STORED_SLICE : SCRATCH_SLICE)),
                 kernels->lanes);
    if (weights == WEIGHTS_IN_REGISTERS) s->slice = FUSED_SLICE;
    s->slices = ceil_div(p->depth, s->slice);
    offer_pack(p, weights == WEIGHTS_IN_REGISTERS ? kernels->lanes : panel_width(kernels, p->columns), proposal);
    replace_pack(p, (weights == WEIGHTS_STORED ? stored_slice : filter_slice)(s, s->sources * s->slices), run_pack, s,
                 proposal);
    s->weight_bandwidth = bandwidth_for(&problem->cpu->machine, bytes_of(SNUG_F32, volume(&proposal->packed)));

    Shape grain = row_grain(node, p->width);
    for (int axis = WIDTH, own = grain.rank - 2; axis >= HEIGHT && own > 0; axis--, own--)
        grain.dim[own] = s->outputs[axis];
    set_offer(proposal, grain, cost, winograd_fill, s);
    proposal->dense_inputs = 1;
    why_not = plan_epilogue(problem, true, &s->epilogue);
    proposal->offer.overwrites = overwritable_addend(&s->epilogue);
    return why_not;
}

const Solver winograd_solver = {"winograd", PRIM_CONV, .variants = 2 * FORMS + 1, .propose = propose};
