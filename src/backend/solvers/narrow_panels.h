/* Panels of 16-bit, 8-bit or 4-bit weights, which are widened a part at a time. */
#pragma once

#include "backend/solvers/panels.h"

/* Copies `count` elements, `stride` apart from element `first` on, into bytes that are zeros so far. */
void pack_narrow_row(Dtype dtype, uint8_t *to, const uint8_t *from, int64_t first, int64_t stride, int64_t count);

/* After offer_pack(): the panels, of one group, keep the type of the weights. */
void narrow_pack(Panels *panels, Dtype dtype, Proposal *proposal);

/* Widens what a call reads from `tap` on into `spare`, and points the call at that. */
void widen_call(const Panels *panels, int64_t tap, PanelCall *call, float *spare);
