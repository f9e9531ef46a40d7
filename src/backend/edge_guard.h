/* The solvers of a data gradient multiply the zeros around dy too, which is harmless unless a weight is not finite. */
#pragma once

#include "backend/choose.h"

/* Follows each such gradient with a step that looks at the sum of the weights, unless they are known. If that is finite
 * it passes the result on, in place where it can. If not, it computes the result again by the direct formula. */
void guard_edges(Graph *g, const Preferences *preferences);

bool is_edge_guard(const Node *step); /* which is a convolution that no solver was chosen for */
