/* One run. Kernels need a tensor on their own GPU and aligned; any other is copied to or from a stand-in. */
#include "backend/cuda/program.h"

static const Port *port_at(const GpuProgram *p, int index) {
    const Graph *g = p->plan->graph;
    return index < g->n_inputs ? &g->inputs[index] : &g->outputs[index - g->n_inputs];
}

/* NULL for a port that a run does not touch. */
static char *given_address(const GpuProgram *p, const RunRequest *run, int index) {
    int n_inputs = p->plan->graph->n_inputs;
    if (!port_at(p, index)->bytes) return NULL;
    if (index >= n_inputs) return run->outputs[index - n_inputs];
    return port_at(p, index)->tensor.constant ? NULL : (char *)run->inputs[index];
}

static bool is_usable(const GpuProgram *p, const void *address) {
    unsigned type = 0;
    int gpu = -1;
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    driver.cuPointerGetAttributes(COUNT(which), which, (void *[]){&type, &gpu}, (CUdeviceptr)address);
    return type == CU_MEMORYTYPE_DEVICE && gpu == p->device->options.gpu && !((uintptr_t)address % WIDEST_ACCESS);
}

static CUresult choose_addresses(GpuProgram *p, const RunRequest *run, bool *uses_own_memory) {
    *uses_own_memory = !run->arena && p->arena;
    p->addresses[p->n_ports] = run->arena ? run->arena : p->arena;
    for (int i = 0; i < p->n_ports; i++) {
        p->addresses[i] = given_address(p, run, i);
        if (!p->addresses[i] || is_usable(p, p->addresses[i])) continue;
        if (!p->stand_ins[i])
            TRY(driver.cuMemAlloc((CUdeviceptr *)&p->stand_ins[i], round_up(port_at(p, i)->bytes, WIDEST_ACCESS)));
        p->addresses[i] = p->stand_ins[i];
        *uses_own_memory = true;
    }
    return CUDA_SUCCESS;
}

/* What lies between an output's elements has to come back unchanged. */
static bool has_gaps(const Port *port) {
    Shape shape = shape_from(port->tensor.rank, port->tensor.shape);
    return volume(&shape) * dtypes[port->tensor.dtype].bits < 8 * port->bytes;
}

static CUresult copy_stand_ins(const GpuProgram *p, const RunRequest *run, CUstream stream, bool back) {
    for (int i = 0; i < p->n_ports; i++) {
        CUdeviceptr given = (CUdeviceptr)given_address(p, run, i), used = (CUdeviceptr)p->addresses[i];
        bool is_output = i >= p->plan->graph->n_inputs;
        if (given != used && (back ? is_output : !is_output || has_gaps(port_at(p, i))))
            TRY(driver.cuMemcpyAsync(back ? given : used, back ? used : given, port_at(p, i)->bytes, stream));
    }
    return CUDA_SUCCESS;
}

/* The last stream may be gone by now, so the whole device is waited for. */
static CUresult take_own_memory(GpuProgram *p, CUstream stream) {
    bool is_same = p->owner == stream && (stream != CU_STREAM_PER_THREAD || pthread_equal(p->thread, pthread_self()));
    if (p->has_owner && !is_same) TRY(driver.cuCtxSynchronize());
    p->owner = stream;
    p->thread = pthread_self();
    p->has_owner = true;
    return CUDA_SUCCESS;
}

/* If the caller is recording a graph of its own, the launches join that. */
static CUresult enqueue(GpuProgram *p, const RunRequest *run, CUstream stream) {
    bool uses_own_memory;
    CUstreamCaptureStatus is_recording;
    TRY(driver.cuStreamIsCapturing(stream, &is_recording));
    TRY(choose_addresses(p, run, &uses_own_memory));
    if (uses_own_memory && !is_recording) TRY(take_own_memory(p, stream));
    TRY(copy_stand_ins(p, run, stream, false));
    TRY(is_recording ? issue_launches(p, stream) : replay(p, stream));
    TRY(copy_stand_ins(p, run, stream, true));
    if (run->seconds) TRY(time_replays(p, stream, run->seconds));
    return run->step_seconds ? time_steps(p, stream, run->step_seconds) : CUDA_SUCCESS;
}

static const char *start_run(GpuProgram *p, const RunRequest *run, CUstream stream) {
    if (run->arena && p->plan->main.arena_bytes && !is_usable(p, run->arena))
        return "the arena is not in the GPU's memory";
    return driver_message(enqueue(p, run, stream));
}

static const Node *take_fault(const GpuProgram *p) {
    int fault = __atomic_exchange_n(p->fault, 0, __ATOMIC_RELAXED);
    return fault ? p->plan->graph->nodes[fault - 1] : NULL;
}

/* A run that waits, and may meet a bad index, keeps the lock: so the fault that it finds is its own. */
const char *run_program(GpuProgram *p, const RunRequest *run, void *stream, const Node **faulty) {
    *faulty = NULL;
    CUresult entered = driver.cuCtxPushCurrent(p->device->context);
    if (entered) return driver_message(entered);
    bool keeps_lock = run && p->checks_indices;
    pthread_mutex_lock(p->lock);
    const char *failure = run ? start_run(p, run, stream) : NULL;
    if (!keeps_lock) pthread_mutex_unlock(p->lock);
    if (!failure && (!run || run->waits)) failure = driver_message(driver.cuStreamSynchronize(stream));
    if (p->checks_indices && (!run || run->waits)) *faulty = take_fault(p);
    if (keeps_lock) pthread_mutex_unlock(p->lock);
    driver.cuCtxPopCurrent(&(CUcontext){0});
    return failure;
}
