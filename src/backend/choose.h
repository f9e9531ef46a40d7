/* Gives every step a solver. */
#pragma once

#include "backend/cpu.h"

typedef struct {
    const Cpu *cpu;
    const char *forced; /* "name" or "name:variant", or NULL */
    bool exact;
    double scratch_price, weight_price; /* the seconds that a byte is worth, where memory is limited */
} Preferences;

/* The choice does not depend on the thread count, so neither do a program's bits. */
void choose_solvers(Graph *g, const Preferences *preferences);
