#include "seeded.h"

#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "formats/ports.h"
#include "graph/reference.h"

static void merge_role(Role *role, Role more) {
    role->fan_in = max64(role->fan_in, more.fan_in);
    if (more.indexes) role->indexes = role->indexes ? min64(role->indexes, more.indexes) : more.indexes;
    role->positive |= more.positive;
}

static bool needs_positive(Opcode op, int arg) {
    if (op == OP_DIV || op == OP_REM || op == OP_MOD) return arg == 1;
    return arg == 0 && (op == OP_SQRT || op == OP_LOG || op == OP_LOG1P || op == OP_POW);
}

/* An index that is tested against an extent should pass, and one that constants are added to must leave them room. */
static int64_t index_bound(Graph *g, const Node *map, int arg, int64_t bound) {
    Opcode op = map->expr.instrs[map->expr.count - 1].op;
    if (!bound || map->n_in != 2 || is_float(map->in[0]->dtype) || (op != OP_ADD && (op != OP_LESS || arg)))
        return bound;
    Value other = map->in[1 - arg];
    const void *values = other->constant ? evaluate(g, other) : NULL;
    int64_t largest = 0;
    for (int64_t i = 0; values && i < volume(&other->shape); i++)
        largest = max64(largest, load_number(other->dtype, values, i).i);
    return op == OP_ADD ? max64(bound - largest, 1) : largest ? min64(bound, largest) : bound;
}

/* A map hands its own role back to its operands, as when weights are converted or a variance gets its epsilon. */
static void trace_map(Graph *g, const Node *map, Role *roles) {
    Role by_instr[MAX_INSTRS] = {0};
    by_instr[map->expr.count - 1] = roles[map->id];
    for (int i = map->expr.count - 1; i >= 0; i--) {
        const Instr *instr = &map->expr.instrs[i];
        if (instr->op == OP_LOAD) merge_role(&roles[map->in[instr->imm.i]->id], by_instr[i]);
        for (int arg = 0; arg < arity(instr->op); arg++) {
            Role role = by_instr[i];
            role.indexes = index_bound(g, map, arg, role.indexes);
            role.positive |= needs_positive(instr->op, arg);
            merge_role(&by_instr[instr->arg[arg]], role);
        }
    }
}

static Role second_operand_role(const Node *node) {
    const Node *first = node->in[0], *second = node->in[1];
    if (node->prim == PRIM_MATMUL) return (Role){.fan_in = last_extent(first)};
    if (node->prim == PRIM_CONV) return (Role){.fan_in = volume(&second->shape) / max64(last_extent(second), 1)};
    return (Role){.indexes = first->shape.dim[node->along.axis]};
}

Role *input_roles(Graph *g) {
    Role *roles = NEW(g->pool, Role, g->n_nodes), *by_port = NEW(g->pool, Role, g->n_inputs);
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        switch (node->prim) {
        case PRIM_INPUT: merge_role(&by_port[node->port], roles[id]); break;
        case PRIM_MAP: trace_map(g, node, roles); break;
        case PRIM_ATTENTION:
            merge_role(&roles[node->in[KEYS]->id], (Role){.fan_in = last_extent(node->in[KEYS])});
            break;
        case PRIM_MATMUL:
        case PRIM_CONV:
        case PRIM_GATHER:
        case PRIM_SCATTER: merge_role(&roles[node->in[1]->id], second_operand_role(node)); break;
        default:
            for (int i = 0; i < node->n_in && !is_step(node); i++) merge_role(&roles[node->in[i]->id], roles[id]);
        }
    }
    return by_port;
}

/* `uniform` is in [0, 1). Floats have unit variance, and keep it through a product with weights. */
static Number seeded_number(Dtype dtype, Role role, double uniform) {
    if (is_float(dtype)) {
        double scale = 1 / sqrt((double)max64(role.fan_in, 1));
        return (Number){.f = scale * (role.positive ? 0.5 + uniform : sqrt(3) * (2 * uniform - 1))};
    }
    /* Narrow integers are quantised values; wide ones are masks, counts and zero points. */
    bool narrow = dtypes[dtype].bits <= 8;
    int64_t lowest = narrow && !role.indexes ? max64(dtypes[dtype].lowest, -8) : 0;
    int64_t highest = min64(dtypes[dtype].highest, role.indexes ? role.indexes - 1 : narrow ? 8 : 1);
    if (role.positive) lowest = min64(1, highest);
    return (Number){.i = lowest + (int64_t)(uniform * (double)(highest - lowest + 1))};
}

void fill_seeded(const snug_tensor *port, Role role, uint64_t seed, void *data) {
    unsigned name_hash;
    HASH_VALUE(port->name, strlen(port->name), name_hash);
    uint64_t mixed = (seed + name_hash) * 0x9e3779b97f4a7c15; /* so that close seeds give unlike streams */
    unsigned short state[3] = {mixed >> 16, mixed >> 32, mixed >> 48};
    for (Cursor c = first_element(port); !c.done; next_element(&c))
        store_number(port->dtype, data, c.offset, seeded_number(port->dtype, role, erand48(state)));
}
