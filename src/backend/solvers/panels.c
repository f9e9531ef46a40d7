#include "backend/solvers/panels.h"

#include <math.h>

#include "backend/solvers/narrow_panels.h"

enum { DEPTH_BLOCK = 256, PACKED_DEPTH_BLOCK = 512, NARROW_DEPTH_BLOCK = 128 };

static int64_t depth_block(const Panels *p) {
    return p->narrow ? NARROW_DEPTH_BLOCK : p->size ? PACKED_DEPTH_BLOCK : DEPTH_BLOCK;
}

int64_t panel_width(const Kernels *kernels, int64_t columns) {
    int64_t vectors = ceil_div(columns, kernels->lanes), most = kernels->panel_vectors;
    if (vectors % (2 * most) && most > 2 && vectors % (most - 1) == 0) return (most - 1) * kernels->lanes;
    return ceil_div(vectors, ceil_div(vectors, most)) * kernels->lanes;
}

int64_t panel_grain(const Panels *p) { return p->groups > 1 && p->columns % p->width ? p->columns : p->width; }

int64_t tap_offset(const Panels *p, const Node *source, const Tensor *from, int64_t tap) {
    if (p->tap_order) tap = p->tap_order[tap];
    int64_t offset = 0;
    for (int axis = source->shape.rank - 3; axis >= 0; tap /= source->shape.dim[axis--])
        offset += tap % source->shape.dim[axis] * from->strides[axis];
    return offset;
}

void pack_panel(const Panels *p, const Node *source, const Tensor *from, int64_t panel, int64_t run, float *to) {
    int last = source->shape.rank - 1;
    int64_t group = panel / panels_per_group(p), column = panel % panels_per_group(p) * p->width;
    int64_t columns = min64(p->width, p->columns - column);
    int64_t start = from->offset + column * from->strides[p->column_axis] +
                    group * (last_extent(source) / p->groups) * from->strides[last];
    bool has_gaps = columns < p->width;
    for (int64_t tap = 0; p->tap_order && tap < p->taps; tap++) has_gaps |= p->tap_order[tap] < 0;
    if (has_gaps) memset(to, 0, p->taps * p->depth * p->width * sizeof *to);
    /* A filter's taps usually lie together, so all of them are taken from one part of the depth before the next. */
    int64_t part = p->taps > 1 ? p->kernels->lanes : p->depth;
    for (int64_t k = 0; k < p->depth; k += part) {
        for (int64_t tap = 0; tap < p->taps; tap++) {
            if (p->tap_order && p->tap_order[tap] < 0) continue;
            int64_t offset = start + tap_offset(p, source, from, tap) + k * from->strides[p->depth_axis];
            p->kernels->copy(
                &(Matrix){to + (tap / run * run * p->depth + tap % run + k * run) * p->width, run * p->width, 1},
                &(Matrix){floats_at(from, offset), from->strides[p->depth_axis], from->strides[p->column_axis]},
                min64(part, p->depth - k), columns);
        }
    }
}

static bool run_pack(const Job *job) {
    const Panels *p = state_of(job->node);
    for (int64_t panel = job->box->axis[0].lo; panel < job->box->axis[0].hi; panel++)
        pack_panel(p, job->node->in[0], job->in, panel, 1, floats_at(job->out, job->out->offset + panel * p->size));
    return true;
}

static Cost pack_cost(const Node *node, const Box *box) {
    (void)node;
    return (Cost){CYCLE * (double)box_volume(box)};
}

void offer_pack(Panels *p, int64_t width, Proposal *proposal) {
    p->width = width;
    p->size = p->taps * p->depth * width;
    proposal->packed = SHAPE(p->groups * panels_per_group(p), p->size);
    proposal->packed_channels = panel_grain(p) <= width ? panel_grain(p) : 0;
    proposal->pack = (Offer){"pack", .grain = SHAPE(1, p->size), .cost = pack_cost, .run = run_pack, .state = p};
}

void replace_pack(Panels *p, int64_t size, bool (*run)(const Job *job), const void *state, Proposal *proposal) {
    proposal->packed.dim[1] = proposal->pack.grain.dim[1] = p->size = size;
    proposal->pack.run = run;
    proposal->pack.state = state;
}

/* Enough to spread the cost of a block, and of reading large weights again, and few enough to stay in cache. */
int64_t block_rows(const Panels *p) {
    enum { FEWEST_ROWS = 256, BLOCK_FLOATS = 32 << 10 };
    if (p->kernel && p->kernel->block_rows) return p->kernel->block_rows;
    return max64(BLOCK_FLOATS / ((p->depth + p->columns) * p->groups), FEWEST_ROWS);
}

int64_t spare_floats(const Panels *p) {
    return (p->kernel ? p->call_depth : min64(p->taps * p->depth, depth_block(p))) * p->width;
}

int64_t depth_per_call(const Panels *p) {
    enum { WIDEST_PANEL = 64 }; /* so that the step before can be cut at the same place */
    if (p->kernel) return p->call_depth;
    return min64(round_up(ceil_div(p->depth, ceil_div(p->depth, depth_block(p))), WIDEST_PANEL), p->depth);
}

static int64_t taps_per_call(const Panels *p) { return p->kernel ? 1 : max64(depth_block(p) / p->depth, 1); }

int64_t count_notes(const Panels *p, int64_t rows, int64_t depth) {
    return p->kernel && p->kernel->keeps_notes ? rows * ceil_div(depth, p->call_depth) : 0;
}

/* Changes the structures in place: copying one that was just written waits for all of the last tile's stores. */
static void multiply_runs(const Job *job, Runs *runs, const Panels *p, const Epilogue *epilogue,
                          const LeftOperand *left, PanelCall *call) {
    Gemm *gemm = &call->gemm;
    int last = runs->at.rank - 1;
    int64_t row = 0;
    do {
        if (left->matrix) {
            runs->at.dim[last] = call->depth;
            gemm->a = floats_at(left->matrix, offset_at(left->matrix, &runs->at) + call->tap * left->tap_stride);
        } else {
            gemm->rows = left->rows + call->tap * left->tap_stride + row;
            gemm->a_row = call->depth;
        }
        runs->at.dim[last] = call->column;
        bool is_apart = left->sums && !call->is_last;
        float *result = floats_at(job->out, offset_at(job->out, &runs->at));
        float *sums = left->sums ? left->sums + row * p->width : result;
        int64_t sums_row = left->sums ? p->width : job->out->strides[runs->axis];
        gemm->c = is_apart ? sums : result;
        gemm->c_row = is_apart ? sums_row : job->out->strides[runs->axis];
        gemm->finish =
            call->is_first ? finish_at(epilogue, job, &runs->at, runs->axis) : (Finish){NULL, sums, sums_row};
        gemm->finish.lo = call->is_last ? epilogue->lo : -INFINITY;
        gemm->finish.hi = call->is_last ? epilogue->hi : INFINITY;
        if (left->lookahead) take_portion(left->lookahead, gemm);
        p->kernel ? p->kernel->multiply(p, call) : p->kernels->gemm(gemm);
        if (call->notes) call->notes += runs->rows;
        if (gemm->upcoming) gemm->upcoming = (const char *)gemm->upcoming + gemm->upcoming_bytes;
        row += runs->rows;
    } while (next_run(runs));
}

static void pack_part(const Job *job, const Panels *p, Shape at, PanelCall *call, float *spare) {
    const Tensor *b = &job->in[1];
    at.dim[p->depth_axis] = call->depth;
    at.dim[p->column_axis] = call->column;
    if (call->gemm.n % p->kernels->lanes) memset(spare, 0, spare_floats(p) * sizeof *spare);
    p->kernels->copy(&(Matrix){spare, p->width, 1},
                     &(Matrix){floats_at(b, offset_at(b, &at)), b->strides[p->depth_axis], b->strides[p->column_axis]},
                     call->gemm.depth, call->gemm.n);
    call->gemm.b = spare;
}

/* The weights that are read next: the same piece of the next panel, or the next piece of the first. */
static const float *after_piece(const Panels *p, const PanelCall *call, Span depth, const Box *block) {
    if (call->column + call->gemm.n < columns_of(block).hi) return call->panel + p->size + depth.lo * p->width;
    return call->panel - (call->column - columns_of(block).lo) / p->width * p->size + depth.hi * p->width;
}

void multiply_block(const Job *job, const Box *block, const Panels *p, const Epilogue *epilogue,
                    const LeftOperand *left, float *spare) {
    Tensor stepped[] = {*job->out, epilogue->addend < 0 ? *job->out : job->in[epilogue->addend],
                        left->matrix ? *left->matrix : *job->out};
    Runs runs = (left->matrix && !left->notes ? first_long_run : first_run)(block, stepped, COUNT(stepped));
    int64_t n_runs = box_volume(&runs.rest), depth_step = depth_per_call(p), tap_step = taps_per_call(p);
    bool is_thin = p->kernel && rows_of(block) <= p->kernel->thin_rows;
    Span depth = length(left->depth) ? left->depth : (Span){0, p->depth};
    PanelCall call = {.gemm = {.m = runs.rows, .a_tap = left->tap_stride, .a_step = 1, .b_step = p->width}, job, &runs};
    if (left->matrix) {
        call.gemm.a_row = left->matrix->strides[runs.axis];
        call.gemm.a_step = left->matrix->strides[block->rank - 1];
    }
    for (call.column = columns_of(block).lo; call.column < columns_of(block).hi; call.column += call.gemm.n) {
        int64_t group = call.column / p->columns, within = (call.column + left->first_column) % p->columns;
        int64_t panel =
            job->in[1].offset + (group * panels_per_group(p) + within / p->width) * p->size + within % p->width;
        call.gemm.n =
            min64(min64(p->width - within % p->width, p->columns - within), columns_of(block).hi - call.column);
        call.panel = spare && !p->narrow ? NULL : floats_at(&job->in[1], panel - within % p->width);
        call.is_in_first_panel = call.column == columns_of(block).lo;
        call.notes = left->notes;
        for (call.tap = 0; call.tap == 0 || call.tap < left->taps; call.tap += tap_step) {
            for (int64_t k = depth.lo; k < depth.hi; k += depth_step) {
                call.depth = group * p->depth + k - depth.lo;
                call.depth_in_panel = k;
                call.gemm.taps = min64(tap_step, left->taps - call.tap);
                call.gemm.depth = min64(depth_step, depth.hi - k);
                call.is_first = call.tap == 0 && k == depth.lo;
                call.is_last = call.tap + tap_step >= left->taps && k + depth_step >= depth.hi;
                if (p->narrow) {
                    widen_call(p, left->first_tap + call.tap, &call, spare);
                    call.gemm.upcoming_bytes /= n_runs;
                } else if (spare) {
                    pack_part(job, p, runs.at, &call, spare);
                } else {
                    int64_t floats = call.gemm.taps * call.gemm.depth * p->width;
                    call.gemm.b =
                        floats_at(&job->in[1], panel + ((left->first_tap + call.tap) * p->depth + k) * p->width);
                    call.gemm.upcoming = call.is_last && length(depth) < p->depth ? after_piece(p, &call, depth, block)
                                                                                  : call.gemm.b + floats;
                    call.gemm.upcoming_bytes = is_thin ? 0 : floats * (int64_t)sizeof(float) / n_runs;
                }
                multiply_runs(job, &runs, p, epilogue, left, &call);
            }
        }
    }
}

double plain_cycles(const Kernels *kernels, int64_t rows, int64_t columns, int64_t depth) {
    enum { LATENCY = 4, PER_TILE = 20, PER_CALL = 50 };
    int64_t vectors = ceil_div(columns, kernels->lanes), tiles = ceil_div(rows, kernels->tile_rows[vectors]);
    double sums = (double)(rows * vectors), loads = (double)(rows + tiles * (vectors + 1));
    return (double)depth * fmax(fmax(sums, 1.15 * loads) / 2, (double)(LATENCY * tiles)) + 2 * sums +
           (double)(PER_TILE * tiles + PER_CALL);
}

double gemm_cycles(const Kernels *kernels, int64_t rows, int64_t columns, int64_t width, int64_t depth) {
    int64_t whole = columns / width, rest = columns % width;
    return (double)whole * plain_cycles(kernels, rows, width, depth) +
           (rest ? plain_cycles(kernels, rows, rest, depth) : 0);
}

static double call_cycles(const Panels *p, int64_t rows, int64_t columns, int64_t depth) {
    if (!columns) return 0;
    return p->kernel ? p->kernel->cycles(p, rows, columns, depth) : plain_cycles(p->kernels, rows, columns, depth);
}

double multiply_seconds(const Node *node, const Box *box, const Panels *p, double taps) {
    enum { PER_BLOCK = 300, PER_WIDENED = 2 };
    int64_t rows = rows_of(box), columns = length(columns_of(box)), groups = ceil_div(columns, p->columns);
    int64_t blocks = ceil_div(rows, block_rows(p)), run = ceil_div(rows, blocks);
    int axis = box->rank - 2;
    if (length(box->axis[axis]) < node->shape.dim[axis]) run = min64(run, length(box->axis[axis]));
    int64_t depth = (int64_t)ceil(taps * (double)p->depth);
    int64_t parts = max64(ceil_div(depth, min64(p->depth, depth_per_call(p)) * taps_per_call(p)), 1);
    double calls = (double)rows / (double)run * (double)(groups * parts);
    int64_t whole = columns / groups / p->width, rest = columns / groups % p->width;
    depth = ceil_div(depth, parts);
    double cycles = calls * ((double)whole * call_cycles(p, run, p->width, depth) + call_cycles(p, run, rest, depth));
    if (p->narrow) cycles += PER_WIDENED * (double)(blocks * parts * depth * ceil_div(columns, p->kernels->lanes));
    return CYCLE * ((double)(PER_BLOCK * blocks) + cycles);
}
