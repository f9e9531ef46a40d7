/* Winograd convolution, fused: a block of tiles is transformed, multiplied point by point and transformed back while it
 * is in cache. winograd.c makes the offer and packs, winograd_fill.c runs, and winograd_repair.c recomputes the tiles
 * that come out non-finite, since the transforms would smear an infinity over all of one.
 *
 * The pieces of the filter are "sources": further channels, read at another position. Each class of a strided backward
 * convolution is a Winograd convolution of its own, with its own part of every panel. */
#pragma once

#include "backend/solvers/tiling.h"

/* Transformed weights are four times the filter or more. Unless many tiles share them, it is faster to transform the
 * filter again for each block than to fetch them. */
typedef enum { WEIGHTS_STORED, WEIGHTS_IN_SCRATCH, WEIGHTS_IN_REGISTERS } WinogradWeights;

/* A panel is the filter as [source][channel][tap][width] and then, if they are stored, the transformed weights as
 * [slice][point][channel][width]. */
typedef struct {
    Epilogue epilogue;
    Geometry geometry; /* the panels' taps are this class's, filled up with zeros to whole pieces */
    Tiling tiling;
    const WinogradForm *form;
    WinogradWeights weights;
    int64_t points, taps, sources; /* taps per source */
    int64_t slice, slices;         /* the channels that one GEMM sums, and how many such parts a source has */
    int64_t offset;                /* of the class in a panel */
    double weight_bandwidth;
} Winograd;

static inline const Panels *panels_of(const Winograd *s) { return &s->geometry.panels; }

/* Slices are counted through all sources. */
static inline int64_t slice_depth(const Winograd *s, int64_t slice) {
    return min64(s->slice, panels_of(s)->depth - slice % s->slices * s->slice);
}

static inline int64_t slice_start(const Winograd *s, int64_t slice) {
    return slice / s->slices * panels_of(s)->depth + slice % s->slices * s->slice;
}

/* Offsets in a panel. */
static inline int64_t filter_slice(const Winograd *s, int64_t slice) {
    return slice_start(s, slice) * s->taps * panels_of(s)->width;
}

static inline int64_t stored_slice(const Winograd *s, int64_t slice) {
    return filter_slice(s, s->sources * s->slices) + slice_start(s, slice) * s->points * panels_of(s)->width;
}

Blocks first_tiles(const Winograd *s, const Box *tiles);

/* Either all slices of a block are transformed and the panels take turns, or the sums of all panels are kept and the
 * slices take turns: whichever needs less room. */
typedef struct {
    float *inputs;  /* [held slice][point][tile][channel] */
    float *weights; /* [point][channel][width], of one slice */
    float *sums;    /* [held panel][point][tile][width] */
    void *registers;
    int64_t held_slices, held_panels;
    int64_t input_stride, weight_stride, sum_stride; /* between points */
} WinogradScratch;

WinogradScratch winograd_scratch(const Winograd *s, const Box *block, Workspace *workspace);
bool winograd_fill(const Job *job);

/* Computes the vectors of a tile's columns that have a bit in `vectors` by the direct formula. `sums` is spare. */
void repair_tile(const Winograd *s, const Job *job, const Shape *tile, const float *panel, Span columns,
                 uint32_t vectors, float *sums);
