#include "formats/onnx_tensor.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/onnx_schema.h"
#include "formats/ports.h"

static Dtype tensor_dtype(Pool *pool, int64_t code, const char *name) {
    const char *file = set_place(pool, NULL);
    set_place(pool, pool_printf(pool, "%s%stensor '%s'", file ? file : "", file ? ": " : "", name));
    Dtype dtype = onnx_dtype(pool, code);
    set_place(pool, file);
    return dtype;
}

static void add_axis(Pool *pool, snug_tensor *tensor, int64_t extent) {
    if (tensor->rank == MAX_RANK) fail(pool, SNUG_UNSUPPORTED, "tensor '%s' has over %d axes", tensor->name, MAX_RANK);
    tensor->shape[tensor->rank++] = extent;
}

/* ---- Ports ---- */

Dtype read_onnx_port_type(Proto type, const char *name) {
    Proto tensor_type = field(type, TYPE_TENSOR);
    if (type.size && !tensor_type.data)
        fail(type.pool, SNUG_UNSUPPORTED, "'%s' is a sequence, map, optional or sparse value, not a tensor", name);
    int64_t code = integer_field(tensor_type, TENSOR_TYPE_ELEMENT);
    return code ? tensor_dtype(type.pool, code, name) : SNUG_UNDEFINED;
}

void read_onnx_input(Model *model, Proto type, ModelTensor *tensor) {
    tensor->is_input = true;
    tensor->tensor.dtype = read_onnx_port_type(type, tensor->tensor.name);
    Proto shape = field(field(type, TYPE_TENSOR), TENSOR_TYPE_SHAPE);
    tensor->tensor.rank = shape.data ? 0 : SNUG_UNKNOWN;
    EACH_FIELD (axis, shape, SHAPE_DIMENSION) {
        bool known = field(axis, DIMENSION_VALUE).data;
        add_axis(type.pool, &tensor->tensor, known ? max64(integer_field(axis, DIMENSION_VALUE), -1) : SNUG_UNKNOWN);
        const char *symbol = text_field(axis, DIMENSION_SYMBOL);
        if (*symbol && strcmp(symbol, "?") != 0)
            tensor->symbols[tensor->tensor.rank - 1] = pool_text(model->pool, symbol);
    }
}

/* ---- External data ---- */

typedef struct ExternalFile {
    MappedFile file;
    UT_hash_handle hh;
} ExternalFile;

static char *resolved(Pool *pool, const char *path) {
    char *real = NEW(pool, char, PATH_MAX);
    if (!realpath(path, real)) fail(pool, SNUG_IO, "cannot resolve %s: %s", path, strerror(errno));
    return real;
}

static char *directory_of(Pool *pool, const char *path) { return dirname(pool_text(pool, path)); }

/* In Hugging Face's cache, a model and its data are both links into one folder of blobs. */
static bool belongs_to_model(Pool *pool, const char *model_path, const char *real_path) {
    const char *home = resolved(pool, directory_of(pool, model_path));
    size_t length = strcmp(home, "/") != 0 ? strlen(home) : 0;
    if (!strncmp(real_path, home, length) && real_path[length] == '/') return true;
    char *store = directory_of(pool, resolved(pool, model_path));
    return !strcmp(store, directory_of(pool, real_path)) && !strcmp(basename(store), "blobs");
}

/* The checks are made on the open descriptor, so a link that changes meanwhile cannot get past them. */
static MappedFile map_external(Pool *parent, Model *model, const char *location) {
    Pool *pool = pool_child(parent);
    if (!model->path || *location == '/' || strstr(pool_printf(pool, "/%s/", location), "/../"))
        fail(pool, SNUG_INVALID, "external data '%s' lies outside the model's directory", location);
    const char *path = pool_printf(pool, "%s/%s", directory_of(pool, model->path), location);
    int descriptor = open_in_pool(pool, path, O_RDONLY | O_NONBLOCK);
    if (descriptor < 0) fail(pool, SNUG_IO, "cannot open external data %s: %s", path, strerror(errno));
    const char *opened = pool_printf(pool, "/proc/self/fd/%d", descriptor);
    struct stat info;
    if (fstat(descriptor, &info) || !S_ISREG(info.st_mode))
        fail(pool, SNUG_INVALID, "external data '%s' is not a regular file", location);
    if (!belongs_to_model(pool, model->path, resolved(pool, opened)))
        fail(pool, SNUG_INVALID, "external data '%s' is a link to outside the model's directory", location);
    MappedFile file = map_file(model->pool, opened);
    APPEND(model->pool, model->files, model->n_files, file);
    pool_free(pool);
    return file;
}

static MappedFile external_file(Pool *pool, TensorReader *reader, const char *location) {
    ExternalFile *known;
    HASH_FIND_STR(reader->external, location, known);
    if (known) return known->file;
    known = NEW(pool, ExternalFile, 1);
    known->file = map_external(pool, reader->model, location);
    HASH_ADD_KEYPTR(hh, reader->external, location, strlen(location), known);
    return known->file;
}

static const char *external_entry(Proto tensor, const char *key) {
    EACH_FIELD (entry, tensor, TENSOR_EXTERNAL_ENTRY)
        if (!strcmp(text_field(entry, ENTRY_KEY), key)) return text_field(entry, ENTRY_VALUE);
    return "";
}

/* -1 if it is malformed. */
static int64_t external_number(Proto tensor, const char *key, int64_t fallback) {
    const char *text = external_entry(tensor, key);
    char *end;
    int64_t value = strtoll(text, &end, 10);
    return !*text ? fallback : *end ? -1 : value;
}

static Proto external_bytes(TensorReader *reader, Proto tensor, const char *name, int64_t expected) {
    const char *location = external_entry(tensor, "location");
    MappedFile file = external_file(tensor.pool, reader, location);
    int64_t offset = external_number(tensor, "offset", 0), length = external_number(tensor, "length", expected);
    if (offset < 0 || length < 0 || length > (int64_t)file.size - offset)
        fail(tensor.pool, SNUG_INVALID, "tensor '%s': offset %lld and length %lld do not fit the %zu bytes of '%s'",
             name, (long long)offset, (long long)length, file.size, location);
    return (Proto){tensor.pool, file.data + offset, length};
}

/* ---- Constants ---- */

static int field_of_type(Dtype dtype) {
    static const int special[DTYPE_COUNT] = {[SNUG_F32] = TENSOR_FLOATS,
                                             [SNUG_F64] = TENSOR_DOUBLES,
                                             [SNUG_S64] = TENSOR_INT64S,
                                             [SNUG_U32] = TENSOR_UINT64S};
    return special[dtype] ? special[dtype] : TENSOR_INT32S;
}

/* The values as raw_data would hold them, from the field of their type. Each integer there holds one element's bits,
 * or those of two 4-bit elements. */
static Proto typed_bytes(Pool *keep, Proto tensor, Dtype dtype) {
    int number = field_of_type(dtype);
    if (number == TENSOR_FLOATS || number == TENSOR_DOUBLES)
        return fixed_fields((Proto){keep, tensor.data, tensor.size}, number);
    tensor.pool = pool_child(tensor.pool);
    size_t count, width = bytes_of(dtype, 1);
    const int64_t *values = integer_fields(tensor, number, &count);
    uint8_t *bytes = pool_alloc(keep, (int64_t)count, width);
    for (size_t i = 0; i < count; i++) memcpy(bytes + i * width, &values[i], width);
    pool_free(tensor.pool);
    return (Proto){keep, bytes, count * width};
}

void read_onnx_constant(TensorReader *reader, Proto proto, ModelTensor *constant) {
    snug_tensor *tensor = &constant->tensor;
    tensor->constant = true;
    tensor->dtype = tensor_dtype(proto.pool, integer_field(proto, TENSOR_ELEMENT), tensor->name);
    tensor->rank = 0;
    size_t rank;
    const int64_t *extents = integer_fields(proto, TENSOR_EXTENTS, &rank);
    for (size_t axis = 0; axis < rank; axis++) add_axis(proto.pool, tensor, extents[axis]);
    int64_t expected = constant_bytes(proto.pool, tensor);

    Proto bytes = field(proto, TENSOR_RAW);
    if (integer_field(proto, TENSOR_IS_EXTERNAL))
        bytes = external_bytes(reader, proto, tensor->name, expected);
    else if (!bytes.size)
        bytes = typed_bytes(reader->model->pool, proto, tensor->dtype);
    if ((int64_t)bytes.size != expected)
        fail(proto.pool, SNUG_INVALID, "tensor '%s' has %zu bytes of data, but its shape and type need %lld",
             tensor->name, bytes.size, (long long)expected);
    constant->data = bytes.size ? bytes.data : (const void *)"";
}
