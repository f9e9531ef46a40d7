/* cmocka, and a pool for each test. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* the pool has one too; tests use fail_msg */
#undef fail_msg
#define fail_msg(...) (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__), __builtin_unreachable())

#include "base/pool.h"

/* How many of a test's seeds to try: sanitizers make each ten times as slow. */
#ifdef IS_SANITIZED
#define SEEDS(count) ((count) / 5)
#else
#define SEEDS(count) (count)
#endif

static snug_error pool_error __attribute__((unused));

static inline int create_test_pool(void **state) { return (*state = pool_create(NULL)) ? 0 : -1; }

static inline int free_test_pool(void **state) {
    pool_free(*state);
    return 0;
}

/* Lists a test that starts with USE_POOL. */
#define POOL_TEST(test) cmocka_unit_test_setup_teardown(test, create_test_pool, free_test_pool)

/* Declares `pool`, whose failure fails the test with its message. */
#define USE_POOL         \
    Pool *pool = *state; \
    FAIL_WITH_POOL

#define FAIL_WITH_POOL \
    if (setjmp(*on_failure(pool, &pool_error))) fail_msg("%s", pool_error.message)

#define assert_contains(text, part) \
    if (!strstr(text, part)) fail_msg("\"%s\" is not in \"%s\"", part, text)

/* The statement must fail through `pool` with a message that contains `part`. */
#define assert_fails(statement, part)                  \
    do {                                               \
        if (!setjmp(*on_failure(pool, &pool_error))) { \
            statement;                                 \
            fail_msg("%s did not fail", #statement);   \
        }                                              \
        assert_contains(pool_error.message, part);     \
        FAIL_WITH_POOL;                                \
    } while (0)

/* For a public call that was given &pool_error. */
#define assert_ok(call) \
    if ((call) != SNUG_OK) fail_msg("%s", pool_error.message)
