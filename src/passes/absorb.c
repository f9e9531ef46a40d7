/* Lets a fold do a trivial map itself, which saves storing the map's result. It runs after fuse(), on those that
 * nothing else took in. */
#include "passes/match.h"
#include "passes/passes.h"

/* Whether x is a map that only applies `op` to its inputs, for one reader. */
static bool is_lone(const Node *x, Opcode op) {
    return is_op(x, op) && x->uses == 1 && x->n_in > 0 && x->expr.count == x->n_in + 1;
}

/* The f16 or bf16 that x widens, or NULL. */
static Value halves_under(const Node *x) {
    if (!is_lone(x, OP_CAST) || x->dtype != SNUG_F32 || !has_dense_rows(x->in[0])) return NULL;
    return is_half_float(x->in[0]->dtype) ? x->in[0] : NULL;
}

/* The step with other inputs of its own, and the same epilogue. */
static Value with_core(Graph *g, Node step, const Value *core, int count) {
    Value in[MAX_OPERANDS];
    int shift = count - step.n_core;
    if (step.n_in + shift >= MAX_OPERANDS) return KEEP;
    for (int i = 0; i < step.n_in + shift; i++) in[i] = i < count ? core[i] : step.in[i - shift];
    Instr *instrs = pool_copy(g->pool, step.expr.instrs, step.expr.count, sizeof *instrs);
    for (int at = 0; at < step.expr.count; at++) instrs[at].imm.i += instrs[at].op == OP_LOAD ? shift : 0;
    step.expr.instrs = instrs;
    step.in = in;
    step.n_in += shift;
    step.n_core = count;
    return add_node(g, step);
}

/* A sum of a * b, if vectors can be loaded from both. */
static Value sum_of_products(Graph *g, Node sum, Value a, Value b) {
    if (volume(&a->shape) < volume(&b->shape)) SWAP(a, b);
    Shape joint = broadcast_shapes(g, &a->shape, &b->shape);
    bool suits = a->dtype == SNUG_F32 && b->dtype == SNUG_F32 && same_shape(&joint, &a->shape) && last_extent(a) > 1 &&
                 last_extent(a) == last_extent(b) && has_dense_rows(a) && has_dense_rows(b);
    return suits ? with_core(g, sum, (Value[]){a, b}, 2) : KEEP;
}

static Value absorb_into_reduction(Graph *g, const Node *node) {
    Value x = node->in[0], halves = halves_under(x);
    if (node->reduce.fold == FOLD_ARGMAX || node->n_core > 1) return KEEP;
    if (halves) return with_core(g, *node, &halves, 1);
    if (node->reduce.fold != FOLD_SUM || !is_lone(x, OP_MUL)) return KEEP;
    return sum_of_products(g, *node, x->in[0], x->in[x->n_in - 1]);
}

/* With one column, a GEMM would use one lane. */
static Value as_dot_products(Graph *g, const Node *product) {
    int last = product->shape.rank - 1;
    if (last < 1 || product->shape.dim[last] != 1 || product->n_core != 2) return KEEP;
    Node sum = *product;
    sum.prim = PRIM_REDUCE;
    sum.reduce.fold = FOLD_SUM;
    sum.reduce.axes = 1U << last;
    return sum_of_products(g, sum, product->in[0], move_axis(g, product->in[1], last, last - 1));
}

/* A maximum is one of its inputs, so it needs no wider type. */
static Value as_narrow_pool(Graph *g, const Node *narrowing) {
    if (!is_op(narrowing, OP_CAST) || narrowing->expr.count != 2 || narrowing->n_in != 1) return KEEP;
    Node pool = *narrowing->in[0];
    if (pool.prim != PRIM_WINDOW || pool.window.fold != FOLD_MAX || pool.expr.count || pool.uses > 1) return KEEP;
    Value halves = halves_under(pool.in[0]);
    pool.dtype = narrowing->dtype;
    return halves && halves->dtype == pool.dtype ? with_core(g, pool, &halves, 1) : KEEP;
}

/* A pool would copy an input whose channels lie apart. A map before it can write them together in the first place. */
static Value as_pool_of_dense_rows(Graph *g, const Node *pool) {
    const Node *view = pool->in[0];
    if (g->is_for_gpu || view->prim != PRIM_TRANSPOSE || view->uses > 1 || has_dense_rows(view)) return KEEP;
    Node map = *view->in[0];
    if (map.prim != PRIM_MAP || map.uses > 1 || !map.n_in) return KEEP;
    map.shape = view->shape;
    map.in = pool_copy(g->pool, map.in, map.n_in, sizeof(Value));
    for (int i = 0; i < map.n_in; i++) map.in[i] = transpose(g, map.in[i], *view->order);
    return with_core(g, *pool, (Value[]){add_node(g, map)}, 1);
}

/* Short rows have a kernel of their own, for f32. */
static Value as_narrow_norm(Graph *g, const Node *norm) {
    enum { SHORT = 64 };
    Value halves = halves_under(norm->in[0]);
    return halves && last_extent(norm) > SHORT ? with_core(g, *norm, &halves, 1) : KEEP;
}

static Value absorb(Graph *g, Value node, void *context) {
    (void)context;
    switch (node->prim) {
    case PRIM_REDUCE: return absorb_into_reduction(g, node);
    case PRIM_WINDOW: return as_pool_of_dense_rows(g, node);
    case PRIM_NORM: return as_narrow_norm(g, node);
    case PRIM_MATMUL: return as_dot_products(g, node);
    case PRIM_MAP: return as_narrow_pool(g, node);
    default: return KEEP;
    }
}

void absorb_maps(Graph *g) { rewrite(g, absorb, NULL); }
