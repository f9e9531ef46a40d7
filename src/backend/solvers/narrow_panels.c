#include "backend/solvers/narrow_panels.h"

/* Elements are only moved, so their width is all that matters. */
void pack_narrow_row(Dtype dtype, uint8_t *to, const uint8_t *from, int64_t first, int64_t stride, int64_t count) {
    int bits = dtypes[dtype].bits;
    if (stride == 1 && (first | count) * bits % 8 == 0)
        memcpy(to, from + first * bits / 8, count * bits / 8);
    else if (bits == 16)
        for (int64_t j = 0; j < count; j++) memcpy(to + 2 * j, from + 2 * (first + j * stride), 2);
    else if (bits == 8)
        for (int64_t j = 0; j < count; j++) to[j] = from[first + j * stride];
    else
        for (int64_t j = 0, at = first; j < count; j++, at += stride)
            to[j / 2] |= (from[at / 2] >> at % 2 * 4 & 15) << j % 2 * 4;
}

static bool run_pack(const Job *job) {
    const Panels *p = state_of(job->node);
    const int64_t *strides = job->in->strides;
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++) {
        uint8_t *row = memset(floats_at(job->out, job->out->offset + i * p->size), 0, p->size * sizeof(float));
        for (int64_t tap = 0, column = i * p->width; tap < p->taps; tap++) {
            int64_t first =
                job->in->offset + tap_offset(p, job->node->in[0], job->in, tap) + column * strides[p->column_axis];
            for (int64_t k = 0; k < p->depth; k++, row += bytes_of(p->narrow, p->width))
                pack_narrow_row(p->narrow, row, job->in->data, first + k * strides[p->depth_axis],
                                strides[p->column_axis], min64(p->width, p->columns - column));
        }
    }
    return true;
}

void narrow_pack(Panels *p, Dtype dtype, Proposal *proposal) {
    p->narrow = dtype;
    int64_t bytes = round_up(bytes_of(dtype, p->taps * p->depth * p->width), SNUG_ALIGNMENT);
    replace_pack(p, bytes / (int64_t)sizeof(float), run_pack, p, proposal);
}

void widen_call(const Panels *p, int64_t tap, PanelCall *call, float *spare) {
    const Job *job = call->job;
    Gemm *gemm = &call->gemm;
    int64_t first = (tap * p->depth + call->depth_in_panel) * p->width, rows = gemm->taps * gemm->depth;
    const char *weights = (const char *)call->panel + bytes_of(p->narrow, first + call->column % p->width);
    NarrowPart part = {p->narrow,          weights,
                       p->width,           .column = call->column,
                       .rows = rows,       .columns = gemm->n,
                       .block_rows = rows, .block_columns = 1,
                       .panel = spare,     .width = p->width};
    if (job->node->n_core > SCALES) {
        part.scales = floats_at(&job->in[SCALES], job->in[SCALES].offset);
        part.zeros = floats_at(&job->in[ZEROS], job->in[ZEROS].offset);
    }
    p->kernels->widen_weights(&part);
    gemm->b = spare;
    gemm->upcoming_bytes = bytes_of(p->narrow, rows * p->width);
    gemm->upcoming = weights + gemm->upcoming_bytes;
}
