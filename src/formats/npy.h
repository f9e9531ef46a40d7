/* NumPy's .npy files. */
#pragma once

#include "base/file.h"
#include "base/shape.h"

typedef struct {
    char kind; /* NumPy's letter: 'f', 'i', 'u', 'b', or 'V' for the bare bytes that it saves of bfloat16 and its kin */
    int bytes;
    bool big_endian;
} Encoding;

typedef struct {
    const char *path;
    Shape shape, strides;
    Encoding encoding;
    MappedFile elements;
} Array;

/* Maps the file until the pool is freed. */
Array read_npy(Pool *pool, const char *path);

/* The array in the type and layout of a port of the same shape: its own bytes if they will do, otherwise a copy. */
const void *array_for_port(Pool *pool, const Array *array, const snug_tensor *port);

/* Writes a port in C order. Floats that NumPy lacks become float32, and 4-bit integers take a byte each. */
void write_npy(Pool *pool, const char *path, const snug_tensor *port, const void *data);
