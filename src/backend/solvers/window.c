/* Pooling and depthwise convolution, which differ only in what they do with a row of windows. */
#include "backend/solvers/geometry.h"

typedef struct {
    Epilogue epilogue;
    Shape input;
    Taps taps[IMAGE_RANK];
    int64_t lines; /* that the kernel does at once */
    Panels panels; /* depthwise only */
    float share;   /* by which a pool multiplies its sums */
    int shares;    /* the input that has one for each pixel instead, or 0 */
} Window;

static int64_t input_rows(const Window *w) { return w->taps[DEPTH].size * w->taps[HEIGHT].size; }

typedef struct {
    const float **rows;
    void *registers;
} Scratch;

static Scratch scratch_for(const Window *w, Workspace *workspace) {
    const float **rows = TAKE(workspace, const float *, input_rows(w) + (w->lines - 1) * w->taps[HEIGHT].stride);
    return (Scratch){rows, take_registers(&w->epilogue, workspace)};
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_ROW = 100, PIXELS = 7 };
    const Window *w = state_of(node);
    Workspace workspace = {0};
    scratch_for(w, &workspace);
    int64_t width = length(box->axis[box->rank - 2]), rows = rows_of(box) / width;
    int64_t vectors = ceil_div(length(columns_of(box)), w->epilogue.kernels->lanes);
    if (node->prim == PRIM_CONV) width = round_up(width, PIXELS);
    double per_vector = 2 + 0.75 * (double)input_rows(w) * (double)w->taps[WIDTH].size;
    return (Cost){CYCLE * (double)rows * (PER_ROW + per_vector * (double)(width * vectors)) +
                      tail_seconds(&w->epilogue, box),
                  workspace.bytes};
}

static void find_rows(const Window *w, const Tensor *x, const Shape *at, int64_t lines, const float **rows) {
    for (int64_t i = 0; i < w->taps[DEPTH].size; i++) {
        for (int64_t j = 0; j < w->taps[HEIGHT].size + (lines - 1) * w->taps[HEIGHT].stride; j++) {
            int64_t d = tap_position(w->taps[DEPTH], at->dim[DEPTH], i),
                    h = tap_position(w->taps[HEIGHT], at->dim[HEIGHT], j);
            Shape first = {IMAGE_RANK, {at->dim[BATCH], d, h, 0, at->dim[CHANNEL]}};
            bool exists = is_inside(d, w->input.dim[DEPTH]) && is_inside(h, w->input.dim[HEIGHT]);
            *rows++ = exists ? element_at(x, &first) : NULL;
        }
    }
}

static void fill_lines(const Job *job, const Window *w, const Shape *at, int64_t lines, int64_t pixels,
                       const float **rows) {
    const Kernels *kernels = w->epilogue.kernels;
    Taps across = w->taps[WIDTH];
    find_rows(w, job->in, at, lines, rows);
    WindowRow row = {
        .lines = lines,
        .pixels = pixels,
        .channels = length(job->box->axis[CHANNEL]),
        .rows = rows,
        .n_rows = input_rows(w),
        .in_stride = job->in->strides[WIDTH],
        .in_width = w->input.dim[WIDTH],
        .first = tap_position(across, at->dim[WIDTH], 0),
        .size = across.size,
        .stride = across.stride,
        .dilation = across.dilation,
        .out = element_at(job->out, at),
        .out_stride = job->out->strides[WIDTH],
        .out_line_stride = job->out->strides[HEIGHT],
    };
    if (job->node->prim == PRIM_WINDOW) {
        row.weights = w->shares ? element_at(&job->in[w->shares], at) : &w->share;
        row.weight_stride = w->shares ? job->in[w->shares].strides[WIDTH] : 0;
        kernels->pool(&row, job->node->window.fold == FOLD_MAX ? OP_MAX : OP_ADD, job->in->dtype);
        return;
    }
    row.weight_stride = w->panels.size;
    row.weights = floats_at(&job->in[1], job->in[1].offset + at->dim[CHANNEL] / kernels->lanes * row.weight_stride);
    row.finish = finish_at(&w->epilogue, job, at, WIDTH);
    kernels->depthwise(&row);
}

static bool run(const Job *given) {
    enum { BLOCK_ELEMENTS = 4096 };
    ImageJob lifted;
    lift_job(given, &lifted);
    const Job *job = &lifted.job;
    const Window *w = state_of(job->node);
    Scratch scratch = scratch_for(w, &(Workspace){job->scratch});
    int64_t width = length(job->box->axis[WIDTH]);
    Box images = *job->box;
    Shape at = box_start(&images);
    Span all = images.axis[HEIGHT];
    int64_t step = round_up(ceil_div(BLOCK_ELEMENTS, width * length(images.axis[CHANNEL])), w->lines);
    for (int axis = HEIGHT; axis <= CHANNEL; axis++) images.axis[axis].hi = images.axis[axis].lo + 1;
    do {
        Box block = *job->box;
        for (int axis = BATCH; axis <= DEPTH; axis++) block.axis[axis] = (Span){at.dim[axis], at.dim[axis] + 1};
        for (int64_t lo = all.lo; lo < all.hi; lo += step) {
            block.axis[HEIGHT] = (Span){lo, min64(lo + step, all.hi)};
            for (Shape line = box_start(&block); line.dim[HEIGHT] < block.axis[HEIGHT].hi; line.dim[HEIGHT] += w->lines)
                fill_lines(job, w, &line, min64(w->lines, all.hi - line.dim[HEIGHT]), width, scratch.rows);
            run_tail(&w->epilogue, job, &block, scratch.registers);
        }
    } while (next_index(&images, &at));
    return true;
}

static Window *offer_window(const Problem *problem, Proposal *proposal) {
    Window *w = NEW(problem->pool, Window, 1);
    w->lines = 1;
    w->input = lifted_shape(&problem->node->in[0]->shape);
    set_offer(proposal, row_grain(problem->node, problem->cpu->kernels->lanes), cost, run, w);
    proposal->dense_inputs = 1;
    return w;
}

/* Whether the whole epilogue is a factor for each pixel, as in an average. If so, the kernel gets it. */
static bool absorb_shares(const Node *node, Window *w) {
    const Instr *instrs = node->expr.instrs;
    if (node->window.fold != FOLD_SUM || node->expr.count != 3 || instrs[2].op != OP_MUL ||
        instrs[2].arg[0] == instrs[2].arg[1])
        return false;
    Instr factor = instrs[instrs[0].op == OP_RESULT];
    if (factor.op == OP_CONSTANT) w->share = (float)factor.imm.f;
    if (factor.op == OP_LOAD && last_extent(node->in[factor.imm.i]) == 1) w->shares = (int)factor.imm.i;
    return factor.op == OP_CONSTANT || w->shares;
}

static const char *propose_pool(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    Dtype dtype = node->in[0]->dtype;
    bool picks_halves = node->window.fold == FOLD_MAX && is_half_float(dtype);
    if ((dtype != SNUG_F32 && !picks_halves) || node->window.fold == FOLD_ARGMAX)
        return "is not a sum of f32 or a maximum of f32, f16 or bf16";
    Window *w = offer_window(problem, proposal);
    lift_taps(node->window.taps, node->shape.rank, w->taps);
    w->share = 1;
    const char *why_not = plan_epilogue(problem, false, &w->epilogue);
    if (absorb_shares(node, w)) w->epilogue.tail = NULL;
    return why_not;
}

static const char *propose_depthwise(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    if (node->conv.groups != last_extent(node) || node->conv.groups != last_extent(node->in[0]))
        return "is not depthwise";
    Geometry geometry;
    const char *why_not = find_geometry(problem, &geometry);
    if (why_not || geometry.is_strided_backward) return why_not ? why_not : "is a strided backward convolution";
    Window *w = offer_window(problem, proposal);
    memcpy(w->taps, geometry.classes->taps, sizeof w->taps);
    Taps down = w->taps[HEIGHT], across = w->taps[WIDTH];
    if (w->taps[DEPTH].size == 1 && down.dilation == 1 && down.stride == across.stride && down.stride <= down.size)
        w->lines = problem->cpu->kernels->depthwise_lines;
    /* To the pack, the groups are the columns of one filter. */
    w->panels = geometry.panels;
    w->panels.columns = w->panels.groups;
    w->panels.groups = 1;
    w->panels.column_axis = node->shape.rank - 1;
    offer_pack(&w->panels, problem->cpu->kernels->lanes, proposal);
    why_not = plan_epilogue(problem, true, &w->epilogue);
    proposal->offer.overwrites = overwritable_addend(&w->epilogue);
    return why_not;
}

const Solver pool_solver = {"pool", PRIM_WINDOW, .variants = 1, .propose = propose_pool};
const Solver depthwise_solver = {"depthwise", PRIM_CONV, .variants = 1, .propose = propose_depthwise};
