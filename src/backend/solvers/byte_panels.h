/* What the solvers of byte products share: panels of signed weights, and the way of s32 sums through an epilogue.
 *
 * The kernels multiply unsigned by signed bytes. A signed left operand is raised by 128 as it is staged or read, and
 * the first row of each panel undoes that. To all but the pack and the kernel, a bf16 is two unsigned bytes. */
#pragma once

#include "backend/rescaling.h"
#include "backend/solvers/geometry.h"

enum { QUAD = 4, RAISE = 128 };

typedef struct {
    RescalePlan epilogue;
    Geometry geometry;
    uint8_t flip, fill;     /* what staging does to a byte by XOR, and what it writes for padding */
    const uint8_t *raisers; /* a panel's depth of RAISE, if the left operand is signed */
    int64_t sum_rows;       /* in a block whose epilogue has a tail */
} ByteProduct;

/* Sets all but the geometry, whose panels must have their width. Each has a row of terms, and up to `quads` more. */
const char *plan_byte_product(const Problem *problem, int64_t quads, ByteProduct *s, Proposal *proposal);

/* Of the rows of the panel that starts at `column`: the last of a group may be narrower than the others. */
static inline int64_t panel_pitch(const Panels *p, int64_t column) {
    return min64(p->width, round_up(p->columns - column, p->kernels->lanes));
}

/* Sets the first row of a packed panel, which is zeros so far. */
void set_column_terms(const ByteProduct *s, uint32_t *panel, int64_t quads, int64_t pitch);

/* Where the kernels leave a block of at most sum_rows rows and one panel: in the result, or in `sums` if the epilogue
 * has a tail. */
typedef struct {
    Rescaling rescaling;
    uint32_t *sums;
    void *registers;
    Tensor tensors[2 + MAX_TERMS]; /* where the block goes, the addend or that again, and any terms */
    int64_t strides[MAX_RANK];
} Sink;

void take_sink(const ByteProduct *s, const Box *box, Workspace *workspace, Sink *sink); /* all but `rescaling` */
void open_block(const ByteProduct *s, const Job *job, const Box *block, Sink *sink);

/* Points a GEMM at the block's rows from `at` on, which step along `axis`. */
static inline void aim_gemm(const Sink *sink, const Shape *at, int axis, ByteGemm *gemm) {
    const Tensor *c = &sink->tensors[0], *addend = &sink->tensors[1];
    gemm->rescaling = &sink->rescaling;
    gemm->column = at->dim[at->rank - 1];
    gemm->c = (char *)c->data + offset_at(c, at) * (is_int8(c->dtype) ? 1 : 4);
    gemm->c_row = c->strides[axis];
    gemm->addend = (char *)addend->data + offset_at(addend, at) * (is_int8(addend->dtype) ? 1 : 4);
    gemm->addend_row = addend->strides[axis];
    for (int i = 0; i < sink->rescaling.n_terms; i++) {
        const Tensor *t = &sink->tensors[2 + i];
        gemm->terms[i] =
            (Terms){(const uint32_t *)t->data + offset_at(t, at), t->strides[axis], t->strides[at->rank - 1]};
    }
}

void close_block(const ByteProduct *s, const Job *job, const Box *block, const Sink *sink);
double finishing_seconds(const ByteProduct *s, const Box *box);
