/* Gathers, resamplings and scatters. Each pairs the elements of a list with those of a table that indices pick. */
#include "backend/walk.h"

enum { TABLE, INDICES, LIST, FACTORS, PARTS };

typedef bool Visit(const Node *node, const Lookup *lookup);

/* A box as matrices, which are as large as all of some tensors allow. */
typedef struct {
    Box rest;
    Shape at;
    int down;
    int64_t rows, columns;
} Planes;

static Planes first_plane(const Box *box, const Tensor *tensors, int count) {
    Planes p = {*box, box_start(box), box->rank - 1};
    p.columns = take_line(&p.rest, p.down, tensors, count);
    while (p.down > 0 && length(p.rest.axis[p.down]) == 1) p.down--;
    p.rows = take_line(&p.rest, p.down, tensors, count);
    return p;
}

static Matrix plane_of(const Planes *p, const Tensor *t) {
    return (Matrix){(char *)t->data + offset_at(t, &p->at) * (dtypes[t->dtype].bits / 8), t->strides[p->down],
                    t->strides[p->at.rank - 1], t->dtype};
}

static int64_t taps_of(const Node *node) {
    return node->prim == PRIM_RESAMPLE ? node->in[1]->shape.dim[node->along.axis] / node->shape.dim[node->along.axis]
                                       : 1;
}

/* Visits a box of the list in row-major order. */
static bool look_up(const Node *node, const Box *box, Tensor tensors[PARTS], Visit *visit) {
    int axis = node->along.axis;
    Shape strides = shape_from(box->rank, tensors[TABLE].strides);
    Lookup l = {.extent = node->in[0]->shape.dim[axis],
                .step = strides.dim[axis],
                .taps = taps_of(node),
                .index_tap = tensors[INDICES].strides[axis] * node->shape.dim[axis],
                .weight_tap = tensors[FACTORS].strides[axis] * node->shape.dim[axis]};
    strides.dim[axis] = 0;
    Tensor own[] = {tensors[TABLE], tensors[INDICES], tensors[LIST], tensors[FACTORS]};
    own[TABLE].strides = strides.dim;
    Planes p = first_plane(box, own, PARTS);
    l.rows = p.rows;
    l.columns = p.columns;
    do {
        l.table = plane_of(&p, &own[TABLE]);
        l.indices = plane_of(&p, &own[INDICES]);
        l.list = plane_of(&p, &own[LIST]);
        l.weights = plane_of(&p, &own[FACTORS]);
        if (!visit(node, &l)) return false;
    } while (next_index(&p.rest, &p.at));
    return true;
}

/* Whether one index serves a whole row. */
static bool picks_rows(const Node *node) {
    int last = node->shape.rank - 1;
    return node->along.axis < last && (last_extent(node->in[1]) == 1 || !node->in[1]->strides.dim[last]);
}

/* Whether a scatter adds in f64, since each result gets many updates, and their sum would drift in f32. */
static bool has_long_sums(const Node *node) {
    enum { MOST_TERMS = 512 };
    int axis = node->along.axis;
    return node->along.fold == FOLD_SUM && node->dtype == SNUG_F32 &&
           node->in[2]->shape.dim[axis] > max64(MOST_TERMS, node->shape.dim[axis]);
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_ROW = 6, PER_ELEMENT = 2, BYTES_PER_CYCLE = 16 };
    double moving = (double)bytes_of(node->dtype, box_volume(box)) / BYTES_PER_CYCLE;
    double picking = picks_rows(node)              ? PER_ROW * (double)rows_of(box)
                     : node->prim == PRIM_RESAMPLE ? moving
                                                   : PER_ELEMENT * (double)box_volume(box);
    if (node->prim != PRIM_SCATTER) return (Cost){CYCLE * (double)taps_of(node) * (picking + moving)};
    double share = (double)volume(&node->in[2]->shape) / (double)volume(&node->shape);
    return (Cost){CYCLE * (moving + share * (picking + moving)),
                  has_long_sums(node) ? bytes_of(SNUG_F64, box_volume(box)) : 0};
}

static const char *offer_lookup(const Problem *problem, Proposal *proposal, bool (*run)(const Job *)) {
    const Node *node = problem->node;
    set_offer(proposal, row_grain(node, problem->cpu->kernels->lanes), cost, run, problem->cpu->kernels);
    return dtypes[node->dtype].bits < 8 ? "has 4-bit elements" : NULL;
}

static const Kernels *kernels_of(const Node *node) { return state_of(node); }

/* ---- Gathers ---- */

static bool gather_plane(const Node *node, const Lookup *lookup) { return kernels_of(node)->gather(lookup); }

static bool run_gather(const Job *job) {
    return look_up(job->node, job->box, (Tensor[]){job->in[0], job->in[1], *job->out, job->in[1]}, gather_plane);
}

static const char *propose_gather(const Problem *problem, Proposal *proposal) {
    return offer_lookup(problem, proposal, run_gather);
}

const Solver gather_solver = {"gather", PRIM_GATHER, .variants = 1, .propose = propose_gather};

/* ---- Resamplings ---- */

static bool resample_plane(const Node *node, const Lookup *lookup) {
    kernels_of(node)->resample(lookup);
    return true;
}

static bool run_resample(const Job *job) {
    return look_up(job->node, job->box, (Tensor[]){job->in[0], job->in[1], *job->out, job->in[2]}, resample_plane);
}

static const char *propose_resample(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    if (node->dtype != SNUG_F32 || node->in[1]->dtype != SNUG_S32) return "is not of f32 by s32";
    if (node->along.axis < node->shape.rank - 1 && last_extent(node->in[1]) > 1) return "has indices for each column";
    proposal->dense_inputs = 1U << 0 | 1U << 1 | 1U << 2;
    return offer_lookup(problem, proposal, run_resample);
}

const Solver resample_solver = {"resample", PRIM_RESAMPLE, .variants = 1, .propose = propose_resample};

/* ---- Scatters ---- */

static bool scatter_plane(const Node *node, const Lookup *lookup) {
    static const Opcode opcodes[] = {[FOLD_SUM] = OP_ADD,
                                     [FOLD_PRODUCT] = OP_MUL,
                                     [FOLD_MAX] = OP_MAX,
                                     [FOLD_MIN] = OP_MIN,
                                     [FOLD_REPLACE] = OP_LOAD};
    return kernels_of(node)->scatter(lookup, opcodes[node->along.fold]);
}

static void move_totals(const Job *job, const Tensor *totals, bool back) {
    Planes p = first_plane(job->box, (Tensor[]){*totals, *job->out}, 2);
    do {
        Matrix wide = plane_of(&p, totals), narrow = plane_of(&p, job->out);
        for (int64_t row = 0; row < p.rows; row++) {
            double *total = (double *)wide.data + row * wide.row_stride;
            float *y = (float *)narrow.data + row * narrow.row_stride;
            for (int64_t i = 0; i < p.columns; i++) back ? (y[i] = (float)total[i]) : (total[i] = y[i]);
        }
    } while (next_index(&p.rest, &p.at));
}

static bool scatter_into(const Job *job, const Tensor *table) {
    Box updates = needed_box(job->node, 2, job->box);
    return look_up(job->node, &updates, (Tensor[]){*table, job->in[1], job->in[2], job->in[1]}, scatter_plane);
}

static bool run_scatter(const Job *job) {
    const Node *node = job->node;
    Planes p = first_plane(job->box, (Tensor[]){*job->in, *job->out}, 2);
    do {
        Matrix to = plane_of(&p, job->out), from = plane_of(&p, job->in);
        kernels_of(node)->move(&to, &from, p.rows, p.columns);
    } while (next_index(&p.rest, &p.at));
    if (!has_long_sums(node)) return scatter_into(job, job->out);
    int64_t strides[MAX_RANK];
    Tensor totals = lay_out_box(job->box, job->scratch, SNUG_F64, length(columns_of(job->box)), strides);
    move_totals(job, &totals, false);
    bool is_in_range = scatter_into(job, &totals);
    move_totals(job, &totals, true);
    return is_in_range;
}

static const char *propose_scatter(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    bool counts = node->along.fold == FOLD_SUM && (node->dtype == SNUG_S32 || node->dtype == SNUG_S64);
    if (node->along.fold != FOLD_REPLACE && node->dtype != SNUG_F32 && !counts) return "folds a rare type";
    const char *why_not = offer_lookup(problem, proposal, run_scatter);
    proposal->offer.grain.dim[node->along.axis] = node->shape.dim[node->along.axis];
    proposal->dense_inputs = 1U << 2;
    return why_not;
}

const Solver scatter_solver = {"scatter", PRIM_SCATTER, .variants = 1, .propose = propose_scatter};
