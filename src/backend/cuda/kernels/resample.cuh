/* A thread for each run of a resampling, whose elements share their taps. Expects Outputs, THREADS, ALONG, EXTENT, and
 * that there are TERMS indices for the COUNT outputs of a line. */

KERNEL(THREADS, 1)(const Arguments arguments) {
    Index run = team_number(THREADS, threadIdx.x);
    await_previous_kernel();
    if (run >= Outputs::COUNT) return;
    Point point = Outputs::at(run).out, source = point;
    Result sums[WIDTH] = {};
    for (Point tap = point; tap.at[ALONG] < TERMS; tap.at[ALONG] += COUNT) {
        int64 position = In1::value(arguments, tap);
        if (position < 0 || position >= EXTENT) continue;
        source.at[ALONG] = position;
        auto values = In0::load(arguments, source);
        auto weights = In2::load(arguments, tap);
        UNROLL for (int i = 0; i < WIDTH; i++) sums[i] = multiply_add<Result>(weights[i], values[i], sums[i]);
    }
    finish(arguments, point, sums);
}
