/* Folds updates into a result that already holds the first input. Each lane of a line's team goes through all of its
 * UPDATES and takes those whose position it owns, so they apply in order. Expects Rows, FOLD and COUNT. */
#include "team.cuh"

KERNEL(THREADS, 1)(const Arguments arguments) {
    Index team = own_team();
    await_previous_kernel();
    if (team >= Rows::COUNT) return;
    Point line = Rows::at(team).out;
    for (Point update = line; update.at[AXIS] < UPDATES; update.at[AXIS]++) {
        Index position = checked_index(arguments, In1::value(arguments, update), COUNT);
        if (position < 0) return;
        if (position % LANES != own_lane()) continue;
        Point target = moved(line, AXIS, position);
        finish(arguments, target, {combine<FOLD>(Out::value(arguments, target), In2::value(arguments, update))});
    }
}
