/* Compiles an expression for the elementwise interpreter. */
#include <math.h>

#include "backend/elementwise.h"

enum { REGISTER_LANES = 1024 };

typedef struct {
    MapStep steps[MAX_MAP_SLOTS];
    MapSlot slots[MAX_MAP_SLOTS];
    int n_steps, n_slots;
    int one, zero; /* slots that leave a product or a sum as it is */
} Builder;

static int add_slot(Builder *b, MapSlot slot) {
    b->slots[b->n_slots] = slot;
    return b->n_slots++;
}

static int add_constant(Builder *b, Dtype dtype, Number value) {
    MapSlot slot = {.matrix = -1, .reg = -1};
    store_number(is_float(dtype) ? SNUG_F32 : SNUG_S32, &slot.bits, 0, value);
    return add_slot(b, slot);
}

static int add_step(Builder *b, MapStep step) {
    step.result = add_slot(b, (MapSlot){.matrix = -1});
    b->steps[b->n_steps++] = step;
    return step.result;
}

static int add_rounding(Builder *b, Dtype dtype, int x) {
    return add_step(b, (MapStep){OP_CAST, dtype, dtype, .arg = {x, x, x}});
}

static int add_cast(Builder *b, Dtype to, Dtype from, int x, bool is_stored) {
    bool changes_sort = is_float(to) != is_float(from);
    if (changes_sort)
        x = add_step(b, (MapStep){OP_CAST, to, from, .lo = (float)dtypes[to].lowest, .hi = (float)dtypes[to].highest,
                                  .arg = {x, x, x}});
    bool fits = dtypes[to].bits == 32 || (changes_sort && !is_float(to));
    return fits || (is_stored && to != SNUG_BOOLEAN) ? x : add_rounding(b, to, x);
}

static bool is_bound(const Builder *b, int slot, float *bound) {
    memcpy(bound, &b->slots[slot].bits, sizeof *bound);
    return b->slots[slot].reg < 0 && !isnan(*bound);
}

/* Extends an affine step, whose parts run in this order: multiply, add, raise to `lo`, lower to `hi`. */
static bool extend_affine(const Builder *b, MapStep *step, Opcode op, int operand) {
    float bound;
    bool clamps = step->lo > -INFINITY || step->hi < INFINITY;
    if (op == OP_MUL && !clamps && step->arg[1] == b->one && step->arg[2] == b->zero)
        step->arg[1] = operand;
    else if (op == OP_ADD && !clamps && step->arg[2] == b->zero)
        step->arg[2] = operand;
    else if (op == OP_MAX && step->hi == INFINITY && is_bound(b, operand, &bound))
        step->lo = fmaxf(step->lo, bound);
    else if (op == OP_MIN && is_bound(b, operand, &bound))
        step->hi = fminf(step->hi, bound);
    else
        return false;
    return true;
}

/* Returns the slot of the result, or -1 if the operation is not affine. */
static int add_affine(Builder *b, const Instr *instr, const int *args, const int *uses) {
    MapStep *last = b->n_steps ? &b->steps[b->n_steps - 1] : NULL;
    for (int i = 0; i < 2 && last && last->affine; i++)
        if (last->result == args[i] && uses[instr->arg[i]] == 1 && extend_affine(b, last, instr->op, args[1 - i]))
            return last->result;
    for (int i = 0; i < 2; i++) {
        MapStep step = {
            .dtype = SNUG_F32, .affine = true, .lo = -INFINITY, .hi = INFINITY, .arg = {args[i], b->one, b->zero}};
        if (extend_affine(b, &step, instr->op, args[1 - i])) return add_step(b, step);
    }
    return -1;
}

static int add_operation(Builder *b, const Expr *expr, int at, const int *slot_of, const int *uses) {
    const Instr *instr = &expr->instrs[at];
    int count = arity(instr->op), args[3];
    for (int i = 0; i < 3; i++) args[i] = slot_of[instr->arg[min64(i, count - 1)]];
    Dtype from = expr->instrs[instr->arg[count - 1]].dtype;
    if (instr->op == OP_CAST) {
        /* The cast's readers would not know that what it shares with its operand has others. */
        if (uses[instr->arg[0]] > 1 && b->n_steps && b->steps[b->n_steps - 1].result == args[0])
            args[0] = add_step(b, (MapStep){OP_OR, SNUG_S32, SNUG_S32, .arg = {args[0], args[0], args[0]}});
        return add_cast(b, instr->dtype, from, args[0], at == expr->count - 1);
    }
    int result = count == 2 && is_float(instr->dtype) ? add_affine(b, instr, args, uses) : -1;
    if (result < 0) result = add_step(b, (MapStep){instr->op, instr->dtype, from, .arg = {args[0], args[1], args[2]}});
    bool may_wrap = !is_float(instr->dtype) && dtypes[instr->dtype].bits < 32 && instr->op < OP_EQUAL;
    return may_wrap ? add_rounding(b, instr->dtype, result) : result;
}

/* A loaded operand keeps its register throughout. A result takes one whose value has had its last reader. */
static int assign_registers(Builder *b) {
    int count = 0, last_read[MAX_MAP_SLOTS] = {0}, busy_until[MAX_MAP_SLOTS];
    for (int i = 0; i < b->n_slots; i++) {
        if (b->slots[i].matrix < 0) continue;
        busy_until[count] = b->n_steps;
        b->slots[i].reg = count++;
    }
    for (int at = 0; at < b->n_steps; at++)
        for (int i = 0; i < 3; i++) last_read[b->steps[at].arg[i]] = at;
    for (int at = 0; at < b->n_steps; at++) {
        int reg = 0, result = b->steps[at].result;
        while (reg < count && busy_until[reg] > at) reg++;
        count += reg == count;
        busy_until[reg] = last_read[result];
        b->slots[result].reg = reg;
    }
    return count;
}

static double cycles_of(const MapStep *step) {
    if (step->affine) return 2;
    if (step->op == OP_SIN || step->op == OP_COS || step->op == OP_POW || step->op == OP_REM) return 200;
    return step->op >= OP_SQRT && step->op <= OP_GELU ? 9 : 3;
}

/* Marks what the last instruction depends on, short of what is done already. */
static void mark_needed(const Expr *expr, int done, bool *needed) {
    needed[expr->count - 1] = true;
    for (int at = expr->count - 1; at >= 0; at--)
        for (int i = 0; needed[at] && at != done && i < arity(expr->instrs[at].op); i++)
            needed[expr->instrs[at].arg[i]] = true;
}

const MapProgram *compile_map(const Problem *problem, int done, const int *uses, double *cycles) {
    const Node *node = problem->node;
    const Expr *expr = &node->expr;
    Builder b = {0};
    b.one = add_constant(&b, SNUG_F32, (Number){.f = 1});
    b.zero = add_constant(&b, SNUG_F32, (Number){.f = -0.0});
    bool needed[MAX_INSTRS] = {0};
    int slot_of[MAX_INSTRS], result = 0;
    mark_needed(expr, done, needed);
    for (int at = 0; at < expr->count; slot_of[at++] = result) {
        const Instr *instr = &expr->instrs[at];
        if (!needed[at]) continue;
        if (at == done || instr->op == OP_LOAD)
            result = add_slot(&b, (MapSlot){.matrix = at == done ? node->n_in : (int)instr->imm.i});
        else if (instr->op == OP_CONSTANT)
            result = add_constant(&b, instr->dtype, instr->imm);
        else
            result = add_operation(&b, expr, at, slot_of, uses);
    }
    if (!b.n_steps || b.steps[b.n_steps - 1].result != result)
        add_step(&b, (MapStep){OP_OR, SNUG_S32, SNUG_S32, .arg = {result, result, result}});

    for (int at = 0; at < b.n_steps; at++) *cycles += cycles_of(&b.steps[at]);
    MapProgram *program = NEW(problem->pool, MapProgram, 1);
    program->n_registers = assign_registers(&b);
    program->register_lanes = (int)min64(round_up(volume(&node->shape), problem->cpu->kernels->lanes), REGISTER_LANES);
    program->n_steps = b.n_steps;
    program->n_slots = b.n_slots;
    program->steps = pool_copy(problem->pool, b.steps, b.n_steps, sizeof *b.steps);
    program->slots = pool_copy(problem->pool, b.slots, b.n_slots, sizeof *b.slots);
    return program;
}
