/* What every variant of every solver of products promises beyond its values on ordinary data, which test_conv.py
 * checks. */
#include "testing.h"

#include <math.h>
#include <stdlib.h>

#include "api/program.h"
#include "backend/tuning_keys.h"
#include "graph/builders.h"
#include "graph/reference.h"

typedef struct {
    Shape x; /* [N][space...][C] */
    int64_t out_channels, groups;
    Taps taps[MAX_SPATIAL];
} Layer;

static const Layer layers[] = {
    {{4, {4, 18, 19, 20}}, 36, 1, {{3, 1, 1, 1}, {3, 1, 1, 1}}}, /* a weight gradient in slabs */
    {{4, {1, 7, 7, 130}}, 150, 1, {{3, 1, 1, 1}, {3, 1, 1, 1}}}, /* and in blocks */
    {{4, {1, 61, 45, 3}}, 17, 1, {{5, 2, 1, 2}, {5, 2, 1, 2}}},
    {{4, {2, 23, 22, 18}}, 20, 1, {{5, 2, 1, 1}, {6, 2, 1, 2}}},
    {{4, {2, 9, 17, 18}}, 33, 1, {{1, 1, 1, 0}, {7, 1, 1, 3}}},
    {{4, {3, 20, 20, 22}}, 22, 11, {{3, 2, 1, 1}, {3, 2, 2, 0}}},
    {{4, {2, 20, 20, 40}}, 300, 1, {{1, 1, 1, 0}, {1, 1, 1, 0}}},
    {{4, {2, 13, 14, 70}}, 130, 1, {{1, 2, 1, 0}, {3, 2, 1, 1}}}, /* a data gradient with short lines */
    {{5, {1, 5, 9, 10, 7}}, 8, 1, {{2, 1, 1, 1}, {3, 1, 1, 1}, {3, 1, 1, 0}}},
};

typedef struct {
    const Layer *layer;
    Direction direction;
    bool has_epilogue;
} Setting;

static Value input_of(Graph *g, Shape shape) {
    snug_tensor tensor = {"", SNUG_F32, shape.rank};
    memcpy(tensor.shape, shape.dim, sizeof shape.dim);
    return add_input(g, &tensor);
}

static Graph *make_graph(Pool *pool, const void *context) {
    const Setting *setting = context;
    const Layer *layer = setting->layer;
    Graph *g = graph_create(pool);
    Conv conv = {setting->direction, layer->groups};
    Shape x = layer->x, y = x, w = x;
    int last = x.rank - 1;
    for (int i = 0; i < last - 1; i++) {
        conv.taps[i] = layer->taps[i];
        y.dim[i + 1] = output_extent(g, conv.taps[i], x.dim[i + 1], conv.taps[i].pad);
        w.dim[i] = conv.taps[i].size;
    }
    w.dim[last - 1] = x.dim[last] / layer->groups;
    y.dim[last] = w.dim[last] = layer->out_channels;
    Value a = input_of(g, conv.direction == CONV_BACKWARD_DATA ? y : x),
          b = input_of(g, conv.direction == CONV_BACKWARD_WEIGHTS ? y : w);
    Value result = convolve(g, &conv, a, b, (conv.direction == CONV_FORWARD ? y : x).dim + 1);
    if (setting->has_epilogue) {
        result = add(g, add(g, result, input_of(g, SHAPE(last_extent(result)))), input_of(g, result->shape));
        result = unary(g, OP_SILU, binary(g, OP_MAX, result, scalar_like(g, result, -1)));
    }
    add_output(g, &(snug_tensor){"result"}, result);
    return g;
}

typedef struct {
    Source source;
    float *inputs[4], *expected;
    int64_t count;
} Trial;

static Trial make_trial(Pool *pool, const Setting *setting, bool with_infinity) {
    Graph *g = make_graph(pool, setting);
    Trial trial = {{make_graph, setting}, .count = g->outputs->bytes / (int64_t)sizeof(float)};
    unsigned short state[3] = {0};
    for (int i = 0; i < g->n_inputs; i++) {
        int64_t count = g->inputs[i].bytes / (int64_t)sizeof(float);
        trial.inputs[i] = NEW(pool, float, count);
        for (int64_t at = 0; at < count; at++) trial.inputs[i][at] = (float)(2 * erand48(state) - 1);
        if (with_infinity && i == 0) trial.inputs[i][count / 3] = INFINITY, trial.inputs[i][count - 1] = NAN;
    }
    trial.expected = NEW(pool, float, trial.count);
    reference_run(g, (const void *const *)trial.inputs, (void *[]){trial.expected});
    return trial;
}

/* NULL if the candidate declines. */
static float *result_of(Pool *pool, const Trial *trial, Candidate candidate, int threads) {
    Pool *own = pool_child(pool);
    snug_program *program =
        compile_in_pool(own, trial->source, (snug_options){threads, .solver = candidate_name(own, candidate)});
    float *result = NULL;
    EACH_NODE (node, program->plan->graph)
        if (node->prim == PRIM_CONV && is_offer_of(node->offer, candidate)) result = NEW(pool, float, trial->count);
    if (result) {
        memset(result, 0xff, trial->count * sizeof *result);
        if (program->arena) memset(program->arena, 0xff, snug_arena_bytes(program));
        assert_ok(snug_execute(program, (const void *const *)trial->inputs, (void *[]){result}, NULL, &pool_error));
    }
    pool_free(own);
    return result;
}

static void expect_close(const Trial *trial, const float *result, const char *solver) {
    double difference = 0, norm = 0;
    for (int64_t i = 0; i < trial->count; i++) {
        double got = result[i], want = trial->expected[i];
        if (isfinite(want) ? !isfinite(got) : isnan(want) ? !isnan(got) : got != want)
            fail_msg("%s: element %lld is %g, not %g", solver, (long long)i, got, want);
        if (!isfinite(want)) continue;
        difference += (got - want) * (got - want);
        norm += want * want;
    }
    if (difference > 1e-10 * norm) fail_msg("%s: the error is %g", solver, sqrt(difference / norm));
}

static void try_all(Pool *parent, bool has_epilogue, bool with_infinity) {
    for (int i = 0; i < 3 * COUNT(layers); i++) {
        Pool *pool = pool_child(parent);
        Setting setting = {&layers[i / 3], i % 3, has_epilogue};
        Trial trial = make_trial(pool, &setting, with_infinity);
        int accepted = 0;
        for (Candidate c = {0}; next_candidate(&c);) {
            const float *serial = c.solver->prim == PRIM_CONV ? result_of(pool, &trial, c, 1) : NULL;
            if (!serial) continue;
            const char *name =
                pool_printf(pool, "%s, layer %d, %s", candidate_name(pool, c), i / 3, direction_names[i % 3]);
            accepted++;
            expect_close(&trial, serial, name);
            for (int threads = 2; threads <= 7 && !with_infinity; threads += 5)
                if (memcmp(serial, result_of(pool, &trial, c, threads), trial.count * sizeof *serial) != 0)
                    fail_msg("%s: %d threads change the bits", name, threads);
        }
        assert_true(accepted >= 2);
        pool_free(pool);
    }
}

static void bits_do_not_depend_on_the_threads(void **state) {
    USE_POOL;
    try_all(pool, false, false);
}

static void epilogues_are_fused_in_every_direction(void **state) {
    USE_POOL;
    try_all(pool, true, false);
}

static void infinities_land_where_the_direct_formula_puts_them(void **state) {
    USE_POOL;
    try_all(pool, false, true);
}

/* ---- Matmuls of bytes ---- */

static Graph *make_matmul(Pool *pool, const void *context) {
    int form = *(const int *)context;
    Graph *g = graph_create(pool);
    Value a = add_input(g, &(snug_tensor){"a", form & 1 ? SNUG_S8 : SNUG_U8, 4, {2, 3, 19, 301}});
    Value b = add_input(g, &(snug_tensor){"b", form & 2 ? SNUG_S8 : SNUG_U8, 3, {form & 4 ? 3 : 1, 83, 301}});
    add_output(g, &(snug_tensor){"y"}, matmul(g, a, transpose(g, b, SHAPE(0, 2, 1))));
    return g;
}

/* Extreme bytes are where a sum of two products would saturate 16 bits. */
static void bytes_multiply_exactly_on_every_instruction_set(void **state) {
    USE_POOL;
    static const char *const isas[] = {"avx512", "avx2", "baseline"};
    static const uint8_t extremes[] = {0xff, 0x7f, 0x80, 0xff, 0x7f, 0x01, 0x35};
    enum { OPERAND_BYTES = 3 * 83 * 301, RESULTS = 2 * 3 * 19 * 83 };
    uint8_t *bytes = NEW(pool, uint8_t, OPERAND_BYTES);
    unsigned short seed[3] = {0};
    for (int i = 0; i < OPERAND_BYTES; i++) bytes[i] = extremes[nrand48(seed) % COUNT(extremes)];
    const void *inputs[] = {bytes, bytes};
    int32_t *expected = NEW(pool, int32_t, RESULTS), *result = NEW(pool, int32_t, RESULTS);
    for (int form = 0; form < 8; form++) {
        reference_run(make_matmul(pool, &form), inputs, (void *[]){expected});
        for (int i = 0; i < COUNT(isas); i++) {
            const snug_program *program =
                compile_in_pool(pool, (Source){make_matmul, &form}, (snug_options){i + 1, .isa = isas[i]});
            assert_string_equal(program->plan->graph->outputs->value->offer->name, "int8_gemm");
            memset(result, 0xff, RESULTS * sizeof *result);
            assert_ok(snug_execute(program, inputs, (void *[]){result}, NULL, &pool_error));
            assert_memory_equal(result, expected, RESULTS * sizeof *result);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(bits_do_not_depend_on_the_threads),
        POOL_TEST(epilogues_are_fused_in_every_direction),
        POOL_TEST(infinities_land_where_the_direct_formula_puts_them),
        POOL_TEST(bytes_multiply_exactly_on_every_instruction_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
