/* Running sums and sorts, which take a whole line along one axis at a time. */
#include <math.h>

#include "backend/walk.h"

/* Some lines that are evenly spaced. */
typedef struct {
    const Node *node;
    Matrix x, y; /* a line is a column */
    int64_t rows, columns;
    int64_t results; /* the rows of y */
} Lines;

static bool fill_lines(const Job *job, void (*fill)(const Lines *lines, void *scratch)) {
    const Tensor *x = job->in, *y = job->out;
    int axis = job->node->along.axis;
    Box rest = *job->box;
    rest.axis[axis].hi = 1;
    int across = innermost_long_axis(&rest);
    int64_t columns = take_line(&rest, across, (Tensor[]){*x, *y}, 2);
    Shape at = box_start(&rest);
    do {
        fill(&(Lines){job->node,
                      {element_at(x, &at), x->strides[axis], x->strides[across], x->dtype},
                      {element_at(y, &at), y->strides[axis], y->strides[across], y->dtype},
                      job->node->in[0]->shape.dim[axis],
                      columns,
                      job->node->shape.dim[axis]},
             job->scratch);
    } while (next_index(&rest, &at));
    return true;
}

static const char *offer_lines(const Problem *problem, Cost (*cost)(const Node *, const Box *),
                               bool (*run)(const Job *), Proposal *proposal) {
    const Node *node = problem->node;
    Shape grain = row_grain(node, 1);
    grain.dim[node->along.axis] = node->shape.dim[node->along.axis];
    set_offer(proposal, grain, cost, run, problem->cpu->kernels);
    return has_vector_arithmetic(node->in[0]->dtype) ? NULL : "is not of f32, f64, s32 or s64";
}

/* ---- Sums ---- */

enum { SIDE_BY_SIDE = 4, DENSE_LINES = 1024 };

/* Sums `count` lines at once, so that an addition need not wait for the one before. */
#define SUM_LINES(type, total_type, count)                                                \
    for (; first + (count) <= l.columns; first += (count)) {                              \
        const type *x = (const type *)l.x.data + first * l.x.column_stride;               \
        type *y = (type *)l.y.data + first * l.y.column_stride;                           \
        total_type totals[count] = {0};                                                   \
        for (int64_t i = 0; i < l.rows; i++, x += l.x.row_stride, y += l.y.row_stride)    \
            for (int j = 0; j < (count); j++)                                             \
                y[j * l.y.column_stride] = (type)(totals[j] += x[j * l.x.column_stride]); \
    }

#define DEFINE_SUMS(name, type, total_type)       \
    static void name(const Lines l) {             \
        int64_t first = 0;                        \
        SUM_LINES(type, total_type, SIDE_BY_SIDE) \
        SUM_LINES(type, total_type, 1)            \
    }

DEFINE_SUMS(sum_f32, float, double)
DEFINE_SUMS(sum_f64, double, double)
DEFINE_SUMS(sum_s32, uint32_t, uint32_t)
DEFINE_SUMS(sum_s64, uint64_t, uint64_t)

static void sum_dense_f32(const Lines l) {
    const Kernels *kernels = state_of(l.node);
    _Alignas(SNUG_ALIGNMENT) double totals[DENSE_LINES];
    for (int64_t first = 0; first < l.columns; first += DENSE_LINES) {
        int64_t count = min64(l.columns - first, DENSE_LINES);
        memset(totals, 0, count * sizeof *totals);
        for (int64_t i = 0; i < l.rows; i++)
            kernels->add_to_totals(totals, (const float *)l.x.data + i * l.x.row_stride + first,
                                   (float *)l.y.data + i * l.y.row_stride + first, count);
    }
}

static void sum_lines(const Lines *l, void *scratch) {
    (void)scratch;
    bool is_dense = l->columns > SIDE_BY_SIDE && l->x.column_stride == 1 && l->y.column_stride == 1;
    switch (l->x.dtype) {
    case SNUG_F32: is_dense ? sum_dense_f32(*l) : sum_f32(*l); break;
    case SNUG_F64: sum_f64(*l); break;
    case SNUG_S32: sum_s32(*l); break;
    default: sum_s64(*l);
    }
}

static bool run_sums(const Job *job) { return fill_lines(job, sum_lines); }

static Cost sums_cost(const Node *node, const Box *box) {
    (void)node;
    return (Cost){CYCLE * 3 * (double)box_volume(box)};
}

static const char *propose_sums(const Problem *problem, Proposal *proposal) {
    const char *why_not = offer_lines(problem, sums_cost, run_sums, proposal);
    /* Threads that write short parts of the same rows fight over their cache lines. */
    int last = problem->node->shape.rank - 1;
    if (problem->node->along.axis != last) proposal->offer.grain.dim[last] = DENSE_LINES;
    return why_not;
}

/* ---- Sorts: a merge sort, which is stable and, unlike qsort, allocates nothing ---- */

typedef struct {
    int64_t key, position;
} Item;

/* An integer that rises in the wanted order. NaN is last, and the two zeros are equal. */
static int64_t key_at(const Matrix *m, int64_t at, int64_t flip) {
    Number x = m->dtype == SNUG_F32 ? (Number){.f = ((const float *)m->data)[at]} : load_number(m->dtype, m->data, at);
    if (!is_float(m->dtype)) return x.i ^ flip;
    return isnan(x.f) ? INT64_MAX : (x.i < 0 ? INT64_MIN - x.i : x.i) ^ flip;
}

static void merge(const Item *a, const Item *middle, const Item *end, Item *to) {
    for (const Item *b = middle; a < middle || b < end; to++) {
        bool takes_b = a == middle || (b < end && b->key < a->key);
        *to = *(takes_b ? b : a);
        a += !takes_b;
        b += takes_b;
    }
}

/* Returns which of the two arrays has the result. */
static Item *sort(Item *items, Item *spare, int64_t count) {
    for (int64_t run = 1; run < count; run *= 2) {
        for (int64_t i = 0; i < count; i += 2 * run)
            merge(items + i, items + min64(i + run, count), items + min64(i + 2 * run, count), spare + i);
        SWAP(items, spare);
    }
    return items;
}

static int64_t most_candidates(int64_t rows, int64_t results) { return min64(2 * results, rows); }

/* Whenever the candidates fill their room, the better half stays, and a later element has to beat the last of those. */
static const Item *least_of_line(const Lines *l, int64_t column, Item *scratch) {
    int64_t room = most_candidates(l->rows, l->results), count = 0, flip = -(l->node->along.fold == FOLD_MAX);
    Item *items = scratch;
    for (int64_t i = 0; i < l->rows; i++) {
        Item item = {key_at(&l->x, i * l->x.row_stride + column * l->x.column_stride, flip), i};
        if (i >= room && item.key >= items[l->results - 1].key) continue;
        items[count++] = item;
        if (count < room) continue;
        items = sort(items, items == scratch ? scratch + room : scratch, count);
        count = l->results;
    }
    return count > l->results ? sort(items, items == scratch ? scratch + room : scratch, count) : items;
}

static void sort_lines(const Lines *l, void *scratch) {
    for (int64_t column = 0; column < l->columns; column++) {
        const Item *least = least_of_line(l, column, scratch);
        int64_t *y = (int64_t *)l->y.data + column * l->y.column_stride;
        for (int64_t i = 0; i < l->results; i++) y[i * l->y.row_stride] = least[i].position;
    }
}

static bool run_sorts(const Job *job) { return fill_lines(job, sort_lines); }

static Cost sorts_cost(const Node *node, const Box *box) {
    enum { PER_MERGE = 12, PER_KEY = 8 };
    int64_t rows = node->in[0]->shape.dim[node->along.axis], results = node->shape.dim[node->along.axis];
    double passed = (double)rows / (double)results, merges = (1 + log2((double)results)) * (1 + log2(passed));
    return (Cost){CYCLE * (double)box_volume(box) * (PER_KEY * passed + PER_MERGE * merges),
                  2 * most_candidates(rows, results) * (int64_t)sizeof(Item)};
}

static const char *propose_sorts(const Problem *problem, Proposal *proposal) {
    return offer_lines(problem, sorts_cost, run_sorts, proposal);
}

const Solver cumsum_solver = {"cumsum", PRIM_CUMSUM, .variants = 1, .propose = propose_sums};
const Solver argsort_solver = {"argsort", PRIM_ARGSORT, .variants = 1, .propose = propose_sorts};
