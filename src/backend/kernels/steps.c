/* The steps of the elementwise interpreter. Each is a function that gets the accumulator as its arguments and ends by
 * calling the next, which compiles to a jump. So values stay in registers, as they would in a generated loop. */
#include "backend/kernels/interleaved.h"

#include "backend/kernels/operations.h"
#include "backend/kernels/steps.h"

typedef struct {
    char *at;
    int64_t step;
} Cursor;

INLINE Cursor cursor_for(const Slot *slot, int64_t bundle) {
    return (Cursor){slot->first + bundle * (uint16_t)slot->strides, slot->strides >> BUNDLE_BYTES_BITS};
}

/* Like ADVANCE, but it also keeps the loads in order. GCC would save them for last, and their addresses on the stack.
 */
INLINE char *next_vector(Cursor *cursor) {
    char *at = cursor->at;
    __asm__ volatile("" : "+r"(at) : : "memory");
    cursor->at = at + cursor->step;
    return at;
}

INLINE vf32 flipped(vf32 x, vf32 bits) { return (vf32)((vi32)x ^ (vi32)bits); }
INLINE vf32 splat_lane(LaneValue lane) { return (vf32)((vi32){0} + lane.i); }

INLINE void stream_if_aligned(float *to, vf32 x) {
#ifdef HAS_STREAMING
    (uintptr_t) to % sizeof x ? store(to, x) : stream(to, x);
#else
    store(to, x);
#endif
}

/* In one load, which the compiler would split by field. */
INLINE MapCode code_of(const MapStep *step) {
    uint32_t word;
    MapCode code;
    memcpy(&word, &step->code, sizeof word);
    __asm__("" : "+r"(word));
    return *(MapCode *)memcpy(&code, &word, sizeof code);
}

#define PARAMETERS                                                                                             \
    const MapStep *step, const Frame *frame, int64_t bundle, MapCode code, vf32 x0, vf32 x1, vf32 x2, vf32 x3, \
        vf32 x4, vf32 x5, vf32 x6, vf32 x7

typedef void Handler(PARAMETERS);
static Handler *const handlers[ACTION_COUNT];

/* The ways through a bundle. The last is for steps that are long or rare, and is not worth unrolling. */
#define WHOLE UNROLL for (int i = 0; i < BUNDLE; i++)
#define RAGGED WHOLE if (i < vectors)
#define ROLLED for (int i = 0; i < vectors; i++)

#define ADDRESS next_vector(&slots[0])
#define SLOT(n) load((const float *)next_vector(&slots[n]))
#define NUMBER(n) numbers[n]

/* What the statement may read is copied first, since the compiler would read it again for each vector. */
#define DEFINE(name, ends, ...)                                                                           \
    static void name(PARAMETERS) {                                                                        \
        vf32 x[BUNDLE] = {x0, x1, x2, x3, x4, x5, x6, x7};                                                \
        Cursor slots[] = {cursor_for(&frame->slots[code.slot[0]], bundle),                                \
                          cursor_for(&frame->slots[code.slot[1]], bundle)};                               \
        const vf32 numbers[] = {splat_lane(step->number[0]), splat_lane(step->number[1]),                 \
                                splat_lane(step->number[2])};                                             \
        const int vectors = frame->vectors, count = frame->count;                                         \
        (void)slots, (void)numbers, (void)vectors, (void)count;                                           \
        __VA_ARGS__;                                                                                      \
        if (ends) return;                                                                                 \
        code = code_of(++step);                                                                           \
        handlers[code.action](step, frame, bundle, code, x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]); \
    }

#define STEP(name, WAY, value) DEFINE(name, false, WAY x[i] = (vf32)(value))

DEFINE(save, false, WHOLE store((float *)ADDRESS, x[i]))
STEP(splat_number, WHOLE, NUMBER(0))
STEP(raise_to_number, WHOLE, at_least(x[i], NUMBER(0)))
STEP(lower_to_number, WHOLE, at_most(x[i], NUMBER(0)))
STEP(square, WHOLE, x[i] * x[i])
STEP(cast_to_float, WHOLE, __builtin_convertvector((vi32)x[i], vf32))
STEP(cast_to_s32, WHOLE, to_s32(x[i]))
STEP(cast_to_byte, WHOLE, to_byte(x[i], NUMBER(0), NUMBER(1)))
STEP(cast_to_boolean, WHOLE, -(x[i] != 0))
STEP(cast_to_level, WHOLE, quantise(x[i], NUMBER(0), NUMBER(1), (vu32)NUMBER(2)))
STEP(select_slot_slot, WHOLE, if_true(x[i], SLOT(0), SLOT(1)))
STEP(select_number_slot, WHOLE, if_true(x[i], NUMBER(0), SLOT(1)))
STEP(select_slot_number, WHOLE, if_true(x[i], SLOT(0), NUMBER(1)))
STEP(select_number_number, WHOLE, if_true(x[i], NUMBER(0), NUMBER(1)))
STEP(scale_number_shift_slot, WHOLE, x[i] * NUMBER(0) + SLOT(1))
STEP(scale_slot_shift_number, WHOLE, x[i] * SLOT(0) + NUMBER(1))
STEP(scale_number_shift_number, WHOLE, x[i] * NUMBER(0) + NUMBER(1))

#define IF_BEYOND(yes, no) if_less(flipped(NUMBER(0), NUMBER(2)), flipped(SLOT(0), NUMBER(2)), yes, no)
STEP(keep_or_slot, WHOLE, IF_BEYOND(x[i], SLOT(1)))
STEP(slot_or_keep, WHOLE, IF_BEYOND(SLOT(1), x[i]))
STEP(keep_or_number, WHOLE, IF_BEYOND(x[i], NUMBER(1)))
STEP(number_or_keep, WHOLE, IF_BEYOND(NUMBER(1), x[i]))

// clang-format off
DEFINE(scale_and_shift, false,
    if (slots[0].step || slots[1].step) {
        WHOLE x[i] = x[i] * SLOT(0) + SLOT(1);
    } else {
        const vf32 scale = SLOT(0), shift = SLOT(1);
        WHOLE x[i] = x[i] * scale + shift;
    })

DEFINE(stream_out, true, WHOLE stream_if_aligned((float *)ADDRESS, x[i]))

#ifdef HAS_BF16_PRODUCTS
DEFINE(store_bf16_natively, true,
    WHOLE {
        char *to = ADDRESS;
        if (!try_to_store_bf16(to, x[i])) store_lanes(SNUG_BF16, to, LANES, x[i]);
    })
#endif

/* Each list is expanded twice: into its functions, and into their rows of the table. */
#define TYPES(X) \
    X(SNUG_F32, WHOLE, RAGGED) X(SNUG_F16, WHOLE, ROLLED) X(SNUG_BF16, WHOLE, ROLLED) X(SNUG_S8, WHOLE, ROLLED) \
    X(SNUG_U8, WHOLE, ROLLED) X(SNUG_BOOLEAN, WHOLE, ROLLED) X(SNUG_F8_E4M3, ROLLED, ROLLED) \
    X(SNUG_F8_E5M2, ROLLED, ROLLED)
#define UNARY_OPS(X) \
    X(INTEGERS, OP_NEG, WHOLE) X(INTEGERS, OP_ABS, WHOLE) X(FLOATS, OP_NEG, WHOLE) X(FLOATS, OP_ABS, WHOLE) \
    X(FLOATS, OP_ROUND, WHOLE) X(FLOATS, OP_FLOOR, WHOLE) X(FLOATS, OP_SQRT, WHOLE) X(FLOATS, OP_EXP, WHOLE) \
    X(FLOATS, OP_EXPM1, WHOLE) X(FLOATS, OP_LOG, ROLLED) X(FLOATS, OP_LOG1P, ROLLED) X(FLOATS, OP_SIN, ROLLED) \
    X(FLOATS, OP_COS, ROLLED) X(FLOATS, OP_TANH, WHOLE) X(FLOATS, OP_ERF, WHOLE) X(FLOATS, OP_SIGMOID, WHOLE) \
    X(FLOATS, OP_SILU, WHOLE) X(FLOATS, OP_GELU_SLOPE, WHOLE) X(FLOATS, OP_GELU, WHOLE) X(FLOATS, OP_HARDSWISH, WHOLE)
#define BINARY_OPS(X) \
    X(INTEGERS, OP_ADD, WHOLE) X(INTEGERS, OP_SUB, WHOLE) X(INTEGERS, OP_MUL, WHOLE) X(INTEGERS, OP_DIV, WHOLE) \
    X(INTEGERS, OP_REM, WHOLE) X(INTEGERS, OP_MOD, WHOLE) \
    X(INTEGERS, OP_MAX, WHOLE) X(INTEGERS, OP_MIN, WHOLE) X(INTEGERS, OP_AND, WHOLE) \
    X(INTEGERS, OP_OR, WHOLE) X(INTEGERS, OP_XOR, WHOLE) X(INTEGERS, OP_SHIFT, ROLLED) X(INTEGERS, OP_EQUAL, WHOLE) \
    X(INTEGERS, OP_LESS, WHOLE) X(INTEGERS, OP_LESS_EQUAL, WHOLE) X(FLOATS, OP_ADD, WHOLE) X(FLOATS, OP_SUB, WHOLE) \
    X(FLOATS, OP_MUL, WHOLE) X(FLOATS, OP_DIV, WHOLE) X(FLOATS, OP_REM, WHOLE) X(FLOATS, OP_POW, ROLLED) \
    X(FLOATS, OP_MAX, WHOLE) X(FLOATS, OP_MIN, WHOLE) X(FLOATS, OP_EQUAL, WHOLE) X(FLOATS, OP_LESS, WHOLE) \
    X(FLOATS, OP_LESS_EQUAL, WHOLE) X(MIRRORED, OP_SUB, WHOLE) X(MIRRORED, OP_DIV, WHOLE) X(MIRRORED, OP_LESS, WHOLE) \
    X(MIRRORED, OP_LESS_EQUAL, WHOLE)

INLINE vf32 apply(Action kind, Opcode op, vf32 x, vf32 operand) {
    if (kind == DO_INTEGERS) return (vf32)on_integers(op, (vi32)x, (vi32)operand);
    return kind == DO_MIRRORED ? on_floats(op, operand, x) : on_floats(op, x, operand);
}

#define TYPE_STEPS(type, WAY, RAGGED_WAY)                                                 \
    STEP(load_##type, WAY, load_lanes(type, ADDRESS, LANES))                              \
    STEP(load_ragged_##type, RAGGED_WAY, load_lanes(type, ADDRESS, count))                \
    DEFINE(store_##type, true, WAY store_lanes(type, ADDRESS, LANES, x[i]))               \
    DEFINE(store_ragged_##type, true, RAGGED_WAY store_lanes(type, ADDRESS, count, x[i])) \
    STEP(round_to_##type, WAY, round_to(type, x[i]))
#define UNARY_STEP(kind, op, WAY) STEP(kind##_##op, WAY, apply(DO_##kind, op, x[i], x[i]))
/* An operand that repeats is loaded once. */
#define BINARY_STEPS(kind, op, WAY)                         \
    DEFINE(kind##_##op, false,                              \
        if (slots[0].step) {                                \
            WAY x[i] = apply(DO_##kind, op, x[i], SLOT(0)); \
        } else {                                            \
            const vf32 same = SLOT(0);                      \
            WAY x[i] = apply(DO_##kind, op, x[i], same);    \
        })                                                  \
    STEP(kind##_##op##_by_number, WAY, apply(DO_##kind, op, x[i], NUMBER(0)))
#define NARROW_STEP(type, kind, op) \
    STEP(op##_with_##type, WHOLE, apply(DO_##kind, op, x[i], load_lanes(type, ADDRESS, LANES)))

TYPES(TYPE_STEPS)
UNARY_OPS(UNARY_STEP)
BINARY_OPS(BINARY_STEPS)
NARROW_OPS(NARROW_STEP)

#define TYPE_ROWS(type, ...)                                                              \
    [DO_LOAD + (type)] = load_##type, [DO_LOAD_RAGGED + (type)] = load_ragged_##type,     \
    [DO_STORE + (type)] = store_##type, [DO_STORE_RAGGED + (type)] = store_ragged_##type, \
    [DO_ROUND_TO + (type)] = round_to_##type,
#define UNARY_ROW(kind, op, ...) [DO_##kind + (op)] = kind##_##op,
#define BINARY_ROWS(kind, op, ...) UNARY_ROW(kind, op, 0)[DO_##kind + (op) + BY_NUMBER] = kind##_##op##_by_number,
#define NARROW_ROW(type, kind, op) [DO_##op##_WITH_##type] = op##_with_##type,

static Handler *const handlers[ACTION_COUNT] = {
    [DO_SAVE] = save,
    [DO_SPLAT] = splat_number,
    [DO_AT_LEAST] = raise_to_number,
    [DO_AT_MOST] = lower_to_number,
    [DO_SQUARE] = square,
    [DO_SCALE_AND_SHIFT] = scale_and_shift,
    [DO_SCALE_AND_SHIFT + 1] = scale_number_shift_slot,
    [DO_SCALE_AND_SHIFT + 2] = scale_slot_shift_number,
    [DO_SCALE_AND_SHIFT + 3] = scale_number_shift_number,
#ifdef HAS_BF16_PRODUCTS
    [DO_STORE_BF16_NATIVELY] = store_bf16_natively,
#endif
    [DO_STREAM] = stream_out,
    [DO_TO_FLOAT] = cast_to_float,
    [DO_TO_S32] = cast_to_s32,
    [DO_TO_BYTE] = cast_to_byte,
    [DO_TO_BOOLEAN] = cast_to_boolean,
    [DO_QUANTISE] = cast_to_level,
    [DO_SELECT] = select_slot_slot,
    [DO_SELECT + 1] = select_number_slot,
    [DO_SELECT + 2] = select_slot_number,
    [DO_SELECT + 3] = select_number_number,
    [DO_KEEP_IF] = keep_or_slot,
    [DO_KEEP_UNLESS] = slot_or_keep,
    [DO_KEEP_IF + 2] = keep_or_number,
    [DO_KEEP_UNLESS + 2] = number_or_keep,
    TYPES(TYPE_ROWS) UNARY_OPS(UNARY_ROW) BINARY_OPS(BINARY_ROWS) NARROW_OPS(NARROW_ROW)
};
// clang-format on

void KERNEL(run_steps)(const MapStep *steps, const Frame *frame, int64_t bundles) {
    const vf32 zero = {0};
    MapCode code = code_of(steps);
    Handler *first = handlers[code.action];
    const Slot *prefetched = frame->prefetched;
    for (int64_t bundle = 0; bundle < bundles; bundle++) {
        if (prefetched) {
            Cursor cursor = cursor_for(prefetched, bundle);
            WHOLE __builtin_prefetch(next_vector(&cursor) + frame->ahead);
        }
        first(steps, frame, bundle, code, zero, zero, zero, zero, zero, zero, zero, zero);
    }
}
