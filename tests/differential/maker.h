/* What the files of the random generator share. Each move adds a few ops to a wire, and returns NULL if it does not
 * apply. Values stay near 1, and jumps (comparisons, casts to integers) see only exact data, so that a difference from
 * the reference is a fault and not bad luck. */
#pragma once

#include "../dice.h"
#include "sketch.h"

enum { MAX_WIRES = 64 };

/* ONNX's numbers for types. */
enum { FLOAT = 1, UINT8 = 2, INT8 = 3, INT32 = 6, INT64 = 7, FLOAT16 = 10, BFLOAT16 = 16 };

typedef struct {
    Sketch *s;
    Dice *dice;
    Wire *wires[MAX_WIRES];
    int n_wires;
} Maker;

#define PICK_OF(type, m, ...) ((type[]){__VA_ARGS__})[roll((m)->dice, 0, COUNT(((type[]){__VA_ARGS__})) - 1)]
#define PICK(m, ...) PICK_OF(const char *, m, __VA_ARGS__)

static inline int any_axis(Maker *m, const Wire *x) { return roll(m->dice, 0, x->shape.rank - 1); }
static inline int64_t last(const Wire *x) { return x->shape.dim[x->shape.rank - 1]; }
static inline bool is_full(const Wire *x, int least_rank) { return x->shape.rank >= least_rank && volume(&x->shape); }
static inline bool is_real(const Wire *x, int least_rank) { return is_float(x->dtype) && is_full(x, least_rank); }
static inline bool is_image(const Wire *x) { return is_real(x, 3) && x->shape.rank <= 5; }

Shape shuffled_axes(Maker *m, int rank);

/* A new operand within ±scale: mostly a constant, and sometimes with odd strides. */
Wire *fresh(Maker *m, Dtype dtype, Shape shape, double scale);

/* An earlier wire of the same type, and of the same shape except on `free_axis`; perhaps x itself. */
Wire *sibling(Maker *m, Wire *x, int free_axis);

typedef Wire *Move(Maker *m, Wire *x);

/* plain_moves.c */
Move activated, combined, selected, converted, requantized;
Move transposed, reshaped, sliced, expanded, joined, padded, gathered, scattered;

/* layer_moves.c */
Move convolved, pooled, resized, unpooled, differentiated, multiplied, attended, widened, normalised, reduced;
Move propagated, correlated;
