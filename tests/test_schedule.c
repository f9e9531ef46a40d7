/* The scheduler against every order of small graphs. */
#include "testing.h"

#include "dice.h"
#include "graph/builders.h"
#include "passes/memory/schedule.h"

/* Only sizes and edges matter here. */
static Value step(Graph *g, int64_t bytes, Value a, Value b) {
    return add_node(g, (Node){PRIM_MAP, SNUG_U8, SHAPE(bytes), .in = (Value[]){a, b}, .n_in = b ? 2 : 1});
}

static Value input(Graph *g) { return add_input(g, &(snug_tensor){"x", SNUG_U8, 1, {1}}); }

static void finish(Graph *g, Value y) {
    add_output(g, &(snug_tensor){"y"}, y);
    sweep(g);
}

static Value source_of(Value x) {
    while (is_view(x)) x = x->in[0];
    return x;
}

/* Fails unless each node follows its inputs. */
static int64_t peak_of(const Graph *g, const Value *order) {
    int at[1024], last[1024] = {0};
    for (int i = 0; i < g->n_nodes; i++) at[order[i]->id] = i;
    for (int i = 0; i < g->n_nodes; i++)
        for (int k = 0; k < order[i]->n_in; k++) {
            assert_true(at[order[i]->in[k]->id] < i);
            last[source_of(order[i]->in[k])->id] = i;
        }
    int64_t peak = 0;
    for (int i = 0; i < g->n_nodes; i++) {
        int64_t live = 0;
        EACH_NODE (node, g)
            if (is_step(node) && at[node->id] <= i && i <= last[node->id]) live += node_bytes(node);
        peak = max64(peak, live);
    }
    return peak;
}

static int64_t least_peak(const Graph *g, Value *order, int placed, unsigned done) {
    if (placed == g->n_nodes) return peak_of(g, order);
    int64_t least = INT64_MAX;
    EACH_NODE (node, g) {
        bool ready = !(done >> node->id & 1);
        for (int k = 0; k < node->n_in; k++) ready &= done >> node->in[k]->id & 1;
        order[placed] = node;
        if (ready) least = min64(least, least_peak(g, order, placed + 1, done | 1U << node->id));
    }
    return least;
}

static void small_graphs_get_the_best_order_and_keep_one_that_is_as_good(void **state) {
    USE_POOL;
    int improved = 0;
    for (int seed = 0; seed < 300; seed++) {
        Dice dice = seeded_dice(seed);
        Graph *g = graph_create(pool);
        Value values[8] = {input(g)}, y = NULL;
        for (int i = 1; i < 7; i++) {
            Value a = values[roll(&dice, 0, i - 1)], b = one_in(&dice, 4) ? values[roll(&dice, 0, i - 1)] : NULL;
            values[i] = step(g, roll(&dice, 1, 20), one_in(&dice, 8) ? slice(g, a, 0, 0, 1, 1) : a, b);
        }
        for (int i = 1; i < 7; i++)
            if (!values[i]->uses) y = step(g, 1, values[i], y);
        finish(g, y);
        Value order[32], *given = pool_copy(pool, g->nodes, g->n_nodes, sizeof(Value));
        int64_t before = peak_of(g, g->nodes), least = least_peak(g, order, 0, 0);
        schedule(g);
        assert_int_equal(peak_of(g, g->nodes), least);
        if (least == before) assert_memory_equal(g->nodes, given, g->n_nodes * sizeof(Value));
        improved += least < before;
    }
    assert_true(improved > 100);
}

static void branches_that_are_listed_layer_by_layer_run_one_by_one(void **state) {
    USE_POOL;
    enum { BRANCHES = 200 };
    Graph *g = graph_create(pool);
    Value x = input(g), ends[BRANCHES], y = NULL;
    for (int i = 0; i < BRANCHES; i++) ends[i] = step(g, 1000, x, NULL);
    for (int i = 0; i < BRANCHES; i++) ends[i] = step(g, 1, ends[i], NULL);
    for (int i = 0; i < BRANCHES; i++) y = step(g, 1, ends[i], y);
    finish(g, y);
    schedule(g);
    assert_int_equal(peak_of(g, g->nodes), 1002);
}

/* The concatenation's 200 bytes are live from its first part on, so the hungry branch has to go first. */
static void a_concatenation_is_live_from_its_first_part(void **state) {
    USE_POOL;
    Graph *g = graph_create(pool);
    Value x = input(g), small = step(g, 1, x, NULL);
    Value narrowed = step(g, 1, step(g, 150, x, NULL), NULL);
    finish(g, step(g, 1, concat(g, (Value[]){small, step(g, 199, narrowed, NULL)}, 2, 0), NULL));
    schedule(g);
    assert_true(narrowed->id < small->id);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(small_graphs_get_the_best_order_and_keep_one_that_is_as_good),
        POOL_TEST(branches_that_are_listed_layer_by_layer_run_one_by_one),
        POOL_TEST(a_concatenation_is_live_from_its_first_part),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
