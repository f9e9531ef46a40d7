/* What a caller asks of one run, on any device. */
#pragma once

#include <stdbool.h>

typedef struct {
    const void *const *inputs; /* for a GPU, tensors may be in its memory or the host's */
    void *const *outputs;
    void *arena;     /* NULL for the program's own */
    bool waits;      /* until the stream has done the run; the CPU always does */
    double *seconds; /* if not NULL, gets the run's time: on a GPU, of a replay on tensors that are there already */
    double *step_seconds; /* if not NULL, each step's time is added here, by node id */
} RunRequest;
