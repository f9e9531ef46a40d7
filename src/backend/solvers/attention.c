/* Attention, for a panel of queries and a block of keys at a time, so that scores never leave the core.
 *
 * All is computed transposed, with the queries as the GEMM's columns. Keys and values are then its left operands, and
 * need no packing. */
#include <math.h>

#include "backend/solvers/panels.h"

enum { KEY_BLOCK = 192 };

/* Beyond so many blocks, rounding errors would add up. The sums and totals so far are then set aside, in further rows
 * of the sums, where they shrink with them. */
enum { MOST_BLOCKS = 128 };

static bool sets_aside(const Node *node) { return key_count(node) > MOST_BLOCKS * KEY_BLOCK; }

typedef struct {
    Epilogue scores, epilogue;
    int64_t key_step;
} Attention;

typedef struct {
    float *queries;
    OnlineSoftmax softmax;
    void *registers, *score_registers;
} Scratch;

/* Queries are dealt out evenly to panels of whole vectors. This is the first and widest. */
static int64_t queries_per_panel(const Node *node, int64_t queries) {
    const Attention *s = state_of(node);
    const Kernels *kernels = s->epilogue.kernels;
    int64_t vectors = ceil_div(queries, kernels->lanes);
    return ceil_div(vectors, ceil_div(vectors, kernels->panel_vectors)) * kernels->lanes;
}

/* With one block of keys, the sums take the place of the queries. */
static Scratch scratch_for(const Node *node, const Box *box, Workspace *workspace) {
    const Attention *s = state_of(node);
    int64_t width = queries_per_panel(node, length(box->axis[node->attention.axis]));
    int64_t depth = last_extent(node->in[QUERIES]);
    Scratch scratch = {.softmax.columns = sets_aside(node) ? 2 * last_extent(node) + 1 : last_extent(node)};
    bool has_one_block = s->key_step == key_count(node);
    scratch.softmax.sums = TAKE(workspace, float, max64(scratch.softmax.columns, has_one_block ? depth : 0) * width);
    scratch.queries = has_one_block ? scratch.softmax.sums : TAKE(workspace, float, depth *width);
    scratch.softmax.scores = TAKE(workspace, float, s->key_step *width);
    scratch.softmax.most = TAKE(workspace, float, width);
    scratch.softmax.total = TAKE(workspace, float, width);
    scratch.registers = take_registers(&s->epilogue, workspace);
    scratch.score_registers = take_registers(&s->scores, workspace);
    return scratch;
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_WEIGHT = 6, PER_TRANSPOSED = 8, PER_FETCHED = 2 }; /* cycles for a vector */
    const Attention *s = state_of(node);
    const Kernels *kernels = s->epilogue.kernels;
    Workspace workspace = {0};
    scratch_for(node, box, &workspace);
    int64_t queries = length(box->axis[node->attention.axis]), width = queries_per_panel(node, queries);
    int64_t depth = last_extent(node->in[QUERIES]), columns = last_extent(node), keys = key_count(node);
    int64_t heads = rows_of(box) / queries;
    double products = gemm_cycles(kernels, s->key_step, queries, width, depth) +
                      gemm_cycles(kernels, columns, queries, width, s->key_step);
    double per_vector = (double)keys * (PER_WEIGHT + s->scores.cycles) + (double)(PER_TRANSPOSED * (depth + columns));
    double per_panel = (double)(PER_FETCHED * keys * ceil_div(depth + columns, kernels->lanes));
    double per_head = products * (double)ceil_div(keys, s->key_step) + per_panel * (double)ceil_div(queries, width) +
                      per_vector * (double)ceil_div(queries, kernels->lanes);
    return (Cost){CYCLE * per_head * (double)heads + tail_seconds(&s->epilogue, box), workspace.bytes};
}

/* A tensor from element `at` on, with its last axis as the rows and the queries' axis as the columns. */
static Matrix transposed_at(const Job *job, const Tensor *t, const Shape *at) {
    return (Matrix){(char *)t->data + offset_at(t, at) * (dtypes[t->dtype].bits / 8), t->strides[at->rank - 1],
                    t->strides[job->node->attention.axis], t->dtype};
}

static Matrix from_key(const Job *job, int input, Shape at, int64_t key) {
    at.dim[job->node->attention.axis] = key;
    return transposed_at(job, &job->in[input], &at);
}

static void find_scores(const Job *job, const Scratch *scratch, Shape at, int64_t queries, Span keys) {
    const Node *node = job->node;
    const Attention *s = state_of(node);
    int64_t width = scratch->softmax.width;
    Matrix k = from_key(job, KEYS, at, keys.lo), operands[MAX_OPERANDS + 1];
    at.dim[at.rank - 1] = keys.lo;
    s->scores.kernels->gemm(&(Gemm){length(keys), width, 1, last_extent(node->in[QUERIES]), k.data,
                                    .a_row = k.column_stride, .a_step = k.row_stride, .b = scratch->queries,
                                    .b_step = width, .c = scratch->softmax.scores, .c_row = width,
                                    .finish = {.lo = -INFINITY, .hi = INFINITY}});
    if (!s->scores.tail) return;
    for (int i = SCORE_OPERANDS; i < node->n_core; i++) operands[i] = transposed_at(job, &job->in[i], &at);
    operands[node->n_in] = (Matrix){scratch->softmax.scores, width, 1, SNUG_F32};
    s->scores.kernels->map(s->scores.tail, operands, &operands[node->n_in], length(keys), queries,
                           scratch->score_registers);
}

static void add_values(const Job *job, const Scratch *scratch, Shape at, Span keys) {
    const OnlineSoftmax *softmax = &scratch->softmax;
    const Attention *s = state_of(job->node);
    int64_t width = softmax->width;
    Matrix v = from_key(job, VALUES, at, keys.lo);
    s->scores.kernels->gemm(&(Gemm){last_extent(job->node), width, 1, length(keys), v.data, .a_row = v.row_stride,
                                    .a_step = v.column_stride, .b = softmax->scores, .b_step = width,
                                    .c = softmax->sums, .c_row = width,
                                    .finish = {NULL, keys.lo ? softmax->sums : NULL, width, -INFINITY, INFINITY}});
}

static void load_queries(const Job *job, const Scratch *scratch, const Shape *at, int64_t queries) {
    const Attention *s = state_of(job->node);
    int64_t width = scratch->softmax.width, depth = last_extent(job->node->in[QUERIES]);
    Matrix from = transposed_at(job, &job->in[QUERIES], at);
    if (queries < width) memset(scratch->queries, 0, depth * width * sizeof(float));
    s->scores.kernels->copy(&(Matrix){scratch->queries, width, 1}, &from, depth, queries);
    float scale = job->node->attention.scale, *factors = scratch->softmax.total;
    for (int64_t i = 0; i < width; i++) factors[i] = scale;
    if (scale != 1) s->scores.kernels->scale_columns(scratch->queries, depth, width, factors);
}

static bool has_narrow_result(const Node *node) { return dtypes[node->dtype].bits < 32; }

/* The epilogue cannot run in place, so it takes each panel from its sums. */
static void narrow_result(const Job *job, const Scratch *scratch, const Shape *at, int64_t queries) {
    const Attention *s = state_of(job->node);
    int axis = job->node->attention.axis, last = at->rank - 1;
    int64_t strides[MAX_RANK] = {0};
    Box panel = *job->box;
    for (int i = 0; i < last; i++) panel.axis[i] = (Span){at->dim[i], at->dim[i] + (i == axis ? queries : 1)};
    strides[axis] = 1;
    strides[last] = scratch->softmax.width;
    run_tail_from(&s->epilogue, job, &(Tensor){scratch->softmax.sums, -at->dim[axis], strides, SNUG_F32}, &panel,
                  scratch->registers);
}

/* A total is 0 if all keys were hidden, and NaN if the largest score was NaN or infinite. */
static void store_result(const Job *job, const Scratch *scratch, const Shape *at, int64_t queries) {
    const OnlineSoftmax *softmax = &scratch->softmax;
    const Attention *s = state_of(job->node);
    Guard guard = job->node->attention.guard;
    float if_hidden = gives_zeros(guard, -INFINITY) ? 0 : NAN, if_nan = gives_zeros(guard, NAN) ? 0 : NAN;
    for (float *total = softmax->total; total < softmax->total + queries; total++)
        *total = *total > 0 ? 1 / *total : *total == 0 ? if_hidden : if_nan;
    s->scores.kernels->scale_columns(softmax->sums, last_extent(job->node), softmax->width, softmax->total);
    if (has_narrow_result(job->node)) {
        narrow_result(job, scratch, at, queries);
        return;
    }
    Matrix to = transposed_at(job, job->out, at);
    s->scores.kernels->copy(&to, &(Matrix){softmax->sums, softmax->width, 1}, last_extent(job->node), queries);
}

static void pour(float *from, float *to, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += from[i], from[i] = 0;
}

static void set_aside(const OnlineSoftmax *softmax, int64_t block, bool is_last) {
    int64_t count = softmax->columns / 2 * softmax->width;
    float *sums = softmax->sums + count, *total = sums + count;
    if (!block) memset(sums, 0, (count + softmax->width) * sizeof *sums);
    if (is_last) {
        pour(sums, softmax->sums, count);
        pour(total, softmax->total, softmax->width);
    } else if (block % MOST_BLOCKS == 0) {
        pour(softmax->sums, sums, count);
        pour(softmax->total, total, softmax->width);
    }
}

static void fill_panel(const Job *job, Scratch *scratch, const Shape *at, int64_t queries) {
    const Attention *s = state_of(job->node);
    scratch->softmax.width = round_up(queries, s->scores.kernels->lanes);
    load_queries(job, scratch, at, queries);
    for (int64_t key = 0, count = key_count(job->node); key < count; key += s->key_step) {
        Span keys = {key, min64(key + s->key_step, count)};
        find_scores(job, scratch, *at, queries, keys);
        s->scores.kernels->weigh_keys(&scratch->softmax, length(keys), key == 0);
        add_values(job, scratch, *at, keys);
        if (sets_aside(job->node)) set_aside(&scratch->softmax, key / s->key_step, keys.hi == count);
    }
    store_result(job, scratch, at, queries);
}

static bool run(const Job *job) {
    const Attention *s = state_of(job->node);
    Scratch scratch = scratch_for(job->node, job->box, &(Workspace){job->scratch});
    int axis = job->node->attention.axis;
    int64_t end = job->box->axis[axis].hi;
    Box heads = *job->box;
    heads.axis[axis].hi = heads.axis[axis].lo + 1;
    heads.axis[heads.rank - 1].hi = 1;
    Shape head = box_start(&heads);
    do {
        for (Shape at = head; at.dim[axis] < end; at.dim[axis] += scratch.softmax.width)
            fill_panel(job, &scratch, &at, min64(queries_per_panel(job->node, end - at.dim[axis]), end - at.dim[axis]));
    } while (next_index(&heads, &head));
    if (!has_narrow_result(job->node)) run_tail(&s->epilogue, job, job->box, scratch.registers);
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { FEW_QUERIES = 512 }; /* of all heads */
    const Node *node = problem->node;
    Attention *s = NEW(problem->pool, Attention, 1);
    s->key_step = ceil_div(key_count(node), ceil_div(key_count(node), KEY_BLOCK));
    /* Each panel reads all the keys and values, so only a small step is cut into narrower ones. */
    const Kernels *kernels = problem->cpu->kernels;
    bool is_small = volume(&node->shape) < FEW_QUERIES * last_extent(node);
    Shape grain = row_grain(node, last_extent(node));
    grain.dim[node->attention.axis] = kernels->lanes * (is_small ? 1 : kernels->panel_vectors);
    set_offer(proposal, grain, cost, run, s);
    proposal->offer.overwrites = 1 << QUERIES;

    Node scores = *node;
    scores.expr = node->attention.scores;
    scores.shape.dim[scores.shape.rank - 1] = key_count(node);
    const char *why_not = plan_epilogue(&(Problem){problem->pool, problem->cpu, &scores}, false, &s->scores);
    return why_not ? why_not : plan_epilogue(problem, false, &s->epilogue);
}

const Solver attention_solver = {"attention", PRIM_ATTENTION, .variants = 1, .propose = propose};
