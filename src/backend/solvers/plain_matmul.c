/* Products without packing: of f64, s32 or s64, and of f32 matrices so small that a GEMM's start outweighs them. */
#include "backend/elementwise.h"
#include "backend/walk.h"

static Cost cost(const Node *node, const Box *box) {
    enum { ROWS = 4, PER_TILE = 20 };
    const Epilogue *epilogue = state_of(node);
    Workspace workspace = {0};
    take_registers(epilogue, &workspace);
    int64_t rows = length(box->axis[box->rank - 2]);
    int64_t vectors = ceil_div(bytes_of(node->in[0]->dtype, length(columns_of(box))), 4 * epilogue->kernels->lanes);
    double tiles = (double)rows_of(box) / (double)rows * (double)(ceil_div(rows, ROWS) * vectors);
    return (Cost){CYCLE * tiles * (double)(PER_TILE + ROWS * last_extent(node->in[0])) + tail_seconds(epilogue, box),
                  workspace.bytes};
}

/* `summed` is the axis that is read from its start, if there is one. */
static Matrix matrix_at(const Tensor *t, Shape at, int summed) {
    if (summed >= 0) at.dim[summed] = 0;
    return (Matrix){element_at(t, &at), t->strides[at.rank - 2], t->strides[at.rank - 1], t->dtype};
}

static bool run(const Job *job) {
    const Epilogue *epilogue = state_of(job->node);
    const Tensor *a = &job->in[0], *b = &job->in[1], *c = job->out;
    Box rest = *job->box;
    int last = rest.rank - 1;
    Products p = {
        .m = length(rest.axis[last - 1]), .n = length(rest.axis[last]), .depth = last_extent(job->node->in[0])};
    for (int axis = last - 1; axis <= last; axis++) rest.axis[axis].hi = rest.axis[axis].lo + 1;
    int batch = innermost_long_axis(&rest);
    p.count = take_line(&rest, batch, (Tensor[]){*a, *b, *c}, 3);
    p.a_step = a->strides[batch], p.b_step = b->strides[batch], p.c_step = c->strides[batch];
    Shape at = box_start(&rest);
    do {
        p.a = matrix_at(a, at, last), p.b = matrix_at(b, at, last - 1), p.c = matrix_at(c, at, -1);
        epilogue->kernels->products(&p);
    } while (next_index(&rest, &at));
    run_tail(epilogue, job, job->box, job->scratch);
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { TINY = 16 };
    const Node *node = problem->node;
    Dtype dtype = core_dtype(node);
    if (node->in[0]->dtype != dtype || node->in[1]->dtype != dtype || !has_vector_arithmetic(dtype))
        return "is not in f32, f64, s32 or s64 throughout";
    int64_t rows = node->shape.dim[node->shape.rank - 2];
    if (dtype == SNUG_F32 && max64(rows, max64(last_extent(node), last_extent(node->in[0]))) > TINY)
        return "is not of tiny matrices";
    Epilogue *epilogue = NEW(problem->pool, Epilogue, 1);
    set_offer(proposal, row_grain(node, problem->cpu->kernels->lanes), cost, run, epilogue);
    proposal->dense_inputs = 1U << 1;
    return plan_epilogue(problem, false, epilogue);
}

const Solver plain_matmul_solver = {"plain", PRIM_MATMUL, .variants = 1, .propose = propose};
