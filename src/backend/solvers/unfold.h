/* Copies of a block of pixels that a GEMM can read: channels-last in f32, or unfolded to a row of taps per pixel.
 * Tensors and boxes are lifted to three spatial axes. */
#pragma once

#include "backend/solvers/geometry.h"

/* The axes of a lifted filter. The first three are the taps along DEPTH, HEIGHT and WIDTH. */
enum { FILTER_DEPTH, FILTER_HEIGHT, FILTER_WIDTH, FILTER_IN, FILTER_OUT };

/* All the taps of `channels` input channels, and one column. */
Box filter_of(const Taps *taps, int64_t channels);

int64_t most_read(const Windows *windows, const Box *pixels); /* pixels of read_box(), wherever the box lies */

/* Whether kernels cannot read the node's memory as it is, because it is not channels-last f32. */
static inline bool needs_staging(const Node *x) { return x->dtype != SNUG_F32 || !has_dense_rows(x); }

/* Copies a box of any layout to `room`, as f32 with pixels `pitch` apart, and returns it indexed like the original. */
Tensor stage_box(const Kernels *kernels, const Tensor *from, const Box *box, float *room, int64_t pitch,
                 int64_t strides[IMAGE_RANK]);

/* The same for their padded_box(), densely. */
Tensor stage_padded(const Windows *windows, const Tensor *from, const Box *pixels, Span channels, float *room,
                    int64_t strides[IMAGE_RANK]);

/* Writes a row of [tap][channel] for each of `pixels`, with zeros for the padding. `filter` has the taps and, on
 * FILTER_IN, the input's channels. The rows are f32, or bytes as copy_bytes makes them if `to` is SNUG_U8. */
void unfold(const Windows *windows, const Tensor *x, const Box *pixels, const Box *filter, Matrix to);

/* The reverse: adds f32 rows to the pixels of x that they would be read from. The order of the additions depends on the
 * span of `pixels` and of the windows' input along WIDTH, and on nothing else. */
void fold_back(const Windows *windows, const Tensor *x, const Box *pixels, const Box *filter, Matrix from);

void clear_box(const Tensor *t, const Box *box); /* of f32 with dense rows */

double unfold_cycles(const Windows *windows, int64_t taps, int64_t channels); /* per pixel */
