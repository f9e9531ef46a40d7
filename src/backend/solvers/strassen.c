/* Strassen's sums mix two rows, two terms and two columns, so each gets the rounding errors of the other. They are
 * therefore mixed only where they are finite and of like size. That is decided for each part of the depth: for the
 * weights as they are packed, and for each pair of rows as it is first read. The plain kernel does the rest. */
#include "backend/solvers/strassen.h"

enum { PART_DEPTH = 128, BLOCK_ROWS = 128 }; /* a part's weights stay in the first-level cache */

static int64_t count_parts(const Panels *p) { return ceil_div(p->depth, PART_DEPTH); }

/* A panel ends with a byte for each part, which says whether it may be mixed. */
static bool *verdicts_of(const Panels *p, const float *panel) { return (bool *)(panel + p->depth * p->width); }

static bool may_mix(const Panels *p, float *weights, int64_t depth) {
    float sizes[PART_DEPTH];
    Matrix down = {weights, p->width, 1, SNUG_F32}, across = {weights, 1, p->width, SNUG_F32};
    bool alike = depth % 2 == 0;
    p->kernels->fold(&(Reducing){OP_ADD, p->width, depth, sizes, across, across});
    for (int64_t k = 0; alike && k < depth; k += 2) alike = are_alike(sizes[k], sizes[k + 1]);
    p->kernels->fold(&(Reducing){OP_ADD, depth, p->width, sizes, down, down});
    for (int64_t j = 0; alike && j < p->width; j++) alike = are_alike(sizes[j], sizes[j ^ p->kernels->lanes]);
    return alike;
}

static bool run_pack(const Job *job) {
    const Panels *p = state_of(job->node);
    for (int64_t index = job->box->axis[0].lo; index < job->box->axis[0].hi; index++) {
        float *panel = floats_at(job->out, job->out->offset + index * p->size);
        pack_panel(p, job->node->in[0], job->in, index, 1, panel);
        bool *verdicts = memset(verdicts_of(p, panel), 0, (p->size - p->depth * p->width) * sizeof *panel);
        for (int64_t k = 0; k < p->depth; k += PART_DEPTH)
            verdicts[k / PART_DEPTH] = may_mix(p, panel + k * p->width, min64(PART_DEPTH, p->depth - k));
    }
    return true;
}

static const Gemm *take_rows(const Gemm *all, int64_t row, int64_t count, Gemm *some) {
    *some = *all;
    some->m = count;
    some->a += row * all->a_row;
    some->c += row * all->c_row;
    if (all->finish.addend) some->finish.addend += row * all->finish.addend_stride;
    some->upcoming = (const char *)all->upcoming + all->upcoming_bytes * row / all->m;
    some->upcoming_bytes = all->upcoming_bytes * count / all->m;
    return some;
}

/* Marks the rows that are mixed. A pair starts at an even index of the rows' axis, whatever the box. */
static void pair_rows(const Panels *p, const PanelCall *call, bool *is_paired) {
    const Node *node = call->job->node;
    int axis = call->runs->axis;
    const Gemm *g = &call->gemm;
    int64_t line = min64(node->shape.dim[axis], g->m);
    memset(is_paired, 0, g->m);
    for (int64_t row = 0; node->offer->grain.dim[axis] == 2 && row < g->m; row += line)
        p->kernels->match_rows(g->a + row * g->a_row, g->a_row, line / 2, g->depth, is_paired + row);
}

static void multiply(const Panels *p, const PanelCall *call) {
    const Gemm *gemm = &call->gemm;
    bool *is_paired = call->notes;
    __builtin_prefetch(verdicts_of(p, call->panel + p->size));
    if (call->is_in_first_panel) pair_rows(p, call, is_paired);
    if (gemm->m < 2 || gemm->n < p->width || !verdicts_of(p, call->panel)[call->depth_in_panel / PART_DEPTH]) {
        p->kernels->gemm(gemm);
        return;
    }
    for (int64_t row = 0, count; row < gemm->m; row += count) {
        const bool *other = memchr(is_paired + row, !is_paired[row], gemm->m - row);
        count = other ? other - is_paired - row : gemm->m - row;
        Gemm some;
        (is_paired[row] ? p->kernels->strassen_gemm
                        : p->kernels->gemm)(count == gemm->m ? gemm : take_rows(gemm, row, count, &some));
    }
}

/* Of the plain kernel's time. */
static double share_of_time(const Panels *p) {
    return (p->kernels->has_spare_adders() ? 7.0 / 8 : 1.5) + 6.0 / (double)p->depth + 8.0 / (double)p->columns;
}

/* The plain kernel takes four times the depth in a call. */
static double cycles(const Panels *p, int64_t rows, int64_t columns, int64_t depth) {
    return (rows > 1 ? share_of_time(p) : 1.1) * plain_cycles(p->kernels, rows, columns, 4 * depth) / 4;
}

bool suits_strassen(const Problem *problem, const Panels *p) { return !problem->exact && share_of_time(p) < 1; }

const char *offer_strassen_pack(const Problem *problem, Panels *p, Proposal *proposal) {
    static const PanelKernel kernel = {multiply, cycles, BLOCK_ROWS, .keeps_notes = true};
    int64_t width = p->kernels->panel_vectors * p->kernels->lanes;
    if (problem->exact) return "is not exact";
    if (p->columns < width) return "has too few columns";
    offer_pack(p, width, proposal);
    replace_pack(p, p->size + round_up(count_parts(p), SNUG_ALIGNMENT) / (int64_t)sizeof(float), run_pack, p, proposal);
    proposal->pack.variant = WITH_VERDICTS;
    p->kernel = &kernel;
    p->call_depth = PART_DEPTH;
    return NULL;
}
