/* A checksum shows damage, but anybody can compute one; so what the manifest says is checked as well. */
#include "formats/saved.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "formats/ports.h"
#include "formats/protobuf.h"
#include "formats/saved_schema.h"

/* Planning may read a small constant, so those are checked at once. */
enum { SMALL_BLOB = 16 << 10 };

static void require_intact(Pool *pool, bool intact) {
    if (!intact) fail(pool, SNUG_INVALID, "the saved program is truncated or was altered");
}

bool looks_saved(MappedFile file) {
    return file.size >= strlen(SAVED_MAGIC) && !memcmp(file.data, SAVED_MAGIC, strlen(SAVED_MAGIC));
}

uint64_t checksum(const void *data, size_t size, uint64_t seed) { return XXH3_64bits_withSeed(data, size, seed); }

void check_blob(Pool *pool, const Blob *blob) {
    require_intact(pool, checksum(blob->bytes.data, blob->bytes.size, 0) == blob->checksum);
}

void check_weights(Pool *pool, const Model *model) {
    for (int i = 0; i < model->saved->n_unchecked; i++) {
        check_blob(pool, &model->saved->unchecked[i]);
        release_pages(&model->files[0]);
    }
}

static int64_t bounded_field(Proto message, int number, int64_t lowest, int64_t highest) {
    int64_t value = integer_field(message, number);
    require_intact(message.pool, value >= lowest && value <= highest);
    return value;
}

static Blob read_blob(const Model *model, Proto entry) {
    MappedFile file = model->files[0];
    int64_t offset = bounded_field(entry, BLOB_OFFSET, 0, (int64_t)file.size);
    require_intact(entry.pool, offset % SNUG_ALIGNMENT == 0);
    return (Blob){{file.data + offset, bounded_field(entry, BLOB_SIZE, 0, (int64_t)file.size - offset)},
                  integer_field(entry, BLOB_CHECKSUM)};
}

static void read_axes(Proto entry, int number, int rank, int64_t *axes) {
    size_t count;
    const int64_t *values = integer_fields(entry, number, &count);
    require_intact(entry.pool, (int64_t)count == max64(rank, 0));
    memcpy(axes, values, count * sizeof *axes);
}

static void read_tensor(Model *model, Proto entry, ModelTensor *tensor) {
    snug_tensor *t = &tensor->tensor;
    int64_t flags = integer_field(entry, TENSOR_FLAGS);
    t->strided = flags & IS_STRIDED;
    t->constant = flags & IS_CONSTANT;
    t->any_layout = flags & HAS_ANY_LAYOUT;
    tensor->is_input = flags & IS_INPUT;
    t->dtype = bounded_field(entry, TENSOR_DTYPE, 0, DTYPE_COUNT - 1);
    t->rank = (int)bounded_field(entry, TENSOR_RANK, SNUG_UNKNOWN, MAX_RANK);
    read_axes(entry, TENSOR_SHAPE, t->rank, t->shape);
    if (t->strided) read_axes(entry, TENSOR_STRIDES, t->rank, t->strides);

    if (!field(entry, TENSOR_DATA).data) return;
    Blob blob = read_blob(model, field(entry, TENSOR_DATA));
    require_intact(entry.pool, t->dtype && t->rank >= 0 && (int64_t)blob.bytes.size == constant_bytes(entry.pool, t));
    tensor->data = blob.bytes.data;
    if (blob.bytes.size <= SMALL_BLOB)
        check_blob(entry.pool, &blob);
    else
        APPEND(model->pool, model->saved->unchecked, model->saved->n_unchecked, blob);
}

static ModelAttr read_attr(Model *model, Proto entry) {
    snug_attr attr = {text_field(entry, SAVED_ATTR_NAME), bounded_field(entry, SAVED_ATTR_TYPE, 0, SNUG_ATTR_STRING),
                      1};
    Proto bytes = field(entry, SAVED_ATTR_BYTES), value = field(entry, SAVED_ATTR_TENSOR);
    if (attr.type == SNUG_ATTR_STRING) attr.string = proto_text(bytes);
    if (attr.type == SNUG_ATTR_INTS) attr.ints = integer_fields(entry, SAVED_ATTR_INTS, &attr.count);
    if (attr.type == SNUG_ATTR_FLOATS) {
        attr.count = bytes.size / sizeof(float);
        attr.floats = pool_copy(entry.pool, bytes.data, (int64_t)attr.count, sizeof(float));
    }
    if (!value.data) return (ModelAttr){attr};
    ModelTensor *tensor = NEW(entry.pool, ModelTensor, 1);
    tensor->tensor.name = text_field(value, TENSOR_NAME);
    read_tensor(model, value, tensor);
    require_intact(entry.pool, tensor->data);
    return (ModelAttr){attr, tensor};
}

static ModelTensor **read_references(const Model *model, Proto entry, int number, int *count) {
    size_t size;
    const int64_t *places = integer_fields(entry, number, &size);
    ModelTensor **tensors = NULL;
    for (*count = 0; (size_t)*count < size;) {
        int64_t place = places[*count];
        require_intact(entry.pool, place >= 0 && place <= model->n_tensors);
        APPEND(entry.pool, tensors, *count, place ? model->tensors[place - 1] : NULL);
    }
    return tensors;
}

static ModelOp read_op(Model *model, Proto entry) {
    ModelOp op = {text_field(entry, SAVED_OP_KIND), text_field(entry, SAVED_OP_NAME)};
    op.opset = (int)bounded_field(entry, SAVED_OP_OPSET, 0, INT32_MAX);
    op.inputs = read_references(model, entry, SAVED_OP_INPUTS, &op.n_inputs);
    op.outputs = read_references(model, entry, SAVED_OP_OUTPUTS, &op.n_outputs);
    EACH_FIELD (attr, entry, SAVED_OP_ATTR) APPEND(entry.pool, op.attrs, op.n_attrs, read_attr(model, attr));
    return op;
}

static const char *optional_text(Proto message, int number) {
    return field(message, number).data ? text_field(message, number) : NULL;
}

static snug_options read_options(Proto entry) {
    return (snug_options){
        .threads = (int)bounded_field(entry, OPTION_THREADS, 0, INT32_MAX),
        .planner = bounded_field(entry, OPTION_PLANNER, 0, SNUG_PLANNER_NONE),
        .arena_limit = integer_field(entry, OPTION_ARENA_LIMIT),
        .memory_limit = integer_field(entry, OPTION_MEMORY_LIMIT),
        .exact = integer_field(entry, OPTION_EXACT),
        .no_chains = integer_field(entry, OPTION_NO_CHAINS),
        .flush_subnormals = integer_field(entry, OPTION_FLUSH_SUBNORMALS),
        .solver = optional_text(entry, OPTION_SOLVER),
        .isa = optional_text(entry, OPTION_ISA),
    };
}

static Proto find_manifest(Pool *pool, MappedFile file) {
    Header header;
    Trailer trailer;
    require_intact(pool, file.size >= sizeof header + sizeof trailer);
    memcpy(&header, file.data, sizeof header);
    if (header.version != SAVED_VERSION)
        fail(pool, SNUG_UNSUPPORTED, "the saved program has version %llu, but this snug reads only up to %d",
             (unsigned long long)header.version, SAVED_VERSION);
    size_t end = file.size - sizeof trailer;
    memcpy(&trailer, file.data + end, sizeof trailer);
    require_intact(pool, trailer.manifest_size <= end);
    Blob manifest = {{file.data + end - trailer.manifest_size, trailer.manifest_size}, trailer.checksum};
    check_blob(pool, &manifest);
    return (Proto){pool, manifest.bytes.data, manifest.bytes.size};
}

void read_saved(Model *model, MappedFile file) {
    Pool *pool = model->pool;
    Proto manifest = find_manifest(pool, file);
    model->saved = NEW(pool, Saved, 1);
    model->saved->options = read_options(field(manifest, SAVED_OPTIONS));
    model->saved->maker = integer_field(manifest, SAVED_MAKER);
    Choices *choices = &model->saved->choices;
    EACH_FIELD (name, manifest, SAVED_CHOICE) APPEND(pool, choices->names, choices->count, proto_text(name));
    model->saved->fingerprint = integer_field(manifest, SAVED_FINGERPRINT);
    model->saved->packed = read_blob(model, field(manifest, SAVED_PACKED));

    EACH_FIELD (entry, manifest, SAVED_TENSOR) {
        int before = model->n_tensors;
        ModelTensor *tensor = model_tensor(model, text_field(entry, TENSOR_NAME));
        require_intact(pool, tensor->index == before);
        read_tensor(model, entry, tensor);
    }
    EACH_FIELD (entry, manifest, SAVED_OP) APPEND(pool, model->ops, model->n_ops, read_op(model, entry));
    int n_outputs;
    ModelTensor **outputs = read_references(model, manifest, SAVED_OUTPUTS, &n_outputs);
    for (int i = 0; i < n_outputs; i++) {
        require_intact(pool, outputs[i]);
        mark_output(model, outputs[i]);
    }
    release_pages(&file);
}
