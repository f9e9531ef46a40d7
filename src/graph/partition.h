/* Splits a model into the parts that snug can compile and the ops that its host has to run. */
#pragma once

#include "graph/model.h"

/* The result lives in `pool`, and points into the model. */
snug_partition *partition_model(Pool *pool, const Model *model, size_t *count);
