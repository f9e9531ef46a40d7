/* Convolution as a GEMM whose rows are pointers to input pixels, or to zeros for the padding. Nothing is copied.
 * Variant 1 skips zeros. */
#include "backend/solvers/narrow_panels.h"
#include "backend/solvers/sparse.h"
#include "backend/solvers/unfold.h"

typedef struct {
    Epilogue epilogue;
    Geometry geometry;
    int64_t block_rows;
    bool is_matrix;  /* the input is, so it needs no pointers */
    bool sums_apart; /* a panel of a block is summed in scratch, and then moved to the result */
} ImplicitGemm;

typedef struct {
    const float **rows;
    float *sums, *widened;
    void *registers;
} Scratch;

static Scratch scratch_for(const ImplicitGemm *s, const Box *box, Workspace *workspace) {
    const Panels *p = &s->geometry.panels;
    int64_t count = min64(s->block_rows, rows_of(box));
    const float **rows = TAKE(workspace, const float *, s->is_matrix ? 0 : p->taps *count);
    float *sums = TAKE(workspace, float, s->sums_apart ? count * p->width : 0);
    float *widened = p->narrow ? TAKE(workspace, float, spare_floats(p)) : NULL;
    return (Scratch){rows, sums, widened, take_registers(&s->epilogue, workspace)};
}

static Cost cost(const Node *node, const Box *box) {
    const ImplicitGemm *s = state_of(node);
    Workspace workspace = {0};
    scratch_for(s, box, &workspace);
    double taps = (double)s->geometry.panels.taps / (double)s->geometry.n_classes;
    int64_t panels = 1 + length(columns_of(box)) / panel_grain(&s->geometry.panels);
    double pointers = s->is_matrix ? 0 : taps * (double)rows_of(box) * (double)panels;
    return (Cost){multiply_seconds(node, box, &s->geometry.panels, taps) + CYCLE * pointers +
                      tail_seconds(&s->epilogue, box),
                  workspace.bytes};
}

static void fill_apart(const Job *job, const Box *block, const LeftOperand *left, const Scratch *scratch) {
    const ImplicitGemm *s = state_of(job->node);
    const Panels *p = &s->geometry.panels;
    Box part = *block;
    int64_t strides[IMAGE_RANK], end = columns_of(block).hi;
    for (Span *columns = &part.axis[CHANNEL]; columns->lo < end; columns->lo = columns->hi) {
        columns->hi = min64(round_down(columns->lo, p->width) + p->width, end);
        Tensor sums = lay_out_box(&part, scratch->sums, SNUG_F32, p->width, strides);
        multiply_block(&(Job){job->node, &part, job->in, &sums}, &part, p, &s->epilogue, left, NULL);
        run_tail_from(&s->epilogue, job, &sums, &part, scratch->registers);
    }
}

/* Small weights stay in cache, so the time is better spent fetching the next block's input. */
static Lookahead plan_fetching(const Job *job, const Windows *windows, Blocks blocks) {
    enum { SMALL_WEIGHTS = 64 << 10, LARGE_INPUT = 4 << 20, PART = 512 };
    const Panels *p = &((const ImplicitGemm *)state_of(job->node))->geometry.panels;
    int64_t panels = ceil_div(length(columns_of(job->box)), p->width);
    if (p->size * panels > SMALL_WEIGHTS || node_bytes(job->node->in[0]) < LARGE_INPUT || p->groups > 1)
        return (Lookahead){0};
    return fetch_next_input(windows, job->in, blocks, panels * ceil_div(p->taps * p->depth, PART));
}

static void fill_class(const Job *job, const PixelClass *class) {
    const ImplicitGemm *s = state_of(job->node);
    if (!class->n_taps && !job->node->expr.count) {
        clear_box(job->out, job->box);
        return;
    }
    Scratch scratch = scratch_for(s, job->box, &(Workspace){job->scratch});
    Windows windows = class_windows(&s->geometry, class);
    Blocks blocks = first_block(job->box, s->block_rows);
    do {
        Lookahead lookahead = plan_fetching(job, &windows, blocks);
        LeftOperand left = {NULL, scratch.rows, rows_of(&blocks.block), class->first_tap, class->n_taps, &lookahead};
        if (s->is_matrix)
            left.matrix = job->in;
        else
            point_block(&windows, job->in, s->geometry.zeros, &blocks.block, scratch.rows);
        if (s->sums_apart) {
            fill_apart(job, &blocks.block, &left, &scratch);
            continue;
        }
        multiply_block(job, &blocks.block, &s->geometry.panels, &s->epilogue, &left, scratch.widened);
        run_tail(&s->epilogue, job, &blocks.block, scratch.registers);
    } while (next_block(&blocks));
}

static bool run(const Job *job) {
    const ImplicitGemm *s = state_of(job->node);
    return fill_classes_in_bands(&s->geometry, job, fill_class);
}

/* The lines of a strided class do not follow each other evenly, so each would be a GEMM of its own. */
static bool has_short_lines(const Node *node, const Geometry *g) {
    enum { SHORT_LINE = 24, DEEP = 128 };
    return g->is_strided_backward && g->panels.depth >= DEEP &&
           node->shape.dim[node->shape.rank - 2] < SHORT_LINE * g->spacing[WIDTH];
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { MAX_POINTERS = 8192, FEWEST_ROWS = 24 };
    ImplicitGemm *s = NEW(problem->pool, ImplicitGemm, 1);
    const char *why_not = find_float_geometry(problem, &s->geometry);
    if (why_not) return why_not;
    if (problem->variant && has_unreached_pixels(&s->geometry)) return "has pixels that no tap reaches";
    Panels *panels = &s->geometry.panels;
    if (!problem->variant)
        offer_pack(panels, panel_width(panels->kernels, panels->columns), proposal);
    else if ((why_not = offer_sparse_pack(problem, panels, proposal)))
        return why_not;
    if (has_narrow_weights(problem->node)) narrow_pack(panels, problem->node->in[WEIGHTS]->dtype, proposal);
    s->block_rows = clamp64(MAX_POINTERS / panels->taps, FEWEST_ROWS, block_rows(panels));
    set_offer(proposal, row_grain(problem->node, panels->groups > 1 ? panel_grain(panels) : panels->kernels->lanes),
              cost, run, s);
    proposal->dense_inputs = 1;
    s->is_matrix = is_pointwise(problem->node, problem->node->conv.taps);
    s->sums_apart = has_short_lines(problem->node, &s->geometry);
    why_not = plan_epilogue(problem, !s->sums_apart, &s->epilogue);
    proposal->offer.overwrites = overwritable_addend(&s->epilogue);
    return why_not;
}

const Solver implicit_gemm_solver = {"implicit_gemm", PRIM_CONV, .variants = 2, .propose = propose};
