/* After fuse(), attention is three steps however it was spelled: a product whose epilogue scales and masks, a softmax,
 * and another product. They become one, which never holds all the scores. */
#include <math.h>

#include "passes/match.h"
#include "passes/passes.h"

/* If all that the expression does is to multiply or divide by a moderate number, multiplies `scale` by that. */
static bool take_scale(const Expr *expr, float *scale) {
    if (expr->count != 3 || expr->instrs[2].dtype != SNUG_F32) return false;
    const Instr *last = &expr->instrs[2], *a = &expr->instrs[last->arg[0]], *b = &expr->instrs[last->arg[1]];
    if (arity(last->op) != 2 || (a->op == OP_CONSTANT) == (b->op == OP_CONSTANT)) return false;
    double factor = (a->op == OP_CONSTANT ? a : b)->imm.f;
    if (last->op == OP_DIV && b->op == OP_CONSTANT)
        factor = 1 / factor;
    else if (last->op != OP_MUL)
        return false;
    if (!(fabs(factor) > 0x1p-16 && fabs(factor) < 0x1p16)) return false;
    *scale *= (float)factor;
    return true;
}

static Value unscaled(Graph *g, Value x, float *scale) {
    Value map = x->prim == PRIM_TRANSPOSE ? x->in[0] : x;
    if (map->prim != PRIM_MAP || map->n_in != 1 || !same_extents(map, map->in[0]) || !take_scale(&map->expr, scale))
        return x;
    return map == x ? map->in[0] : same_view(g, x, map->in[0]);
}

/* Weights that are only rounded to 16 bits on their way to the second product keep their precision instead. */
static bool only_rounds(const Expr *expr) {
    for (int at = 0; at < expr->count; at++) {
        Instr instr = expr->instrs[at];
        if ((instr.op != OP_RESULT && instr.op != OP_CAST) || !is_float(instr.dtype) || dtypes[instr.dtype].bits < 16)
            return false;
    }
    return true;
}

static bool is_float_product(const Node *x) {
    return x->prim == PRIM_MATMUL && is_float(x->in[0]->dtype) && x->in[0]->dtype == x->in[1]->dtype &&
           !is_rare(x->in[0]->dtype);
}

static bool is_attention(const Node *product) {
    if (!is_float_product(product) || product->constant || !volume(&product->shape)) return false;
    const Node *weights = product->in[0];
    if (weights->prim != PRIM_NORM || weights->norm.kind != NORM_SOFTMAX || weights->uses > 1 ||
        !only_rounds(&weights->expr) || weights->constant)
        return false;
    const Node *scores = weights->in[0];
    return is_float_product(scores) && scores->uses == 1 && scores->n_in + product->n_in <= MAX_OPERANDS &&
           volume(&scores->in[1]->shape) && scores->shape.dim[scores->shape.rank - 2] >= FEWEST_QUERIES;
}

/* Appends the operands of a product's epilogue to the node's inputs, and returns the epilogue that reads them there. */
static Expr adopt_epilogue(Graph *g, Node *node, const Node *product) {
    Instr *instrs = pool_copy(g->pool, product->expr.instrs, product->expr.count, sizeof *instrs);
    for (int at = 0; at < product->expr.count; at++)
        if (instrs[at].op == OP_LOAD) instrs[at].imm.i += node->n_in - product->n_core;
    for (int i = product->n_core; i < product->n_in; i++) node->in[node->n_in++] = product->in[i];
    return (Expr){product->expr.count, instrs};
}

static Value join_steps(Graph *g, const Node *product) {
    const Node *weights = product->in[0], *scores = weights->in[0];
    int last = product->shape.rank - 1;
    Value in[MAX_OPERANDS];
    Node node = {
        PRIM_ATTENTION,
        product->dtype,
        product->shape,
        .in = in,
        .n_in = SCORE_OPERANDS,
        .attention = {last - 1, 1, weights->norm.guard},
        .origin = joined_origins(g->pool, joined_origins(g->pool, scores->origin, weights->origin), product->origin)};
    in[QUERIES] = unscaled(g, scores->in[0], &node.attention.scale);
    in[KEYS] = move_axis(g, unscaled(g, scores->in[1], &node.attention.scale), last, last - 1);
    in[VALUES] = product->in[1];
    for (int i = QUERIES; i <= VALUES; i++) in[i] = cast(g, in[i], SNUG_F32);
    if (!take_scale(&scores->expr, &node.attention.scale)) node.attention.scores = adopt_epilogue(g, &node, scores);
    node.n_core = node.n_in;
    node.expr = adopt_epilogue(g, &node, product);
    return add_node(g, node);
}

/* The heads are usually joined again afterwards, for which they are best stored side by side. */
static Value store_transposed(Graph *g, const Node *view) {
    Node node = *view->in[0];
    int last = node.shape.rank - 1;
    if (node.prim != PRIM_ATTENTION || node.uses > 1 || view->order->dim[last] != last) return KEEP;
    Value in[MAX_OPERANDS];
    for (int i = 0; i < node.n_in; i++) in[i] = transpose(g, node.in[i], *view->order);
    node.in = in;
    node.shape = view->shape;
    node.attention.axis = (int)inverse_order(view->order).dim[node.attention.axis];
    return add_node(g, node);
}

static Value find_attention(Graph *g, Value node, void *context) {
    (void)context;
    if (node->prim == PRIM_TRANSPOSE) return store_transposed(g, node);
    return is_attention(node) ? join_steps(g, node) : KEEP;
}

void fuse_attention(Graph *g) { rewrite(g, find_attention, NULL); }
