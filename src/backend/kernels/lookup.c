/* Reads and writes at the positions that indices give. */
#include "backend/kernels/simd.h"

/* False if it is out of range. */
INLINE bool read_index(const Lookup *l, int64_t row, int64_t column, int64_t *index) {
    int64_t at = row * l->indices.row_stride + column * l->indices.column_stride;
    *index = l->indices.dtype == SNUG_S64 ? ((int64_t *)l->indices.data)[at] : ((int32_t *)l->indices.data)[at];
    if (__builtin_expect((uint64_t)*index < (uint64_t)l->extent, 1)) return true;
    *index = (int64_t)((uint64_t)*index + l->extent);
    return (uint64_t)*index < (uint64_t)l->extent;
}

INLINE char *table_at(const Lookup *l, int64_t row, int64_t column, int64_t index, int size) {
    const Matrix *m = &l->table;
    return (char *)m->data + (row * m->row_stride + column * m->column_stride + index * l->step) * size;
}

INLINE char *list_at(const Lookup *l, int64_t row, int64_t column, int size) {
    return (char *)l->list.data + (row * l->list.row_stride + column) * size;
}

/* ---- The same positions in many rows ---- */

/* A vector of positions in a dense row. If they lie within two vectors from `first`, a shuffle picks them. */
typedef struct {
    vi32 offsets; /* from `first` */
    int first, span;
} Picks;

INLINE Picks plan_picks(vi32 positions, vi32 wanted, int64_t extent) {
    int lane = __builtin_ctz(nonzero_lanes((vf32)wanted) | 1U << (LANES - 1));
    int first = (int)clamp64(positions[lane], 0, extent - 1);
    vi32 offsets = (vi32)((vu32)positions - first) & wanted;
    int span = !nonzero_lanes((vf32)((vu32)offsets >= LANES))       ? LANES
               : !nonzero_lanes((vf32)((vu32)offsets >= 2 * LANES)) ? 2 * LANES
                                                                    : 0;
    return (Picks){offsets, first, (int)min64(span, extent - first)};
}

INLINE void pick(const Picks *p, const float *row, int64_t stride, int rows, vf32 *picked) {
    row += p->first;
    if (p->span > LANES) {
        UNROLL for (int i = 0; i < rows; i++, row += stride) picked[i] =
            shuffle(load(row), load_first(row + LANES, p->span - LANES), p->offsets);
    } else if (p->span) {
        UNROLL for (int i = 0; i < rows; i++, row += stride) picked[i] =
            shuffle(load_first(row, p->span), splat(0), p->offsets);
    } else {
        UNROLL for (int i = 0; i < rows; i++, row += stride) {
            vf32 x = {0};
            UNROLL for (int j = 0; j < LANES; j++) x[j] = row[p->offsets[j]];
            picked[i] = x;
        }
    }
}

/* So many rows share the work of planning, and are still few enough for the processor to follow. */
enum { SHARING_ROWS = REGISTERS / 4, BLOCK_ROWS = 32 };

/* ---- Gathers ---- */

/* Dense s64 indices of 4-byte elements get loops of their own, by as_usual(). */
INLINE bool is_usual(const Lookup *l, int size) {
    return size == sizeof(float) && l->indices.dtype == SNUG_S64 && l->indices.column_stride == 1;
}

INLINE Lookup as_usual(Lookup l) {
    l.indices.dtype = SNUG_S64;
    l.indices.column_stride = 1;
    return l;
}

INLINE Lookup along_rows(Lookup l) {
    l.step = 1;
    l.table.column_stride = 0;
    return l;
}

INLINE bool gather_elements(Lookup l, int size) {
    for (int64_t row = 0, index; row < l.rows; row++) {
        for (int64_t column = 0; column < l.columns; column++) {
            if (!read_index(&l, row, column, &index)) return false;
            memcpy(list_at(&l, row, column, size), table_at(&l, row, column, index, size), size);
        }
    }
    return true;
}

static bool gather_rows(Lookup l, int size) {
    int64_t bytes = l.columns * size, words = bytes / (int64_t)sizeof(float);
    for (int64_t row = 0, index; row < l.rows; row++) {
        if (!read_index(&l, row, 0, &index)) return false;
        float *to = (float *)list_at(&l, row, 0, size);
        const float *from = (const float *)table_at(&l, row, 0, index, size);
        if (size < (int)sizeof(float))
            memcpy(to, from, bytes);
        else
            EACH_VECTOR(at, count, words, store_some(to + at, count, load_some(from + at, count)));
    }
    return true;
}

static bool gather_columns(Lookup l) {
    for (int64_t block = 0; block < l.rows; block += BLOCK_ROWS) {
        for (int64_t column = 0, index; column < l.columns; column += LANES) {
            int count = (int)min64(l.columns - column, LANES);
            vi32 positions = {0};
            for (int j = 0; j < count; j++) {
                if (!read_index(&l, 0, column + j, &index)) return false;
                positions[j] = (int32_t)index;
            }
            Picks picks = plan_picks(positions, lane_numbers() < count, l.extent);
            for (int64_t row = block; row < min64(block + BLOCK_ROWS, l.rows); row++) {
                vf32 x;
                pick(&picks, (const float *)table_at(&l, row, 0, 0, sizeof(float)), 0, 1, &x);
                store_first((float *)list_at(&l, row, column, sizeof(float)), count, x);
            }
        }
    }
    return true;
}

bool KERNEL(gather)(const Lookup *l) {
    int size = dtypes[l->list.dtype].bits / 8;
    if (!l->indices.column_stride && l->table.column_stride == 1) return gather_rows(*l, size);
    if (size == sizeof(float) && !l->indices.row_stride && !l->table.column_stride && l->step == 1 &&
        l->rows >= SHARING_ROWS && l->columns >= LANES / 2 && l->extent <= INT32_MAX)
        return gather_columns(*l);
    if (is_usual(l, size))
        return l->step == 1 && !l->table.column_stride ? gather_elements(along_rows(as_usual(*l)), 4)
                                                       : gather_elements(as_usual(*l), 4);
    switch (size) {
    case 1: return gather_elements(*l, 1);
    case 2: return gather_elements(*l, 2);
    case 4: return gather_elements(*l, 4);
    default: return gather_elements(*l, 8);
    }
}

/* ---- Weighted sums ---- */

enum { MOST_TERMS = 4 };

/* Adds `terms` taps of a row to the earlier ones. A tap that is left out reads one vector of zeros. */
INLINE void resample_row(const Lookup *l, int64_t row, const int32_t *indices, const float *weights, int terms,
                         bool adds, bool has_all) {
    static const float zeros[LANES];
    float *y = (float *)list_at(l, row, 0, sizeof(float));
    const float *x[MOST_TERMS];
    int64_t masks[MOST_TERMS];
    vf32 w[MOST_TERMS];
    UNROLL for (int k = 0; k < terms; k++) {
        int64_t index = indices[k * l->index_tap];
        bool exists = has_all || (uint64_t)index < (uint64_t)l->extent;
        x[k] = exists ? (const float *)table_at(l, row, 0, index, sizeof(float)) : zeros;
        w[k] = splat(*(exists ? weights + k * l->weight_tap : zeros));
        masks[k] = -(int64_t)exists;
    }
    EACH_VECTOR(at, count, l->columns, {
        vf32 sum = adds ? load_some(y + at, count) : splat(0);
        UNROLL for (int k = 0; k < terms; k++) sum = multiply_add(w[k], load_some(x[k] + (at & masks[k]), count), sum);
        store_some(y + at, count, sum);
    });
}

/* The same for all rows, and the taps from `first` on. */
INLINE void resample_rows(Lookup l, int64_t first, int terms, bool adds) {
    const int32_t *indices = (const int32_t *)l.indices.data + first * l.index_tap;
    const float *weights = (const float *)l.weights.data + first * l.weight_tap;
    for (int64_t row = 0; row < l.rows; row++, indices += l.indices.row_stride, weights += l.weights.row_stride) {
        bool has_all = true;
        UNROLL for (int k = 0; k < terms; k++) has_all =
            has_all && (uint64_t)indices[k * l.index_tap] < (uint64_t)l.extent;
        has_all ? resample_row(&l, row, indices, weights, terms, adds, true)
                : resample_row(&l, row, indices, weights, terms, adds, false);
    }
}

static void resample_by_rows(const Lookup *l) {
    int first = (int)((l->taps - 1) % MOST_TERMS + 1);
    switch (first) {
    case 1: resample_rows(*l, 0, 1, false); break;
    case 2: resample_rows(*l, 0, 2, false); break;
    case 3: resample_rows(*l, 0, 3, false); break;
    default: resample_rows(*l, 0, 4, false);
    }
    for (int64_t tap = first; tap < l->taps; tap += MOST_TERMS) resample_rows(*l, tap, MOST_TERMS, true);
}

INLINE void resample_columns(const Lookup *l, int64_t row, int rows) {
    const float *x = (const float *)table_at(l, row, 0, 0, sizeof(float));
    const float *indices = (const float *)l->indices.data + row * l->indices.row_stride;
    const float *weights = (const float *)l->weights.data + row * l->weights.row_stride;
    for (int64_t column = 0; column < l->columns; column += LANES) {
        int count = (int)min64(l->columns - column, LANES);
        /* The processor does not see that these short streams go on in the next rows. */
        prefetch_tile(x + rows * l->table.row_stride + ((const int32_t *)indices)[column], l->table.row_stride, rows, 1,
                      false);
        prefetch_tile((float *)list_at(l, row + rows, column, sizeof(float)), l->list.row_stride, rows, 1, true);
        vf32 sums[SHARING_ROWS] = {0}, picked[SHARING_ROWS];
        for (int64_t tap = 0; tap < l->taps; tap++) {
            vi32 positions = (vi32)load_first(indices + tap * l->index_tap + column, count);
            vi32 exists = ((vu32)positions < (uint32_t)l->extent) & (lane_numbers() < count);
            vf32 weight = load_first(weights + tap * l->weight_tap + column, count);
            Picks picks = plan_picks(positions, exists, l->extent);
            pick(&picks, x, l->table.row_stride, rows, picked);
            UNROLL for (int i = 0; i < rows; i++) sums[i] =
                blend(exists, multiply_add(weight, picked[i], sums[i]), sums[i]);
        }
        UNROLL for (int i = 0; i < rows; i++)
            store_first((float *)list_at(l, row + i, column, sizeof(float)), count, sums[i]);
    }
}

void KERNEL(resample)(const Lookup *lookup) {
    const Lookup l = *lookup;
    if (!l.indices.column_stride) {
        resample_by_rows(lookup);
        return;
    }
    int64_t row = 0;
    if (!l.indices.row_stride && !l.weights.row_stride)
        for (; row + SHARING_ROWS <= l.rows; row += SHARING_ROWS) resample_columns(&l, row, SHARING_ROWS);
    for (; row < l.rows; row++) resample_columns(&l, row, 1);
}

/* ---- Scatters ---- */

INLINE void update(char *to, const char *from, Opcode op, Dtype dtype, int size) {
    if (op == OP_LOAD)
        memcpy(to, from, size);
    else if (dtype == SNUG_S64)
        *(uint64_t *)to += *(const uint64_t *)from;
    else if (dtype == SNUG_S32)
        *(uint32_t *)to += *(const uint32_t *)from;
    else if (op == OP_ADD)
        *(float *)to += *(const float *)from;
    else
        *(float *)to = combine(op, splat(*(float *)to), splat(*(const float *)from))[0];
}

INLINE bool scatter_as(Lookup l, Opcode op, Dtype dtype, int size) {
    bool by_rows = !l.indices.column_stride && l.table.column_stride == 1 && (op == OP_LOAD || dtype == SNUG_F32);
    for (int64_t row = 0, index; row < l.rows; row++) {
        for (int64_t column = 0; column < (by_rows ? 1 : l.columns); column++) {
            if (!read_index(&l, row, column, &index)) return false;
            char *to = table_at(&l, row, column, index, size), *from = list_at(&l, row, column, size);
            if (!by_rows)
                update(to, from, op, dtype, size);
            else if (op == OP_LOAD)
                memcpy(to, from, l.columns * size);
            else
                EACH_VECTOR(at, count, l.columns, {
                    float *y = (float *)to + at;
                    store_some(y, count, combine(op, load_some(y, count), load_some((float *)from + at, count)));
                });
        }
    }
    return true;
}

static bool add_to_doubles(Lookup l) {
    int64_t run = !l.indices.column_stride && l.table.column_stride == 1 ? l.columns : 1;
    for (int64_t row = 0, index; row < l.rows; row++) {
        for (int64_t column = 0; column < l.columns; column += run) {
            if (!read_index(&l, row, column, &index)) return false;
            double *to = (double *)table_at(&l, row, column, index, sizeof *to);
            const float *from = (const float *)list_at(&l, row, column, sizeof *from);
            if (run == 1) *to += *from;
            for (int64_t i = 0; run > 1 && i < run; i++) to[i] += from[i];
        }
    }
    return true;
}

bool KERNEL(scatter)(const Lookup *l, Opcode op) {
    int size = dtypes[l->list.dtype].bits / 8;
    if (l->table.dtype != l->list.dtype) return add_to_doubles(*l);
    if (op == OP_ADD && l->list.dtype == SNUG_F32 && is_usual(l, size))
        return scatter_as(as_usual(*l), OP_ADD, SNUG_F32, 4);
    if (op == OP_LOAD) return size == 4 ? scatter_as(*l, OP_LOAD, SNUG_F32, 4) : scatter_as(*l, OP_LOAD, SNUG_U8, size);
    if (l->list.dtype != SNUG_F32) return scatter_as(*l, OP_ADD, l->list.dtype == SNUG_S64 ? SNUG_S64 : SNUG_S32, size);
    return op == OP_ADD ? scatter_as(*l, OP_ADD, SNUG_F32, 4) : scatter_as(*l, op, SNUG_F32, 4);
}
