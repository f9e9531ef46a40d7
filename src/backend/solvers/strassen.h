/* Panels for the kernel that makes eight products out of seven. */
#pragma once

#include "backend/solvers/panels.h"

/* Whether it would be the faster for such weights, given enough rows. */
bool suits_strassen(const Problem *problem, const Panels *panels);

/* Like offer_pack(), with a width of its own. Returns why not, or NULL. */
const char *offer_strassen_pack(const Problem *problem, Panels *panels, Proposal *proposal);
