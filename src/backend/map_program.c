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

/* One that changes nothing yet, but for making x a float. */
static MapStep affine_step(const Builder *b, Dtype from, int x) {
    return (MapStep){
        .dtype = SNUG_F32, .from = from, .affine = true, .lo = -INFINITY, .hi = INFINITY, .arg = {x, b->one, b->zero}};
}

static int add_cast(Builder *b, Dtype to, Dtype from, int x, bool is_stored) {
    bool changes_sort = is_float(to) != is_float(from);
    if (changes_sort && is_float(to))
        x = add_step(b, affine_step(b, from, x));
    else if (changes_sort)
        x = add_step(b, (MapStep){OP_CAST, to, from, .lo = (float)dtypes[to].lowest, .hi = (float)dtypes[to].highest,
                                  .arg = {x, x, x}});
    bool fits = dtypes[to].bits == 32 || (changes_sort && !is_float(to));
    return fits || (is_stored && to != SNUG_BOOLEAN) ? x : add_rounding(b, to, x);
}

/* The last step, if it is affine and its result is in `slot` for one reader only. */
static MapStep *open_step(Builder *b, int slot, int uses) {
    MapStep *last = b->n_steps ? &b->steps[b->n_steps - 1] : NULL;
    return last && last->affine && last->result == slot && uses == 1 ? last : NULL;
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
    for (int i = 0; i < 2; i++) {
        MapStep *last = open_step(b, args[i], uses[instr->arg[i]]);
        if (last && !last->quantises && extend_affine(b, last, instr->op, args[1 - i])) return last->result;
    }
    for (int i = 0; i < 2; i++) {
        MapStep step = affine_step(b, SNUG_F32, args[i]);
        if (extend_affine(b, &step, instr->op, args[1 - i])) return add_step(b, step);
    }
    return -1;
}

/* byte(round(x) + zero), with or without the addition. */
typedef struct {
    int x; /* an instruction, or -1 if this is something else */
    float zero;
} Quantising;

static Quantising quantising_at(const Expr *expr, int at) {
    const Instr *instrs = expr->instrs, *cast = &instrs[at], *rounded = &instrs[cast->arg[0]];
    if (cast->op != OP_CAST || !is_int8(cast->dtype) || rounded->dtype != SNUG_F32) return (Quantising){-1};
    double zero = 0;
    if (rounded->op == OP_ADD && instrs[rounded->arg[1]].op == OP_CONSTANT) {
        zero = instrs[rounded->arg[1]].imm.f;
        rounded = &instrs[rounded->arg[0]];
    }
    bool is_level = fabs(zero) <= UINT8_MAX && zero == floor(zero);
    return (Quantising){rounded->op == OP_ROUND && is_level ? rounded->arg[0] : -1, (float)zero};
}

/* Saturating commutes with the rounding, so the affine step's own bounds can do it. */
static int add_quantising(Builder *b, Dtype dtype, float zero, int x, int uses) {
    MapStep *step = open_step(b, x, uses);
    if (!step || step->quantises) step = open_step(b, add_step(b, affine_step(b, SNUG_F32, x)), 1);
    float lowest = (float)dtypes[dtype].lowest - zero, highest = (float)dtypes[dtype].highest - zero;
    step->lo = fminf(fmaxf(step->lo, lowest), highest);
    step->hi = fminf(fmaxf(step->hi, lowest), highest);
    step->dtype = dtype;
    step->quantises = true;
    step->zero = zero;
    return step->result;
}

static int add_operation(Builder *b, const Expr *expr, int at, const int *slot_of, const int *uses) {
    const Instr *instr = &expr->instrs[at];
    Quantising q = quantising_at(expr, at);
    if (q.x >= 0) {
        /* Another reader of the rounding, or of the sum, reads x too. */
        int sum = instr->arg[0], rounded = expr->instrs[sum].op == OP_ADD ? expr->instrs[sum].arg[0] : sum;
        return add_quantising(b, instr->dtype, q.zero, slot_of[q.x], uses[q.x] * uses[rounded] * uses[sum]);
    }
    int count = arity(instr->op), args[3];
    for (int i = 0; i < 3; i++) args[i] = slot_of[instr->arg[min64(i, count - 1)]];
    Dtype from = expr->instrs[instr->arg[count - 1]].dtype;
    if (instr->op == OP_CAST) {
        MapStep *levels = open_step(b, args[0], uses[instr->arg[0]]);
        if (levels && is_int8(levels->dtype) && instr->dtype == SNUG_F32) return levels->dtype = SNUG_F32, args[0];
        /* The cast's readers would not know that what it shares with its operand has others. */
        if (uses[instr->arg[0]] > 1 && b->n_steps && b->steps[b->n_steps - 1].result == args[0])
            args[0] = add_step(b, (MapStep){OP_OR, SNUG_S32, SNUG_S32, .arg = {args[0], args[0], args[0]}});
        return add_cast(b, instr->dtype, from, args[0], at == expr->count - 1);
    }
    int result = count == 2 && is_float(instr->dtype) ? add_affine(b, instr, args, uses) : -1;
    if (result < 0) result = add_step(b, (MapStep){instr->op, instr->dtype, from, .arg = {args[0], args[1], args[2]}});
    bool may_wrap = !is_float(instr->dtype) && dtypes[instr->dtype].bits < 32 && instr->op < OP_EQUAL &&
                    (instr->op < OP_MAX || instr->op > OP_XOR) &&
                    (at < expr->count - 1 || instr->dtype == SNUG_BOOLEAN);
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

static void mark_widened(Builder *b) {
    for (int i = 0; i < b->n_slots; i++) b->slots[i].is_widened = true;
    for (const MapStep *step = b->steps; step < b->steps + b->n_steps; step++)
        for (int i = step->affine; i < 3; i++) b->slots[step->arg[i]].is_widened = false;
}

static double cycles_of(const MapStep *step) {
    if (step->affine) return step->quantises ? 3 : 2;
    if (step->op == OP_POW) return 200;
    if (step->op == OP_REM || (step->op == OP_DIV && !is_float(step->dtype))) return 20;
    return step->op >= OP_SQRT && step->op <= OP_GELU ? 9 : 3;
}

/* Marks what the last instruction depends on, short of what is done already. */
static void mark_needed(const Expr *expr, int done, bool *needed) {
    needed[expr->count - 1] = true;
    for (int at = expr->count - 1; at >= 0; at--) {
        int quantised = quantising_at(expr, at).x;
        for (int i = 0; needed[at] && at != done && i < arity(expr->instrs[at].op); i++)
            needed[quantised < 0 ? expr->instrs[at].arg[i] : quantised] = true;
    }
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
    mark_widened(&b);
    program->n_registers = assign_registers(&b);
    program->register_lanes = (int)min64(round_up(volume(&node->shape), problem->cpu->kernels->lanes), REGISTER_LANES);
    program->n_steps = b.n_steps;
    program->n_slots = b.n_slots;
    program->steps = pool_copy(problem->pool, b.steps, b.n_steps, sizeof *b.steps);
    program->slots = pool_copy(problem->pool, b.slots, b.n_slots, sizeof *b.slots);
    return program;
}
