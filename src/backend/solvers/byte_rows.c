#include "backend/solvers/byte_rows.h"

#include "backend/solvers/unfold.h"

static const Panels *panels_of(const ByteRows *s) { return &s->product.geometry.panels; }

static Windows windows_for(const ByteRows *s, const PixelClass *class) {
    Windows windows = class_windows(&s->product.geometry, class);
    windows.fill = s->product.fill;
    return windows;
}

/* The box of the left operand, padding included, that a block reads of a group. */
static Box source_box(const Node *node, const ByteRows *s, const Box *block, int64_t group) {
    int64_t depth = panels_of(s)->depth;
    if (node->prim == PRIM_CONV) {
        Windows windows = windows_for(s, s->product.geometry.classes);
        return padded_box(&windows, block, (Span){group * depth, (group + 1) * depth});
    }
    Box box = *block;
    box.axis[box.rank - 1] = (Span){0, depth};
    return box;
}

/* ---- Planning ---- */

static Staging choose_staging(const Node *node, const ByteRows *s) {
    const Geometry *g = &s->product.geometry;
    const Node *x = node->in[0];
    bool is_usable = (x->dtype != SNUG_S8 || g->panels.kernels->raises_freely()) && g->panels.depth % QUAD == 0;
    if (node->prim == PRIM_MATMUL) return is_usable ? IN_PLACE : PADDED;
    if (g->is_strided_backward) return UNFOLDED;
    Box all = whole_box(&node->shape), pixels = lifted_box(&all), padded = source_box(node, s, &pixels, 0);
    bool is_planar =
        is_int8(x->dtype) && !has_dense_rows(x) && g->panels.groups == 1 && x->strides.dim[x->shape.rank - 2] == 1;
    for (int axis = DEPTH; axis <= WIDTH; axis++)
        is_usable &= contains((Span){0, g->input.dim[axis]}, padded.axis[axis]);
    if (is_usable && !is_planar) return IN_PLACE;
    Box block = first_block(&pixels, s->block_rows).block;
    padded = source_box(node, s, &block, 0);
    double read = 1; /* the product of huge paddings may overflow */
    for (int axis = BATCH; axis <= WIDTH; axis++) read *= (double)length(padded.axis[axis]);
    if (read > (double)rows_of(&block) * (double)(g->panels.taps * (is_planar ? QUAD : 1))) return UNFOLDED;
    return is_planar ? PLANAR : PADDED;
}

/* A block has enough rows to be worth reading the weights again, and if it can, few enough to stay in cache. */
void plan_byte_rows(const Node *node, ByteRows *s) {
    enum { BLOCK_BYTES = 32 << 10, FEWEST_ROWS = 128, MOST_ROWS = 512 };
    const Panels *p = panels_of(s);
    Taps across = s->product.geometry.classes->taps[WIDTH];
    s->block_rows = clamp64(BLOCK_BYTES / p->depth, FEWEST_ROWS, MOST_ROWS);
    s->staging = choose_staging(node, s);
    bool joins = node->prim == PRIM_CONV && s->staging == PADDED && across.dilation == 1;
    s->joined_taps = joins ? across.size : 1;
}

/* A tap's last quad may reach past its bytes, into what zeros multiply. */
Stash take_stash(const Node *node, const ByteRows *s, const Box *block, Workspace *workspace) {
    const Panels *p = panels_of(s);
    int64_t pixels = s->staging == UNFOLDED ? rows_of(block) * p->taps : 0, quads = ceil_div(p->depth, QUAD);
    if (s->staging == PADDED || s->staging == PLANAR) {
        Box source = source_box(node, s, block, 0);
        pixels = rows_of(&source);
    }
    Stash stash = {TAKE(workspace, uint8_t, pixels * (s->staging == PLANAR ? QUAD * quads : p->depth) + QUAD)};
    stash.row_offsets = TAKE(workspace, int64_t, rows_of(block));
    stash.tap_offsets = TAKE(workspace, int64_t, p->taps * (s->staging == PLANAR ? quads : 1));
    return stash;
}

double staging_cycles(const ByteRows *s) {
    const Panels *p = panels_of(s);
    double copies = s->staging == UNFOLDED ? (double)p->taps / (double)s->product.geometry.n_classes : 2;
    return s->staging == IN_PLACE ? 1 : copies * (1 + (double)p->depth / (2 * p->kernels->lanes));
}

/* ---- Staging ---- */

static char *byte_at(const Tensor *t, const Shape *at) { return (char *)t->data + offset_at(t, at); }

static void copy_raised(const Kernels *kernels, const Tensor *to, const Tensor *from, Box box) {
    int last = box.rank - 1;
    Tensor both[] = {*to, *from};
    int64_t columns = take_line(&box, last, both, COUNT(both));
    Runs runs = first_run(&box, both, COUNT(both));
    do {
        kernels->copy_bytes(
            &(Matrix){byte_at(to, &runs.at), to->strides[runs.axis], 1},
            &(Matrix){byte_at(from, &runs.at), from->strides[runs.axis], from->strides[last], from->dtype}, runs.rows,
            columns);
    } while (next_run(&runs));
}

/* `to` has the first plane of quads. */
static void interleave_planes(const ByteRows *s, const Tensor *to, int64_t plane_bytes, const Tensor *from, Box box) {
    const Panels *p = panels_of(s);
    Shape at = box_start(&box);
    at.rank = HEIGHT;
    do {
        Shape corner = at;
        corner.rank = CHANNEL;
        for (int64_t channel = 0; channel < p->depth; channel += QUAD) {
            BytePlanes planes = {.row_stride = from->strides[HEIGHT], .flip = s->product.flip};
            for (int64_t i = 0; i < min64(QUAD, p->depth - channel); i++)
                planes.planes[i] = byte_at(from, &corner) + (channel + i) * from->strides[CHANNEL];
            p->kernels->interleave_bytes(&planes, (uint32_t *)(byte_at(to, &corner) + channel / QUAD * plane_bytes),
                                         to->strides[HEIGHT] / QUAD, length(box.axis[HEIGHT]), length(box.axis[WIDTH]));
        }
    } while (next_index(&box, &at));
}

static Tensor stage_source(const ByteRows *s, const Job *job, const Box *source, uint8_t *room, int64_t *strides) {
    int64_t depth = panels_of(s)->depth, pitch = s->staging == PLANAR ? QUAD : depth;
    Tensor staged = lay_out_box(source, room, SNUG_U8, pitch, strides);
    Box read = *source;
    for (int axis = DEPTH; axis <= WIDTH && job->node->prim == PRIM_CONV; axis++)
        read.axis[axis] =
            (Span){max64(read.axis[axis].lo, 0), min64(read.axis[axis].hi, s->product.geometry.input.dim[axis])};
    if (box_volume(&read) < box_volume(source)) memset(room, s->product.fill, rows_of(source) * round_up(depth, pitch));
    if (!box_volume(&read)) return staged;
    if (s->staging == PLANAR)
        interleave_planes(s, &staged, rows_of(source) * QUAD, job->in, read);
    else
        copy_raised(panels_of(s)->kernels, &staged, job->in, read);
    return staged;
}

/* Lists the offsets of a box's rows from its first, in row-major order, and returns how many there are. */
static int64_t list_offsets(const int64_t *extents, const int64_t *steps, int rank, int64_t *offsets) {
    int64_t count = 1;
    offsets[0] = 0;
    for (int axis = rank - 1; axis >= 0; count *= extents[axis--]) {
        int64_t step = steps[axis], end = count * extents[axis];
        if (count == 1)
            for (int64_t i = 1; i < end; i++) offsets[i] = i * step;
        else
            for (int64_t i = count; i < end; i++) offsets[i] = offsets[i - count] + step;
    }
    return count;
}

static void list_rows(const Box *block, int rank, const int64_t *steps, int64_t *offsets) {
    int64_t extents[MAX_RANK] = {0};
    for (int axis = 0; axis < rank; axis++) extents[axis] = length(block->axis[axis]);
    list_offsets(extents, steps, rank, offsets);
}

/* Sets where the rows and the taps of a convolution lie in `x`. Planes of quads are taps of their own. */
static void list_windows(const ByteRows *s, const Box *block, const Box *source, const Tensor *x, ByteGemm *gemm,
                         const Stash *stash) {
    const Taps *taps = s->product.geometry.classes->taps;
    int64_t row_steps[CHANNEL], sizes[IMAGE_RANK], tap_steps[IMAGE_RANK];
    for (int axis = BATCH; axis <= WIDTH; axis++) {
        row_steps[axis] = x->strides[axis] * taps[axis].stride;
        tap_steps[axis] = x->strides[axis] * taps[axis].dilation;
        sizes[axis] = taps[axis].size / (axis == WIDTH ? s->joined_taps : 1);
    }
    sizes[CHANNEL] = s->staging == PLANAR ? gemm->quads : 1;
    tap_steps[CHANNEL] = rows_of(source) * QUAD;
    gemm->quads /= sizes[CHANNEL];
    gemm->taps = list_offsets(sizes, tap_steps, IMAGE_RANK, stash->tap_offsets);
    list_rows(block, CHANNEL, row_steps, stash->row_offsets);
}

static void unfold_rows(const ByteRows *s, const Job *job, const Box *block, const PixelClass *class, int64_t group,
                        const Stash *stash) {
    int64_t depth = panels_of(s)->depth, pitch = class->n_taps * depth;
    Windows windows = windows_for(s, class);
    Box filter = filter_of(class->taps, depth);
    filter.axis[FILTER_IN] = (Span){group * depth, (group + 1) * depth};
    if (pitch) unfold(&windows, job->in, block, &filter, (Matrix){stash->bytes, pitch, 1, SNUG_U8});
    list_offsets(&(int64_t){rows_of(block)}, &pitch, 1, stash->row_offsets);
    list_offsets(&class->n_taps, &depth, 1, stash->tap_offsets);
}

static Tensor as_bytes(const Tensor *x, int rank, int64_t *strides) {
    if (is_int8(x->dtype)) return *x;
    for (int axis = 0; axis < rank; axis++) strides[axis] = axis == rank - 1 ? 1 : 2 * x->strides[axis];
    return (Tensor){x->data, 2 * x->offset, strides, SNUG_U8};
}

ByteGemm stage_rows(const ByteRows *s, const Job *job, const Box *block, const PixelClass *class, int64_t group,
                    const Stash *stash) {
    int64_t byte_strides[MAX_RANK] = {0};
    Tensor bytes = as_bytes(job->in, block->rank, byte_strides);
    job = &(Job){job->node, .in = &bytes};
    ByteGemm gemm = {.taps = max64(class->n_taps, 1),
                     .quads = quads_per_run(s),
                     .a = stash->bytes,
                     .row_offsets = stash->row_offsets,
                     .tap_offsets = stash->tap_offsets};
    if (s->staging == UNFOLDED) {
        unfold_rows(s, job, block, class, group, stash);
        return gemm;
    }
    int64_t strides[MAX_RANK] = {0};
    Box source = source_box(job->node, s, block, group);
    Tensor x = s->staging == IN_PLACE ? *job->in : stage_source(s, job, &source, stash->bytes, strides);
    Shape corner = box_start(&source);
    gemm.a = (const uint8_t *)byte_at(&x, &corner);
    if (job->node->prim == PRIM_CONV) {
        list_windows(s, block, &source, &x, &gemm, stash);
    } else {
        stash->tap_offsets[0] = 0;
        list_rows(block, block->rank - 1, x.strides, stash->row_offsets);
    }
    return gemm;
}
