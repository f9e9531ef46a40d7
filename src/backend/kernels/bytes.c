/* Products of unsigned and signed bytes, four to a lane. Nothing saturates, so every instruction set gives the same
 * sums. */
#include "backend/kernels/simd.h"

typedef int16_t vi16 __attribute__((vector_size(sizeof(vf32))));
typedef uint16_t vh16 __attribute__((vector_size(sizeof(vf32))));

enum { MOST_ROWS = 6, WIDENED_ROWS = 4 };

/* Without an instruction for it, the even and the odd bytes are widened and multiplied in turn. */
INLINE vf32 add_quads(vf32 sum, vf32 a, vf32 b, bool natively) {
#ifdef HAS_BYTE_PRODUCTS
    if (natively) return add_byte_products(sum, a, b);
#endif
    (void)natively;
    vf32 even = multiply_pairs((vf32)((vh16)a & 255), (vf32)((vi16)((vh16)b << 8) >> 8));
    return (vf32)((vu32)sum + (vu32)even + (vu32)multiply_pairs((vf32)((vh16)a >> 8), (vf32)((vi16)b >> 8)));
}

/* The last rows of a short tile repeat the first. */
INLINE void multiply_bytes(const ByteGemm *g, int64_t row, int rows, int vectors, bool natively, int64_t ahead) {
    int filled = (int)min64(rows, g->m - row), last = (int)g->n - (vectors - 1) * LANES;
    const float *b = (const float *)g->b;
    const uint8_t *a[MOST_ROWS];
    vf32 sums[MOST_ROWS][PANEL_VECTORS], w[PANEL_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) {
        int64_t own = row + (i < filled ? i : 0);
        a[i] = g->a + own * g->a_row;
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] =
            (vf32)((vu32)load(b + j * LANES) + (g->row_terms ? g->row_terms[own] : 0));
    }
    const char *upcoming = (const char *)g->upcoming + row / rows * g->quads * ahead;
    for (int64_t k = 0, end = 4 * g->quads, step = g->b_step; k < end; k += 4) {
        b += step;
        __builtin_prefetch(upcoming, 0, 2);
        upcoming += ahead;
        UNROLL for (int j = 0; j < vectors; j++) w[j] = load(b + j * LANES);
        UNROLL for (int i = 0; i < rows; i++) {
            uint32_t quad;
            memcpy(&quad, a[i] + k, sizeof quad);
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] =
                add_quads(sums[i][j], (vf32)((vu32){0} + quad), w[j], natively);
        }
    }
    float *c = (float *)g->c + row * g->c_row;
    UNROLL for (int i = 0; i < rows; i++) {
        if (i == filled) break;
        UNROLL for (int j = 0; j < vectors; j++) store_some(c + j * LANES, j == vectors - 1 ? last : LANES, sums[i][j]);
        ADVANCE(c, g->c_row);
    }
}

INLINE void multiply_tiles(const ByteGemm *g, int vectors, bool natively) {
    int rows = natively ? MOST_ROWS : WIDENED_ROWS;
    int64_t row = 0, ahead = min64(g->b_step * (int64_t)sizeof *g->b / ceil_div(g->m, rows) + 1, CACHE_LINE);
    for (; row < g->m - 1; row += rows) multiply_bytes(g, row, rows, vectors, natively, ahead);
    if (row < g->m) multiply_bytes(g, row, 1, vectors, natively, 0);
}

INLINE void multiply_panel(const ByteGemm *g, bool natively) {
    UNROLL for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++) if (ceil_div(g->n, LANES) == vectors)
        multiply_tiles(g, vectors, natively);
}

void KERNEL(byte_gemm)(const ByteGemm *gemm) {
#ifdef HAS_BYTE_PRODUCTS
    if (HAS_BYTE_PRODUCTS) {
        multiply_panel(gemm, true);
        return;
    }
#endif
    multiply_panel(gemm, false);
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
