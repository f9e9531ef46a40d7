/* The threads of a block are coroutines, which take turns at barriers. */
#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "emulator.h"

enum { MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 64 << 10 };

Place threadIdx, blockIdx;
char *block_memory;

typedef struct {
    int waiting, round;
} Barrier;

static struct {
    void (*thread)(const void *);
    const void *arguments;
    int threads;
    ucontext_t scheduler, contexts[MOST_THREADS];
    enum { NEW, WAITING, DONE } states[MOST_THREADS];
    Barrier all, warps[MOST_THREADS / WARP];
    Post posts[2][MOST_THREADS];
    long progress;
} block;

static void wait_at(Barrier *barrier, int members) {
    int round = barrier->round;
    block.progress++;
    if (++barrier->waiting == members) *barrier = (Barrier){0, round + 1};
    block.states[threadIdx.x] = WAITING;
    while (barrier->round == round) swapcontext(&block.contexts[threadIdx.x], &block.scheduler);
}

void sync_block(void) { wait_at(&block.all, block.threads); }

const Post *exchange(Post own) {
    Barrier *warp = &block.warps[threadIdx.x / WARP];
    Post *posts = block.posts[warp->round % 2];
    posts[threadIdx.x] = own;
    wait_at(warp, WARP);
    return posts + threadIdx.x / WARP * WARP;
}

/* A thread that never waits leaves its stack to the next. */
static void run_new_threads(void) {
    for (;; threadIdx.x++) {
        block.thread(block.arguments);
        bool has_waited = block.states[threadIdx.x] == WAITING;
        block.states[threadIdx.x] = DONE;
        block.progress++;
        if (has_waited || (int)threadIdx.x + 1 == block.threads) return;
    }
}

static void resume(int thread) {
    static char stacks[MOST_THREADS][STACK_BYTES];
    ucontext_t *context = &block.contexts[thread];
    if (block.states[thread] == NEW) {
        getcontext(context);
        context->uc_stack = (stack_t){stacks[thread], .ss_size = STACK_BYTES};
        context->uc_link = &block.scheduler;
        makecontext(context, run_new_threads, 0);
    }
    threadIdx.x = thread;
    swapcontext(&block.scheduler, context);
}

void run_block(void (*thread)(const void *), const void *arguments, int threads, int shared_bytes) {
    assert(threads <= MOST_THREADS);
    block.thread = thread, block.arguments = arguments, block.threads = threads;
    memset(block.states, 0, sizeof block.states);
    block_memory = memset(aligned_alloc(1024, shared_bytes + 1024), 0xff, shared_bytes + 1024);
    for (bool goes_on = true; goes_on;) {
        long before = block.progress;
        goes_on = false;
        for (int i = 0; i < threads; i++)
            if (block.states[i] != DONE) goes_on = true, resume(i);
        assert(!goes_on || block.progress > before); /* or some threads wait for others that have gone */
    }
    for (int i = 0; i < 1024; i++) assert(block_memory[shared_bytes + i] == (char)0xff);
    free(block_memory);
}
