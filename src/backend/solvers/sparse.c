#include "backend/solvers/sparse.h"

static bool is_constant(const Expr *expr, int at) { return expr->instrs[at].op == OP_CONSTANT; }

/* Whether the expression ends in a ReLU, perhaps with an upper bound. */
static bool rectifies(const Expr *expr) {
    for (int at = expr->count - 1; at >= 0;) {
        const Instr *instr = &expr->instrs[at];
        if (instr->op != OP_MAX && instr->op != OP_MIN) return false;
        int bound = is_constant(expr, instr->arg[1]);
        if (instr->op == OP_MAX)
            return is_constant(expr, instr->arg[bound]) && expr->instrs[instr->arg[bound]].imm.f == 0;
        at = instr->arg[!bound];
    }
    return false;
}

static bool has_residual(const Node *x) {
    for (int i = x->n_core + (x->prim == PRIM_MAP); i < x->n_in; i++)
        if (!x->in[i]->constant && same_shape(&x->in[i]->shape, &x->shape)) return true;
    return false;
}

/* The operand whose zeros x mostly keeps, or NULL: a part of it, or what it pools or scales. */
static const Node *source_of_zeros(const Node *x) {
    if (is_view(x) || x->prim == PRIM_CONCAT) return x->in[x->n_in - 1];
    if (x->prim == PRIM_WINDOW && !x->expr.count) return x->in[0];
    bool is_product = x->prim == PRIM_MAP && x->n_in == 2 && x->expr.count == 3 && x->expr.instrs[2].op == OP_MUL;
    return is_product ? x->in[volume(&x->in[1]->shape) > volume(&x->in[0]->shape)] : NULL;
}

/* The share of x that is likely not to be zero. Trained networks tend to have less. A residual is seldom negative, so
 * it leaves fewer zeros, as pooling does. */
static double expected_density(const Node *x) {
    enum { FURTHEST = 8 };
    bool is_pooled = false;
    for (int i = 0; i < FURTHEST && source_of_zeros(x); i++, x = source_of_zeros(x))
        is_pooled |= x->prim == PRIM_WINDOW;
    if (!rectifies(&x->expr)) return 1;
    return is_pooled ? 0.8 : has_residual(x) ? 0.7 : 0.5;
}

/* Of the taps of a forward convolution, the share that miss the padding. */
static double share_inside(const Node *node) {
    double share = 1;
    for (int i = 0; node->prim == PRIM_CONV && node->conv.direction == CONV_FORWARD && i < node->shape.rank - 2; i++) {
        Taps taps = node->conv.taps[i];
        int64_t outputs = node->shape.dim[i + 1], inputs = node->in[0]->shape.dim[i + 1];
        double inside = 0;
        for (int64_t tap = 0; tap < taps.size; tap++) {
            int64_t first = tap * taps.dilation - taps.pad;
            inside += (double)(clamp64(ceil_div(inputs - first, taps.stride), 0, outputs) -
                               clamp64(ceil_div(-first, taps.stride), 0, outputs));
        }
        share *= inside / (double)taps.size / (double)outputs;
    }
    return share;
}

static bool run_pack(const Job *job) {
    const Panels *p = state_of(job->node);
    for (int64_t index = job->box->axis[0].lo; index < job->box->axis[0].hi; index++) {
        float *panel = floats_at(job->out, job->out->offset + index * p->size);
        int64_t weights = p->taps * p->depth * p->width;
        pack_panel(p, job->node->in[0], job->in, index, 1, panel);
        memset(panel + weights, 0, (p->size - weights) * sizeof *panel);
        p->kernels->fold(&(Reducing){OP_ADD, weights, 1, &panel[p->size - 1], {panel, 1, .dtype = SNUG_F32}});
    }
    return true;
}

static float total_of(const Panels *p, const Gemm *gemm) {
    enum { WIDEST_VECTOR = 16 };
    float columns[SPARSE_VECTORS * WIDEST_VECTOR], total;
    p->kernels->fold(&(Reducing){OP_ADD, gemm->depth, gemm->n, columns, {(float *)gemm->b, gemm->b_step, 1, SNUG_F32}});
    p->kernels->fold(&(Reducing){OP_ADD, gemm->n, 1, &total, {columns, 1, .dtype = SNUG_F32}});
    return total;
}

/* Zero times an infinity or NaN is NaN, so weights that have one skip nothing. Their total tells, which is the last
 * float of an f32 panel. */
static void multiply(const Panels *p, const PanelCall *call) {
    p->kernels->sparse_gemm(&call->gemm, !isfinite(p->narrow ? total_of(p, &call->gemm) : call->panel[p->size - 1]));
}

static double cycles(const Panels *p, int64_t rows, int64_t columns, int64_t depth) {
    enum { LATENCY = 4, PER_ROW = 22, PER_CALL = 60 };
    double vectors = (double)ceil_div(columns, p->kernels->lanes);
    double per_term = 1.06 * fmax((vectors + 1) / 2, LATENCY), filling = 2.2 * vectors * (double)depth;
    return (double)rows * (p->density * (double)depth * per_term + vectors + PER_ROW) + filling + PER_CALL;
}

const char *offer_sparse_pack(const Problem *problem, Panels *p, Proposal *proposal) {
    enum { USUAL_VECTORS = 8, LONGEST_SUM = 16384, THIN_ROWS = 2 };
    static const PanelKernel kernel = {multiply, cycles, SPARSE_ROWS, THIN_ROWS};
    if (p->taps * p->depth > LONGEST_SUM) return "has sums too long to add up in parts of 64";

    int64_t lanes = p->kernels->lanes, vectors = ceil_div(p->columns, lanes);
    int64_t most = vectors > 2 * SPARSE_VECTORS ? USUAL_VECTORS : SPARSE_VECTORS;
    offer_pack(p, ceil_div(vectors, ceil_div(vectors, most)) * lanes, proposal);
    replace_pack(p, p->size + SNUG_ALIGNMENT / (int64_t)sizeof(float), run_pack, p, proposal);
    int64_t fitting = problem->cpu->machine.nearest_cache * 5 / 6 / bytes_of(SNUG_F32, p->width);
    proposal->pack.variant = WITH_TOTAL;
    p->kernel = &kernel;
    p->call_depth = min64(round_down(fitting, lanes), SPARSE_DEPTH);
    p->density = expected_density(problem->node->in[0]) * share_inside(problem->node);
    if (volume(&problem->node->shape) <= THIN_ROWS * last_extent(problem->node))
        proposal->unread_weights = (1 - p->density) / 2;
    return NULL;
}
