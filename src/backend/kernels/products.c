/* Matrix products that read their operands where they lie: those of tiny matrices, and of the types that no GEMM has.
 */
#include "backend/kernels/typed.h"

enum { ROWS = 4, VECTORS = REGISTERS >= 32 ? 3 : 2, ROWS_IN_CACHE = 96 };

/* Rows beyond the last repeat it, and are not stored. Each vector has `count` elements. */
INLINE void multiply_tile(Dtype dtype, const Products *p, int64_t row, int64_t column, int vectors, int count) {
    vf32 sums[ROWS][VECTORS] = {0};
    const void *a[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) a[i] = element(dtype, p->a.data, min64(row + i, p->m - 1) * p->a.row_stride);
    for (int64_t k = 0; k < p->depth; k++) {
        vf32 b[VECTORS];
        UNROLL for (int j = 0; j < vectors; j++) b[j] =
            load_typed(dtype, p->b.data, k * p->b.row_stride + column + j * count, count);
        UNROLL for (int i = 0; i < ROWS; i++) {
            vf32 x = splat_element(dtype, a[i], k * p->a.column_stride);
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] =
                combine_typed(dtype, OP_ADD, sums[i][j], combine_typed(dtype, OP_MUL, x, b[j]));
        }
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
        if (row + i == p->m) break;
        UNROLL for (int j = 0; j < vectors; j++)
            store_typed(dtype, p->c.data, (row + i) * p->c.row_stride + column + j * count, count, sums[i][j]);
    }
}

INLINE void multiply_rows(Dtype dtype, const Products *p, int64_t first, int64_t end) {
    int64_t column = 0, step = per_vector(dtype);
    for (; column + VECTORS * step <= p->n; column += VECTORS * step)
        for (int64_t row = first; row < end; row += ROWS) multiply_tile(dtype, p, row, column, VECTORS, (int)step);
    for (; column < p->n; column += step)
        for (int64_t row = first; row < end; row += ROWS)
            multiply_tile(dtype, p, row, column, 1, (int)min64(step, p->n - column));
}

INLINE void multiply_all(Dtype dtype, Products p) {
    for (int64_t i = 0; i < p.count; i++) {
        for (int64_t row = 0; row < p.m; row += ROWS_IN_CACHE)
            multiply_rows(dtype, &p, row, min64(row + ROWS_IN_CACHE, p.m));
        p.a.data = element(dtype, p.a.data, p.a_step);
        p.b.data = element(dtype, p.b.data, p.b_step);
        p.c.data = element(dtype, p.c.data, p.c_step);
    }
}

void KERNEL(products)(const Products *p) {
    switch (p->a.dtype) {
    case SNUG_F64: multiply_all(SNUG_F64, *p); break;
    case SNUG_S32: multiply_all(SNUG_S32, *p); break;
    case SNUG_S64: multiply_all(SNUG_S64, *p); break;
    default: multiply_all(SNUG_F32, *p);
    }
}
