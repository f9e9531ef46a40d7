/* Values for the inputs that the user does not give, chosen so that even a deep network stays finite. */
#pragma once

#include "graph/graph.h"

/* What an input's readers need of it. */
typedef struct {
    int64_t fan_in;  /* of weights: the products that are summed into one result; otherwise 0 */
    int64_t indexes; /* of indices: the least extent that they select from; otherwise 0 */
    bool positive;   /* it reaches a root, a logarithm or a divisor */
} Role;

Role *input_roles(Graph *g); /* by port */

void fill_seeded(const snug_tensor *port, Role role, uint64_t seed, void *data);
