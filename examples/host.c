/* A small framework that leaves to snug whatever snug can run, and runs the rest itself. Its graph is
 *
 *     h = relu(x w) w;  s = each row of h, sorted;  y = s w + h
 *
 * and only the framework knows how to sort. One arena serves all the partitions. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <snug.h>

enum { ROWS = 48, WIDTH = 64, MAX_VALUES = 16, MAX_PARTS = 8 };

static snug_error error;

static void check(snug_status status) {
    if (status == SNUG_OK) return;
    fprintf(stderr, "host: %s\n", error.message);
    exit(1);
}

/* ---- The framework's tensors ---- */

typedef struct {
    snug_tensor tensor;
    float *data;
    bool is_temporary; /* the framework may reuse it after its last reader */
    size_t last_reader;
} Value;

static Value values[MAX_VALUES];

static Value *value_named(const char *name) {
    Value *value = values;
    while (value->tensor.name && strcmp(value->tensor.name, name) != 0) value++;
    value->tensor.name = name;
    return value;
}

static float *allocate(const Value *value) {
    float *data = malloc(snug_tensor_bytes(&value->tensor));
    if (!data) exit(1);
    return data;
}

static const float *add_input(snug_graph *graph, const char *name, int64_t rows, bool constant) {
    Value *value = value_named(name);
    value->tensor = (snug_tensor){name, SNUG_F32, 2, {rows, WIDTH}, {WIDTH, 1}, .strided = true, .constant = constant};
    value->data = allocate(value);
    for (int i = 0; i < rows * WIDTH; i++) value->data[i] = sinf((float)(i * i % 1009)) / 4;
    check(snug_graph_add_tensor(graph, &value->tensor, NULL, &error));
    return value->data;
}

static void add_op(snug_graph *graph, const char *kind, const char *name, const char *a, const char *b, const char *y) {
    snug_op op = {kind, name, (const char *[]){a, b}, &y, .n_inputs = b ? 2 : 1, .n_outputs = 1};
    check(snug_graph_add_op(graph, &op, &error));
}

/* ---- The framework's own op ---- */

static int compare(const void *a, const void *b) {
    float first = *(const float *)a, second = *(const float *)b;
    return (first > second) - (first < second);
}

static void sort_rows(const float *x, float *y) {
    memcpy(y, x, sizeof(float[ROWS][WIDTH]));
    for (size_t row = 0; row < ROWS; row++) qsort(y + row * WIDTH, WIDTH, sizeof *y, compare);
}

/* ---- Partitions ---- */

/* Each partition learns its inputs' shapes from those before it. Returns NULL for one that snug cannot run. */
static snug_program *prepare(const snug_partition *part, size_t number) {
    const void *inputs[MAX_VALUES];
    for (size_t i = 0; i < part->n_inputs; i++) {
        Value *input = value_named(part->inputs[i].name);
        input->last_reader = number;
        inputs[i] = input->data;
        if (part->supported) check(snug_graph_add_tensor(part->graph, &input->tensor, NULL, &error));
    }
    snug_program *program = NULL;
    if (part->supported) {
        check(snug_compile(part->graph, &(snug_options){.caller_arena = true}, &program, &error));
        check(snug_bind(program, inputs, &error));
    }
    for (size_t i = 0; i < part->n_outputs; i++) {
        Value *output = value_named(part->outputs[i].name);
        *output = (Value){program ? *snug_output(program, i) : value_named(part->inputs[0].name)->tensor,
                          .is_temporary = true};
        output->tensor.name = part->outputs[i].name;
    }
    return program;
}

/* An output takes over the buffer of an input that nothing reads later, if the program allows that. */
static void run(const snug_partition *part, size_t number, const snug_program *program, void *arena) {
    const void *inputs[MAX_VALUES] = {0};
    void *outputs[MAX_VALUES] = {0};
    for (size_t i = 0; i < part->n_inputs; i++) inputs[i] = value_named(part->inputs[i].name)->data;

    size_t n_pairs = 0;
    const snug_inplace_pair *pairs = program ? snug_inplace_pairs(program, &n_pairs) : NULL;
    for (size_t i = 0; i < n_pairs; i++) {
        Value *input = value_named(part->inputs[pairs[i].input].name);
        if (!input->is_temporary || input->last_reader != number) continue;
        printf("    %s takes the buffer of %s\n", part->outputs[pairs[i].output].name, input->tensor.name);
        outputs[pairs[i].output] = input->data;
        input->data = NULL;
    }
    for (size_t i = 0; i < part->n_outputs; i++) {
        Value *output = value_named(part->outputs[i].name);
        outputs[i] = output->data = outputs[i] ? outputs[i] : allocate(output);
    }
    if (program)
        check(snug_execute(program, inputs, outputs, arena, &error));
    else
        sort_rows(value_named(part->inputs[0].name)->data, value_named(part->outputs[0].name)->data);
}

/* ---- The same in plain loops ---- */

static void multiply_add(const float *a, const float *w, float *y) {
    for (int i = 0; i < ROWS * WIDTH; i++)
        for (int k = 0; k < WIDTH; k++) y[i] += a[i - i % WIDTH + k] * w[k * WIDTH + i % WIDTH];
}

static int count_mismatches(const float *x, const float *w, const float *y) {
    static float a[ROWS * WIDTH], h[ROWS * WIDTH], s[ROWS * WIDTH];
    multiply_add(x, w, a);
    for (int i = 0; i < ROWS * WIDTH; i++) a[i] = fmaxf(a[i], 0);
    multiply_add(a, w, h);
    sort_rows(h, s);
    multiply_add(s, w, h);
    int mismatches = 0;
    for (int i = 0; i < ROWS * WIDTH; i++) mismatches += !(fabsf(h[i] - y[i]) < 1e-4F);
    return mismatches;
}

int main(void) {
    snug_graph *graph;
    check(snug_graph_create(&graph, &error));
    const float *x = add_input(graph, "x", ROWS, false), *w = add_input(graph, "w", WIDTH, true);
    add_op(graph, "MatMul", "project", "x", "w", "xw");
    add_op(graph, "ReLU", "activate", "xw", NULL, "a");
    add_op(graph, "MatMul", "combine", "a", "w", "h");
    add_op(graph, "Wildcard", "sort", "h", NULL, "s");
    add_op(graph, "MatMul", "mix", "s", "w", "sw");
    add_op(graph, "Add", "skip", "sw", "h", "y");

    const snug_partition *parts;
    size_t n_parts, arena_bytes = SNUG_ALIGNMENT;
    check(snug_graph_partition(graph, &parts, &n_parts, &error));
    snug_program *programs[MAX_PARTS];
    for (size_t i = 0; i < n_parts; i++) {
        programs[i] = prepare(&parts[i], i);
        while (programs[i] && arena_bytes < snug_arena_bytes(programs[i])) arena_bytes += SNUG_ALIGNMENT;
    }

    void *arena = aligned_alloc(SNUG_ALIGNMENT, arena_bytes);
    for (size_t i = 0; i < n_parts; i++) {
        printf("%s runs", parts[i].supported ? "snug" : "the host");
        for (size_t op = 0; op < parts[i].n_ops; op++) printf("%s %s", op ? "," : "", parts[i].ops[op].name);
        printf("\n");
        run(&parts[i], i, programs[i], arena);
    }
    int mismatches = count_mismatches(x, w, value_named("y")->data);
    printf("One arena of %zu bytes served them all. %d values differ from plain loops.\n", arena_bytes, mismatches);

    free(arena);
    for (size_t i = 0; i < MAX_VALUES; i++) free(values[i].data);
    for (size_t i = 0; i < n_parts; i++) snug_program_free(programs[i]);
    snug_graph_free(graph);
    return mismatches != 0;
}
