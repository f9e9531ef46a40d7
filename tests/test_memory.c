/* Graphs on which memory planners are known to go wrong. Each is also run against the reference under every planner. */
#include "testing.h"

#include "differential/trial.h"

enum { UNIT = 8192, UNIT_BYTES = UNIT * sizeof(float) }; /* of the sizes below; any scratch is smaller */

static const snug_program *run(Pool *pool, const Sketch *s) {
    Trial trial = start_trial(pool, s->graph, 1);
    for (snug_planner planner = SNUG_PLANNER_PACKED; planner <= SNUG_PLANNER_NONE; planner++)
        run_trial(&trial, (snug_options){.threads = 3, .planner = planner});
    run_trial(&trial, (snug_options){.threads = 2, .arena_limit = SNUG_SMALLEST});
    return run_trial(&trial, (snug_options){.threads = 1, .no_chains = true}).program;
}

static size_t arena_units(const snug_program *program) { return snug_arena_bytes(program) / UNIT_BYTES; }

static size_t pair_count(const snug_program *program) {
    size_t count;
    snug_inplace_pairs(program, &count);
    return count;
}

/* Two rows to a unit, since gathering a single row would be a view. */
static Shape sized(int units) { return SHAPE(2 * units, UNIT / 2); }

static Wire *vector(Sketch *s, int units) { return sketch_input(s, SNUG_F32, sized(units)); }
static Wire *view(Sketch *s, Wire *x, Shape shape) { return OP(s, "Reshape", x, sketch_ints(s, shape)); }

/* A step of the given size that needs no scratch, cannot work in place and is fused with nothing. */
static Wire *opaque(Sketch *s, Wire *x, int units) {
    Wire *rows = OP(s, "Tile", sketch_ints(s, SHAPE(0, 1)), sketch_ints(s, SHAPE(units)));
    return OP(s, "Gather", x, rows);
}

static Wire *convolved(Sketch *s, Wire *x, Shape weights, int groups) {
    json_t *attrs = json_pack("{si so}", "group", groups, "pads", json_ints(SHAPE(1, 1, 1, 1)));
    Wire *w = sketch_weights(s, SNUG_F32, weights, 0.1);
    return OP_WITH(s, "Conv", attrs, x, w, sketch_weights(s, SNUG_F32, SHAPE(weights.dim[0]), 1));
}

#define START \
    USE_POOL; \
    Sketch sketch = new_sketch(pool), *s = &sketch

/* ---- Ports ---- */

static void an_input_is_not_paired_with_an_output_that_is_written_before_its_last_read(void **state) {
    START;
    Wire *x = vector(s, 2);
    OP(s, "Add", opaque(s, x, 2), x);
    run(pool, s); /* which passes each reported pair in one buffer */
}

static void an_input_is_paired_with_its_elementwise_result(void **state) {
    START;
    Wire *x = vector(s, 2);
    OP(s, "Add", OP(s, "Relu", x), x);
    assert_int_equal(pair_count(run(pool, s)), 1);
}

static void an_input_lives_as_long_as_its_views(void **state) {
    START;
    Wire *x = vector(s, 2), *wide = view(s, x, SHAPE(2, UNIT)), *y = OP(s, "Relu", x);
    sketch_output(s, y);
    OP(s, "Add", opaque(s, view(s, y, wide->shape), 1), wide);
    run(pool, s);
}

static void two_outputs_that_view_one_value_are_both_written(void **state) {
    START;
    Wire *t = opaque(s, vector(s, 1), 2);
    view(s, t, SHAPE(2 * UNIT));
    view(s, t, SHAPE(UNIT, 2));
    run(pool, s);
}

static void an_output_that_views_an_input_is_a_copy(void **state) {
    START;
    Wire *y = view(s, vector(s, 2), SHAPE(2 * UNIT));
    sketch_output(s, y);
    opaque(s, view(s, y, SHAPE(2, UNIT)), 3);
    run(pool, s);
}

static void an_output_that_is_a_view_outlives_its_source(void **state) {
    START;
    Wire *t = OP(s, "Relu", sketch_input(s, SNUG_F32, SHAPE(2, 3)));
    view(s, t, SHAPE(6));
    OP(s, "Exp", OP(s, "Neg", t));
    run(pool, s);
}

static void a_long_chain_of_views_costs_nothing(void **state) {
    START;
    Wire *x = opaque(s, vector(s, 1), 2);
    for (int i = 0; i < 2000; i++) x = OP(s, "Transpose", x);
    assert_int_equal(arena_units(run(pool, s)), 0);
}

/* ---- Constants ---- */

static void a_constant_is_kept_and_never_overwritten(void **state) {
    START;
    OP(s, "Add", opaque(s, sketch_weights(s, SNUG_F32, sized(1), 1), 40), vector(s, 40));
    assert_in_range(snug_persistent_bytes(run(pool, s)), 40 * UNIT_BYTES, 41 * UNIT_BYTES);
}

static void what_only_constants_need_is_in_no_run(void **state) {
    START;
    OP(s, "Add", vector(s, 1), opaque(s, opaque(s, sketch_weights(s, SNUG_F32, sized(1), 1), 90), 1));
    const snug_program *program = run(pool, s);
    assert_int_equal(arena_units(program), 0);
    assert_in_range(snug_persistent_bytes(program), UNIT_BYTES, 2 * UNIT_BYTES);
}

/* ---- The arena ---- */

static void a_view_that_nothing_reads_frees_nothing(void **state) {
    START;
    Wire *t = opaque(s, vector(s, 1), 2);
    opaque(s, opaque(s, t, 2), 2);
    view(s, t, SHAPE(2 * UNIT));
    Trial trial = start_trial(pool, s->graph, 1);
    trial.model->n_outputs = 1; /* the view was the second */
    const snug_program *program = run_trial(&trial, (snug_options){.threads = 1, .no_chains = true}).program;
    assert_int_equal(snug_output_count(program), 1);
    assert_int_equal(arena_units(program), 4);
}

static void small_values_do_not_hold_large_slots(void **state) {
    START;
    opaque(s, opaque(s, opaque(s, opaque(s, opaque(s, vector(s, 1), 16), 1), 1), 16), 1);
    assert_int_equal(arena_units(run(pool, s)), 17);
}

static void the_hungry_branch_goes_first(void **state) {
    START;
    Wire *x = vector(s, 1), *a = opaque(s, x, 8), *c = opaque(s, opaque(s, x, 16), 1);
    OP(s, "Add", a, view(s, c, SHAPE(2, 1, UNIT / 2)));
    assert_int_equal(arena_units(run(pool, s)), 17);
}

static void any_dying_operand_is_overwritten(void **state) {
    USE_POOL;
    for (int variant = 0; variant < 3; variant++) {
        Sketch sketch = new_sketch(pool), *s = &sketch;
        Wire *x = vector(s, 8), *t = opaque(s, x, 8);
        Wire *u = variant == 2 ? OP(s, "Mul", t, t) : OP(s, "Add", x, t);
        opaque(s, variant == 1 ? OP(s, "Relu", u) : u, 1);
        assert_int_equal(arena_units(run(pool, s)), 8);
    }
}

static void steps_work_in_the_output_buffer(void **state) {
    START;
    OP(s, "Relu", OP(s, "Softmax", OP(s, "Neg", opaque(s, vector(s, 1), 8))));
    assert_int_equal(arena_units(run(pool, s)), 0);
}

static void parts_are_computed_inside_their_concatenation_and_slices_copy_nothing(void **state) {
    START;
    Wire *both = OP_WITH(s, "Concat", INT_ATTR("axis", 1), opaque(s, vector(s, 1), 4), opaque(s, vector(s, 1), 4));
    opaque(s, OP(s, "Slice", both, sketch_ints(s, SHAPE(1, 5)), sketch_ints(s, SHAPE(8, UNIT / 2 + 9))), 1);
    assert_int_equal(arena_units(run(pool, s)), 8);
}

/* ---- In place, where it would be wrong ---- */

static void a_sum_does_not_overwrite_a_reordered_view_of_itself(void **state) {
    USE_POOL;
    for (int variant = 0; variant < 4; variant++) {
        Sketch sketch = new_sketch(pool), *s = &sketch;
        int side = variant / 2 ? 1024 : 2;
        Wire *t = OP(s, "Softmax", sketch_input(s, SNUG_F32, SHAPE(side, side))), *back = sketch_ints(s, SHAPE(-1));
        Wire *other = variant % 2 ? OP(s, "Transpose", t)
                                  : OP(s, "Slice", t, back, sketch_ints(s, SHAPE(INT32_MIN)), sketch_ints(s, SHAPE(0)),
                                       sketch_ints(s, SHAPE(-1)));
        OP(s, "Mul", OP(s, "Add", t, other), OP_WITH(s, "Constant", json_pack("{sf}", "value_float", 1e3), NULL));
        run(pool, s);
    }
}

static void a_residual_sum_does_not_overwrite_the_source_of_its_convolution(void **state) {
    USE_POOL;
    for (int large = 0; large < 2; large++) {
        Sketch sketch = new_sketch(pool), *s = &sketch;
        int channels = large ? 32 : 1, side = large ? 56 : 3;
        Wire *a = OP(s, "Relu", sketch_input(s, SNUG_F32, SHAPE(1, channels, side, side)));
        OP(s, "Add", convolved(s, a, SHAPE(channels, channels, 3, 3), 1), a);
        run(pool, s);
    }
}

static void a_sum_after_a_depthwise_convolution_with_bias_takes_the_right_operand(void **state) {
    START;
    Wire *x = sketch_input(s, SNUG_F32, SHAPE(1, 16, 9, 9)), *skip = convolved(s, x, SHAPE(16, 16, 3, 3), 1);
    Wire *spread = convolved(s, convolved(s, x, SHAPE(16, 16, 3, 3), 1), SHAPE(16, 1, 3, 3), 16);
    convolved(s, OP(s, "Add", spread, skip), SHAPE(4, 16, 3, 3), 1);
    run(pool, s);
}

/* ---- Kernels at the edges of their memory, which a trial poisons, misaligns and guards ---- */

static void partial_tiles_ignore_what_was_there(void **state) {
    START;
    OP(s, "MatMul", sketch_input(s, SNUG_F32, SHAPE(7, 5)), sketch_input(s, SNUG_F32, SHAPE(5, 3)));
    convolved(s, sketch_input(s, SNUG_F32, SHAPE(1, 3, 5, 5)), SHAPE(3, 3, 3, 3), 1);
    for (int count = 1; count <= 9; count += 8)
        OP(s, "Add", sketch_input(s, SNUG_S8, SHAPE(count)), sketch_input(s, SNUG_S8, SHAPE(count)));
    run(pool, s);
}

static void a_scale_that_raises_the_rank_is_not_folded_away(void **state) {
    START;
    Wire *scaled = OP(s, "Mul", sketch_input(s, SNUG_F32, (Shape){0}), sketch_weights(s, SNUG_F32, SHAPE(1), 3));
    OP(s, "MatMul", scaled, sketch_weights(s, SNUG_F32, SHAPE(1, 64), 1));
    const snug_tensor *y = snug_output(run(pool, s), 0);
    assert_true(y->rank == 1 && y->shape[0] == 64);
}

static void an_infinite_scale_that_is_bound_is_refused_unless_exact(void **state) {
    USE_POOL;
    Sketch s = new_sketch(pool);
    Wire *x = sketch_input(&s, SNUG_F32, SHAPE(1, 2)),
         *product = OP(&s, "MatMul", x, sketch_weights(&s, SNUG_F32, SHAPE(2, 2), 1));
    OP(&s, "Mul", product, sketch_weights(&s, SNUG_F32, SHAPE(2), 1));
    const void *inputs[] = {(float[]){1, 1}, (float[]){2, 1, -1, 1}, (float[]){INFINITY, 3}};
    assert_int_equal(snug_bind(compile_sketch(&s, (snug_options){1}), inputs, &pool_error), SNUG_INVALID);
    assert_contains(pool_error.message, "scale is infinite");
    snug_program *program = compile_sketch(&s, (snug_options){1, .exact = true});
    float y[2];
    assert_ok(snug_bind(program, inputs, &pool_error));
    assert_ok(snug_execute(program, inputs, (void *[]){y}, NULL, &pool_error));
    assert_true(y[0] == INFINITY && y[1] == 6);
}

static void one_buffer_for_ports_that_are_no_pair_is_refused(void **state) {
    START;
    opaque(s, vector(s, 2), 2);
    const snug_program *program = run(pool, s);
    assert_int_equal(pair_count(program), 0);
    void *both = NEW(pool, float, 2 * UNIT);
    _Alignas(SNUG_ALIGNMENT) char arena[SNUG_ALIGNMENT];
    assert_int_equal(snug_execute(program, (const void *[]){both}, &both, arena, &pool_error), SNUG_INVALID);
    assert_contains(pool_error.message, "overlap");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(an_input_is_not_paired_with_an_output_that_is_written_before_its_last_read),
        POOL_TEST(an_input_is_paired_with_its_elementwise_result),
        POOL_TEST(an_input_lives_as_long_as_its_views),
        POOL_TEST(two_outputs_that_view_one_value_are_both_written),
        POOL_TEST(an_output_that_views_an_input_is_a_copy),
        POOL_TEST(an_output_that_is_a_view_outlives_its_source),
        POOL_TEST(a_long_chain_of_views_costs_nothing),
        POOL_TEST(a_constant_is_kept_and_never_overwritten),
        POOL_TEST(what_only_constants_need_is_in_no_run),
        POOL_TEST(a_view_that_nothing_reads_frees_nothing),
        POOL_TEST(small_values_do_not_hold_large_slots),
        POOL_TEST(the_hungry_branch_goes_first),
        POOL_TEST(any_dying_operand_is_overwritten),
        POOL_TEST(steps_work_in_the_output_buffer),
        POOL_TEST(parts_are_computed_inside_their_concatenation_and_slices_copy_nothing),
        POOL_TEST(a_sum_does_not_overwrite_a_reordered_view_of_itself),
        POOL_TEST(a_residual_sum_does_not_overwrite_the_source_of_its_convolution),
        POOL_TEST(a_sum_after_a_depthwise_convolution_with_bias_takes_the_right_operand),
        POOL_TEST(partial_tiles_ignore_what_was_there),
        POOL_TEST(a_scale_that_raises_the_rank_is_not_folded_away),
        POOL_TEST(an_infinite_scale_that_is_bound_is_refused_unless_exact),
        POOL_TEST(one_buffer_for_ports_that_are_no_pair_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
