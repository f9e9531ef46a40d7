/* A map takes in each operand that it alone reads: other maps, and one step, whose epilogue it becomes. The fused node
 * has the map's place in the order, where all its other operands are already computed. */
#include "passes/match.h"
#include "passes/passes.h"

typedef struct {
    const Node *step; /* or NULL */
    Value operands[MAX_OPERANDS];
    int reads[MAX_OPERANDS]; /* how many of an operand's uses are inside the fusion */
    Instr instrs[MAX_INSTRS];
    int n_operands, n_instrs;
    const char *origin;
} Fusion;

static int emit(Fusion *f, Instr instr) {
    f->instrs[f->n_instrs] = instr;
    return f->n_instrs++;
}

static int emit_load(Fusion *f, Value x, int reads) {
    Number value;
    if (is_scalar(x, &value)) return emit(f, (Instr){OP_CONSTANT, x->dtype, .imm = value});
    for (int at = 0; at < f->n_instrs; at++) {
        if (f->instrs[at].op != OP_LOAD || f->operands[f->instrs[at].imm.i] != x) continue;
        f->reads[f->instrs[at].imm.i] += reads;
        return at;
    }
    f->operands[f->n_operands] = x;
    f->reads[f->n_operands] = reads;
    return emit(f, (Instr){OP_LOAD, x->dtype, .imm.i = f->n_operands++});
}

static int emit_moved(Fusion *f, Instr instr, const int *moved) {
    for (int i = 0; i < arity(instr.op); i++) instr.arg[i] = moved[instr.arg[i]];
    return emit(f, instr);
}

/* Emits what computes `node` and returns the instruction that has its value. */
static int emit_node(Fusion *f, const Node *node) {
    if (node->prim != PRIM_MAP) f->step = node;
    if (!node->expr.count) return emit(f, (Instr){OP_RESULT, node->dtype});
    int moved[MAX_INSTRS];
    for (int at = 0; at < node->expr.count; at++) {
        Instr instr = node->expr.instrs[at];
        moved[at] = instr.op == OP_LOAD ? emit_load(f, node->in[instr.imm.i], 1) : emit_moved(f, instr, moved);
    }
    return moved[node->expr.count - 1];
}

static void take_in(Pool *pool, Fusion *f, int operand) {
    const Fusion before = *f;
    const Node *source = before.operands[operand];
    *f = (Fusion){.step = before.step, .origin = joined_origins(pool, source->origin, before.origin)};
    int value = emit_node(f, source), moved[MAX_INSTRS];
    for (int at = 0; at < before.n_instrs; at++) {
        Instr instr = before.instrs[at];
        if (instr.op != OP_LOAD)
            moved[at] = emit_moved(f, instr, moved);
        else if (instr.imm.i == operand)
            moved[at] = value;
        else
            moved[at] = emit_load(f, before.operands[instr.imm.i], before.reads[instr.imm.i]);
    }
}

/* Vector code has 32-bit lanes and no coordinates; what needs more would slow down whatever it joined. */
static bool is_vectorisable(const Node *node) {
    for (int at = 0; at < node->expr.count; at++)
        if (!fits_lane(node->expr.instrs[at].dtype) || node->expr.instrs[at].op == OP_INDEX) return false;
    return fits_lane(node->dtype);
}

/* Its readers can do that themselves, and the narrow values take less memory. */
static bool is_widening(const Node *map) {
    return is_op(map, OP_CAST) && map->n_in == 1 && dtypes[map->in[0]->dtype].bits < dtypes[map->dtype].bits;
}

/* Each reader widens such a tensor more cheaply than it would load the result. */
static bool only_widens(const Node *x) {
    return x->prim == PRIM_MAP && x->expr.count == 2 && is_widening(x) && dtypes[x->in[0]->dtype].bits == 16 &&
           !is_step(x->in[0]) && has_dense_rows(x->in[0]);
}

static bool cpu_fuses(const Fusion *f, const Node *x, const Node *map) {
    if (x->prim == PRIM_MAP) return true;
    if (is_int8(x->dtype) && !is_int8(map->dtype)) return false; /* its readers widen bytes as cheaply */
    /* An epilogue runs in place on what the step stored, unless that is a norm or a product of quads. */
    return !f->step && dtypes[core_dtype(x)].bits == 32 &&
           (dtypes[map->dtype].bits == 32 || multiplies_quads(x) || x->prim == PRIM_NORM);
}

/* Its epilogues run in registers, so their types are free. */
static bool gpu_fuses(const Fusion *f, const Node *x, const Node *map) {
    if (is_widening(map)) return false;
    return is_int8(x->dtype) ? cpu_fuses(f, x, map) : x->prim == PRIM_MAP || !f->step;
}

static bool may_take_in(const Graph *g, const Fusion *f, const Node *map, int operand) {
    const Node *x = f->operands[operand];
    int core = f->step ? f->step->n_core : 0;
    if (!is_step(x) || x->prim > PRIM_CONV || (x->uses != f->reads[operand] && !only_widens(x)) ||
        !same_extents(x, map) || x->constant != map->constant || !is_vectorisable(x) ||
        core + f->n_operands + x->n_in >= MAX_OPERANDS || f->n_instrs + x->expr.count >= MAX_INSTRS)
        return false;
    return (g->is_for_gpu && !x->constant ? gpu_fuses : cpu_fuses)(f, x, map);
}

/* The latest operand goes first: it has to be computed last anyway. */
static int next_operand(const Graph *g, const Fusion *f, const Node *map) {
    int best = -1;
    for (int i = 0; i < f->n_operands; i++)
        if (may_take_in(g, f, map, i) && (best < 0 || f->operands[i]->id > f->operands[best]->id)) best = i;
    return best;
}

static Value fuse_map(Graph *g, Value map, void *context) {
    (void)context;
    if (map->prim != PRIM_MAP) return KEEP;
    Fusion f = {.origin = map->origin};
    emit_node(&f, map);
    for (int i; is_vectorisable(map) && (i = next_operand(g, &f, map)) >= 0;) take_in(g->pool, &f, i);

    Node fused = f.step ? *f.step : *map;
    Value inputs[MAX_OPERANDS];
    for (int i = 0; i < fused.n_core; i++) inputs[i] = fused.in[i];
    for (int i = 0; i < f.n_operands; i++) inputs[fused.n_core + i] = f.operands[i];
    for (int at = 0; at < f.n_instrs; at++)
        if (f.instrs[at].op == OP_LOAD) f.instrs[at].imm.i += fused.n_core;
    fused.in = inputs;
    fused.n_in = fused.n_core + f.n_operands;
    fused.expr = (Expr){f.n_instrs, pool_copy(g->pool, f.instrs, f.n_instrs, sizeof(Instr))};
    fused.dtype = map->dtype;
    fused.name = map->name;
    fused.origin = f.origin;
    return add_node(g, fused);
}

void fuse(Graph *g) { rewrite(g, fuse_map, NULL); }
