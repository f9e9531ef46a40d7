#include "formats/protobuf.h"

#include <pb_decode.h>
#include <pb_encode.h>

static void check(Pool *pool, const pb_istream_t *stream, bool ok) {
    if (!ok) fail(pool, SNUG_INVALID, "the file is truncated or is not an ONNX model (%s)", PB_GET_ERROR(stream));
}

static void skip_to(Proto *bytes, const pb_istream_t *stream) {
    bytes->data += bytes->size - stream->bytes_left;
    bytes->size = stream->bytes_left;
}

static int64_t next_integer(Proto *rest) {
    pb_istream_t stream = pb_istream_from_buffer(rest->data, rest->size);
    uint64_t value = 0;
    check(rest->pool, &stream, pb_decode_varint(&stream, &value));
    skip_to(rest, &stream);
    return (int64_t)value;
}

bool next_field(Proto *rest, int number, Proto *value) {
    while (rest->size) {
        pb_istream_t stream = pb_istream_from_buffer(rest->data, rest->size);
        pb_wire_type_t type;
        uint32_t found;
        bool at_end;
        check(rest->pool, &stream, pb_decode_tag(&stream, &type, &found, &at_end) && found);
        skip_to(rest, &stream);
        *value = *rest;
        check(rest->pool, &stream, pb_skip_field(&stream, type));
        skip_to(rest, &stream);
        value->size -= rest->size;
        if (type == PB_WT_STRING) next_integer(value); /* its length */
        if (found == (uint32_t)number) return true;
    }
    return false;
}

Proto field(Proto message, int number) {
    Proto last = {message.pool};
    EACH_FIELD (value, message, number) last = value;
    return last;
}

int64_t integer_field(Proto message, int number) {
    Proto value = field(message, number);
    return value.data ? next_integer(&value) : 0;
}

const char *proto_text(Proto value) {
    return value.size ? memcpy(NEW(value.pool, char, value.size + 1), value.data, value.size) : "";
}

const char *text_field(Proto message, int number) { return proto_text(field(message, number)); }

Proto fixed_fields(Proto message, int number) {
    Proto last = field(message, number);
    size_t size = 0, at = 0;
    EACH_FIELD (piece, message, number) size += piece.size;
    if (size == last.size) return last;
    uint8_t *joined = NEW(message.pool, uint8_t, size);
    EACH_FIELD (piece, message, number) {
        memcpy(joined + at, piece.data, piece.size);
        at += piece.size;
    }
    return (Proto){message.pool, joined, size};
}

int64_t *integer_fields(Proto message, int number, size_t *count) {
    Proto encoded = fixed_fields(message, number);
    *count = 0;
    for (Proto rest = encoded; rest.size; ++*count) next_integer(&rest);
    int64_t *values = NEW(message.pool, int64_t, *count);
    for (size_t i = 0; i < *count; i++) values[i] = next_integer(&encoded);
    return values;
}

static bool append_bytes(pb_ostream_t *stream, const pb_byte_t *bytes, size_t count) {
    Proto *message = stream->state;
    uint8_t *data = (uint8_t *)message->data;
    for (size_t i = 0; i < count; i++) APPEND(message->pool, data, message->size, bytes[i]);
    message->data = data;
    return true;
}

static pb_ostream_t start_field(Proto *message, pb_wire_type_t type, int number) {
    pb_ostream_t stream = {append_bytes, message, SIZE_MAX};
    pb_encode_tag(&stream, type, number);
    return stream;
}

void put_integer(Proto *message, int number, int64_t value) {
    pb_ostream_t stream = start_field(message, PB_WT_VARINT, number);
    pb_encode_varint(&stream, value);
}

void put_bytes(Proto *message, int number, const void *data, size_t size) {
    pb_ostream_t stream = start_field(message, PB_WT_STRING, number);
    pb_encode_string(&stream, data, size);
}

void put_text(Proto *message, int number, const char *text) {
    if (text) put_bytes(message, number, text, strlen(text));
}

void put_message(Proto *message, int number, Proto part) { put_bytes(message, number, part.data, part.size); }
