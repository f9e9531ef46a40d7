/* The user's graph, as it was built or read: logical tensors and ops. expand() turns it into primitives. */
#pragma once

#include "base/file.h"
#include "base/hash.h"
#include "graph/graph.h"

typedef struct snug_graph Model;

enum { MAX_OPS = 1 << 20 }; /* in a file */

typedef struct {
    snug_tensor tensor;
    const void *data;              /* of a constant whose value came with the graph; perhaps not aligned */
    const char *symbols[MAX_RANK]; /* the names of symbolic extents, or NULL */
    Shape *given;                  /* an input's shape from set_input_shape(), or NULL */
    bool is_output;
    bool is_input; /* a port even if no op reads it */
    int index;
    UT_hash_handle hh;
} ModelTensor;

/* An ONNX attribute may also be a tensor. */
typedef struct {
    snug_attr attr;
    const ModelTensor *tensor;
} ModelAttr;

/* The branches of an ONNX If are ops of the model like any others. Its inputs are the condition, the results of one
 * branch and the results of the other. */
typedef struct {
    const char *kind, *name;
    const char *id;                  /* in a JSON file, or NULL */
    int opset;                       /* of an ONNX op; 0 for one of oneDNN Graph */
    ModelTensor **inputs, **outputs; /* NULL for an optional operand that is left out */
    ModelAttr *attrs;
    int n_inputs, n_outputs, n_attrs;
} ModelOp;

/* The value that a symbolic extent was last given. */
typedef struct {
    int64_t extent;
    UT_hash_handle hh;
} Symbol;

struct snug_graph {
    Pool *pool;
    const char *path; /* of its file, or NULL */
    uint64_t serial;  /* tells it from the process's other graphs; a partition has its graph's, as it has its files */
    ModelTensor *by_name;
    ModelTensor **tensors; /* in order of first mention, which is the order of the input ports */
    ModelTensor **outputs;
    ModelOp *ops;
    Symbol *symbols;
    struct Saved *saved; /* if the file is a saved program */
    MappedFile *files;   /* that `data` points into */
    int n_tensors, n_outputs, n_ops, n_files;
};

#define EACH_OP(op, model) \
    for (const ModelOp *(op) = (model)->ops; (op) && (op) != (model)->ops + (model)->n_ops; (op)++)

/* End computes nothing: it makes its input an output of the graph. */
static inline bool is_end(const ModelOp *op) { return !op->opset && !strcmp(op->kind, "End"); }

ModelTensor *find_tensor(const Model *model, const char *name); /* NULL if there is none */

/* Finds the tensor of that name, or adds one about which nothing is known. */
ModelTensor *model_tensor(Model *model, const char *name);

void mark_output(Model *model, ModelTensor *tensor);

/* Fixes the extents that an input leaves open, and gives their symbols a value for the inputs that get no shape. */
void set_input_shape(Model *model, const char *name, const Shape *shape);

/* An input's description with its given shape or its symbols' values. The second fails if anything is still open. */
snug_tensor resolved_input(const Model *model, const ModelTensor *input);
snug_tensor complete_input(Pool *pool, const Model *model, const ModelTensor *input);

/* Whether a shape has the rank and the extents that a tensor declares, as far as it does. */
bool fits_declaration(const Shape *shape, const snug_tensor *declared);
const char *declared_shape_text(Pool *pool, const snug_tensor *declared); /* of a known rank */

ModelTensor **model_inputs(Pool *pool, const Model *model, int *count); /* in the order of the ports */

/* The marked tensors or, if there are none, those that are written and never read; then the inputs of End ops. */
ModelTensor **model_outputs(Pool *pool, const Model *model, int *count);

/* The op that writes each tensor, by the tensor's index; NULL for an input or a constant. */
const ModelOp **find_writers(Pool *pool, const Model *model);

const bool *find_read_tensors(Pool *pool, const Model *model); /* by index */

/* The ops, each after those that it reads from and otherwise in the model's order. Fails on a cycle. */
const ModelOp **sorted_ops(Pool *pool, const Model *model, const ModelOp *const *writers);

/* Its kind and its name or id, after the model's file: how messages about an op start. */
const char *op_place(Pool *pool, const Model *model, const ModelOp *op);

/* Whether a scalar or a list that is an input reaches an operand whose value must be known at compile time. */
bool decides_shapes(Pool *pool, const Model *model, const ModelTensor *input);

/* From a TensorProto.DataType. Fails on a type that snug lacks. */
Dtype onnx_dtype(Pool *pool, int64_t code);

/* Checks the model, infers its shapes and returns it as primitives. Constants and nothing else may point into it. */
Graph *expand(Pool *pool, const Model *model);

/* Only infers: returns each tensor's value by its index, or NULL where no output needs it. */
const Value *infer_tensors(Pool *pool, const Model *model);
