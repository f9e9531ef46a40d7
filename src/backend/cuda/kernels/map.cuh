/* A thread for each run of a map. Expects Outputs and THREADS. */

KERNEL(THREADS, 1)(const Arguments arguments) {
    Index run = team_number(THREADS, threadIdx.x);
    await_previous_kernel();
    if (run < Outputs::COUNT) finish(arguments, Outputs::at(run).out, {});
}
