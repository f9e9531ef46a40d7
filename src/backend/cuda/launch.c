/* Issues a program's launches, and records, replays and times them as CUDA graphs. */
#include "backend/cuda/program.h"

/* The same as the kernels'. */
typedef struct {
    int *fault;
    int64_t step, pass;
    void *operands[MAX_OPERANDS + 1];
} Arguments;

static char *buffer_address(const GpuProgram *p, int id) {
    const Buffer *buffer = &p->plan->buffers[id];
    if (!buffer->size) return NULL;
    switch (buffer->class) {
    case BUFFER_INPUT: return p->addresses[buffer->port];
    case BUFFER_OUTPUT: return p->addresses[p->plan->graph->n_inputs + buffer->port];
    default: return (buffer->class == BUFFER_PERSISTENT ? p->persistent : p->addresses[p->n_ports]) + buffer->offset;
    }
}

static char *operand_address(const GpuProgram *p, const Fill *fill, Address address) {
    Place place = address.source == SCRATCH ? fill->scratch : fill->places[address.source];
    char *buffer = buffer_address(p, place.buffer);
    if (!buffer) return NULL;
    if (address.source == SCRATCH) return buffer + -(uintptr_t)buffer % SCRATCH_ALIGNMENT + address.offset;
    const Node *x = address.source < fill->node->n_in ? fill->node->in[address.source] : fill->node;
    return buffer + place.offset * dtypes[x->dtype].bits / 8;
}

/* A kernel that `overlaps` starts while the one before it runs, and waits for that itself. */
static CUresult issue(const GpuProgram *p, const Launch *launch, CUstream stream, bool overlaps) {
    Arguments arguments = {p->fault, launch->fill->node->id + 1, launch->pass};
    for (int i = 0; i < launch->n_addresses; i++)
        arguments.operands[i] = operand_address(p, launch->fill, launch->addresses[i]);
    if (launch->call) return launch->call(launch, arguments.operands, stream) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
    Grid grid = launch->grid;
    CUlaunchAttribute early = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {
        grid.blocks, grid.splits,       1,      grid.threads, 1,
        1,           grid.shared_bytes, stream, &early,       overlaps && p->device->architecture >= 90};
    return driver.cuLaunchKernelEx(&config, launch->function, (void *[]){&arguments}, NULL);
}

/* Some launches, `repeats` times over. */
typedef struct {
    const Launch *first, *end;
    int repeats;
} Stretch;

static Stretch all_launches(const GpuProgram *p) {
    return (Stretch){p->launches, p->launches ? p->launches + p->n_launches : NULL, 1};
}

static CUresult issue_stretch(const GpuProgram *p, Stretch stretch, CUstream stream) {
    bool follows_own_kernel = false;
    for (int i = 0; i < stretch.repeats; i++) {
        for (const Launch *launch = stretch.first; launch != stretch.end; launch++) {
            TRY(issue(p, launch, stream, follows_own_kernel));
            follows_own_kernel = !launch->call;
        }
    }
    return CUDA_SUCCESS;
}

CUresult issue_launches(const GpuProgram *p, CUstream stream) { return issue_stretch(p, all_launches(p), stream); }

/* ---- Graphs ---- */

/* Giving an executable graph new addresses is quicker than making another. */
static CUresult renew(CUgraphExec *executable, CUgraph graph) {
    if (*executable && !driver.cuGraphExecUpdate(*executable, graph, &(CUgraphExecUpdateResultInfo){0}))
        return CUDA_SUCCESS;
    if (*executable) driver.cuGraphExecDestroy(*executable);
    *executable = NULL;
    return driver.cuGraphInstantiate(executable, graph, 0);
}

static CUresult record(const GpuProgram *p, Stretch stretch, CUgraphExec *executable) {
    CUgraph graph = NULL;
    TRY(driver.cuStreamBeginCapture(p->recorder, CU_STREAM_CAPTURE_MODE_RELAXED));
    CUresult issued = issue_stretch(p, stretch, p->recorder), ended = driver.cuStreamEndCapture(p->recorder, &graph);
    CUresult result = issued ? issued : ended ? ended : renew(executable, graph);
    if (graph) driver.cuGraphDestroy(graph);
    return result;
}

static CUresult find_replay(GpuProgram *p, CUgraphExec *graph) {
    size_t bytes = (p->n_ports + 1) * sizeof(char *);
    Replay *found = p->replays, *oldest = found;
    for (; found < p->replays + REPLAYS; found++) {
        if (found->last_use && !memcmp(found->addresses, p->addresses, bytes)) break;
        if (found->last_use < oldest->last_use) oldest = found;
    }
    if (found == p->replays + REPLAYS) {
        (found = oldest)->last_use = 0;
        TRY(record(p, all_launches(p), &found->graph));
        memcpy(found->addresses, p->addresses, bytes);
    }
    found->last_use = ++p->runs;
    *graph = found->graph;
    return CUDA_SUCCESS;
}

CUresult replay(GpuProgram *p, CUstream stream) {
    CUgraphExec graph;
    TRY(find_replay(p, &graph));
    return driver.cuGraphLaunch(graph, stream);
}

/* ---- Timing ---- */

/* The mean of some replays. One more goes first, so that the GPU does not wait for the host. */
static CUresult time_graph(const GpuProgram *p, CUgraphExec graph, int count, CUstream stream, double *seconds) {
    float milliseconds;
    TRY(driver.cuGraphLaunch(graph, stream));
    TRY(driver.cuEventRecord(p->events[0], stream));
    for (int i = 0; i < count; i++) TRY(driver.cuGraphLaunch(graph, stream));
    TRY(driver.cuEventRecord(p->events[1], stream));
    TRY(driver.cuEventSynchronize(p->events[1]));
    TRY(driver.cuEventElapsedTime(&milliseconds, p->events[0], p->events[1]));
    *seconds = 1e-3 * milliseconds / count;
    return CUDA_SUCCESS;
}

CUresult time_replays(GpuProgram *p, CUstream stream, double *seconds) {
    enum { MOST = 50 };
    const double enough = 0.02;
    CUgraphExec graph;
    TRY(find_replay(p, &graph));
    TRY(time_graph(p, graph, 1, stream, seconds));
    return *seconds > enough ? CUDA_SUCCESS : time_graph(p, graph, (int)fmin(enough / *seconds, MOST), stream, seconds);
}

/* Most steps are too short for events, so each is repeated in a graph of its own. That spoils their data. */
CUresult time_steps(GpuProgram *p, CUstream stream, double *by_node_id) {
    enum { REPEATS = 8 };
    for (Stretch all = all_launches(p), step = {all.first, all.first, REPEATS}; step.end != all.end;) {
        for (step.first = step.end; step.end != all.end && step.end->fill == step.first->fill;) step.end++;
        CUgraphExec graph = NULL;
        double seconds = 0;
        TRY(record(p, step, &graph));
        CUresult result = time_graph(p, graph, 2, stream, &seconds);
        driver.cuGraphExecDestroy(graph);
        TRY(result);
        by_node_id[step.first->fill->node->id] += seconds / REPEATS;
    }
    *p->fault = 0;
    return CUDA_SUCCESS;
}
