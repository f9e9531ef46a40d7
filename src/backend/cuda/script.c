#include "backend/cuda/script.h"

extern const Solver cuda_map_solver, cuda_gather_solver, cuda_resample_solver, cuda_reduce_solver, cuda_pool_solver,
    cuda_norm_solver, cuda_scatter_solver, cuda_cumsum_solver, cuda_argsort_solver, cuda_matmul_solver,
    cuda_conv_solver, tensor_matmul_solver, tensor_conv_solver, transposing_conv_solver, cublaslt_solver, cudnn_solver;

/* The libraries come last, so that they are loaded only if they may win. */
const Solver *const gpu_solvers[] = {
    &cuda_map_solver,
    &cuda_gather_solver,
    &cuda_resample_solver,
    &cuda_reduce_solver,
    &cuda_pool_solver,
    &cuda_norm_solver,
    &cuda_scatter_solver,
    &cuda_cumsum_solver,
    &cuda_argsort_solver,
    &cuda_matmul_solver,
    &cuda_conv_solver,
    &tensor_matmul_solver,
    &tensor_conv_solver,
    &transposing_conv_solver,
    &cublaslt_solver,
    &cudnn_solver,
    NULL,
};

/* ---- Operands ---- */

static Shape strides_in_order(const Shape *shape, const Shape *order) {
    Shape stored = permuted(shape, order), dense = dense_strides(&stored), undo = inverse_order(order);
    return permuted(&dense, &undo);
}

static void set_strides(Operand *x, Shape strides) {
    x->strides = strides;
    for (int axis = 0; axis < strides.rank; axis++) x->strides.dim[axis] *= x->shape.dim[axis] > 1;
}

/* `offset` counts elements from the start of a buffer. */
static Operand operand_of(const Node *x, int source, int64_t offset) {
    int64_t bits = offset * dtypes[x->dtype].bits, bytes = bits / 8 | WIDEST_ACCESS;
    Operand operand = {{source}, x->dtype, x->shape, .alignment = bytes & -bytes, bits % 8, x->constant};
    set_strides(&operand, x->strides);
    return operand;
}

/* A part of a concatenation gets its strides from that, and a constant input is read from a dense copy. */
static Operand drafted_operand(const Node *x, int source) {
    int64_t offset = 0;
    const Node *root = x;
    for (; is_view(root); root = root->in[0]) offset += view_offset(root);
    Operand operand = operand_of(x, source, offset);
    operand.may_move = root->is_part || (root->constant && !is_dense(&root->shape, &root->strides));
    return operand;
}

static Work work_of(const Node *node, const Place *places) {
    Work work = {.n_in = node->n_in, node->n_core, node->expr, core_dtype(node)};
    for (int i = 0; i <= node->n_in; i++) {
        const Node *x = i < node->n_in ? node->in[i] : node;
        *(i < node->n_in ? &work.in[i] : &work.out) =
            places ? operand_of(x, i, places[i].offset) : drafted_operand(x, i);
    }
    return work;
}

Operand take_scratch(Script *script, Dtype dtype, Shape shape, Shape order) {
    Operand part = {{SCRATCH, script->scratch_bytes}, dtype, shape, .alignment = WIDEST_ACCESS};
    set_strides(&part, strides_in_order(&shape, &order));
    int64_t bytes = round_up(bytes_of(dtype, volume(&shape)), SCRATCH_ALIGNMENT);
    script->scratch_bytes = checked_add(script->pool, script->scratch_bytes, bytes);
    return part;
}

bool is_in_order(const Operand *x, const Shape *order) {
    Shape shape = permuted(&x->shape, order), strides = permuted(&x->strides, order);
    return !x->may_move && x->alignment == WIDEST_ACCESS && is_dense(&shape, &strides);
}

void order_weights(Script *script, Shape order) {
    Operand *w = &script->work.in[WEIGHTS];
    if (!script->is_draft || !w->is_constant || is_in_order(w, &order)) return;
    script->weight_order = order;
    set_strides(w, strides_in_order(&w->shape, &order));
    w->alignment = WIDEST_ACCESS;
    w->may_move = false;
}

/* ---- Writing ---- */

int64_t decide(Script *script, int64_t choice) {
    if (!script->is_draft) return script->decisions[script->n_decisions++];
    APPEND(script->pool, script->decisions, script->n_decisions, choice);
    return choice;
}

static double bytes_in(const Operand *x) {
    return (double)bytes_of(x->dtype, min64(volume(&x->shape), span_of(&x->shape, &x->strides)));
}

void add_seconds(Script *script, const Work *work, double arithmetic) {
    const double reachable = 0.85;
    double bytes = bytes_in(&work->out);
    for (int i = 0; i < work->n_in; i++) bytes += bytes_in(&work->in[i]);
    script->seconds += LAUNCH_SECONDS + overlapped(arithmetic, bytes / (reachable * script->device->bandwidth));
}

void add_launch(Script *script, const Work *work, Launch launch) {
    if (script->is_draft) return;
    for (int i = 0; i < work->n_in; i++) launch.addresses[launch.n_addresses++] = work->in[i].address;
    launch.addresses[launch.n_addresses++] = work->out.address;
    APPEND(script->pool, script->launches, script->n_launches, launch);
}

typedef struct {
    const Solver *solver;
    Cost cost;
    int64_t *decisions;
} Draft;

static Cost drafted_cost(const Node *node, const Box *box) {
    (void)box;
    return ((const Draft *)state_of(node))->cost;
}

/* The arena is less aligned than the scratch has to be. */
static int64_t with_slack(int64_t scratch) { return scratch ? scratch + SCRATCH_ALIGNMENT - SNUG_ALIGNMENT : 0; }

const char *offer_script(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    Script script = {problem->pool,    device_of(problem->gpu), node, problem->variant, work_of(node, NULL),
                     .is_draft = true, problem->to_beat};
    script.overwrites = UINT32_MAX << node->n_core;
    const char *why_not = volume(&node->shape) ? problem->solver->script(&script) : NULL;
    Draft draft = {problem->solver, {script.seconds, with_slack(script.scratch_bytes)}, script.decisions};
    set_offer(proposal, node->shape, drafted_cost, NULL, pool_copy(problem->pool, &draft, 1, sizeof draft));
    proposal->offer.overwrites = script.overwrites;
    proposal->takes_any_result = true;
    proposal->weight_order = script.weight_order;
    return why_not;
}

Script write_script(Pool *pool, const Device *device, const Fill *fill) {
    const Node *node = fill->node;
    const Draft *draft = state_of(node);
    Script script = {pool,
                     device,
                     node,
                     node->offer->variant,
                     work_of(node, fill->places),
                     .to_beat = INFINITY,
                     .decisions = draft->decisions};
    const char *why_not = draft->solver->script(&script);
    if (why_not || with_slack(script.scratch_bytes) > draft->cost.scratch)
        fail(pool, SNUG_INTERNAL, "solver %s went back on its offer for %s: the step %s", node->offer->name,
             node->origin ? node->origin : prim_name(node->prim), why_not ? why_not : "needs more scratch");
    for (int i = 0; i < script.n_launches; i++) script.launches[i].fill = fill;
    return script;
}
