/* Folds of one axis, which is what simplify() leaves. */
#include "backend/elementwise.h"
#include "backend/walk.h"

typedef struct {
    Epilogue epilogue;
    Opcode op;
    int axis;
    int64_t terms;
} Reduction;

static Cost cost(const Node *node, const Box *box) {
    enum { PER_LINE = 30 };
    const Reduction *r = state_of(node);
    Workspace workspace = {0};
    take_registers(&r->epilogue, &workspace);
    double lines = (double)(r->axis == box->rank - 1 ? box_volume(box) : rows_of(box));
    double vectors = (double)box_volume(box) * (double)r->terms / r->epilogue.kernels->lanes;
    return (Cost){CYCLE * (PER_LINE * lines + 1.5 * vectors) + tail_seconds(&r->epilogue, box), workspace.bytes};
}

static bool run(const Job *job) {
    const Reduction *r = state_of(job->node);
    const Tensor *x = job->in, *y = job->out;
    Box rest = *job->box;
    int across = rest.rank - 1;
    while (across > 0 && length(rest.axis[across]) == 1) across--;
    bool has_line = y->strides[across] == 1 && (x->strides[across] == 1 || x->strides[r->axis] == 1);
    int64_t columns = has_line ? take_line(&rest, across, (Tensor[]){*x, *y}, 2) : 1;
    Shape at = box_start(&rest);
    do {
        Matrix terms = {floats_at(x, offset_at(x, &at)), x->strides[r->axis], x->strides[across]};
        r->epilogue.kernels->fold(r->op, &terms, r->terms, columns, floats_at(y, offset_at(y, &at)));
    } while (next_index(&rest, &at));
    run_tail(&r->epilogue, job, job->box, job->scratch);
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    static const Opcode ops[] = {
        [FOLD_SUM] = OP_ADD, [FOLD_PRODUCT] = OP_MUL, [FOLD_MAX] = OP_MAX, [FOLD_MIN] = OP_MIN};
    const Node *node = problem->node;
    if (node->in[0]->dtype != SNUG_F32 || node->reduce.fold >= COUNT(ops) || __builtin_popcount(node->reduce.axes) != 1)
        return "is not a plain fold of f32 along one axis";
    Reduction *r = NEW(problem->pool, Reduction, 1);
    *r = (Reduction){.op = ops[node->reduce.fold],
                     .axis = 31 - __builtin_clz(node->reduce.axes),
                     .terms = volume(&node->in[0]->shape) / volume(&node->shape)};
    set_offer(proposal, row_grain(node, problem->cpu->kernels->lanes), cost, run, r);
    proposal->dense_inputs = 1;
    return plan_epilogue(problem, false, &r->epilogue);
}

const Solver reduce_solver = {"reduce", PRIM_REDUCE, .variants = 1, .propose = propose};
