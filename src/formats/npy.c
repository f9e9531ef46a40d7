#include "formats/npy.h"

#include <stdlib.h>

#include "formats/ports.h"

static const char magic[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof magic - 1, VERSION_BYTES = 2, DATA_ALIGNMENT = 64 };

/* The types that NumPy shares with snug. */
static const Encoding encodings[DTYPE_COUNT] = {
    [SNUG_F32] = {'f', 4}, [SNUG_F16] = {'f', 2}, [SNUG_S64] = {'i', 8},     [SNUG_S32] = {'i', 4},
    [SNUG_S8] = {'i', 1},  [SNUG_U8] = {'u', 1},  [SNUG_BOOLEAN] = {'b', 1}, [SNUG_F64] = {'f', 8},
    [SNUG_U32] = {'u', 4}, [SNUG_S16] = {'i', 2}, [SNUG_U16] = {'u', 2},
};

/* ---- Reading ---- */

/* An unsigned value beyond s64 saturates. */
static Number decode_number(Encoding encoding, const void *data, int64_t index, Dtype dtype) {
    uint64_t bits = 0;
    int unused = 64 - 8 * encoding.bytes;
    memcpy(&bits, (const char *)data + index * encoding.bytes, encoding.bytes);
    if (encoding.big_endian) bits = __builtin_bswap64(bits) >> unused;
    Dtype real = encoding.bytes == 2 ? SNUG_F16 : encoding.bytes == 4 ? SNUG_F32 : SNUG_F64;
    if (encoding.kind == 'f') return convert_number(dtype, real, load_number(real, &bits, 0));
    if (encoding.kind == 'u' && bits > INT64_MAX) bits = INT64_MAX;
    int64_t value = encoding.kind == 'i' ? (int64_t)(bits << unused) >> unused : (int64_t)bits;
    return convert_number(dtype, SNUG_S64, (Number){.i = value});
}

/* Takes the header, which is the text of a Python dictionary, off the front of the file. */
static const char *take_header(Pool *pool, MappedFile *file) {
    size_t at = MAGIC_BYTES + VERSION_BYTES;
    if (file->size < at + sizeof(uint32_t) || memcmp(file->data, magic, MAGIC_BYTES) != 0)
        fail(pool, SNUG_INVALID, "this is not a .npy file, such as numpy.save writes");
    Encoding size_field = {'u', file->data[MAGIC_BYTES] == 1 ? 2 : 4};
    size_t size = decode_number(size_field, file->data + at, 0, SNUG_S64).i;
    at += size_field.bytes;
    if (size > file->size - at) fail(pool, SNUG_INVALID, "the header is truncated");
    const char *header = memcpy(NEW(pool, char, size + 1), file->data + at, size);
    *file = (MappedFile){file->data + at + size, file->size - at - size};
    return header;
}

static const char *header_value(Pool *pool, const char *header, const char *key) {
    const char *at = strstr(header, key);
    if (!at) fail(pool, SNUG_INVALID, "the header has no '%s'", key);
    at += strlen(key);
    at += strspn(at, "'\" ");
    return at + strspn(at, ": ");
}

static Encoding parse_type(Pool *pool, const char *text) {
    char order = 0, kind = 0, bytes = 0;
    if (sscanf(text, "%*1['\"]%c%c%c", &order, &kind, &bytes) != 3 || !strchr("fiubV", kind) ||
        !strchr("1248", bytes) || text[4] != text[0])
        fail(pool, SNUG_UNSUPPORTED, "elements of type %.*s are not plain numbers", (int)strcspn(text, ",}"), text);
    return (Encoding){kind == 'f' && bytes == '1' ? 'V' : kind, bytes - '0', order == '>'};
}

static Shape parse_extents(Pool *pool, const char *text) {
    Shape shape = {0};
    if (*text++ != '(') fail(pool, SNUG_INVALID, "the header's shape is malformed");
    for (char *end; *(text += strspn(text, " ,L")) != ')'; text = end) {
        int64_t extent = strtoll(text, &end, 10);
        if (end == text || extent < 0) fail(pool, SNUG_INVALID, "the header's shape is malformed");
        if (shape.rank == MAX_RANK) fail(pool, SNUG_UNSUPPORTED, "the array has over %d axes", MAX_RANK);
        shape.dim[shape.rank++] = extent;
    }
    return shape;
}

Array read_npy(Pool *pool, const char *path) {
    const char *outer_place = set_place(pool, path);
    Array array = {path, .elements = map_file(pool, path)};
    const char *header = take_header(pool, &array.elements);
    array.encoding = parse_type(pool, header_value(pool, header, "descr"));
    array.shape = parse_extents(pool, header_value(pool, header, "shape"));
    bool fortran = *header_value(pool, header, "fortran_order") == 'T';
    int64_t stride = 1;
    array.strides.rank = array.shape.rank;
    for (int i = 0; i < array.shape.rank; i++) {
        int axis = fortran ? i : array.shape.rank - 1 - i;
        array.strides.dim[axis] = stride;
        stride = checked_mul(pool, stride, max64(array.shape.dim[axis], 1));
    }
    size_t bytes = checked_mul(pool, volume(&array.shape), array.encoding.bytes);
    if (array.elements.size < bytes)
        fail(pool, SNUG_INVALID, "the file is truncated: shape %s needs %zu bytes, and there are %zu",
             shape_text(pool, &array.shape), bytes, array.elements.size);
    array.elements.size = bytes;
    set_place(pool, outer_place);
    return array;
}

static bool has_layout_of(const Array *array, const snug_tensor *port) {
    Encoding has = array->encoding, wanted = encodings[port->dtype];
    for (int axis = 0; axis < port->rank; axis++)
        if (port->shape[axis] > 1 && port->strides[axis] != array->strides.dim[axis]) return false;
    return has.kind == wanted.kind && has.bytes == wanted.bytes && !has.big_endian &&
           (uintptr_t)array->elements.data % has.bytes == 0;
}

static Number array_element(const Array *array, const Shape *index, Dtype dtype) {
    const uint8_t *data = array->elements.data;
    int64_t at = offset_at(&(Tensor){.strides = array->strides.dim}, index);
    if (array->encoding.kind == 'V') return load_number(dtype, data + at * array->encoding.bytes, 0);
    return decode_number(array->encoding, data, at, dtype);
}

const void *array_for_port(Pool *pool, const Array *array, const snug_tensor *port) {
    Shape shape = port_shape(port);
    if (!same_shape(&shape, &array->shape))
        fail(pool, SNUG_INVALID, "%s has shape %s, but input '%s' has shape %s", array->path,
             shape_text(pool, &array->shape), port->name, shape_text(pool, &shape));
    if (array->encoding.kind == 'V' &&
        (encodings[port->dtype].kind || array->encoding.bytes != bytes_of(port->dtype, 1)))
        fail(pool, SNUG_INVALID, "%s holds bare bytes, which cannot be the %s of input '%s'", array->path,
             dtypes[port->dtype].name, port->name);
    if (has_layout_of(array, port)) return array->elements.data;
    void *data = port_buffer(pool, port);
    for (Cursor c = first_element(port); !c.done; next_element(&c))
        store_number(port->dtype, data, c.offset, array_element(array, &c.index, port->dtype));
    return data;
}

/* ---- Writing ---- */

static Dtype written_type(Dtype dtype) {
    if (encodings[dtype].kind) return dtype;
    return is_float(dtype) ? SNUG_F32 : dtype == SNUG_S4 ? SNUG_S8 : SNUG_U8;
}

static void write_header(Pool *pool, FILE *stream, const snug_tensor *port, Encoding encoding) {
    const char *extents = "";
    for (int axis = 0; axis < port->rank; axis++)
        extents = pool_printf(pool, "%s%lld, ", extents, (long long)port->shape[axis]);
    const char *header = pool_printf(pool, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (%s)}", encoding.kind,
                                     encoding.bytes, extents);
    int before = MAGIC_BYTES + VERSION_BYTES + sizeof(uint16_t);
    int size = (int)round_up(before + (int64_t)strlen(header) + 1, DATA_ALIGNMENT) - before;
    fprintf(stream, "%s%c%c%c%c%-*s\n", magic, 1, 0, size % 256, size / 256, size - 1, header);
}

void write_npy(Pool *pool, const char *path, const snug_tensor *port, const void *data) {
    Dtype dtype = written_type(port->dtype);
    NewFile *file = begin_file(pool, path);
    write_header(pool, file->stream, port, encodings[dtype]);
    for (Cursor c = first_element(port); !c.done; next_element(&c)) {
        int64_t element = 0;
        store_number(dtype, &element, 0, load_number(port->dtype, data, c.offset));
        fwrite_unlocked(&element, encodings[dtype].bytes, 1, file->stream);
    }
    finish_file(file);
}
