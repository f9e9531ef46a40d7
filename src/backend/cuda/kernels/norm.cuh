/* A team for each row of a norm, which it reads three times: the last two from the cache. Expects Rows, COUNT, KIND,
 * EPSILON and GUARD. */
#include "team.cuh"

enum { NORM_SOFTMAX, NORM_LOG_SOFTMAX, NORM_LAYER, NORM_RMS };
enum { UNGUARDED, ZEROS_IF_HIDDEN, ZEROS_FOR_NAN };

struct Sums {
    double first, second;
};

template <class Visit> INLINE void visit_runs(const Arguments &arguments, Point point, Visit visit) {
#pragma unroll 4
    for (point.at[AXIS] = own_lane() * WIDTH; point.at[AXIS] < COUNT; point.at[AXIS] += LANES * WIDTH)
        visit(point, In0::load(arguments, point));
}

/* `tally` adds an element to two sums. */
template <class Tally> INLINE Sums sum_row(const Arguments &arguments, const Point &row, Tally tally) {
    Sums sums = {};
    visit_runs(arguments, row, [&](const Point &, const auto &run) {
        Result first = 0, second = 0;
        UNROLL for (int i = 0; i < WIDTH; i++) tally(run[i], first, second);
        sums = {sums.first + first, sums.second + second};
    });
    return across_team(sums, [](Sums x, Sums y) { return Sums{x.first + y.first, x.second + y.second}; });
}

template <class Normalise>
INLINE void store_row(const Arguments &arguments, const Point &row, bool exists, Normalise normalise) {
    if (!exists) return;
    visit_runs(arguments, row, [&](const Point &point, const auto &run) {
        Result results[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; i++) results[i] = normalise(run[i]);
        finish(arguments, point, results);
    });
}

/* The ones of the maxima are counted apart, where they cannot swamp the rest of a logarithm's sum. */
INLINE void softmax(const Arguments &arguments, const Point &row, bool exists) {
    Result most = -infinity();
    visit_runs(arguments, row, [&](const Point &, const auto &run) {
        UNROLL for (int i = 0; i < WIDTH; i++) most = maximum(most, run[i]);
    });
    most = across_team(most, [](Result x, Result y) { return maximum(x, y); });
    Sums sums = sum_row(arguments, row, [&](Result x, Result &maxima, Result &rest) {
        maxima += x - most == 0;
        rest += x - most == 0 ? 0 : exp(x - most);
    });
    bool is_zeros = GUARD == ZEROS_FOR_NAN ? most - most != 0 : GUARD == ZEROS_IF_HIDDEN && most == -infinity();
    Result scale = 1 / Result(sums.first + sums.second), logarithm = log1p(Result(sums.second + (sums.first - 1)));
    store_row(arguments, row, exists, [&](Result x) {
        return is_zeros ? 0 : KIND == NORM_SOFTMAX ? exp(x - most) * scale : x - most - logarithm;
    });
}

/* The second pass also finds what rounding took from the mean. */
INLINE void standardise(const Arguments &arguments, const Point &row, bool exists) {
    constexpr double SHARE = 1.0 / COUNT;
    Result mean = 0;
    if (KIND == NORM_LAYER)
        mean = sum_row(arguments, row, [](Result x, Result &sum, Result &) { sum += x; }).first * SHARE;
    Sums sums = sum_row(arguments, row, [&](Result x, Result &sum, Result &squares) {
        sum += x - mean;
        squares = fma(x - mean, x - mean, squares);
    });
    double rest = KIND == NORM_LAYER ? sums.first * SHARE : 0;
    Result scale = 1 / sqrt(maximum(Result(sums.second * SHARE - rest * rest), Result(0)) + EPSILON), nudge = rest;
    store_row(arguments, row, exists, [&](Result x) { return (x - mean - nudge) * scale; });
}

KERNEL(THREADS, 1)(const Arguments arguments) {
    Index team = own_team();
    Point row = Rows::at(least(team, Rows::COUNT - 1)).out;
    await_previous_kernel();
    if (KIND == NORM_SOFTMAX || KIND == NORM_LOG_SOFTMAX)
        softmax(arguments, row, team < Rows::COUNT);
    else
        standardise(arguments, row, team < Rows::COUNT);
}
