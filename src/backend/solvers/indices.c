/* Maps on s64 and on coordinates, as token ids, masks and positions need. Vector lanes are too narrow for them, so
 * fuse() leaves each operation alone, and it runs here as a plain loop over a block of a row. */
#include "backend/walk.h"

enum { BLOCK = 128, MOST_INSTRS = 4 };

typedef Number Lanes[BLOCK];

#define EACH_LANE(statement)                         \
    for (int64_t j = 0; j < count; j++) (statement); \
    break

static void load_lanes(const Tensor *t, int64_t at, int64_t step, int64_t count, Number *y) {
    switch (t->dtype) {
    case SNUG_S64: EACH_LANE(memcpy(&y[j], (const char *)t->data + (at + j * step) * sizeof *y, sizeof *y));
    case SNUG_BOOLEAN: EACH_LANE(y[j].i = ((const uint8_t *)t->data)[at + j * step] != 0);
    default: EACH_LANE(y[j] = load_number(t->dtype, t->data, at + j * step));
    }
}

static void store_lanes(const Tensor *t, int64_t at, int64_t step, int64_t count, const Number *x) {
    switch (t->dtype) {
    case SNUG_S64: EACH_LANE(((int64_t *)t->data)[at + j * step] = x[j].i);
    case SNUG_S32: EACH_LANE(((int32_t *)t->data)[at + j * step] = (int32_t)x[j].i);
    case SNUG_F32: EACH_LANE(((float *)t->data)[at + j * step] = (float)x[j].f);
    default: EACH_LANE(((uint8_t *)t->data)[at + j * step] = (uint8_t)x[j].i);
    }
}

static void convert_lanes(Dtype to, Dtype from, const Number *x, int64_t count, Number *y) {
    switch (is_float(from) ? SNUG_UNDEFINED : to) {
    case SNUG_S64:
    case SNUG_S32: EACH_LANE(y[j] = x[j]);
    case SNUG_BOOLEAN: EACH_LANE(y[j].i = x[j].i != 0);
    case SNUG_F32: EACH_LANE(y[j].f = (float)x[j].i);
    default: EACH_LANE(y[j] = convert_number(to, from, x[j]));
    }
}

/* False if it does not know the operation. */
static bool operate(Opcode op, const Number *a, const Number *b, const Number *c, int64_t count, Number *y) {
    switch (op) {
    case OP_NEG: EACH_LANE(y[j].i = (int64_t)(0 - (uint64_t)a[j].i));
    case OP_ABS: EACH_LANE(y[j].i = a[j].i < 0 ? (int64_t)(0 - (uint64_t)a[j].i) : a[j].i);
    case OP_ADD: EACH_LANE(y[j].i = (int64_t)((uint64_t)a[j].i + b[j].i));
    case OP_SUB: EACH_LANE(y[j].i = (int64_t)((uint64_t)a[j].i - b[j].i));
    case OP_MUL: EACH_LANE(y[j].i = (int64_t)((uint64_t)a[j].i * b[j].i));
    case OP_DIV: EACH_LANE(y[j].i = !b[j].i || b[j].i == -1 ? (int64_t)((uint64_t)a[j].i * b[j].i) : a[j].i / b[j].i);
    case OP_REM: EACH_LANE(y[j].i = !b[j].i || b[j].i == -1 ? 0 : a[j].i % b[j].i);
    case OP_MAX: EACH_LANE(y[j].i = max64(a[j].i, b[j].i));
    case OP_MIN: EACH_LANE(y[j].i = min64(a[j].i, b[j].i));
    case OP_AND: EACH_LANE(y[j].i = a[j].i & b[j].i);
    case OP_OR: EACH_LANE(y[j].i = a[j].i | b[j].i);
    case OP_XOR: EACH_LANE(y[j].i = a[j].i ^ b[j].i);
    case OP_EQUAL: EACH_LANE(y[j].i = a[j].i == b[j].i);
    case OP_LESS: EACH_LANE(y[j].i = a[j].i < b[j].i);
    case OP_LESS_EQUAL: EACH_LANE(y[j].i = a[j].i <= b[j].i);
    case OP_SELECT: EACH_LANE(y[j] = a[j].i ? b[j] : c[j]);
    default: return false;
    }
    return true;
}

static void fill_block(const Job *job, const Shape *at, int64_t count, Lanes *values) {
    const Expr *expr = &job->node->expr;
    int last = at->rank - 1;
    for (int i = 0; i < expr->count; i++) {
        const Instr *instr = &expr->instrs[i];
        const Tensor *x = job->in + (instr->op == OP_LOAD ? instr->imm.i : 0);
        const int *arg = instr->arg;
        Number *y = values[i];
        switch (instr->op) {
        case OP_LOAD: load_lanes(x, offset_at(x, at), last < 0 ? 0 : x->strides[last], count, y); break;
        case OP_CONSTANT: EACH_LANE(y[j] = instr->imm);
        case OP_INDEX: EACH_LANE(y[j].i = at->dim[instr->imm.i] + (instr->imm.i == last ? j : 0));
        case OP_CAST: convert_lanes(instr->dtype, expr->instrs[arg[0]].dtype, values[arg[0]], count, y); break;
        default: operate(instr->op, values[arg[0]], values[arg[1]], values[arg[2]], count, y);
        }
    }
    store_lanes(job->out, offset_at(job->out, at), last < 0 ? 0 : job->out->strides[last], count,
                values[expr->count - 1]);
}

static bool run(const Job *job) {
    Lanes values[MOST_INSTRS] = {0};
    Span columns = columns_of(job->box);
    Shape row = box_start(job->box);
    row.rank = (int)max64(row.rank - 1, 0);
    do {
        Shape at = row;
        at.rank = job->box->rank;
        for (int64_t *column = &at.dim[row.rank]; *column < columns.hi; *column += BLOCK)
            fill_block(job, &at, min64(BLOCK, columns.hi - *column), values);
    } while (next_index(job->box, &row));
    return true;
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_ROW = 20 };
    return (Cost){CYCLE * node->expr.count * (double)(box_volume(box) + PER_ROW * rows_of(box))};
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    bool is_wide = false;
    for (int i = 0; i < node->expr.count; i++) {
        const Instr *instr = &node->expr.instrs[i];
        is_wide |= instr->dtype == SNUG_S64 || instr->op == OP_INDEX;
        if (arity(instr->op) && (i < node->expr.count - 1 || i >= MOST_INSTRS)) return "has several operations";
        if (instr->op > OP_CAST && !operate(instr->op, NULL, NULL, NULL, 0, NULL)) return "has a rare operation";
    }
    Dtype to = node->dtype;
    if (!is_wide || (to != SNUG_S64 && to != SNUG_S32 && to != SNUG_F32 && to != SNUG_BOOLEAN))
        return "is not arithmetic on indices";
    set_offer(proposal, row_grain(node, SNUG_ALIGNMENT), cost, run, NULL);
    proposal->offer.overwrites = UINT32_MAX;
    return NULL;
}

const Solver indices_solver = {"indices", PRIM_MAP, .variants = 1, .propose = propose};
