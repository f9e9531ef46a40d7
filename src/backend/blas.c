#include "backend/blas.h"

#include <cblas.h>
#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

static struct {
    __typeof__(cblas_sgemm) *sgemm;
    __typeof__(openblas_get_num_threads) *get_threads;
    __typeof__(openblas_set_num_threads) *set_threads;
    int threading;
    pthread_mutex_t lock;
    int callers, threads_before;
} blas = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* A forked child has none of the other callers. */
static void start_child(void) {
    pthread_mutex_init(&blas.lock, NULL);
    blas.callers = 0;
}

static void open_library(void) {
    void *library = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL);
    if (!library) return;
    __typeof__(openblas_get_parallel) *threading = dlsym(library, "openblas_get_parallel");
    blas.get_threads = dlsym(library, "openblas_get_num_threads");
    blas.set_threads = dlsym(library, "openblas_set_num_threads");
    if (!threading || !blas.get_threads || !blas.set_threads) return;
    blas.threading = threading();
    pthread_atfork(NULL, NULL, start_child);
    blas.sgemm = dlsym(library, "cblas_sgemm");
}

const char *load_blas(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return blas.sgemm ? NULL : "needs libopenblas.so.0, which is not installed";
}

/* BLAS takes strides as ints, and refuses lines that overlap or run backwards. */
static bool suits_blas(int64_t stride, int64_t line) { return stride >= line && stride <= INT32_MAX; }

static void call_with_ints(const Gemm *g) {
    bool by_rows = g->a_step == 1 && (g->m == 1 || g->a_row >= g->depth);
    int64_t a_stride = by_rows ? (g->m > 1 ? g->a_row : g->depth) : (g->depth > 1 ? g->a_step : g->m);
    blas.sgemm(CblasRowMajor, by_rows ? CblasNoTrans : CblasTrans, CblasNoTrans, g->m, g->n, g->depth, 1, g->a,
               a_stride, g->b, g->depth > 1 ? g->b_step : g->n, g->finish.addend ? 1 : 0, g->c,
               g->m > 1 ? g->c_row : g->n);
}

/* Along an axis whose stride does not suit it, BLAS gets one index at a time. */
static void call_sgemm(const Gemm *g) {
    Gemm part = *g;
    bool is_matrix =
        (g->a_step == 1 && suits_blas(g->a_row, g->depth)) || (g->a_row == 1 && suits_blas(g->a_step, g->m));
    if (!is_matrix || !suits_blas(g->c_row, g->n)) part.m = 1;
    if (!suits_blas(g->a_step, 1) || !suits_blas(g->b_step, g->n)) part.depth = 1;
    for (int64_t row = 0; row < g->m; row += part.m) {
        for (int64_t k = 0; k < g->depth; k += part.depth) {
            part.a = g->a + row * g->a_row + k * g->a_step;
            part.b = g->b + k * g->b_step;
            part.c = g->c + row * g->c_row;
            part.finish.addend = k ? part.c : g->finish.addend;
            call_with_ints(&part);
        }
    }
}

/* The count is the whole process's, so the first caller lowers it and the last puts it back. */
static void count_caller(int change) {
    pthread_mutex_lock(&blas.lock);
    if (!blas.callers) {
        blas.threads_before = blas.get_threads();
        blas.set_threads(1);
    }
    blas.callers += change;
    if (!blas.callers) blas.set_threads(blas.threads_before);
    pthread_mutex_unlock(&blas.lock);
}

void blas_gemm(const Gemm *gemm) {
    if (blas.threading == OPENBLAS_OPENMP) {
        /* This build starts as many threads as the calling one is allowed. */
        int threads = omp_get_max_threads();
        omp_set_num_threads(1);
        call_sgemm(gemm);
        omp_set_num_threads(threads);
    } else if (blas.threading == OPENBLAS_THREAD) {
        count_caller(1);
        call_sgemm(gemm);
        count_caller(-1);
    } else {
        /* A sequential build may have no locks around its buffers. */
        pthread_mutex_lock(&blas.lock);
        call_sgemm(gemm);
        pthread_mutex_unlock(&blas.lock);
    }
}
