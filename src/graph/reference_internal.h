/* What the files of the reference share. */
#pragma once

#include "graph/reference.h"

/* A node with the memory of its inputs and its result. */
typedef struct {
    const Node *node;
    const Tensor *in, *out;
} Step;

/* Where an input has the element `index`, to which it broadcasts. */
int64_t broadcast_offset(const Step *step, int input, const Shape *index);
Number load_input(const Step *step, int input, const Shape *index);

/* An operation of one or two operands of type `dtype`, neither rounded nor wrapped to it. */
Number apply_opcode(Opcode op, Dtype dtype, Number a, Number b);

/* An expression of the step's inputs at one element, with `result` as its OP_RESULT. */
Number run_expr(const Step *step, const Expr *expr, const Shape *index, Number result);

/* Takes one element of what the primitive computed through the epilogue, and stores it. */
void finish_element(const Step *step, const Shape *index, Number result);

/* A box of a matmul or a convolution. */
void fill_product(const Step *step, const Box *box);

void fill_attention(const Step *step, const Box *box);
