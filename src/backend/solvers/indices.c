/* Maps on 64-bit numbers and on coordinates, as token ids, masks and positions need. Vector lanes are too narrow for
 * them, so fuse() leaves each operation alone, and it runs here as a plain loop over a block of a row. */
#include "backend/walk.h"

enum { BLOCK = 512, MOST_INSTRS = 4 };

typedef Number Lanes[BLOCK];

#define EACH_LANE(statement)                                                \
    _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j++)(statement); \
    break

/* NULL unless the numbers lie there as they would in a block. */
static Number *in_place(const Tensor *t, int64_t at, int64_t step) {
    bool fits = dtypes[t->dtype].bits == 64 && step == 1 && (uintptr_t)t->data % sizeof(Number) == 0;
    return fits ? (Number *)t->data + at : NULL;
}

static inline void load_lanes(const Tensor *t, int64_t at, int64_t step, int64_t count, Number *y) {
    typedef int32_t Int32 __attribute__((aligned(1)));
    typedef float Float __attribute__((aligned(1)));
    switch (t->dtype) {
    case SNUG_S64:
    case SNUG_F64: EACH_LANE(memcpy(&y[j], (const char *)t->data + (at + j * step) * sizeof *y, sizeof *y));
    case SNUG_S32: EACH_LANE(y[j].i = ((const Int32 *)t->data)[at + j * step]);
    case SNUG_F32: EACH_LANE(y[j].f = ((const Float *)t->data)[at + j * step]);
    case SNUG_BOOLEAN: EACH_LANE(y[j].i = ((const uint8_t *)t->data)[at + j * step] != 0);
    default: EACH_LANE(y[j] = load_number(t->dtype, t->data, at + j * step));
    }
}

static const Number *fetch(const Tensor *t, const Shape *at, int64_t count, Number *block) {
    int64_t place = offset_at(t, at), step = at->rank ? t->strides[at->rank - 1] : 0;
    if (in_place(t, place, step)) return in_place(t, place, step);
    step == 1 ? load_lanes(t, place, 1, count, block) : load_lanes(t, place, step, count, block);
    return block;
}

static inline void store_lanes(const Tensor *t, int64_t at, int64_t step, int64_t count, const Number *x) {
    void *data = t->data; /* which a stored byte could otherwise change, for all the compiler knows */
    switch (t->dtype) {
    case SNUG_S64:
    case SNUG_F64: EACH_LANE(((Number *)data)[at + j * step] = x[j]);
    case SNUG_S32: EACH_LANE(((int32_t *)data)[at + j * step] = (int32_t)x[j].i);
    case SNUG_F32: EACH_LANE(((float *)data)[at + j * step] = (float)x[j].f);
    default: EACH_LANE(((uint8_t *)data)[at + j * step] = (uint8_t)x[j].i);
    }
}

/* Returns x itself if storing it converts it. */
static const Number *convert_lanes(Dtype to, Dtype from, const Number *x, int64_t count, Number *y) {
    if (is_float(from) == is_float(to) && to != SNUG_BOOLEAN) return x;
    switch (is_float(from) && to != SNUG_S64 ? SNUG_UNDEFINED : to) {
    case SNUG_S64: EACH_LANE(y[j].i = fabs(x[j].f) < 0x1p63 ? (int64_t)x[j].f : convert_number(to, from, x[j]).i);
    case SNUG_BOOLEAN: EACH_LANE(y[j].i = x[j].i != 0);
    case SNUG_F32: EACH_LANE(y[j].f = (float)x[j].i);
    case SNUG_F64: EACH_LANE(y[j].f = (double)x[j].i);
    default: EACH_LANE(y[j] = convert_number(to, from, x[j]));
    }
    return y;
}

/* These two return false if they do not know the operation. */
static bool on_doubles(Opcode op, const Number *a, const Number *b, const Number *c, int64_t count, Number *y) {
    switch (op) {
    case OP_NEG: EACH_LANE(y[j].f = -a[j].f);
    case OP_ABS: EACH_LANE(y[j].f = fabs(a[j].f));
    case OP_SQRT: EACH_LANE(y[j].f = sqrt(a[j].f));
    case OP_EXP: EACH_LANE(y[j].f = exp(a[j].f));
    case OP_ADD: EACH_LANE(y[j].f = a[j].f + b[j].f);
    case OP_SUB: EACH_LANE(y[j].f = a[j].f - b[j].f);
    case OP_MUL: EACH_LANE(y[j].f = a[j].f * b[j].f);
    case OP_DIV: EACH_LANE(y[j].f = a[j].f / b[j].f);
    case OP_EQUAL: EACH_LANE(y[j].i = a[j].f == b[j].f);
    case OP_LESS: EACH_LANE(y[j].i = a[j].f < b[j].f);
    case OP_LESS_EQUAL: EACH_LANE(y[j].i = a[j].f <= b[j].f);
    case OP_SELECT: EACH_LANE(y[j] = a[j].i ? b[j] : c[j]);
    default: return false;
    }
    return true;
}

/* Whether every a is from 0 and every b from 1, and all are so small that floats give the whole part of a / b. */
static bool divide_as_floats(const Number *a, const Number *b, int64_t count) {
    uint64_t bits = 0;
    for (int64_t j = 0; j < count; j++) bits |= (uint64_t)a[j].i | ((uint64_t)b[j].i - 1);
    return bits < 1 << 23;
}

static int32_t small_quotient(Number a, Number b) { return (int32_t)((float)(int32_t)a.i / (float)(int32_t)b.i); }

/* The sign of a - b, set right where that overflows. Unlike a comparison of 64 bits, any vector unit can do it. */
static int64_t is_less(Number a, Number b) {
    uint64_t x = a.i, y = b.i, difference = x - y;
    return (int64_t)((difference ^ ((x ^ y) & (difference ^ x))) >> 63);
}

static int64_t is_equal(Number a, Number b) {
    uint64_t difference = a.i ^ b.i;
    return (int64_t)((~difference & (difference - 1)) >> 63);
}

static bool on_integers(Opcode op, const Number *a, const Number *b, const Number *c, int64_t count, Number *y) {
    if ((op == OP_DIV || op == OP_REM || op == OP_MOD) && divide_as_floats(a, b, count)) {
        switch (op) {
        case OP_DIV: EACH_LANE(y[j].i = (uint32_t)small_quotient(a[j], b[j]));
        default: EACH_LANE(y[j].i = (uint32_t)((int32_t)a[j].i - small_quotient(a[j], b[j]) * (int32_t)b[j].i));
        }
        return true;
    }
    switch (op) {
    case OP_NEG: EACH_LANE(y[j].i = (int64_t)(0 - (uint64_t)a[j].i));
    case OP_ABS: EACH_LANE(y[j].i = a[j].i < 0 ? (int64_t)(0 - (uint64_t)a[j].i) : a[j].i);
    case OP_ADD: EACH_LANE(y[j].i = (int64_t)((uint64_t)a[j].i + b[j].i));
    case OP_SUB: EACH_LANE(y[j].i = (int64_t)((uint64_t)a[j].i - b[j].i));
    case OP_MUL: EACH_LANE(y[j].i = (int64_t)((uint64_t)a[j].i * b[j].i));
    case OP_DIV: EACH_LANE(y[j].i = !b[j].i || b[j].i == -1 ? (int64_t)((uint64_t)a[j].i * b[j].i) : a[j].i / b[j].i);
    case OP_REM: EACH_LANE(y[j].i = !b[j].i || b[j].i == -1 ? 0 : a[j].i % b[j].i);
    case OP_MOD: EACH_LANE(y[j].i = modulo64(a[j].i, b[j].i));
    case OP_MAX: EACH_LANE(y[j].i = max64(a[j].i, b[j].i));
    case OP_MIN: EACH_LANE(y[j].i = min64(a[j].i, b[j].i));
    case OP_AND: EACH_LANE(y[j].i = a[j].i & b[j].i);
    case OP_OR: EACH_LANE(y[j].i = a[j].i | b[j].i);
    case OP_XOR: EACH_LANE(y[j].i = a[j].i ^ b[j].i);
    case OP_EQUAL: EACH_LANE(y[j].i = is_equal(a[j], b[j]));
    case OP_LESS: EACH_LANE(y[j].i = is_less(a[j], b[j]));
    case OP_LESS_EQUAL: EACH_LANE(y[j].i = is_less(b[j], a[j]) ^ 1);
    case OP_SELECT: EACH_LANE(y[j] = a[j].i ? b[j] : c[j]);
    default: return false;
    }
    return true;
}

static bool operate(const Expr *expr, const Instr *instr, const Number *const *values, int64_t count, Number *y) {
    const int *arg = instr->arg;
    bool has_floats = is_float(expr->instrs[arg[arity(instr->op) - 1]].dtype);
    return (has_floats ? on_doubles : on_integers)(instr->op, values[arg[0]], values[arg[1]], values[arg[2]], count, y);
}

/* The commonest cast to 64 bits has a kernel. False if it does not apply. */
static bool truncate_block(const Job *job, const Shape *at, int64_t count, Number *result) {
    const Node *node = job->node;
    const Kernels *kernels = state_of(node);
    return result && node->dtype == SNUG_S64 && node->n_in == 1 && node->expr.count == 2 &&
           job->in->dtype == SNUG_F32 && job->in->strides[at->rank - 1] == 1 &&
           kernels->truncate(&result->i, element_at(job->in, at), count);
}

static void fill_block(const Job *job, const Shape *at, int64_t count, Lanes *blocks) {
    const Expr *expr = &job->node->expr;
    int last = at->rank - 1;
    int64_t place = offset_at(job->out, at), step = last < 0 ? 0 : job->out->strides[last];
    Number *result = in_place(job->out, place, step);
    if (truncate_block(job, at, count, result)) return;
    const Number *values[MOST_INSTRS] = {0};
    for (int i = 0; i < expr->count; i++) {
        const Instr *instr = &expr->instrs[i];
        Number *y = result && i == expr->count - 1 ? result : blocks[i];
        values[i] = y;
        switch (instr->op) {
        case OP_LOAD: values[i] = fetch(&job->in[instr->imm.i], at, count, y); break;
        case OP_CONSTANT: EACH_LANE(y[j] = instr->imm);
        case OP_INDEX: EACH_LANE(y[j].i = at->dim[instr->imm.i] + (instr->imm.i == last ? j : 0));
        case OP_CAST:
            values[i] = convert_lanes(instr->dtype, expr->instrs[instr->arg[0]].dtype, values[instr->arg[0]], count, y);
            break;
        default: operate(expr, instr, values, count, y);
        }
    }
    const Number *y = values[expr->count - 1];
    if (y != result)
        step == 1 ? store_lanes(job->out, place, 1, count, y) : store_lanes(job->out, place, step, count, y);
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
        is_wide |= dtypes[instr->dtype].bits == 64 || instr->op == OP_INDEX;
        if (arity(instr->op) && (i < node->expr.count - 1 || i >= MOST_INSTRS)) return "has several operations";
        if (instr->op > OP_CAST && !operate(&node->expr, instr, (const Number *[MOST_INSTRS]){0}, 0, NULL))
            return "has a rare operation";
    }
    Dtype to = node->dtype;
    if (!is_wide || (dtypes[to].bits != 64 && to != SNUG_S32 && to != SNUG_F32 && to != SNUG_BOOLEAN))
        return "is not arithmetic on 64 bits or coordinates";
    set_offer(proposal, row_grain(node, SNUG_ALIGNMENT), cost, run, problem->cpu->kernels);
    proposal->offer.overwrites = UINT32_MAX;
    return NULL;
}

const Solver indices_solver = {"indices", PRIM_MAP, .variants = 1, .propose = propose};
