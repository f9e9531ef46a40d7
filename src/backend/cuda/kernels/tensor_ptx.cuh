/* The instructions of the tensor cores, and the copies that feed them. Expects the macros COLUMNS, MMA_TYPES and
 * SUM_REGISTER, and WGMMA_TYPES with WGMMA_FLAGS where the GPU has wgmma. A product that is IN_BF16 ignores those
 * types. */
#pragma once

INLINE char *shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

INLINE uint32 shared_address(const char *place) { return __cvta_generic_to_shared(place); }

/* Stores zeros, and reads nothing, unless `is_real`. */
template <int BYTES> INLINE void start_copy(char *to, const void *from, bool is_real) {
    uint32 target = shared_address(to), size = is_real ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(from), "r"(size) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(from), "r"(size), "n"(BYTES)
                     : "memory");
}

INLINE void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LEFT> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }

#ifndef WGMMA_TYPES

/* Four matrices of 8 rows of 16 bytes. Lane i names row i % 8 of matrix i / 8. */
template <bool TRANSPOSES> INLINE void load_matrices(uint32 (&to)[4], const char *row) {
#define LOAD_MATRICES(suffix)                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
                 : "r"(shared_address(row))                                                   \
                 : "memory")
    if constexpr (TRANSPOSES)
        LOAD_MATRICES(".trans");
    else
        LOAD_MATRICES("");
}

/* A warp's 16 rows by 8 columns, over 32 bytes of depth. */
template <bool IN_BF16, class Sum> INLINE void warp_multiply(Sum *sums, const uint32 (&a)[4], const uint32 *b) {
#define MMA(types)                                                                                        \
    asm("mma.sync.aligned.m16n8" types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : SUM_REGISTER(sums[0]), SUM_REGISTER(sums[1]), SUM_REGISTER(sums[2]), SUM_REGISTER(sums[3])      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (IN_BF16)
        MMA("k16.row.col.f32.bf16.bf16.f32");
    else
        MMA(MMA_TYPES);
}

#else

#define SUMS_4(i) SUM_REGISTER(sums[i]), SUM_REGISTER(sums[i + 1]), SUM_REGISTER(sums[i + 2]), SUM_REGISTER(sums[i + 3])
#define SUMS_FOR_32(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_FOR_64(i) SUMS_FOR_32(i), SUMS_FOR_32(i + 16)
#define SUMS_FOR_128(i) SUMS_FOR_64(i), SUMS_FOR_64(i + 32)
#define SUMS_FOR_256(i) SUMS_FOR_128(i), SUMS_FOR_128(i + 64)

#define TEN(n) ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define NAMES_TO_9 "%3,%4,%5,%6,%7,%8,%9"
#define NAMES_FOR_32 NAMES_TO_9 ",%10,%11,%12,%13,%14,%15,%16,%17,%18"
#define NAMES_FOR_64 NAMES_TO_9 TEN(1) TEN(2) ",%30,%31,%32,%33,%34"
#define NAMES_FOR_128 NAMES_TO_9 TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) ",%60,%61,%62,%63,%64,%65,%66"
#define NAMES_FOR_256 \
    NAMES_TO_9 TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) TEN(12) ",%130"

#define WGMMA_FOR(n, types, flags)                                                                        \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n types \
                 " {" NAMES_FOR_##n "}, %0, %1, adds" flags "; }"                                         \
                 : "+l"(a), "+l"(b), "+r"(adds), SUMS_FOR_##n(0))
#define WGMMA(columns, types, flags) WGMMA_FOR(columns, types, flags)

/* Starts four warps' 64 rows by all columns, over 32 bytes of depth. `a` and `b` are descriptors. */
template <bool IN_BF16, class Sum> INLINE void start_product(Sum (&sums)[COLUMNS / 2], uint64 a, uint64 b, int adds) {
    if constexpr (IN_BF16)
        WGMMA(COLUMNS, "k16.f32.bf16.bf16", ", 1, 1, 0, 0");
    else
        WGMMA(COLUMNS, WGMMA_TYPES, WGMMA_FLAGS);
}

/* Makes a thread's stores to shared memory visible to wgmma. */
INLINE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void group_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LEFT, class Sum> INLINE void await_products(Sum (&sums)[COLUMNS / 2]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
    UNROLL for (int i = 0; i < COLUMNS / 2 && !LEFT; i++) asm volatile("" : SUM_REGISTER(sums[i])::"memory");
}

#endif
