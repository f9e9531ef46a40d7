/* The vector kernels. Each is written once and compiled per instruction set; none knows the graph. Strides count
 * elements, and no pointer needs more than its element's alignment. */
#pragma once

#include "base/expr.h"

/* What is done to a sum before it leaves its register: clamp(sum + bias[channel] + addend, lo, hi). */
typedef struct {
    const float *bias, *addend; /* each may be NULL; the addend may be the result itself */
    int64_t addend_stride;      /* from one row or pixel to the next */
    float lo, hi;
    int64_t addend_line_stride; /* from one line of pixels to the next */
} Finish;

/* c[i][j] = finish(sum over tap and k of a(tap, i)[k * a_step] * b[(tap * depth + k) * b_step + j]), where a(tap, i) is
 * rows[tap * a_tap + i] + a_row if there are `rows`, and a + tap * a_tap + i * a_row if not.
 * `n` is at most panel_vectors vectors, and b's rows can be read up to a whole vector. */
typedef struct {
    int64_t m, n, taps, depth;
    const float *a, *const *rows;
    int64_t a_tap, a_row, a_step;
    const float *b;
    int64_t b_step;
    float *c;
    int64_t c_row;
    Finish finish;
    const void *upcoming; /* memory to bring into L2 meanwhile */
    int64_t upcoming_bytes;
} Gemm;

enum { SPARSE_ROWS = 256, SPARSE_DEPTH = 64, SPARSE_VECTORS = 10 };

/* Of two sums of squares: whether their terms can be mixed with little loss, and far from overflow and underflow. */
static inline bool are_alike(float a, float b) { return (a < 64 * b) & (b < 64 * a) & (a > 1e-24f) & (a < 1e24f); }

/* A grouped convolution's Gemm, with `rows`. It has `columns` results for each `depth` inputs, and a vector takes
 * `groups` of those; n counts all the results, and b is [vector][b_step], starting with [tap][depth][lane]. */
typedef struct {
    Gemm gemm;
    int64_t columns, groups;
} GroupGemm;

typedef struct {
    const float *at;
    bool varies; /* from one channel to the next */
} ChannelValues;

/* clamp(x * scale + offset + weight * addend, lo, hi), which may then be rounded, and raised by `zero`. */
typedef struct {
    ChannelValues scale, offset;
    Dtype addend; /* f32, u8, s8, or SNUG_UNDEFINED for none */
    float weight, lo, hi, zero;
    bool rounds;
} RescaleStage;

typedef struct {
    const uint32_t *at;
    int64_t row_stride;
    bool varies; /* along a row */
} Terms;

enum { MAX_TERMS = 2, MAX_STAGES = 4 };

/* What is done to an s32 sum before it leaves its register. Terms are subtracted, and then any stages run on it as a
 * float. */
typedef struct {
    int n_terms, n_stages;
    bool gives_bytes; /* the last stage's levels */
    RescaleStage stages[MAX_STAGES];
} Rescaling;

/* c[i][j] = rescaling(b[0][j] + the sum over tap and k of a[row_offsets[i] + tap_offsets[tap] + k] * byte k % 4 of
 * b[1 + tap * quads + k / 4][j]), those bytes being signed and the sums wrapping. There is a tap at least.
 * `n` is at most panel_vectors vectors, and b's rows have that rounded up to whole ones. */
typedef struct {
    int64_t m, n, taps, quads;
    const uint8_t *a;
    const int64_t *row_offsets, *tap_offsets;
    const uint32_t *b;
    void *c;
    const Rescaling *rescaling;
    const void *addend; /* may be c */
    int64_t c_row, addend_row;
    Terms terms[MAX_TERMS];
    int64_t column;       /* the channel that j counts from */
    const void *upcoming; /* memory to bring into L2 meanwhile */
    int64_t upcoming_bytes;
} ByteGemm;

/* Four matrices of bytes with dense rows, each of which gives one byte of a lane after an XOR with `flip`. */
typedef struct {
    const char *planes[4]; /* NULL stands for `fill` throughout */
    int64_t row_stride;
    uint8_t flip, fill;
} BytePlanes;

/* A line of pixels whose channels are dense, each computed from a window of `n_rows` input rows. If the window and
 * its strides are square there may be a second line, whose rows start `stride` later. */
typedef struct {
    int64_t lines, pixels, channels;
    const float *const *rows; /* each at column 0, or NULL for padding */
    int64_t n_rows, in_stride, in_width;
    int64_t first, size, stride, dilation; /* tap k of pixel i is column first + i * stride + k * dilation */
    const float *weights;                  /* [vector of channels][weight_stride], starting with [row][tap][lane] */
    int64_t weight_stride;
    float *out;
    int64_t out_stride, out_line_stride;
    Finish finish;
} WindowRow;

/* The pixels of one window, and the position that stands for each. */
typedef struct {
    const float **pixels;
    int32_t *positions;
    int64_t count;
} Contenders;

/* One of the two axes of a Winograd tile: `points` inputs give `outputs` outputs of points - outputs + 1 taps. */
typedef struct {
    int points, outputs;
} WinogradAxis;

/* The pixels of a tile that exist are rows lo[0] to hi[0] and columns lo[1] to hi[1]. */
typedef struct {
    float *first; /* the pixel at `lo` */
    int64_t row_stride, pixel_stride;
    int lo[2], hi[2];
} Patch;

/* Transformed values lie `point_stride` apart, a row of channels for each of the tile's points, column by column. */
typedef struct {
    WinogradAxis axis[2];
    void (*transform_input)(const Patch *x, int64_t channels, float *to, int64_t point_stride);
    /* Some `columns`, from [depth][tap][width] to [point][depth][width]. */
    void (*transform_weights)(const float *w, int64_t depth, int64_t width, int64_t columns, float *to,
                              int64_t point_stride);
    /* Returns a bit for each vector of channels that it left alone because it was not finite. */
    uint32_t (*transform_output)(const float *from, int64_t point_stride, int64_t channels, const Patch *y,
                                 const Finish *finish);
} WinogradForm;

enum { FUSED_TILES = 4, FUSED_SLICE = 32 };

/* For a weight gradient: its taps are the outputs, and a tile of dy, which starts at its corner, is the filter. */
typedef struct {
    WinogradAxis axis[2];
    void (*transform_input)(const Patch *x, int64_t channels, float *to, int64_t point_stride);
    void (*transform_gradient)(const Patch *dy, int64_t channels, float *to, int64_t point_stride);
    uint32_t (*transform_output)(const float *from, int64_t point_stride, int64_t channels, const Patch *dw,
                                 const Finish *finish);
} GradientForm;

typedef struct {
    void *data;
    int64_t row_stride, column_stride;
    Dtype dtype;
} Matrix;

/* Element [i][j] of `list`, whose rows are dense, belongs with the one that lies indices[i][j] * step after [i][j] of
 * `table`. Indices are s32 or s64, and range over `extent`. */
typedef struct {
    Matrix table, indices, list;
    int64_t rows, columns, extent, step;
    /* For a resampling, which has indices and weights for each tap, these many elements apart. */
    Matrix weights;
    int64_t taps, index_tap, weight_tap;
} Lookup;

static inline bool has_vector_arithmetic(Dtype dtype) {
    return dtype == SNUG_F32 || dtype == SNUG_F64 || dtype == SNUG_S32 || dtype == SNUG_S64;
}

/* out[column] = the rows of x folded by OP_ADD, OP_MUL, OP_MAX or OP_MIN; f16 and bf16 give f32. The row strides are 1,
 * or the column strides, or there is one column. A matrix that is missing has no data. */
typedef struct {
    Opcode op;
    int64_t rows, columns;
    void *out;
    Matrix x, factors; /* a sum of f32 may have those */
    /* If it has these too, they and x may be f16 or bf16, and x is first made min(x - centres, ceiling) * row_scales.
     * Only the centres' rows may be one value instead of dense. */
    Matrix centres, row_scales;
    float ceiling;
    bool squares; /* that takes the place of the factors as well */
} Reducing;

enum { MOST_RANKS = 10 };

/* Each column of `out` gets the s64 rows of the `count` least in that of x, which is f32 or s32. Ties keep
 * their order. x's row stride is 1, or both column strides are, or there is one column. */
typedef struct {
    Matrix x, out;
    int64_t rows, columns;
    int count;
    bool falls;     /* the greatest come first instead */
    bool nan_leads; /* or else it comes last */
} Ranking;

/* c = a b, for `count` matrices that lie the steps apart. b and c have dense rows, and all have a's type. */
typedef struct {
    Matrix a, b, c;
    int64_t m, n, depth;
    int64_t count, a_step, b_step, c_step;
} Products;

/* A part of a matrix of narrow weights, from `row` and `column` on, that is to be widened into `panel`. Integers become
 * (weight - zero) * scale. Those parameters have an element for each block, whose columns are 1 or whole vectors. */
typedef struct {
    Dtype dtype;
    const void *weights; /* the part's first, which starts a byte, as each row does */
    int64_t row_stride, row, column, rows, columns;
    const float *scales, *zeros; /* of the whole matrix */
    int64_t parameter_stride, block_rows, block_columns;
    float *panel;
    int64_t width;
    int64_t ahead; /* in bytes: what lies so far after each weight is brought into L2 */
} NarrowPart;

/* Dense rows of f32, f16 or bf16, each of which is normalised from x to y. */
typedef struct {
    Matrix x, y;
    int64_t rows, count;
    /* For standardising: */
    bool centres;
    float epsilon;
    const float *gamma, *beta; /* each may be NULL */
    /* For a softmax: */
    bool is_logarithm;
    Matrix room;    /* of f32, which may be y */
    float *largest; /* gets the maximum of each row of x */
} Normalising;

/* Dense rows of f32; dy and x may both be f16 or bf16. For a softmax, whose result is x, dx = x (dy - sum(dy x)). For a
 * layer norm, dx is (g - mean(g) - u mean(g u)) scale, with u = (x - centre) scale and g = dy gamma. dx may be dy or x.
 */
typedef struct {
    Matrix dx, dy, x;
    Matrix centres, scales, gamma; /* of a layer norm only; those that are missing have no data */
    int64_t rows, count;
} NormGradient;

/* A softmax that takes its inputs a block at a time. Each row has a float for each of `width` queries, which are at
 * most panel_vectors whole vectors. */
typedef struct {
    int64_t width, columns;
    float *scores;       /* a row for each key of the block */
    float *most, *total; /* a row each: the largest score so far, and the sum of the weights */
    float *sums;         /* of weights times values: a row for each of their `columns` */
} OnlineSoftmax;

typedef struct MapProgram MapProgram; /* in map.h */

typedef struct {
    const char *name;
    int lanes, panel_vectors, depthwise_lines;
    const int *tile_rows; /* the most rows in a GEMM's register tile, by its vectors */

    void (*gemm)(const Gemm *gemm);
    /* Leaves out the terms whose a is zero. It has one tap, dense rows, and the SPARSE_ bounds. */
    void (*sparse_gemm)(const Gemm *gemm, bool keeps_zeros);
    bool (*has_spare_adders)(void);
    /* It has one tap, dense rows, one whole panel, and an even depth and m. */
    void (*strassen_gemm)(const Gemm *gemm);
    /* For both rows of each pair: whether they are_alike(). */
    void (*match_rows)(const float *x, int64_t stride, int64_t pairs, int64_t depth, bool *alike);
    /* For each channel, the position of the first maximum or NaN; -1 if there are no contenders. */
    void (*winners)(const Contenders *contenders, int64_t channels, int64_t *out);
    void (*depthwise)(const WindowRow *row);
    /* By OP_ADD or OP_MAX, with no finish. A sum has a weight for each pixel, `weight_stride` apart. For a maximum,
     * the floats may really be f16 or bf16. */
    void (*pool)(const WindowRow *row, Opcode op, Dtype dtype);
    const WinogradForm *winograd_forms; /* ends with an empty one */
    /* All the GEMMs of form 0, whose points lie the given strides apart, for FUSED_TILES rows of FUSED_SLICE and one
     * vector of columns. b is the filter, which is transformed in registers. NULL where those are too few. */
    void (*winograd_fused)(const Gemm *gemm, int64_t a_point, int64_t c_point);
    const GradientForm *gradient_forms;
    void (*widen_weights)(const NarrowPart *part);
    void (*byte_gemm)(const ByteGemm *gemm);
    void (*byte_lanes)(const ByteGemm *gemm); /* a tap has one quad, and column j takes the j-th from there in a */
    bool (*raises_freely)(void);
    void (*raising_gemm)(const ByteGemm *gemm); /* if so: a is signed, and is raised by 128 as it is read */
    bool (*multiplies_bf16)(void);
    void (*bf16_gemm)(const ByteGemm *gemm); /* if so: a quad is two bf16, and the sums are f32 */
    void (*interleave_bytes)(const BytePlanes *from, uint32_t *to, int64_t to_stride, int64_t rows, int64_t columns);
    void (*group_gemm)(const GroupGemm *gemm);
    /* Rows of c are `terms` of the [tap][depth], from `first` on, summed over m pixels, for one vector of results. b
     * is dy, as [pixel][b_step]. Of the finish, it only adds c's old value if there is an addend. */
    void (*group_gradient)(const GroupGemm *gemm, int64_t first, int64_t terms);

    /* `matrices` has one for each that the ports name. `scratch` is aligned. */
    void (*map)(const MapProgram *program, const Matrix *matrices, const Matrix *out, int64_t rows, int64_t columns,
                void *scratch);
    /* Moves 32-bit elements, transposing in registers if the strides call for it. `from` may have any alignment. */
    void (*copy)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns);
    void (*move)(const Matrix *to, const Matrix *from, int64_t rows,
                 int64_t columns); /* the same for any whole bytes */
    /* These three write dense rows. */
    void (*accumulate)(const Matrix *to, const Matrix *from, int64_t rows,
                       int64_t columns);                                                /* rows of `to` may overlap */
    void (*widen)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns); /* f16, bf16, s8 or u8 to f32 */
    void (*copy_bytes)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns); /* adds 128 to s8 */
    /* False, with `to` undefined, unless all fit s32. */
    bool (*truncate)(int64_t *to, const float *from, int64_t count);

    /* These two count a negative index from the end, and return false for one out of range. A scatter replaces by
     * OP_LOAD, adds s32 or s64, folds f32, or adds f32 to a table of f64. */
    bool (*gather)(const Lookup *lookup);
    bool (*scatter)(const Lookup *lookup, Opcode op);
    void (*resample)(const Lookup *lookup); /* f32 by s32. Either an index serves a row, or `step` is 1 */

    void (*fold)(const Reducing *reducing);
    /* Also rounds them into y. The totals fill whole vectors. */
    void (*add_to_totals)(double *totals, const float *x, float *y, int64_t count);
    void (*rank)(const Ranking *ranking);
    void (*products)(const Products *products);
    void (*softmax)(const Normalising *normalising);
    void (*standardise)(const Normalising *normalising);
    void (*norm_gradient)(const NormGradient *gradient);

    /* Turns a block of scores into weights, and shrinks the totals and sums so far to match any new maximum. */
    void (*weigh_keys)(const OnlineSoftmax *softmax, int64_t keys, bool is_first);
    void (*scale_columns)(float *x, int64_t rows, int64_t width, const float *factors); /* of whole vectors */
} Kernels;
