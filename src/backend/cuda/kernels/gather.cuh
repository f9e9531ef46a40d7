/* A thread for each run of a gather, whose elements share an index. Expects Outputs, THREADS, ALONG and EXTENT. */

KERNEL(THREADS, 1)(const Arguments arguments) {
    Index run = team_number(THREADS, threadIdx.x);
    await_previous_kernel();
    if (run >= Outputs::COUNT) return;
    Point point = Outputs::at(run).out, source = point;
    source.at[ALONG] = checked_index(arguments, In1::value(arguments, point), EXTENT);
    if (source.at[ALONG] < 0) return;
    auto picked = In0::load(arguments, source);
    Result results[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) results[i] = picked[i];
    finish(arguments, point, results);
}
