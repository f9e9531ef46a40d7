/* Any contraction on the plain cores: reductions, pools, and the products that do not suit tensor cores. A team folds
 * the depth for a run of outputs. Expects what write_contraction() writes, Outputs, FOLD, and how runs lie in In0 and
 * in the Factor that multiplies it, if MULTIPLIES. */
#include "team.cuh"

using Term = Pick<FOLD == FOLD_ARGMAX, In0::Type, Core>;
using Value = Term::Value;

struct Folded {
    Value value;
    Index winner; /* of FOLD_ARGMAX; -1 for none yet */
};

INLINE Folded nothing() {
    return {FOLD == FOLD_MAX ? Term::lowest() : FOLD == FOLD_MIN ? Term::highest() : Value(FOLD == FOLD_PRODUCT), -1};
}

INLINE Folded merge(Folded x, Folded y) {
    if (FOLD != FOLD_ARGMAX) return {combine<FOLD>(x.value, y.value), -1};
    if (x.winner < 0 || y.winner < 0) return x.winner < 0 ? y : x;
    return sorts_before(x.value, y.value) || (!sorts_before(y.value, x.value) && y.winner < x.winner) ? y : x;
}

INLINE void fold_term(const Arguments &arguments, const Spot &spot, bool exists, Folded (&folds)[WIDTH]) {
    bool is_real = exists & is_inside(spot);
    auto terms = is_real ? In0::read<WIDTH, A_STEP, A_AT_ONCE>(arguments, spot.a) : Run<In0::Type, WIDTH>::of(FILL);
    Run<Factor::Type, WIDTH> factors = {};
    if (MULTIPLIES && exists) factors = Factor::read<WIDTH, B_STEP, B_AT_ONCE>(arguments, spot.b);
    if (!(COUNTS_PADDING ? exists : is_real)) return;
    UNROLL for (int i = 0; i < WIDTH; i++) {
        if (MULTIPLIES)
            folds[i].value = multiply_add<Value>(terms[i], factors[i], folds[i].value);
        else
            folds[i] = merge(folds[i], {Value(terms[i]), spot.b + i * B_STEP});
    }
}

/* Terms are folded in blocks, which keeps the rounding errors of a long sum small. */
KERNEL(THREADS, 1)(const Arguments arguments) {
    constexpr Index STEPS = ceil_div<Index>(DEPTH, LANES * SPLITS);
    constexpr int BLOCK = least<Index>(STEPS, 64), UNROLLED = BLOCK > 0 && BLOCK <= 16 ? BLOCK : 8;
    Index team = own_team(), first = blockIdx.y * STEPS * LANES * (SPLITS > 1) + own_lane();
    Spot spot = Outputs::at(least(team, Outputs::COUNT - 1), origin());
    Folded totals[WIDTH], parts[WIDTH];
    UNROLL for (Folded &total : totals) total = nothing();
    await_previous_kernel();
    for (Index block = 0; block < STEPS; block += BLOCK) {
        UNROLL for (Folded &part : parts) part = nothing();
#pragma unroll UNROLLED
        for (int step = 0; step < BLOCK; step++) {
            Index k = first + (block + step) * LANES;
            fold_term(arguments, Depth::at(k, spot), block + step < STEPS && k < DEPTH, parts);
        }
        UNROLL for (int i = 0; i < WIDTH; i++) totals[i] = block ? merge(totals[i], parts[i]) : parts[i];
    }
    Result results[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) {
        Folded total = across_team(totals[i], [](Folded x, Folded y) { return merge(x, y); });
        results[i] = FOLD == FOLD_ARGMAX ? Result(total.winner) : Result(total.value);
    }
    if (team < Outputs::COUNT && !own_lane()) finish(arguments, in_slab(spot.out, blockIdx.y), results);
}
