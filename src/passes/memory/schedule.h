/* Orders the steps for memory. */
#pragma once

#include "graph/graph.h"

/* Reorders a swept graph if that strictly lowers the peak of live temporary bytes, and sweeps it again. The search is
 * exact in small regions, and takes time in proportion to the graph. */
void schedule(Graph *g);
