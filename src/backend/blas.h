/* OpenBLAS, loaded when a solver first wants it: linked in, it would cost every program time, memory and threads. */
#pragma once

#include "backend/kernels/kernels.h"

/* Returns why it cannot be had, or NULL. */
const char *load_blas(void);

/* On the calling thread alone, and safe beside other calls. Takes any `n`, and one tap of `a` with a stride of 1 one
 * way; of the finish, it only adds the result's old value if there is an addend. */
void blas_gemm(const Gemm *gemm);
