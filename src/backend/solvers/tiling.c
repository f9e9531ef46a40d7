#include "backend/solvers/tiling.h"

static int64_t taps_of(WinogradAxis axis, bool outputs_are_taps) {
    return outputs_are_taps ? axis.outputs : axis.points - axis.outputs + 1;
}

bool fits_form(const Taps *taps, const WinogradAxis *form, bool outputs_are_taps) {
    enum { MOST_TAPS = 256, WIDEST_STRIDE = 4 };
    int64_t room = MOST_TAPS; /* the transforms magnify the rounding errors of a long sum */
    for (int axis = DEPTH; axis <= WIDTH; axis++) {
        if (!(room /= taps[axis].size) || max64(taps[axis].stride, taps[axis].dilation) > WIDEST_STRIDE) return false;
        if (axis == DEPTH || form[axis - HEIGHT].points == 1) continue;
        int64_t in_a_row = ceil_div(taps[axis].size, taps[axis].stride),
                wanted = taps_of(form[axis - HEIGHT], outputs_are_taps);
        if (taps[axis].dilation > 1 || 3 * in_a_row <= 2 * wanted) return false;
    }
    return true;
}

Tiling tile_windows(Pool *pool, const Windows *windows, const Shape *pixels, const WinogradAxis *form,
                    bool outputs_are_taps) {
    Tiling t = {*windows, *pixels, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}, form[0].points * form[1].points};
    for (int axis = HEIGHT; axis <= WIDTH; axis++) {
        t.taps[axis] = taps_of(form[axis - HEIGHT], outputs_are_taps);
        t.tile[axis] = form[axis - HEIGHT].points - t.taps[axis] + 1;
    }
    const Taps *taps = windows->taps;
    Box all = whole_box(&SHAPE(1, taps[DEPTH].size, taps[HEIGHT].size, taps[WIDTH].size));
    Shape tap = box_start(&all);
    do {
        Piece piece = {0};
        bool starts = true;
        for (int axis = DEPTH; axis <= WIDTH; axis++) {
            starts &= tap.dim[axis] / taps[axis].stride % t.taps[axis] == 0;
            piece.first[axis] = tap.dim[axis];
            piece.count[axis] = min64(t.taps[axis], ceil_div(taps[axis].size - tap.dim[axis], taps[axis].stride));
        }
        if (starts) APPEND(pool, t.pieces, t.n_pieces, piece);
    } while (next_index(&all, &tap));
    return t;
}

Box tiles_of(const Tiling *t, const Box *pixels) {
    Box tiles = *pixels;
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        tiles.axis[axis] =
            (Span){pixels->axis[axis].lo / t->tile[axis], ceil_div(pixels->axis[axis].hi, t->tile[axis])};
    return tiles;
}

Box pixels_of(const Tiling *t, const Box *tiles) {
    Box pixels = *tiles;
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        pixels.axis[axis] = (Span){tiles->axis[axis].lo * t->tile[axis],
                                   min64(tiles->axis[axis].hi * t->tile[axis], t->pixels.dim[axis])};
    return pixels;
}

Patch input_patch(const Tiling *t, const Tensor *x, const Shape *tile, const Piece *piece) {
    const Taps *taps = t->windows.taps;
    const Span *input = t->windows.input.axis;
    int64_t d = tap_position(taps[DEPTH], tile->dim[DEPTH], piece->first[DEPTH]), start[2];
    Patch patch = {NULL, x->strides[HEIGHT] * taps[HEIGHT].stride, x->strides[WIDTH] * taps[WIDTH].stride};
    for (int i = 0, axis = HEIGHT; i < 2; i++, axis++) {
        int64_t stride = taps[axis].stride,
                position = tap_position(taps[axis], tile->dim[axis] * t->tile[axis], piece->first[axis]);
        int lo = 0, hi = pixels_in_tile(t, tile, axis) + (int)piece->count[axis] - 1;
        while (lo < hi && position + lo * stride < 0) lo++;
        while (lo < hi && position + (hi - 1) * stride >= input[axis].hi) hi--;
        if (lo == hi || !is_inside(d, input[DEPTH].hi)) return (Patch){x->data};
        patch.lo[i] = lo;
        patch.hi[i] = hi;
        start[i] = position + lo * stride;
    }
    patch.first = pixel_at(x, tile->dim[BATCH], d, start[0], start[1]);
    return patch;
}
