/* A convolution reads constant narrow weights as they are, as a matmul does. This comes after simplify(), so it takes
 * in whatever scales were folded into them. */
#include "passes/match.h"
#include "passes/passes.h"

/* (levels - zero) * scale, all of one shape. The last two may be NULL. */
typedef struct {
    Value levels, zero, scale;
} Filter;

static bool is_narrow(Dtype dtype) { return is_half_float(dtype) || is_int8(dtype) || dtypes[dtype].bits == 4; }

static bool find_filter(Graph *g, Value x, int depth, Filter *f) {
    enum { DEEPEST = 12 };
    f->levels = x;
    if (is_narrow(x->dtype)) return true;
    bool is_map = (is_op(x, OP_CAST) || is_op(x, OP_SUB) || is_op(x, OP_MUL)) && same_extents(x, x->in[0]);
    if (depth == DEEPEST || x->dtype != SNUG_F32 || !(is_map || is_view(x)) || !find_filter(g, x->in[0], depth + 1, f))
        return false;
    if (is_view(x)) {
        f->levels = same_view(g, x, f->levels);
        if (f->zero) f->zero = same_view(g, x, f->zero);
        if (f->scale) f->scale = same_view(g, x, f->scale);
    } else if (is_op(x, OP_SUB)) {
        if (f->zero || f->scale) return false;
        f->zero = broadcast(g, x->in[1], x->shape);
    } else if (is_op(x, OP_MUL)) {
        Value before = f->scale ? without_repeats(g, f->scale) : NULL;
        f->scale = broadcast(g, before ? mul(g, before, without_repeats(g, x->in[1])) : x->in[1], x->shape);
    }
    return true;
}

/* A dense value for each channel of the result, or NULL if the parameter varies within a sum. */
static Value per_channel(Graph *g, const Node *conv, Value parameter, double otherwise) {
    Value x = parameter ? without_repeats(g, parameter) : scalar(g, SNUG_F32, otherwise);
    Shape channels = conv->shape;
    for (int axis = 0; axis < channels.rank - 1; axis++) channels.dim[axis] = 1;
    return is_per_channel(x) ? copy(g, broadcast(g, x, channels)) : NULL;
}

/* On a large image, Winograd's f32 weights save much more time than they cost memory. */
static bool suits_winograd(const Graph *g, const Node *conv) {
    enum { MANY_PIXELS = 512 };
    bool slides = false;
    for (int axis = 0; axis < conv->shape.rank - 2; axis++)
        slides |= conv->conv.taps[axis].size > 2 && conv->conv.taps[axis].stride == 1;
    return slides && !g->is_exact && volume(&conv->shape) >= MANY_PIXELS * last_extent(conv) * conv->shape.dim[0];
}

/* Thin filters are small, and have solvers of their own. */
static Value read_narrow_filter(Graph *g, Value conv, void *context) {
    enum { THIN = 16 };
    (void)context;
    if (conv->prim != PRIM_CONV || conv->conv.direction != CONV_FORWARD || conv->constant || !conv->in[1]->constant ||
        conv->in[1]->dtype != SNUG_F32 || conv->conv.groups > 1 || !volume(&conv->shape) ||
        min64(last_extent(conv), last_extent(conv->in[0])) < THIN || suits_winograd(g, conv))
        return KEEP;
    Filter f = {0};
    if (!find_filter(g, conv->in[1], 0, &f)) return KEEP;
    Node narrow = *conv;
    narrow.in = (Value[]){conv->in[0], f.levels, per_channel(g, conv, f.scale, 1), per_channel(g, conv, f.zero, 0)};
    narrow.n_in = narrow.n_core = is_float(f.levels->dtype) && !f.scale && !f.zero ? SCALES : ZEROS + 1;
    return narrow.in[SCALES] && narrow.in[ZEROS] ? add_node(g, narrow) : KEEP;
}

void keep_filters_narrow(Graph *g) { rewrite(g, read_narrow_filter, NULL); }
