/* A GPU in software, so that the CUDA back end can be tested without one. driver.c stands in for libcuda and compiler/
 * for libnvrtc, which here compiles a kernel for the CPU, with this folder's ptx.cuh and tensor_ptx.cuh in place of the
 * real ones. This is what such a kernel calls. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    unsigned x, y;
} Place;

extern Place threadIdx, blockIdx;
extern char *block_memory;

void sync_block(void);

/* Waits for the warp, and returns what each of its lanes has posted. */
typedef struct {
    unsigned words[6];
} Post;

const Post *exchange(Post own);

float decode_f16(unsigned short bits);
unsigned short encode_f16(float x);
unsigned short encode_bf16(float x);

/* Asynchronous work is done as late as it may be, and its target holds NaN until then. */
void begin_copy(char *to, const void *from, int bytes, int is_real);
void group_copies(void);
void finish_copies(int left);

/* The strings are parts of the instruction's own text. */
void emulate_mma(const char *text, void *sums, const Post *lanes);
void begin_wgmma(const char *types, const char *flags, int columns, void *sums, unsigned long long a,
                 unsigned long long b, int adds);
void group_products(void);
void finish_products(int left);

/* For the driver. */
void run_block(void (*thread)(const void *), const void *arguments, int threads, int shared_bytes);

#ifdef __cplusplus
}
#endif
