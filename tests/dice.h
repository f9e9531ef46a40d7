/* Seeded choices. POSIX fixes nrand48's sequence, so a seed means the same everywhere. */
#pragma once

#include <stdlib.h>

#include "base/base.h"

typedef struct {
    unsigned short state[3];
} Dice;

static inline Dice seeded_dice(uint64_t seed) {
    uint64_t mixed = (seed + 1) * UINT64_C(0x9E3779B97F4A7C15);
    return (Dice){{mixed >> 48, mixed >> 32, mixed >> 16}};
}

/* From `lowest` to `highest`, both included. */
static inline int roll(Dice *dice, int64_t lowest, int64_t highest) {
    return (int)(lowest + (nrand48(dice->state) * (highest - lowest + 1) >> 31));
}

static inline bool one_in(Dice *dice, int n) { return roll(dice, 1, n) == 1; }
