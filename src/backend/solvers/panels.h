/* Weights as the GEMM microkernel reads them, and the loops around it. */
#pragma once

#include "backend/elementwise.h"
#include "backend/solvers/lookahead.h"

/* Each group's columns are cut into panels of [tap][depth][width] floats, padded with zeros. */
typedef struct {
    const Kernels *kernels;
    int64_t groups, taps, depth, columns; /* the last two per group */
    int depth_axis, column_axis;          /* of the source; the groups lie along its last axis */
    const int64_t *tap_order; /* each tap's row-major place among the source's; NULL for the same, -1 for zeros */
    int64_t width, size;      /* of a panel */
    const struct PanelKernel *kernel; /* or NULL for the plain one */
    int64_t call_depth;               /* of that kernel, which takes one tap at a time */
    double density;                   /* the share of its terms that are expected not to be zero */
    Dtype narrow;                     /* that the weights are kept in, or SNUG_UNDEFINED for f32 */
} Panels;

/* A whole number of vectors that wastes few lanes, and gives threads equal shares. */
int64_t panel_width(const Kernels *kernels, int64_t columns);

/* Sets the width and asks for the pack. `panels` must last. */
void offer_pack(Panels *panels, int64_t width, Proposal *proposal);

/* Variants of that pack, by what follows the weights of a panel. */
enum { WITH_TOTAL = 1, WITH_VERDICTS };

/* After offer_pack: the solver packs panels of `size` floats itself. */
void replace_pack(Panels *panels, int64_t size, bool (*run)(const Job *job), const void *state, Proposal *proposal);

static inline int64_t panels_per_group(const Panels *p) { return ceil_div(p->columns, p->width); }

/* Where the source has a tap of the panels: its axes before the last two count taps. */
int64_t tap_offset(const Panels *panels, const Node *source, const Tensor *from, int64_t tap);

/* The columns at which a box may start. */
int64_t panel_grain(const Panels *panels);

/* Writes one panel, with tap t and depth k at to[t / run * run * depth * width + (t % run + k * run) * width]. */
void pack_panel(const Panels *panels, const Node *source, const Tensor *from, int64_t panel, int64_t run, float *to);

/* What the rows of a block of the result multiply the panels by. */
typedef struct {
    const Tensor *matrix;     /* indexed like the result, apart from the last axis, which is the depth; or else: */
    const float *const *rows; /* [tap][row of the block], each at depth 0 of group 0 */
    int64_t tap_stride;       /* in either */
    int64_t first_tap, taps;
    Lookahead *lookahead; /* what to prefetch in place of weights, or NULL */
    bool *notes;          /* count_notes() of them */
    /* Room for a panel of the block's sums until their last part, or NULL. In the result, the rows at the edge of a
     * box would be drawn away after each part by the prefetcher of the core next to them. */
    float *sums;
    /* Where it meets only a piece of the panels. */
    int64_t first_column;
    Span depth; /* empty for all */
} LeftOperand;

/* One panel times one part of the depth, for one run of a block's rows. */
typedef struct {
    Gemm gemm;
    const Job *job;
    const Runs *runs;
    const float *panel;
    int64_t column, tap, depth; /* where it starts; the depth is the left operand's */
    int64_t depth_in_panel;
    bool is_first, is_last; /* of the parts of its sums */
    bool is_in_first_panel; /* of the block */
    bool *notes;            /* one for each row, which the same part of the next panel gets again */
} PanelCall;

typedef struct PanelKernel {
    void (*multiply)(const Panels *panels, const PanelCall *call);
    double (*cycles)(const Panels *panels, int64_t rows, int64_t columns, int64_t depth); /* of one call */
    int64_t block_rows; /* or 0 for the usual number */
    int64_t thin_rows;  /* so few leave some weights unread, so none are prefetched */
    bool keeps_notes;
} PanelKernel;

/* The rows in a block that keeps its operands in cache. */
int64_t block_rows(const Panels *panels);

/* Fills a block of the result, all but the tail of its epilogue. Input 1 is the pack, unless there is a `spare` of
 * spare_floats() in which to pack parts of it on the way; it must then be the same matrix for the whole block.
 * Narrow panels need a spare too. */
void multiply_block(const Job *job, const Box *block, const Panels *panels, const Epilogue *epilogue,
                    const LeftOperand *left, float *spare);
int64_t spare_floats(const Panels *panels);

int64_t count_notes(const Panels *panels, int64_t rows, int64_t depth);

/* What one call sums of a tap. It is fixed, because the rounding depends on it. */
int64_t depth_per_call(const Panels *panels);

/* Of one call of the plain kernel, and of one for each panel of `width`. */
double plain_cycles(const Kernels *kernels, int64_t rows, int64_t columns, int64_t depth);
double gemm_cycles(const Kernels *kernels, int64_t rows, int64_t columns, int64_t width, int64_t depth);

/* Of multiply_block over a box, with `taps` taps on average. */
double multiply_seconds(const Node *node, const Box *box, const Panels *panels, double taps);
