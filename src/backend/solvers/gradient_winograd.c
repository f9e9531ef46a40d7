/* The weight gradient by Winograd's method, with the roles changed: a tile of dy is the filter, and the result is a
 * few taps. The products are summed over the tiles while they are still transformed. */
#include <math.h>

#include "backend/solvers/tiling.h"
#include "backend/solvers/weight_gradient.h"

enum { FORMS = 4 };

/* Rounding errors grow with the length of a sum, and the last transform magnifies them. */
enum { BLOCKS_PER_SUM = 64 };

typedef struct {
    const GradientForm *form;
    Tiling tiling;
    int64_t pieces_per_block;
    int64_t channels, columns, tiles; /* of a block */
} Method;

static const Method *method_of(const WeightGradient *s) { return s->method.state; }

typedef struct {
    float *inputs;    /* [point][tile][piece][channel] */
    float *gradients; /* [point][tile][column] */
    float *sums;      /* [point][piece][channel][column] */
    float *staged;
    int64_t piece_pitch, rows, width, input_stride, gradient_stride, sum_stride;
} Scratch;

static Scratch scratch_for(const WeightGradient *s, const Box *tiles, Workspace *workspace) {
    const Method *m = method_of(s);
    int64_t lanes = s->windows.kernels->lanes, count = rows_of(tiles);
    Scratch scratch = {.piece_pitch = round_up(m->channels, lanes), .width = round_up(m->columns, lanes)};
    scratch.rows = m->pieces_per_block * scratch.piece_pitch;
    scratch.input_stride = odd_pitch(count * scratch.rows);
    scratch.gradient_stride = odd_pitch(count * scratch.width);
    scratch.sum_stride = odd_pitch(scratch.rows * scratch.width);
    scratch.inputs = TAKE(workspace, float, m->tiling.points *scratch.input_stride);
    scratch.gradients = TAKE(workspace, float, m->tiling.points *scratch.gradient_stride);
    scratch.sums = TAKE(workspace, float, m->tiling.points *scratch.sum_stride);
    Box pixels = pixels_of(&m->tiling, tiles);
    int64_t staged = max64(s->stages_x ? most_read(&s->windows, &pixels) * m->channels : 0,
                           s->stages_dy ? count * m->tiling.tile[HEIGHT] * m->tiling.tile[WIDTH] * m->columns : 0);
    scratch.staged = TAKE(workspace, float, staged);
    return scratch;
}

/* ---- One block of the filter ---- */

typedef struct {
    const WeightGradient *s;
    Summation summation; /* with the block's channels and columns */
    Scratch scratch;
    Span pieces;
} Part;

static void transform_inputs(const Part *part, const Box *tiles) {
    const WeightGradient *s = part->s;
    const Method *m = method_of(s);
    Span own = part->summation.filter.axis[FILTER_IN],
         channels = {part->summation.first_channel + own.lo, part->summation.first_channel + own.hi};
    Box pixels = pixels_of(&m->tiling, tiles), read = read_box(&s->windows, &pixels, channels);
    int64_t strides[IMAGE_RANK];
    Tensor x = s->stages_x ? stage_box(s->windows.kernels, &part->summation.x, &read, part->scratch.staged, length(own),
                                       strides)
                           : part->summation.x;
    x.offset += channels.lo * x.strides[CHANNEL];
    Shape tile = box_start(tiles);
    tile.rank = CHANNEL;
    float *to = part->scratch.inputs;
    do {
        for (int64_t i = 0; i < length(part->pieces); i++) {
            Patch patch = input_patch(&m->tiling, &x, &tile, &m->tiling.pieces[part->pieces.lo + i]);
            m->form->transform_input(&patch, length(own), to + i * part->scratch.piece_pitch,
                                     part->scratch.input_stride);
        }
        to += part->scratch.rows;
    } while (next_index(tiles, &tile));
}

static void transform_gradients(const Part *part, const Box *tiles) {
    const WeightGradient *s = part->s;
    const Method *m = method_of(s);
    Box pixels = pixels_of(&m->tiling, tiles);
    Span columns = pixels.axis[CHANNEL] = columns_of(&part->summation.filter);
    int64_t strides[IMAGE_RANK];
    Tensor dy = s->stages_dy ? stage_box(s->windows.kernels, &part->summation.dy, &pixels, part->scratch.staged,
                                         length(columns), strides)
                             : part->summation.dy;
    Shape tile = box_start(tiles);
    tile.rank = CHANNEL;
    float *to = part->scratch.gradients;
    do {
        Patch patch = {pixel_at(&dy, tile.dim[BATCH], tile.dim[DEPTH], tile.dim[HEIGHT] * m->tiling.tile[HEIGHT],
                                tile.dim[WIDTH] * m->tiling.tile[WIDTH]) +
                           columns.lo,
                       dy.strides[HEIGHT], dy.strides[WIDTH],
                       .hi = {pixels_in_tile(&m->tiling, &tile, HEIGHT), pixels_in_tile(&m->tiling, &tile, WIDTH)}};
        m->form->transform_gradient(&patch, length(columns), to, part->scratch.gradient_stride);
        to += part->scratch.width;
    } while (next_index(tiles, &tile));
}

static void multiply_points(const Part *part, int64_t tiles, bool adds, Lookahead lookahead) {
    const Kernels *kernels = part->s->windows.kernels;
    const Scratch *scratch = &part->scratch;
    int64_t columns = round_up(length(columns_of(&part->summation.filter)), kernels->lanes),
            width = panel_width(kernels, columns);
    Gemm gemm = {.m =
                     (length(part->pieces) - 1) * scratch->piece_pitch + length(part->summation.filter.axis[FILTER_IN]),
                 .taps = 1,
                 .depth = tiles,
                 .a_row = 1,
                 .a_step = scratch->rows,
                 .b_step = scratch->width,
                 .c_row = scratch->width,
                 .finish = {.addend_stride = scratch->width, .lo = -INFINITY, .hi = INFINITY}};
    for (int64_t point = 0; point < method_of(part->s)->tiling.points; point++) {
        for (int64_t column = 0; column < columns; column += width) {
            gemm.n = min64(width, columns - column);
            gemm.a = scratch->inputs + point * scratch->input_stride;
            gemm.b = scratch->gradients + point * scratch->gradient_stride + column;
            gemm.c = scratch->sums + point * scratch->sum_stride + column;
            gemm.finish.addend = adds ? gemm.c : NULL;
            take_portion(&lookahead, &gemm);
            kernels->gemm(&gemm);
        }
    }
}

/* False if a sum is not finite. */
static bool transform_sums(const Part *part, bool adds) {
    const WeightGradient *s = part->s;
    const Tensor *dw = &part->summation.dw;
    Span channels = part->summation.filter.axis[FILTER_IN], columns = columns_of(&part->summation.filter);
    for (int64_t i = 0; i < length(part->pieces); i++) {
        const Piece *piece = &method_of(s)->tiling.pieces[part->pieces.lo + i];
        Shape at = SHAPE(piece->first[DEPTH], piece->first[HEIGHT], piece->first[WIDTH], 0, columns.lo);
        Patch taps = {NULL, dw->strides[FILTER_HEIGHT] * s->windows.taps[HEIGHT].stride,
                      dw->strides[FILTER_WIDTH] * s->windows.taps[WIDTH].stride,
                      .hi = {(int)piece->count[HEIGHT], (int)piece->count[WIDTH]}};
        const float *sums = part->scratch.sums + i * part->scratch.piece_pitch * part->scratch.width;

        for (at.dim[FILTER_IN] = channels.lo; at.dim[FILTER_IN] < channels.hi;
             at.dim[FILTER_IN]++, sums += part->scratch.width) {
            taps.first = floats_at(dw, offset_at(dw, &at));
            Finish finish = {NULL, adds ? taps.first : NULL, taps.pixel_stride, -INFINITY, INFINITY, taps.row_stride};
            if (method_of(s)->form->transform_output(sums, part->scratch.sum_stride, length(columns), &taps, &finish))
                return false;
        }
    }
    return true;
}

static bool sum_pieces(const Part *part, const Box *tiles) {
    const Method *m = method_of(part->s);
    Blocks blocks = first_block(tiles, m->tiles);
    for (int64_t done = 0, more = true; more;) {
        Box block = blocks.block;
        more = next_block(&blocks);
        Box next = pixels_of(&m->tiling, &blocks.block);
        transform_inputs(part, &block);
        transform_gradients(part, &block);
        multiply_points(part, rows_of(&block), done++ % BLOCKS_PER_SUM,
                        look_ahead(part->s, &part->summation, next, !more, m->tiling.points));
        if ((!more || done % BLOCKS_PER_SUM == 0) && !transform_sums(part, done > BLOCKS_PER_SUM)) return false;
    }
    return true;
}

/* The transforms would smear an infinity over all taps, so a block that meets one is summed again, directly. */
static void sum(const WeightGradient *s, const Summation *summation) {
    const Method *m = method_of(s);
    Box tiles = tiles_of(&m->tiling, &summation->pixels), first = first_block(&tiles, m->tiles).block;
    Part part = {s, *summation, scratch_for(s, &first, &(Workspace){summation->scratch})};
    Span channels = summation->filter.axis[FILTER_IN], columns = columns_of(&summation->filter);
    for (int64_t k = columns.lo; k < columns.hi; k += m->columns) {
        for (int64_t c = channels.lo; c < channels.hi; c += m->channels) {
            part.summation.filter.axis[FILTER_IN] = (Span){c, min64(c + m->channels, channels.hi)};
            part.summation.filter.axis[FILTER_OUT] = (Span){k, min64(k + m->columns, columns.hi)};
            bool finite = true;
            for (int64_t piece = 0; piece < m->tiling.n_pieces && finite; piece += m->pieces_per_block) {
                part.pieces = (Span){piece, min64(piece + m->pieces_per_block, m->tiling.n_pieces)};
                finite = sum_pieces(&part, &tiles);
            }
            if (!finite) sum_directly(s, &part.summation);
        }
    }
}

static Cost cost(const WeightGradient *s, const Box *filter, const Box *pixels) {
    const Method *m = method_of(s);
    const Kernels *kernels = s->windows.kernels;
    Box tiles = tiles_of(&m->tiling, pixels), first = first_block(&tiles, m->tiles).block, one = *filter;
    one.axis[FILTER_IN] = (Span){0, m->channels};
    one.axis[FILTER_OUT] = (Span){0, m->columns};
    Workspace workspace = {0};
    Scratch scratch = scratch_for(s, &first, &workspace);
    double count = (double)rows_of(&first), vectors_in = (double)scratch.rows / kernels->lanes,
           vectors_out = (double)scratch.width / kernels->lanes;
    double sums = (double)scratch.rows * vectors_out;
    double per_block =
        gemm_cycles(kernels, scratch.rows, scratch.width, panel_width(kernels, scratch.width), rows_of(&first)) + sums +
        count * (4 * vectors_in + 3 * vectors_out);
    double per_point = per_block * (double)rows_of(&tiles) / count + 3 * sums;
    double blocks = (double)length(filter->axis[FILTER_IN]) / (double)m->channels * (double)length(columns_of(filter)) /
                    (double)m->columns * (double)m->tiling.n_pieces / (double)m->pieces_per_block;
    return (Cost){CYCLE * blocks * (double)m->tiling.points * per_point,
                  max64(workspace.bytes, direct_cost(s, &one, pixels).scratch)};
}

/* ---- The offer ---- */

/* Even parts of at most `most`, in whole vectors unless there is only one. */
static int64_t even_part(int64_t total, int64_t most, int64_t lanes) {
    return min64(total, round_up(ceil_div(total, ceil_div(total, most)), lanes));
}

/* A larger block repeats fewer transforms, even if it leaves L2. It is taken where it is about the gradient's own size.
 */
static void choose_blocks(const WeightGradient *s, Method *m) {
    enum { SMALL_SIDE = 64, LARGE_SIDE = 128, LARGE_GRADIENT = 1 << 19 };
    int64_t side = volume(&s->filter) >= LARGE_GRADIENT ? LARGE_SIDE : SMALL_SIDE, lanes = s->windows.kernels->lanes;
    m->channels = even_part(s->filter.dim[FILTER_IN], side, lanes);
    m->columns = even_part(s->group_columns, side, lanes);
    m->tiles = side / 2;
    int64_t piece_sums = round_up(m->channels, lanes) * max64(m->columns, side / 2);
    m->pieces_per_block = even_part(m->tiling.n_pieces, max64(side * side / piece_sums, 1), 1);
}

static const char *propose(const Problem *problem, Proposal *proposal) {

    WeightGradient described;
    const char *why_not = describe_gradient(problem, &described);
    if (why_not) return why_not;
    if (problem->exact || described.is_integer) return "has to be exact";
    const GradientForm *form = &problem->cpu->kernels->gradient_forms[problem->variant];
    if (!fits_form(described.windows.taps, form->axis, true)) return "has a filter that the tile does not fit";
    Method m = {form, tile_windows(problem->pool, &described.windows, &described.pixels, form->axis, true)};
    const int64_t *filter = described.filter.dim;
    choose_blocks(&described, &m);
    WeightGradient *s = pool_copy(problem->pool, &described, 1, sizeof *s);
    s->method = (GradientMethod){sum, cost, SHAPE(filter[0], filter[1], filter[2], m.channels, m.columns),
                                 .state = pool_copy(problem->pool, &m, 1, sizeof m)};
    return offer_gradient(problem, s, proposal);
}

const Solver gradient_winograd_solver = {"gradient_winograd", PRIM_CONV, .variants = FORMS, .propose = propose};
