/* Maps of one operation each; fuse() joins them later. */
#include "graph/builders/checks.h"

Shape broadcast_shapes(Graph *g, const Shape *a, const Shape *b) {
    const Shape *shorter = a->rank < b->rank ? a : b;
    Shape joint = a->rank < b->rank ? *b : *a;
    for (int own = 0, axis = joint.rank - shorter->rank; own < shorter->rank; own++, axis++) {
        int64_t extent = shorter->dim[own];
        REQUIRE(g, extent == 1 || joint.dim[axis] == 1 || extent == joint.dim[axis],
                "shapes %s and %s do not broadcast", shape_text(g->pool, a), shape_text(g->pool, b));
        if (extent != 1) joint.dim[axis] = extent;
    }
    return joint;
}

static Value map_of(Graph *g, Node node, const Instr *instrs, int count) {
    node.prim = PRIM_MAP;
    node.dtype = instrs[count - 1].dtype;
    node.expr = (Expr){count, pool_copy(g->pool, instrs, count, sizeof *instrs)};
    return add_node(g, node);
}

static Value operation(Graph *g, Opcode op, Dtype dtype, Value *operands) {
    Node node = {.in = operands, .n_in = arity(op)};
    for (int i = 0; i < node.n_in; i++) node.shape = broadcast_shapes(g, &node.shape, &operands[i]->shape);
    Instr instrs[4];
    for (int i = 0; i < node.n_in; i++) {
        operands[i] = with_rank(g, operands[i], node.shape.rank);
        instrs[i] = (Instr){OP_LOAD, operands[i]->dtype, .imm.i = i};
    }
    instrs[node.n_in] = (Instr){op, dtype, .arg = {0, 1, 2}};
    return map_of(g, node, instrs, node.n_in + 1);
}

Value copy(Graph *g, Value x) {
    return map_of(g, (Node){.shape = x->shape, INPUTS(x)}, &(Instr){OP_LOAD, x->dtype}, 1);
}

Value iota(Graph *g, Dtype dtype, Shape shape, int axis) {
    REQUIRE(g, axis >= 0 && axis < shape.rank, "shape %s has no axis %d", shape_text(g->pool, &shape), axis);
    Shape line = shape;
    for (int other = 0; other < shape.rank; other++)
        if (other != axis) line.dim[other] = 1;
    Dtype index = shape.dim[axis] > INT32_MAX ? SNUG_S64 : SNUG_S32;
    Value x = map_of(g, (Node){.shape = line}, &(Instr){OP_INDEX, index, .imm.i = axis}, 1);
    return broadcast(g, cast(g, x, dtype), shape);
}

Value cast(Graph *g, Value x, Dtype dtype) { return x->dtype == dtype ? x : operation(g, OP_CAST, dtype, &x); }

static void check_domain(Graph *g, Opcode op, Dtype dtype) {
    bool wants_float = op >= OP_ROUND && op <= OP_HARDSWISH, wants_integer = op >= OP_AND && op <= OP_SHIFT;
    REQUIRE(g, is_float(dtype) ? !wants_integer : !wants_float, "the operation is not defined on %s",
            dtypes[dtype].name);
}

Value unary(Graph *g, Opcode op, Value x) {
    check_domain(g, op, x->dtype);
    return operation(g, op, x->dtype, &x);
}

Value binary(Graph *g, Opcode op, Value a, Value b) {
    check_same_type(g, a, b);
    check_domain(g, op, a->dtype);
    return operation(g, op, op >= OP_EQUAL ? SNUG_BOOLEAN : a->dtype, (Value[]){a, b});
}

Value where(Graph *g, Value condition, Value a, Value b) {
    REQUIRE(g, condition->dtype == SNUG_BOOLEAN, "the condition is %s, not boolean", dtypes[condition->dtype].name);
    check_same_type(g, a, b);
    return operation(g, OP_SELECT, a->dtype, (Value[]){condition, a, b});
}
