/* Any product on the tensor cores, as an implicit GEMM: a block has ROWS by COLUMNS of the result, and its share of the
 * depth. Expects what write_contraction() writes, the Sides Left and Right, PRECISION, and a ring of SLOTS stages, of
 * which PENDING are still being multiplied when the next begins. */
#include "products.cuh"

constexpr int SLOT_BYTES = Tile<Left>::BYTES + Tile<Right>::BYTES, AHEAD = SLOTS - 1 - PENDING;
constexpr bool COPIES = Left::IS_COPIED || Right::IS_COPIED, FETCHES = !Left::IS_COPIED || !Right::IS_COPIED;
constexpr Index STAGES = ceil_div<Index>(DEPTH, Tile<Left>::STAGE_DEPTH);

INLINE char *left_tile(int slot) { return shared_memory() + slot * SLOT_BYTES; }
INLINE char *right_tile(int slot) { return left_tile(slot) + Tile<Left>::BYTES; }
INLINE int slot_after(int slot, int distance) { return slot + distance - (slot + distance >= SLOTS ? SLOTS : 0); }

struct Corner {
    Spot batch;
    Index row, column;
};

/* Blocks that run together share their rows. */
INLINE Corner own_corner() {
    constexpr uint32 ACROSS = ceil_div<Index>(Columns::COUNT, COLUMNS), DOWN = ceil_div<Index>(Rows::COUNT, ROWS);
    return {Batch::at(blockIdx.x / ACROSS / DOWN, origin()), Index(blockIdx.x / ACROSS % DOWN) * ROWS,
            Index(blockIdx.x % ACROSS) * COLUMNS};
}

/* Feeds the ring with a block's share of the depth. A stage is copied AHEAD stages early. Or else it is fetched into
 * registers two early, and put in its tiles one early. */
struct Feeder {
    const Arguments &arguments;
    Loader<Left> left;
    Loader<Right> right;
    Index first, count;

    INLINE void put(int slot, Portion portion) const {
        left.put(left_tile(slot), portion);
        right.put(right_tile(slot), portion);
    }

    INLINE void fetch(Index stage, Portion portion) {
        left.fetch(arguments, first + stage, portion);
        right.fetch(arguments, first + stage, portion);
    }

    /* The next stage is then ready, once all threads have come so far. */
    INLINE void publish() const {
        await_copies<AHEAD - 1>();
        if (COPIES) publish_stores();
    }

    INLINE void start() {
        if (!HAS_WEIGHTS) await_previous_kernel();
        UNROLL for (int stage = 0; stage < AHEAD && stage < count; stage++)
            right.copy(arguments, first + stage, right_tile(stage), ALL);
        if (HAS_WEIGHTS) await_previous_kernel();
        UNROLL for (int stage = 0; stage < AHEAD; stage++) {
            if (stage < count) left.copy(arguments, first + stage, left_tile(stage), ALL);
            group_copies();
        }
        if (count) fetch(0, ALL), put(0, ALL);
        if (!COPIES) publish_stores();
        if (count > 1) fetch(1, ALL);
        publish();
    }

    /* One of the STEPS of `stage`. Unless that IS_LATE, all the stages that it looks ahead to exist. */
    template <bool IS_LATE> INLINE void advance(Index stage, int slot, int step) {
        if (!IS_LATE || (FETCHES && stage + AHEAD < count)) {
            left.copy(arguments, first + stage + AHEAD, left_tile(slot_after(slot, AHEAD)), {step, STEPS});
            right.copy(arguments, first + stage + AHEAD, right_tile(slot_after(slot, AHEAD)), {step, STEPS});
        }
        if (!IS_LATE || stage + 1 < count) put(slot_after(slot, 1), {step, STEPS / 2});
        if (!COPIES && step == STEPS / 2) publish_stores(); /* before the loads, which it would wait for */
        if (!IS_LATE || stage + 2 < count) fetch(stage + 2, {step - STEPS / 2, STEPS / 2});
    }
};

template <bool IS_LATE> INLINE void sum_stages(Feeder &feeder, Index &stage, int &slot, Index end, Sums &totals) {
    Sums parts = {};
    Sums &sums = PRECISION == SPLIT ? parts : totals;
#pragma unroll 1
    for (; stage < end; stage++, slot = slot_after(slot, 1)) {
        __syncthreads();
        start_stage(sums, left_tile(slot), right_tile(slot),
                    [&](int step) { feeder.advance<IS_LATE>(stage, slot, step); });
        group_copies();
        feeder.publish();
        await_products<PENDING>(sums);
        UNROLL for (int i = 0; i < COLUMNS / 2 && PRECISION == SPLIT; i++) totals[i] += parts[i];
    }
}

INLINE void sum_depth(const Arguments &arguments, const Corner &corner, Sums &sums) {
    constexpr int REACH = !FETCHES || (COPIES && AHEAD > 2) ? AHEAD : 2;
    Index split = SPLITS > 1 ? blockIdx.y : 0, first = int64(split) * STAGES / SPLITS, stage = 0;
    Index count = int64(split + 1) * STAGES / SPLITS - first;
    Feeder feeder = {arguments, {corner.batch, corner.row}, {corner.batch, corner.column}, first, count};
    feeder.start();
    int slot = 0;
    sum_stages<false>(feeder, stage, slot, count - REACH, sums);
    sum_stages<true>(feeder, stage, slot, count, sums);
    await_products<0>(sums);
}

/* ---- The sums go through shared memory, so that threads can take them in the order of the result ---- */

/* Swizzled against bank conflicts: when it is written, and when it is read along either axis. */
INLINE uint32 swizzled(uint32 row, uint32 column) {
    return row * COLUMNS + (column ^ (row % 4 * 2 + row / 4 % 2) * 4 ^ column / 32 % 2 * 4);
}

INLINE Result *staged(uint32 index) { return (Result *)shared_memory() + index; }

template <int N> struct alignas(4 * N) Neighbours { Result at[N]; };

INLINE void stage_sums(const Sums &sums) {
    uint32 first = swizzled(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, threadIdx.x % 4 * 2);
    __syncthreads();
    UNROLL for (int i = 0; i < COLUMNS / 2; i += 2) {
        uint32 further = swizzled(i % 4 * 4, i / 4 * 8);
        *(Neighbours<2> *)(staged(first ^ further % 32) + further / 32 * 32) = {sums[i], sums[i + 1]};
    }
    __syncthreads();
}

struct Share {
    uint32 row, column;
    Point point;
    bool exists;
};

/* The i-th run that a thread finishes. */
INLINE Share own_share(const Corner &corner, int i) {
    constexpr int ACROSS = COLUMNS / WIDTH;
    uint32 run = threadIdx.x % THREADS + i * THREADS;
    uint32 row = STORES_DOWN ? run % ROWS : run / ACROSS, column = (STORES_DOWN ? run / ROWS : run % ACROSS) * WIDTH;
    Index own_row = corner.row + row, own_column = corner.column + column;
    Spot spot = Rows::at(least(own_row, Rows::COUNT - 1), corner.batch);
    spot = Columns::at(least<Index>(own_column, Columns::COUNT - WIDTH), spot);
    return {row, column, in_slab(spot.out, blockIdx.y), own_row < Rows::COUNT && own_column < Columns::COUNT};
}

INLINE void finish_share(const Arguments &arguments, const Share &share, const Operands &operands) {
    constexpr int N = least(WIDTH, 4);
    Result results[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i += N) {
        Neighbours<N> some = *(const Neighbours<N> *)staged(swizzled(share.row, share.column + i));
        UNROLL for (int e = 0; e < N; e++) results[i + e] = some.at[e];
    }
    if (share.exists) finish(arguments, share.point, operands, results);
}

KERNEL(THREADS, BLOCKS)(const Arguments arguments) {
    constexpr int SHARES = ROWS * COLUMNS / WIDTH / THREADS, TOGETHER = least(SHARES, 4);
    Corner corner = own_corner();
    Sums sums = {};
    sum_depth(arguments, corner, sums);
    stage_sums(sums);
#pragma unroll 1
    for (int first = 0; first < SHARES; first += TOGETHER) {
        Operands operands[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) operands[i] = fetch(arguments, own_share(corner, first + i).point);
        UNROLL for (int i = 0; i < TOGETHER; i++) finish_share(arguments, own_share(corner, first + i), operands[i]);
    }
}
