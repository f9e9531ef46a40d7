/* How kernels/gemm.cuh is set up for a contraction, and how long that takes. */
#pragma once

#include "backend/cuda/solvers/parts.h"

/* These two are those of kernels/tiles.cuh. */
typedef enum { ALONG_DEPTH, ALONG_LINES, TRANSPOSED } Path;
typedef enum { AS_STORED, TF32, SPLIT } Precision;

enum { ROW_BYTES = 128 };

typedef struct {
    Dtype item;
    int lines;
    Path path;
    int unit;
    bool is_regular, at_once, is_copied;
} Feed;

typedef struct {
    const Contraction *c;
    Precision precision;
    Feed feeds[2]; /* by Side */
    int64_t tiles, stages, splits;
    int threads, blocks; /* the second on one processor at a time */
    int slots, pending, shared_bytes;
} TiledGemm;

/* Returns why tensor cores cannot do the work, or NULL. */
const char *find_precision(const Device *device, const Work *work, Precision *precision);

/* `blocks` is 0 if such a tile does not fit. */
TiledGemm plan_gemm(const Device *device, const Work *work, const Contraction *c, Shape tile, int64_t splits);

double gemm_seconds(const Device *device, const TiledGemm *gemm);

void add_gemm(Script *script, const Work *work, const TiledGemm *gemm);
