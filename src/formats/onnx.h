/* ONNX models. */
#pragma once

#include "graph/model.h"

/* Fills an empty model from `file`, which it may point into. External data is looked for beside model->path. Local
 * functions are inlined. So are both branches of an If, whose inputs become the condition, the results of the first
 * branch and those of the second. */
void read_onnx(Model *model, MappedFile file);
