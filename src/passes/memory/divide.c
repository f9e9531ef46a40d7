/* A product that sums over a wide tensor, such as an MLP's hidden layer or the heads of attention, can take it a piece
 * at a time. If the steps behind that tensor can make one piece each, it never exists whole:
 *
 *     y = x + f(h A) B    becomes    y = (x + f(h A1) B1) + f(h A2) B2
 *
 * Unlike bands of rows, pieces read each weight once. They keep their step's solver and packed weights, and are cut
 * only where the solver would round anyway, so no bit changes. */
#include "passes/match.h"
#include "passes/memory/planner.h"

enum { MOST_MEMBERS = 64, MOST_PIECES = 16 };

typedef struct {
    Value whole;
    int reads; /* by the members */
    /* Its latest piece. */
    Value piece;
    int axis;
    Span span;
} Member;

/* The values behind a product. Those that nothing else reads are its own, and only they are made in pieces. */
typedef struct {
    Graph *g;
    Member members[MOST_MEMBERS];
    int count;
    int64_t product_bytes; /* of its own matmuls, which are where the width comes from */
    bool has_attention;
} Region;

static Member *find_member(Region *r, const Node *x) {
    for (Member *m = r->members; m < r->members + r->count; m++)
        if (m->whole == x) return m;
    return NULL;
}

static bool is_own(const Member *m) { return m && m->reads == m->whole->uses; }

static bool has_coordinates(const Expr *expr) {
    for (int at = 0; at < expr->count; at++)
        if (expr->instrs[at].op == OP_INDEX) return true;
    return false;
}

static bool is_divisible(const Node *x) {
    if (x->constant || x->dtype != SNUG_F32 || has_coordinates(&x->expr)) return false;
    if (x->prim == PRIM_MATMUL) return x->offer->depth_cut && !x->piece.whole_depth;
    return is_view(x) || x->prim == PRIM_CONCAT || x->prim == PRIM_MAP || x->prim == PRIM_NORM ||
           x->prim == PRIM_ATTENTION;
}

/* This recursion and the next go no deeper than a region has members. */
static void note_read(Region *r, Value x) {
    Member *m = find_member(r, x);
    if (!m && r->count < MOST_MEMBERS && is_divisible(x)) *(m = &r->members[r->count++]) = (Member){x};
    if (!m || ++m->reads < x->uses) return;
    r->product_bytes += x->prim == PRIM_MATMUL ? node_bytes(x) : 0;
    r->has_attention |= x->prim == PRIM_ATTENTION;
    for (int i = x->prim == PRIM_MATMUL ? x->n_core : 0; i < x->n_in; i++) note_read(r, x->in[i]);
}

/* ---- Each of these returns a span of an axis of x, or NULL if it cannot be cut there ---- */

static Value take_piece(Region *r, Value x, int axis, Span span);

static int64_t volume_from(const Shape *shape, int axis) {
    int64_t elements = 1;
    for (; axis < shape->rank; axis++) elements *= shape->dim[axis];
    return elements;
}

/* The axis has to start where one of the input's does. */
static Value piece_of_reshape(Region *r, const Node *x, int axis, Span span) {
    const Shape *from = &x->in[0]->shape;
    int source = from->rank - 1;
    while (source > 0 && volume_from(from, source) < volume_from(&x->shape, axis)) source--;
    int64_t step = volume_from(&x->shape, axis + 1), source_step = volume_from(from, source + 1);
    if (volume_from(from, source) != volume_from(&x->shape, axis) || span.lo * step % source_step ||
        span.hi * step % source_step)
        return NULL;
    Value piece = take_piece(r, x->in[0], source, (Span){span.lo * step / source_step, span.hi * step / source_step});
    Shape shape = x->shape;
    shape.dim[axis] = length(span);
    return piece ? reshape(r->g, piece, shape) : NULL;
}

static Value piece_of_view(Region *r, const Node *x, int axis, Span span) {
    if (x->prim == PRIM_RESHAPE) return piece_of_reshape(r, x, axis, span);
    if (x->prim == PRIM_SLICE && x->slice.axis == axis) {
        Span moved = {span.lo + x->slice.start, span.hi + x->slice.start};
        return x->slice.step == 1 ? take_piece(r, x->in[0], axis, moved) : NULL;
    }
    Node view = *x;
    view.shape.dim[axis] = length(span);
    int source = x->prim == PRIM_TRANSPOSE ? (int)x->order->dim[axis] : axis;
    Value piece = x->in[0]->shape.dim[source] == 1 ? x->in[0] : take_piece(r, x->in[0], source, span);
    return piece ? same_view(r->g, &view, piece) : NULL;
}

static bool may_cut(const Node *x, int axis, Span span) {
    if (x->prim == PRIM_CONCAT) return axis != x->along.axis;
    int64_t grain = x->offer->grain.dim[axis];
    if (span.lo % grain || (span.hi % grain && span.hi < x->shape.dim[axis])) return false;
    if (x->prim == PRIM_MATMUL) return axis == x->shape.rank - 1;
    return x->prim != PRIM_ATTENTION || axis != x->attention.axis;
}

/* The parts of a concatenation are computed inside it, so they cannot be slices. */
static Value piece_of_step(Region *r, const Node *x, int axis, Span span) {
    if (!may_cut(x, axis, span) || x->n_in > MAX_OPERANDS) return NULL;
    Value in[MAX_OPERANDS];
    for (int i = 0; i < x->n_in; i++) {
        bool is_shared = (x->prim == PRIM_MATMUL && i < x->n_core) || x->in[i]->shape.dim[axis] == 1;
        in[i] = is_shared ? x->in[i] : take_piece(r, x->in[i], axis, span);
        if (!in[i] || (x->prim == PRIM_CONCAT && is_view(in[i]))) return NULL;
    }
    Node piece = *x;
    piece.in = in;
    piece.is_piece = true;
    piece.shape.dim[axis] = length(span);
    if (x->prim == PRIM_MATMUL) piece.piece.column = span.lo;
    return add_node(r->g, piece);
}

static Value take_piece(Region *r, Value x, int axis, Span span) {
    if (!is_own(find_member(r, viewed(x)))) return slice(r->g, x, axis, span.lo, length(span), 1);
    Member *m = find_member(r, x);
    if (m->piece && m->axis == axis && m->span.lo == span.lo && m->span.hi == span.hi) return m->piece;
    Value piece = (is_view(x) ? piece_of_view : piece_of_step)(r, x, axis, span);
    *m = (Member){x, m->reads, piece, axis, span};
    return piece;
}

/* ---- The product ---- */

/* The first piece has the product's epilogue, and each later one adds the sums so far. */
static Value sum_in_pieces(Region *r, const Node *product, int64_t depth) {
    static const Instr adding[] = {{OP_RESULT, SNUG_F32}, {OP_LOAD, SNUG_F32, .imm.i = 2}, {OP_ADD, SNUG_F32, {0, 1}}};
    Value sums = NULL, in[MAX_OPERANDS];
    Node piece = *product;
    piece.in = memcpy(in, product->in, product->n_in * sizeof(Value));
    piece.is_piece = true;
    piece.piece.whole_depth = last_extent(product->in[0]);
    Offer *later = pool_copy(r->g->pool, product->offer->continuation, 1, sizeof *later);
    later->choice = product->offer->choice;
    for (; piece.piece.depth < piece.piece.whole_depth; piece.piece.depth += depth) {
        Span span = {piece.piece.depth, min64(piece.piece.depth + depth, piece.piece.whole_depth)};
        if (!(in[0] = take_piece(r, product->in[0], product->shape.rank - 1, span))) return NULL;
        in[2] = sums = add_node(r->g, piece);
        piece.n_in = 3;
        piece.expr = (Expr){COUNT(adding), adding};
        piece.offer = later;
    }
    sums->strides = product->strides;
    return sums;
}

/* With many rows, bands of them do as well for an MLP. Attention needs all the rows of its keys. */
static bool is_worth_dividing(const Region *r, const Node *product, int64_t largest) {
    enum { FEWEST_BYTES = 128 << 10, MOST_ROWS = 512 };
    return r->product_bytes >= max64(2 * node_bytes(product), max64(FEWEST_BYTES, largest / 3)) &&
           (r->has_attention || volume(&product->shape) <= MOST_ROWS * last_extent(product));
}

/* A piece should be about as large as the result, but also has to hold whole heads. */
static Value divide_product(Graph *g, Value product, void *largest) {
    enum { MOST_TRIES = 8 };
    if (product->prim != PRIM_MATMUL || product->constant || !product->offer->continuation) return KEEP;
    Region r = {g};
    note_read(&r, product->in[0]);
    if (!is_worth_dividing(&r, product, *(int64_t *)largest)) return KEEP;
    int64_t whole = last_extent(product->in[0]), cut = product->offer->depth_cut;
    int64_t count = min64(r.product_bytes / node_bytes(product), MOST_PIECES);
    int64_t depth = max64(round_down(whole / count, cut), cut);
    Value sums = KEEP;
    for (int i = 0; !sums && i < MOST_TRIES && depth < whole; i++, depth += cut)
        sums = sum_in_pieces(&r, product, depth);
    g->is_divided |= sums != KEEP;
    return sums;
}

static int64_t largest_temporary(const Graph *g) {
    bool *is_output = NEW(g->pool, bool, g->n_nodes);
    for (int i = 0; i < g->n_outputs; i++) is_output[viewed(g->outputs[i].value)->id] = true;
    int64_t largest = 0;
    EACH_NODE (node, g)
        if (is_step(node) && !node->constant && !is_output[node->id]) largest = max64(largest, node_bytes(node));
    return largest;
}

void divide_products(Graph *g) { rewrite(g, divide_product, &(int64_t){largest_temporary(g)}); }
