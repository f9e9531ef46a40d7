/* Products of unsigned and signed bytes, four to a lane. Nothing saturates, so every instruction set gives the same
 * sums. Where a processor can multiply two bf16 to a lane, the same tiles do that. */
#include "backend/kernels/rescale.h"
#include "base/shape.h"

typedef int16_t vi16 __attribute__((vector_size(sizeof(vf32))));
typedef uint16_t vh16 __attribute__((vector_size(sizeof(vf32))));

typedef enum { BY_WIDENING, BY_BYTES, BY_RAISING, BY_BF16 } Instruction;

/* How a tile multiplies. Both are known when it is compiled. */
typedef struct {
    Instruction by;
    bool lanewise;
} Manner;

/* Without an instruction for bytes, the even and the odd ones are widened and multiplied in turn. */
INLINE vf32 add_quads(vf32 sum, vf32 a, vf32 b, Instruction by) {
#ifdef HAS_BYTE_PRODUCTS
    if (by == BY_BYTES) return add_byte_products(sum, a, b);
    if (by == BY_RAISING) return add_byte_products(sum, (vf32)((vu32)a ^ 0x80808080), b);
#endif
#ifdef HAS_BF16_PRODUCTS
    if (by == BY_BF16) return add_bf16_products(sum, a, b);
#endif
    (void)by;
    vf32 even = multiply_pairs((vf32)((vh16)a & 255), (vf32)((vi16)((vh16)b << 8) >> 8));
    return (vf32)((vu32)sum + (vu32)even + (vu32)multiply_pairs((vf32)((vh16)a >> 8), (vf32)((vi16)b >> 8)));
}

INLINE vf32 load_quads(const uint8_t *a, int vector, bool lanewise) {
    if (lanewise) return load((const float *)a + vector * LANES);
    uint32_t quad;
    memcpy(&quad, a, sizeof quad);
    return (vf32)((vu32){0} + quad);
}

/* Adds the products of the tile's first `rows` rows. Any past the last repeat that one. */
INLINE void add_products(Tile t, const ByteGemm *g, int64_t row, int rows, Manner manner, Prefetcher ahead) {
    const float *b = (const float *)g->b;
    const uint8_t *a[MOST_BYTE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) a[i] =
        g->a + g->row_offsets[row + (rows == t.rows ? i : min64(i, t.filled - 1))];
    const int64_t *tap = g->tap_offsets;
    do {
        int64_t k = *tap, end = k + 4 * g->quads;
        do {
            vf32 w[PANEL_VECTORS];
            b += t.vectors * LANES;
            if (!manner.lanewise) prefetch_next(&ahead);
            UNROLL for (int j = 0; j < t.vectors; j++) w[j] = load(b + j * LANES);
            UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < t.vectors; j++) t.sums[i][j] =
                add_quads(t.sums[i][j], load_quads(a[i] + k, j, manner.lanewise), w[j], manner.by);
        } while (!manner.lanewise && (k += 4) != end);
    } while (++tap < g->tap_offsets + g->taps);
}

INLINE void start_tile(Tile t, const ByteGemm *g, int64_t row) {
    EACH_SUM (t, i, j) t.sums[i][j] = load((const float *)g->b + j * LANES);
    if (g->addend != g->c && g->rescaling->gives_bytes)
        UNROLL for (int i = 0; i < t.rows; i++) __builtin_prefetch((const char *)g->addend + (row + i) * g->addend_row);
}

INLINE int tile_height(int vectors, Manner manner) {
    return manner.by == BY_WIDENING ? 4
           : vectors > 2            ? 6 + (manner.lanewise && vectors == 3)
                                    : MOST_BYTE_ROWS - manner.lanewise;
}

INLINE void fill_tile(const ByteGemm *g, int64_t row, int filled, Prefetcher ahead, int vectors, Manner manner) {
    vf32 sums[MOST_BYTE_ROWS][PANEL_VECTORS];
    Tile t = {sums, tile_height(vectors, manner), vectors, filled, (int)g->n - (vectors - 1) * LANES};
    start_tile(t, g, row);
    if (filled == t.rows)
        add_products(t, g, row, t.rows, manner, ahead);
    else if (filled > 1)
        add_products(t, g, row, t.rows - 1, manner, ahead);
    else
        add_products(t, g, row, 1, manner, ahead);
    rescale_tile(t, g, row, manner.by != BY_BF16);
}

INLINE void requantise_tiles(Tile t, const Requantising *r, const ByteGemm *g, Span rows, Prefetcher *ahead,
                             Manner manner) {
    for (int64_t row = rows.lo; row < rows.hi; row += t.rows, ahead->at += g->taps * g->quads * ahead->step) {
        start_tile(t, g, row);
        add_products(t, g, row, t.rows, manner, *ahead);
        if (!manner.lanewise && r->second.addend)
            requantise_tile(t, r, g, row, true);
        else
            requantise_tile(t, r, g, row, false);
    }
}

/* If the rescaling is a usual one, fills `tall` tiles and then as many shorter ones as fit. Returns their rows. */
INLINE int requantise_rows(const ByteGemm *g, int tall, Prefetcher ahead, int vectors, Manner manner) {
    vf32 sums[MOST_BYTE_ROWS][PANEL_VECTORS];
    int rows = tile_height(vectors, manner), last = (int)g->n - (vectors - 1) * LANES;
    int middle = tall > 0 ? tall * rows : 0, end = (int)g->m - ((int)g->m - middle) % (rows - 1);
    Tile high = {sums, rows, vectors, rows, last}, low = {sums, rows - 1, vectors, rows - 1, last};
    Requantising r;
    if (!find_requantising(high, g, &r) || (manner.lanewise && r.second.addend)) return 0;
    requantise_tiles(high, &r, g, (Span){0, middle}, &ahead, manner);
    requantise_tiles(low, &r, g, (Span){middle, end}, &ahead, manner);
    return end;
}

/* Each is a function, or the compiler would keep too much of one tile in registers for the next. */
typedef void FillTile(const ByteGemm *g, int64_t row, int filled, Prefetcher ahead);

#if PANEL_VECTORS > 2
#define EACH_WIDTH(X, by, lanewise) X(by, lanewise, 1) X(by, lanewise, 2) X(by, lanewise, 3) X(by, lanewise, 4)
#else
#define EACH_WIDTH(X, by, lanewise) X(by, lanewise, 1) X(by, lanewise, 2)
#endif

#ifdef HAS_BYTE_PRODUCTS
#define EACH_BYTE_TILE(X) EACH_WIDTH(X, BY_BYTES, 0) EACH_WIDTH(X, BY_BYTES, 1) EACH_WIDTH(X, BY_RAISING, 0)
#define FOR_BYTES (HAS_BYTE_PRODUCTS ? BY_BYTES : BY_WIDENING)
#else
#define EACH_BYTE_TILE(X)
#define FOR_BYTES BY_WIDENING
#endif

#ifdef HAS_BF16_PRODUCTS
#define EACH_BF16_TILE(X) EACH_WIDTH(X, BY_BF16, 0)
bool KERNEL(multiplies_bf16)(void) { return HAS_BF16_PRODUCTS; }
#else
#define EACH_BF16_TILE(X)
bool KERNEL(multiplies_bf16)(void) { return false; }
#endif

#define EACH_TILE(X) EACH_WIDTH(X, BY_WIDENING, 0) EACH_WIDTH(X, BY_WIDENING, 1) EACH_BYTE_TILE(X) EACH_BF16_TILE(X)
#define DEFINE_TILE(by, lanewise, vectors)                                                                         \
    static void tile_##by##_##lanewise##_##vectors(const ByteGemm *g, int64_t row, int filled, Prefetcher ahead) { \
        fill_tile(g, row, filled, ahead, vectors, (Manner){by, lanewise});                                         \
    }
#define LIST_TILE(by, lanewise, vectors) [by][lanewise][vectors] = tile_##by##_##lanewise##_##vectors,

EACH_TILE(DEFINE_TILE)
static FillTile *const tiles_of[BY_BF16 + 1][2][PANEL_VECTORS + 1] = {EACH_TILE(LIST_TILE)};

typedef int RequantiseRows(const ByteGemm *g, int tall, Prefetcher ahead);

#define DEFINE_ROWS(by, lanewise, vectors)                                                         \
    static int rows_##by##_##lanewise##_##vectors(const ByteGemm *g, int tall, Prefetcher ahead) { \
        return requantise_rows(g, tall, ahead, vectors, (Manner){by, lanewise});                   \
    }
#define LIST_ROWS(by, lanewise, vectors) [by][lanewise][vectors] = rows_##by##_##lanewise##_##vectors,

EACH_BYTE_TILE(DEFINE_ROWS)
static RequantiseRows *const rows_of[BY_BF16 + 1][2][PANEL_VECTORS + 1] = {[BY_WIDENING][0][0] = NULL,
                                                                           EACH_BYTE_TILE(LIST_ROWS)};

/* Tiles of two heights cover most numbers of rows exactly. */
INLINE void multiply(const ByteGemm *g, Manner manner) {
    int vectors = (int)(g->n + LANES - 1) / LANES, rows = tile_height(vectors, manner), m = (int)g->m;
    int tiles = (m + rows - 1) / rows;
    int64_t steps = g->taps * g->quads;
    Prefetcher ahead = {(uintptr_t)g->b};
    if (g->upcoming_bytes)
        ahead = (Prefetcher){(uintptr_t)g->upcoming, min64(g->upcoming_bytes / (tiles * steps) + 1, CACHE_LINE)};
    int tall = m - tiles * (rows - 1);
    int row = manner.by == BY_BYTES || manner.by == BY_RAISING
                  ? rows_of[manner.by][manner.lanewise][vectors](g, tall, ahead)
                  : 0;
    if (row) tall = 0;
    for (int filled; row < m; row += filled, tall--) {
        filled = tall > 0 ? rows : (int)min64(rows - 1, m - row);
        tiles_of[manner.by][manner.lanewise][vectors](g, row, filled, ahead);
        ahead.at += steps * ahead.step;
    }
}

void KERNEL(byte_gemm)(const ByteGemm *gemm) { multiply(gemm, (Manner){FOR_BYTES, false}); }
void KERNEL(byte_lanes)(const ByteGemm *gemm) { multiply(gemm, (Manner){FOR_BYTES, true}); }
bool KERNEL(raises_freely)(void) { return FOR_BYTES == BY_BYTES && KERNEL(has_spare_adders)(); }
void KERNEL(raising_gemm)(const ByteGemm *gemm) { multiply(gemm, (Manner){BY_RAISING, false}); }
void KERNEL(bf16_gemm)(const ByteGemm *gemm) { multiply(gemm, (Manner){BY_BF16, false}); }

#ifdef HAS_BYTE_ROWS
INLINE void interleave_wide(const BytePlanes *from, const char *const *starts, int planes, uint32_t *to,
                            int64_t to_stride, int64_t rows, int vectors) {
    vu32 kept[4], flipped[4];
    UNROLL for (int p = 0; p < 4; p++) {
        kept[p] = (vu32){0} - (from->planes[p] != NULL);
        flipped[p] = (vu32){0} + 0x01010101U * (from->planes[p] ? from->flip : from->fill);
    }
    for (int64_t offset = 0, stride = from->row_stride; rows > 0; rows--, offset += stride, to += to_stride) {
        vf32 bytes[4], lanes[4];
        UNROLL for (int p = 0; p < 4; p++) bytes[p] =
            (vf32)(p < planes ? ((vu32)load_byte_row(starts[p] + offset, vectors * LANES) & kept[p]) ^ flipped[p]
                              : flipped[p]);
        interleave_byte_rows(bytes, lanes);
        UNROLL for (int j = 0; j < vectors; j++) store((float *)to + j * LANES, lanes[j]);
    }
}
#endif

/* A missing plane reads another, and is masked out. */
INLINE void interleave(const BytePlanes *from, int planes, uint32_t *to, int64_t to_stride, int64_t rows,
                       int64_t columns) {
    const char *starts[4], *any = NULL;
    uint32_t kept = 0, flipped = 0;
    UNROLL for (int p = 0; p < 4; p++) {
        if (from->planes[p]) any = from->planes[p], kept |= 0xffU << 8 * p;
        flipped |= (uint32_t)(from->planes[p] ? from->flip : from->fill) << 8 * p;
    }
    UNROLL for (int p = 0; p < planes; p++) starts[p] = from->planes[p] ? from->planes[p] : any;
#ifdef HAS_BYTE_ROWS
    UNROLL for (int vectors = 4; vectors > 1; vectors--) {
        for (int step = vectors * LANES; columns >= step; columns -= step, to += step) {
            interleave_wide(from, starts, planes, to, to_stride, rows, vectors);
            UNROLL for (int p = 0; p < planes; p++) starts[p] += step;
        }
    }
#endif
    for (int64_t offset = 0, stride = from->row_stride; columns && rows > 0;
         rows--, offset += stride, to += to_stride) {
        EACH_VECTOR(at, count, columns, {
            vu32 quads = {0};
            UNROLL for (int p = 0; p < planes; p++) quads |= load_narrow(starts[p] + offset + at, 1, 1, count) << 8 * p;
            store_some((float *)to + at, count, (vf32)((quads & kept) ^ flipped));
        });
    }
}

void KERNEL(interleave_bytes)(const BytePlanes *from, uint32_t *to, int64_t to_stride, int64_t rows, int64_t columns) {
    if (from->planes[3])
        interleave(from, 4, to, to_stride, rows, columns);
    else if (from->planes[0] || from->planes[1] || from->planes[2])
        interleave(from, 3, to, to_stride, rows, columns);
    else
        for (int64_t row = 0; row < rows; row++) memset(to + row * to_stride, from->fill, columns * sizeof *to);
}

void KERNEL(copy_bytes)(const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    uint32_t flip = from->dtype == SNUG_S8 ? 0x80808080 : 0;
    int64_t stride = from->column_stride, quads = stride == 1 ? columns / 4 : 0;
    for (int64_t row = 0; row < rows; row++) {
        uint8_t *out = (uint8_t *)to->data + row * to->row_stride;
        const uint8_t *in = (const uint8_t *)from->data + row * from->row_stride;
        EACH_VECTOR(at, count, quads,
                    store_some((float *)(out + 4 * at), count,
                               (vf32)((vu32)load_some((const float *)(in + 4 * at), count) ^ flip)));
        for (int64_t at = 4 * quads; at < columns; at++) out[at] = (uint8_t)(in[at * stride] ^ flip);
    }
}
