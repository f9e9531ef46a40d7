/* A forward or backward-data convolution, as forward convolutions on three spatial axes.
 *
 * Backward data is split as in the "v4r1" scheme: result pixels with the same remainder modulo the stride are reached
 * by the same taps, and over those they form a dense convolution of stride 1. So no zeros are stuffed in, and each
 * pixel is stored once. Pixels that no tap reaches form classes with no taps. */
#pragma once

#include "backend/solvers/panels.h"
#include "backend/walk.h"

/* Pixel i of a class is pixel first + i * spacing of the result. Arrays are indexed by DEPTH, HEIGHT and WIDTH. */
typedef struct {
    int64_t first[IMAGE_RANK];
    Taps taps[IMAGE_RANK];
    int64_t first_tap, n_taps; /* in the panels */
} PixelClass;

typedef struct {
    Shape input;
    int64_t spacing[IMAGE_RANK];
    bool is_strided_backward;
    const PixelClass *classes;
    int64_t n_classes;
    Panels panels;      /* without a width */
    const float *zeros; /* a pixel of padding */
} Geometry;

/* The taps first, first - step, ... of one axis, in the order in which a class reads its input. */
typedef struct {
    int64_t first, step;
} TapRange;

/* The taps of the class that starts at `pixel` of one axis. */
Taps backward_taps(Taps forward, int64_t pixel, TapRange *range);

Geometry geometry_of(const Problem *problem); /* of any type */

/* Of the products that the classes of a backward convolution form, about how many are not with padding. */
double covered_share(const Node *conv);

/* Returns why the node has no such geometry in f32, or NULL. */
const char *find_geometry(const Problem *problem, Geometry *geometry);
const char *find_float_geometry(const Problem *problem, Geometry *geometry); /* whose weights may be narrow */

bool has_unreached_pixels(const Geometry *geometry);

/* The pixels of a class in a lifted box of the result, as the class counts them. */
Box class_box(const Geometry *geometry, const PixelClass *class, Box box);

/* Calls `fill` for each class that has pixels in the job's box, with a lifted job that counts only those pixels. */
bool fill_classes(const Geometry *geometry, const Job *job, void (*fill)(const Job *job, const PixelClass *class));

/* The same for a solver that takes any box. The classes' pixels alternate in memory, so they take turns on each band.
 */
bool fill_classes_in_bands(const Geometry *geometry, const Job *job,
                           void (*fill)(const Job *job, const PixelClass *class));

/* How the taps of result pixels lie on an input. */
typedef struct {
    const Kernels *kernels;
    Taps taps[IMAGE_RANK];
    Box input;    /* the pixels that are not padding */
    uint8_t fill; /* what unfolded bytes have for the others */
} Windows;

Windows windows_of(const Problem *problem); /* the forward convolution's, on the first operand */
Windows class_windows(const Geometry *geometry, const PixelClass *class);

/* Sets rows[tap][pixel of the block] to channel 0 of the pixel of x that it reads, or to `zeros`. */
void point_block(const Windows *windows, const Tensor *x, const float *zeros, const Box *block, const float **rows);

static inline int64_t tap_position(Taps taps, int64_t output, int64_t tap) {
    return output * taps.stride + tap * taps.dilation - taps.pad;
}

/* What some pixels read of the input's given channels, with the padding and without. The second may be empty. */
Box padded_box(const Windows *windows, const Box *pixels, Span channels);
Box read_box(const Windows *windows, const Box *pixels, Span channels);

/* For `calls` GEMMs on one block of result pixels to fetch what the next block reads. */
Lookahead fetch_next_input(const Windows *windows, const Tensor *x, Blocks blocks, int64_t calls);

/* A pitch of an odd number of cache lines keeps rows from competing for the same sets.  */
static inline int64_t odd_pitch(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

static inline bool is_inside(int64_t position, int64_t extent) { return (uint64_t)position < (uint64_t)extent; }

static inline float *pixel_at(const Tensor *t, int64_t n, int64_t d, int64_t h, int64_t w) {
    return floats_at(t, t->offset + n * t->strides[BATCH] + d * t->strides[DEPTH] + h * t->strides[HEIGHT] +
                            w * t->strides[WIDTH]);
}
