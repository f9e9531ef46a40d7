/* The flags that the commands share, and the graph and program that they describe. */
#pragma once

#include "args.h"

extern const Flag graph_flags[];   /* --input, --shape, --seed */
extern const Flag compile_flags[]; /* --threads, --arena-limit and the rest of snug_options */

snug_options compile_options(const Args *args);
