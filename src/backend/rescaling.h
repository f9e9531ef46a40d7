/* The start of an epilogue on s32 or f32 sums, in the form that the byte kernels do in registers. */
#pragma once

#include "backend/elementwise.h"

typedef struct {
    int input; /* that has the numbers, or -1 */
    float number;
} ChannelSource;

typedef struct {
    Rescaling rescaling; /* without its pointers */
    ChannelSource scales[MAX_STAGES], offsets[MAX_STAGES];
    int terms[MAX_TERMS], addend; /* inputs; -1 for no addend */
    Epilogue rest;                /* its tail takes 32-bit values on from there */
} RescalePlan;

/* Returns why the kernels cannot run the node's expression, or NULL. */
const char *plan_rescaling(const Problem *problem, RescalePlan *plan);

Rescaling rescaling_for(const RescalePlan *plan, const Job *job);
