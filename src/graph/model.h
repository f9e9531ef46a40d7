/* The user's graph, as it was built or read: logical tensors and ops. expand() turns it into primitives. */
#pragma once

#include "base/file.h"
#include "base/hash.h"
#include "graph/graph.h"

typedef struct snug_graph Model;

typedef struct {
    snug_tensor tensor;
    const void *data;              /* of a constant whose value came with the graph; perhaps not aligned */
    const char *symbols[MAX_RANK]; /* the names of symbolic extents, or NULL */
    bool is_input;                 /* a port even if no op reads it */
    int index;
    UT_hash_handle hh;
} ModelTensor;

/* An ONNX attribute may also be a tensor. */
typedef struct {
    snug_attr attr;
    const ModelTensor *tensor;
} ModelAttr;

typedef struct {
    const char *kind, *name;
    int opset;                       /* of an ONNX op; 0 for one of oneDNN Graph */
    ModelTensor **inputs, **outputs; /* NULL for an optional operand that is left out */
    ModelAttr *attrs;
    int n_inputs, n_outputs, n_attrs;
} ModelOp;

struct snug_graph {
    Pool *pool;
    const char *path; /* of its file, or NULL */
    ModelTensor *by_name;
    ModelTensor **tensors; /* in order of first mention, which is the order of the input ports */
    ModelTensor **outputs;
    ModelOp *ops;
    MappedFile *files; /* that `data` points into */
    int n_tensors, n_outputs, n_ops, n_files;
};

/* Finds the tensor of that name, or adds one about which nothing is known. */
ModelTensor *model_tensor(Model *model, const char *name);

/* Checks the model, infers its shapes and returns it as primitives. Constants and nothing else may point into it. */
Graph *expand(Pool *pool, const Model *model);
