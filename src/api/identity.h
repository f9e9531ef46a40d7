/* Numbers that stand for the bytes of constants, without those being computed. */
#pragma once

#include "formats/saved.h"
#include "graph/plan.h"

#define MIX(hash, ...) mix_shape(hash, &SHAPE(__VA_ARGS__))

static inline uint64_t mix_text(uint64_t hash, const char *text) { return checksum(text, strlen(text), hash); }
static inline uint64_t mix_shape(uint64_t hash, const Shape *shape) {
    return checksum(shape->dim, shape->rank * sizeof *shape->dim, hash);
}

/* By node id, for a graph without constant inputs. Constants with equal identities, in any compilations of `model` with
 * the same `seed`, have equal bytes. An identity covers how a value is computed, down to a place in the model's files,
 * which do not change, or else to the content of a literal. No address enters it.
 *
 * Without a model, they hold within this graph only, which may then have constant inputs. */
const uint64_t *identify_constants(Pool *pool, const Graph *g, const Model *model, uint64_t seed);

/* Makes one of the constant steps that have equal identities. */
void merge_constants(Graph *g);
