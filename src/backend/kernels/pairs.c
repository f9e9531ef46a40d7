/* Winograd's inner product: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, whose last two terms belong to a row
 * and to a column. That trades a multiply-add for two additions, which some processors do in pipes of their own. Half
 * of the depth is paired, which keeps both kinds of pipe busy. */
#include "backend/kernels/tiles.h"

/* The sums, two rows of b, two elements of a and two terms fit the registers. */
#define TILE_ROWS(vectors) ((REGISTERS - 4) / (vectors)-2 < MAX_ROWS ? (REGISTERS - 4) / (vectors)-2 : MAX_ROWS)

/* With registers this tight, the compiler would reorder the operations and shuffle the sums about. */
INLINE void add_product(vf32 *sum, vf32 a, vf32 b) {
#ifdef __FMA__
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    *sum = multiply_add(a, b, *sum);
#endif
}

INLINE void weigh(const float *a, const float *factors, int64_t quarter, int64_t at, int count, PairedRow *row,
                  vf32 *squares, vf32 *products, vi32 *bits) {
    vf32 x[4];
    UNROLL for (int i = 0; i < 4; i++) {
        x[i] = load_some(a + i * quarter + at, count) * load_some(factors + i * quarter + at, count);
        store(row->quarters[i] + at, x[i]);
        squares[i % 2] = multiply_add(x[i], x[i], squares[i % 2]);
        *bits |= (vi32)x[i];
    }
    *products = multiply_add(x[0], x[1], *products);
}

/* The additions lose the digits of the smaller operand, so a row is scaled to the length of the columns: 1, within the
 * power of two that keeps the scaling exact. */
bool KERNEL(pair_row)(const float *a, const float *factors, int64_t quarter, bool pairs, PairedRow *row) {
    vf32 squares[2] = {0}, products = {0};
    vi32 bits = {0};
    EACH_VECTOR(at, count, quarter, weigh(a, factors, quarter, at, count, row, squares, &products, &bits));
    float square = combine_lanes(OP_ADD, squares[0] + squares[1]);
    if (!pairs || !(square > 0x1p-100f && square < 0x1p100f)) {
        bool is_zero = pairs && square == 0 && combine_lanes(OP_MAX, vabs((vf32)bits)) == 0;
        row->is_plain = !is_zero;
        row->scale = is_zero ? 0 : 1;
        row->products = 0;
        return is_zero;
    }
    vi32 half_exponent = (((vi32)splat(square) >> 23) - 126) >> 1;
    vf32 shrink = (vf32)((127 - half_exponent) << 23);
    for (int64_t at = 0; at < quarter; at += LANES)
        UNROLL for (int i = 0; i < 4; i++) store(row->quarters[i] + at, load(row->quarters[i] + at) * shrink);
    row->is_plain = false;
    row->scale = ((vf32)((127 + half_exponent) << 23))[0];
    row->products = combine_lanes(OP_ADD, products) * shrink[0] * shrink[0];
    return true;
}

INLINE void add_plain(vf32 *sums, const PairedRow *a, int quarter, int64_t k, const float *b, int rows, int vectors) {
    vf32 w[PANEL_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) w[j] = load(b + j * LANES);
    UNROLL for (int i = 0; i < rows; i++) {
        vf32 x = splat(a[i].quarters[quarter][k]);
        UNROLL for (int j = 0; j < vectors; j++) add_product(&sums[i * vectors + j], x, w[j]);
    }
}

INLINE void add_paired(vf32 *sums, const PairedRow *a, int64_t k, const float *b, int64_t b_step, int rows,
                       int vectors) {
    vf32 w[2][PANEL_VECTORS];
    UNROLL for (int j = 0; j < 2 * vectors; j++) w[j % 2][j / 2] = load(b + j % 2 * b_step + j / 2 * LANES);
    UNROLL for (int i = 0; i < rows; i++) {
        vf32 x = splat(a[i].quarters[0][k]), y = splat(a[i].quarters[1][k]);
        UNROLL for (int j = 0; j < vectors; j++) add_product(&sums[i * vectors + j], x + w[1][j], y + w[0][j]);
    }
}

INLINE void multiply(const PairedGemm *p, int64_t row, int rows, int vectors, bool pairs, Prefetcher *prefetcher) {
    const Gemm *g = &p->gemm;
    const Finish *f = &g->finish;
    const PairedRow *a = p->rows + row;
    const float *b = g->b, *addend = moved(f->addend, row * f->addend_stride);
    float *c = g->c + row * g->c_row;
    prefetch_tile(c, g->c_row, rows, vectors, true);
    if (addend && addend != c) prefetch_tile(addend, f->addend_stride, rows, vectors, false);
    vf32 sums[MAX_ROWS * PANEL_VECTORS];
    UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] =
        pairs ? -(load(p->products + i % vectors * LANES) + a[i / vectors].products) : splat(0);
    Prefetcher ahead = *prefetcher;
    for (int64_t k = 0, b_step = g->b_step; k < g->depth; k++) {
        if (pairs) {
            add_paired(sums, a, k, b, b_step, rows, vectors);
            ADVANCE(b, 2 * b_step);
        }
        UNROLL for (int quarter = pairs ? 2 : 0; quarter < 4; quarter++) {
            prefetch_next(&ahead);
            prefetch_next(&ahead);
            add_plain(sums, a, quarter, k, b, rows, vectors);
            ADVANCE(b, b_step);
        }
    }
    *prefetcher = ahead;
    int last = (int)g->n - (vectors - 1) * LANES;
    UNROLL for (int j = 0; j < vectors; j++) {
        vf32 bias = f->bias ? load_some(f->bias + j * LANES, j == vectors - 1 ? last : LANES) : splat(0);
        UNROLL for (int i = 0; i < rows; i++) sums[i * vectors + j] =
            multiply_add(sums[i * vectors + j], load(p->scales + j * LANES) * a[i].scale, bias);
    }
    finish_tile(sums, rows, rows, vectors, last, f, NULL, addend, c, g->c_row);
}

typedef void Tiles(const PairedGemm *p, int64_t row, int64_t tiles, Prefetcher *prefetcher);

/* Height 0 stands for one plain row. */
#define DEFINE_TILES(rows, vectors)                                                                                 \
    static void tiles_##rows##x##vectors(const PairedGemm *p, int64_t row, int64_t tiles, Prefetcher *prefetcher) { \
        for (; (rows) <= TILE_ROWS(vectors) && tiles > 0; tiles--, row += (rows))                                   \
            multiply(p, row, (rows) ? (rows) : 1, vectors, (rows) > 0, prefetcher);                                 \
    }
#define LIST_TILES(rows, vectors) [vectors][rows] = tiles_##rows##x##vectors,
#define EACH_PAIRED_TILE(X) EACH_TILE(X) EACH_WIDTH(X, 0)

EACH_PAIRED_TILE(DEFINE_TILES)
static Tiles *const tiles_of[PANEL_VECTORS + 1][MAX_ROWS + 1] = {EACH_PAIRED_TILE(LIST_TILES)};

void KERNEL(paired_gemm)(const PairedGemm *paired) {
    const Gemm *g = &paired->gemm;
    int vectors = (int)ceil_div(g->n, LANES), tallest = TILE_ROWS(vectors);
    Prefetcher prefetcher = start_prefetching(g, 4 * ceil_div(g->m, tallest) * g->depth);
    for (int64_t row = 0, end; row < g->m; row = end + 1) {
        for (end = paired->has_plain_rows ? row : g->m; end < g->m && !paired->rows[end].is_plain;) end++;
        if (end < g->m) tiles_of[vectors][0](paired, end, 1, &prefetcher);
        if (end == row) continue;
        int64_t tiles = ceil_div(end - row, tallest), rows = (end - row) / tiles, taller = (end - row) % tiles;
        if (taller) tiles_of[vectors][rows + 1](paired, row, taller, &prefetcher);
        tiles_of[vectors][rows](paired, row + taller * (rows + 1), tiles - taller, &prefetcher);
    }
}
