/* Convolutions by cuDNN, on channels-last tensors. Those that are not pass through the scratch, which then has four
 * parts: a copy of each of the three, and the library's workspace. Variant i is the i-th engine that it recommends. */
#include <cudnn_graph.h>

#include "backend/cuda/solvers/vendor.h"
#include "backend/solvers/geometry.h"

// clang-format off
#define CUDNN_FUNCTIONS(F) \
    F(cudnnCreate) F(cudnnDestroy) F(cudnnSetStream) F(cudnnBackendCreateDescriptor) F(cudnnBackendDestroyDescriptor) \
    F(cudnnBackendSetAttribute) F(cudnnBackendGetAttribute) F(cudnnBackendFinalize) F(cudnnBackendExecute)
// clang-format on

static struct { CUDNN_FUNCTIONS(AS_POINTER) } cudnn;
LIBRARY(library, "libcudnn", CUDNN_MAJOR, cudnn, CUDNN_FUNCTIONS);

/* ---- Descriptors ---- */

typedef cudnnBackendDescriptor_t Descriptor;

typedef struct {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count;
    const void *values;
} Attribute;

#define MANY(name, type, count, values) \
    { CUDNN_ATTR_##name, CUDNN_TYPE_##type, count, values }
#define ONE(name, type, value) MANY(name, type, 1, &(__typeof__(value)){value})
#define PART(name, descriptor) ONE(name, BACKEND_DESCRIPTOR, descriptor)
#define DESCRIBE(script, kind, ...) \
    describe(script, CUDNN_BACKEND_##kind##_DESCRIPTOR, (const Attribute[]){__VA_ARGS__, {0}})

static void destroy(void *descriptor) { cudnn.cudnnBackendDestroyDescriptor(descriptor); }
static bool open_handle(void **handle) { return !cudnn.cudnnCreate((cudnnHandle_t *)handle); }
static void close_handle(void *handle) { cudnn.cudnnDestroy(handle); }

static bool complete(Descriptor descriptor, const Attribute *attributes) {
    for (const Attribute *a = attributes; a->count; a++)
        if ((a->type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !*(const Descriptor *)a->values) ||
            cudnn.cudnnBackendSetAttribute(descriptor, a->name, a->type, a->count, a->values))
            return false;
    return !cudnn.cudnnBackendFinalize(descriptor);
}

static Descriptor blank(const Script *script, cudnnBackendDescriptorType_t kind) {
    Descriptor descriptor;
    if (cudnn.cudnnBackendCreateDescriptor(kind, &descriptor)) fail(script->pool, SNUG_NO_MEMORY, "out of memory");
    defer_on_device(script->pool, script->device, destroy, descriptor);
    return descriptor;
}

/* NULL if cuDNN refuses it, or one of its parts is NULL. */
static Descriptor describe(const Script *script, cudnnBackendDescriptorType_t kind, const Attribute *attributes) {
    Descriptor descriptor = blank(script, kind);
    return complete(descriptor, attributes) ? descriptor : NULL;
}

static int64_t query(Descriptor descriptor, Attribute a) {
    int64_t count = 0;
    return cudnn.cudnnBackendGetAttribute(descriptor, a.name, a.type, a.count, &count, (void *)a.values) ? 0 : count;
}

/* ---- The graph ---- */

/* cuDNN has at least two spatial axes. */
static int spatial_axes(const Node *conv) { return (int)max64(conv->shape.rank - 2, 2); }

/* `stored` has the axes from slowest to fastest. cuDNN lists the fastest second. Operands are its first ids. */
static Descriptor tensor(const Script *script, Shape stored, Dtype dtype, int64_t id) {
    int rank = spatial_axes(script->node) + 2;
    int64_t extents[MAX_SPATIAL + 2], strides[MAX_SPATIAL + 2], stride = 1;
    for (int place = rank - 1, own = stored.rank - 1; place >= 0; place--, own--) {
        int axis = place == rank - 1 ? 1 : place ? place + 1 : 0;
        strides[axis] = stride;
        stride *= extents[axis] = !place ? stored.dim[0] : own > 0 ? stored.dim[own] : 1;
    }
    cudnnDataType_t type = dtype == SNUG_F16    ? CUDNN_DATA_HALF
                           : dtype == SNUG_BF16 ? CUDNN_DATA_BFLOAT16
                                                : CUDNN_DATA_FLOAT;
    return DESCRIBE(script, TENSOR, ONE(TENSOR_DATA_TYPE, DATA_TYPE, type),
                    MANY(TENSOR_DIMENSIONS, INT64, rank, extents), MANY(TENSOR_STRIDES, INT64, rank, strides),
                    ONE(TENSOR_UNIQUE_ID, INT64, id + 1), ONE(TENSOR_BYTE_ALIGNMENT, INT64, (int64_t)WIDEST_ACCESS),
                    ONE(TENSOR_IS_VIRTUAL, BOOLEAN, (bool)(id >= CALL_OPERANDS)));
}

/* Which of a call's operands are x, w and y, by Direction. */
static const int roles[][3] = {{FIRST, SECOND, RESULT}, {RESULT, SECOND, FIRST}, {FIRST, RESULT, SECOND}};
enum { X, W, Y };

static Shape layout_of(const Node *conv, int operand) {
    return roles[conv->conv.direction][W] == operand ? filter_order(conv, true) : identity_order(conv->shape.rank);
}

static const Shape *shape_in_role(const Node *conv, int role) {
    int operand = roles[conv->conv.direction][role];
    return operand == RESULT ? &conv->shape : &conv->in[operand]->shape;
}

/* The far padding that gives y its extent, equal to the near one if that does; or -1. */
static int64_t far_padding(const Node *conv, int axis) {
    Taps taps = conv->conv.taps[axis];
    int64_t least = tap_position(taps, shape_in_role(conv, Y)->dim[axis + 1] - 1, taps.size - 1) + 1 -
                    shape_in_role(conv, X)->dim[axis + 1];
    int64_t padding = clamp64(taps.pad, least, least + taps.stride - 1);
    return taps.pad < 0 || max64(max64(taps.pad, padding), max64(taps.stride, taps.dilation)) > INT16_MAX ? -1
                                                                                                          : padding;
}

static Descriptor geometry(const Script *script) {
    const Node *conv = script->node;
    int64_t count = spatial_axes(conv), near[] = {0, 0, 0}, far[] = {0, 0, 0}, strides[] = {1, 1, 1},
            dilations[] = {1, 1, 1};
    for (int64_t at = count - 1, axis = conv->shape.rank - 3; axis >= 0; at--, axis--) {
        Taps taps = conv->conv.taps[axis];
        near[at] = taps.pad, far[at] = far_padding(conv, (int)axis), strides[at] = taps.stride;
        dilations[at] = taps.dilation;
    }
    return DESCRIBE(script, CONVOLUTION, ONE(CONVOLUTION_COMP_TYPE, DATA_TYPE, CUDNN_DATA_FLOAT),
                    ONE(CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION),
                    ONE(CONVOLUTION_SPATIAL_DIMS, INT64, count), MANY(CONVOLUTION_PRE_PADDINGS, INT64, count, near),
                    MANY(CONVOLUTION_POST_PADDINGS, INT64, count, far),
                    MANY(CONVOLUTION_DILATIONS, INT64, count, dilations),
                    MANY(CONVOLUTION_FILTER_STRIDES, INT64, count, strides));
}

#define CONVOLUTION(kind, prefix, x, w, y)                                                                       \
    DESCRIBE(script, OPERATION_CONVOLUTION_##kind, PART(OPERATION_CONVOLUTION_##prefix##_##x, tensors[role[X]]), \
             PART(OPERATION_CONVOLUTION_##prefix##_##w, tensors[role[W]]),                                       \
             PART(OPERATION_CONVOLUTION_##prefix##_##y, tensors[role[Y]]),                                       \
             PART(OPERATION_CONVOLUTION_##prefix##_CONV_DESC, shape),                                            \
             ONE(OPERATION_CONVOLUTION_##prefix##_ALPHA, FLOAT, 1.0F),                                           \
             ONE(OPERATION_CONVOLUTION_##prefix##_BETA, FLOAT, 0.0F))

static Descriptor convolution(const Script *script, const Descriptor *tensors) {
    const int *role = roles[script->node->conv.direction];
    Descriptor shape = geometry(script);
    switch (script->node->conv.direction) {
    case CONV_FORWARD: return CONVOLUTION(FORWARD, FORWARD, X, W, Y);
    case CONV_BACKWARD_DATA: return CONVOLUTION(BACKWARD_DATA, BWD_DATA, DX, W, DY);
    default: return CONVOLUTION(BACKWARD_FILTER, BWD_FILTER, X, DW, DY);
    }
}

static Descriptor addition(const Script *script, Descriptor x, Descriptor term, Descriptor y) {
    Descriptor how = DESCRIBE(script, POINTWISE, ONE(POINTWISE_MODE, POINTWISE_MODE, CUDNN_POINTWISE_ADD),
                              ONE(POINTWISE_MATH_PREC, DATA_TYPE, CUDNN_DATA_FLOAT));
    return DESCRIBE(script, OPERATION_POINTWISE, PART(OPERATION_POINTWISE_PW_DESCRIPTOR, how),
                    PART(OPERATION_POINTWISE_XDESC, x), PART(OPERATION_POINTWISE_YDESC, y),
                    PART(OPERATION_POINTWISE_BDESC, term));
}

static Descriptor operand_tensor(const Script *script, const Call *call, int operand) {
    const Operand *x = operand == RESULT ? &call->work.out : &call->work.in[operand];
    Shape order = layout_of(script->node, operand);
    return tensor(script, permuted(&x->shape, &order), x->dtype, operand);
}

static Descriptor operation_graph(const Script *script, const Call *call, cudnnHandle_t handle) {
    Descriptor terms[2], results[3], operations[3];
    int64_t count = 1;
    if (call->has_addend) terms[count++ - 1] = operand_tensor(script, call, ADDEND);
    if (call->has_bias) terms[count++ - 1] = operand_tensor(script, call, BIAS);
    for (int i = 0; i < count; i++)
        results[i] = i + 1 < count ? tensor(script, script->node->shape, SNUG_F32, CALL_OPERANDS + i)
                                   : operand_tensor(script, call, RESULT);
    operations[0] =
        convolution(script, (Descriptor[CALL_OPERANDS]){operand_tensor(script, call, FIRST),
                                                        operand_tensor(script, call, SECOND), [RESULT] = results[0]});
    for (int i = 1; i < count; i++)
        if (!(operations[i] = addition(script, results[i - 1], terms[i - 1], results[i]))) return NULL;
    return DESCRIBE(script, OPERATIONGRAPH, MANY(OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, count, operations),
                    ONE(OPERATIONGRAPH_HANDLE, HANDLE, handle));
}

/* ---- Engines ---- */

static bool keeps_numerics(const Script *script, const Call *call, Descriptor config) {
    const snug_options *options = &script->device->options;
    cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
    Descriptor engine = blank(script, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    if (!query(config, (Attribute)MANY(ENGINECFG_ENGINE, BACKEND_DESCRIPTOR, 1, &engine))) return false;
    bool allowed = true;
    for (int64_t i = query(engine, (Attribute)MANY(ENGINE_NUMERICAL_NOTE, NUMERICAL_NOTE, COUNT(notes), notes)); i--;) {
        switch (notes[i]) {
        case CUDNN_NUMERICAL_NOTE_TENSOR_CORE: allowed &= call->work.in->dtype != SNUG_F32 || options->tf32; break;
        case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC: allowed &= options->atomics; break;
        case CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP: break;
        default: allowed = false;
        }
    }
    return allowed;
}

typedef struct {
    cudnnHandle_t handle;
    Descriptor plan;
    int64_t workspace_bytes, ids[CALL_OPERANDS];
    int count; /* of the ids */
} Engine;

static bool find_engine(const Script *script, const Call *call, Engine *engine) {
    Descriptor configs[4 * LIBRARY_VARIANTS], graph = operation_graph(script, call, engine->handle);
    Descriptor advice = DESCRIBE(script, ENGINEHEUR, PART(ENGINEHEUR_OPERATION_GRAPH, graph),
                                 ONE(ENGINEHEUR_MODE, HEUR_MODE, CUDNN_HEUR_MODE_A));
    if (!advice) return false;
    for (int i = 0; i < COUNT(configs); i++) configs[i] = blank(script, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t count = query(advice, (Attribute)MANY(ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR, COUNT(configs), configs));
    for (int i = 0, skipped = 0; i < min64(count, COUNT(configs)); i++) {
        if (!keeps_numerics(script, call, configs[i]) || skipped++ < script->variant) continue;
        engine->plan = DESCRIBE(script, EXECUTION_PLAN, ONE(EXECUTION_PLAN_HANDLE, HANDLE, engine->handle),
                                PART(EXECUTION_PLAN_ENGINE_CONFIG, configs[i]));
        if (engine->plan &&
            query(engine->plan, (Attribute)MANY(EXECUTION_PLAN_WORKSPACE_SIZE, INT64, 1, &engine->workspace_bytes)) &&
            engine->workspace_bytes <= MOST_WORKSPACE)
            return true;
    }
    return false;
}

static bool execute(const Launch *launch, void **operands, CUstream stream) {
    const Engine *engine = launch->state;
    void *pointers[CALL_OPERANDS];
    for (int i = 0; i < engine->count; i++) pointers[i] = operands[engine->ids[i] - 1];
    Descriptor pack;
    if (cudnn.cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack)) return false;
    bool done = complete(pack, (const Attribute[]){MANY(VARIANT_PACK_DATA_POINTERS, VOID_PTR, engine->count, pointers),
                                                   MANY(VARIANT_PACK_UNIQUE_IDS, INT64, engine->count, engine->ids),
                                                   ONE(VARIANT_PACK_WORKSPACE, VOID_PTR, operands[WORKSPACE]),
                                                   {0}}) &&
                !cudnn.cudnnSetStream(engine->handle, stream) &&
                !cudnn.cudnnBackendExecute(engine->handle, engine->plan, pack);
    destroy(pack);
    return done;
}

static const char *add_engine(Script *script, Call *call, void *handle) {
    Engine *engine = NEW(script->pool, Engine, 1);
    engine->handle = handle;
    if (!find_engine(script, call, engine)) return "has no such engine in cuDNN";
    for (int i = 0; i < CALL_OPERANDS; i++)
        if (i == BIAS ? call->has_bias : i == ADDEND ? call->has_addend : i != WORKSPACE)
            engine->ids[engine->count++] = i + 1;
    end_call(script, call, engine->workspace_bytes, (Launch){.call = execute, .state = engine});
    return NULL;
}

static const Vendor vendor = {OF_CUDNN,  "needs cuDNN, which does not load", &library, open_handle, close_handle,
                              add_engine};

/* Untuned, only the first engine is trusted, and only with channels that fill its tiles. */
static double share_of_peak(const Script *script) {
    const Shape *w = shape_in_role(script->node, W);
    int64_t channels = w->dim[w->rank - 2] | w->dim[w->rank - 1] / script->node->conv.groups;
    return (channels % 64                                        ? 0.1
            : script->node->conv.direction == CONV_BACKWARD_DATA ? 0.4
                                                                 : 0.5) /
           (1 + script->variant);
}

static const char *write_cudnn(Script *script) {
    const Node *conv = script->node;
    const char *why_not = check_operands(script);
    if (why_not) return why_not;
    for (int axis = 0; axis < conv->shape.rank - 2; axis++)
        if (far_padding(conv, axis) < 0) return "crops its input, or has vast windows";
    order_weights(script, layout_of(conv, SECOND));
    Operand first = in_order(script, &script->work.in[FIRST], layout_of(conv, FIRST));
    Operand second = in_order(script, &script->work.in[SECOND], layout_of(conv, SECOND));
    Call call = begin_call(script, &first, &second, layout_of(conv, RESULT), conv->conv.direction == CONV_FORWARD,
                           share_of_peak(script));
    return ask_vendor(script, &vendor, &call);
}

const Solver cudnn_solver = CUDA_SOLVER("cudnn", PRIM_CONV, LIBRARY_VARIANTS, write_cudnn);
