#include "backend/solvers/byte_panels.h"

enum { SUMS = 7168 }; /* stay in the first-level cache */

const char *plan_byte_product(const Problem *problem, int64_t quads, ByteProduct *s, Proposal *proposal) {
    const Node *node = problem->node;
    s->flip = node->in[0]->dtype == SNUG_S8 ? RAISE : 0;
    s->fill = (uint8_t)((node->prim == PRIM_CONV ? node->conv.fill : 0) ^ s->flip);
    if (s->flip) s->raisers = memset(NEW(problem->pool, uint8_t, (QUAD * quads)), RAISE, QUAD * quads);
    const char *why_not = plan_rescaling(problem, &s->epilogue);
    s->sum_rows = s->epilogue.rest.tail ? SUMS / s->geometry.panels.width : INT32_MAX;
    proposal->offer.overwrites = s->epilogue.addend < 0 ? 0 : 1U << s->epilogue.addend;
    return why_not;
}

void set_column_terms(const ByteProduct *s, uint32_t *panel, int64_t quads, int64_t pitch) {
    static const int64_t origin = 0;
    const Panels *p = &s->geometry.panels;
    if (!s->flip) return;
    p->kernels->byte_gemm(&(ByteGemm){1, pitch, 1, quads, s->raisers, &origin, &origin, panel, panel, &(Rescaling){0}});
    for (int64_t j = 0; j < pitch; j++) panel[j] = -panel[j];
}

void take_sink(const ByteProduct *s, const Box *box, Workspace *workspace, Sink *sink) {
    int64_t rows = s->epilogue.rest.tail ? min64(s->sum_rows, rows_of(box)) : 0;
    sink->sums = TAKE(workspace, uint32_t, rows * s->geometry.panels.width);
    sink->registers = take_registers(&s->epilogue.rest, workspace);
}

void open_block(const ByteProduct *s, const Job *job, const Box *block, Sink *sink) {
    sink->tensors[0] = s->epilogue.rest.tail
                           ? lay_out_box(block, sink->sums, SNUG_S32, length(columns_of(block)), sink->strides)
                           : *job->out;
    sink->tensors[1] = s->epilogue.addend < 0 ? sink->tensors[0] : job->in[s->epilogue.addend];
    for (int i = 0; i < sink->rescaling.n_terms; i++) sink->tensors[2 + i] = job->in[s->epilogue.terms[i]];
}

void close_block(const ByteProduct *s, const Job *job, const Box *block, const Sink *sink) {
    if (s->epilogue.rest.tail) run_tail_from(&s->epilogue.rest, job, sink->tensors, block, sink->registers);
}

double finishing_seconds(const ByteProduct *s, const Box *box) {
    enum { PER_BLOCK = 150, PER_STAGE = 2 };
    const Panels *p = &s->geometry.panels;
    int64_t columns = length(columns_of(box)),
            blocks = ceil_div(columns, p->width) * ceil_div(rows_of(box), s->sum_rows);
    double vectors = (double)rows_of(box) * (double)ceil_div(columns, p->kernels->lanes);
    return CYCLE * (PER_BLOCK * (double)blocks + PER_STAGE * s->epilogue.rescaling.n_stages * vectors) +
           tail_seconds(&s->epilogue.rest, box);
}
