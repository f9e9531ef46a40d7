/* Chooses among chains: a shortest path whose nodes are the gaps between steps, over the edges that fit in memory. */
#include <math.h>

#include "passes/memory/planner.h"

typedef struct {
    double seconds;
    const Chain *by;
} Arrival;

static int count_steps(const Chains *all) { return all->count ? all->chains[all->count - 1].end : 0; }

static double find_path(const Chains *all, int64_t bytes, Arrival *arrivals) {
    for (int gap = 1; gap <= count_steps(all); gap++) arrivals[gap].seconds = INFINITY;
    for (int i = 0; i < all->count; i++) {
        const Chain *chain = &all->chains[i];
        double seconds = arrivals[chain->first].seconds + chain->seconds;
        if (chain->bytes <= bytes && seconds < arrivals[chain->end].seconds)
            arrivals[chain->end] = (Arrival){seconds, chain};
    }
    return arrivals[count_steps(all)].seconds;
}

Chains fastest_cover(Pool *pool, const Chains *all, int64_t bytes) {
    Arrival *arrivals = NEW(pool, Arrival, count_steps(all) + 1);
    find_path(all, bytes, arrivals);
    Chains cover = {0};
    for (int gap = count_steps(all); gap > 0; gap = arrivals[gap].by->first) cover.count++;
    cover.chains = NEW(pool, Chain, cover.count);
    for (int gap = count_steps(all), i = cover.count; gap > 0; gap = arrivals[gap].by->first)
        cover.chains[--i] = *arrivals[gap].by;
    return cover;
}

int64_t least_bytes(Pool *pool, const Chains *all, double seconds) {
    enum { PRECISION = 256 };
    Arrival *arrivals = NEW(pool, Arrival, count_steps(all) + 1);
    int64_t too_few = -1, enough = peak_bytes(all);
    while (enough - too_few > 1 + enough / PRECISION) {
        int64_t bytes = too_few + (enough - too_few) / 2;
        double needed = find_path(all, bytes, arrivals);
        *(needed <= seconds && needed < INFINITY ? &enough : &too_few) = bytes;
    }
    return enough;
}

double total_seconds(const Chains *cover) {
    double seconds = 0;
    for (int i = 0; i < cover->count; i++) seconds += cover->chains[i].seconds;
    return seconds;
}

int64_t peak_bytes(const Chains *cover) {
    int64_t bytes = 0;
    for (int i = 0; i < cover->count; i++) bytes = max64(bytes, cover->chains[i].bytes);
    return bytes;
}
