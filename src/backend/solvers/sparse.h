/* Panels for the kernel that skips the zeros of its left operand. */
#pragma once

#include "backend/solvers/panels.h"

/* So few rows leave some weights unread, so none are prefetched. */
enum { THIN_ROWS = 2 };

/* Like offer_pack(), with a width of its own. Returns why not, or NULL. */
const char *offer_sparse_pack(const Problem *problem, Panels *panels, Proposal *proposal);

/* Zero times an infinity or NaN is NaN, so a panel that has one skips nothing. Its last float tells. */
static inline bool must_keep_zeros(const Panels *p, const float *panel) { return !isfinite(panel[p->size - 1]); }

/* Of one call of the kernel per panel. */
double sparse_cycles(const Panels *panels, int64_t rows, int64_t columns, int64_t depth);
