/* A matmul reads narrow weights as they are, so that they stay narrow in memory and on the way from it. */
#include "graph/builders/checks.h"
#include "passes/match.h"
#include "passes/passes.h"

enum { MOST_VIEWS = 6 };

typedef struct {
    const Node *at[MOST_VIEWS];
    int count;
} Views;

static bool is_level(const Node *x) { return is_int8(x->dtype) || dtypes[x->dtype].bits == 4; }

/* Goes down through reshapes, transposes, and casts between f32 and 16-bit floats. */
static Value descend(Value x, Views *views) {
    for (; views->count < MOST_VIEWS; x = x->in[0]) {
        if (x->prim == PRIM_RESHAPE || x->prim == PRIM_TRANSPOSE)
            views->at[views->count++] = x;
        else if (!is_op(x, OP_CAST) || !(x->dtype == SNUG_F32 ? is_half_float(x->in[0]->dtype)
                                                              : is_half_float(x->dtype) && is_op(x->in[0], OP_MUL)))
            break;
    }
    return x;
}

/* NULL if that would take a copy. */
static Value apply_views(Graph *g, const Views *views, Value x) {
    for (int i = views->count - 1; i >= 0; i--) {
        x = same_view(g, views->at[i], x);
        if (is_view(x) && !derive_strides(x)) return NULL;
    }
    return x;
}

/* A parameter that broadcasts to `split`, which is the matrix w with its axes cut into blocks, as a matrix with an
 * element for each block. NULL if its elements do not stand for equal blocks. */
static Value per_block(Graph *g, Value parameter, const Shape *split, const Node *w) {
    Shape counts = SHAPE(1, 1);
    int64_t seen[2] = {1, 1};
    for (int axis = 0; axis < split->rank; axis++) {
        int side = seen[0] >= w->shape.dim[0];
        if (parameter->shape.dim[axis] > 1 && counts.dim[side] < seen[side]) return NULL;
        counts.dim[side] *= parameter->shape.dim[axis];
        seen[side] *= split->dim[axis];
    }
    return seen[0] == w->shape.dim[0] ? reshape(g, parameter, counts) : NULL;
}

/* The flat step in between keeps the layout pass from handing the copy its source's strides. */
static Value as_dense(Graph *g, Value x) {
    return reshape(g, copy(g, reshape(g, x, SHAPE(volume(&x->shape)))), x->shape);
}

/* Sets in[WEIGHTS], in[SCALES] and in[ZEROS] from scale * (levels - zero). */
static bool find_levels(Graph *g, Value x, const Views *views, Value *in) {
    Value scale = x->dtype == SNUG_F32 ? peel(&x, OP_MUL) : NULL, zero = peel(&x, OP_SUB);
    Shape split = x->shape;
    if (x->prim == PRIM_RESHAPE) x = x->in[0];
    if (!scale || !is_op(x, OP_CAST) || !is_level(x = x->in[0]) || x->shape.rank != 2) return false;
    Shape blocks = broadcast_shapes(g, &scale->shape, zero ? &zero->shape : &scale->shape);
    in[SCALES] = per_block(g, broadcast(g, scale, blocks), &split, x);
    in[ZEROS] = per_block(g, broadcast(g, zero ? zero : scalar_like(g, scale, 0), blocks), &split, x);
    Value w = in[WEIGHTS] = apply_views(g, views, reshape(g, x, split));
    if (!w || !in[SCALES]) return false;
    int last = w->shape.rank - 1;
    for (int side = 1; side >= 0; side--) {
        if (w->shape.dim[last] != x->shape.dim[side] || w->strides.dim[last] != x->strides.dim[side] ||
            w->strides.dim[last - 1] != x->strides.dim[!side])
            continue;
        for (int i = SCALES; i <= ZEROS; i++) in[i] = as_dense(g, with_rank(g, move_axis(g, in[i], side, 1), last + 1));
        return true;
    }
    return false;
}

/* Weights that change are read where they lie, whole bytes and vectors at a time. */
static bool can_be_read(const Value *in, int count) {
    enum { WIDEST_VECTOR = 16, MANY_ROWS = 64 };
    const Node *w = in[WEIGHTS];
    int64_t block = count > SCALES ? last_extent(w) / last_extent(in[SCALES]) : 1;
    if (block > 1 && block < last_extent(w) && block % WIDEST_VECTOR) return false;
    if (w->constant) return true;
    if (is_half_float(w->dtype) && volume(&in[0]->shape) >= MANY_ROWS * last_extent(in[0])) return false;
    bool starts_on_bytes = w->strides.dim[w->shape.rank - 2] % 2 == 0 && viewed(w)->prim == PRIM_INPUT &&
                           volume(&w->shape) == volume(&viewed(w)->shape);
    return has_dense_rows(w) && (dtypes[w->dtype].bits > 4 || starts_on_bytes);
}

static Value read_narrow(Graph *g, Value node, void *context) {
    (void)context;
    if (node->prim != PRIM_MATMUL || node->dtype != SNUG_F32 || node->constant || multiplies_quads(node) ||
        !has_weights(node) || !volume(&node->shape) || last_extent(node->in[0]) < 2 || last_extent(node) < 2)
        return KEEP;
    Views views = {0};
    Value source = descend(node->in[WEIGHTS], &views), in[ZEROS + 1] = {node->in[0]};
    Node narrow = *node;
    narrow.in = in;
    narrow.n_in = narrow.n_core = is_half_float(source->dtype) ? SCALES : ZEROS + 1;
    bool found = is_half_float(source->dtype) ? !!(in[WEIGHTS] = apply_views(g, &views, source))
                                              : find_levels(g, source, &views, in);
    return found && can_be_read(in, narrow.n_in) ? add_node(g, narrow) : KEEP;
}

/* The bf16 that x was widened from, or NULL. */
static Value as_bf16(Graph *g, Value x) {
    Value narrow = before_widening(g, x);
    return narrow != x && narrow->dtype == SNUG_BF16 ? narrow : NULL;
}

/* A convolution whose weights change is left to the f32 solvers, which take more layouts. */
static Value multiply_bf16(Graph *g, Value node, void *context) {
    enum { SHALLOWEST = 16 };
    (void)context;
    bool suits = node->prim == PRIM_MATMUL || (node->prim == PRIM_CONV && node->conv.direction == CONV_FORWARD &&
                                               node->conv.groups == 1 && node->in[1]->constant);
    if (!suits || node->dtype != SNUG_F32 || !volume(&node->shape)) return KEEP;
    int64_t depth = last_extent(node->in[0]), rows = volume(&node->shape) / last_extent(node);
    if (depth % 2 || depth < SHALLOWEST || (rows < SHALLOWEST && !node->in[1]->constant)) return KEEP;
    Node narrow = *node;
    narrow.in = (Value[]){as_bf16(g, node->in[0]), as_bf16(g, node->in[1])};
    return narrow.in[0] && narrow.in[1] ? add_node(g, narrow) : KEEP;
}

void keep_weights_narrow(Graph *g) {
    if (g->multiplies_bf16) rewrite(g, multiply_bf16, NULL);
    rewrite(g, read_narrow, NULL);
}
