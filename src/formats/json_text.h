/* JSON as oneDNN really writes it. */
#pragma once

#include "base/file.h"
#include "base/json.h"

/* Parses a file into a tree that lasts as long as the pool. Beyond strict JSON it reads a byte-order mark, raw bytes in
 * strings, and numbers that jansson cannot hold (inf, nan, integers beyond int64), which become strings. */
json_t *parse_lenient_json(Pool *pool, MappedFile file);

/* The same, but each object in a member of the root is left as a stub, for parse_json_item. A large file that is read
 * item by item takes a fraction of the time and memory. */
json_t *parse_json_outline(Pool *pool, MappedFile file);
bool has_more_items(MappedFile file, int64_t most); /* keeps few of the mapped pages */
const json_t *parse_json_item(Pool *pool, MappedFile file, const json_t *stub);

/* The text in UTF-8: as it is if that is valid, and otherwise read as Latin-1. */
const char *as_utf8(Pool *pool, const char *text);
