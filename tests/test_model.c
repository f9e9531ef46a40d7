/* Building graphs through the API: their checks, their shapes, their partitions and their JSON. */
#include "testing.h"

#include <fcntl.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "graph/model.h"

static void free_graph(void *graph) { snug_graph_free(graph); }

static snug_graph *new_graph(Pool *pool) {
    snug_graph *graph;
    assert_ok(snug_graph_create(&graph, &pool_error));
    pool_defer(pool, free_graph, graph);
    return graph;
}

static void declare(snug_graph *graph, const char *name, Dtype dtype, Shape shape) {
    snug_tensor tensor = {name, dtype, shape.rank};
    memcpy(tensor.shape, shape.dim, sizeof tensor.shape);
    assert_ok(snug_graph_add_tensor(graph, &tensor, NULL, &pool_error));
}

/* Each letter of `inputs` and `outputs` names a tensor. The op is named after its outputs. */
static snug_status try_op(Pool *pool, snug_graph *graph, const char *kind, const char *inputs, const char *outputs,
                          const snug_attr *attr) {
    const char *letters = pool_printf(pool, "%s%s", inputs, outputs),
               **names = NEW(pool, const char *, strlen(letters));
    for (int i = 0; letters[i]; i++) names[i] = pool_printf(pool, "%c", letters[i]);
    snug_op op = {kind, outputs, names, names + strlen(inputs), attr, strlen(inputs), strlen(outputs), attr != NULL};
    return snug_graph_add_op(graph, &op, &pool_error);
}

#define OP(kind, inputs, outputs) assert_ok(try_op(pool, graph, kind, inputs, outputs, NULL))
#define FLOAT_ATTR(name, value) (&(snug_attr){name, SNUG_ATTR_FLOATS, 1, .floats = &(float){value}})

#define assert_refused(call, part)                 \
    do {                                           \
        assert_int_not_equal(call, SNUG_OK);       \
        assert_contains(pool_error.message, part); \
    } while (0)

static const char *output_shape(Pool *pool, const snug_graph *graph) {
    return shape_text(pool, &expand(pool, graph)->outputs[0].value->shape);
}

/* ---- Checks ---- */

static void bad_ops_are_refused_and_leave_the_graph_usable(void **state) {
    USE_POOL;
    snug_graph *graph = new_graph(pool);
    snug_attr as_text = {"alpha", SNUG_ATTR_STRING, .string = "1"}, mode = {"mode", SNUG_ATTR_STRING, .string = "fast"};
    assert_refused(try_op(pool, graph, "Add", "a", "y", NULL), "Add 'y': input 1 (b) is missing");
    assert_refused(try_op(pool, graph, "ReLU", "ab", "y", NULL), "has 2 inputs, but takes at most 1");
    assert_refused(try_op(pool, graph, "ReLU", "a", "", NULL), "output 0 (y) is missing");
    assert_refused(try_op(pool, graph, "Concat", "", "y", NULL), "input 0 (parts) is missing");
    assert_refused(try_op(pool, graph, "Elu", "a", "y", NULL), "attribute 'alpha' is missing");
    assert_refused(try_op(pool, graph, "Elu", "a", "y", &as_text), "attribute 'alpha' must be a float");
    assert_refused(try_op(pool, graph, "ReLU", "a", "y", &as_text), "attribute 'alpha' is unknown");
    assert_refused(try_op(pool, graph, "GELU", "a", "y", &mode), "'fast', not one of gelu_erf|gelu_tanh");
    assert_refused(snug_graph_add_op(graph, NULL, &pool_error), "NULL");
    assert_refused(snug_graph_add_tensor(graph, &(snug_tensor){"a", SNUG_F32, 13}, NULL, &pool_error), "rank 13");
    assert_refused(snug_graph_add_tensor(graph, &(snug_tensor){"a", SNUG_F32, -1}, "", &pool_error), "a full shape");

    declare(graph, "x", SNUG_F32, SHAPE(2, 3));
    OP("ReLU", "x", "y");
    assert_int_equal(expand(pool, graph)->n_inputs, 1);
}

static void faults_of_the_whole_graph_are_named(void **state) {
    USE_POOL;
    snug_graph *graph = new_graph(pool);
    assert_fails(expand(pool, graph), "no outputs");
    OP("Add", "xw", "y");
    assert_fails(expand(pool, graph), "no op writes tensor 'x'");
    declare(graph, "x", SNUG_F32, SHAPE(2, 3));
    declare(graph, "w", SNUG_F32, SHAPE(4));
    assert_fails(expand(pool, graph), "Add 'y': shapes 2x3 and 4 do not broadcast");
    declare(graph, "w", SNUG_F32, SHAPE(3));
    declare(graph, "y", SNUG_F32, SHAPE(SNUG_UNKNOWN, 4));
    assert_fails(expand(pool, graph), "'y' has shape 2x3, but is declared with ?x4");
    declare(graph, "y", SNUG_U8, SHAPE(2, 3));
    assert_fails(expand(pool, graph), "'y' is f32, but is declared as u8");
    OP("ReLU", "y", "w");
    assert_fails(expand(pool, graph), "cycle");
    OP("Tanh", "x", "y");
    assert_fails(expand(pool, graph), "'y' is written twice: by Add 'y' and by Tanh 'y'");
}

static void unsupported_ops_are_listed_unless_nothing_needs_them(void **state) {
    USE_POOL;
    snug_graph *graph = new_graph(pool);
    declare(graph, "x", SNUG_F32, SHAPE(2));
    OP("ReLU", "x", "a");
    OP("Sort", "a", "b");
    OP("Wildcard", "b", "c");
    OP("Sort", "c", "d");
    assert_fails(expand(pool, graph), "unsupported ops: Sort ('b' and 1 more), Wildcard ('c')");
    assert_int_equal(pool_status(pool), SNUG_UNSUPPORTED);
    assert_ok(snug_graph_mark_output(graph, "a", &pool_error));
    assert_string_equal(output_shape(pool, graph), "2");
}

static void a_long_chain_may_come_backwards(void **state) {
    USE_POOL;
    enum { LENGTH = 100000 };
    snug_graph *graph = new_graph(pool);
    declare(graph, "0", SNUG_F32, SHAPE(2));
    for (int i = LENGTH; i > 0; i--) {
        const char *input = pool_printf(pool, "%d", i - 1), *output = pool_printf(pool, "%d", i);
        assert_ok(snug_graph_add_op(graph, &(snug_op){"Tanh", NULL, &input, &output, NULL, 1, 1}, &pool_error));
    }
    const Graph *g = expand(pool, graph);
    assert_int_equal(g->n_nodes, LENGTH + 1);
    assert_string_equal(g->outputs[0].value->name, "100000");
}

static void shapes_can_be_set_again_and_symbols_follow(void **state) {
    USE_POOL;
    snug_graph *graph = new_graph(pool);
    declare(graph, "a", SNUG_F32, SHAPE(SNUG_UNKNOWN, 1));
    declare(graph, "b", SNUG_F32, SHAPE(SNUG_UNKNOWN));
    model_tensor(graph, "a")->symbols[0] = model_tensor(graph, "b")->symbols[0] = "n";
    OP("Add", "ab", "y");
    assert_fails(expand(pool, graph), "input 'a' must be given: axis 0 of ?x1 is 'n'");
    for (int64_t n = 5; n >= 0; n -= 5) {
        assert_ok(snug_graph_set_shape(graph, "b", 1, &n, &pool_error));
        assert_string_equal(output_shape(pool, graph), n ? "5x5" : "0x0");
    }
    assert_refused(snug_graph_set_shape(graph, "a", 2, (int64_t[]){3, 2}, &pool_error), "?x1, and cannot be given 3x2");
    assert_refused(snug_graph_set_shape(graph, "y", 0, NULL, &pool_error), "there is no input 'y'");
}

/* ---- Partitions ---- */

/* "inputs>ops>outputs" for each partition, in brackets if it is supported. */
static const char *partitions_text(Pool *pool, snug_graph *graph) {
    const snug_partition *parts;
    size_t count;
    assert_ok(snug_graph_partition(graph, &parts, &count, &pool_error));
    const char *text = "";
    for (const snug_partition *part = parts; part < parts + count; part++) {
        const char *own = "";
        for (size_t i = 0; i < part->n_inputs; i++) own = pool_printf(pool, "%s%s", own, part->inputs[i].name);
        for (size_t i = 0; i < part->n_ops; i++)
            own = pool_printf(pool, "%s%s%zu", own, i ? "" : ">", part->op_indices[i]);
        for (size_t i = 0; i < part->n_outputs; i++)
            own = pool_printf(pool, "%s%s%s", own, i ? "" : ">", part->outputs[i].name);
        text = pool_printf(pool, part->supported ? "%s[%s] " : "%s%s ", text, own);
    }
    return text;
}

static void a_path_through_the_host_splits_a_partition(void **state) {
    USE_POOL;
    snug_graph *graph = new_graph(pool);
    OP("Add", "ac", "y");
    OP("ReLU", "x", "a");
    OP("Wildcard", "a", "b");
    OP("Sort", "b", "c");
    OP("Tanh", "x", "z");
    OP("Wildcard", "z", "");
    OP("End", "a", "");
    assert_string_equal(partitions_text(pool, graph), "[x>14>az] a>2>b z>5 b>3>c [ac>0>y] ");
}

static void weights_are_prepared_where_they_are_read(void **state) {
    USE_POOL;
    snug_graph *graph = new_graph(pool);
    assert_ok(snug_graph_add_tensor(graph, &(snug_tensor){"w", SNUG_F32, 1, {2}}, (float[]){1, 2}, &pool_error));
    OP("Exp", "w", "v");
    OP("Wildcard", "xw", "a");
    OP("Multiply", "av", "y");
    OP("Sort", "a", "u");
    assert_ok(snug_graph_mark_output(graph, "y", &pool_error));
    assert_string_equal(partitions_text(pool, graph), "xw>1>a [a>02>y] ");

    const snug_partition *parts;
    size_t count;
    assert_ok(snug_graph_partition(graph, &parts, &count, &pool_error));
    assert_null(parts[0].input_values[0]);
    assert_memory_equal(parts[0].input_values[1], ((float[]){1, 2}), 2 * sizeof(float));
    declare(parts[1].graph, "a", SNUG_F32, SHAPE(7, 1));
    assert_string_equal(output_shape(pool, parts[1].graph), "7x2");
}

static void a_saved_program_with_damaged_weights_has_no_partitions(void **state) {
    enum { LENGTH = 1 << 13 };
    USE_POOL;
    snug_graph *graph = new_graph(pool), *loaded;
    declare(graph, "x", SNUG_F32, SHAPE(LENGTH));
    assert_ok(snug_graph_add_tensor(graph, &(snug_tensor){"w", SNUG_F32, 1, {LENGTH}}, NEW(pool, float, LENGTH),
                                    &pool_error));
    OP("Multiply", "xw", "y");
    char path[] = "/tmp/snug-saved-XXXXXX";
    close(mkstemp(path));
    assert_ok(snug_save(graph, NULL, path, &pool_error));
    int file = open(path, O_WRONLY | O_CLOEXEC);
    assert_int_equal(pwrite(file, "!", 1, LENGTH), 1);
    close(file);
    assert_ok(snug_graph_load(path, &loaded, &pool_error));
    unlink(path);
    pool_defer(pool, free_graph, loaded);
    const snug_partition *parts;
    size_t count;
    assert_refused(snug_graph_partition(loaded, &parts, &count, &pool_error), "altered");
}

/* ---- JSON ---- */

static snug_graph *through_json(Pool *pool, const snug_graph *graph) {
    char path[] = "/tmp/snug-graph-XXXXXX";
    close(mkstemp(path));
    snug_graph *loaded = NULL;
    snug_status status = snug_graph_save_json(graph, path, &pool_error);
    if (!status) status = snug_graph_load(path, &loaded, &pool_error);
    unlink(path);
    assert_ok(status);
    pool_defer(pool, free_graph, loaded);
    return loaded;
}

static void json_keeps_a_graph_and_adds_what_is_inferred(void **state) {
    USE_POOL;
    setlocale(LC_NUMERIC, "de_DE.UTF-8"); /* has a decimal comma, where it is installed */
    snug_graph *graph = new_graph(pool);
    snug_tensor strided = {"x", SNUG_BF16, 2, {2, 3}, {1, 4}, .strided = true, .constant = true};
    assert_ok(snug_graph_add_tensor(graph, &strided, NULL, &pool_error));
    assert_ok(try_op(pool, graph, "Elu", "x", "0", FLOAT_ATTR("alpha", 0.1F)));
    assert_ok(try_op(pool, graph, "LeakyReLU", "0", "\xe9", FLOAT_ATTR("alpha", -INFINITY)));
    const Model *loaded = through_json(pool, graph);
    setlocale(LC_NUMERIC, "C");

    const snug_tensor *x = &find_tensor(loaded, "1")->tensor, *y = &loaded->outputs[0]->tensor;
    assert_true(x->constant && x->strided && x->strides[1] == 4);
    assert_string_equal(y->name, "2");
    assert_int_equal(y->dtype, SNUG_BF16);
    assert_string_equal(declared_shape_text(pool, y), "2x3");
    assert_true(loaded->ops[0].attrs[0].attr.floats[0] == 0.1F && loaded->ops[1].attrs[0].attr.floats[0] == -INFINITY);
    assert_string_equal(loaded->ops[1].name, "é");
}

static void json_keeps_what_cannot_be_inferred(void **state) {
    USE_POOL;
    snug_graph *graph = new_graph(pool);
    declare(graph, "7", SNUG_F32, SHAPE(SNUG_UNKNOWN, 3));
    assert_ok(try_op(pool, graph, "Wildcard", "7", "89", FLOAT_ATTR("level", NAN)));
    const Model *loaded = through_json(pool, graph);
    assert_string_equal(declared_shape_text(pool, &find_tensor(loaded, "7")->tensor), "?x3");
    assert_int_equal(find_tensor(loaded, "9")->tensor.rank, SNUG_UNKNOWN);
    assert_true(isnan(loaded->ops[0].attrs[0].attr.floats[0]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(bad_ops_are_refused_and_leave_the_graph_usable),
        POOL_TEST(faults_of_the_whole_graph_are_named),
        POOL_TEST(unsupported_ops_are_listed_unless_nothing_needs_them),
        POOL_TEST(a_long_chain_may_come_backwards),
        POOL_TEST(shapes_can_be_set_again_and_symbols_follow),
        POOL_TEST(a_path_through_the_host_splits_a_partition),
        POOL_TEST(weights_are_prepared_where_they_are_read),
        POOL_TEST(a_saved_program_with_damaged_weights_has_no_partitions),
        POOL_TEST(json_keeps_a_graph_and_adds_what_is_inferred),
        POOL_TEST(json_keeps_what_cannot_be_inferred),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
