#include "base/pool.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <sanitizer/asan_interface.h>

enum { FIRST_CHUNK_BYTES = 2 << 10, CHUNK_BYTES = 32 << 10, LARGE_CHUNK_BYTES = 1 << 20, LARGE_POOL_BYTES = 16 << 20 };
enum { ALIGNMENT = _Alignof(max_align_t) };

#ifdef IS_SANITIZED
enum { RED_ZONE = ALIGNMENT };
#else
enum { RED_ZONE = 0 };
#endif

typedef struct Chunk {
    struct Chunk *next;
    max_align_t bytes[];
} Chunk;

typedef struct Deferred {
    struct Deferred *next;
    void (*release)(void *);
    void *object;
} Deferred;

struct Pool {
    Chunk *chunks;
    char *spare;
    size_t spare_bytes, carved_bytes; /* the second counts all chunks that allocations share */
    Deferred *deferred;
    Deferred *in_parent;
    Pool *root; /* holds the fields below */
    jmp_buf unwind;
    snug_error *error;
    snug_status status;
    const char *place;
};

Pool *pool_create(snug_error *error) {
    Pool *pool = calloc(1, sizeof *pool);
    if (pool) pool->root = pool;
    if (!pool) report(error, SNUG_NO_MEMORY, "out of memory");
    return pool;
}

void pool_free(Pool *pool) {
    if (!pool) return;
    if (pool->in_parent) pool->in_parent->object = NULL;
    for (Deferred *d = pool->deferred; d; d = d->next) d->release(d->object);
    for (Chunk *chunk = pool->chunks, *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
    free(pool);
}

static void release_child(void *child) { pool_free(child); }

Pool *pool_child(Pool *parent) {
    pool_defer(parent, release_child, NULL);
    Pool *child = pool_create(NULL);
    if (!child) fail(parent, SNUG_NO_MEMORY, "out of memory");
    child->root = parent->root;
    child->in_parent = parent->deferred;
    child->in_parent->object = child;
    return child;
}

void pool_detach(Pool *child) {
    child->in_parent->object = NULL;
    child->in_parent = NULL;
    child->root = child;
}

jmp_buf *on_failure(Pool *pool, snug_error *error) {
    pool->root->error = error;
    pool->root->place = NULL;
    return &pool->root->unwind;
}

snug_status pool_status(const Pool *pool) { return pool->root->status; }

snug_status pool_abandon(Pool *pool) {
    snug_status status = pool_status(pool);
    pool_free(pool);
    return status;
}

bool try_in_own_pool(void (*action)(Pool *pool, void *object), void *object, snug_error *error) {
    Pool *pool = pool_create(error);
    if (!pool) return false;
    if (setjmp(*on_failure(pool, error))) return !pool_abandon(pool);
    action(pool, object);
    pool_free(pool);
    return true;
}

const char *set_place(Pool *pool, const char *place) {
    const char *before = pool->root->place;
    pool->root->place = place;
    return before;
}

__attribute__((format(printf, 3, 0))) static void write_message(snug_error *error, const char *place,
                                                                const char *format, va_list args) {
    if (!error) return;
    int at = place ? snprintf(error->message, sizeof error->message, "%.500s: ", place) : 0;
    vsnprintf(error->message + at, sizeof error->message - at, format, args);
}

void fail(Pool *pool, snug_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    write_message(pool->root->error, pool->root->place, format, args);
    va_end(args);
    pool->root->status = status;
    longjmp(pool->root->unwind, 1);
}

snug_status report(snug_error *error, snug_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    write_message(error, NULL, format, args);
    va_end(args);
    return status;
}

static void *add_chunk(Pool *pool, size_t bytes) {
    Chunk *chunk = calloc(1, sizeof *chunk + bytes);
    if (!chunk) return NULL;
    chunk->next = pool->chunks;
    pool->chunks = chunk;
    return chunk->bytes;
}

/* A large pool asks for its pages in one call, which is quicker than a fault for each. */
static bool renew_spare(Pool *pool, size_t wanted) {
    enum { PAGE = 4096 };
    size_t size = pool->carved_bytes >= LARGE_POOL_BYTES       ? LARGE_CHUNK_BYTES
                  : pool->chunks || wanted > FIRST_CHUNK_BYTES ? CHUNK_BYTES
                                                               : FIRST_CHUNK_BYTES;
    char *fresh = add_chunk(pool, size);
    if (!fresh) return false;
    if (size == LARGE_CHUNK_BYTES) madvise(fresh - (uintptr_t)fresh % PAGE, size, MADV_POPULATE_WRITE);
    ASAN_POISON_MEMORY_REGION(fresh, size);
    pool->spare = fresh;
    pool->spare_bytes = size;
    pool->carved_bytes += size;
    return true;
}

/* The gaps between allocations stay poisoned, so that ASan sees an overrun as it would with malloc. */
static void *try_alloc(Pool *pool, size_t bytes) {
    if (bytes > CHUNK_BYTES / 4) return add_chunk(pool, bytes);
    size_t taken = round_up(max64((int64_t)bytes, 1), ALIGNMENT) + RED_ZONE;
    if (taken > pool->spare_bytes && !renew_spare(pool, taken)) return NULL;
    void *memory = pool->spare;
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    pool->spare += taken;
    pool->spare_bytes -= taken;
    return memory;
}

void *pool_alloc(Pool *pool, int64_t count, size_t size) {
    int64_t bytes = checked_mul(pool, count, (int64_t)size);
    void *memory = bytes >= 0 ? try_alloc(pool, bytes) : NULL;
    if (!memory) fail(pool, SNUG_NO_MEMORY, "out of memory: %lld bytes wanted", (long long)bytes);
    return memory;
}

void *pool_copy(Pool *pool, const void *data, int64_t count, size_t size) {
    void *copy = pool_alloc(pool, count, size);
    return count ? memcpy(copy, data, count * size) : copy;
}

char *pool_text(Pool *pool, const char *text) { return pool_copy(pool, text, (int64_t)strlen(text) + 1, 1); }

char *pool_printf(Pool *pool, const char *format, ...) {
    char brief[256];
    va_list args;
    va_start(args, format);
    int64_t size = (int64_t)vsnprintf(brief, sizeof brief, format, args) + 1;
    va_end(args);
    if (size > 0 && size <= (int64_t)sizeof brief) return pool_copy(pool, brief, size, 1);
    char *text = NEW(pool, char, max64(size, 1));
    va_start(args, format);
    vsnprintf(text, size, format, args);
    va_end(args);
    return text;
}

void pool_defer(Pool *pool, void (*release)(void *), void *object) {
    Deferred *deferred = try_alloc(pool, sizeof *deferred);
    if (!deferred) {
        release(object);
        fail(pool, SNUG_NO_MEMORY, "out of memory");
    }
    *deferred = (Deferred){pool->deferred, release, object};
    pool->deferred = deferred;
}

/* The capacity is the count rounded up to a power of two, so it needs no field. */
void *pool_make_room(Pool *pool, void *array, int64_t count, size_t size) {
    if (count & (count - 1)) return array;
    void *larger = pool_alloc(pool, max64(1, 2 * count), size);
    return count ? memcpy(larger, array, count * size) : larger;
}

int64_t checked_add(Pool *pool, int64_t a, int64_t b) {
    int64_t sum;
    if (__builtin_add_overflow(a, b, &sum)) fail(pool, SNUG_INVALID, "a size overflows 64 bits");
    return sum;
}

int64_t checked_mul(Pool *pool, int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product)) fail(pool, SNUG_INVALID, "a size overflows 64 bits");
    return product;
}
