/* Finds the norms that an exporter spelled out in primitives. */
#include <math.h>

#include "passes/match.h"
#include "passes/passes.h"

/* The x of mean(x) along the last axis. */
static Value averaged(const Node *mean) {
    if (!is_op(mean, OP_MUL) && !is_op(mean, OP_DIV)) return NULL;
    const Node *sum = mean->in[0];
    if (sum->prim != PRIM_REDUCE || sum->reduce.fold != FOLD_SUM || sum->reduce.axes != 1U << (sum->shape.rank - 1))
        return NULL;
    double count = (double)last_extent(sum->in[0]);
    return beside(mean, OP_MUL, 1 / count) == sum || beside(mean, OP_DIV, count) == sum ? sum->in[0] : NULL;
}

static bool is_square_of(const Node *square, const Node *x) {
    return square && square->n_in == 2 && square->in[0] == x &&
           (is_op(square, OP_MUL) ? square->in[1] == x : is_op(square, OP_POW) && equals(square->in[1], 2));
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

static Value find_norm(Graph *g, Value node, void *context) {
    (void)context;
    if (node->dtype != SNUG_F32) return KEEP;
    Value found = KEEP;
    if (is_op(node, OP_SELECT)) found = as_guarded_softmax(g, node);
    if (is_op(node, OP_DIV)) found = as_norm(g, node->in[0], under_root(node->in[1], OP_DIV));
    for (int i = 0; i < 2 && !found && is_op(node, OP_MUL); i++)
        found = as_norm(g, node->in[i], under_root(node->in[1 - i], OP_MUL));
    return found && same_extents(found, node) ? found : KEEP;
}

void find_norms(Graph *g) { rewrite(g, find_norm, NULL); }
