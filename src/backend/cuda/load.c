/* Makes a program of a plan, with one allocation for its constants and one for its arena. */
#include "backend/cuda/compiler.h"
#include "backend/cuda/program.h"
#include "base/fork.h"

/* With one thread and no chains, each stage is one step with one task. */
static void write_launches(Pool *pool, GpuProgram *p) {
    for (int i = 0; i < p->plan->main.n_stages; i++) {
        Script script = write_script(pool, p->device, &p->plan->main.stages[i].phases->lanes->tasks->fill);
        for (int at = 0; at < script.n_launches; at++) APPEND(pool, p->launches, p->n_launches, script.launches[at]);
    }
}

static void release(void *object) {
    const GpuProgram *p = object;
    driver.cuCtxSynchronize();
    for (int i = 0; i < REPLAYS; i++)
        if (p->replays[i].graph) driver.cuGraphExecDestroy(p->replays[i].graph);
    for (int i = 0; i < p->n_ports; i++)
        if (p->stand_ins[i]) driver.cuMemFree((CUdeviceptr)p->stand_ins[i]);
    for (int i = 0; i < COUNT(p->events); i++)
        if (p->events[i]) driver.cuEventDestroy(p->events[i]);
    if (p->recorder) driver.cuStreamDestroy(p->recorder);
    if (p->fault) driver.cuMemFreeHost(p->fault);
}

static CUresult create_handles(GpuProgram *p) {
    TRY(driver.cuMemAllocHost((void **)&p->fault, sizeof *p->fault));
    *p->fault = 0;
    for (int i = 0; i < COUNT(p->events); i++) TRY(driver.cuEventCreate(&p->events[i], CU_EVENT_DEFAULT));
    return driver.cuStreamCreate(&p->recorder, CU_STREAM_NON_BLOCKING);
}

GpuProgram *load_program(Pool *pool, const Gpu *gpu, const Plan *plan, void **persistent) {
    const Device *device = device_of(gpu);
    GpuProgram *p = NEW(pool, GpuProgram, 1);
    *p = (GpuProgram){device, plan, .n_ports = plan->graph->n_inputs + plan->graph->n_outputs, .lock = new_lock(pool)};
    p->checks_indices = checks_indices(plan->graph);
    p->stand_ins = NEW(pool, char *, p->n_ports);
    p->addresses = NEW(pool, char *, p->n_ports + 1);
    for (int i = 0; i < REPLAYS; i++) p->replays[i].addresses = NEW(pool, char *, p->n_ports + 1);
    *persistent = p->persistent = device_block(pool, device, plan->persistent_bytes);
    if (!device->options.caller_arena) p->arena = device_block(pool, device, plan->main.arena_bytes);
    write_launches(pool, p);

    Pool *scope = enter_device(pool, device);
    compile_launches(pool, device, p->launches, p->n_launches);
    defer_on_device(pool, device, release, p);
    require_success(pool, create_handles(p), "create a stream");
    pool_free(scope);
    return p;
}
