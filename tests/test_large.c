/* Offsets beyond 32 bits. Tensors that are really that large take 11 GB, and run only if $SNUG_LARGE is set. */
#include "testing.h"

#include <sys/mman.h>

#include "api/program.h"
#include "backend/blas.h"
#include "differential/trial.h"
#include "formats/ports.h"

#define BEYOND_32_BITS (INT64_C(5) << 30)

static void unmap(void *file) { munmap((void *)((MappedFile *)file)->data, ((MappedFile *)file)->size); }

/* Zeros that take no memory until they are written. */
static void *sparse_buffer(Pool *pool, const snug_tensor *port) {
    size_t bytes = snug_tensor_bytes(port) + 1;
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(data != MAP_FAILED);
    pool_defer(pool, unmap, pool_copy(pool, &(MappedFile){data, bytes}, 1, sizeof(MappedFile)));
    return data;
}

/* ---- Random graphs whose ports have huge gaps ---- */

/* Lays a port out channels first or last, but with the slices along one axis far apart. */
static void stretch(Model *model, const snug_tensor *port, Dice *dice) {
    Shape shape = port_shape(port);
    if (port->constant || !shape.rank || !volume(&shape) || dtypes[port->dtype].bits < 8) return;
    snug_tensor *stretched = &model_tensor(model, port->name)->tensor;
    int far = roll(dice, 0, shape.rank - 1), innermost = one_in(dice, 2) ? 1 % shape.rank : shape.rank - 1;
    int64_t stride = innermost == far ? 1 : shape.dim[innermost];
    stretched->strided = true;
    stretched->strides[innermost] = 1;
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        if (axis == innermost || axis == far) continue;
        stretched->strides[axis] = stride;
        stride *= shape.dim[axis];
    }
    stretched->strides[far] = BEYOND_32_BITS / max64(shape.dim[far] - 1, 1);
}

static void *copy_port(const snug_tensor *port, void *to, const snug_tensor *source, const void *from) {
    for (Cursor a = first_element(port), b = first_element(source); !a.done; next_element(&a), next_element(&b))
        store_number(port->dtype, to, a.offset, load_number(port->dtype, from, b.offset));
    return to;
}

static void try_stretched(Pool *pool, uint64_t seed) {
    Trial trial = start_trial(pool, random_graph(pool, seed), seed);
    const Graph *compact = expand(pool, trial.model);
    Dice dice = seeded_dice(seed);
    for (int i = 0; i < compact->n_inputs; i++) stretch(trial.model, &compact->inputs[i].tensor, &dice);
    for (int i = 0; i < compact->n_outputs; i++) stretch(trial.model, &compact->outputs[i].tensor, &dice);
    snug_options options = {roll(&dice, 1, 2), .solver = random_solver(pool, &dice)};
    snug_program *program = compile_in_pool(pool, model_source(trial.model), options);

    const void **inputs = NEW(pool, const void *, compact->n_inputs);
    void **outputs = NEW(pool, void *, compact->n_outputs);
    for (int i = 0; i < compact->n_inputs; i++) {
        const snug_tensor *port = snug_input(program, i);
        inputs[i] = copy_port(port, sparse_buffer(pool, port), &compact->inputs[i].tensor, trial.inputs[i]);
    }
    for (int i = 0; i < compact->n_outputs; i++) outputs[i] = sparse_buffer(pool, snug_output(program, i));
    assert_ok(snug_bind(program, inputs, &pool_error));
    assert_ok(snug_execute(program, inputs, outputs, NULL, &pool_error));
    for (int i = 0; i < compact->n_outputs; i++) {
        const Port *port = &compact->outputs[i];
        void *found = pool_copy(pool, trial.expected[i], port->bytes, 1);
        check_output(&trial, &port->tensor, copy_port(&port->tensor, found, snug_output(program, i), outputs[i]),
                     trial.expected[i]);
    }
}

static void ports_may_span_billions_of_elements(void **state) {
    USE_POOL;
    for (uint64_t seed = 0; seed < (getenv("SNUG_LARGE") ? 2000 : SEEDS(200)); seed++) {
        Pool *own = pool_child(pool);
        set_place(pool, pool_printf(pool, "seed %d", (int)seed));
        try_stretched(own, seed);
        pool_free(own);
    }
}

static void blas_gets_no_stride_beyond_an_int(void **state) {
    USE_POOL;
    assert_null(load_blas());
    float *a = sparse_buffer(pool, &(snug_tensor){"a", SNUG_F32, 1, {BEYOND_32_BITS + 2}}), b[] = {1, 10}, c[2];
    a[0] = 1, a[1] = 2, a[BEYOND_32_BITS] = 3, a[BEYOND_32_BITS + 1] = 4;
    Gemm gemm = {2, 1, 1, 2, a, .a_row = BEYOND_32_BITS, .a_step = 1, .b = b, .b_step = 1, .c = c, .c_row = 1};
    blas_gemm(&gemm);
    assert_true(c[0] == 21 && c[1] == 43);
    SWAP(gemm.a_row, gemm.a_step);
    blas_gemm(&gemm);
    assert_true(c[0] == 31 && c[1] == 42);
}

/* ---- Dense tensors ---- */

static void the_scratch_of_a_huge_im2col_is_tiled(void **state) {
    USE_POOL;
    Sketch s = new_sketch(pool);
    OP(&s, "Conv", sketch_input(&s, SNUG_F32, SHAPE(1, 256, 19, 146, 258)),
       sketch_weights(&s, SNUG_F32, SHAPE(32, 256, 3, 3, 3), 1));
    const snug_program *program = compile_sketch(&s, (snug_options){2, .plan_only = true, .solver = "im2col"});
    assert_true(snug_arena_bytes(program) < 2 * snug_tensor_bytes(snug_input(program, 0)));
}

static void a_convolution_of_seven_gigabytes(void **state) {
    USE_POOL;
    enum { IN = 28, OUT = 12, VOXELS = 514 * 514 * 256, STEP = 1000003 };
    Sketch s = new_sketch(pool);
    OP(&s, "Conv", sketch_input(&s, SNUG_F32, SHAPE(1, IN, 514, 514, 256)),
       sketch_input(&s, SNUG_F32, SHAPE(OUT, IN, 1, 1, 1)));
    const snug_program *program = compile_sketch(&s, (snug_options){0});
    float *x = sparse_buffer(pool, snug_input(program, 0)), *y = sparse_buffer(pool, snug_output(program, 0)),
          w[OUT * IN];
    for (int i = 0; i < OUT * IN; i++) w[i] = (float)(i % 17);
    for (int64_t voxel = VOXELS - 1; voxel >= 0; voxel -= STEP) x[voxel % IN * VOXELS + voxel] = 2;
    assert_ok(snug_execute(program, (const void *[]){x, w}, (void *[]){y}, NULL, &pool_error));
    for (int64_t voxel = VOXELS - 1; voxel >= 0; voxel -= STEP)
        for (int64_t k = 0; k < OUT; k++)
            assert_true(y[k * VOXELS + voxel] == 2 * w[k * IN + voxel % IN] && y[k * VOXELS + voxel - 1] == 0);
}

static void more_than_four_billion_elements(void **state) {
    USE_POOL;
    const int64_t rows = 70000, columns = 65536, last = rows * columns - 1;
    Sketch s = new_sketch(pool);
    Wire *bytes = sketch_input(&s, SNUG_U8, SHAPE(rows, columns));
    OP(&s, "Add", bytes, bytes);
    Wire *floats = OP_WITH(&s, "Cast", INT_ATTR("to", 1), bytes);
    OP_WITH(&s, "ReduceSum", INTS_ATTR("axes", SHAPE(1)), floats);
    OP(&s, "Gather", bytes, sketch_ints(&s, SHAPE(rows - 1, 0)));
    const snug_program *program = compile_sketch(&s, (snug_options){0});
    uint8_t *x = sparse_buffer(pool, snug_input(program, 0));
    void *outputs[3];
    for (int i = 0; i < COUNT(outputs); i++) outputs[i] = sparse_buffer(pool, snug_output(program, i));
    x[last] = 5;
    assert_ok(snug_execute(program, (const void *[]){x}, outputs, NULL, &pool_error));
    assert_true(((uint8_t *)outputs[0])[last] == 10 && ((uint8_t *)outputs[0])[last % (INT64_C(1) << 32)] == 0);
    assert_true(((float *)outputs[1])[rows - 1] == 5 && ((uint8_t *)outputs[2])[columns - 1] == 5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(ports_may_span_billions_of_elements),
        POOL_TEST(blas_gets_no_stride_beyond_an_int),
        POOL_TEST(the_scratch_of_a_huge_im2col_is_tiled),
    };
    const struct CMUnitTest on_request[] = {
        POOL_TEST(a_convolution_of_seven_gigabytes),
        POOL_TEST(more_than_four_billion_elements),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) +
           (getenv("SNUG_LARGE") ? cmocka_run_group_tests(on_request, NULL, NULL) : 0);
}
