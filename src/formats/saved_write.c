#include "formats/saved.h"

#include "formats/ports.h"
#include "formats/protobuf.h"
#include "formats/saved_schema.h"

typedef struct {
    Pool *pool;
    FILE *stream;
    int64_t size; /* so far */
} Writer;

static void write_bytes(Writer *w, const void *data, size_t size) {
    if (size) fwrite(data, 1, size, w->stream);
    w->size += (int64_t)size;
}

/* Writes the bytes to the file, and returns the manifest's entry for them. */
static Proto write_blob(Writer *w, const void *data, size_t size) {
    static const char padding[SNUG_ALIGNMENT];
    write_bytes(w, padding, round_up(w->size, SNUG_ALIGNMENT) - w->size);
    Proto entry = {w->pool};
    put_integer(&entry, BLOB_OFFSET, w->size);
    put_integer(&entry, BLOB_SIZE, (int64_t)size);
    put_integer(&entry, BLOB_CHECKSUM, (int64_t)checksum(data, size, 0));
    write_bytes(w, data, size);
    return entry;
}

static Proto tensor_entry(Writer *w, const snug_tensor *t, const ModelTensor *source) {
    Proto entry = {w->pool};
    put_text(&entry, TENSOR_NAME, t->name);
    put_integer(&entry, TENSOR_DTYPE, t->dtype);
    put_integer(&entry, TENSOR_RANK, t->rank);
    for (int axis = 0; axis < t->rank; axis++) put_integer(&entry, TENSOR_SHAPE, t->shape[axis]);
    for (int axis = 0; axis < t->rank && t->strided; axis++) put_integer(&entry, TENSOR_STRIDES, t->strides[axis]);
    put_integer(&entry, TENSOR_FLAGS,
                t->strided * IS_STRIDED | t->constant * IS_CONSTANT | source->is_input * IS_INPUT |
                    t->any_layout * HAS_ANY_LAYOUT);
    if (source->data) put_message(&entry, TENSOR_DATA, write_blob(w, source->data, constant_bytes(w->pool, t)));
    return entry;
}

static Proto attr_entry(Writer *w, const ModelAttr *given) {
    const snug_attr *attr = &given->attr;
    Proto entry = {w->pool};
    put_text(&entry, SAVED_ATTR_NAME, attr->name);
    put_integer(&entry, SAVED_ATTR_TYPE, attr->type);
    if (given->tensor) put_message(&entry, SAVED_ATTR_TENSOR, tensor_entry(w, &given->tensor->tensor, given->tensor));
    if (attr->type == SNUG_ATTR_STRING) put_text(&entry, SAVED_ATTR_BYTES, attr->string);
    if (attr->type == SNUG_ATTR_FLOATS) put_bytes(&entry, SAVED_ATTR_BYTES, attr->floats, attr->count * sizeof(float));
    for (size_t i = 0; attr->type == SNUG_ATTR_INTS && i < attr->count; i++)
        put_integer(&entry, SAVED_ATTR_INTS, attr->ints[i]);
    return entry;
}

static void put_references(Proto *entry, int number, ModelTensor *const *tensors, int count) {
    for (int i = 0; i < count; i++) put_integer(entry, number, tensors[i] ? tensors[i]->index + 1 : 0);
}

static Proto op_entry(Writer *w, const ModelOp *op) {
    Proto entry = {w->pool};
    put_text(&entry, SAVED_OP_KIND, op->kind);
    put_text(&entry, SAVED_OP_NAME, op->name);
    put_integer(&entry, SAVED_OP_OPSET, op->opset);
    put_references(&entry, SAVED_OP_INPUTS, op->inputs, op->n_inputs);
    put_references(&entry, SAVED_OP_OUTPUTS, op->outputs, op->n_outputs);
    for (int i = 0; i < op->n_attrs; i++) put_message(&entry, SAVED_OP_ATTR, attr_entry(w, &op->attrs[i]));
    return entry;
}

static Proto options_entry(Pool *pool, const snug_options *options) {
    Proto entry = {pool};
    put_integer(&entry, OPTION_THREADS, options->threads);
    put_integer(&entry, OPTION_PLANNER, options->planner);
    put_integer(&entry, OPTION_ARENA_LIMIT, options->arena_limit);
    put_integer(&entry, OPTION_MEMORY_LIMIT, options->memory_limit);
    put_integer(&entry, OPTION_EXACT, options->exact);
    put_integer(&entry, OPTION_NO_CHAINS, options->no_chains);
    put_integer(&entry, OPTION_FLUSH_SUBNORMALS, options->flush_subnormals);
    put_text(&entry, OPTION_SOLVER, options->solver);
    put_text(&entry, OPTION_ISA, options->isa);
    return entry;
}

/* Inputs are saved with the shapes that they were given. */
static void put_tensors(Writer *w, Proto *manifest, const Model *model) {
    int n_inputs;
    ModelTensor **inputs = model_inputs(w->pool, model, &n_inputs), **end = inputs + n_inputs;
    for (int i = 0; i < model->n_tensors; i++) {
        const ModelTensor *t = model->tensors[i];
        snug_tensor tensor = inputs != end && *inputs == t ? complete_input(w->pool, model, *inputs++) : t->tensor;
        put_message(manifest, SAVED_TENSOR, tensor_entry(w, &tensor, t));
    }
}

void write_saved(Pool *pool, const char *path, const Model *model, const Saved *saved) {
    NewFile *file = begin_file(pool, path);
    Writer w = {pool, file->stream};
    write_bytes(&w, &(Header){SAVED_MAGIC, SAVED_VERSION}, sizeof(Header));

    Proto manifest = {pool};
    put_tensors(&w, &manifest, model);
    EACH_OP (op, model) put_message(&manifest, SAVED_OP, op_entry(&w, op));
    put_references(&manifest, SAVED_OUTPUTS, model->outputs, model->n_outputs);
    put_message(&manifest, SAVED_OPTIONS, options_entry(pool, &saved->options));
    put_integer(&manifest, SAVED_MAKER, (int64_t)saved->maker);
    for (int i = 0; i < saved->choices.count; i++) put_text(&manifest, SAVED_CHOICE, saved->choices.names[i]);
    put_integer(&manifest, SAVED_FINGERPRINT, (int64_t)saved->fingerprint);
    put_message(&manifest, SAVED_PACKED, write_blob(&w, saved->packed.bytes.data, saved->packed.bytes.size));

    write_bytes(&w, manifest.data, manifest.size);
    write_bytes(&w, &(Trailer){manifest.size, checksum(manifest.data, manifest.size, 0)}, sizeof(Trailer));
    finish_file(file);
}
