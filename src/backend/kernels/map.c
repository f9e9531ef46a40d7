/* The elementwise interpreter. It runs one instruction at a time over a block that fits a register in L1, so that the
 * cost of decoding vanishes; f32 and s32 matrices with dense rows serve as registers where they lie. */
#include "backend/kernels/convert.h"
#include "backend/kernels/functions.h"

/* Element j of row i is at data + i * row_stride + (j & mask). A mask of 0 repeats one vector along the row. */
typedef struct {
    float *data;
    int64_t row_stride, mask;
    Dtype bytes; /* u8 or s8 if `data` has those, which only affine steps read and write */
} Operand;

typedef struct {
    const MapStep *step;
    const Operand *result, *arg[3];
    int64_t rows, columns;
    uintptr_t upcoming; /* memory to fetch meanwhile, a vector's bytes for each vector */
} Call;

INLINE vf32 on_floats(Opcode op, vf32 a, vf32 b) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return vabs(a);
    case OP_ROUND: return vround(a);
    case OP_FLOOR: return blend(vround(a) > a, vround(a) - 1, vround(a));
    case OP_SQRT: return vsqrt(a);
    case OP_EXP: return vexp(a);
    case OP_EXPM1: return vexpm1(a);
    case OP_LOG: return vlog(a);
    case OP_LOG1P: return vlog1p(a);
    case OP_TANH: return vtanh(a);
    case OP_ERF: return verf(a);
    case OP_SIGMOID: return 1 / one_plus_exp_minus(a);
    case OP_SILU: return a / one_plus_exp_minus(a);
    case OP_GELU: return vgelu(a);
    case OP_HARDSWISH: return a * vclamp((a + 3) * (1.f / 6), 0, 1);
    case OP_SUB: return a - b;
    case OP_DIV: return a / b;
    case OP_MAX:
    case OP_MIN: return combine(op, a, b);
    case OP_EQUAL: return (vf32)(-(a == b));
    case OP_LESS: return (vf32)(-(a < b));
    case OP_LESS_EQUAL: return (vf32)(-(a <= b));
    case OP_SIN:
    case OP_COS: return vsine(a, op == OP_COS);
    case OP_REM: return vremainder(a, b);
    default:
        for (int i = 0; i < LANES; i++) a[i] = powf(a[i], b[i]);
        return a;
    }
}

/* A double holds the quotient closely enough for its whole part to be right. Dividing by 0 or -1 is multiplying. */
INLINE vu32 quotient(vi32 a, vi32 b) {
    vi32 multiplies = (b == 0) | (b == -1), divisor = (vi32)blend_bits(multiplies, (vu32){0} + 1, (vu32)b);
    vf64 exact = __builtin_convertvector(a, vf64) / __builtin_convertvector(divisor, vf64);
    return blend_bits(multiplies, (vu32)a * (vu32)b, (vu32) __builtin_convertvector(exact, vi32));
}

INLINE vu32 shifted(vi32 a, vi32 count) {
    vu32 left = (vu32)a << (count & 31) & (vu32)(count < 32);
    return blend_bits(count >= 0, left,
                      (vu32)(a >> (vi32)(blend_bits(count < -31, (vu32){0} + 31, -(vu32)count) & 31)));
}

INLINE vu32 on_integers(Opcode op, vi32 a, vi32 b) {
    switch (op) {
    case OP_NEG: return -(vu32)a;
    case OP_ABS: return blend_bits(a < 0, -(vu32)a, (vu32)a);
    case OP_ADD: return (vu32)a + (vu32)b;
    case OP_SUB: return (vu32)a - (vu32)b;
    case OP_MUL: return (vu32)a * (vu32)b;
    case OP_MAX: return blend_bits(a > b, (vu32)a, (vu32)b);
    case OP_MIN: return blend_bits(a < b, (vu32)a, (vu32)b);
    case OP_AND: return (vu32)(a & b);
    case OP_OR: return (vu32)(a | b);
    case OP_XOR: return (vu32)(a ^ b);
    case OP_EQUAL: return (vu32)(-(a == b));
    case OP_LESS: return (vu32)(-(a < b));
    case OP_LESS_EQUAL: return (vu32)(-(a <= b));
    case OP_DIV: return quotient(a, b);
    case OP_REM: return ((vu32)a - quotient(a, b) * (vu32)b) & (vu32)(b != 0);
    default: return shifted(a, b);
    }
}

/* Truncates and saturates. The largest float below 2^31 stands in for the one that would overflow. */
INLINE vf32 to_integer(vf32 x, float lowest, float highest) {
    vf32 inside = blend(is_nan(x), splat(0), vclamp(x, lowest, fminf(highest, 0x1.fffffep30f)));
    return (vf32)(__builtin_convertvector(inside, vi32) | ((x >= 0x1p31f) & (highest > 0x1p30f ? INT32_MAX : 0)));
}

/* What an instruction does to a vector. `dtype` is the result's for ROUND_TO, and arg 0's for the affine kinds. */
typedef enum {
    FLOATS,
    INTEGERS,
    AFFINE,
    QUANTISE,
    QUANTISE_TO_INTEGER,
    QUANTISE_TO_BYTES,
    SELECT,
    TO_INTEGER,
    TO_BOOLEAN,
    ROUND_TO
} Kind;

INLINE vf32 affine(Kind kind, Dtype dtype, vf32 a, vf32 b, vf32 c, const MapStep *step) {
    if (dtype == SNUG_S32) a = __builtin_convertvector((vi32)a, vf32);
    /* Not fused: the graph's product rounds, and may overflow, before it is added. */
    vf32 y = vclamp(a * b + c, step->lo, step->hi);
    if (kind == AFFINE) return y;
    y = (y + 0x1.8p23f) - (0x1.8p23f - step->zero);
    /* A NaN converts to an integer whose low byte is 0. */
    if (kind != QUANTISE_TO_BYTES) y = (vf32)((vi32)y & ~is_nan(y));
    return kind == QUANTISE ? y : (vf32) __builtin_convertvector(y, vi32);
}

INLINE vf32 compute(Kind kind, Opcode op, Dtype dtype, vf32 a, vf32 b, vf32 c, const MapStep *step) {
    switch (kind) {
    case FLOATS: return on_floats(op, a, b);
    case INTEGERS: return (vf32)on_integers(op, (vi32)a, (vi32)b);
    case SELECT: return blend(-(vi32)a, b, c);
    case TO_INTEGER: return to_integer(a, step->lo, step->hi);
    case TO_BOOLEAN: return (vf32)(-(a != 0));
    default: return decode(dtype, encode(dtype, a));
    }
}

INLINE void sweep_columns(const Call *call, Kind kind, Opcode op, Dtype dtype, int64_t lo, int64_t hi, int count) {
    Operand y = *call->result, a = *call->arg[0], b = *call->arg[1], c = *call->arg[2];
    const MapStep step = *call->step;
    Prefetcher ahead = {call->upcoming, sizeof(vf32)};
    for (int64_t rows = call->rows; rows > 0 && lo < hi; rows--) {
        for (int64_t j = lo; j < hi; j += LANES, prefetch_next(&ahead))
            store_some(y.data + j, count,
                       compute(kind, op, dtype, load_some(a.data + (j & a.mask), count),
                               load_some(b.data + (j & b.mask), count), load_some(c.data + (j & c.mask), count),
                               &step));
        y.data += y.row_stride;
        a.data += a.row_stride;
        b.data += b.row_stride;
        c.data += c.row_stride;
    }
}

/* The ends of the rows come last: a load of the next row would wait for a masked store that reaches over it. */
INLINE void sweep(const Call *call, Kind kind, Opcode op, Dtype dtype) {
    int64_t whole = call->columns & -LANES;
    sweep_columns(call, kind, op, dtype, 0, whole, LANES);
    sweep_columns(call, kind, op, dtype, whole, call->columns, (int)(call->columns & (LANES - 1)));
}

INLINE void sweep_affine(const Call *call, Kind kind, Dtype from) {
    Operand b = *call->arg[1], c = *call->arg[2];
    const MapStep step = *call->step;
    const char *a = (const char *)call->arg[0]->data;
    char *y = (char *)call->result->data;
    int a_size = is_int8(from) ? 1 : 4, y_size = kind == QUANTISE_TO_BYTES ? 1 : 4;
    int64_t a_row = call->arg[0]->row_stride * a_size, a_mask = call->arg[0]->mask,
            y_row = call->result->row_stride * y_size;
    Prefetcher ahead = {call->upcoming, sizeof(vf32)};
    for (int64_t rows = call->rows, columns = call->columns; rows > 0; rows--) {
        EACH_VECTOR(j, count, columns, {
            prefetch_next(&ahead);
            vf32 x =
                a_size == 1 ? load_widened(from, a + j, 1, count) : load_some((const float *)a + (j & a_mask), count);
            x = affine(kind, from, x, load_some(b.data + (j & b.mask), count), load_some(c.data + (j & c.mask), count),
                       &step);
            y_size == 1 ? store_narrow(y + j, 1, 1, count, (vu32)x) : store_some((float *)y + j, count, x);
        });
        y += y_row;
        a += a_row;
        b.data += b.row_stride;
        c.data += c.row_stride;
    }
}

#define CASE(op) \
    case op: sweep(call, KIND, op, SNUG_F32); break;

static void run_on_floats(const Call *call) {
#define KIND FLOATS
    switch (call->step->op) {
        // clang-format off
        CASE(OP_NEG) CASE(OP_ABS) CASE(OP_ROUND) CASE(OP_FLOOR) CASE(OP_SQRT) CASE(OP_EXP) CASE(OP_EXPM1) CASE(OP_LOG)
        CASE(OP_LOG1P) CASE(OP_SIN) CASE(OP_COS) CASE(OP_TANH) CASE(OP_ERF) CASE(OP_SIGMOID) CASE(OP_SILU) CASE(OP_GELU)
        CASE(OP_HARDSWISH) CASE(OP_SUB) CASE(OP_DIV) CASE(OP_REM) CASE(OP_POW) CASE(OP_MAX) CASE(OP_MIN) CASE(OP_EQUAL)
        CASE(OP_LESS) CASE(OP_LESS_EQUAL)
            // clang-format on
            default : __builtin_unreachable();
    }
#undef KIND
}

static void run_on_integers(const Call *call) {
#define KIND INTEGERS
    switch (call->step->op) {
        // clang-format off
        CASE(OP_NEG) CASE(OP_ABS) CASE(OP_ADD) CASE(OP_SUB) CASE(OP_MUL) CASE(OP_DIV) CASE(OP_REM) CASE(OP_MAX)
        CASE(OP_MIN) CASE(OP_AND) CASE(OP_OR) CASE(OP_XOR) CASE(OP_SHIFT) CASE(OP_EQUAL) CASE(OP_LESS)
        CASE(OP_LESS_EQUAL)
            // clang-format on
            default : __builtin_unreachable();
    }
#undef KIND
}

/* A cast either turns floats into integers, or rounds or wraps to a type of the same sort. */
static void run_cast(const Call *call) {
    Dtype to = call->step->dtype, from = call->step->from;
    if (is_float(to) != is_float(from)) {
        if (to == SNUG_BOOLEAN)
            sweep(call, TO_BOOLEAN, OP_CAST, to);
        else
            sweep(call, TO_INTEGER, OP_CAST, to);
        return;
    }
    switch (to) {
    case SNUG_F16: sweep(call, ROUND_TO, OP_CAST, SNUG_F16); break;
    case SNUG_BF16: sweep(call, ROUND_TO, OP_CAST, SNUG_BF16); break;
    case SNUG_F8_E4M3: sweep(call, ROUND_TO, OP_CAST, SNUG_F8_E4M3); break;
    case SNUG_F8_E5M2: sweep(call, ROUND_TO, OP_CAST, SNUG_F8_E5M2); break;
    case SNUG_S8: sweep(call, ROUND_TO, OP_CAST, SNUG_S8); break;
    case SNUG_U8: sweep(call, ROUND_TO, OP_CAST, SNUG_U8); break;
    default: sweep(call, ROUND_TO, OP_CAST, SNUG_BOOLEAN);
    }
}

INLINE void run_affine_from(const Call *call, Dtype from) {
    if (!call->step->quantises)
        sweep_affine(call, AFFINE, from);
    else if (call->result->bytes)
        sweep_affine(call, QUANTISE_TO_BYTES, from);
    else if (is_float(call->step->dtype))
        sweep_affine(call, QUANTISE, from);
    else
        sweep_affine(call, QUANTISE_TO_INTEGER, from);
}

static __attribute__((noinline)) void run_affine(const Call *call) {
    if (call->arg[0]->bytes)
        call->arg[0]->bytes == SNUG_U8 ? run_affine_from(call, SNUG_U8) : run_affine_from(call, SNUG_S8);
    else
        is_float(call->step->from) ? run_affine_from(call, SNUG_F32) : run_affine_from(call, SNUG_S32);
}

static void run(const Call *call) {
    const MapStep *step = call->step;
    if (step->affine)
        run_affine(call);
    else if (step->op == OP_SELECT)
        sweep(call, SELECT, OP_SELECT, SNUG_F32);
    else if (step->op == OP_CAST)
        run_cast(call);
    else
        (is_float(step->from) ? run_on_floats : run_on_integers)(call);
}

static bool is_direct(const Matrix *m, bool takes_bytes) {
    return m->column_stride == 1 && (dtypes[m->dtype].bits == 32 || (takes_bytes && is_int8(m->dtype)));
}

/* A matrix that a program reads or writes, either where it lies or by way of a register. */
typedef struct {
    const Matrix *matrix;
    Operand *operand;
    int64_t size; /* of an element */
    bool is_direct;
} Port;

/* A program on its way through some matrices. Between blocks only single fields change: copying a structure that was
 * just written would wait for all the stores of the last pass. */
typedef struct {
    const MapProgram *program;
    Operand slots[MAX_MAP_SLOTS];
    Port ports[MAX_MAP_SLOTS]; /* the result's is the last */
    int n_ports;
    Call call;
} Interpreter;

static void add_port(Interpreter *it, const Matrix *m, int slot, bool takes_bytes) {
    it->ports[it->n_ports++] = (Port){m, &it->slots[slot], dtypes[m->dtype].bits / 8, is_direct(m, takes_bytes)};
}

static void set_operand(Operand *operand, float *data, int64_t row_stride, int64_t mask, Dtype bytes) {
    operand->data = data;
    operand->row_stride = row_stride;
    operand->mask = mask;
    operand->bytes = bytes;
}

static void lay_out_slots(Interpreter *it, float *registers, int64_t pitch) {
    const MapProgram *program = it->program;
    float *constant = registers + program->n_registers * program->register_lanes;
    for (int i = 0; i < program->n_slots; i++) {
        const MapSlot *slot = &program->slots[i];
        if (slot->reg >= 0) {
            set_operand(&it->slots[i], registers + slot->reg * program->register_lanes, pitch, -1, SNUG_UNDEFINED);
            continue;
        }
        store(constant, (vf32)((vu32){0} + slot->bits));
        set_operand(&it->slots[i], constant, 0, 0, SNUG_UNDEFINED);
        constant += LANES;
    }
    /* What repeats is loaded once. */
    for (const Port *port = it->ports; port < it->ports + it->n_ports; port++) {
        const Matrix *m = port->matrix;
        if (port->is_direct)
            set_operand(port->operand, NULL, m->row_stride, -1, is_int8(m->dtype) ? m->dtype : SNUG_UNDEFINED);
        else if (port < it->ports + it->n_ports - 1)
            set_operand(port->operand, port->operand->data,
                        !m->row_stride     ? 0
                        : m->column_stride ? pitch
                                           : LANES,
                        m->column_stride ? -1 : 0, SNUG_UNDEFINED);
    }
}

static void transfer(const Port *port, void *corner, int64_t rows, int64_t columns, bool storing) {
    const Matrix *m = port->matrix;
    Matrix own = {corner, m->row_stride, m->column_stride, m->dtype},
           lanes = {port->operand->data, port->operand->row_stride, 1};
    KERNEL(convert)(storing ? &own : &lanes, storing ? &lanes : &own, rows, columns, storing);
}

static void fetch(const Port *port, const float *corner, const Call *block) {
    const Matrix *m = port->matrix;
    int64_t rows = m->row_stride ? block->rows : 1;
    float *lanes = port->operand->data;
    if (m->column_stride || port->size < 4)
        transfer(port, (void *)corner, rows, m->column_stride ? block->columns : 1, false);
    for (int64_t row = 0; !m->column_stride && row < rows; row++)
        store(lanes + row * LANES, repeated(port->size < 4 ? lanes + row * LANES : corner + row * m->row_stride));
}

/* Each pass reads or writes only some of the matrices, so memory would idle during the others. Instead, the passes
 * take turns at fetching what follows the block in each matrix. */
static uintptr_t upcoming_for(const Interpreter *it, int step) {
    const Call *call = &it->call;
    const Port *port = &it->ports[step];
    bool follows = step < it->n_ports && it->program->n_steps > 1 && port->is_direct &&
                   (call->rows == 1 || port->operand->row_stride == call->columns);
    return follows ? (uintptr_t)port->operand->data + call->rows * call->columns * port->size
                   : (uintptr_t)call->result->data;
}

static void run_block(Interpreter *it, int64_t row, int64_t column) {
    Call *call = &it->call;
    const Port *out = &it->ports[it->n_ports - 1];
    void *corner = NULL;
    for (const Port *port = it->ports; port <= out; port++) {
        const Matrix *m = port->matrix;
        corner = (char *)m->data + (row * m->row_stride + column * m->column_stride) * port->size;
        if (port->is_direct)
            port->operand->data = corner;
        else if (port < out)
            fetch(port, corner, call);
    }
    for (int at = 0; at < it->program->n_steps; at++) {
        call->step = &it->program->steps[at];
        call->result = &it->slots[call->step->result];
        for (int i = 0; i < 3; i++) call->arg[i] = &it->slots[call->step->arg[i]];
        call->upcoming = upcoming_for(it, at);
        run(call);
    }
    if (!out->is_direct) transfer(out, corner, call->rows, call->columns, true);
}

void KERNEL(map)(const MapProgram *program, const Matrix *matrices, const Matrix *out, int64_t rows, int64_t columns,
                 void *registers) {
    Interpreter it;
    it.program = program;
    it.n_ports = 0;
    for (int i = 0; i < program->n_slots; i++)
        if (program->slots[i].matrix >= 0)
            add_port(&it, &matrices[program->slots[i].matrix], i, program->slots[i].is_widened);
    const MapStep *last = &program->steps[program->n_steps - 1];
    add_port(&it, out, last->result, last->quantises);
    bool transposes = false, repeats = false, streams = program->n_steps == 1 && it.ports[it.n_ports - 1].is_direct;
    for (const Port *port = it.ports; port < it.ports + it.n_ports - 1; port++) {
        streams &= port->is_direct || !port->matrix->column_stride;
        repeats |= !port->matrix->column_stride;
        transposes |= port->matrix->row_stride == 1 && port->matrix->column_stride > 1;
    }
    /* A single instruction on direct operands needs no register, but for a vector per row of what repeats. */
    int64_t vectors = program->register_lanes / LANES;
    int64_t width = streams ? columns : min64(columns, transposes ? vectors : program->register_lanes);
    int64_t height = !streams ? program->register_lanes / round_up(width, LANES) : repeats ? vectors : rows;
    lay_out_slots(&it, registers, round_up(width, LANES));
    for (int64_t row = 0; row < rows; row += height) {
        for (int64_t column = 0; column < columns; column += width) {
            it.call.rows = min64(height, rows - row);
            it.call.columns = min64(width, columns - column);
            run_block(&it, row, column);
        }
    }
}
