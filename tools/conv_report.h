/* What snug conv prints of one problem in one direction. */
#pragma once

#include "conv_problem.h"

/* Of one solver. */
typedef struct {
    const char *solver, *declined;
    bool chosen, verified, wrong;
    double seconds, error;
    int64_t workspace, packed;
} Result;

void print_conv_text(Pool *pool, const ConvProblem *problem, const Result *results, int count);
void print_conv_json(Pool *pool, const ConvProblem *problem, const Result *results, int count);
