/* What attention means. Scores are worked out anew where they are needed, so that nothing has to be allocated. */
#include <math.h>

#include "graph/reference_internal.h"

enum { COLUMNS = 64 };

/* Element `column` of the keys' or the values' row `key`. */
static double key_element(const Step *step, int input, Shape index, int64_t key, int64_t column) {
    index.dim[step->node->attention.axis] = key;
    index.dim[index.rank - 1] = column;
    return load_input(step, input, &index).f;
}

static double score_of(const Step *step, Shape index, int64_t key) {
    const Node *node = step->node;
    int64_t *last = &index.dim[index.rank - 1];
    double sum = 0;
    for (*last = 0; *last < last_extent(node->in[QUERIES]); ++*last)
        sum += load_input(step, QUERIES, &index).f * key_element(step, KEYS, index, key, *last);
    *last = key;
    return run_expr(step, &node->attention.scores, &index, (Number){.f = (float)(sum * node->attention.scale)}).f;
}

static void attend(const Step *step, Shape index, int64_t columns) {
    const Node *node = step->node;
    int64_t keys = key_count(node), *column = &index.dim[index.rank - 1];
    double most = -INFINITY, total = 0, sums[COLUMNS] = {0};
    for (int64_t key = 0; key < keys; key++) {
        double score = score_of(step, index, key);
        if (score > most || isnan(score)) most = score;
    }
    bool is_zeros = gives_zeros(node->attention.guard, most);
    for (int64_t key = 0; key < keys; key++) {
        double weight = is_zeros ? 0 : exp(score_of(step, index, key) - most);
        total += weight;
        for (int64_t j = 0; j < columns; j++) sums[j] += weight * key_element(step, VALUES, index, key, *column + j);
    }
    for (int64_t j = 0; j < columns; j++, ++*column)
        finish_element(step, &index, (Number){.f = is_zeros ? sums[j] : sums[j] / total});
}

void fill_attention(const Step *step, const Box *box) {
    int last = box->rank - 1;
    Box rows = *box;
    rows.axis[last].hi = rows.axis[last].lo + 1;
    Shape index = box_start(box);
    do {
        for (Shape at = index; at.dim[last] < box->axis[last].hi; at.dim[last] += COLUMNS)
            attend(step, at, min64(COLUMNS, box->axis[last].hi - at.dim[last]));
    } while (next_index(&rows, &index));
}
