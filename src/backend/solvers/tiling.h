/* How Winograd's tiles lie on a convolution, in any direction.
 *
 * A filter that is larger than the form's, or strided, is cut into pieces: taps that lie a stride apart slide over
 * every stride-th pixel of the input just as the taps of a dense filter do over all of them. Along an axis that the
 * form does not transform, each tap is a piece. */
#pragma once

#include "backend/solvers/geometry.h"

/* Arrays are indexed by DEPTH, HEIGHT and WIDTH. */
typedef struct {
    int64_t first[IMAGE_RANK], count[IMAGE_RANK]; /* the last piece of an axis may have fewer taps than the form */
} Piece;

typedef struct {
    Windows windows;
    Shape pixels;                               /* that the windows belong to */
    int64_t tile[IMAGE_RANK], taps[IMAGE_RANK]; /* the form's pixels and taps */
    int64_t points;
    Piece *pieces;
    int64_t n_pieces;
} Tiling;

/* Whether the form takes the taps of the forward convolution, in a way that could pay. `form` has two axes; in a weight
 * gradient its outputs are the taps. */
bool fits_form(const Taps *taps, const WinogradAxis *form, bool outputs_are_taps);

Tiling tile_windows(Pool *pool, const Windows *windows, const Shape *pixels, const WinogradAxis *form,
                    bool outputs_are_taps);

Box tiles_of(const Tiling *tiling, const Box *pixels);
Box pixels_of(const Tiling *tiling, const Box *tiles);

static inline int pixels_in_tile(const Tiling *t, const Shape *tile, int axis) {
    return (int)min64(t->tile[axis], t->pixels.dim[axis] - tile->dim[axis] * t->tile[axis]);
}

/* The input that a piece of a tile reads: only what its real taps and the tile's real pixels need. */
Patch input_patch(const Tiling *tiling, const Tensor *x, const Shape *tile, const Piece *piece);
