/* Compiles an expression for the elementwise interpreter: first into terms, each of which is one of its steps, and then
 * into an order in which most terms find their operand in the accumulator. */
#include <math.h>

#include "backend/elementwise.h"
#include "backend/kernels/map.h"

enum { BLOCK_LANES = 1024, MOST_TERMS = 2 * MAX_INSTRS, MOST_STEPS = 5 * MAX_INSTRS + 2 };

/* A port, a number, or a step on other terms. */
typedef struct {
    MapStep step; /* for a port, its load */
    int n_args, arg[3];
    int mirror; /* the action if arg 1 is in the accumulator instead, or 0 */
    int uses;
} Term;

typedef struct {
    const Node *node;
    int done;
    Term terms[MOST_TERMS];
    int n_terms, term_of[MAX_INSTRS]; /* one more than the index, once there is a term */
    int matrices[MAX_INSTRS + 1];
    MapProgram *program;
} Builder;

static bool is_number(const Term *term) { return term->step.code.action == DO_SPLAT; }
static bool is_port(const Term *term) { return !term->n_args && !is_number(term); }

/* ---- Terms ---- */

static int add_term(Builder *b, MapStep step, int n_args, const int *args) {
    Term *term = &b->terms[b->n_terms];
    *term = (Term){step, n_args};
    for (int i = 0; i < n_args; i++) b->terms[term->arg[i] = args[i]].uses++;
    return b->n_terms++;
}

static int add_unary(Builder *b, MapStep step, int x) { return add_term(b, step, 1, &x); }

/* All the types of 32 bits move as f32 does. */
static Dtype moved_as(Dtype dtype) { return dtypes[dtype].bits < 32 ? dtype : SNUG_F32; }

static int add_port(Builder *b, int matrix, Dtype dtype) {
    int port = b->program->n_ports++;
    b->matrices[port] = matrix;
    return add_term(b, (MapStep){{DO_LOAD + moved_as(dtype), {port}}}, 0, NULL);
}

static int add_number(Builder *b, const Instr *instr) {
    MapStep step = {{DO_SPLAT}};
    store_number(is_float(instr->dtype) ? SNUG_F32 : SNUG_S32, step.number, 0, instr->imm);
    return add_term(b, step, 0, NULL);
}

static int term_for(Builder *b, int at);

/* Whether an instruction takes the maximum with a number; if so, finds that. */
static bool has_floor(const Builder *b, int at, float *least) {
    const Instr *instrs = b->node->expr.instrs;
    if (at == b->done || instrs[at].op != OP_MAX || instrs[instrs[at].arg[1]].op != OP_CONSTANT) return false;
    *least = (float)instrs[instrs[at].arg[1]].imm.f;
    return !isnan(*least);
}

/* A ReLU of what was rounded needs no rounding again. */
static bool is_rounded(const Builder *b, int x, Dtype dtype) {
    const Term *term = &b->terms[x];
    if (term->step.code.action == DO_FLOATS + OP_MAX && is_number(&b->terms[term->arg[1]]) &&
        b->terms[term->arg[1]].step.number[0].i == 0)
        term = &b->terms[term->arg[0]];
    return term->step.code.action == DO_ROUND_TO + dtype || term->step.code.action == DO_LOAD + dtype;
}

/* The last store rounds or wraps by itself. */
static int add_rounding(Builder *b, int at, int x) {
    Dtype dtype = b->node->expr.instrs[at].dtype;
    bool is_needless = dtypes[dtype].bits == 32 || (at == b->node->expr.count - 1 && dtype != SNUG_BOOLEAN);
    return is_needless || is_rounded(b, x, dtype) ? x : add_unary(b, (MapStep){{DO_ROUND_TO + dtype}}, x);
}

static MapStep saturating(Action action, Dtype dtype, int zero) {
    return (MapStep){{action},
                     {{(float)(dtypes[dtype].lowest - zero)}, {(float)(dtypes[dtype].highest - zero)}, {.i = zero}}};
}

/* byte(round(x) + zero), with or without the addition; or -1. Saturating commutes with the rounding. */
static int add_quantising(Builder *b, const Instr *cast) {
    const Instr *instrs = b->node->expr.instrs;
    int at = cast->arg[0];
    double zero = 0;
    if (!is_int8(cast->dtype) || instrs[at].dtype != SNUG_F32) return -1;
    if (at != b->done && instrs[at].op == OP_ADD && instrs[instrs[at].arg[1]].op == OP_CONSTANT) {
        zero = instrs[instrs[at].arg[1]].imm.f;
        at = instrs[at].arg[0];
    }
    if (at == b->done || instrs[at].op != OP_ROUND || !(fabs(zero) <= UINT8_MAX) || zero != floor(zero)) return -1;
    MapStep step = saturating(DO_QUANTISE, cast->dtype, (int)zero);
    at = instrs[at].arg[0];
    float least;
    if (has_floor(b, at, &least)) {
        step.number[0].f = fminf(fmaxf(step.number[0].f, least), step.number[1].f);
        at = instrs[at].arg[0];
    }
    return add_unary(b, step, term_for(b, at));
}

static int add_cast(Builder *b, int at) {
    const Instr *cast = &b->node->expr.instrs[at];
    int levels = add_quantising(b, cast);
    if (levels >= 0) return levels;
    Dtype to = cast->dtype, from = b->node->expr.instrs[cast->arg[0]].dtype;
    int x = term_for(b, cast->arg[0]);
    if (is_float(from) && is_int8(to)) return add_unary(b, saturating(DO_TO_BYTE, to, 0), x);
    if (is_float(from) && !is_float(to))
        return add_unary(b, (MapStep){{to == SNUG_S32 ? DO_TO_S32 : DO_TO_BOOLEAN}}, x);
    return add_rounding(b, at, is_float(to) && !is_float(from) ? add_unary(b, (MapStep){{DO_TO_FLOAT}}, x) : x);
}

static bool commutes(Opcode op) {
    return op == OP_ADD || op == OP_MUL || (op >= OP_MAX && op <= OP_XOR) || op == OP_EQUAL;
}

/* A choice by whether a float is less or greater than a number; or -1. */
static int add_threshold(Builder *b, const Instr *select) {
    const Instr *instrs = b->node->expr.instrs, *test = &instrs[select->arg[0]];
    if (test->op != OP_LESS || !is_float(instrs[test->arg[0]].dtype)) return -1;
    bool is_below = instrs[test->arg[1]].op == OP_CONSTANT;
    if (is_below == (instrs[test->arg[0]].op == OP_CONSTANT)) return -1;
    int x = term_for(b, test->arg[!is_below]), yes = term_for(b, select->arg[1]), no = term_for(b, select->arg[2]);
    if (is_number(&b->terms[x])) return -1;
    bool keeps_no = is_number(&b->terms[yes]) || (!b->terms[yes].n_args && b->terms[no].n_args);
    MapStep step = {{keeps_no ? DO_KEEP_UNLESS : DO_KEEP_IF},
                    {{(float)instrs[test->arg[is_below]].imm.f}, {0}, {is_below ? -0.f : 0.f}}};
    return add_term(b, step, 3, (int[]){keeps_no ? no : yes, x, keeps_no ? yes : no});
}

static int add_select(Builder *b, const Instr *select) {
    int term = add_threshold(b, select), args[3];
    for (int i = 0; i < 3 && term < 0; i++) args[i] = term_for(b, select->arg[i]);
    return term < 0 ? add_term(b, (MapStep){{DO_SELECT}}, 3, args) : term;
}

static int add_operation(Builder *b, int at) {
    const Instr *instr = &b->node->expr.instrs[at];
    Opcode op = instr->op;
    if (op == OP_SELECT) return add_select(b, instr);
    int args[2] = {0};
    for (int i = 0; i < arity(op); i++) args[i] = term_for(b, instr->arg[i]);
    bool on_floats = is_float(b->node->expr.instrs[instr->arg[0]].dtype);
    if (on_floats && op == OP_MUL && args[0] == args[1]) return add_unary(b, (MapStep){{DO_SQUARE}}, args[0]);
    int action = (on_floats ? DO_FLOATS : DO_INTEGERS) + (int)op;
    int term = add_term(b, (MapStep){{action}}, arity(op), args);
    if (commutes(op))
        b->terms[term].mirror = action;
    else if (on_floats && arity(op) == 2 && op != OP_REM && op != OP_POW)
        b->terms[term].mirror = DO_MIRRORED + (int)op;
    bool may_wrap = !on_floats && (op < OP_MAX || op == OP_SHIFT);
    return may_wrap ? add_rounding(b, at, term) : term;
}

static int term_for(Builder *b, int at) {
    const Instr *instr = &b->node->expr.instrs[at];
    if (!b->term_of[at])
        b->term_of[at] = 1 + (at == b->done              ? add_port(b, b->node->n_in, SNUG_F32)
                              : instr->op == OP_LOAD     ? add_port(b, (int)instr->imm.i, instr->dtype)
                              : instr->op == OP_CONSTANT ? add_number(b, instr)
                              : instr->op == OP_CAST     ? add_cast(b, at)
                                                         : add_operation(b, at));
    return b->term_of[at] - 1;
}

/* ---- Their order ---- */

typedef struct {
    const Builder *builder;
    bool is_ragged;
    MapStep steps[MOST_STEPS];
    int n_steps, accumulated;      /* the term in the accumulator */
    int slot_of[MOST_TERMS];       /* where a step can read the term, or 0 */
    int reads_left[MAX_MAP_SLOTS]; /* of a register */
} Order;

/* 0 if the step does `op` with a slot, 1 if with a number, or else -1. */
static int form_of(const MapStep *step, Opcode op) {
    int offset = step->code.action - (DO_FLOATS + (int)op);
    return !offset ? 0 : offset == BY_NUMBER ? 1 : -1;
}

static void emit(Order *o, MapStep step) {
    MapStep *before = o->n_steps ? &o->steps[o->n_steps - 1] : NULL;
    if (!before || form_of(before, OP_MUL) < 0 || form_of(&step, OP_ADD) < 0) {
        o->steps[o->n_steps++] = step;
        return;
    }
    before->code.action = DO_SCALE_AND_SHIFT + form_of(before, OP_MUL) + 2 * form_of(&step, OP_ADD);
    before->code.slot[1] = step.code.slot[0];
    before->number[1] = step.number[0];
}

static void save(Order *o, int term, int reads) {
    MapProgram *program = o->builder->program;
    int slot = program->n_ports;
    while (o->reads_left[slot] > 0) slot++;
    program->n_registers = (int)max64(program->n_registers, slot + 1 - program->n_ports);
    o->reads_left[slot] = reads;
    o->slot_of[term] = slot;
    emit(o, (MapStep){{DO_SAVE, {slot}}});
}

/* Of two operands, the one that gains more by it goes through the accumulator, and the other is read where it lies. */
static int gain_from_leading(const Order *o, int at) {
    const Term *term = &o->builder->terms[at];
    return is_number(term) ? 0 : !o->slot_of[at] ? (is_port(term) ? 3 : 4) : o->accumulated == at ? 2 : 1;
}

static void set_number(MapStep *step, int operand, LaneValue number) {
    int action = step->code.action;
    step->number[operand] = number;
    if (action < DO_LOAD)
        step->code.action += 1 << operand;
    else if ((action == DO_FLOATS + OP_MAX || action == DO_FLOATS + OP_MIN) && !isnan(number.f))
        step->code.action = action == DO_FLOATS + OP_MAX ? DO_AT_LEAST : DO_AT_MOST;
    else
        step->code.action += BY_NUMBER;
}

/* The action that also loads its narrow operand, or 0. */
static int with_narrow(int action, const Term *operand) {
#define NARROW_CASE(type, kind, op) \
    if (action == DO_##kind + (op) && operand->step.code.action == DO_LOAD + (type)) return DO_##op##_WITH_##type;
    NARROW_OPS(NARROW_CASE)
    return 0;
}

static void compute(Order *o, int at, bool needs_slot);

static void accumulate(Order *o, int at) {
    if (!o->slot_of[at])
        compute(o, at, false);
    else if (o->accumulated != at)
        emit(o, (MapStep){{DO_LOAD + SNUG_F32, {o->slot_of[at]}}});
}

/* Brings a term that has no slot yet into the accumulator, and saves it if it `needs_slot` or has other readers. */
static void compute(Order *o, int at, bool needs_slot) {
    const Term *terms = o->builder->terms, *term = &terms[at];
    MapStep step = term->step;
    int n_args = term->n_args, args[COUNT(term->arg)];
    memcpy(args, term->arg, sizeof args);
    if (term->mirror && gain_from_leading(o, args[1]) > gain_from_leading(o, args[0])) {
        SWAP(args[0], args[1]);
        step.code.action = term->mirror;
    }
    int narrow =
        n_args == 2 && !o->is_ragged && terms[args[1]].uses == 1 ? with_narrow(step.code.action, &terms[args[1]]) : 0;
    if (narrow) step.code = (MapCode){narrow, {terms[args[--n_args]].step.code.slot[0]}};
    for (int i = 1; i < n_args; i++)
        if (!o->slot_of[args[i]] && !is_number(&terms[args[i]])) compute(o, args[i], true);
    if (n_args) accumulate(o, args[0]);
    for (int i = 0; i < n_args; i++) {
        o->reads_left[o->slot_of[args[i]]]--;
        if (i) step.code.slot[i - 1] = o->slot_of[args[i]];
        if (i && is_number(&terms[args[i]])) set_number(&step, i - 1, terms[args[i]].step.number[0]);
    }
    if (is_port(term) && o->is_ragged) step.code.action += DO_LOAD_RAGGED - DO_LOAD;
    emit(o, step);
    o->accumulated = at;
    if (needs_slot || (term->uses > 1 && !is_number(term))) save(o, at, term->uses);
}

/* Whether a map's result would leave the caches before anything reads it, and only push its operands out. */
static bool outgrows_caches(const Problem *problem) {
    const Node *map = problem->node;
    int64_t bytes = node_bytes(map);
    for (int i = 0; i < map->n_in; i++) bytes += min64(node_bytes(map->in[i]), node_bytes(viewed(map->in[i])));
    return map->prim == PRIM_MAP && map->is_final && has_dense_rows(map) &&
           bytes > 4 * problem->cpu->machine.shared_cache;
}

static int store_action(const Problem *problem, bool is_ragged) {
    const Expr *expr = &problem->node->expr;
    int dtype = moved_as(expr->instrs[expr->count - 1].dtype);
    if (is_ragged) return DO_STORE_RAGGED + dtype;
    if (dtype == SNUG_F32 && outgrows_caches(problem)) return DO_STREAM;
    return dtype == SNUG_BF16 && problem->cpu->kernels->multiplies_bf16() ? DO_STORE_BF16_NATIVELY : DO_STORE + dtype;
}

static const MapStep *order_steps(const Problem *problem, const Builder *b, int result, bool is_ragged) {
    Order o = {b, is_ragged, .accumulated = -1};
    for (int at = 0; at < b->n_terms && !is_ragged; at++)
        if (b->terms[at].step.code.action == DO_LOAD + SNUG_F32) o.slot_of[at] = b->terms[at].step.code.slot[0];
    accumulate(&o, result);
    emit(&o, (MapStep){{store_action(problem, is_ragged)}});
    return pool_copy(problem->pool, o.steps, o.n_steps, sizeof *o.steps);
}

static double cycles_of(const Term *term) {
    int action = term->step.code.action, op = action - DO_FLOATS, on_integers = action - DO_INTEGERS;
    if (is_number(term)) return 0;
    if (is_port(term)) return 1.5;
    if (op == OP_POW) return 200;
    if (op == OP_REM || on_integers == OP_REM || on_integers == OP_MOD || on_integers == OP_DIV) return 20;
    return op >= OP_SQRT && op <= OP_GELU ? 8 : op == OP_DIV || action == DO_QUANTISE ? 2 : 1;
}

static const ByteMap *as_byte_map(const Problem *problem, const Builder *b, int result) {
    const Node *node = problem->node;
    const Term *term = &b->terms[result], *first = &b->terms[term->arg[0]], *second = &b->terms[term->arg[1]];
    int op = term->step.code.action - DO_INTEGERS, load = DO_LOAD + node->dtype;
    bool is_simple = op == OP_ADD || op == OP_SUB || op == OP_AND || op == OP_OR || op == OP_XOR;
    if (!is_simple || dtypes[node->dtype].bits != 8 || b->n_terms != 3 || first->step.code.action != load ||
        !(is_number(second) || second->step.code.action == load))
        return NULL;
    ByteMap map = {op, node->dtype == SNUG_BOOLEAN, (uint8_t)second->step.number[0].i};
    return pool_copy(problem->pool, &map, 1, sizeof map);
}

const MapProgram *compile_map(const Problem *problem, int done, double *cycles) {
    const Node *node = problem->node;
    MapProgram *program = NEW(problem->pool, MapProgram, 1);
    Builder b = {node, done, .program = program};
    program->n_ports = 1;
    int result = term_for(&b, node->expr.count - 1);
    program->whole = order_steps(problem, &b, result, false);
    program->ragged = order_steps(problem, &b, result, true);
    program->bytewise = as_byte_map(problem, &b, result);
    program->matrices = pool_copy(problem->pool, b.matrices, program->n_ports, sizeof *b.matrices);
    program->block_lanes = (int)min64(round_up(volume(&node->shape), problem->cpu->kernels->lanes), BLOCK_LANES);
    *cycles += 2; /* for the store */
    for (int at = 0; at < b.n_terms; at++) *cycles += cycles_of(&b.terms[at]);
    return program;
}
