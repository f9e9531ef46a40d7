/* Products of 8-bit integers, exact in s32: convolution forward and backward data, and matmul.
 *
 * The kernel multiplies unsigned by signed bytes. A signed left operand is raised by 128 as its rows are gathered, and
 * an unsigned right one is lowered by 128 as it is packed; a term per column and one per row undo that. */
#include "backend/solvers/unfold.h"

enum { BIAS = 128, BLOCK_BYTES = 64 << 10, FEWEST_ROWS = 12, MOST_ROWS = 96 };

/* A matmul has one class of one tap. Its groups are the right operand's matrices. */
typedef struct {
    Epilogue epilogue;
    Geometry geometry;
    bool is_matmul, raises_left, lowers_right;
    int64_t *class_offsets; /* in a panel, of each class's [column term] and [quad][column][4 bytes] */
    int64_t pitch, block_rows;
} Integer;

static const Panels *panels_of(const Integer *s) { return &s->geometry.panels; }

/* ---- Packing ---- */

static int64_t matrix_offset(const Integer *s, const Node *source, const Tensor *from, int64_t group) {
    if (s->is_matmul) return tap_offset(panels_of(s), source, from, group);
    return group * (last_extent(source) / panels_of(s)->groups) * from->strides[source->shape.rank - 1];
}

static void pack_class(const Integer *s, const Job *job, const PixelClass *class, const uint8_t *corner,
                       int64_t columns, uint32_t *terms) {
    const Panels *p = panels_of(s);
    int64_t depth_stride = job->in->strides[p->depth_axis], column_stride = job->in->strides[p->column_axis];
    int lowering = s->lowers_right ? BIAS : 0;
    for (int64_t tap = 0, k = 0; tap < class->n_taps; tap++) {
        const uint8_t *from = corner + tap_offset(p, job->node->in[0], job->in, class->first_tap + tap);
        for (int64_t c = 0; c < p->depth; c++, k++) {
            int8_t *to = (int8_t *)(terms + (1 + k / 4) * p->width) + k % 4;
            for (int64_t j = 0; j < columns; j++) {
                to[4 * j] = (int8_t)(from[c * depth_stride + j * column_stride] ^ lowering);
                if (s->raises_left) terms[j] -= BIAS * (to[4 * j] + lowering);
            }
        }
    }
}

static bool run_pack(const Job *job) {
    const Integer *s = state_of(job->node);
    const Panels *p = panels_of(s);
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++) {
        uint32_t *panel = (uint32_t *)job->out->data + job->out->offset + i * p->size;
        int64_t column = i % panels_per_group(p) * p->width;
        const uint8_t *corner = (const uint8_t *)job->in->data + job->in->offset +
                                column * job->in->strides[p->column_axis] +
                                matrix_offset(s, job->node->in[0], job->in, i / panels_per_group(p));
        memset(panel, 0, p->size * sizeof *panel);
        for (int64_t c = 0; c < s->geometry.n_classes; c++)
            pack_class(s, job, &s->geometry.classes[c], corner, min64(p->width, p->columns - column),
                       panel + s->class_offsets[c]);
    }
    return true;
}

/* ---- Running ---- */

typedef struct {
    uint8_t *rows;
    uint32_t *row_terms;
    uint32_t *sums; /* of a block and a panel, on their way to an epilogue */
    void *registers;
} Scratch;

static Scratch scratch_for(const Integer *s, const Box *box, Workspace *workspace) {
    int64_t rows = min64(s->block_rows, rows_of(box));
    Scratch scratch = {TAKE(workspace, uint8_t, rows * s->pitch)};
    scratch.row_terms = TAKE(workspace, uint32_t, s->lowers_right ? rows : 0);
    scratch.sums = TAKE(workspace, uint32_t, s->epilogue.tail ? rows * panels_of(s)->width : 0);
    scratch.registers = take_registers(&s->epilogue, workspace);
    return scratch;
}

static Cost cost(const Node *node, const Box *box) {
    const Integer *s = state_of(node);
    const Panels *p = panels_of(s);
    Workspace workspace = {0};
    scratch_for(s, box, &workspace);
    int64_t quads = ceil_div(p->taps * p->depth, 4 * s->geometry.n_classes), columns = length(columns_of(box)),
            groups = ceil_div(columns, p->columns);
    double per_group = gemm_cycles(p->kernels, rows_of(box), columns / groups, p->width, quads) +
                       (double)rows_of(box) * (4 + 2 * (double)quads / p->kernels->lanes);
    return (Cost){CYCLE * per_group * (double)groups + tail_seconds(&s->epilogue, box), workspace.bytes};
}

static void find_row_terms(const Integer *s, const Scratch *scratch, int64_t rows, int64_t depth) {
    for (int64_t i = 0; i < rows; i++) {
        uint32_t sum = 0;
        for (int64_t k = 0; k < depth; k++) sum += scratch->rows[i * s->pitch + k];
        scratch->row_terms[i] = BIAS * sum;
    }
}

/* Memory for a box, indexed like the result. */
static Tensor sums_for(const Box *box, uint32_t *room, int64_t pitch, int64_t *strides) {
    Tensor sums = {room, -columns_of(box).lo, strides, SNUG_S32};
    strides[box->rank - 1] = 1;
    for (int axis = box->rank - 2; axis >= 0; pitch *= length(box->axis[axis--])) {
        strides[axis] = pitch;
        sums.offset -= box->axis[axis].lo * pitch;
    }
    return sums;
}

static void multiply_panel(const Kernels *kernels, ByteGemm *gemm, const Box *part, const Tensor *sums) {
    Runs runs = first_run(part, sums, 1);
    gemm->m = runs.rows;
    gemm->c_row = sums->strides[runs.axis];
    do {
        gemm->c = (uint32_t *)sums->data + offset_at(sums, &runs.at);
        kernels->byte_gemm(gemm);
        gemm->a += gemm->m * gemm->a_row;
        if (gemm->row_terms) gemm->row_terms += gemm->m;
    } while (next_run(&runs));
}

/* The block's columns lie in one group, whose rows are gathered. */
static void multiply_rows(const Job *job, const Box *block, const PixelClass *class, int64_t group,
                          const Scratch *scratch) {
    const Integer *s = state_of(job->node);
    const Panels *p = panels_of(s);
    int64_t depth = class->n_taps * p->depth, strides[MAX_RANK];
    if (s->lowers_right) find_row_terms(s, scratch, rows_of(block), depth);
    Box part = *block;
    for (Span all = columns_of(block), *columns = &part.axis[part.rank - 1]; columns->lo < all.hi;
         columns->lo = columns->hi) {
        columns->hi = min64(columns->lo + p->width, all.hi);
        const uint32_t *panel = (const uint32_t *)job->in[1].data + job->in[1].offset +
                                (group * panels_per_group(p) + columns->lo % p->columns / p->width) * p->size;
        ByteGemm gemm = {.n = length(*columns),
                         .quads = ceil_div(depth, 4),
                         .a = scratch->rows,
                         .a_row = s->pitch,
                         .b = panel + s->class_offsets[class - s->geometry.classes],
                         .b_step = p->width,
                         .row_terms = s->lowers_right ? scratch->row_terms : NULL,
                         .upcoming = panel + p->size};
        Tensor sums = s->epilogue.tail ? sums_for(&part, scratch->sums, length(*columns), strides) : *job->out;
        multiply_panel(p->kernels, &gemm, &part, &sums);
        if (s->epilogue.tail) run_tail_from(&s->epilogue, job, &sums, &part, scratch->registers);
    }
}

static void fill_class(const Job *job, const PixelClass *class) {
    const Integer *s = state_of(job->node);
    const Panels *p = panels_of(s);
    Scratch scratch = scratch_for(s, job->box, &(Workspace){job->scratch});
    Windows windows = class_windows(&s->geometry, class);
    Box filter = filter_of(class->taps, p->depth);
    Blocks blocks = first_block(job->box, s->block_rows);
    do {
        Box part = blocks.block;
        for (Span all = columns_of(job->box), *columns = &part.axis[CHANNEL]; columns->lo < all.hi;
             columns->lo = columns->hi) {
            int64_t group = columns->lo / p->columns;
            columns->hi = min64((group + 1) * p->columns, all.hi);
            filter.axis[FILTER_IN] = (Span){group * p->depth, (group + 1) * p->depth};
            if (class->n_taps) unfold(&windows, job->in, &part, &filter, (Matrix){scratch.rows, s->pitch, 1, SNUG_U8});
            multiply_rows(job, &part, class, group, &scratch);
        }
    } while (next_block(&blocks));
}

static bool run_conv(const Job *job) {
    const Integer *s = state_of(job->node);
    return fill_classes(&s->geometry, job, fill_class);
}

static bool run_matmul(const Job *job) {
    const Integer *s = state_of(job->node);
    const Tensor *a = job->in;
    int last = job->box->rank - 1;
    Scratch scratch = scratch_for(s, job->box, &(Workspace){job->scratch});
    Blocks blocks = first_block(job->box, min64(s->block_rows, length(job->box->axis[last - 1])));
    const Shape *matrices = &job->node->in[1]->in[0]->shape;
    do {
        Shape at = box_start(&blocks.block);
        at.dim[last] = 0;
        int64_t matrix = 0;
        for (int axis = 0; axis < last - 1; axis++)
            matrix = matrix * matrices->dim[axis] + at.dim[axis] % matrices->dim[axis];
        s->epilogue.kernels->copy_bytes(
            &(Matrix){scratch.rows, s->pitch, 1},
            &(Matrix){(char *)a->data + offset_at(a, &at), a->strides[last - 1], a->strides[last], a->dtype},
            rows_of(&blocks.block), panels_of(s)->depth);
        multiply_rows(job, &blocks.block, s->geometry.classes, matrix, &scratch);
    } while (next_block(&blocks));
    return true;
}

/* ---- The offers ---- */

static const char *offer_integer(const Problem *problem, Geometry geometry, Proposal *proposal) {
    const Node *node = problem->node;
    Integer *s = NEW(problem->pool, Integer, 1);
    *s = (Integer){.geometry = geometry,
                   .is_matmul = node->prim == PRIM_MATMUL,
                   .raises_left = node->in[0]->dtype == SNUG_S8,
                   .lowers_right = node->in[1]->dtype == SNUG_U8,
                   .class_offsets = NEW(problem->pool, int64_t, geometry.n_classes)};
    Panels *p = &s->geometry.panels;
    offer_pack(p, panel_width(p->kernels, p->columns), proposal);
    p->size = 0;
    for (int64_t c = 0; c < geometry.n_classes; c++) {
        int64_t quads = ceil_div(geometry.classes[c].n_taps * p->depth, 4);
        s->class_offsets[c] = p->size;
        p->size += (1 + quads) * p->width;
        s->pitch = max64(s->pitch, 4 * odd_pitch(quads));
    }
    s->block_rows = round_down(clamp64(BLOCK_BYTES / s->pitch, FEWEST_ROWS, MOST_ROWS), FEWEST_ROWS);
    replace_pack(p, p->size, run_pack, s, proposal);
    bool is_batched = s->is_matmul && p->groups > 1;
    if (is_batched) proposal->packed_channels = 0;
    set_offer(proposal, row_grain(node, is_batched ? p->width : panel_grain(p)), cost,
              s->is_matmul ? run_matmul : run_conv, s);
    proposal->dense_inputs = 1;
    return plan_epilogue(problem, false, &s->epilogue);
}

static bool multiplies_bytes(const Node *node) { return is_int8(node->in[0]->dtype) && is_int8(node->in[1]->dtype); }

static const char *propose_conv(const Problem *problem, Proposal *proposal) {
    if (!multiplies_bytes(problem->node)) return "is not in int8";
    if (problem->node->conv.direction == CONV_BACKWARD_WEIGHTS) return "is a weight gradient";
    return offer_integer(problem, geometry_of(problem), proposal);
}

static const char *propose_matmul(const Problem *problem, Proposal *proposal) {
    static const PixelClass all = {.n_taps = 1};
    const Node *node = problem->node;
    if (!multiplies_bytes(node)) return "is not in int8";
    int last = node->shape.rank - 1;
    int64_t depth = last_extent(node->in[0]), matrices = volume(&node->in[1]->shape) / depth / last_extent(node);
    Panels panels = {problem->cpu->kernels, matrices, 1, depth, last_extent(node), last - 1, last};
    return offer_integer(problem, (Geometry){.classes = &all, .n_classes = 1, .panels = panels}, proposal);
}

const Solver int8_conv_solver = {"int8_conv", PRIM_CONV, .variants = 1, .propose = propose_conv};
const Solver int8_matmul_solver = {"int8_gemm", PRIM_MATMUL, .variants = 1, .propose = propose_matmul};
