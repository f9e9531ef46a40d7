/* A map whose result has other neighbours than its input. Outputs walks TOGETHER runs of the result and then across
 * them. Threads compute a block's runs across, and trade them to store them along, so both sides move whole lines of
 * the cache. Expects THREADS too. */

constexpr int ACROSS = THREADS / TOGETHER;

INLINE int padded(int place) { return place + place / TOGETHER; } /* against bank conflicts */

KERNEL(THREADS, 1)(const Arguments arguments) {
    __shared__ Finished runs[THREADS + ACROSS];
    int computed = threadIdx.x % ACROSS * TOGETHER + threadIdx.x / ACROSS;
    Point point = Outputs::at(least(team_number(THREADS, computed), Outputs::COUNT - 1)).out;
    await_previous_kernel();
    runs[padded(computed)] = evaluate_run(point, fetch(arguments, point), {});
    __syncthreads();
    Index stored = team_number(THREADS, threadIdx.x);
    if (stored < Outputs::COUNT) Out::store(arguments, Outputs::at(stored).out, runs[padded(threadIdx.x)]);
}
