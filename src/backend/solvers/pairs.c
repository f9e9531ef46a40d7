/* Panels for the paired GEMM, and the loops around it.
 *
 * That kernel adds elements of the two operands, so both must be of a size. Each row of the weights gives its length to
 * the left operand's column; then each column of the weights, and each row of the left operand, is scaled to length 1.
 * All factors are powers of two, and the error is a few times that of plain sums, whatever the channels' scales. */
#include <math.h>

#include "backend/solvers/panels.h"

/* The pack is [panel][tap and part of the depth], and each of those starts with this. Then come the columns' scales and
 * products, and the weights as [k][quarter][width]. */
typedef struct {
    float factors[4 * PAIRED_QUARTER];
    _Alignas(SNUG_ALIGNMENT) float pairs; /* 0 if a weight is not finite, or if is_selection() */
} Header;

enum { HEADER_FLOATS = sizeof(Header) / sizeof(float) };

static int64_t parts_per_tap(const Panels *p) { return ceil_div(p->depth, 4 * PAIRED_QUARTER); }
static int64_t part_depth(const Panels *p) { return round_up(ceil_div(p->depth, parts_per_tap(p)), 4); }
static int64_t part_floats(const Panels *p) {
    return round_up(HEADER_FLOATS + (2 + part_depth(p)) * p->width, SNUG_ALIGNMENT / sizeof(float));
}
static int64_t quarter_of(const Panels *p, int64_t part) {
    return min64(part_depth(p), p->depth - part % parts_per_tap(p) * part_depth(p)) / 4;
}

static float *part_at(const Panels *p, const Tensor *pack, int64_t panel, int64_t part) {
    return floats_at(pack, pack->offset + panel * p->size + part * part_floats(p));
}

static float *weights_of(const Panels *p, float *part) { return part + HEADER_FLOATS + 2 * p->width; }

/* The power of two nearest to a length, given its square. */
static double scale_for(double square) {
    return square == 0 ? 0 : isfinite(square) ? ldexp(1, (ilogb(square) + 1) >> 1) : 1;
}

static void copy_part(const Job *job, const Panels *p, int64_t panel, int64_t part) {
    const Tensor *from = job->in;
    float *to = part_at(p, job->out, panel, part);
    int64_t quarter = quarter_of(p, part), down = from->strides[p->depth_axis], across = from->strides[p->column_axis];
    int64_t start = from->offset + tap_offset(p, job->node->in[0], from, part / parts_per_tap(p)) +
                    part % parts_per_tap(p) * part_depth(p) * down + panel * p->width * across;
    memset(to, 0, part_floats(p) * sizeof *to);
    for (int i = 0; i < 4; i++)
        p->kernels->copy(&(Matrix){weights_of(p, to) + i * p->width, 4 * p->width, 1},
                         &(Matrix){floats_at(from, start + i * quarter * down), down, across}, quarter,
                         min64(p->width, p->columns - panel * p->width));
}

static void add_row_squares(const Panels *p, const float *weights, int64_t rows, double *squares) {
    for (int64_t row = 0; row < rows; row++, weights += p->width) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t j = 0; j < p->width; j++) sum += (double)weights[j] * weights[j];
        squares[row] += sum;
    }
}

static void balance_panel(const Panels *p, float *part, int64_t rows, const double *row_shrink) {
    double shrink[MAX_PANEL_WIDTH] = {0}, products[MAX_PANEL_WIDTH] = {0};
    float *weights = weights_of(p, part), *scales = part + HEADER_FLOATS;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t j = 0; j < p->width; j++) shrink[j] += pow(weights[row * p->width + j] * row_shrink[row], 2);
    for (int64_t j = 0; j < p->width; j++) {
        scales[j] = (float)scale_for(shrink[j]);
        shrink[j] = scales[j] ? 1.0 / scales[j] : 0;
    }
    for (int64_t row = 0; row < rows; row++, weights += p->width) {
        for (int64_t j = 0; j < p->width; j++) weights[j] = (float)(weights[j] * row_shrink[row] * shrink[j]);
        for (int64_t j = 0; row % 4 == 1 && j < p->width; j++)
            products[j] += (double)weights[j] * weights[j - p->width];
    }
    for (int64_t j = 0; j < p->width; j++) scales[p->width + j] = (float)products[j];
}

/* Sparse weights with no negative one select or average, like a filter bank. Their sums have to be exactly 0, or stay
 * above it, where a root or a logarithm follows; the pairs' rounding errors would give them either sign. */
static bool is_selection(const Job *job, const Panels *p, int64_t part, int64_t rows) {
    int64_t positive = 0;
    for (int64_t panel = 0; panel < panels_per_group(p); panel++) {
        const float *weights = weights_of(p, part_at(p, job->out, panel, part));
        for (int64_t i = 0; i < rows * p->width; i++) {
            if (weights[i] < 0) return false;
            positive += weights[i] > 0;
        }
    }
    return positive && 4 * positive <= 3 * rows * p->columns;
}

static void pack_part(const Job *job, const Panels *p, int64_t part) {
    int64_t quarter = quarter_of(p, part), rows = 4 * quarter;
    double shrink[4 * PAIRED_QUARTER] = {0};
    for (int64_t panel = 0; panel < panels_per_group(p); panel++) {
        copy_part(job, p, panel, part);
        add_row_squares(p, weights_of(p, part_at(p, job->out, panel, part)), rows, shrink);
    }
    Header header = {.pairs = is_selection(job, p, part, rows) ? 0 : 1};
    for (int64_t row = 0; row < rows; row++) {
        if (!(shrink[row] < 0x1p200)) header.pairs = 0;
        float scale = header.factors[row % 4 * quarter + row / 4] =
            shrink[row] < 0x1p200 ? (float)scale_for(shrink[row]) : 1;
        shrink[row] = scale ? 1.0 / scale : 0;
    }
    for (int64_t panel = 0; panel < panels_per_group(p); panel++) {
        memcpy(part_at(p, job->out, panel, part), &header, sizeof header);
        balance_panel(p, part_at(p, job->out, panel, part), rows, shrink);
    }
}

static bool run_pack(const Job *job) {
    for (int64_t part = job->box->axis[1].lo; part < job->box->axis[1].hi; part++)
        pack_part(job, state_of(job->node), part);
    return true;
}

const char *offer_pairs(const Problem *problem, Panels *p, Proposal *proposal) {
    enum { LEAST_DEPTH = 32 };
    if (problem->exact) return "is ruled out by the exact math mode";
    if (p->groups > 1 || p->depth % 4 || p->depth < LEAST_DEPTH) return "is grouped, or has too few channels to pair";
    int64_t vectors = ceil_div(p->columns, p->kernels->lanes);
    offer_pack(p,
               p->kernels->panel_vectors > 3 && vectors % 6 == 0 ? 3 * p->kernels->lanes
                                                                 : panel_width(p->kernels, p->columns),
               proposal);
    p->pairing_gain = problem->cpu->has_spare_adders ? 1.22 : 0.8;
    p->size = p->taps * parts_per_tap(p) * part_floats(p);
    proposal->packed = SHAPE(panels_per_group(p), p->taps * parts_per_tap(p), part_floats(p));
    proposal->pack.grain = SHAPE(panels_per_group(p), 1, part_floats(p));
    proposal->pack.run = run_pack;
    return NULL;
}

static bool pair_rows(const Panels *p, Runs *runs, const LeftOperand *left, int64_t part, const Header *header,
                      PairedRow *rows) {
    enum { AHEAD = 4 }; /* rows */
    int64_t depth = part % parts_per_tap(p) * part_depth(p), quarter = quarter_of(p, part), row = 0;
    const float *const *pointers =
        left->matrix ? NULL : left->rows + (part / parts_per_tap(p) - left->first_tap) * left->tap_stride;
    bool all = true;
    do {
        runs->at.dim[runs->at.rank - 1] = 0;
        const float *first = pointers ? NULL : floats_at(left->matrix, offset_at(left->matrix, &runs->at));
        for (int64_t i = 0; i < runs->rows; i++, row++) {
            const float *a = pointers ? pointers[row] : first + i * left->matrix->strides[runs->axis];
            int64_t ahead = min64(i + AHEAD, runs->rows - 1) - i;
            const float *next = pointers ? pointers[row + ahead] : a + ahead * left->matrix->strides[runs->axis];
            for (int64_t at = 0; at < 4 * quarter; at += SNUG_ALIGNMENT / sizeof *a)
                __builtin_prefetch(next + depth + at);
            all &= p->kernels->pair_row(a + depth, header->factors, quarter, header->pairs != 0, &rows[row]);
        }
    } while (next_run(runs));
    return all;
}

void multiply_pairs(const Job *job, Runs *runs, Span columns, const Panels *p, const Epilogue *epilogue,
                    const LeftOperand *left, PairedRow *rows) {
    Span parts = {left->first_tap * parts_per_tap(p), (left->first_tap + left->taps) * parts_per_tap(p)};
    Span panels = {columns.lo / p->width, ceil_div(columns.hi, p->width)};
    PairedGemm paired = {{.m = runs->rows,
                          .b_step = p->width,
                          .c_row = job->out->strides[runs->axis],
                          .upcoming_bytes = part_floats(p) * (int64_t)sizeof(float) / box_volume(&runs->rest)}};
    Gemm *gemm = &paired.gemm;
    for (int64_t part = parts.lo; part < parts.hi; part++) {
        paired.has_plain_rows =
            !pair_rows(p, runs, left, part, (const Header *)part_at(p, &job->in[1], panels.lo, part), rows);
        gemm->depth = quarter_of(p, part);
        for (int64_t panel = panels.lo; panel < panels.hi; panel++) {
            float *packed = part_at(p, &job->in[1], panel, part);
            paired.rows = rows;
            int64_t column = max64(panel * p->width, columns.lo), skipped = column - panel * p->width;
            paired.scales = packed + HEADER_FLOATS + skipped;
            paired.products = paired.scales + p->width;
            gemm->b = weights_of(p, packed) + skipped;
            gemm->n = min64(p->width - skipped, columns.hi - column);
            gemm->upcoming = panel + 1 < panels.hi
                                 ? packed + p->size
                                 : part_at(p, &job->in[1], panels.lo, part + 1 < parts.hi ? part + 1 : parts.lo);
            do {
                aim_gemm(gemm, job, runs, column, epilogue, part == parts.lo, part == parts.hi - 1);
                p->kernels->paired_gemm(&paired);
                gemm->upcoming = (const char *)gemm->upcoming + gemm->upcoming_bytes;
                paired.rows += runs->rows;
            } while (next_run(runs));
        }
    }
}
