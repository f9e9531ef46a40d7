#include "backend/elementwise.h"

#include <math.h>

#include "backend/kernels/map.h"
#include "backend/walk.h"

static bool is_plain_copy(const Node *node) { return node->expr.count == 1 && node->expr.instrs[0].op == OP_LOAD; }

static const char *unsupported(const Node *node) {
    if (!node->n_core && is_plain_copy(node) && dtypes[node->dtype].bits >= 8) return NULL;
    for (int at = 0; at < node->expr.count; at++) {
        Instr instr = node->expr.instrs[at];
        if (!fits_lane(instr.dtype)) return "has a type that no vector kernel holds";
        if (instr.op == OP_INDEX || (instr.op == OP_POW && !is_float(instr.dtype))) return "has no vector form";
    }
    return NULL;
}

/* Whether the instruction, applied to what is done so far, fits a Finish; if so, adds it. */
static bool absorb(const Node *node, const Instr *instr, int other, const int *uses, Epilogue *e) {
    const Instr *operand = &node->expr.instrs[other];
    bool bounded_above = e->hi < INFINITY, bounded = bounded_above || e->lo > -INFINITY;
    if (operand->op == OP_CONSTANT && !isnan(operand->imm.f)) {
        if (instr->op == OP_MAX && !bounded_above) return e->lo = fmaxf(e->lo, (float)operand->imm.f), true;
        if (instr->op == OP_MIN) return e->hi = fminf(e->hi, (float)operand->imm.f), true;
    }
    if (instr->op != OP_ADD || operand->op != OP_LOAD || uses[other] > 1 || bounded) return false;
    const Node *x = node->in[operand->imm.i];
    int *role = volume(&x->shape) == last_extent(x) && e->bias < 0 ? &e->bias : &e->addend;
    if (*role >= 0 || last_extent(x) != last_extent(node) || !has_dense_rows(x)) return false;
    *role = (int)operand->imm.i;
    return true;
}

/* Follows the result through the instructions that a Finish can do, and returns the last of them. */
static int absorb_all(const Node *node, int done, const int *uses, Epilogue *e) {
    for (int at = done + 1; at < node->expr.count && uses[done] == 1; at++) {
        const Instr *instr = &node->expr.instrs[at];
        if (arity(instr->op) != 2 || (instr->arg[0] != done && instr->arg[1] != done)) continue;
        if (instr->dtype != SNUG_F32 || !absorb(node, instr, instr->arg[instr->arg[0] == done], uses, e)) break;
        done = at;
    }
    return done;
}

const char *plan_epilogue(const Problem *problem, bool in_registers, Epilogue *e) {
    const Node *node = problem->node;
    *e = (Epilogue){problem->cpu->kernels, .bias = -1, .addend = -1, .lo = -INFINITY, .hi = INFINITY};
    if (!node->expr.count || unsupported(node)) return unsupported(node);
    int uses[MAX_INSTRS] = {0}, done = -1;
    for (int at = 0; at < node->expr.count; at++) {
        const Instr *instr = &node->expr.instrs[at];
        for (int i = 0; i < arity(instr->op); i++) uses[instr->arg[i]]++;
        if (instr->op == OP_RESULT) done = at;
    }
    if (in_registers) done = absorb_all(node, done, uses, e);
    if (done < node->expr.count - 1) e->tail = compile_map(problem, done, &e->cycles);
    return NULL;
}

void *take_registers(const Epilogue *e, Workspace *workspace) {
    return TAKE(workspace, float, e->tail ? map_scratch_lanes(e->tail, e->kernels->lanes) : 0);
}

double tail_seconds(const Epilogue *e, const Box *box) {
    enum { CALL = 200 };
    return e->tail ? CYCLE * (CALL + e->cycles * (double)ceil_div(box_volume(box), e->kernels->lanes)) : 0;
}

/* The axis that is longer than 1 and has the least stride above 0 in `t`, or -1. */
static int innermost(const Box *box, const Tensor *t) {
    int best = -1;
    for (int axis = 0; axis < box->rank; axis++)
        if (length(box->axis[axis]) > 1 && t->strides[axis] > 0 && (best < 0 || t->strides[axis] < t->strides[best]))
            best = axis;
    return best;
}

/* Columns follow the result's memory. Rows follow that of an operand that lies the other way, if there is one. */
static int row_axis(const Box *rest, int columns, const Tensor *tensors, int count) {
    for (int i = 0; i < count && columns >= 0; i++) {
        int axis = tensors[i].strides[columns] > 1 ? innermost(rest, &tensors[i]) : -1;
        if (axis >= 0 && tensors[i].strides[axis] == 1 && tensors[i].strides[columns] > 2) return axis;
    }
    return innermost(rest, &tensors[count - 1]);
}

/* Unlike take_line(), it joins axes in any order. */
static int64_t take_longest_line(Box *rest, int axis, const Tensor *tensors, int count) {
    int64_t line = take_line(rest, axis, tensors, count);
    for (int next = innermost(rest, &tensors[count - 1]); next >= 0; next = innermost(rest, &tensors[count - 1])) {
        for (int i = 0; i < count; i++)
            if (tensors[i].strides[next] != tensors[i].strides[axis] * line) return line;
        line *= take_line(rest, next, tensors, count);
    }
    return line;
}

static void run_map(const Epilogue *e, const Job *job, const Box *box, void *registers) {
    int first = job->node->n_core, result = (int)(job->out - job->in), count = result + 1 - first;
    Tensor tensors[MAX_OPERANDS + 2];
    /* What the Finish took care of would only cut the lines short. */
    for (int i = 0; i < count; i++) tensors[i] = first + i == e->bias ? *job->out : job->in[first + i];
    Box rest = *box;
    int across = innermost(&rest, job->out);
    int64_t columns = across < 0 ? 1 : take_longest_line(&rest, across, tensors, count);
    int down = row_axis(&rest, across, tensors, count);
    int64_t rows = down < 0 ? 1 : take_line(&rest, down, tensors, count);
    /* Narrow elements are stored one by one across thin rows more quickly than a few to a vector. */
    if (dtypes[job->out->dtype].bits < 32 && 4 * columns <= e->kernels->lanes && rows > e->kernels->lanes &&
        across >= 0) {
        SWAP(across, down);
        SWAP(columns, rows);
    }
    bool copies = result == 1 && !first && is_plain_copy(job->node);
    Matrix matrices[MAX_OPERANDS + 2], *out = &matrices[result];
    Shape at = box_start(box);
    do {
        for (const Tensor *t = tensors; t < tensors + count; t++)
            matrices[first + t - tensors] =
                (Matrix){(char *)t->data + offset_at(t, &at) * (dtypes[t->dtype].bits / 8),
                         down < 0 ? 0 : t->strides[down], across < 0 ? 1 : t->strides[across], t->dtype};
        if (copies)
            e->kernels->move(out, matrices, rows, columns);
        else
            e->kernels->map(e->tail, matrices, out, rows, columns, registers);
    } while (next_index(&rest, &at));
}

void run_tail(const Epilogue *e, const Job *job, const Box *box, void *registers) {
    if (e->tail) run_map(e, job, box, registers);
}

void run_tail_from(const Epilogue *e, const Job *job, const Tensor *sums, const Box *box, void *registers) {
    if (!e->tail) {
        Node copy = {PRIM_MAP, .n_in = 1, .expr = {1, &(Instr){OP_LOAD}}};
        Tensor ends[] = {*sums, *job->out};
        run_map(e, &(Job){&copy, box, ends, &ends[1]}, box, registers);
        return;
    }
    Tensor tensors[MAX_OPERANDS + 2];
    int count = job->node->n_in;
    memcpy(tensors, job->in, count * sizeof *tensors);
    tensors[count] = *sums;
    tensors[count + 1] = *job->out;
    run_map(e, &(Job){job->node, box, tensors, &tensors[count + 1]}, box, registers);
}
