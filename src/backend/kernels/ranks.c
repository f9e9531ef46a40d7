/* The positions of the first few elements in sorted order. Each lane keeps its own leaders, so nothing branches. */
#include "backend/kernels/typed.h"

typedef struct {
    int places;
    vi32 keys[MOST_RANKS], positions[MOST_RANKS];
} Leaders;

INLINE vi32 pick(vi32 mask, vi32 yes, vi32 no) { return (mask & yes) | (~mask & no); }
INLINE vi32 same(int32_t x) { return (vi32){0} + x; }

/* Integers that rise in the wanted order. Adding 0 makes the two zeros one. */
INLINE vi32 keys_at(const Ranking *r, int64_t at, int count) {
    vf32 x = load_some((const float *)r->x.data + at, count);
    vi32 flip = same(-(int32_t)r->falls), bits = (vi32)(x + 0);
    if (r->x.dtype != SNUG_F32) return (vi32)x ^ flip;
    return pick(is_nan(x), same(r->nan_leads ? INT32_MIN : INT32_MAX), bits ^ (vi32)((vu32)(bits >> 31) >> 1) ^ flip);
}

INLINE void clear(Leaders *l, int places) {
    l->places = places;
    UNROLL for (int j = 0; j < places; j++) l->keys[j] = l->positions[j] = same(INT32_MAX);
}

INLINE void swap_where(vi32 mask, vi32 *a, vi32 *b) {
    vi32 difference = (*a ^ *b) & mask;
    *a ^= difference;
    *b ^= difference;
}

/* The places from `taken` on are vacant. An equal key stays behind the earlier one. */
INLINE void enter(Leaders *l, int64_t taken, const vi32 keys, vi32 positions) {
    vi32 displaced = keys;
    UNROLL for (int j = 0; j < l->places; j++) {
        vi32 passes = j < taken ? keys < l->keys[j] : same(-1);
        swap_where(passes, &l->keys[j], &displaced);
        swap_where(passes, &l->positions[j], &positions);
    }
}

INLINE vi32 least(vi32 x) { return (vi32)fold_lanes(SNUG_S32, OP_MIN, (vf32)x); }

/* Of all the lanes' leaders. */
INLINE int32_t take_first(Leaders *l) {
    vi32 first = least(pick(l->keys[0] == least(l->keys[0]), l->positions[0], same(INT32_MAX)));
    vi32 leaves = l->positions[0] == first;
    UNROLL for (int j = 0; j < l->places; j++) {
        l->keys[j] = pick(leaves, j + 1 < l->places ? l->keys[j + 1] : same(INT32_MAX), l->keys[j]);
        l->positions[j] = pick(leaves, j + 1 < l->places ? l->positions[j + 1] : same(INT32_MAX), l->positions[j]);
    }
    return first[0];
}

/* The lanes share one dense column. Those beyond its end rank last. */
INLINE void rank_along(const Ranking *r, int places, int64_t column) {
    Leaders l;
    clear(&l, places);
    int64_t start = column * r->x.column_stride, whole = r->rows / LANES, i = 0;
    vi32 positions = lane_numbers();
    for (; i < min64(whole, places); i++, positions += LANES)
        enter(&l, i, keys_at(r, start + i * LANES, LANES), positions);
    for (; i < whole; i++, positions += LANES) enter(&l, places, keys_at(r, start + i * LANES, LANES), positions);
    int rest = (int)(r->rows % LANES);
    if (rest)
        enter(&l, i, pick(lane_numbers() < rest, keys_at(r, start + i * LANES, rest), same(INT32_MAX)), positions);
    int64_t *out = (int64_t *)r->out.data + column * r->out.column_stride;
    for (int j = 0; j < r->count; j++) out[j * r->out.row_stride] = take_first(&l);
}

/* Each lane has a column. */
INLINE void rank_down(const Ranking *r, int places, int64_t column, int count) {
    Leaders l;
    clear(&l, places);
    int32_t row = 0;
    for (; row < min64(r->rows, places); row++)
        enter(&l, row, keys_at(r, row * r->x.row_stride + column, count), same(row));
    for (; row < r->rows; row++) {
        /* There are too many rows for the processor to follow them all. */
        __builtin_prefetch(element(SNUG_F32, r->x.data, row * r->x.row_stride + column + 2 * LANES));
        enter(&l, places, keys_at(r, row * r->x.row_stride + column, count), same(row));
    }
    UNROLL for (int j = 0; j < places; j++) {
        int64_t *out = (int64_t *)r->out.data + j * r->out.row_stride + column;
        vi32 positions = l.positions[j];
        for (int i = 0; j < r->count && i < count; i++) out[i] = positions[i];
    }
}

INLINE void rank_all(const Ranking r, int places) {
    if (r.x.row_stride == 1)
        for (int64_t column = 0; column < r.columns; column++) rank_along(&r, places, column);
    else
        EACH_VECTOR(column, count, r.columns, rank_down(&r, places, column, count));
}

void KERNEL(rank)(const Ranking *r) {
    UNROLL for (int places = 1; places <= MOST_RANKS / 2; places++) if (r->count == places) rank_all(*r, places);
    if (r->count > MOST_RANKS / 2) rank_all(*r, MOST_RANKS);
}
