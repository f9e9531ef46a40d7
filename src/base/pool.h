/* A pool owns allocations and is where failures unwind to, so code that works from one needs no clean-up:
 *
 *     if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
 */
#pragma once

#include <setjmp.h>
#include <string.h>

#include "base/base.h"

typedef struct Pool Pool;

Pool *pool_create(snug_error *error); /* NULL, with a message, if memory is short */
void pool_free(Pool *pool);

/* A pool that fails through `parent` and is freed with it at the latest: for work whose memory should go early. */
Pool *pool_child(Pool *parent);
void pool_detach(Pool *child); /* it then outlives its parent, and must not fail any more */

jmp_buf *on_failure(Pool *pool, snug_error *error);
snug_status pool_status(const Pool *pool); /* of the last failure */
snug_status pool_abandon(Pool *pool);      /* frees the pool and returns that status */

/* Whether `action` did not fail, in a pool that is freed afterwards: for work whose failure is not its caller's. */
bool try_in_own_pool(void (*action)(Pool *pool, void *object), void *object, snug_error *error);

/* Failure messages start with `place` (a file or an op; NULL for none). Returns the place that was set before. */
const char *set_place(Pool *pool, const char *place);

_Noreturn void fail(Pool *pool, snug_status status, const char *format, ...) PRINTF(3);

/* Reports a failure where there is no pool, and returns `status`. */
snug_status report(snug_error *error, snug_status status, const char *format, ...) PRINTF(3);

void *pool_alloc(Pool *pool, int64_t count, size_t size); /* zeroed */
void *pool_copy(Pool *pool, const void *data, int64_t count, size_t size);
char *pool_text(Pool *pool, const char *text);
char *pool_printf(Pool *pool, const char *format, ...) PRINTF(2);

/* Calls `release(object)` when the pool is freed, last in first out; or at once, if this call fails. */
void pool_defer(Pool *pool, void (*release)(void *), void *object);

#define NEW(pool, type, count) ((type *)pool_alloc(pool, count, sizeof(type)))

/* Appends to an array that starts as NULL with `count` 0, and that only APPEND has grown. */
#define APPEND(pool, array, count, ...)                                                    \
    ((array) = pool_make_room(pool, (void *)(array), count, sizeof(__typeof__(*(array)))), \
     (array)[count] = (__VA_ARGS__), (void)(count)++)

void *pool_make_room(Pool *pool, void *array, int64_t count, size_t size);

/* Size arithmetic that fails on overflow. */
int64_t checked_add(Pool *pool, int64_t a, int64_t b);
int64_t checked_mul(Pool *pool, int64_t a, int64_t b);
