#include <math.h>

#include "backend/solvers/winograd.h"

/* One pixel of a tile by the direct formula, for a vector of channels. `sums` holds the partial result. */
static void repair_pixel(const Winograd *s, const Job *job, const Shape *tile, const Shape *at, const float *filter,
                         int64_t columns, float *sums) {
    static const float zero;
    const Panels *p = panels_of(s);
    int64_t across = s->tiling.taps[WIDTH];
    Gemm gemm = {.m = 1,
                 .n = columns,
                 .taps = 1,
                 .depth = p->depth,
                 .b_step = s->taps * p->width,
                 .c = sums,
                 .finish = {NULL, sums, 0, -INFINITY, INFINITY}};
    memset(sums, 0, columns * sizeof *sums);
    for (int64_t source = 0; source < s->sources; source++) {
        const Piece *piece = &s->tiling.pieces[source];
        Patch x = input_patch(&s->tiling, job->in, tile, piece);
        for (int64_t tap = 0; tap < s->taps; tap++) {
            if (tap / across >= piece->count[HEIGHT] || tap % across >= piece->count[WIDTH]) continue;
            int64_t i = at->dim[HEIGHT] % s->tiling.tile[HEIGHT] + tap / across - x.lo[0],
                    j = at->dim[WIDTH] % s->tiling.tile[WIDTH] + tap % across - x.lo[1];
            gemm.a_step = is_inside(i, x.hi[0] - x.lo[0]) && is_inside(j, x.hi[1] - x.lo[1]);
            gemm.a = gemm.a_step ? x.first + i * x.row_stride + j * x.pixel_stride : &zero;
            gemm.b = filter + (source * p->depth * s->taps + tap) * p->width;
            p->kernels->gemm(&gemm);
        }
    }
    /* One times the sums is the sums, finished. */
    p->kernels->gemm(&(Gemm){.m = 1,
                             .n = columns,
                             .taps = 1,
                             .depth = 1,
                             .a = &(float){1},
                             .b_step = 1,
                             .b = sums,
                             .c = floats_at(job->out, offset_at(job->out, at)),
                             .finish = finish_at(&s->epilogue, job, at, WIDTH)});
}

void repair_tile(const Winograd *s, const Job *job, const Shape *tile, const float *panel, Span columns,
                 uint32_t vectors, float *sums) {
    int lanes = panels_of(s)->kernels->lanes;
    Box one = {.rank = IMAGE_RANK};
    for (int axis = 0; axis < CHANNEL; axis++) one.axis[axis] = (Span){tile->dim[axis], tile->dim[axis] + 1};
    Box pixels = pixels_of(&s->tiling, &one);
    for (int64_t column = 0; vectors; vectors >>= 1, column += lanes) {
        pixels.axis[CHANNEL] = (Span){columns.lo + column, columns.lo + column + 1};
        Shape at = box_start(&pixels);
        for (bool more = vectors & 1; more; more = next_index(&pixels, &at))
            repair_pixel(s, job, tile, &at, panel + column, min64(lanes, length(columns) - column), sums);
    }
}
