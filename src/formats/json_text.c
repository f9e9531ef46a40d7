#include "formats/json_text.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "formats/json.h"

static bool starts_with(MappedFile file, const char *prefix) {
    return file.size >= strlen(prefix) && !memcmp(file.data, prefix, strlen(prefix));
}

static bool is_utf16(MappedFile file) { return starts_with(file, "\xff\xfe") || starts_with(file, "\xfe\xff"); }

bool looks_like_json(MappedFile file) {
    static const char starts[] = "{[/#`"; /* a comment or a fence gets the parser's message */
    file = without_byte_order_mark(file);
    size_t at = 0;
    while (at < file.size && file.data[at] && strchr(" \t\r\n", file.data[at])) at++;
    return is_utf16(file) || (at < file.size && file.data[at] && strchr(starts, file.data[at]));
}

/* If memory is short, it is false and errno is ENOMEM. */
static bool is_utf8(const char *text, size_t size) {
    while (size && (uint8_t)text[size - 1] < 0x80) size--;
    if (!size) return true;
    json_t *string = json_stringn(text, size);
    json_decref(string);
    return string != NULL;
}

const char *as_utf8(Pool *pool, const char *text) {
    errno = 0;
    if (is_utf8(text, strlen(text))) return text;
    if (errno == ENOMEM) fail(pool, SNUG_NO_MEMORY, "out of memory");
    char *converted = NEW(pool, char, 2 * strlen(text) + 1), *out = converted;
    for (const uint8_t *in = (const uint8_t *)text; *in; in++) {
        if (*in >= 0x80) *out++ = (char)(0xc0 | *in >> 6);
        *out++ = (char)(*in >= 0x80 ? *in & 0xbf : *in);
    }
    return converted;
}

/* Hands jansson the text one token at a time, rewriting the tokens that it would reject.
 *
 * Its lexer doubles a buffer at a token's 16th, 32nd... byte, and drops that byte if there is no memory. So the feed
 * looks at errno after each byte of a long token, and lengthens a string whose closing quote would be that byte. */
enum { LEXER_BYTES = 16 };

static bool grows_lexer(int64_t count) { return count >= LEXER_BYTES && !(count & (count - 1)); }

typedef struct {
    const char *at, *end;
    const char *token_start, *token_end;
    bool keeps_columns; /* for an error message, and so lengthens nothing */
    bool is_quoted_word, is_string, is_latin1;
    const char *outlined; /* the start of the file, if items are left out */
    int64_t depth;
} Feed;

static const char *string_end(const char *at, const char *end) {
    for (at++; at < end && *at != '"'; at++) at += *at == '\\' && at + 1 < end;
    return at + (at < end);
}

static const char *word_end(const char *at, const char *end) {
    static const bool ends_word[256] = {[0] = 1,   [' '] = 1, ['\t'] = 1, ['\r'] = 1, ['\n'] = 1, [','] = 1,
                                        [':'] = 1, ['['] = 1, [']'] = 1,  ['{'] = 1,  ['}'] = 1,  ['"'] = 1};
    while (at < end && !ends_word[(uint8_t)*at]) at++;
    return at;
}

static bool is_unreadable_number(const char *word, size_t size) {
    enum { SAFE_DIGITS = 18 };
    char text[64];
    if (size >= sizeof text || (size <= SAFE_DIGITS && isdigit((uint8_t)word[size - 1]))) return false;
    memcpy(text, word, size);
    text[size] = 0;
    const char *digits = text + (*text == '-');
    if (!strcasecmp(digits, "inf") || !strcasecmp(digits, "infinity") || !strcasecmp(digits, "nan")) return true;
    char *rest;
    long long value = strtoll(text, &rest, 10);
    bool overflows = value && errno == ERANGE && !*rest;
    errno = 0;
    return overflows;
}

static int depth_change(char c) { return (c == '{' || c == '[') - (c == '}' || c == ']'); }

static const char *object_end(const char *at, const char *end) {
    for (int64_t depth = 0; at < end; at = *at == '"' ? string_end(at, end) : at + 1)
        if (!(depth += depth_change(*at))) return at + 1;
    return end;
}

enum { ITEM_DEPTH = 2, LONGEST_STUB = 32 };

static int write_stub(Feed *feed, char *out) {
    const char *item = feed->at;
    feed->at = feed->token_end = object_end(item, feed->end);
    return snprintf(out, LONGEST_STUB, "{\"at\":%td}", item - feed->outlined);
}

static void start_token(Feed *feed) {
    const char *at = feed->token_start = feed->at;
    feed->depth += depth_change(*at);
    feed->is_string = *at == '"';
    feed->token_end = feed->is_string ? string_end(at, feed->end) : word_end(at, feed->end);
    feed->is_quoted_word = !feed->is_string && feed->token_end > at && is_unreadable_number(at, feed->token_end - at);
    feed->is_latin1 = feed->is_string && !is_utf8(at, feed->token_end - at);
    if (feed->token_end == at) feed->token_end++;
}

static bool needs_escape(const Feed *feed, const char *at) {
    uint8_t byte = *at;
    /* The writer escapes line ends, so a raw one is a missing quote, which jansson should report. */
    if (!feed->is_string || byte == '\n') return false;
    if (byte >= 0x80) return feed->is_latin1;
    return byte < ' ' || (at == feed->token_start + 1 && byte != '\\' && !feed->keeps_columns &&
                          grows_lexer(feed->token_end - feed->token_start));
}

/* Whether the token that was just started can go to jansson as it is, in one piece. */
static bool is_plain(const Feed *feed) {
    if (feed->is_quoted_word || feed->token_end - feed->at >= LEXER_BYTES) return false;
    for (const char *at = feed->at; feed->is_string && at < feed->token_end; at++)
        if ((int8_t)*at < ' ') return false;
    return true;
}

static size_t feed_text(void *buffer, size_t room, void *context) {
    Feed *feed = context;
    char *out = buffer;
    if (errno == ENOMEM) return -1;
    errno = 0;
    while (feed->at < feed->end && out + LONGEST_STUB <= (char *)buffer + room) {
        if (feed->at == feed->token_end) {
            if (feed->outlined && feed->depth == ITEM_DEPTH && *feed->at == '{') {
                out += write_stub(feed, out);
                continue;
            }
            start_token(feed);
            if (errno == ENOMEM) return -1;
            if (is_plain(feed)) {
                while (feed->at < feed->token_end) *out++ = *feed->at++;
                continue;
            }
            if (feed->is_quoted_word) *out++ = '"';
        }
        if (needs_escape(feed, feed->at))
            out += snprintf(out, sizeof "\\u0000", "\\u%04x", (uint8_t)*feed->at++);
        else
            *out++ = *feed->at++;
        if (feed->is_quoted_word && feed->at == feed->token_end) *out++ = '"';
        if (feed->token_end - feed->token_start >= LEXER_BYTES) break;
    }
    return out - (char *)buffer;
}

static json_t *load(Pool *pool, const char *text, const char *end, bool outlined, json_error_t *error) {
    Feed feed = {text, end, text, text, .keeps_columns = error, .outlined = outlined ? text : NULL};
    errno = 0;
    json_t *json = json_load_callback(feed_text, &feed, JSON_REJECT_DUPLICATES, error);
    if (!json && errno == ENOMEM) fail(pool, SNUG_NO_MEMORY, "out of memory");
    return json;
}

static const char *start_of(MappedFile file) { return (const char *)without_byte_order_mark(file).data; }
static const char *end_of(MappedFile file) { return (const char *)file.data + file.size; }

json_t *parse_lenient_json(Pool *pool, MappedFile file) {
    if (is_utf16(file)) fail(pool, SNUG_INVALID, "the file is UTF-16; save it as UTF-8");
    json_error_t error;
    json_t *json = load(pool, start_of(file), end_of(file), false, &error);
    if (!json) fail(pool, SNUG_INVALID, "line %d, column %d: %s", error.line, error.column, error.text);
    return own_json(pool, json);
}

/* Only a parse of the whole file can say where a fault is. */
static json_t *parse_part(Pool *pool, MappedFile file, const char *text, const char *end, bool outlined) {
    json_t *json = load(pool, text, end, outlined, NULL);
    if (!json) parse_lenient_json(pool, file);
    return own_json(pool, json);
}

bool has_more_items(MappedFile file, int64_t most) {
    enum { RESIDENT_BYTES = 16 << 20 };
    int64_t count = 0, depth = 0;
    const char *at = start_of(file), *end = end_of(file);
    while (at < end && count <= most) {
        if (at > start_of(file)) release_pages(&file);
        for (const char *pause = at + min64(RESIDENT_BYTES, end - at); at < pause;
             at = *at == '"' ? string_end(at, end) : at + 1) {
            count += depth == ITEM_DEPTH && *at == '{';
            depth += depth_change(*at);
        }
    }
    return count > most;
}

json_t *parse_json_outline(Pool *pool, MappedFile file) {
    return parse_part(pool, file, start_of(file), end_of(file), true);
}

const json_t *parse_json_item(Pool *pool, MappedFile file, const json_t *stub) {
    if (!json_is_object(stub)) return stub;
    const char *item = start_of(file) + json_integer_value(json_object_get(stub, "at"));
    return parse_part(pool, file, item, object_end(item, end_of(file)), false);
}
