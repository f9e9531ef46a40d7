/* The graph of primitives that every pass and solver works on. A node has one result, so it also stands for it. */
#pragma once

#include <math.h>

#include "base/expr.h"
#include "base/shape.h"

typedef enum {
    PRIM_INPUT,
    PRIM_CONSTANT,
    /* Views, which describe the bytes of their input anew. */
    PRIM_TRANSPOSE,
    PRIM_RESHAPE,
    PRIM_SLICE,
    PRIM_BROADCAST,
    /* Computes nothing: the planner puts each input where it belongs in the result. */
    PRIM_CONCAT,
    /* Steps, which a solver computes. builders.h says what each means. */
    PRIM_MAP,
    PRIM_REDUCE,
    PRIM_WINDOW,
    PRIM_NORM,
    PRIM_NORM_GRADIENT, /* only find_norms() makes it */
    PRIM_MATMUL,
    PRIM_ATTENTION, /* only fuse_attention() makes it */
    PRIM_CONV,
    PRIM_GATHER,
    PRIM_RESAMPLE,
    PRIM_SCATTER,
    PRIM_CUMSUM,
    PRIM_ARGSORT,
    PRIM_PACK, /* weights in the form that a solver reads, which only the back end understands */
    PRIM_COUNT,
} Prim;

typedef enum { FOLD_SUM, FOLD_PRODUCT, FOLD_MAX, FOLD_MIN, FOLD_ARGMAX, FOLD_REPLACE } Fold;
typedef enum { NORM_SOFTMAX, NORM_LOG_SOFTMAX, NORM_LAYER, NORM_RMS } NormKind;
typedef enum { CONV_FORWARD, CONV_BACKWARD_DATA, CONV_BACKWARD_WEIGHTS } Direction;

/* Which rows of a softmax are zeros, not NaN: none, those whose inputs are all -infinity, or all that would be NaN. */
typedef enum { UNGUARDED, ZEROS_IF_HIDDEN, ZEROS_FOR_NAN } Guard;

static inline bool gives_zeros(Guard guard, double largest_input) {
    return guard == ZEROS_FOR_NAN ? !isfinite(largest_input) : guard == ZEROS_IF_HIDDEN && largest_input == -INFINITY;
}

/* The inputs of a sum after the first, x, to which they broadcast. With SUM_FACTORS, it adds up x * factors. One down
 * columns may have all of them, and then has min(x - centres, ceiling) * row_scales in place of x; if it `squares`, the
 * same is in place of the factors. */
enum { SUM_FACTORS = 1, SUM_CENTRES, SUM_SCALES };

/* The inputs of a norm's gradient, which gives f32 and sums along the last axis. For a softmax, whose result is x, that
 * is x (dy - sum(dy x)). For a layer norm it is (g - mean(g) - u mean(g u)) scale, with u = (x - centre) scale and
 * g = dy gamma. There each row has one centre and one scale, and gamma may be missing. */
enum { NORM_DY, NORM_X, NORM_CENTRE, NORM_SCALE, NORM_GAMMA };

/* The inputs of a matmul after the first. One in f32 may have a single matrix of narrow weights. If those are integers,
 * it multiplies by (weights - zeros) * scales, where the last two are dense and have an element for each equal block.
 * A forward convolution may have the same, with those two for each channel and for weights of any type. */
enum { WEIGHTS = 1, SCALES, ZEROS };

/* The inputs of attention, which is softmax(scores(scale * q k^T)) v in f32. Along `axis`, k and v have their keys and
 * all else has the queries. The operands of `scores` follow v, and have the keys on their last axis. */
enum { QUERIES, KEYS, VALUES, SCORE_OPERANDS };

enum { MAX_SPATIAL = 3, MAX_OPERANDS = 16 };

/* On each spatial axis, tap k of output o reads input o * stride + k * dilation - pad, if that exists. The shapes say
 * how many outputs there are, so the far end needs no pad; the near one may be negative. */
typedef struct {
    int64_t size, stride, dilation, pad;
} Taps;

typedef struct {
    Direction direction;
    int64_t groups;
    Taps taps[MAX_SPATIAL];
    int fill; /* what the padding holds, in a forward convolution of bytes */
} Conv;

typedef struct Node Node;
typedef Node *Value;
struct Job;

typedef struct {
    double seconds;  /* on one thread, with the operands in its own cache */
    int64_t scratch; /* bytes */
} Cost;

/* What a solver promises for a step: to fill any box whose sides are multiples of `grain` or the end of an axis, with
 * bits that do not depend on the box, reading only needed_box() of each input. */
typedef struct Offer {
    const char *name;
    int variant;
    int choice; /* its place in Graph.choices */
    Shape grain;
    Cost (*cost)(const Node *node, const Box *box);
    uint32_t overwrites; /* bit i: the result may be stored over input i, if that has the same shape and strides */
    bool (*run)(const struct Job *job); /* false if an index was out of range; NULL on a GPU */
    const void *state;                  /* the solver's own */
    /* Unless this is 0, it also serves pieces of a matmul: see Node.piece. Their columns keep to the grain, and their
     * depth to multiples of this. A piece of the depth after the first has the continuation, if there is one, and adds
     * input 2 in place of the epilogue. */
    int64_t depth_cut;
    const struct Offer *continuation;
} Offer;

struct Node {
    Prim prim;
    Dtype dtype;
    Shape shape;
    Shape
        strides; /* a view's follow from its input's; a step's are dense unless a port or the planner says otherwise */

    /* The first n_core inputs are the primitive's own. The rest belong to `expr`: they have the node's rank, and
     * extent 1 where they broadcast. A map has only those. Any step up to PRIM_CONV may have an epilogue. */
    Value *in;
    int n_in, n_core;
    Expr expr;

    union {
        int port;         /* PRIM_INPUT */
        const void *data; /* PRIM_CONSTANT: dense, and perhaps not aligned */
        const Shape *order;
        struct {
            int axis;
            int64_t start, step;
        } slice;
        struct {
            int axis;
            Fold fold;
            const char *fault; /* what an index out of range stands for, or NULL */
            Span reach;        /* unless empty, it holds each index of output i, less level_with(node, i) */
        } along;               /* PRIM_CONCAT, and PRIM_GATHER to PRIM_ARGSORT */
        struct {
            Fold fold;
            uint32_t axes;
            bool squares;
            float ceiling;
        } reduce; /* see SUM_FACTORS */
        struct {
            Fold fold;
            Taps taps[MAX_SPATIAL];
        } window;
        struct {
            NormKind kind;
            float epsilon;
            Guard guard;
        } norm;
        struct {
            int axis;
            float scale;
            Guard guard;
            Expr scores;
        } attention;
        Conv conv;
        struct {
            int64_t column, depth; /* of its packed weights, at which it starts */
            int64_t whole_depth;   /* 0 if it sums all of that */
        } piece;                   /* PRIM_MATMUL, after divide_products() */
        struct {
            int64_t channels; /* of its reader's result, per index of the first axis; 0 if any may need all */
        } pack;
    };

    bool constant;       /* the same on every run, so the constant block computes it */
    bool is_piece;       /* of a step that the planner divided */
    bool is_final;       /* it lives in an output port, and no step reads it */
    bool is_part;        /* of a concatenation, whose strides it will get */
    const char *name;    /* of the user's tensor that it holds, or NULL */
    const char *origin;  /* the user's ops that it came from */
    const Offer *offer;  /* steps, once solvers are chosen */
    const char *problem; /* its key in the tuning database, or that of the step whose solver added it; or NULL */

    /* Set by sweep(). */
    int id;   /* its place in the order */
    int uses; /* operand positions and output ports that read it */
};

typedef struct {
    snug_tensor tensor; /* complete, with strides */
    Value value;        /* of an input, NULL */
    int64_t bytes;      /* from its first element to the end of its last */
} Port;

/* Solvers, as "name:variant", in the order in which steps get them. */
typedef struct {
    const char **names;
    int count;
} Choices;

typedef struct {
    Pool *pool;
    Value *nodes; /* each after its inputs */
    int n_nodes;
    Port *inputs, *outputs;
    int n_inputs, n_outputs;
    bool is_exact;               /* as in snug_options */
    bool multiplies_bf16;        /* the processor has an instruction for that */
    bool is_for_gpu;             /* which does all steps that are not constant */
    bool recomputes;             /* some values are computed twice, to save memory */
    bool is_divided;             /* some products are made in pieces, for the same reason */
    bool is_swept;               /* no node has been added or replaced since sweep() */
    const char *origin;          /* given to the nodes that are being added */
    struct Evaluated *evaluated; /* what evaluate() has worked out */
    Choices choices;
} Graph;

#define EACH_NODE(node, g) \
    for (Value *at_ = (g)->nodes, *end_ = at_ + (g)->n_nodes, node; at_ != end_ && ((node) = *at_); at_++)

static inline bool is_view(const Node *node) { return node->prim >= PRIM_TRANSPOSE && node->prim <= PRIM_BROADCAST; }
static inline bool is_step(const Node *node) { return node->prim >= PRIM_MAP; }
static inline int64_t last_extent(const Node *x) { return x->shape.rank ? x->shape.dim[x->shape.rank - 1] : 1; }
static inline bool has_narrow_weights(const Node *x) {
    bool is_product = x->prim == PRIM_MATMUL || (x->prim == PRIM_CONV && x->conv.direction == CONV_FORWARD);
    return is_product && x->in[0]->dtype == SNUG_F32 && x->in[WEIGHTS]->dtype != SNUG_F32;
}
/* Whether a matmul or a convolution takes both operands as they are, four bytes to a lane. */
static inline bool multiplies_quads(const Node *x) {
    if (x->prim != PRIM_MATMUL && (x->prim != PRIM_CONV || x->conv.direction == CONV_BACKWARD_WEIGHTS)) return false;
    return is_int8(x->in[0]->dtype) ? x->in[1]->dtype == SNUG_S8 : x->in[0]->dtype == SNUG_BF16;
}
/* The input that lies as far along the axis of a gather or resampling as `output` does. */
static inline int64_t level_with(const Node *node, int64_t output) {
    return (int64_t)((__int128)output * node->in[0]->shape.dim[node->along.axis] / node->shape.dim[node->along.axis]);
}
static inline int64_t key_count(const Node *node) { return node->in[KEYS]->shape.dim[node->attention.axis]; }
static inline int64_t node_bytes(const Node *node) { return bytes_of(node->dtype, volume(&node->shape)); }

const char *prim_name(Prim prim);
Graph *graph_create(Pool *pool);

/* Appends a copy of `node`, with its own input array, after checking its size. Strides and constness are derived. */
Value add_node(Graph *g, Node node);

/* Derives a view's strides from its input's. False for a reshape that no strides can express: it is then called dense,
 * which a copy of its input has to make true before memory is planned. */
bool derive_strides(Node *view);

/* How far a view's first element lies from its input's, in elements. */
int64_t view_offset(const Node *view);

/* Whether the elements along the last axis are next to each other. */
bool has_dense_rows(const Node *node);

/* Whether each pixel of a convolution or window depends on the same pixel of its input, and on no other. */
bool is_pointwise(const Node *node, const Taps *taps);

/* The type of what the primitive computes, before any epilogue. */
Dtype core_dtype(const Node *node);

/* The multiply-adds of a step's direct formula. */
double products_of(const Node *step);

/* Whether a run may fail for an index that is out of range. */
bool checks_indices(const Graph *g);

/* The value under all of x's views. */
const Node *viewed(const Node *x);

/* Names x, unless it has a name. What it transposes or reshapes is named too, since such views tend to cancel while the
 * tensor lives on in another layout. */
void give_name(Value x, const char *name);

/* Whether x is one known number, however it is broadcast. */
bool is_scalar(const Node *x, Number *value);

/* Drops the nodes that no output needs, and numbers the rest and counts their uses. */
void sweep(Graph *g);

/* Rebuilds the graph in order, then sweeps. A rule sees a node whose inputs are already rewritten, and returns KEEP or
 * an equal value that it found or built. `uses` stays true for the nodes that it reaches through inputs, or too high.
 */
typedef Value (*Rule)(Graph *g, Value node, void *context);
#define KEEP NULL
void rewrite(Graph *g, Rule rule, void *context);

/* The part of a step's or a concatenation's input that a box of its result needs. */
Box needed_box(const Node *node, int input, const Box *box);

/* The same for one axis of the input, before it is cut to the input's extent. */
Span needed_span(const Node *node, int input, int axis, const Box *box);
