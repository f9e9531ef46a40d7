/* Convolution as a GEMM whose rows are pointers to input pixels, or to zeros for the padding. Nothing is copied. */
#include "backend/solvers/geometry.h"

typedef struct {
    Epilogue epilogue;
    Geometry geometry;
    const float *zeros;
    int64_t block_rows;
} ImplicitGemm;

typedef struct {
    const float **rows;
    void *registers;
} Scratch;

static Scratch scratch_for(const ImplicitGemm *s, const Box *box, Workspace *workspace) {
    const float **rows = TAKE(workspace, const float *, s->geometry.panels.taps *min64(s->block_rows, rows_of(box)));
    return (Scratch){rows, take_registers(&s->epilogue, workspace)};
}

static Cost cost(const Node *node, const Box *box) {
    const ImplicitGemm *s = state_of(node);
    Workspace workspace = {0};
    scratch_for(s, box, &workspace);
    double taps = (double)s->geometry.panels.taps / (double)s->geometry.n_classes;
    double pointers =
        taps * (double)rows_of(box) * (double)(1 + length(columns_of(box)) / panel_grain(&s->geometry.panels));
    return (Cost){multiply_seconds(node, box, &s->geometry.panels, taps) + CYCLE * pointers +
                      tail_seconds(&s->epilogue, box),
                  workspace.bytes};
}

/* Points one tap of a line of pixels at its input. `line` is column 0 of the input row, or NULL if that is padding. */
static void point_line(const ImplicitGemm *s, const float *line, int64_t pixel_stride, int64_t column, int64_t stride,
                       int64_t count, const float **rows) {
    int64_t width = line ? s->geometry.input.dim[WIDTH] : 0;
    for (int64_t i = 0; i < count; i++, column += stride)
        rows[i] = is_inside(column, width) ? line + column * pixel_stride : s->zeros;
}

static void point_block(const ImplicitGemm *s, const Taps *taps, const Tensor *x, const Box *block,
                        const float **rows) {
    const Shape *input = &s->geometry.input;
    int64_t count = length(block->axis[WIDTH]), pitch = rows_of(block);
    Shape at = box_start(block);
    at.rank = WIDTH;
    do {
        const float **tap = rows;
        for (int64_t i = 0; i < taps[DEPTH].size; i++) {
            for (int64_t j = 0; j < taps[HEIGHT].size; j++) {
                int64_t d = tap_position(taps[DEPTH], at.dim[DEPTH], i),
                        h = tap_position(taps[HEIGHT], at.dim[HEIGHT], j);
                bool exists = is_inside(d, input->dim[DEPTH]) && is_inside(h, input->dim[HEIGHT]);
                const float *line = exists ? pixel_at(x, at.dim[BATCH], d, h, 0) : NULL;
                for (int64_t k = 0; k < taps[WIDTH].size; k++, tap += pitch)
                    point_line(s, line, x->strides[WIDTH], tap_position(taps[WIDTH], at.dim[WIDTH], k),
                               taps[WIDTH].stride, count, tap);
            }
        }
        rows += count;
    } while (next_index(block, &at));
}

/* Makes the job's box, result and epilogue operands count the pixels of one class. */
static void select_class(const Geometry *g, const PixelClass *class, ImageJob *lifted) {
    for (int axis = DEPTH; axis <= WIDTH && g->is_strided_backward; axis++) {
        int64_t first = class->first[axis], spacing = g->spacing[axis];
        Span *span = &lifted->box.axis[axis];
        *span = (Span){ceil_div(span->lo - first, spacing), ceil_div(span->hi - first, spacing)};
        for (int i = lifted->job.node->n_core; i <= lifted->job.node->n_in; i++) {
            lifted->tensors[i].offset += first * lifted->strides[i][axis];
            lifted->strides[i][axis] *= span->hi > 1 ? spacing : 1;
        }
    }
}

static bool run(const Job *given) {
    const ImplicitGemm *s = state_of(given->node);
    const Geometry *g = &s->geometry;
    Scratch scratch = scratch_for(s, given->box, &(Workspace){given->scratch});
    for (const PixelClass *class = g->classes; class < g->classes + g->n_classes; class ++) {
        ImageJob lifted;
        lift_job(given, &lifted);
        select_class(g, class, &lifted);
        const Job *job = &lifted.job;
        if (!box_volume(job->box)) continue;
        Blocks blocks = first_block(job->box, s->block_rows);
        do {
            point_block(s, class->taps, job->in, &blocks.block, scratch.rows);
            LeftOperand left = {NULL, scratch.rows, rows_of(&blocks.block), class->first_tap, class->n_taps};
            multiply_block(job, &blocks.block, &g->panels, &s->epilogue, &left, NULL);
            run_tail(&s->epilogue, job, &blocks.block, scratch.registers);
        } while (next_block(&blocks));
    }
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { MAX_POINTERS = 8192, FEWEST_ROWS = 24 };
    ImplicitGemm *s = NEW(problem->pool, ImplicitGemm, 1);
    const char *why_not = find_geometry(problem, &s->geometry);
    if (why_not) return why_not;
    Panels *panels = &s->geometry.panels;
    offer_pack(panels, panel_width(panels->kernels, panels->columns), proposal);
    s->block_rows = clamp64(MAX_POINTERS / panels->taps, FEWEST_ROWS, block_rows(panels));
    s->zeros = NEW(problem->pool, float, last_extent(problem->node->in[0]));
    set_offer(proposal, row_grain(problem->node, panel_grain(panels)), cost, run, s);
    proposal->dense_inputs = 1;
    why_not = plan_epilogue(problem, true, &s->epilogue);
    proposal->offer.overwrites = overwritable_addend(&s->epilogue);
    return why_not;
}

const Solver implicit_gemm_solver = {"implicit_gemm", PRIM_CONV, .variants = 1, .propose = propose};
