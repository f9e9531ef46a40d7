/* oneDNN Graph's JSON format. */
#pragma once

#include "graph/model.h"

/* Whether the file starts like a JSON text, in any encoding. */
bool looks_like_json(MappedFile file);

void read_json_graph(Model *model, MappedFile file);

/* `values` is from infer_tensors(), or NULL to write just what is declared. */
void write_json_graph(Pool *pool, const Model *model, const Value *values, const char *path);
