/* An elementwise expression: the body of a map, and every epilogue. */
#pragma once

#include "base/dtype.h"

/* NaN passes through every float operation, MAX and MIN too. Integer results wrap; a zero divisor gives 0. */
typedef enum {
    OP_LOAD,     /* the node's input `imm.i` */
    OP_RESULT,   /* what the node's primitive computed */
    OP_CONSTANT, /* `imm` */
    OP_INDEX,    /* the element's coordinate on axis `imm.i` */
    OP_CAST,     /* as convert_number */
    OP_NEG,
    OP_ABS,
    OP_ROUND, /* ties to even; from here to OP_HARDSWISH, floats only */
    OP_FLOOR,
    OP_SQRT,
    OP_EXP,
    OP_EXPM1,
    OP_LOG,
    OP_LOG1P,
    OP_SIN,
    OP_COS,
    OP_TANH,
    OP_ERF,
    OP_SIGMOID,
    OP_SILU,
    OP_GELU_SLOPE,
    OP_GELU, /* by erf */
    OP_HARDSWISH,
    OP_ADD,
    OP_SUB,
    OP_MUL,
    OP_DIV, /* integers truncate */
    OP_REM, /* has the dividend's sign */
    OP_POW,
    OP_MAX,
    OP_MIN,
    OP_AND, /* bitwise, on integers and booleans */
    OP_OR,
    OP_XOR,
    OP_MOD,   /* integers: a remainder with the divisor's sign */
    OP_SHIFT, /* integers: left, or right by a negative count, filling with the sign */
    OP_EQUAL, /* the three comparisons give booleans */
    OP_LESS,
    OP_LESS_EQUAL,
    OP_SELECT, /* arg 0 ? arg 1 : arg 2 */
} Opcode;

static inline int arity(Opcode op) { return op < OP_CAST ? 0 : op < OP_ADD ? 1 : op < OP_SELECT ? 2 : 3; }

/* Arithmetic on a narrow float type may keep f32 precision until it is stored or cast. */
typedef struct {
    Opcode op;
    Dtype dtype; /* of the result */
    int arg[3];  /* earlier instructions */
    Number imm;
} Instr;

enum { MAX_INSTRS = 48 };

/* Its value is that of the last instruction. */
typedef struct {
    int count;
    const Instr *instrs;
} Expr;

/* The only instruction that reads another, and only once; or NULL. */
static inline const Instr *sole_reader(const Expr *expr, int at) {
    const Instr *reader = NULL;
    int reads = 0;
    for (const Instr *instr = expr->instrs + at + 1; instr < expr->instrs + expr->count; instr++)
        for (int i = 0; i < arity(instr->op); i++)
            if (instr->arg[i] == at) reader = instr, reads++;
    return reads == 1 ? reader : NULL;
}
