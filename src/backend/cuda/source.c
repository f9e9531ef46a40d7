#include "backend/cuda/source.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void append(Kernel *k, const char *format, va_list arguments) {
    enum { LONGEST_PIECE = 512 };
    if (k->script->is_draft) return;
    if (k->size + LONGEST_PIECE > k->room) {
        char *larger = NEW(k->script->pool, char, k->room = 2 * k->room + 8 * LONGEST_PIECE);
        k->text = k->size ? memcpy(larger, k->text, k->size) : larger;
    }
    k->size += vsnprintf(k->text + k->size, LONGEST_PIECE, format, arguments);
}

static PRINTF(2) void put(Kernel *k, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(k, format, arguments);
    va_end(arguments);
}

void say(Kernel *k, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(k, format, arguments);
    va_end(arguments);
    put(k, "\n");
}

static long long noted(Kernel *k, int64_t number) {
    k->largest = max64(k->largest, llabs(number));
    return number;
}

void say_index(Kernel *k, const char *name, int64_t value) {
    say(k, "constexpr Index %s = %lld;", name, noted(k, value));
}

/* ---- Operands ---- */

int widest_run(const Work *work, int64_t extent) {
    enum { LONGEST = 8 };
    int narrowest = element_bytes(work->out.dtype);
    for (int i = 0; i < work->n_in; i++) narrowest = (int)min64(narrowest, element_bytes(work->in[i].dtype));
    return (int)min64(min64(WIDEST_ACCESS / narrowest, LONGEST), extent & -extent);
}

static bool is_packed(const Operand *x, int axis, int width) {
    if (width == 1 || dtypes[x->dtype].bits < 8 || x->strides.dim[axis] != 1) return false;
    for (int other = 0; other < x->shape.rank; other++)
        if (other != axis && x->strides.dim[other] % width) return false;
    return x->alignment >= min64(width * element_bytes(x->dtype), WIDEST_ACCESS);
}

static void write_tensor(Kernel *k, int index, int axis, int width) {
    const Work *work = k->work;
    bool is_out = index == work->n_in;
    const Operand *x = is_out ? &work->out : &work->in[index];
    is_out ? put(k, "using Out") : put(k, "using In%d", index);
    put(k, " = Tensor<%d, %s, %d, %d", index, x->is_tf32 ? "tf32" : dtypes[x->dtype].name, x->starts_odd,
        is_packed(x, axis, width));
    for (int i = 0; i < work->out.shape.rank; i++)
        put(k, ", %lld", i < x->shape.rank ? noted(k, x->strides.dim[i]) : 0);
    say(k, ", %lld>;", is_out ? noted(k, work->slab_stride) : 0);
    noted(k, span_of(&x->shape, &x->strides));
    noted(k, volume(&x->shape));
}

/* ---- Epilogues ---- */

static const char *const functions[] = {
    [OP_NEG] = "negate",       [OP_ABS] = "absolute",
    [OP_ROUND] = "rint",       [OP_FLOOR] = "floor",
    [OP_SQRT] = "sqrt",        [OP_EXP] = "exp",
    [OP_EXPM1] = "expm1",      [OP_LOG] = "log",
    [OP_LOG1P] = "log1p",      [OP_SIN] = "sin",
    [OP_COS] = "cos",          [OP_TANH] = "tanh",
    [OP_ERF] = "erf",          [OP_SIGMOID] = "sigmoid",
    [OP_SILU] = "silu",        [OP_GELU_SLOPE] = "gelu_slope",
    [OP_GELU] = "gelu",        [OP_HARDSWISH] = "hardswish",
    [OP_ADD] = "add",          [OP_SUB] = "subtract",
    [OP_MUL] = "multiply",     [OP_DIV] = "divide",
    [OP_REM] = "remainder_of", [OP_POW] = "power",
    [OP_MAX] = "maximum",      [OP_MIN] = "minimum",
    [OP_AND] = "both",         [OP_OR] = "either",
    [OP_XOR] = "just_one",     [OP_MOD] = "modulo",
    [OP_SHIFT] = "shift",      [OP_EQUAL] = "equal",
    [OP_LESS] = "less",        [OP_LESS_EQUAL] = "less_equal",
    [OP_SELECT] = "where",
};

static void put_constant(Kernel *k, const Instr *instr) {
    Dtype stored = is_float(instr->dtype) ? wide_float(instr->dtype) : SNUG_S64;
    unsigned long long bits = 0;
    store_number(stored, &bits, 0, instr->imm);
    put(k, "%s::decode(%#llx)", dtypes[stored].name, bits);
}

/* A narrow float is rounded before it is cast, unless it has just been. */
static Dtype cast_source(const Instr *operand) {
    bool is_rounded = operand->op == OP_LOAD || operand->op == OP_CAST;
    return is_rounded && is_float(operand->dtype) ? wide_float(operand->dtype) : operand->dtype;
}

static void write_instruction(Kernel *k, const Instr *instrs, int at) {
    const Instr *instr = &instrs[at];
    const char *type = dtypes[instr->dtype].name;
    put(k, "    auto v%d = wrapped<%s>(", at, type);
    switch (instr->op) {
    case OP_LOAD: put(k, "operands.in%d[i]", (int)instr->imm.i); break;
    case OP_RESULT: put(k, "result"); break;
    case OP_CONSTANT: put_constant(k, instr); break;
    case OP_INDEX: put(k, "point.at[%d]", (int)instr->imm.i); break;
    case OP_CAST: put(k, "cast<%s, %s>(v%d)", type, dtypes[cast_source(&instrs[*instr->arg])].name, *instr->arg); break;
    default:
        put(k, "%s(v%d", functions[instr->op], *instr->arg);
        for (int i = 1; i < arity(instr->op); i++) put(k, ", v%d", instr->arg[i]);
        put(k, ")");
    }
    say(k, ");");
}

static void write_epilogue(Kernel *k) {
    const Work *work = k->work;
    say(k, "using Core = %s;\nconstexpr bool ADDS_ATOMICALLY = %d;", dtypes[work->core].name, work->adds_atomically);
    put(k, "struct Operands {");
    for (int i = work->n_core; i < work->n_in; i++) put(k, " Run<In%d::Type, WIDTH> in%d;", i, i);
    put(k, " };\nINLINE Operands fetch(const Arguments &arguments, const Point &point) { return {");
    for (int i = work->n_core; i < work->n_in; i++) put(k, "In%d::load(arguments, point), ", i);
    say(k, "}; }\nINLINE auto evaluate(const Operands &operands, int i, const Point &point, Core::Value result) {");
    for (int at = 0; at < work->expr.count; at++) write_instruction(k, work->expr.instrs, at);
    work->expr.count ? say(k, "    return v%d;", work->expr.count - 1) : say(k, "    return result;");
    say(k, "}\n#include \"finish.cuh\"");
}

/* ---- Kernels ---- */

Kernel begin_kernel(Script *script, const Work *work, int axis, int width) {
    Kernel k = {script, work};
    if (script->is_draft) return k;
    say(&k, "constexpr int RANK = %d, OPERANDS = %d, AXIS = %d, WIDTH = %d;\n#include \"tensor.cuh\"",
        work->out.shape.rank + 1, work->n_in + 1, axis, width);
    for (int i = 0; i <= work->n_in; i++) write_tensor(&k, i, axis, width);
    write_epilogue(&k);
    return k;
}

void say_walk(Kernel *k, const char *name, const Walk *walk) {
    put(k, "using %s = Walk<", name);
    for (int i = 0; i < walk->count && noted(k, walk_count(walk)); i++) {
        const Digit *d = &walk->digits[i];
        int64_t steps[] = {d->strides[LEFT], d->strides[RIGHT], d->position_step, d->out_step};
        put(k, "%sDigit<%lld, %lld, %lld, %d, %lld, %d, %lld>", i ? ", " : "", (long long)d->extent,
            (long long)steps[0], (long long)steps[1], d->position_axis, (long long)steps[2], d->out_axis,
            (long long)steps[3]);
        for (int s = 0; s < COUNT(steps); s++) noted(k, steps[s] * (d->extent - 1));
    }
    say(k, ">;");
}

static void put_numbers(Kernel *k, const int64_t *numbers, int count) {
    for (int i = 0; i < count; i++) put(k, "%s%lld", i ? ", " : "", noted(k, numbers[i]));
}

void write_contraction(Kernel *k, const Contraction *c, int64_t splits) {
    say_walk(k, "Depth", &c->depth);
    say_index(k, "DEPTH", walk_count(&c->depth));
    say_index(k, "SPLITS", splits);
    noted(k, splits * k->work->slab_stride);
    put(k, "constexpr int FILL = %d, COUNTS_PADDING = %d;\nINLINE Spot origin() { return {", c->fill,
        c->counts_padding);
    put_numbers(k, c->offsets, COUNT(c->offsets));
    put(k, ", {");
    put_numbers(k, c->position, MAX_SPATIAL);
    put(k, "}, {{");
    put_numbers(k, c->out.dim, k->work->out.shape.rank);
    put(k, "}}}; }\nINLINE bool is_inside(const Spot &spot) { return is_within<");
    put_numbers(k, c->limits, MAX_SPATIAL);
    say(k, ">(spot); }");
}

/* Indices have 32 bits if the few numbers that add up to one are all well below the limit. */
void end_kernel(Kernel *k, const char *file, Grid grid, int passes) {
    enum { SMALL = 1 << 29 };
    Script *script = k->script;
    if (script->is_draft) return;
    if (grid.blocks > INT32_MAX) fail(script->pool, SNUG_UNSUPPORTED, "a tensor is too large for a CUDA grid");
    const char *source =
        pool_printf(script->pool, "using Index = %s;\n%sconstexpr int THREADS = %d;\n#include \"%s\"\n",
                    k->largest < SMALL ? "int" : "long long", k->text, grid.threads, file);
    for (int pass = 0; pass < passes; pass++)
        add_launch(script, k->work, (Launch){.source = source, .grid = grid, .pass = pass});
}
