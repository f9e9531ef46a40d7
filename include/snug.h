/* snug compiles a neural-network graph into a program whose memory is planned to the byte, and runs it.
 *
 *   build or load a graph -> snug_compile -> query ports and sizes -> snug_execute
 *
 * A call that can fail returns a status and, if `error` is not NULL, fills it with a message that names the file, op or
 * tensor and the cause. The library never prints, exits or aborts. It copies what it is given, unless stated. */
#ifndef SNUG_H
#define SNUG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SNUG_API __attribute__((visibility("default")))

enum { SNUG_MAX_RANK = 12, SNUG_ALIGNMENT = 64, SNUG_UNKNOWN = -1 };

typedef enum {
    SNUG_OK,
    SNUG_INVALID,     /* the graph, file or argument is wrong */
    SNUG_UNSUPPORTED, /* valid, but snug cannot run it */
    SNUG_IO,
    SNUG_NO_MEMORY,
    SNUG_OVER_LIMIT, /* no plan fits the limit; the message states the least that would */
    SNUG_INTERNAL,
} snug_status;

typedef struct {
    char message[1024];
} snug_error;

typedef enum {
    SNUG_UNDEFINED,
    SNUG_F32,
    SNUG_F16,
    SNUG_BF16,
    SNUG_F8_E4M3,
    SNUG_F8_E5M2,
    SNUG_S64,
    SNUG_S32,
    SNUG_S8,
    SNUG_U8,
    SNUG_S4, /* two to a byte, the even element in the low half */
    SNUG_U4,
    SNUG_BOOLEAN, /* one byte */
    SNUG_F64,     /* this and those below have no fast kernels */
    SNUG_U32,
    SNUG_S16,
    SNUG_U16,
} snug_dtype;

/* A logical tensor. Its name is its identity: ops that mention the same name are connected. */
typedef struct {
    const char *name;
    snug_dtype dtype; /* SNUG_UNDEFINED: inferred */
    int rank;         /* SNUG_UNKNOWN: inferred, like any extent that is SNUG_UNKNOWN */
    int64_t shape[SNUG_MAX_RANK];
    int64_t strides[SNUG_MAX_RANK]; /* in elements; read only if `strided` */
    bool strided;                   /* otherwise any layout will do, and a port is row-major */
    bool constant;                  /* an input that is given once, to snug_bind */
    bool any_layout;                /* an output that is dense in the order of axes that is cheapest: see its port */
} snug_tensor;

/* ---- Graphs ---- */

typedef struct snug_graph snug_graph;

typedef enum { SNUG_ATTR_INTS, SNUG_ATTR_FLOATS, SNUG_ATTR_STRING } snug_attr_type;

/* A scalar is a list of one; a flag is the integer 0 or 1. */
typedef struct {
    const char *name;
    snug_attr_type type;
    size_t count;
    const int64_t *ints;
    const float *floats;
    const char *string;
} snug_attr;

/* Kinds, operands and attributes are those of oneDNN Graph or, given an opset, of ONNX: see docs/ops.md. */
typedef struct {
    const char *kind, *name;
    const char *const *inputs, *const *outputs;
    const snug_attr *attrs;
    size_t n_inputs, n_outputs, n_attrs;
    int opset;
} snug_op;

SNUG_API snug_status snug_graph_create(snug_graph **graph, snug_error *error);

/* Reads a JSON graph, an ONNX model or a saved program, told apart by content. The file may be deleted or replaced, but
 * not written to, while the graph exists; nor may a saved program's while a program compiled from it does. */
SNUG_API snug_status snug_graph_load(const char *path, snug_graph **graph, snug_error *error);

SNUG_API void snug_graph_free(snug_graph *graph);

/* Describes a tensor; only inputs need it. `data`, if not NULL, makes it a constant with that value, and is not copied:
 * it must outlive the graph. */
SNUG_API snug_status snug_graph_add_tensor(snug_graph *graph, const snug_tensor *tensor, const void *data,
                                           snug_error *error);

/* Ops may come in any order. */
SNUG_API snug_status snug_graph_add_op(snug_graph *graph, const snug_op *op, snug_error *error);

/* If any tensor is marked, the marked ones are the outputs. Otherwise they are those that no op reads. */
SNUG_API snug_status snug_graph_mark_output(snug_graph *graph, const char *name, snug_error *error);

/* Fixes the shape of an input, and with it any symbolic extent that it shares with others. It may be called again
 * between compilations. */
SNUG_API snug_status snug_graph_set_shape(snug_graph *graph, const char *name, int rank, const int64_t *shape,
                                          snug_error *error);

/* Lists the inputs in the order of their ports, with the shapes known so far. The list lasts as long as the graph. */
SNUG_API snug_status snug_graph_inputs(snug_graph *graph, const snug_tensor **inputs, size_t *count, snug_error *error);

/* Whether an input's value decides a shape, as that of ONNX Reshape's second input does. Such an input has to be made a
 * constant, with snug_graph_add_tensor, before the graph is compiled. */
SNUG_API bool snug_graph_needs_value(const snug_graph *graph, const char *name);

/* Writes a graph of oneDNN Graph's kinds as JSON, with the types and shapes that can be inferred, but no values. A
 * tensor whose name is not a number gets the lowest free id, in order of first mention. */
SNUG_API snug_status snug_graph_save_json(const snug_graph *graph, const char *path, snug_error *error);

/* ---- Partitions, for a host that runs the ops that snug cannot ---- */

typedef struct {
    bool supported;    /* otherwise it is one op, such as a Wildcard, for the host to run */
    snug_graph *graph; /* of a supported partition, to compile; its programs have the ports below, in their order */
    const snug_op *ops;
    const size_t *op_indices;            /* each op's place in the order in which they were added */
    const snug_tensor *inputs, *outputs; /* as declared: complete an input with snug_graph_add_tensor */
    const void *const *input_values;     /* per input, the value that came with the graph, or NULL */
    size_t n_ops, n_inputs, n_outputs;
} snug_partition;

/* Splits the graph into as few partitions as can run one after another, and lists them in that order. End ops, and ops
 * that no output needs, are in none. The partitions and their graphs belong to `graph`: changing one of them counts as
 * changing it. */
SNUG_API snug_status snug_graph_partition(snug_graph *graph, const snug_partition **partitions, size_t *count,
                                          snug_error *error);

/* ---- Compilation ---- */

typedef struct snug_program snug_program;

typedef enum {
    SNUG_PLANNER_PACKED,   /* byte offsets */
    SNUG_PLANNER_REFCOUNT, /* whole slots, recycled as oneDNN Graph does */
    SNUG_PLANNER_NONE,     /* no reuse, for debugging */
} snug_planner;

typedef enum { SNUG_CPU, SNUG_CUDA } snug_device;

typedef struct {
    void *(*allocate)(void *context, size_t bytes, size_t alignment);
    void (*release)(void *context, void *memory, size_t bytes);
    void *context;
} snug_allocator;

#define SNUG_SMALLEST (-1)

/* Reads a limit as people write it: 4096, 512KiB, 1.5M or 2MB. */
SNUG_API snug_status snug_parse_size(const char *text, int64_t *bytes, snug_error *error);

/* All zeros means the defaults. */
typedef struct {
    int threads; /* default: the CPUs that the process may use */
    snug_planner planner;
    int64_t arena_limit;      /* in bytes, or SNUG_SMALLEST */
    int64_t memory_limit;     /* on arena plus persistent bytes */
    bool exact;               /* rules out Winograd and its kin, and allows for bound scales that are not finite */
    bool no_chains;           /* runs each op over its whole tensor, for comparison */
    bool plan_only;           /* touches no weight and allocates no block: the program can be queried, but not run */
    bool caller_arena;        /* the program keeps no arena of its own: every snug_execute brings one */
    bool unaligned_arena;     /* the caller's may start anywhere: snug_arena_bytes includes room to align it */
    bool flush_subnormals;    /* runs take them for zero, on every thread: some processors are slow on them */
    const char *solver;       /* forces this solver on every op that it accepts */
    const char *isa;          /* caps the instruction set: avx512, avx2, neon or baseline; default: $SNUG_ISA */
    snug_allocator allocator; /* supplies the persistent block and the arenas, in the memory of the device */
    snug_device device;       /* see docs/cuda.md; there, `isa` is sm_80 or sm_90 */
    int gpu;                  /* CUDA's number for it */
    bool tf32;                /* a GPU may round the operands of f32 products to 11 bits */
    bool atomics;             /* a GPU may add the parts of a sum in any order, so bits may differ from run to run */
} snug_options;

/* Compiles `graph` for the shapes it declares. The program keeps no pointer into `graph`. NULL `options` means the
 * defaults. On failure *program is NULL.
 *
 * Packed weights that a living program of this graph has, from the same allocator, are shared and not made again. So
 * compiling for another shape is cheap. A program with constant inputs shares nothing. */
SNUG_API snug_status snug_compile(const snug_graph *graph, const snug_options *options, snug_program **program,
                                  snug_error *error);

SNUG_API void snug_program_free(snug_program *program);

/* Trouble that did not stop the compilation, such as a damaged tuning database; or NULL. */
SNUG_API const char *snug_program_warning(const snug_program *program);

/* Compiles `graph` and writes it with its options and packed weights. snug_graph_load and snug_compile open the file on
 * any CPU and in any later release: the saved options stand in for the defaults, and the packed weights are shared
 * through the file's mapping if they suit, or else made again. */
SNUG_API snug_status snug_save(const snug_graph *graph, const snug_options *options, const char *path,
                               snug_error *error);

/* Ports have their final type, shape and strides, and last as long as the program. Constants whose value came with the
 * graph are not ports. */
SNUG_API size_t snug_input_count(const snug_program *program);
SNUG_API size_t snug_output_count(const snug_program *program);
SNUG_API const snug_tensor *snug_input(const snug_program *program, size_t index);
SNUG_API const snug_tensor *snug_output(const snug_program *program, size_t index);

/* The bytes from a port's first element to the end of its last. */
SNUG_API size_t snug_tensor_bytes(const snug_tensor *tensor);

SNUG_API size_t snug_arena_bytes(const snug_program *program);      /* every temporary byte of one run */
SNUG_API size_t snug_persistent_bytes(const snug_program *program); /* packed weights and other constants */
SNUG_API size_t snug_shared_bytes(const snug_program *program);     /* of those, what earlier programs had already */

/* A caller who no longer needs `input` may pass its buffer as `output` too. */
typedef struct {
    size_t input, output;
} snug_inplace_pair;

SNUG_API const snug_inplace_pair *snug_inplace_pairs(const snug_program *program, size_t *count);

/* ---- Execution ---- */

/* Reads the constant inputs (`inputs` has an entry per input; the others are ignored) and keeps what it derives from
 * them, never the pointers. A program with constant inputs needs this before it runs, and again for new values. It is
 * the only call that changes a program, and may not overlap a run. Unless the program is `exact`, it refuses a scale
 * above 2^64 that it would fold into weights. */
SNUG_API snug_status snug_bind(snug_program *program, const void *const *inputs, snug_error *error);

/* Runs once, allocating nothing. `inputs` and `outputs` have an entry per port (those of constants are ignored),
 * aligned for their type. An output may overlap no other port, except as an in-place pair. `arena` has snug_arena_bytes
 * bytes, aligned to SNUG_ALIGNMENT unless the options say otherwise, and any content. Threads that bring an arena each
 * run at once; those that pass NULL take turns on the program's own. */
SNUG_API snug_status snug_execute(const snug_program *program, const void *const *inputs, void *const *outputs,
                                  void *arena, snug_error *error);

/* Puts a run on `stream`, a cudaStream_t, and returns; on the CPU, it runs at once. The arena is device memory. So
 * should the tensors be, aligned to 16 bytes: any other is copied through a buffer that the program allocates when it
 * first needs it. On a GPU, snug_execute is this on the default stream, and then snug_wait. */
SNUG_API snug_status snug_enqueue(const snug_program *program, const void *const *inputs, void *const *outputs,
                                  void *arena, void *stream, snug_error *error);

/* Fails if any of the program's runs, on any stream, has met an index out of range since the last wait. */
SNUG_API snug_status snug_wait(const snug_program *program, void *stream, snug_error *error);

/* Whether that can happen at all. If not, a run's results can be used on its stream without waiting. */
SNUG_API bool snug_checks_indices(const snug_program *program);

/* ---- Dumps: see docs/dump.md ---- */

/* All zeros means the plan as text. */
typedef struct {
    const char *format;      /* text, json, csv, dot or html */
    const char *title;       /* such as the model's file name */
    const char *why;         /* instead of the plan, says as text where this tensor lives, and why */
    const snug_graph *graph; /* the program's source, if it is at hand: html then shows other arena limits too */
    void *const *outputs;    /* if not NULL, runs on these and `inputs` for a second, and adds each step's time */
    const void *const *inputs;
} snug_dump_options;

/* Describes the plan, in UTF-8 that the caller frees with snug_text_free. Unless it is to be timed, the program may be
 * a plan only. On failure *text is NULL. */
SNUG_API snug_status snug_dump(const snug_program *program, const snug_dump_options *options, char **text,
                               snug_error *error);

/* The same for the graph of primitives after a pass of the compiler, as text (or NULL), json or dot. */
SNUG_API snug_status snug_dump_graph(const snug_graph *graph, const snug_options *options, const char *after_pass,
                                     const char *format, char **text, snug_error *error);

SNUG_API void snug_text_free(char *text);

/* ---- Tuning ---- */

/* A distinct convolution of the graph, or on a GPU a matmul too, once all its candidates are timed. Solvers are named
 * as in snug_options. */
typedef struct {
    const char *op, *problem;
    int count; /* of the steps that have this problem */
    const char *untuned_solver, *best_solver;
    double untuned_seconds, best_seconds;
} snug_tuned_step;

/* Any of the functions may be NULL. What they are given lasts until they return. */
typedef struct {
    void (*progress)(void *context, const char *solver, size_t done, size_t total);
    void (*result)(void *context, const snug_tuned_step *step);
    void (*warning)(void *context, const char *message); /* called at most once, if the timings could not be stored */
    void *context;
} snug_tuning_observer;

/* Times every solver on each convolution of the graph and stores the results in the user's tuning database, where later
 * compilations for this processor and thread count find them. `inputs` are as for snug_execute, constants included, or
 * NULL for zeros. `options` and `observer` may be NULL. */
SNUG_API snug_status snug_tune(const snug_graph *graph, const snug_options *options, const void *const *inputs,
                               const snug_tuning_observer *observer, snug_error *error);

#ifdef __cplusplus
}
#endif
#endif
