/* What each primitive means, in plain loops and double precision: the oracle, and the solver of last resort. */
#pragma once

#include "graph/graph.h"

/* Fills a box of a step's result, epilogue included. `in` has a tensor per input, whose strides are the node's, and may
 * be of any alignment. Allocates nothing. False if an index was out of range. */
bool reference_fill(const Node *node, const Tensor *in, const Tensor *out, const Box *box);

/* The grain at which reference_fill does no needless work and two threads never share a byte. */
Shape reference_grain(const Node *node);

/* Computes x now, as a dense array of its type that the graph's pool owns, if it depends on nothing but constants with
 * data. Otherwise NULL. For shapes, axes and other small values. */
const void *evaluate(Graph *g, Value x);

/* Runs a graph that has no PRIM_PACK, one node at a time, with a buffer per port laid out as the port says. */
void reference_run(Graph *g, const void *const *inputs, void *const *outputs);
