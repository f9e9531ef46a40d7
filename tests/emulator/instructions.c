/* The asynchronous copies and the tensor cores, as the manual of the PTX instruction set describes them. */
#include <assert.h>
#include <string.h>

#include "base/dtype.h"
#include "emulator.h"

enum { MOST_THREADS = 1024, MOST_PENDING = 512, DEPTH_BYTES = 32 };

static float halves[1 << 16];

__attribute__((constructor)) static void list_halves(void) {
    for (int i = 0; i < COUNT(halves); i++) halves[i] = (float)load_number(SNUG_F16, &(uint16_t){i}, 0).f;
}

static unsigned short encode(Dtype dtype, float x) {
    unsigned short bits;
    store_number(dtype, &bits, 0, (Number){.f = x});
    return bits;
}

float decode_f16(unsigned short bits) { return halves[bits]; }
unsigned short encode_f16(float x) { return encode(SNUG_F16, x); }
unsigned short encode_bf16(float x) { return encode(SNUG_BF16, x); }

/* ---- Products ---- */

/* The types of both operands, which are the last two that an instruction's text names, or the two before those. */
static void find_types(const char *text, Dtype types[2]) {
    bool is_signed = !strstr(text, ".u8.");
    Dtype real = strstr(text, "tf32") ? SNUG_F32 : strstr(text, "bf16") ? SNUG_BF16 : SNUG_F16;
    types[0] = !strstr(text, "s32") ? real : is_signed || strstr(text, "s8.u8") ? SNUG_S8 : SNUG_U8;
    types[1] = !strstr(text, "s32") ? real : strstr(text, "8.u8") ? SNUG_U8 : SNUG_S8;
}

static float element(Dtype dtype, const void *place) {
    union {
        uint32_t bits;
        float x;
    } word = {0};
    switch (dtype) {
    case SNUG_S8: return *(const int8_t *)place;
    case SNUG_U8: return *(const uint8_t *)place;
    case SNUG_F16: return halves[*(const uint16_t *)place];
    case SNUG_BF16: word.bits = (uint32_t) * (const uint16_t *)place << 16; return word.x;
    default: word.bits = *(const uint32_t *)place & 0xffffe000; return word.x;
    }
}

static void accumulate(Dtype dtype, void *sums, int i, double terms, bool adds) {
    if (is_float(dtype))
        ((float *)sums)[i] = (float)(terms + (adds ? ((float *)sums)[i] : 0));
    else
        ((uint32_t *)sums)[i] = (uint32_t)(int32_t)terms + (adds ? ((uint32_t *)sums)[i] : 0);
}

void emulate_mma(const char *text, void *sums, const Post *lanes) {
    Dtype types[2];
    find_types(text, types);
    for (int i = 0; i < 4; i++) {
        int row = (int)threadIdx.x % 32 / 4, column = (int)threadIdx.x % 4 * 2 + i % 2;
        double terms = 0;
        for (int byte = 0; byte < DEPTH_BYTES; byte += dtypes[types[0]].bits / 8) {
            const char *a = (const char *)&lanes[row * 4 + byte % 16 / 4].words[i / 2 + byte / 16 * 2];
            const char *b = (const char *)&lanes[column * 4 + byte % 16 / 4].words[4 + byte / 16];
            terms += (double)element(types[0], a + byte % 4) * element(types[1], b + byte % 4);
        }
        accumulate(types[0], sums, i, terms, true);
    }
}

typedef struct {
    Dtype types[2];
    bool transposes[2], adds;
    uint64_t descriptors[2];
    int columns;
    void *sums;
} Product;

/* Through a descriptor with the 128-byte swizzle. */
static void read_line(const Product *p, int side, int line, float *to) {
    uint64_t descriptor = p->descriptors[side];
    int size = dtypes[p->types[side]].bits / 8, leading = (int)(descriptor >> 16 & 0x3fff) * 16;
    int stride = (int)(descriptor >> 32 & 0x3fff) * 16;
    assert(descriptor >> 62 == 1);
    for (int k = 0; k < DEPTH_BYTES / size; k++) {
        int at = (int)(descriptor & 0x3fff) * 16;
        at += p->transposes[side] ? line / 64 * leading + line % 64 * size + k / 8 * stride + k % 8 * 128
                                  : line / 8 * stride + line % 8 * 128 + k * size;
        to[k] = element(p->types[side], block_memory + (at ^ (at >> 7 & 7) << 4));
    }
}

static void multiply(const Product *p) {
    float a[2][DEPTH_BYTES] = {0}, b[DEPTH_BYTES] = {0};
    int thread = (int)threadIdx.x % 128, depth = DEPTH_BYTES * 8 / dtypes[p->types[0]].bits;
    for (int half = 0; half < 2; half++) read_line(p, 0, thread / 32 * 16 + thread % 32 / 4 + 8 * half, a[half]);
    for (int j = 0; j < p->columns / 4; j++) {
        read_line(p, 1, j / 2 * 8 + thread % 4 * 2 + j % 2, b);
        for (int half = 0; half < 2; half++) {
            double terms = 0;
            for (int k = 0; k < depth; k++) terms += (double)a[half][k] * b[k];
            accumulate(p->types[0], p->sums, j / 2 * 4 + 2 * half + j % 2, terms, p->adds);
        }
    }
}

/* ---- Work that is under way ---- */

typedef struct {
    int group;
    union {
        Product product;
        struct {
            char *to, bytes[16];
            int size;
        };
    };
} Pending;

typedef struct {
    Pending items[MOST_PENDING];
    int count, groups;
} Queue;

static Queue copies[MOST_THREADS], products[MOST_THREADS];

static Pending *add_pending(Queue *queue) {
    assert(queue->count < MOST_PENDING);
    queue->items[queue->count].group = queue->groups;
    return &queue->items[queue->count++];
}

static void finish(Queue *queue, int left, bool are_copies) {
    int done = 0;
    for (const Pending *p = queue->items; done < queue->count && p->group < queue->groups - left; p++, done++)
        are_copies ? (void)memcpy(p->to, p->bytes, p->size) : multiply(&p->product);
    memmove(queue->items, queue->items + done, (queue->count -= done) * sizeof(Pending));
}

void begin_copy(char *to, const void *from, int bytes, int is_real) {
    Pending *copy = add_pending(&copies[threadIdx.x]);
    assert((uintptr_t)to % bytes == 0 && (!is_real || (uintptr_t)from % bytes == 0));
    copy->to = memset(to, 0xff, copy->size = bytes);
    is_real ? memcpy(copy->bytes, from, bytes) : memset(copy->bytes, 0, bytes);
}

/* In every other block a product is done at once, which shows one that starts too early. */
void begin_wgmma(const char *types, const char *flags, int columns, void *sums, unsigned long long a,
                 unsigned long long b, int adds) {
    bool has_flags = strlen(flags) == strlen(", 1, 1, 0, 0");
    Product product = {{0}, {has_flags && flags[8] == '1', has_flags && flags[11] == '1'}, adds, {a, b}, columns, sums};
    find_types(types, product.types);
    if (blockIdx.x % 2)
        multiply(&product);
    else
        add_pending(&products[threadIdx.x])->product = product;
}

void group_copies(void) { copies[threadIdx.x].groups++; }
void group_products(void) { products[threadIdx.x].groups++; }
void finish_copies(int left) { finish(&copies[threadIdx.x], left, true); }
void finish_products(int left) { finish(&products[threadIdx.x], left, false); }
