/* Brings one operand of a product into shared memory, a stage of 128 bytes of depth at a time.
 *
 * A tile consists of rows of 128 bytes, whose 16-byte parts are swizzled. A row holds the depth of one line, or, if the
 * tile is transposed, 64 lines at one depth. A Side says how its operand is best read:
 *
 *     PATH       what neighbouring threads take
 *     UNIT       the elements of a thread's piece; they lie STEP apart if IS_REGULAR, and are one access if AT_ONCE
 *     IS_COPIED  whether pieces go straight to the tile, and not through registers
 *     Item       the type in the tile */
#pragma once

#include "tensor_ptx.cuh"

enum Path { ALONG_DEPTH, ALONG_LINES, TRANSPOSED };
enum Precision { AS_STORED, TF32, SPLIT };

constexpr int ROW_BYTES = 128, TRANSPOSED_LINES = 64;

template <class Side> struct Tile {
    static constexpr int SIZE = sizeof(typename Side::Item::Bits), STAGE_DEPTH = ROW_BYTES / SIZE;
    static constexpr int PART_BYTES = Side::LINES * ROW_BYTES, BYTES = PART_BYTES * (PRECISION == SPLIT ? 2 : 1);
    static constexpr bool IS_TRANSPOSED = Side::PATH == TRANSPOSED;

    static INLINE int place(uint32 line, uint32 depth) {
        uint32 row = IS_TRANSPOSED ? line / TRANSPOSED_LINES * STAGE_DEPTH + depth : line;
        uint32 byte = (IS_TRANSPOSED ? line % TRANSPOSED_LINES : depth) * SIZE;
        return row * ROW_BYTES + (byte ^ row % 8 * 16);
    }
};

/* x rounded to a finite tf32. An infinity stays in the rest of x, which meets only upper parts, and no other rest that
 * might be zero or of the wrong sign. */
INLINE float upper_part(float x) {
    float size = fabsf(x) < infinity() ? fminf(fabsf(x), 0x1.ffcp127f) : 1;
    return copysignf(__uint_as_float((__float_as_uint(size) + 0x1000) & 0xffffe000), x);
}

/* One of `count` equal shares of a thread's pieces, or none if `index` is out of range. */
struct Portion {
    int index, count;
};

constexpr Portion ALL = {0, 1};

template <class Side> struct Loader : Tile<Side> {
    using Source = typename Side::Source;
    using Piece = Run<typename Source::Type, Side::UNIT>;
    using Tile<Side>::STAGE_DEPTH, Tile<Side>::IS_TRANSPOSED, Tile<Side>::place;

    static constexpr int UNIT = Side::UNIT, LINE_UNIT = IS_TRANSPOSED ? UNIT : 1, DEPTH_UNIT = UNIT / LINE_UNIT;
    static constexpr int LINE_THREADS = IS_TRANSPOSED               ? TRANSPOSED_LINES / UNIT
                                        : Side::PATH == ALONG_LINES ? least(Side::LINES, THREADS)
                                                                    : THREADS / (STAGE_DEPTH / UNIT);
    static constexpr int DEPTH_THREADS = THREADS / LINE_THREADS;
    static constexpr int N_LINES = Side::LINES / LINE_UNIT / LINE_THREADS;
    static constexpr int N_DEPTHS = STAGE_DEPTH / DEPTH_UNIT / DEPTH_THREADS;

    static constexpr bool IS_COPIED = Side::IS_COPIED;

    Index lines_left;
    Spot lines[N_LINES];
    Piece held[N_LINES][N_DEPTHS];

    static INLINE int line_of(int i) {
        uint32 own = Side::PATH == ALONG_DEPTH ? threadIdx.x / DEPTH_THREADS : threadIdx.x % LINE_THREADS;
        return (own % LINE_THREADS + i * LINE_THREADS) * LINE_UNIT;
    }

    static INLINE int depth_of(int j) {
        uint32 own = Side::PATH == ALONG_DEPTH ? threadIdx.x % DEPTH_THREADS : threadIdx.x / LINE_THREADS;
        return (own % DEPTH_THREADS + j * DEPTH_THREADS) * DEPTH_UNIT;
    }

    INLINE Loader(const Spot &batch, Index first_line) : lines_left(Side::Lines::COUNT - first_line) {
        UNROLL for (int i = 0; i < N_LINES; i++) lines[i] = Side::Lines::at(first_line + line_of(i), batch);
    }

    static INLINE Index offset_of(const Spot &spot) { return Side::IS_LEFT ? spot.a : spot.b; }
    static INLINE Piece padding() { return Piece::of(Side::IS_LEFT ? FILL : 0); }

    INLINE bool is_real(int i, const Spot &spot, Index depth) const {
        return (Side::Lines::COUNT % Side::LINES == 0 || line_of(i) < lines_left) &
               (DEPTH % STAGE_DEPTH == 0 || depth < DEPTH) & (!Side::IS_LEFT || is_inside(spot));
    }

    template <class Visit> INLINE void visit_pieces(Index stage, Portion portion, Visit visit) const {
        UNROLL for (int piece = 0; piece < N_DEPTHS * N_LINES; piece++) {
            int i = piece % N_LINES, j = piece / N_LINES;
            Index depth = stage * STAGE_DEPTH + depth_of(j);
            if (piece * portion.count / (N_DEPTHS * N_LINES) == portion.index)
                visit(i, j, depth, lines[i] + Depth::at(depth));
        }
    }

    INLINE void copy(const Arguments &arguments, Index stage, char *tile, Portion portion) const {
        if constexpr (IS_COPIED)
            visit_pieces(stage, portion, [&](int i, int j, Index depth, const Spot &spot) {
                char *to = tile + place(line_of(i), depth_of(j));
                if (FILL && Side::IS_LEFT && !is_real(i, spot, depth))
                    *(Piece *)to = padding();
                else
                    start_copy<sizeof(Piece)>(to, Source::address(arguments, offset_of(spot)), is_real(i, spot, depth));
            });
    }

    INLINE Piece gather(const Arguments &arguments, int i, Index depth) const {
        Piece piece = {};
        UNROLL for (int e = 0; e < UNIT; e++) {
            Spot spot = lines[i] + Depth::at(depth + e);
            piece.put(e, is_real(i, spot, depth + e) ? Source::get(arguments, offset_of(spot)) : padding().bits(0));
        }
        return piece;
    }

    INLINE void fetch(const Arguments &arguments, Index stage, Portion portion) {
        if constexpr (!IS_COPIED)
            visit_pieces(stage, portion, [&](int i, int j, Index depth, const Spot &spot) {
                if constexpr (Side::IS_REGULAR)
                    held[i][j] =
                        is_real(i, spot, depth)
                            ? Source::template read<UNIT, Side::STEP, Side::AT_ONCE>(arguments, offset_of(spot))
                            : padding();
                else
                    held[i][j] = gather(arguments, i, depth);
            });
    }

    /* A split operand has a second tile, with both parts of each element in bf16. The sides store them in opposite
     * order, so that one product of these tiles has both small terms. */
    static INLINE void put_floats(char *to, const Piece &piece) {
        Run<f32, UNIT> upper, pairs;
        UNROLL for (int e = 0; e < UNIT; e++) {
            upper.words[e] = PRECISION == TF32 ? round_to_tf32(piece[e]) : __float_as_uint(upper_part(piece[e]));
            float half = upper[e] / 2, rests = (piece[e] - upper[e]) * 2; /* all of upper might round to infinity */
            pairs.words[e] = Side::IS_LEFT ? pair_of_bf16(half, rests) : pair_of_bf16(rests, half);
        }
        *(Run<f32, UNIT> *)to = upper;
        if (PRECISION == SPLIT) *(Run<f32, UNIT> *)(to + Tile<Side>::PART_BYTES) = pairs;
    }

    INLINE void put(char *tile, Portion portion) const {
        if constexpr (!IS_COPIED)
            visit_pieces(0, portion, [&](int i, int j, Index, const Spot &) {
                char *to = tile + place(line_of(i), depth_of(j));
                if constexpr (PRECISION == AS_STORED)
                    *(Piece *)to = held[i][j];
                else
                    put_floats(to, held[i][j]);
            });
    }
};
