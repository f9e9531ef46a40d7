/* For a file that evaluates long polynomials on several vectors, which GCC interleaves only on request. It comes before
 * any function. The last option restates the build's, which some versions would otherwise forget. */
#pragma once

#if !defined(__clang__) && !defined(IS_SANITIZED)
#pragma GCC optimize("schedule-insns", "sched-pressure", "fp-contract=off")
#endif
