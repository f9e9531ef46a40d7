/* Panels for the kernel that skips the zeros of its left operand. */
#pragma once

#include "backend/solvers/panels.h"

/* Like offer_pack(), with a width of its own. Returns why not, or NULL. */
const char *offer_sparse_pack(const Problem *problem, Panels *panels, Proposal *proposal);
