/* Matmuls by cuBLASLt. It counts in columns, so it computes the transposed product, from exchanged operands. Variant i
 * is the i-th algorithm that it recommends. */
#include <cublasLt.h>

#include "backend/cuda/solvers/vendor.h"

// clang-format off
#define CUBLASLT_FUNCTIONS(F) \
    F(cublasLtCreate) F(cublasLtDestroy) F(cublasLtMatmulDescInit_internal) F(cublasLtMatmulDescSetAttribute) \
    F(cublasLtMatrixLayoutInit_internal) F(cublasLtMatrixLayoutSetAttribute) F(cublasLtMatmulPreferenceInit_internal) \
    F(cublasLtMatmulPreferenceSetAttribute) F(cublasLtMatmulAlgoGetHeuristic) F(cublasLtMatmul)
// clang-format on

static struct { CUBLASLT_FUNCTIONS(AS_POINTER) } lt;
LIBRARY(library, "libcublasLt", CUBLAS_VER_MAJOR, lt, CUBLASLT_FUNCTIONS);

#define SET(kind, object, attribute, type, value) \
    lt.cublasLt##kind##SetAttribute(object, CUBLASLT_##attribute, &(type){value}, sizeof(type))

typedef struct {
    cublasLtHandle_t handle;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t first, second, result;
    cublasLtMatmulHeuristicResult_t choice;
    bool has_bias, has_addend;
} Product;

static bool open_handle(void **handle) { return !lt.cublasLtCreate((cublasLtHandle_t *)handle); }
static void close_handle(void *handle) { lt.cublasLtDestroy(handle); }

static int64_t count_matrices(const Shape *x) { return volume(x) / x->dim[x->rank - 1] / x->dim[x->rank - 2]; }

static bool is_transposed(const Operand *x) { return !is_dense(&x->shape, &x->strides); }

/* x is dense, by rows or by columns. In a single product, its matrices are the rows of one. */
static bool lay_out(cublasLtMatrixLayout_t layout, const Operand *x, int64_t products) {
    int64_t size = volume(&x->shape) / products, line = x->shape.dim[x->shape.rank - 1 - is_transposed(x)];
    cudaDataType type = x->dtype == SNUG_F16 ? CUDA_R_16F : x->dtype == SNUG_BF16 ? CUDA_R_16BF : CUDA_R_32F;
    return !lt.cublasLtMatrixLayoutInit_internal(layout, sizeof *layout, type, line, size / line, line) &&
           !SET(MatrixLayout, layout, MATRIX_LAYOUT_BATCH_COUNT, int32_t, products) &&
           !SET(MatrixLayout, layout, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, size);
}

static bool describe(const Script *script, const Work *work, Product *p) {
    int64_t products = count_matrices(&work->in[SECOND].shape);
    bool rounds = script->device->options.tf32 && work->in->dtype == SNUG_F32;
    cublasLtMatmulDesc_t operation = &p->operation;
    return lay_out(&p->first, &work->in[FIRST], products) && lay_out(&p->second, &work->in[SECOND], products) &&
           lay_out(&p->result, &work->out, products) &&
           !lt.cublasLtMatmulDescInit_internal(
               operation, sizeof *operation, rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F) &&
           !SET(MatmulDesc, operation, MATMUL_DESC_TRANSA, int32_t, is_transposed(&work->in[SECOND])) &&
           !SET(MatmulDesc, operation, MATMUL_DESC_TRANSB, int32_t, is_transposed(&work->in[FIRST])) &&
           !SET(MatmulDesc, operation, MATMUL_DESC_EPILOGUE, uint32_t,
                p->has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
}

static bool choose_algorithm(const Script *script, Product *p) {
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t found[LIBRARY_VARIANTS];
    int count = 0;
    bool asked = !lt.cublasLtMatmulPreferenceInit_internal(&wishes, sizeof wishes) &&
                 !SET(MatmulPreference, &wishes, MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, MOST_WORKSPACE / 8) &&
                 !SET(MatmulPreference, &wishes, MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
                      CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (int i = CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES; i <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES; i++)
        asked &= !lt.cublasLtMatmulPreferenceSetAttribute(&wishes, i, &(uint32_t){WIDEST_ACCESS}, sizeof(uint32_t));
    if (!asked ||
        lt.cublasLtMatmulAlgoGetHeuristic(p->handle, &p->operation, &p->second, &p->first, &p->result, &p->result,
                                          &wishes, COUNT(found), found, &count) ||
        script->variant >= count)
        return false;
    p->choice = found[script->variant];
    return true;
}

static bool execute(const Launch *launch, void **operands, CUstream stream) {
    Product *p = (Product *)launch->state;
    if (p->has_bias && SET(MatmulDesc, &p->operation, MATMUL_DESC_BIAS_POINTER, void *, operands[BIAS])) return false;
    return !lt.cublasLtMatmul(p->handle, &p->operation, &(float){1}, operands[SECOND], &p->second, operands[FIRST],
                              &p->first, &(float){p->has_addend}, operands[p->has_addend ? ADDEND : RESULT], &p->result,
                              operands[RESULT], &p->result, &p->choice.algo,
                              p->choice.workspaceSize ? operands[WORKSPACE] : NULL, p->choice.workspaceSize, stream);
}

static const char *add_product(Script *script, Call *call, void *handle) {
    Product *p = NEW(script->pool, Product, 1);
    *p = (Product){handle, .has_bias = call->has_bias, call->has_addend};
    if (!describe(script, &call->work, p) || !choose_algorithm(script, p)) return "has no such algorithm in cuBLASLt";
    end_call(script, call, (int64_t)p->choice.workspaceSize, (Launch){.call = execute, .state = p});
    return NULL;
}

static const Vendor vendor = {OF_CUBLASLT, "needs cuBLASLt, which does not load", &library, open_handle, close_handle,
                              add_product};

static Operand as_matrices(Script *script, const Operand *x, bool may_transpose) {
    Shape transposed = by_columns(x->shape.rank);
    return decide(script, may_transpose && is_in_order(x, &transposed))
               ? *x
               : in_order(script, x, identity_order(x->shape.rank));
}

static const char *write_cublaslt(Script *script) {
    const Work *work = &script->work;
    const char *why_not = check_operands(script);
    if (why_not) return why_not;
    int rank = work->out.shape.rank;
    int64_t left = count_matrices(&work->in[FIRST].shape), right = count_matrices(&work->in[SECOND].shape);
    if (left != count_matrices(&work->out.shape) || (right > 1 && right != left)) return "broadcasts its batch";
    order_weights(script, by_columns(rank));
    Operand first = as_matrices(script, &work->in[FIRST], left == right);
    Operand second = as_matrices(script, &work->in[SECOND], true);
    bool is_aligned = (last_extent(script->node) | last_extent(script->node->in[0])) % 8 == 0;
    Call call = begin_call(script, &first, &second, identity_order(rank), true,
                           (is_aligned ? 0.65 : 0.1) / (1 + script->variant));
    return ask_vendor(script, &vendor, &call);
}

const Solver cublaslt_solver = CUDA_SOLVER("cublaslt", PRIM_MATMUL, LIBRARY_VARIANTS, write_cublaslt);
