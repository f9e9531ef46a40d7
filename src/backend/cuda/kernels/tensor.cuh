/* Tensors whose strides are known when the kernel is compiled. A thread works on runs of WIDTH elements along AXIS.
 * Expects Index, RANK, OPERANDS, AXIS and WIDTH. */
#pragma once

#include "numbers.cuh"

/* The same as the host's. */
struct Arguments {
    int *fault; /* gets `step` if an index is out of range */
    int64 step, pass;
    char *operands[OPERANDS];
};

/* The last axis is no tensor's own: it counts the slabs in which the parts of a split sum are stored. */
struct Point {
    Index at[RANK];
};

INLINE Point moved(Point point, int axis, Index distance) {
    point.at[axis] += distance;
    return point;
}

INLINE Point in_slab(const Point &point, Index slab) { return moved(point, RANK - 1, slab); }

/* N elements, packed in registers as they are in memory. */
template <class T, int N> struct alignas(least<int>(N * sizeof(typename T::Bits), 16)) Run {
    using Bits = typename T::Bits;
    using Word = Pick<(sizeof(Bits) < 4 && N * sizeof(Bits) >= 4), uint32, Bits>;
    static constexpr int PER_WORD = sizeof(Word) / sizeof(Bits), SHIFT = 8 * sizeof(Bits);

    Word words[N / PER_WORD];

    INLINE Bits bits(int i) const { return words[i / PER_WORD] >> i % PER_WORD * SHIFT; }
    INLINE typename T::Value operator[](int i) const { return T::decode(bits(i)); }
    INLINE void put(int i, Bits x) { words[i / PER_WORD] |= Word(x) << i % PER_WORD * SHIFT; } /* over zeros */

    static INLINE Run of(typename T::Value x) {
        Run run = {};
        UNROLL for (int i = 0; i < N; i++) run.put(i, T::encode(x));
        return run;
    }
};

/* FIRST is 1 if a 4-bit tensor starts in the upper half of a byte. IS_PACKED says that each run is one aligned access.
 */
template <int OPERAND, class T, int FIRST, bool IS_PACKED, Index... STRIDES> struct Tensor {
    using Type = T;
    using Bits = typename T::Bits;
    using Value = typename T::Value;

    static constexpr Index stride(int axis) {
        constexpr Index strides[] = {STRIDES...};
        return strides[axis];
    }

    static INLINE Index offset(const Point &point) {
        Index sum = 0;
        int axis = 0;
        ((sum += point.at[axis++] * STRIDES), ...);
        return sum;
    }

    static INLINE Bits *address(const Arguments &arguments, Index offset) {
        return (Bits *)arguments.operands[OPERAND] + (T::BITS < 8 ? (offset + FIRST) >> 1 : offset);
    }

    static INLINE Bits get(const Arguments &arguments, Index offset) {
        Bits bits = *address(arguments, offset);
        return T::BITS < 8 ? bits >> ((offset + FIRST) & 1) * 4 & 15 : bits;
    }

    /* Another thread may have the other half of a byte, and the smallest atomic operation takes four. */
    static INLINE void set(const Arguments &arguments, Index offset, Bits bits) {
        Bits *target = address(arguments, offset);
        if constexpr (T::BITS < 8) {
            uint32 *word = (uint32 *)(target - uint64(target) % 4);
            int place = uint64(target) % 4 * 8 + ((offset + FIRST) & 1) * 4;
            atomicAnd(word, ~(15u << place));
            atomicOr(word, uint32(bits) << place);
        } else {
            *target = bits;
        }
    }

    static INLINE Value value(const Arguments &arguments, const Point &point) {
        return T::decode(get(arguments, offset(point)));
    }

    template <int N, Index STEP, bool AT_ONCE> static INLINE Run<T, N> read(const Arguments &arguments, Index offset) {
        if constexpr (AT_ONCE) return *(const Run<T, N> *)address(arguments, offset);
        Run<T, N> run = {};
        UNROLL for (int i = 0; i < N; i++) run.put(i, get(arguments, offset + i * STEP));
        return run;
    }

    static INLINE Run<T, WIDTH> load(const Arguments &arguments, const Point &point) {
        return read<WIDTH, stride(AXIS), IS_PACKED>(arguments, offset(point));
    }

    static INLINE void store(const Arguments &arguments, const Point &point, const Run<T, WIDTH> &run) {
        constexpr Index STEP = stride(AXIS);
        if constexpr (IS_PACKED) *(Run<T, WIDTH> *)address(arguments, offset(point)) = run;
        UNROLL for (int i = 0; i < WIDTH && !IS_PACKED; i++) set(arguments, offset(point) + i * STEP, run.bits(i));
    }
};

/* ---- Walks, as contraction.h describes them ---- */

struct Spot {
    Index a, b, position[3];
    Point out;
};

template <Index COUNT, Index A, Index B, int POSITION_AXIS, Index POSITION_STEP, int OUT_AXIS, Index OUT_STEP>
struct Digit {
    static constexpr Index EXTENT = COUNT;

    /* Takes its digit off `rest`. The last needs no division. */
    static INLINE void advance(Spot &spot, Unsigned<Index> &rest, bool is_last) {
        Index digit = is_last ? rest : rest % EXTENT;
        rest /= EXTENT;
        spot.a += digit * A;
        spot.b += digit * B;
        spot.position[POSITION_AXIS] += digit * POSITION_STEP;
        spot.out.at[OUT_AXIS] += digit * OUT_STEP;
    }
};

/* The fastest digit comes first. */
template <class... DIGITS> struct Walk {
    static constexpr Index COUNT = (DIGITS::EXTENT * ... * 1);

    static INLINE Spot at(Unsigned<Index> index, Spot from = {}) {
        int left = sizeof...(DIGITS);
        (DIGITS::advance(from, index, !--left), ...);
        return from;
    }
};

INLINE Spot operator+(Spot x, const Spot &y) {
    x.a += y.a;
    x.b += y.b;
    UNROLL for (int axis = 0; axis < 3; axis++) x.position[axis] += y.position[axis];
    UNROLL for (int axis = 0; axis < RANK; axis++) x.out.at[axis] += y.out.at[axis];
    return x;
}

/* A limit of 0 stands for an axis that no position leaves. */
template <Index... LIMITS> INLINE bool is_within(const Spot &spot) {
    int axis = 0;
    bool inside = true;
    ((inside &= Unsigned<Index>(spot.position[axis++]) < Unsigned<Index>(LIMITS) || !LIMITS), ...);
    return inside;
}

/* Which of a grid's teams this thread is in, when there are so many to a block. */
INLINE Index team_number(int teams, int own) { return Index(blockIdx.x) * teams + own; }
