/* Products of 8-bit integers, exact in s32, and of bf16, as GEMMs: convolution forward and backward data, and matmul.
 * The depth of the panels counts bytes. */
#include "backend/solvers/byte_rows.h"

/* A matmul has one class of one tap. Its groups are the right operand's matrices. */
typedef struct {
    ByteRows rows;
    bool is_matmul, is_bf16;
    void (*multiply)(const ByteGemm *gemm);
    int64_t *class_offsets; /* in a panel, of each class's [column term] and [quad][column][4 bytes] */
} ByteSolver;

static const Geometry *geometry_in(const ByteSolver *s) { return &s->rows.product.geometry; }
static const Panels *panels_of(const ByteSolver *s) { return &geometry_in(s)->panels; }

/* ---- Packing ---- */

static int64_t matrix_offset(const ByteSolver *s, const Node *source, const Tensor *from, int64_t group) {
    if (s->is_matmul) return tap_offset(panels_of(s), source, from, group);
    return group * (last_extent(source) / panels_of(s)->groups) * from->strides[source->shape.rank - 1];
}

/* Packs whole quads of one tap if the kernels can, and returns their depth. */
static int64_t pack_quads(const Panels *p, const Matrix *from, int64_t columns, uint32_t *to) {
    int64_t pitch = round_up(columns, p->kernels->lanes), quads = p->depth / QUAD, step = from->row_stride;
    char *first = from->data;
    if (from->column_stride == 1 && quads)
        p->kernels->interleave_bytes(
            &(BytePlanes){{first, first + step, first + 2 * step, first + 3 * step}, QUAD * step}, to, pitch, quads,
            columns);
    else if (step == 1 && from->column_stride % QUAD == 0)
        p->kernels->copy(&(Matrix){to, pitch, 1}, &(Matrix){first, 1, from->column_stride / QUAD}, quads, columns);
    else
        return 0;
    return quads * QUAD;
}

/* The tap starts at byte `start` of the depth. */
static void pack_tap(const Panels *p, const Matrix *from, int64_t columns, int64_t start, uint32_t *quads) {
    int64_t pitch = round_up(columns, p->kernels->lanes);
    int64_t done = start % QUAD ? 0 : pack_quads(p, from, columns, quads + start / QUAD * pitch);
    for (int64_t k = done, stride = from->column_stride; k < p->depth; k++) {
        uint8_t *to = (uint8_t *)(quads + (start + k) / QUAD * pitch) + (start + k) % QUAD;
        const uint8_t *row = (const uint8_t *)from->data + k * from->row_stride;
        for (int64_t j = 0; j < columns; j++) to[QUAD * j] = row[j * stride];
    }
}

static uint32_t pair_of(const char *first, const char *second) {
    uint16_t halves[2];
    memcpy(&halves[0], first, sizeof *halves);
    memcpy(&halves[1], second, sizeof *halves);
    return halves[0] | (uint32_t)halves[1] << 16;
}

static void pack_bf16_tap(const Panels *p, const Matrix *from, int64_t columns, int64_t start, uint32_t *quads) {
    int64_t pitch = round_up(columns, p->kernels->lanes), pairs = p->depth / QUAD, stride = 2 * from->column_stride;
    uint32_t *to = quads + start / QUAD * pitch;
    if (from->row_stride == 1 && stride % QUAD == 0) {
        p->kernels->copy(&(Matrix){to, pitch, 1}, &(Matrix){from->data, 1, stride / QUAD}, pairs, columns);
        return;
    }
    for (int64_t k = 0; k < pairs; k++, to += pitch) {
        const char *even = (const char *)from->data + QUAD * k * from->row_stride, *odd = even + 2 * from->row_stride;
        if (stride == 2)
            for (int64_t j = 0; j < columns; j++) to[j] = pair_of(even + 2 * j, odd + 2 * j);
        else
            for (int64_t j = 0; j < columns; j++) to[j] = pair_of(even + j * stride, odd + j * stride);
    }
}

static void pack_class(const ByteSolver *s, const Job *job, const PixelClass *class, char *corner, int64_t columns,
                       uint32_t *terms) {
    const Panels *p = panels_of(s);
    int64_t joined = s->rows.joined_taps, pitch = round_up(columns, p->kernels->lanes);
    for (int64_t tap = 0; tap < class->n_taps; tap++) {
        int64_t offset = s->is_matmul ? 0 : tap_offset(p, job->node->in[0], job->in, class->first_tap + tap);
        Matrix from = {corner + offset * (1 + s->is_bf16), job->in->strides[p->depth_axis],
                       job->in->strides[p->column_axis]};
        (s->is_bf16 ? pack_bf16_tap : pack_tap)(
            p, &from, columns, tap / joined * quads_per_run(&s->rows) * QUAD + tap % joined * p->depth, terms + pitch);
    }
    set_column_terms(&s->rows.product, terms, quads_of(&s->rows, class), pitch);
}

static bool run_pack(const Job *job) {
    const ByteSolver *s = state_of(job->node);
    const Panels *p = panels_of(s);
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++) {
        uint32_t *panel = (uint32_t *)job->out->data + job->out->offset + i * p->size;
        int64_t column = i % panels_per_group(p) * p->width;
        int64_t first = job->in->offset + column * job->in->strides[p->column_axis] +
                        matrix_offset(s, job->node->in[0], job->in, i / panels_per_group(p));
        char *corner = (char *)job->in->data + first * (1 + s->is_bf16);
        memset(panel, 0, p->size * sizeof *panel);
        for (int64_t c = 0; c < geometry_in(s)->n_classes; c++)
            pack_class(s, job, &geometry_in(s)->classes[c], corner, min64(p->width, p->columns - column),
                       panel + s->class_offsets[c]);
    }
    return true;
}

/* ---- Running ---- */

/* A block of a matmul has one right operand. */
static Blocks first_rows(const ByteSolver *s, const Box *box) {
    bool is_batched = s->is_matmul && panels_of(s)->groups > 1;
    return first_block(box, min64(s->rows.block_rows, is_batched ? length(box->axis[box->rank - 2]) : INT64_MAX));
}

typedef struct {
    Sink sink;
    Stash stash;
} Scratch;

/* The blocks of a class have no one shape, but are unfolded, for which only the number of their rows matters. */
static void take_scratch(const Node *node, const Box *box, Workspace *workspace, Scratch *scratch) {
    const ByteSolver *s = state_of(node);
    Box block = first_rows(s, box).block;
    if (s->rows.staging == UNFOLDED) block = whole_box(&SHAPE(min64(s->rows.block_rows, rows_of(box)), 1));
    take_sink(&s->rows.product, &block, workspace, &scratch->sink);
    scratch->stash = take_stash(node, &s->rows, &block, workspace);
}

static Scratch scratch_for(const Job *job) {
    const ByteSolver *s = state_of(job->node);
    Scratch scratch = {{rescaling_for(&s->rows.product.epilogue, job)}};
    take_scratch(job->node, job->box, &(Workspace){job->scratch}, &scratch);
    return scratch;
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_BLOCK = 500 };
    const ByteSolver *s = state_of(node);
    const Panels *p = panels_of(s);
    Workspace workspace = {0};
    Box seen = s->is_matmul ? *box : lifted_box(box), block = first_rows(s, &seen).block;
    take_scratch(node, &seen, &workspace, &(Scratch){0});
    int64_t rows = rows_of(box), columns = length(columns_of(box)), groups = ceil_div(columns, p->columns);
    int64_t quads = p->size / p->width / geometry_in(s)->n_classes;
    double per_group = gemm_cycles(p->kernels, rows, columns / groups, p->width, quads) +
                       (double)rows * (staging_cycles(&s->rows) + PER_BLOCK / (double)rows_of(&block));
    return (Cost){CYCLE * per_group * (double)groups + finishing_seconds(&s->rows.product, box), workspace.bytes};
}

static void multiply_block_of(const Job *job, const Box *block, int64_t upcoming_per_row, ByteGemm *gemm, Sink *sink) {
    const ByteSolver *s = state_of(job->node);
    open_block(&s->rows.product, job, block, sink);
    Runs runs = first_run(block, sink->tensors, 2 + sink->rescaling.n_terms);
    gemm->m = runs.rows;
    gemm->upcoming_bytes = runs.rows * upcoming_per_row;
    do {
        aim_gemm(sink, &runs.at, runs.axis, gemm);
        s->multiply(gemm);
        gemm->row_offsets += gemm->m;
        gemm->upcoming = (const char *)gemm->upcoming + gemm->upcoming_bytes;
    } while (next_run(&runs));
    close_block(&s->rows.product, job, block, sink);
}

static void multiply_panel(const Job *job, const Box *part, ByteGemm *gemm, Sink *sink) {
    const ByteSolver *s = state_of(job->node);
    int64_t rows = rows_of(part), upcoming_per_row = ceil_div(panels_of(s)->size * (int64_t)sizeof *gemm->b, rows);
    if (rows <= s->rows.product.sum_rows) {
        multiply_block_of(job, part, upcoming_per_row, gemm, sink);
        return;
    }
    Blocks blocks = first_block(part, s->rows.product.sum_rows);
    do multiply_block_of(job, &blocks.block, upcoming_per_row, gemm, sink);
    while (next_block(&blocks));
}

/* The block's columns lie in one group. */
static void multiply_group(const Job *job, const Box *block, const PixelClass *class, int64_t group, Scratch *scratch) {
    const ByteSolver *s = state_of(job->node);
    const Panels *p = panels_of(s);
    ByteGemm gemm = stage_rows(&s->rows, job, block, class, group, &scratch->stash);
    Box part = *block;
    for (Span all = columns_of(block), *columns = &part.axis[part.rank - 1]; columns->lo < all.hi;
         columns->lo = columns->hi) {
        columns->hi = min64(columns->lo + p->width, all.hi);
        const uint32_t *panel = (const uint32_t *)job->in[1].data + job->in[1].offset +
                                (group * panels_per_group(p) + columns->lo % p->columns / p->width) * p->size;
        gemm.n = length(*columns);
        gemm.b = panel + s->class_offsets[class - geometry_in(s)->classes];
        gemm.upcoming = panel + p->size;
        gemm.row_offsets = scratch->stash.row_offsets;
        multiply_panel(job, &part, &gemm, &scratch->sink);
    }
}

static void fill_class(const Job *job, const PixelClass *class) {
    const ByteSolver *s = state_of(job->node);
    const Panels *p = panels_of(s);
    Scratch scratch = scratch_for(job);
    Blocks blocks = first_rows(s, job->box);
    do {
        Box part = blocks.block;
        for (Span all = columns_of(job->box), *columns = &part.axis[CHANNEL]; columns->lo < all.hi;
             columns->lo = columns->hi) {
            int64_t group = columns->lo / p->columns;
            columns->hi = min64((group + 1) * p->columns, all.hi);
            multiply_group(job, &part, class, group, &scratch);
        }
    } while (next_block(&blocks));
}

static bool run_conv(const Job *job) { return fill_classes(geometry_in(state_of(job->node)), job, fill_class); }

static bool run_matmul(const Job *job) {
    const ByteSolver *s = state_of(job->node);
    const Shape *matrices = &job->node->in[1]->in[0]->shape;
    Scratch scratch = scratch_for(job);
    Blocks blocks = first_rows(s, job->box);
    do {
        int64_t matrix = 0;
        for (int axis = 0; axis < matrices->rank - 2; axis++)
            matrix = matrix * matrices->dim[axis] + blocks.block.axis[axis].lo % matrices->dim[axis];
        multiply_group(job, &blocks.block, geometry_in(s)->classes, matrix, &scratch);
    } while (next_block(&blocks));
    return true;
}

/* ---- The offers ---- */

static const char *offer_bytes(const Problem *problem, Geometry geometry, Proposal *proposal) {
    const Node *node = problem->node;
    ByteSolver *s = NEW(problem->pool, ByteSolver, 1);
    *s = (ByteSolver){{{.geometry = geometry}},
                      node->prim == PRIM_MATMUL,
                      node->in[0]->dtype == SNUG_BF16,
                      .class_offsets = NEW(problem->pool, int64_t, geometry.n_classes)};
    Panels *p = &s->rows.product.geometry.panels;
    p->depth *= 1 + s->is_bf16;
    offer_pack(p, panel_width(p->kernels, p->columns), proposal);
    plan_byte_rows(node, &s->rows);
    bool raises = s->rows.staging == IN_PLACE && node->in[0]->dtype == SNUG_S8;
    s->multiply = s->is_bf16 ? p->kernels->bf16_gemm : raises ? p->kernels->raising_gemm : p->kernels->byte_gemm;
    int64_t size = 0;
    for (int64_t c = 0; c < geometry.n_classes; c++) {
        s->class_offsets[c] = size;
        size += (1 + quads_of(&s->rows, &geometry.classes[c])) * p->width;
    }
    replace_pack(p, size, run_pack, s, proposal);
    proposal->pack.variant = s->rows.joined_taps > 1;
    bool is_batched = s->is_matmul && p->groups > 1;
    if (is_batched) proposal->packed_channels = 0;
    set_offer(proposal, row_grain(node, is_batched ? p->width : panel_grain(p)), cost,
              s->is_matmul ? run_matmul : run_conv, s);
    proposal->dense_inputs = s->rows.staging != PLANAR;
    return plan_byte_product(problem, size / p->width, &s->rows.product, proposal);
}

static const char *offer_product(const Problem *problem, Proposal *proposal) {
    static const PixelClass all = {.n_taps = 1};
    const Node *node = problem->node;
    if (node->prim == PRIM_CONV) return offer_bytes(problem, geometry_of(problem), proposal);
    int last = node->shape.rank - 1;
    int64_t depth = last_extent(node->in[0]), matrices = volume(&node->in[1]->shape) / depth / last_extent(node);
    Panels panels = {problem->cpu->kernels, matrices, 1, depth, last_extent(node), last - 1, last};
    return offer_bytes(problem, (Geometry){.classes = &all, .n_classes = 1, .panels = panels}, proposal);
}

static const char *propose_int8(const Problem *problem, Proposal *proposal) {
    if (!multiplies_quads(problem->node) || !is_int8(problem->node->in[0]->dtype))
        return "does not multiply bytes by signed bytes";
    return offer_product(problem, proposal);
}

/* multiply_bf16() leaves only products of an even depth so, and only for a processor that has the instruction. */
static const char *propose_bf16(const Problem *problem, Proposal *proposal) {
    if (!multiplies_quads(problem->node) || problem->node->in[0]->dtype != SNUG_BF16) return "does not multiply bf16";
    return offer_product(problem, proposal);
}

const Solver int8_conv_solver = {"int8_conv", PRIM_CONV, .variants = 1, .revision = 1, .propose = propose_int8};
const Solver int8_matmul_solver = {"int8_gemm", PRIM_MATMUL, .variants = 1, .propose = propose_int8};
const Solver bf16_conv_solver = {"bf16_conv", PRIM_CONV, .variants = 1, .propose = propose_bf16};
const Solver bf16_matmul_solver = {"bf16_gemm", PRIM_MATMUL, .variants = 1, .propose = propose_bf16};
