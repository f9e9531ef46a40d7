/* Writes the source of a kernel: its operands, epilogue and constants, and then a file of kernels/ that uses them. The
 * text holds only numbers and snug's own words, never a user's. */
#pragma once

#include "backend/cuda/contraction.h"

typedef struct {
    Script *script;
    const Work *work;
    char *text;
    int64_t size, room;
    int64_t largest; /* of the numbers that an index has to hold */
} Kernel;

/* A thread works on runs of `width` along `axis` of the result. */
Kernel begin_kernel(Script *script, const Work *work, int axis, int width);

void say(Kernel *kernel, const char *format, ...) PRINTF(2); /* a line */
void say_index(Kernel *kernel, const char *name, int64_t value);
void say_walk(Kernel *kernel, const char *name, const Walk *walk);

/* DEPTH and its walk Depth, SPLITS, origin(), is_inside(), FILL and COUNTS_PADDING. */
void write_contraction(Kernel *kernel, const Contraction *c, int64_t splits);

/* Adds THREADS and the file, and launches the kernel for each pass. */
void end_kernel(Kernel *kernel, const char *file, Grid grid, int passes);

/* The longest run that divides `extent` and is worth having for the work's types. */
int widest_run(const Work *work, int64_t extent);
