/* Finds the norms, and their gradients, that an exporter or an op spelled out in primitives. */
#include <math.h>

#include "passes/match.h"
#include "passes/passes.h"

static bool sums_rows(const Node *x) {
    return x->prim == PRIM_REDUCE && x->reduce.fold == FOLD_SUM && x->reduce.axes == 1U << (x->shape.rank - 1);
}

/* The x of mean(x) along the last axis. */
static Value averaged(const Node *mean) {
    if ((!is_op(mean, OP_MUL) && !is_op(mean, OP_DIV)) || !sums_rows(mean->in[0])) return NULL;
    const Node *sum = mean->in[0];
    double count = (double)last_extent(sum->in[0]);
    return beside(mean, OP_MUL, 1 / count) == sum || beside(mean, OP_DIV, count) == sum ? sum->in[0] : NULL;
}

static bool is_product_of(const Node *x, const Node *a, const Node *b) {
    return x && is_op(x, OP_MUL) && ((x->in[0] == a && x->in[1] == b) || (x->in[0] == b && x->in[1] == a));
}

static bool is_square_of(const Node *square, const Node *x) {
    return is_product_of(square, x, x) ||
           (square && is_op(square, OP_POW) && square->in[0] == x && equals(square->in[1], 2));
}

/* The y of 1 / sqrt y or, in a quotient, of sqrt y. */
static const Node *under_root(const Node *factor, Opcode op) {
    if (op == OP_MUL && is_op(factor, OP_POW) && equals(factor->in[1], -0.5)) return factor->in[0];
    if (op == OP_MUL && !(is_op(factor, OP_DIV) && equals(factor->in[0], 1))) return NULL;
    const Node *root = op == OP_MUL ? factor->in[1] : factor;
    return is_op(root, OP_SQRT) ? root->in[0] : NULL;
}

/* x / sqrt(mean(x^2) + epsilon) is an RMS norm, and a layer norm if x was centred. */
static Value as_norm(Graph *g, Value x, const Node *variance) {
    for (int i = 0; i < 2 && variance && is_op(variance, OP_ADD); i++) {
        Number epsilon;
        if (!is_scalar(variance->in[i], &epsilon) || !is_square_of(averaged(variance->in[1 - i]), x)) continue;
        bool is_centred = is_op(x, OP_SUB) && averaged(x->in[1]) == x->in[0];
        return norm(g, is_centred ? NORM_LAYER : NORM_RMS, is_centred ? x->in[0] : x, (float)epsilon.f);
    }
    return KEEP;
}

static bool is_nan_test(const Node *test, const Node *x) {
    const Node *same = beside(test, OP_XOR, 1);
    return same && is_op(same, OP_EQUAL) && same->in[0] == x && same->in[1] == x;
}

/* PyTorch's attention replaces NaN weights by zeros. */
static Value as_guarded_softmax(Graph *g, const Node *select) {
    const Node *weights = select->in[2];
    if (weights->prim != PRIM_NORM || weights->norm.kind != NORM_SOFTMAX || !equals(select->in[1], 0) ||
        !is_nan_test(select->in[0], weights))
        return KEEP;
    return guarded_softmax(g, weights->in[0], ZEROS_FOR_NAN);
}

static Value norm_gradient(Graph *g, NormKind kind, Value *in, int count) {
    if (g->is_for_gpu || !same_extents(in[NORM_DY], in[NORM_X])) return KEEP;
    narrow_both(g, in);
    return add_node(g, (Node){PRIM_NORM_GRADIENT, SNUG_F32, in[NORM_X]->shape, .in = in, .n_in = count, .n_core = count,
                              .norm = {kind}});
}

/* Of y (dy - sum(dy y)). */
static Value as_softmax_gradient(Graph *g, Value y, Value dy) {
    const Node *sum = peel(&dy, OP_SUB);
    bool matches = sum && sums_rows(sum) && is_product_of(sum->in[0], dy, y);
    return matches ? norm_gradient(g, NORM_SOFTMAX, (Value[]){dy, y}, 2) : KEEP;
}

/* Of (dy - mean(dy) - u mean(dy u)) scale, where u = (x - centre) scale, and dy may have a factor gamma. */
static Value as_layer_norm_gradient(Graph *g, Value dy, Value scale) {
    Value u = peel(&dy, OP_SUB), offset = peel(&dy, OP_SUB);
    Value slope = offset ? peel(&u, OP_MUL) : NULL, x = u;
    if (!slope || averaged(offset) != dy || !is_product_of(averaged(slope), dy, u) || peel(&x, OP_MUL) != scale)
        return KEEP;
    Value centre = peel(&x, OP_SUB);
    if (!centre || last_extent(centre) > 1 || last_extent(scale) > 1) return KEEP;
    Value gamma = is_op(dy, OP_MUL) && last_extent(dy->in[1]) == last_extent(x) ? peel(&dy, OP_MUL) : NULL;
    return norm_gradient(g, NORM_LAYER, (Value[]){dy, x, centre, scale, gamma}, gamma ? NORM_GAMMA + 1 : NORM_GAMMA);
}

static Value as_product_form(Graph *g, Value a, Value b) {
    Value found = as_norm(g, a, under_root(b, OP_MUL));
    if (!found) found = as_softmax_gradient(g, a, b);
    return found ? found : as_layer_norm_gradient(g, a, b);
}

static Value find_norm(Graph *g, Value node, void *context) {
    (void)context;
    if (node->dtype != SNUG_F32) return KEEP;
    Value found = KEEP;
    if (is_op(node, OP_SELECT)) found = as_guarded_softmax(g, node);
    if (is_op(node, OP_DIV)) found = as_norm(g, node->in[0], under_root(node->in[1], OP_DIV));
    for (int i = 0; i < 2 && !found && is_op(node, OP_MUL); i++)
        found = as_product_form(g, node->in[i], node->in[1 - i]);
    return found && same_extents(found, node) ? found : KEEP;
}

void find_norms(Graph *g) { rewrite(g, find_norm, NULL); }
