/* What matmul and convolution mean. The last two axes of the result are summed a tile at a time, so that an operand of
 * any type and strides is decoded once for many products. */
#include "graph/reference_internal.h"

enum { ROWS = 32, COLUMNS = 64, AT_ONCE = 8 };

typedef struct {
    Shape corner;
    int64_t rows, columns;
    Number sum[ROWS][COLUMNS];
} Tile;

/* In place of an offset: a row of zeros, and a row that has no such terms. */
#define PADDING INT64_MIN
#define ABSENT (INT64_MIN + 1)

/* For each d below `depth`, row i and column j gain a[a_at[i] + d * a_step] * b[b_at + j * b_column + d * b_step]. */
typedef struct {
    int64_t depth, a_at[ROWS], a_step, b_at, b_column, b_step;
} Terms;

static double block_parameter(const Step *step, int input, int64_t row, int64_t column) {
    const Node *node = step->node, *blocks = node->in[input];
    Shape at = {.rank = node->shape.rank};
    at.dim[at.rank - 2] = row / (last_extent(node->in[0]) / blocks->shape.dim[at.rank - 2]);
    at.dim[at.rank - 1] = column / (last_extent(node) / last_extent(blocks));
    return load_input(step, input, &at).f;
}

static void dequantize_row(const Step *step, const Tile *tile, int64_t row, Number *weights) {
    for (int64_t j = 0, column = tile->corner.dim[tile->corner.rank - 1]; j < tile->columns; j++, column++)
        weights[j].f = (as_double(step->in[WEIGHTS].dtype, weights[j]) - block_parameter(step, ZEROS, row, column)) *
                       block_parameter(step, SCALES, row, column);
}

static void load_numbers(const Tensor *t, int64_t at, int64_t step, int64_t count, Number *to) {
    for (int64_t i = 0; i < count && t->dtype != SNUG_F32; i++) to[i] = load_number(t->dtype, t->data, at + i * step);
    for (int64_t i = 0; i < count && t->dtype == SNUG_F32; i++) {
        float x;
        memcpy(&x, (const char *)t->data + (at + i * step) * sizeof x, sizeof x);
        to[i].f = x;
    }
}

/* On plain doubles, since compilers make no vectors of a union's members. Checking each element here would take the
 * sanitizers longer than all that they check beside it, and its caller touches the same ones. */
__attribute__((no_sanitize("address", "undefined"), no_profile_instrument_function)) static void
add_products(double *restrict sum, const Number *left, const double *right, int64_t columns) {
    for (int64_t j = 0; j < columns; j++)
        for (int d = 0; d < AT_ONCE; d++) sum[j] += left[d].f * right[d * COLUMNS + j];
}

/* Adds a few terms of the depth to each sum while it is loaded. Those beyond the depth's end are zeros. */
static void add_terms(const Step *step, const Terms *terms, Tile *tile) {
    const Tensor *a = &step->in[0], *b = &step->in[1];
    int64_t columns = tile->columns;
    for (int64_t first = 0; first < terms->depth; first += AT_ONCE) {
        int64_t count = min64(AT_ONCE, terms->depth - first);
        Number right[AT_ONCE][COLUMNS];
        for (int64_t d = 0; d < count; d++) {
            load_numbers(b, terms->b_at + (first + d) * terms->b_step, terms->b_column, columns, right[d]);
            if (step->node->n_core > SCALES) dequantize_row(step, tile, first + d, right[d]);
        }
        for (int64_t d = count; d < AT_ONCE; d++) memset(right[d], 0, columns * sizeof(Number));
        for (int64_t i = 0; i < tile->rows; i++) {
            int64_t at = terms->a_at[i];
            if (at == ABSENT) continue;
            Number left[AT_ONCE] = {0}, *sum = tile->sum[i];
            if (at != PADDING) load_numbers(a, at + first * terms->a_step, terms->a_step, count, left);
            for (int d = 0; at == PADDING && d < count; d++) left[d].i = step->node->conv.fill;
            if (is_float(a->dtype)) add_products((double *)sum, left, (double *)right, columns);
            for (int64_t j = 0; !is_float(a->dtype) && j < columns; j++)
                for (int d = 0; d < AT_ONCE; d++) sum[j].i = (int64_t)(sum[j].i + (uint64_t)left[d].i * right[d][j].i);
        }
    }
}

static void sum_matmul(const Step *step, Tile *tile) {
    const Node *a = step->node->in[0], *b = step->node->in[1];
    const int64_t *a_strides = step->in[0].strides + a->shape.rank - 2,
                  *b_strides = step->in[1].strides + b->shape.rank - 2;
    Shape in_a = tile->corner, in_b = tile->corner;
    in_a.dim[in_a.rank - 1] = in_b.dim[in_b.rank - 2] = 0;
    Terms terms = {.depth = last_extent(a),
                   .a_step = a_strides[1],
                   .b_at = broadcast_offset(step, 1, &in_b),
                   .b_column = b_strides[1],
                   .b_step = b_strides[0]};
    for (int64_t i = 0; i < tile->rows; i++) terms.a_at[i] = broadcast_offset(step, 0, &in_a) + i * a_strides[0];
    add_terms(step, &terms, tile);
}

/* Where the first operand has channel `channel` of the pixel that `tap` links to `pixel`. */
static int64_t linked_pixel(const Step *step, int64_t image, const int64_t *pixel, const Shape *tap, int64_t channel) {
    const Conv *conv = &step->node->conv;
    const Tensor *a = &step->in[0];
    bool backward = conv->direction == CONV_BACKWARD_DATA;
    int64_t offset = a->offset + image * a->strides[0] + channel * a->strides[tap->rank + 1];
    for (int axis = 0; axis < tap->rank; axis++) {
        Taps taps = conv->taps[axis];
        int64_t shift = tap->dim[axis] * taps.dilation - taps.pad;
        if (backward && (pixel[axis] - shift) % taps.stride) return ABSENT;
        int64_t at = backward ? (pixel[axis] - shift) / taps.stride : pixel[axis] * taps.stride + shift;
        if (at < 0 || at >= step->node->in[0]->shape.dim[axis + 1]) return backward ? ABSENT : PADDING;
        offset += at * a->strides[axis + 1];
    }
    return offset;
}

static int64_t group_width(const Node *node) {
    return last_extent(node) / (node->prim == PRIM_CONV ? node->conv.groups : 1);
}

/* Backward, most taps of a large filter may link the tile to no pixel of a small dy. */
static Box taps_of_tile(const Node *node, const Tile *tile) {
    Box box = whole_box(&node->in[1]->shape);
    box.rank -= 2;
    for (int axis = 0; axis < box.rank && node->conv.direction == CONV_BACKWARD_DATA; axis++) {
        Taps taps = node->conv.taps[axis];
        int64_t first = tile->corner.dim[axis + 1] + taps.pad,
                last = first + (axis == box.rank - 1 ? tile->rows - 1 : 0);
        int64_t reach = (node->in[0]->shape.dim[axis + 1] - 1) * taps.stride;
        box.axis[axis] = (Span){max64(ceil_div(first - reach, taps.dilation), 0),
                                min64(floor_div(last, taps.dilation) + 1, taps.size)};
    }
    return box;
}

/* Forward and backward data: the rows are pixels, and the depth is a group of the first operand's channels. */
static void sum_over_taps(const Step *step, Tile *tile) {
    const Node *node = step->node;
    const Tensor *w = &step->in[1];
    int spatial = node->shape.rank - 2;
    int64_t column = tile->corner.dim[spatial + 1], depth = last_extent(node->in[0]) / node->conv.groups;
    int64_t first_channel = column / group_width(node) * depth;
    int64_t c_stride = w->strides[spatial], k_stride = w->strides[spatial + 1];
    bool forward = node->conv.direction == CONV_FORWARD;
    Terms terms = {.depth = depth,
                   .a_step = step->in[0].strides[spatial + 1],
                   .b_column = forward ? k_stride : c_stride,
                   .b_step = forward ? c_stride : k_stride};
    int64_t in_tap = forward ? column * k_stride : column % group_width(node) * c_stride + first_channel * k_stride;
    Box taps = taps_of_tile(node, tile);
    Shape tap = box_start(&taps);
    for (int64_t left = box_volume(&taps); left; left--, next_index(&taps, &tap)) {
        Shape pixel = tile->corner;
        for (int64_t i = 0; i < tile->rows; i++, pixel.dim[spatial]++)
            terms.a_at[i] = linked_pixel(step, pixel.dim[0], pixel.dim + 1, &tap, first_channel);
        terms.b_at = offset_at(w, &tap) + in_tap;
        add_terms(step, &terms, tile);
    }
}

/* Backward weights: the rows are channels of x, and the depth is pixels of a line, all in the padding or none. */
static void sum_over_pixels(const Step *step, Tile *tile) {
    const Node *node = step->node;
    const Tensor *x = &step->in[0], *dy = &step->in[1];
    Shape tap = tile->corner, pixel = {.rank = tap.rank - 1};
    int spatial = tap.rank -= 2;
    int64_t column = tile->corner.dim[spatial + 1], stride = node->conv.taps[spatial - 1].stride;
    int64_t channel = column / group_width(node) * node->shape.dim[spatial] + tile->corner.dim[spatial];
    Terms terms = {
        .a_step = x->strides[spatial] * stride, .b_column = dy->strides[spatial + 1], .b_step = dy->strides[spatial]};
    Box pixels = whole_box(&node->in[1]->shape);
    do {
        int64_t at = linked_pixel(step, pixel.dim[0], pixel.dim + 1, &tap, channel), first = pixel.dim[spatial];
        for (int64_t i = 0; i < tile->rows; i++) terms.a_at[i] = at == PADDING ? at : at + i * x->strides[spatial + 1];
        terms.b_at = offset_at(dy, &pixel) + column * terms.b_column;
        while (++pixel.dim[spatial] < pixels.axis[spatial].hi &&
               (linked_pixel(step, 0, pixel.dim + 1, &tap, 0) == PADDING) == (at == PADDING))
            continue;
        terms.depth = pixel.dim[spatial]-- - first;
        add_terms(step, &terms, tile);
    } while (next_index(&pixels, &pixel));
}

static void fill_tile(const Step *step, Tile *tile) {
    const Node *node = step->node;
    for (int64_t i = 0; i < tile->rows; i++) memset(tile->sum[i], 0, tile->columns * sizeof(Number));
    if (node->prim == PRIM_MATMUL)
        sum_matmul(step, tile);
    else if (volume(&node->in[1]->shape))
        (node->conv.direction == CONV_BACKWARD_WEIGHTS ? sum_over_pixels : sum_over_taps)(step, tile);
    for (int64_t i = 0; i < tile->rows; i++) {
        Shape index = tile->corner;
        index.dim[index.rank - 2] += i;
        for (int64_t j = 0; j < tile->columns; j++, index.dim[index.rank - 1]++)
            finish_element(step, &index, tile->sum[i][j]);
    }
}

void fill_product(const Step *step, const Box *box) {
    Span rows = box->axis[box->rank - 2], columns = box->axis[box->rank - 1];
    int64_t group = group_width(step->node);
    Shape outer = box_start(box);
    outer.rank -= 2;
    Tile tile;
    do {
        tile.corner = outer;
        tile.corner.rank = box->rank;
        for (int64_t column = columns.lo; column < columns.hi; column += tile.columns) {
            tile.columns = min64(min64(COLUMNS, columns.hi - column), group - column % group);
            for (int64_t row = rows.lo; row < rows.hi; row += ROWS) {
                tile.rows = min64(ROWS, rows.hi - row);
                tile.corner.dim[outer.rank] = row;
                tile.corner.dim[outer.rank + 1] = column;
                fill_tile(step, &tile);
            }
        }
    } while (next_index(box, &outer));
}
