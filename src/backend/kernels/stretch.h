/* The unit of work in depthwise convolution and pooling. */
#pragma once

#include "backend/kernels/simd.h"

/* Networks halve 224 pixels down to 7. */
enum { PIXELS = 7, MAX_TAPS = 7 };

/* Some pixels of each line. */
typedef struct {
    const WindowRow *row;
    int64_t pixel, first; /* the first of them, and its first column */
    int pixels;
    uint32_t columns; /* bit i: column first + i is in the input, and one of these pixels reads it */
} Stretch;

/* Moves to the pixels from s->pixel on. Only a constant `size` other than 0 gives meaning to the columns. */
INLINE void find_stretch(Stretch *s, int size, int stride) {
    const WindowRow *r = s->row;
    s->first = r->first + s->pixel * r->stride;
    s->pixels = (int)min64(PIXELS, r->pixels - s->pixel);
    int reach = (s->pixels - 1) * stride + size;
    s->columns = ((1U << clamp64(r->in_width - s->first, 0, reach)) - 1) & ~0U << clamp64(-s->first, 0, reach);
}
