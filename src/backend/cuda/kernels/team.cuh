/* A block of THREADS is cut into teams of LANES, whose members are neighbours if ADJACENT. All are powers of two. */
#pragma once

constexpr int WARP = 32, TEAMS = THREADS / LANES, SPACING = ADJACENT ? 1 : TEAMS;

INLINE int own_lane() { return threadIdx.x / SPACING % LANES; }
INLINE Index own_team() { return team_number(TEAMS, ADJACENT ? threadIdx.x / LANES : threadIdx.x % TEAMS); }

template <class T> INLINE T from_partner(T x, int distance) {
    uint32 words[sizeof x / 4];
    memcpy(words, &x, sizeof x);
    UNROLL for (uint32 &word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&x, words, sizeof x);
    return x;
}

/* Gives each lane the merge of its team's values, in a fixed order. All threads of the block have to call it. */
template <class T, class Merge> INLINE T across_team(T x, Merge merge) {
    constexpr int END = SPACING * LANES, STRIDE = SPACING > WARP ? SPACING : WARP;
    UNROLL for (int distance = SPACING; distance < least(END, WARP); distance *= 2) x =
        merge(x, from_partner(x, distance));
    if constexpr (END > STRIDE) {
        __shared__ T posted[THREADS];
        __syncthreads();
        posted[threadIdx.x] = x;
        __syncthreads();
        const T *first = posted + threadIdx.x / END * END + threadIdx.x % STRIDE;
        x = *first;
        UNROLL for (int at = STRIDE; at < END; at += STRIDE) x = merge(x, first[at]);
    }
    return x;
}
