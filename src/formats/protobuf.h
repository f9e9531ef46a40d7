/* Reads Protocol Buffers fields where they lie, with nanopb's stream decoder. Nothing is copied and the bytes of a
 * field that nobody asks for are never touched, so a model's weights stay on disk until they are packed. */
#pragma once

#include "base/pool.h"

/* A message, or the value of a field as it is encoded. `data` is NULL for a field that is absent. */
typedef struct {
    Pool *pool; /* takes the strings and arrays that are read from it, and its failures */
    const uint8_t *data;
    size_t size;
} Proto;

/* Finds the next field of that number, and moves `rest` past it. */
bool next_field(Proto *rest, int number, Proto *value);

#define EACH_FIELD(value, message, number) \
    for (Proto value##_rest = (message), value; next_field(&value##_rest, number, &(value));)

/* Of a single field the last occurrence counts, and an absent one is 0 or "". */
Proto field(Proto message, int number);
int64_t integer_field(Proto message, int number);
const char *text_field(Proto message, int number);
const char *proto_text(Proto value);

/* Repeated numbers, packed or not. The fixed-width ones come as one run of little-endian bytes. */
Proto fixed_fields(Proto message, int number);
int64_t *integer_fields(Proto message, int number, size_t *count);

/* Writing appends to a message that starts as (Proto){pool}. */
void put_integer(Proto *message, int number, int64_t value);
void put_bytes(Proto *message, int number, const void *data, size_t size);
void put_text(Proto *message, int number, const char *text); /* nothing, if it is NULL */
void put_message(Proto *message, int number, Proto part);
