/* The large blocks of memory: persistent bytes and arenas. */
#include <sys/mman.h>
#include <unistd.h>

#include "api/program.h"
#include "base/cgroup.h"
#include "base/held.h"
#include "base/units.h"

enum { HUGE_PAGE = 2 << 20 };

static size_t mapped_bytes(size_t bytes) {
    return bytes < HUGE_PAGE / 4 ? bytes : (size_t)round_up((int64_t)bytes, HUGE_PAGE);
}

/* Huge pages spare the TLB, map evenly onto the caches, and are quicker to touch for the first time. */
static void *map_pages(void *context, size_t bytes, size_t alignment) {
    (void)context, (void)alignment;
    size_t size = mapped_bytes(bytes), slack = size < HUGE_PAGE ? 0 : HUGE_PAGE;
    char *memory = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    if (!slack) return memory;
    size_t head = -(uintptr_t)memory % HUGE_PAGE;
    if (head) munmap(memory, head);
    munmap(memory + head + size, slack - head);
    madvise(memory + head, size, MADV_HUGEPAGE);
    return memory + head;
}

static void unmap_pages(void *context, void *memory, size_t bytes) {
    (void)context;
    munmap(memory, mapped_bytes(bytes));
}

void require_memory(Pool *pool, int64_t bytes) {
    enum { SURELY_THERE = 64 << 20 };
    if (bytes <= SURELY_THERE) return;
    int64_t most = min64(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), cgroup_bytes(pool, ""));
    if (bytes > most)
        fail(pool, SNUG_NO_MEMORY, "the plan needs %s, more than the machine has for this process (%s)",
             size_text(pool, bytes), size_text(pool, most));
}

void *allocate_block(Pool *pool, const snug_allocator *allocator, int64_t bytes) {
    static const snug_allocator pages = {map_pages, unmap_pages};
    require_memory(pool, bytes);
    return hold_block(pool, allocator->allocate || allocator->release ? allocator : &pages, bytes);
}

void **zeroed_ports(Pool *pool, const Port *ports, int count) {
    void **buffers = NEW(pool, void *, count);
    for (int i = 0; i < count; i++)
        if ((buffers[i] = allocate_block(pool, &(snug_allocator){0}, ports[i].bytes)))
            memset(buffers[i], 0, ports[i].bytes);
    return buffers;
}
