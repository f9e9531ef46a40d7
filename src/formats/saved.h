/* Saved programs: a model with its options and its packed weights. docs/formats.md describes the file. */
#pragma once

#include "graph/model.h"

typedef struct {
    MappedFile bytes;
    uint64_t checksum;
} Blob;

/* What the file holds besides the model. */
typedef struct Saved {
    snug_options options;
    uint64_t maker; /* the code and kernels that `choices` were made for; 0 if the model has changed since */
    Choices choices;
    uint64_t fingerprint; /* of the plan that `packed` is the persistent block of; 0 if there is none */
    Blob packed;
    Blob *unchecked; /* the large constants, which need not be read at all if `packed` is used */
    int n_unchecked;
} Saved;

bool looks_saved(MappedFile file);

/* Fills an empty model, and its `saved`. */
void read_saved(Model *model, MappedFile file);

uint64_t checksum(const void *data, size_t size, uint64_t seed);

/* These fail on damage. */
void check_blob(Pool *pool, const Blob *blob);
void check_weights(Pool *pool, const Model *model); /* those that read_saved left unchecked */

/* Computes the checksums itself. */
void write_saved(Pool *pool, const char *path, const Model *model, const Saved *saved);
