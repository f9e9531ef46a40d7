/* The floating-point state and the locale belong to the caller's thread. snug works in its own, and puts those back. */
#pragma once

#include <fenv.h>
#include <locale.h>

#include "base/base.h"

/* own_floats() rounds to nearest, masks every trap, and returns the state before. Flushing makes subnormal operands and
 * results zero. */
#ifdef __x86_64__
typedef unsigned FloatState; /* MXCSR alone: fenv.h would spend a small graph's whole run on the unused x87 */

static inline FloatState own_floats(bool flushes) {
    enum { MASK_TRAPS = 0x1f80, FLUSH_RESULTS = 0x8000, FLUSH_OPERANDS = 0x40 };
    FloatState before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(MASK_TRAPS | (flushes ? FLUSH_RESULTS | FLUSH_OPERANDS : 0));
    return before;
}

static inline void restore_floats(const FloatState *before) { __builtin_ia32_ldmxcsr(*before); }
#else
typedef fenv_t FloatState;

static inline FloatState own_floats(bool flushes) {
    enum { FLUSH_TO_ZERO = 1 << 24 };
    FloatState before;
    fegetenv(&before);
    fesetenv(FE_DFL_ENV);
    if (flushes) __builtin_aarch64_set_fpcr(FLUSH_TO_ZERO);
    return before;
}

static inline void restore_floats(const FloatState *before) { fesetenv(before); }
#endif

typedef struct {
    FloatState floats;
    locale_t locale;
} HostState;

/* glibc allocates nothing for the C locale. */
static inline HostState leave_host(void) {
    return (HostState){own_floats(false), uselocale(newlocale(LC_ALL_MASK, "C", NULL))};
}

static inline void return_to_host(const HostState *before) {
    freelocale(uselocale(before->locale));
    restore_floats(&before->floats);
}

/* Opens a public call that computes with floats or reads or writes text. It holds until the call returns. */
#define AS_GUEST __attribute__((cleanup(return_to_host), unused)) const HostState host_state_ = leave_host()
