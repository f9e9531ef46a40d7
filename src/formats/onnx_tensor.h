/* The tensors of an ONNX model: their types, and their values wherever those are kept. */
#pragma once

#include "formats/protobuf.h"
#include "graph/model.h"

typedef struct {
    Model *model;
    struct ExternalFile *external; /* by location, so that each is mapped once */
} TensorReader;

/* Gives `constant` the type, shape and data of a TensorProto. */
void read_onnx_constant(TensorReader *reader, Proto proto, ModelTensor *constant);

/* Makes `tensor` the input that a TypeProto describes. */
void read_onnx_input(Model *model, Proto type, ModelTensor *tensor);

/* Fails if a TypeProto describes something that a port cannot be. SNUG_UNDEFINED if it says nothing. */
Dtype read_onnx_port_type(Proto type, const char *name);
