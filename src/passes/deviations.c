/* Variances, and the gradients of a norm's or an activation's parameters, are sums over pixels of products in which one
 * factor is a tensor's deviation from a centre. The sum can work that out itself, so that neither is stored. */
#include <math.h>

#include "passes/match.h"
#include "passes/passes.h"

/* The same as peel(), unless x is a part of `whole` that is stored anyway, for other readers. */
static Value peel_own(Value *x, const Node *whole, Opcode op) {
    return *x == whole || (*x)->uses == 1 ? peel(x, op) : NULL;
}

/* The sum of d * factors, if d is min(x - centres, ceiling) * row_scales, with the first two not both missing. */
static Value as_deviations(Graph *g, Node sum, Value d, Value factors) {
    Value x = d;
    sum.reduce.squares = d == factors;
    if (d->uses != 1 + sum.reduce.squares || !same_extents(d, factors)) return KEEP;
    Value row_scales = peel(&x, OP_MUL), cap = peel_own(&x, d, OP_MIN), centres = peel_own(&x, d, OP_SUB);
    Number ceiling = {.f = INFINITY};
    if ((!cap && !centres) || (cap && !is_scalar(cap, &ceiling)) || isnan(ceiling.f) ||
        (row_scales && last_extent(row_scales) > 1) || !has_dense_rows(x) || !has_dense_rows(factors))
        return KEEP;
    sum.in = (Value[]){x, sum.reduce.squares ? x : factors, centres ? centres : scalar_beside(g, x, 0),
                       row_scales ? row_scales : scalar_beside(g, x, 1)};
    narrow_both(g, sum.in);
    sum.n_in = sum.n_core = SUM_SCALES + 1;
    sum.reduce.ceiling = (float)ceiling.f;
    return add_node(g, sum);
}

static Value absorb_deviation(Graph *g, Value sum, void *context) {
    (void)context;
    if (sum->prim != PRIM_REDUCE || sum->reduce.fold != FOLD_SUM || sum->dtype != SNUG_F32 || last_extent(sum) == 1)
        return KEEP;
    const Node *product = sum->in[0];
    if (!is_op(product, OP_MUL) || product->uses > 1) return KEEP;
    Value found = as_deviations(g, *sum, product->in[0], product->in[1]);
    return found ? found : as_deviations(g, *sum, product->in[1], product->in[0]);
}

void absorb_deviations(Graph *g) { rewrite(g, absorb_deviation, NULL); }
