/* The oracle itself, against results that are small enough to work out on paper. */
#include <math.h>

#include "graph/builders.h"
#include "graph/reference.h"
#include "testing.h"

#define FLOATS(shape, ...) constant(g, SNUG_F32, shape, (float[]){__VA_ARGS__})
#define INDICES(shape, ...) constant(g, SNUG_S64, shape, (int64_t[]){__VA_ARGS__})
#define EXPECT(x, ...) expect_values(g, x, (double[]){__VA_ARGS__}, COUNT(((double[]){__VA_ARGS__})))

static void expect_values(Graph *g, Value x, const double *expected, int count) {
    const void *data = evaluate(g, x);
    assert_non_null(data);
    assert_int_equal(volume(&x->shape), count);
    for (int i = 0; i < count; i++) {
        double got = as_double(x->dtype, load_number(x->dtype, data, i));
        if (isnan(expected[i]) ? !isnan(got) : !(fabs(got - expected[i]) < 1e-6))
            fail_msg("element %d is %g, not %g", i, got, expected[i]);
    }
}

static void views_need_no_true_strides(void **state) {
    USE_POOL;
    Graph *g = graph_create(pool);
    Value x = FLOATS(SHAPE(2, 3), 1, 2, 3, 4, 5, 6), flat = reshape(g, transpose(g, x, SHAPE(1, 0)), SHAPE(6));
    EXPECT(flat, 1, 4, 2, 5, 3, 6);
    EXPECT(concat(g, (Value[]){slice(g, flat, 0, 5, 3, -2), FLOATS(SHAPE(1), 9)}, 2, 0), 6, 5, 4, 9);
}

static void folds_and_sorts_rank_nan_highest(void **state) {
    USE_POOL;
    Graph *g = graph_create(pool);
    Value x = FLOATS(SHAPE(2, 4), 3, 1, 3, 0, 2, NAN, 5, NAN);
    EXPECT(reduce(g, FOLD_MAX, x, 2), 3, NAN);
    EXPECT(reduce(g, FOLD_ARGMAX, x, 2), 0, 1);
    EXPECT(argsort(g, FOLD_MIN, x, 1, 4), 3, 1, 0, 2, 0, 2, 1, 3);
    EXPECT(argsort(g, FOLD_MIN, x, 1, 2), 3, 1, 0, 2);
    EXPECT(cumsum(g, x, 0), 3, 1, 3, 0, 5, NAN, 8, NAN);
    EXPECT(norm(g, NORM_SOFTMAX, FLOATS(SHAPE(3), 7, -INFINITY, 7), 0), 0.5, 0, 0.5);
    EXPECT(norm(g, NORM_LAYER, FLOATS(SHAPE(2), 1, 5), 0), -1, 1);
    Value row = FLOATS(SHAPE(1, 3, 1), -1, -3, -2);
    EXPECT(window(g, FOLD_ARGMAX, row, &(Taps){2, 2, 1, 1}, (int64_t[]){3}), 0, 2, -1);
}

static void indices_count_from_either_end(void **state) {
    USE_POOL;
    Graph *g = graph_create(pool);
    Value x = FLOATS(SHAPE(2, 3), 1, 2, 3, 4, 5, 6), indices = INDICES(SHAPE(1, 2), -1, 2);
    EXPECT(gather(g, x, indices, 1), 3, 3, 6, 6);
    EXPECT(scatter(g, FOLD_SUM, x, indices, FLOATS(SHAPE(2, 2), 10, 20, 30, 40), 1), 1, 2, 33, 4, 5, 76);
}

static void products_in_three_directions(void **state) {
    USE_POOL;
    Graph *g = graph_create(pool);
    Value a = FLOATS(SHAPE(2, 2), 1, 2, 3, 4);
    EXPECT(matmul(g, a, transpose(g, a, SHAPE(1, 0))), 5, 11, 11, 25);
    Value x = FLOATS(SHAPE(1, 3, 2), 1, 10, 2, 20, 3, 30), w = FLOATS(SHAPE(2, 1, 2), 1, 2, 3, 4);
    Value dy = FLOATS(SHAPE(1, 2, 2), 1, 2, 3, 4);
    Conv conv = {CONV_FORWARD, 2, {{.size = 2, .stride = 2, .dilation = 1, .pad = 1}}};
    EXPECT(convolve(g, &conv, x, w, (int64_t[]){2}), 3, 40, 11, 160);
    conv.direction = CONV_BACKWARD_DATA;
    EXPECT(convolve(g, &conv, dy, w, (int64_t[]){4}), 3, 8, 3, 8, 9, 16, 0, 0);
    conv.direction = CONV_BACKWARD_WEIGHTS;
    EXPECT(convolve(g, &conv, x, dy, NULL), 6, 80, 10, 140);
}

static void a_long_chain_is_evaluated_once_and_without_recursion(void **state) {
    enum { LINKS = 30000 };
    USE_POOL;
    Graph *g = graph_create(pool);
    Value one = integer(g, SNUG_S64, 1), x = one;
    for (int i = 1; i < LINKS; i++) x = add(g, x, one);
    EXPECT(x, LINKS);
    for (int i = 0; i < LINKS; i++) evaluate(g, x = sub(g, x, one));
    EXPECT(x, 0);
    assert_null(evaluate(g, add(g, x, add_input(g, &(snug_tensor){"c", SNUG_S64, .constant = true}))));
}

static void ports_keep_their_strides(void **state) {
    USE_POOL;
    Graph *g = graph_create(pool);
    Value x = add_input(g, &(snug_tensor){"x", SNUG_F32, 2, {2, 2}, {3, 1}, .strided = true});
    add_output(g, &(snug_tensor){"y", SNUG_F32, 2, {2, 2}, {1, 2}, .strided = true}, mul(g, x, x));
    float in[] = {1, 2, NAN, 3, 4}, out[4];
    reference_run(g, (const void *[]){in}, (void *[]){out});
    assert_memory_equal(out, ((float[]){1, 9, 4, 16}), sizeof out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(views_need_no_true_strides),
        POOL_TEST(folds_and_sorts_rank_nan_highest),
        POOL_TEST(indices_count_from_either_end),
        POOL_TEST(products_in_three_directions),
        POOL_TEST(a_long_chain_is_evaluated_once_and_without_recursion),
        POOL_TEST(ports_keep_their_strides),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
