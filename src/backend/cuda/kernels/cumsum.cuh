/* A team for each line. A lane sums a stretch of it, and then goes over that again from the total of those before.
 * Expects Rows, with lines of COUNT along AXIS. */
#include "team.cuh"

using Total = Pick<IS_REAL<Result>, double, Result>;

KERNEL(THREADS, 1)(const Arguments arguments) {
    constexpr Index STRETCH = ceil_div<Index>(COUNT, LANES);
    __shared__ Total totals[THREADS];
    Index team = own_team(), first = own_lane() * STRETCH, end = team < Rows::COUNT ? least(first + STRETCH, COUNT) : 0;
    Point line = Rows::at(team).out;
    await_previous_kernel();
    Total total = 0;
    for (Index i = first; LANES > 1 && i < end; i++)
        total = add<Total>(total, In0::value(arguments, moved(line, AXIS, i)));
    totals[threadIdx.x] = total;
    __syncthreads();
    total = 0;
    for (int back = own_lane(); back; back--) total = add(total, totals[threadIdx.x - back * SPACING]);
    for (Index i = first; i < end; i++) {
        total = add<Total>(total, In0::value(arguments, moved(line, AXIS, i)));
        finish(arguments, moved(line, AXIS, i), {Result(total)});
    }
}
