/* Running sums and sorts, which take a whole line along one axis at a time. */
#include <math.h>

#include "backend/walk.h"

typedef struct {
    const void *x;
    void *y;
    int64_t x_step, y_step, count;
    Dtype dtype; /* of x */
} Line;

static bool fill_lines(const Job *job, void (*fill)(const Line *line, void *scratch)) {
    const Tensor *x = job->in, *y = job->out;
    int axis = job->node->along.axis;
    Box starts = *job->box;
    starts.axis[axis].hi = 1;
    Shape at = box_start(&starts);
    do {
        fill(&(Line){(char *)x->data + bytes_of(x->dtype, offset_at(x, &at)),
                     (char *)y->data + bytes_of(y->dtype, offset_at(y, &at)), x->strides[axis], y->strides[axis],
                     job->node->shape.dim[axis], x->dtype},
             job->scratch);
    } while (next_index(&starts, &at));
    return true;
}

static const char *offer_lines(const Node *node, Cost (*cost)(const Node *, const Box *), bool (*run)(const Job *),
                               Proposal *proposal) {
    Dtype dtype = node->in[0]->dtype;
    Shape grain = row_grain(node, 1);
    grain.dim[node->along.axis] = node->shape.dim[node->along.axis];
    set_offer(proposal, grain, cost, run, NULL);
    return dtype == SNUG_F32 || dtype == SNUG_S32 || dtype == SNUG_S64 ? NULL : "is not of f32, s32 or s64";
}

/* ---- Sums ---- */

#define SUM_LINE(type, total_type)                          \
    total_type total = 0;                                   \
    for (int64_t i = 0; i < line->count; i++) {             \
        total += ((const type *)line->x)[i * line->x_step]; \
        ((type *)line->y)[i * line->y_step] = (type)total;  \
    }

static void sum_line(const Line *line, void *scratch) {
    (void)scratch;
    if (line->dtype == SNUG_F32) {
        SUM_LINE(float, double)
    } else if (line->dtype == SNUG_S32) {
        SUM_LINE(uint32_t, uint32_t)
    } else {
        SUM_LINE(uint64_t, uint64_t)
    }
}

static bool run_sums(const Job *job) { return fill_lines(job, sum_line); }

static Cost sums_cost(const Node *node, const Box *box) {
    (void)node;
    return (Cost){CYCLE * 3 * (double)box_volume(box)};
}

static const char *propose_sums(const Problem *problem, Proposal *proposal) {
    return offer_lines(problem->node, sums_cost, run_sums, proposal);
}

/* ---- Sorts: a merge sort, which is stable and, unlike qsort, allocates nothing ---- */

typedef struct {
    int64_t key, position;
} Item;

/* An integer that compares like the element. NaN is last, and the two zeros are equal. */
static int64_t key_at(const Line *line, int64_t i) {
    Number x = load_number(line->dtype, line->x, i * line->x_step);
    if (!is_float(line->dtype)) return x.i;
    return isnan(x.f) ? INT64_MAX : x.i < 0 ? INT64_MIN - x.i : x.i;
}

static void merge(const Item *a, const Item *middle, const Item *end, Item *to) {
    for (const Item *b = middle; a < middle || b < end; to++) {
        bool takes_b = a == middle || (b < end && b->key < a->key);
        *to = *(takes_b ? b : a);
        a += !takes_b;
        b += takes_b;
    }
}

static void sort_line(const Line *line, void *scratch) {
    int64_t count = line->count;
    Item *items = scratch, *spare = items + count;
    for (int64_t i = 0; i < count; i++) items[i] = (Item){key_at(line, i), i};
    for (int64_t run = 1; run < count; run *= 2) {
        for (int64_t i = 0; i < count; i += 2 * run)
            merge(items + i, items + min64(i + run, count), items + min64(i + 2 * run, count), spare + i);
        SWAP(items, spare);
    }
    for (int64_t i = 0; i < count; i++) ((int64_t *)line->y)[i * line->y_step] = items[i].position;
}

static bool run_sorts(const Job *job) { return fill_lines(job, sort_line); }

static Cost sorts_cost(const Node *node, const Box *box) {
    enum { PER_MERGE = 6 };
    int64_t count = node->shape.dim[node->along.axis];
    return (Cost){CYCLE * PER_MERGE * (double)box_volume(box) * (1 + log2((double)count)),
                  2 * count * (int64_t)sizeof(Item)};
}

static const char *propose_sorts(const Problem *problem, Proposal *proposal) {
    return offer_lines(problem->node, sorts_cost, run_sorts, proposal);
}

const Solver cumsum_solver = {"cumsum", PRIM_CUMSUM, .variants = 1, .propose = propose_sums};
const Solver argsort_solver = {"argsort", PRIM_ARGSORT, .variants = 1, .propose = propose_sorts};
