/* Folds of one axis, which is what simplify() leaves, and the first few positions of a sort along one. */
#include "backend/elementwise.h"
#include "backend/walk.h"

typedef struct {
    Epilogue epilogue;
    int axis;
    int64_t terms;
    int ranks; /* 0 for a fold that gives values */
} Reduction;

static Cost cost(const Node *node, const Box *box) {
    enum { PER_LINE = 30 };
    const Reduction *r = state_of(node);
    Workspace workspace = {0};
    take_registers(&r->epilogue, &workspace);
    double lines = (double)(r->axis == box->rank - 1 ? box_volume(box) : rows_of(box));
    double vectors = (double)box_volume(box) * (double)r->terms / r->epilogue.kernels->lanes;
    double per_vector = r->ranks ? 3 : 1.5 * (double)min64(node->n_core, 2);
    return (Cost){CYCLE * (PER_LINE * lines + per_vector * vectors) + tail_seconds(&r->epilogue, box), workspace.bytes};
}

static bool inputs_are_dense(const Job *job, int axis) {
    return job->in[0].strides[axis] == 1 && (job->node->n_core == 1 || job->in[SUM_FACTORS].strides[axis] == 1);
}

static void fold_line(const Node *node, const Matrix *in, const Matrix *out, int64_t columns) {
    static const Opcode ops[] = {
        [FOLD_SUM] = OP_ADD, [FOLD_PRODUCT] = OP_MUL, [FOLD_MAX] = OP_MAX, [FOLD_MIN] = OP_MIN};
    const Reduction *r = state_of(node);
    const Kernels *kernels = r->epilogue.kernels;
    if (r->ranks)
        kernels->rank(&(Ranking){*in, *out, r->terms, columns, r->ranks,
                                 .falls = node->prim == PRIM_REDUCE || node->along.fold == FOLD_MAX,
                                 .nan_leads = node->prim == PRIM_REDUCE});
    else
        kernels->fold(&(Reducing){ops[node->reduce.fold], r->terms, columns, out->data, *in, in[SUM_FACTORS],
                                  in[SUM_CENTRES], in[SUM_SCALES], node->reduce.ceiling, node->reduce.squares});
}

static bool run(const Job *job) {
    const Reduction *r = state_of(job->node);
    int n_core = job->node->n_core;
    Tensor tensors[SUM_SCALES + 2];
    for (int i = 0; i <= n_core; i++) tensors[i] = i < n_core ? job->in[i] : *job->out;
    Box rest = *job->box;
    rest.axis[r->axis].hi = 1;
    int across = n_core > SUM_CENTRES ? rest.rank - 1 : innermost_long_axis(&rest);
    bool has_line = (job->out->strides[across] == 1 && inputs_are_dense(job, across)) ||
                    ((job->out->strides[across] == 1 || r->ranks) && inputs_are_dense(job, r->axis));
    int64_t columns = has_line ? take_line(&rest, across, tensors, n_core + 1) : 1;
    Shape at = box_start(&rest);
    Matrix in[SUM_SCALES + 1] = {0}, out;
    do {
        for (int i = 0; i <= n_core; i++) {
            const Tensor *t = &tensors[i];
            *(i < n_core ? &in[i] : &out) =
                (Matrix){element_at(t, &at), t->strides[r->axis], t->strides[across], t->dtype};
        }
        fold_line(job->node, in, &out, columns);
    } while (next_index(&rest, &at));
    run_tail(&r->epilogue, job, job->box, job->scratch);
    return true;
}

static const char *offer_reduction(const Problem *problem, int axis, int ranks, Proposal *proposal) {
    const Node *node = problem->node, *x = node->in[0];
    if (ranks && ((x->dtype != SNUG_F32 && x->dtype != SNUG_S32) || x->shape.dim[axis] > INT32_MAX / 2))
        return "ranks another type than f32 or s32, or too many elements";
    Reduction *r = NEW(problem->pool, Reduction, 1);
    *r = (Reduction){.axis = axis, .terms = x->shape.dim[axis], .ranks = ranks};
    Shape grain = row_grain(node, problem->cpu->kernels->lanes);
    if (ranks > 1) grain.dim[axis] = ranks;
    set_offer(proposal, grain, cost, run, r);
    proposal->dense_inputs = (1U << node->n_core) - 1;
    return plan_epilogue(problem, false, &r->epilogue);
}

static const char *propose_fold(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    Dtype dtype = node->in[0]->dtype;
    if (__builtin_popcount(node->reduce.axes) != 1) return "is not along one axis";
    if (!has_vector_arithmetic(dtype) && !is_half_float(dtype)) return "has a type with no kernel";
    return offer_reduction(problem, __builtin_ctz(node->reduce.axes), node->reduce.fold == FOLD_ARGMAX, proposal);
}

static const char *propose_leaders(const Problem *problem, Proposal *proposal) {
    int axis = problem->node->along.axis;
    int64_t ranks = problem->node->shape.dim[axis];
    return ranks > MOST_RANKS ? "wants too many positions" : offer_reduction(problem, axis, (int)ranks, proposal);
}

const Solver reduce_solver = {"reduce", PRIM_REDUCE, .variants = 1, .propose = propose_fold};
const Solver leaders_solver = {"leaders", PRIM_ARGSORT, .variants = 1, .propose = propose_leaders};
