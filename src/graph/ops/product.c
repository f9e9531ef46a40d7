/* Matrix products, and Einsum as a chain of them. */
#include <ctype.h>

#include "graph/ops/compose.h"

Value numpy_matmul(Graph *g, Value a, Value b) {
    Value y = matmul(g, rank_of(a) == 1 ? with_rank(g, a, 2) : a, rank_of(b) == 1 ? regroup(g, b, 1, 1, SHAPE(1)) : b);
    int last = rank_of(y) - 1;
    return drop_axes(g, y, (uint32_t)(rank_of(a) == 1) << (last - 1) | (uint32_t)(rank_of(b) == 1) << last);
}

static Value factor(Graph *g, const Call *call, int index, const char *flag) {
    Value x = call->in[index];
    return attr_int(call, flag) && rank_of(x) > 1 ? swap_last_axes(g, x) : x;
}

static Value product_of(Graph *g, Value a, Value b) {
    check_same_type(g, a, b);
    return cast(g, numpy_matmul(g, a, b), a->dtype);
}

static Value add_within(Graph *g, Value y, Value bias) {
    if (bias) check_broadcasts_to(g, bias, y);
    return add_optional(g, y, bias);
}

static Value matrix_product(Graph *g, const Call *call) {
    return add_within(g, product_of(g, factor(g, call, 0, "transpose_a"), factor(g, call, 1, "transpose_b")),
                      call->in[2]);
}

static Value gemm(Graph *g, const Call *call) {
    if (call->op->opset < 29) require_rank(g, call->in[0], 2, "a");
    require_rank(g, call->in[1], 2, "b");
    Value y = product_of(g, factor(g, call, 0, "transA"), factor(g, call, 1, "transB")), c = call->in[2];
    double alpha = attr_float(call, "alpha"), beta = attr_float(call, "beta");
    if (!is_float(y->dtype) && (alpha != floor(alpha) || beta != floor(beta)))
        fail(g->pool, SNUG_UNSUPPORTED, "with integers, alpha and beta must be whole");
    return add_within(g, times(g, y, alpha), c && beta != 0 ? times(g, c, beta) : NULL);
}

/* Every token meets every expert, which costs less than copying a matrix for each choice. */
static Value grouped_product(Graph *g, const Call *call) {
    Value tokens = call->in[0], experts = call->in[2];
    require_rank(g, tokens, 2, "the tensor of tokens");
    require_rank(g, call->in[1], 3, "the tensor of weights");
    require_rank(g, experts, 2, "the tensor of groups");
    Value all = move_axis(g, matmul(g, tokens, factor(g, call, 1, "transB")), 0, 1);
    return gather(g, add_within(g, all, call->in[3]), regroup(g, experts, 2, 2, SHAPE(1)), 1);
}

/* ---- Einsum. The axes under an ellipsis get the labels 1, 2 and so on, counted from the right. ---- */

typedef struct {
    Value x;
    char labels[MAX_RANK + 1];
} Term;

static void add_label(Graph *g, Term *term, char label) {
    size_t count = strlen(term->labels);
    REQUIRE(g, count < MAX_RANK, "a term of the equation has more than %d axes", MAX_RANK);
    term->labels[count] = label;
}

static int count_letters(const char *text, size_t size) {
    int letters = 0;
    for (size_t i = 0; i < size; i++) letters += isalpha((unsigned char)text[i]) != 0;
    return letters;
}

static Term parse_term(Graph *g, const char *text, size_t size, int ellipsis_rank) {
    Term term = {0};
    for (size_t i = 0; i < size; i++) {
        bool is_ellipsis = !strncmp(text + i, "...", 3);
        REQUIRE(g, is_ellipsis || text[i] == ' ' || count_letters(text + i, 1), "the equation cannot contain '%c'",
                text[i]);
        for (int axis = ellipsis_rank; is_ellipsis && axis > 0; axis--) add_label(g, &term, (char)axis);
        if (is_ellipsis)
            i += 2;
        else if (text[i] != ' ')
            add_label(g, &term, text[i]);
    }
    return term;
}

static int axis_of(const Term *term, char label) { return (int)(strchr(term->labels, label) - term->labels); }

/* Puts the axes in the order of `labels`, which names each of them once. */
static Value arranged(Graph *g, const Term *term, const char *labels) {
    Shape order = {0};
    for (; *labels; labels++) order.dim[order.rank++] = axis_of(term, *labels);
    return transpose(g, term->x, order);
}

static void drop_label(Term *term, int axis) { memmove(term->labels + axis, term->labels + axis + 1, MAX_RANK - axis); }

/* A label that a term repeats picks a diagonal. */
static void take_diagonals(Graph *g, Term *term) {
    for (int axis = rank_of(term->x) - 1; axis > 0; axis--) {
        int first = axis_of(term, term->labels[axis]);
        if (first == axis) continue;
        int64_t extent = extent_of(term->x, axis);
        REQUIRE(g, extent == extent_of(term->x, first), "a label stands for two extents of shape %s",
                shape_of(g, term->x));
        term->x =
            slice(g, merge_axes(g, move_axis(g, term->x, axis, first), first, first + 2), first, 0, extent, extent + 1);
        drop_label(term, axis);
    }
}

/* Sums over the labels that are not wanted later, and that `other` either lacks or broadcasts. */
static void sum_unshared(Graph *g, Term *term, const Term *other, const char *wanted) {
    for (int axis = rank_of(term->x) - 1; axis >= 0; axis--) {
        char label = term->labels[axis];
        bool is_shared = strchr(other->labels, label) && extent_of(other->x, axis_of(other, label)) != 1;
        if (strchr(wanted, label) || (is_shared && extent_of(term->x, axis) != 1)) continue;
        term->x = drop_axes(g, reduce(g, FOLD_SUM, term->x, 1U << axis), 1U << axis);
        drop_label(term, axis);
    }
}

static Term contract(Graph *g, Term a, Term b, const char *wanted) {
    sum_unshared(g, &a, &b, wanted);
    sum_unshared(g, &b, &a, wanted);
    Term batch = {0}, rows = {0}, depth = {0}, columns = {0};
    for (const char *at = a.labels; *at; at++)
        add_label(g, !strchr(b.labels, *at) ? &rows : strchr(wanted, *at) ? &batch : &depth, *at);
    for (const char *at = b.labels; *at; at++)
        if (!strchr(a.labels, *at)) add_label(g, &columns, *at);

    Value left = arranged(g, &a, pool_printf(g->pool, "%s%s%s", batch.labels, rows.labels, depth.labels));
    Value right = arranged(g, &b, pool_printf(g->pool, "%s%s%s", batch.labels, depth.labels, columns.labels));
    int lead = (int)strlen(batch.labels), rows_end = lead + (int)strlen(rows.labels),
        depth_end = lead + (int)strlen(depth.labels);
    Value y = product_of(g, as_matrices(g, left, lead, rows_end), as_matrices(g, right, lead, depth_end));
    y = regroup(g, y, lead + 1, lead + 2, shape_from(rank_of(right) - depth_end, right->shape.dim + depth_end));
    batch.x = regroup(g, y, lead, lead + 1, shape_from(rows_end - lead, left->shape.dim + lead));
    for (const char *at = pool_printf(g->pool, "%s%s", rows.labels, columns.labels); *at; at++)
        add_label(g, &batch, *at);
    return batch;
}

/* `uses` counts each label in the inputs. Without an arrow, the result has those that occur once. */
static Term parse_result(Graph *g, const char *arrow, const int *uses) {
    int ellipsis_rank = 0;
    while (uses[ellipsis_rank + 1]) ellipsis_rank++;
    REQUIRE(g, !*arrow || !strncmp(arrow, "->", 2), "the equation has more terms than the op has inputs");
    const char *text = *arrow ? arrow + 2 : "...";
    Term result = parse_term(g, text, strlen(text), ellipsis_rank);
    for (int label = 'A'; !*arrow && label <= 'z'; label++)
        if (uses[label] == 1) add_label(g, &result, (char)label);
    for (const char *at = result.labels; *at; at++)
        REQUIRE(g, uses[(uint8_t)*at] && !strchr(at + 1, *at), "label '%c' of the result is repeated or in no input",
                *at);
    return result;
}

static Value einsum(Graph *g, const Call *call) {
    const char *text = find_attr(call, "equation")->attr.string;
    int count = call->op->n_inputs, uses[UINT8_MAX + 1] = {0}, last_term[UINT8_MAX + 1] = {0};
    Term *terms = NEW(g->pool, Term, count);
    for (int i = 0; i < count; i++) {
        REQUIRE(g, !i || *text++ == ',', "the equation has fewer terms than the op has inputs");
        size_t size = strcspn(text, ",-");
        terms[i] = parse_term(g, text, size, rank_of(call->in[i]) - count_letters(text, size));
        terms[i].x = call->in[i];
        require_rank(g, terms[i].x, (int)strlen(terms[i].labels), call->op->inputs[i]->tensor.name);
        for (const char *at = terms[i].labels; *at; at++) uses[(uint8_t)*at]++, last_term[(uint8_t)*at] = i;
        take_diagonals(g, &terms[i]);
        text += size;
    }
    Term result = parse_result(g, text, uses), y = terms[0];
    for (int i = 1; i < count; i++) {
        char wanted[UINT8_MAX + 1] = "", *end = wanted;
        for (int label = 1; label <= UINT8_MAX; label++)
            if (last_term[label] > i || strchr(result.labels, label)) *end++ = (char)label;
        y = contract(g, y, terms[i], wanted);
    }
    sum_unshared(g, &y, &(Term){0}, result.labels);
    return arranged(g, &y, result.labels);
}

const Op product_ops[] = {
    {"MatMul", NULL, matrix_product, "a b bias?",
     ATTRS({"transpose_a", FLAG}, {"transpose_b", FLAG},
           {"accumulation_mode", ONE_OF("strict|relaxed|any|f32|s32|f16")}),
     .traits = MIXED},
    {NULL, "MatMul", matrix_product, "a b", .traits = INTEGERS},
    {NULL, "Gemm", gemm, "a b c?", ATTRS({"alpha", FLOAT, 1}, {"beta", FLOAT, 1}, {"transA", FLAG}, {"transB", FLAG}),
     .traits = INTEGERS},
    {NULL, "GroupedMatMul", grouped_product, "tokens weights groups bias?", ATTRS({"transB", FLAG})},
    {NULL, "Einsum", einsum, "x*", ATTRS({"equation", TEXT, REQUIRED}), .traits = INTEGERS},
    {0},
};
