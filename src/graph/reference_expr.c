/* What an expression means, one element at a time. */
#include <math.h>

#include "graph/reference_internal.h"

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double apply_to_floats(Opcode op, double a, double b) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return fabs(a);
    case OP_ROUND: return rint(a);
    case OP_FLOOR: return floor(a);
    case OP_SQRT: return sqrt(a);
    case OP_EXP: return exp(a);
    case OP_EXPM1: return expm1(a);
    case OP_LOG: return log(a);
    case OP_LOG1P: return log1p(a);
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_SIGMOID: return sigmoid(a);
    case OP_SILU: return a * sigmoid(a);
    case OP_GELU_SLOPE: return erfc(-a * M_SQRT1_2) / 2 + a * exp(-a * a / 2) / sqrt(2 * M_PI);
    case OP_GELU: return a / 2 * erfc(-a * M_SQRT1_2);
    case OP_HARDSWISH: return a * fmin(fmax(a / 6 + 0.5, 0), 1);
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_REM: return fmod(a, b);
    case OP_POW: return pow(a, b);
    case OP_MAX: return a > b || isnan(a) ? a : b;
    case OP_MIN: return a < b || isnan(a) ? a : b;
    default: return NAN;
    }
}

/* A negative exponent gives the truncated quotient. */
static uint64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    uint64_t power = 1, square = base;
    for (uint64_t bits = exponent; bits; bits >>= 1, square *= square)
        if (bits & 1) power *= square;
    return power;
}

static uint64_t shift(int64_t x, int64_t count) {
    if (count < 0) return x >> -max64(count, -63);
    return count < 64 ? (uint64_t)x << count : 0;
}

static uint64_t apply_to_integers(Opcode op, int64_t a, int64_t b) {
    uint64_t bits = a;
    switch (op) {
    case OP_NEG: return -bits;
    case OP_ABS: return a < 0 ? -bits : bits;
    case OP_ADD: return bits + b;
    case OP_SUB: return bits - b;
    case OP_MUL: return bits * b;
    case OP_DIV: return b == 0 ? 0 : b == -1 ? -bits : (uint64_t)(a / b);
    case OP_REM: return b == 0 || b == -1 ? 0 : a % b;
    case OP_POW: return integer_power(a, b);
    case OP_MAX: return max64(a, b);
    case OP_MIN: return min64(a, b);
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_MOD: return modulo64(a, b);
    case OP_SHIFT: return shift(a, b);
    default: return 0;
    }
}

Number apply_opcode(Opcode op, Dtype dtype, Number a, Number b) {
    bool real = is_float(dtype);
    switch (op) {
    case OP_EQUAL: return (Number){.i = real ? a.f == b.f : a.i == b.i};
    case OP_LESS: return (Number){.i = real ? a.f < b.f : a.i < b.i};
    case OP_LESS_EQUAL: return (Number){.i = real ? a.f <= b.f : a.i <= b.i};
    default:
        return real ? (Number){.f = apply_to_floats(op, a.f, b.f)}
                    : (Number){.i = (int64_t)apply_to_integers(op, a.i, b.i)};
    }
}

int64_t broadcast_offset(const Step *step, int input, const Shape *index) {
    const Shape *shape = &step->node->in[input]->shape;
    const Tensor *tensor = &step->in[input];
    const int64_t *position = index->dim + (index->rank - shape->rank);
    int64_t offset = tensor->offset;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dim[axis] != 1) offset += position[axis] * tensor->strides[axis];
    return offset;
}

/* Between instructions a narrow float has the precision of f32. */
static Number rounded(Dtype dtype, Number x) {
    return convert_number(is_float(dtype) ? wide_float(dtype) : dtype, dtype, x);
}

static Number run_operation(const Expr *expr, const Instr *instr, const Number *values) {
    Dtype from = expr->instrs[instr->arg[0]].dtype;
    Number a = values[instr->arg[0]], b = arity(instr->op) > 1 ? values[instr->arg[1]] : a;
    if (instr->op == OP_SELECT) return a.i ? b : values[instr->arg[2]];
    if (instr->op == OP_CAST) return convert_number(instr->dtype, from, convert_number(from, from, a));
    return rounded(instr->dtype, apply_opcode(instr->op, from, a, b));
}

Number load_input(const Step *step, int input, const Shape *index) {
    return load_number(step->in[input].dtype, step->in[input].data, broadcast_offset(step, input, index));
}

Number run_expr(const Step *step, const Expr *expr, const Shape *index, Number result) {
    Number values[MAX_INSTRS], last = result;
    for (int i = 0; i < expr->count; i++) {
        const Instr *instr = &expr->instrs[i];
        switch (instr->op) {
        case OP_LOAD: last = load_input(step, (int)instr->imm.i, index); break;
        case OP_RESULT: last = rounded(instr->dtype, result); break;
        case OP_CONSTANT: last = instr->imm; break;
        case OP_INDEX: last = convert_number(instr->dtype, SNUG_S64, (Number){.i = index->dim[instr->imm.i]}); break;
        default: last = run_operation(expr, instr, values);
        }
        values[i] = last;
    }
    return last;
}

void finish_element(const Step *step, const Shape *index, Number result) {
    store_number(step->out->dtype, step->out->data, offset_at(step->out, index),
                 run_expr(step, &step->node->expr, index, result));
}
