/* The layout of a saved program. Old files must keep opening, so no number here may change its meaning; nor may those
 * of snug_dtype, snug_attr_type and snug_planner. */
#pragma once

#include <stdint.h>

#define SAVED_MAGIC "\x89snug\r\n\x1a"
enum { SAVED_VERSION = 1 };

typedef struct {
    char magic[sizeof SAVED_MAGIC - 1];
    uint64_t version;
} Header;

/* Ends the file, after the manifest. */
typedef struct {
    uint64_t manifest_size, checksum;
} Trailer;

/* The manifest's fields, by message. A tensor is referred to by its place among the tensors, counting from 1. */
enum {
    SAVED_TENSOR = 1,
    SAVED_OP,
    SAVED_OUTPUTS,
    SAVED_OPTIONS,
    SAVED_FINGERPRINT,
    SAVED_PACKED,
    SAVED_MAKER,
    SAVED_CHOICE
};
enum { TENSOR_NAME = 1, TENSOR_DTYPE, TENSOR_RANK, TENSOR_SHAPE, TENSOR_STRIDES, TENSOR_FLAGS, TENSOR_DATA };
enum { IS_STRIDED = 1, IS_CONSTANT = 2, IS_INPUT = 4, HAS_ANY_LAYOUT = 8 };
enum { BLOB_OFFSET = 1, BLOB_SIZE, BLOB_CHECKSUM };
enum { SAVED_OP_KIND = 1, SAVED_OP_NAME, SAVED_OP_OPSET, SAVED_OP_INPUTS, SAVED_OP_OUTPUTS, SAVED_OP_ATTR };
enum { SAVED_ATTR_NAME = 1, SAVED_ATTR_TYPE, SAVED_ATTR_INTS, SAVED_ATTR_BYTES, SAVED_ATTR_TENSOR };

enum {
    OPTION_THREADS = 1,
    OPTION_PLANNER,
    OPTION_ARENA_LIMIT,
    OPTION_MEMORY_LIMIT,
    OPTION_EXACT,
    OPTION_NO_CHAINS,
    OPTION_SOLVER,
    OPTION_ISA,
    OPTION_FLUSH_SUBNORMALS,
};
