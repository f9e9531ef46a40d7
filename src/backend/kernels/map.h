/* The elementwise interpreter's programs. Its machine has one accumulator, a bundle of vectors that stays in the
 * processor's registers from the first step to the last. A lane holds a float as f32, and any other type as s32. */
#pragma once

#include "backend/kernels/kernels.h"

enum { BUNDLE = 8 }; /* as many vectors as a call passes in registers */

/* What a step does to the accumulator. Its other operands are slots, which are matrices or registers in memory, or else
 * numbers. */
typedef enum {
    DO_SAVE,     /* in slot 0 */
    DO_SPLAT,    /* number 0 */
    DO_AT_LEAST, /* number 0, a float that is not NaN */
    DO_AT_MOST,  /* likewise */
    DO_SQUARE,
    DO_STORE_BF16_NATIVELY, /* where the processor multiplies those */
    DO_STREAM,   /* stores 32-bit lanes past the caches, if it can. Other threads see them only after a full fence */
    DO_TO_FLOAT, /* from an integer */
    DO_TO_S32,   /* truncates and saturates */
    DO_TO_BYTE,  /* the same, at numbers 0 and 1 */
    DO_TO_BOOLEAN,
    DO_QUANTISE, /* clamps to numbers 0 and 1, rounds, and adds the integer that is number 2; NaN gives 0 */
    DO_SELECT,   /* operand 0 if it is true, or else operand 1. Add 1 << i if operand i is a number */
    DO_SCALE_AND_SHIFT = DO_SELECT + 4, /* by operands 0 and 1, rounding twice. Add the same for numbers */
    /* These two test whether slot 0 exceeds number 0, after an XOR of both with number 2. They keep the accumulator or
     * take operand 1. Add 2 if that is a number. */
    DO_KEEP_IF = DO_SCALE_AND_SHIFT + 4,
    DO_KEEP_UNLESS,
    /* Add a Dtype to these. The ragged ones are for a bundle that lacks some vectors or lanes. A store is the end. */
    DO_LOAD = DO_KEEP_IF + 4,
    DO_LOAD_RAGGED = DO_LOAD + DTYPE_COUNT,
    DO_STORE = DO_LOAD_RAGGED + DTYPE_COUNT,
    DO_STORE_RAGGED = DO_STORE + DTYPE_COUNT,
    DO_ROUND_TO = DO_STORE_RAGGED + DTYPE_COUNT,
    /* Add an Opcode to these, and BY_NUMBER if its second operand is number 0 rather than slot 0. */
    DO_INTEGERS = DO_ROUND_TO + DTYPE_COUNT,
    DO_FLOATS = DO_INTEGERS + OP_SELECT,
    DO_MIRRORED = DO_FLOATS + OP_SELECT, /* on floats, with the accumulator as the second operand */
    BY_NUMBER = 3 * OP_SELECT,
    DO_NARROW = DO_INTEGERS + 2 * BY_NUMBER, /* the first of NARROW_OPS */
} Action;

/* The commonest operations also come with a narrow slot 0, which saves it a trip through a register. */
// clang-format off
#define NARROW_OPS(X) \
    X(SNUG_F16, FLOATS, OP_ADD) X(SNUG_F16, FLOATS, OP_SUB) X(SNUG_F16, FLOATS, OP_MUL) \
    X(SNUG_BF16, FLOATS, OP_ADD) X(SNUG_BF16, FLOATS, OP_SUB) X(SNUG_BF16, FLOATS, OP_MUL)
// clang-format on

#define NARROW_ACTION(type, kind, op) DO_##op##_WITH_##type,
enum { BEFORE_NARROW = DO_NARROW - 1, NARROW_OPS(NARROW_ACTION) ACTION_COUNT };

typedef union {
    float f;
    int32_t i;
} LaneValue;

/* Only loads and stores take ragged slots. */
typedef struct {
    uint16_t action;
    uint8_t slot[2];
} MapCode;

typedef struct {
    MapCode code;
    LaneValue number[3];
} MapStep;

enum { MAX_MAP_SLOTS = 3 * MAX_INSTRS };

/* A whole program that is one addition, subtraction or logical operation on bytes. */
typedef struct {
    Opcode op;
    bool on_booleans;
    uint8_t number; /* the second operand, if there is only one matrix */
} ByteMap;

/* The slots are the ports, of which the result is the first, and then the registers. */
struct MapProgram {
    int n_ports, n_registers;
    int block_lanes;               /* the room that a port has for a part of its matrix; whole vectors */
    const int *matrices;           /* of the ports, from the second on */
    const MapStep *whole, *ragged; /* the same computation for the two kinds of bundle */
    const ByteMap *bytewise;       /* or NULL */
};

static inline int64_t map_scratch_lanes(const MapProgram *program, int lanes) {
    return program->n_ports * program->block_lanes + program->n_registers * BUNDLE * lanes;
}
