#include "base/text.h"

#include <stdlib.h>

static void discard_text(void *object) {
    Text *text = object;
    if (text->stream) fclose(text->stream);
    free(text->text);
}

/* The stream of open_memstream would not show that it ran out of memory. */
static ssize_t append_text(void *object, const char *bytes, size_t count) {
    Text *text = object;
    if (count > text->capacity - text->size) {
        char *larger = realloc(text->text, 2 * (text->size + count));
        if (!larger) return 0;
        text->text = larger;
        text->capacity = 2 * (text->size + count);
    }
    memcpy(text->text + text->size, bytes, count);
    text->size += count;
    return (ssize_t)count;
}

Text *begin_text(Pool *pool) {
    Text *text = NEW(pool, Text, 1);
    pool_defer(pool, discard_text, text);
    text->stream = fopencookie(text, "w", (cookie_io_functions_t){.write = append_text});
    if (!text->stream) fail(pool, SNUG_NO_MEMORY, "out of memory");
    return text;
}

char *finish_text(Pool *pool, Text *text) {
    fputc('\0', text->stream);
    bool failed = ferror(text->stream);
    failed |= fclose(text->stream) != 0;
    text->stream = NULL;
    char *finished = text->text;
    if (failed) fail(pool, SNUG_NO_MEMORY, "out of memory");
    text->text = NULL;
    return finished;
}
