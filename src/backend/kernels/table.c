#include "backend/kernels/simd.h"

const Kernels KERNEL(kernels) = {
    .name = ISA_NAME,
    .lanes = LANES,
    .panel_vectors = PANEL_VECTORS,
    .depthwise_lines = DEPTHWISE_LINES,
    .tile_rows = KERNEL(tile_rows),
    .gemm = KERNEL(gemm),
    .depthwise = KERNEL(depthwise),
    .pool = KERNEL(pool),
    .winograd_forms = KERNEL(winograd_forms),
    .map = KERNEL(map),
    .copy = KERNEL(copy),
    .fold = KERNEL(fold),
    .softmax = KERNEL(softmax),
    .standardise = KERNEL(standardise),
};
