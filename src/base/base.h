/* Small helpers that every layer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "snug.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t clamp64(int64_t x, int64_t lo, int64_t hi) { return min64(max64(x, lo), hi); }

/* The remainder with the sign of b, or 0 if b is. */
static inline int64_t modulo64(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest && (rest ^ b) < 0 ? rest + b : rest;
}

/* For any `a` and positive `b`. */
static inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
static inline int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0); }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t round_down(int64_t a, int64_t b) { return floor_div(a, b) * b; }

static inline int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

#define SWAP(a, b)                 \
    do {                           \
        __typeof__(a) kept_ = (a); \
        (a) = (b);                 \
        (b) = kept_;               \
    } while (0)
