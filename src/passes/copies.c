/* A value is computed in one place. Where two places want it, or it cannot be computed there, one gets a copy. */
#include "graph/builders.h"
#include "passes/passes.h"

static Value copy_before_reshape(Graph *g, Value node, void *context) {
    (void)context;
    if (node->prim != PRIM_RESHAPE || derive_strides(node)) return KEEP;
    return reshape(g, copy(g, node->in[0]), node->shape);
}

typedef struct {
    bool housed;       /* in an output port or a concatenation */
    bool reshaped;     /* by a view, which may rely on it being dense */
    double work_until; /* of all the steps up to it, in units of copying an element */
} Facts;

static bool is_computed(const Node *x) { return is_step(x) || x->prim == PRIM_CONCAT; }

static bool is_copy(const Node *x) { return x->prim == PRIM_MAP && x->expr.count == 1 && x->uses == 1; }

static void adopt_layout(Port *port) {
    const Node *x = port->value;
    if (x->prim != PRIM_TRANSPOSE) return;
    Shape dense = dense_strides(&x->in[0]->shape), strides = permuted(&dense, x->order);
    memcpy(port->tensor.strides, strides.dim, strides.rank * sizeof(int64_t));
}

/* Follows the transposes and reshapes above an output down to a value that can be given the port's layout. */
static void house_output(Graph *g, Port *port, Facts *facts) {
    if (port->tensor.any_layout) adopt_layout(port);
    Value views[2 * MAX_RANK], x = port->value;
    Shape strides = shape_from(port->tensor.rank, port->tensor.strides), split;
    int depth = 0;
    bool shared = x->uses > 1;
    for (; depth<COUNT(views); x = x->in[0], shared |= x->uses> 1) {
        if (x->prim == PRIM_TRANSPOSE) {
            Shape undo = inverse_order(x->order);
            strides = permuted(&strides, &undo);
        } else if (x->prim == PRIM_RESHAPE && is_dense(&x->shape, &strides)) {
            strides = dense_strides(&x->in[0]->shape);
        } else if (x->prim == PRIM_RESHAPE && is_copy(x->in[0]) &&
                   restride(&x->shape, &strides, &x->in[0]->shape, &split)) {
            strides = split;
        } else {
            break;
        }
        views[depth++] = x;
    }
    bool dense = is_dense(&x->shape, &strides);
    bool adapts = (x->prim == PRIM_MAP || x->prim == PRIM_CONV) && !shared; /* or its solver adds the copy */
    if (is_computed(x) && !x->constant && !facts[x->id].housed && (dense || adapts)) {
        facts[x->id].housed = true;
        x->is_final = !shared;
    } else {
        g->origin = x->origin;
        x = copy(g, x);
        x->constant = false;
        x->is_final = true;
        x->name = port->tensor.name;
    }
    if (!dense) x->strides = strides;
    while (depth) x = same_view(g, views[--depth], x);
    port->value = x;
}

static double work_of(const Node *node) {
    enum { PRODUCTS_PER_COPY = 100 };
    if (node->constant || !is_step(node)) return 0;
    double elements = (double)volume(&node->shape);
    if (node->prim != PRIM_CONV) return elements;
    return elements *
           (1 + (double)volume(&node->in[1]->shape) / (double)max64(last_extent(node), 1) / PRODUCTS_PER_COPY);
}

/* A part in place makes the whole concatenation live from its birth. That is not worth it for one that waits so long
 * that copying it hardly shows, like the skip connections of a U-Net. */
static bool waits_long(const Node *part, int latest, const Facts *facts) {
    enum { NEGLIGIBLE = 20 };
    double waited = latest > part->id ? facts[latest - 1].work_until - facts[part->id].work_until : 0;
    return part->uses > 1 && part->prim != PRIM_CONCAT && waited > NEGLIGIBLE * (double)volume(&part->shape);
}

static Value house_parts(Graph *g, Value node, void *context) {
    Facts *facts = context;
    if (node->prim != PRIM_CONCAT) return KEEP;
    Value *parts = pool_copy(g->pool, node->in, node->n_in, sizeof(Value));
    bool is_output = facts[node->id].housed; /* whose memory is there all the time */
    int latest = 0;
    for (int i = 0; i < node->n_in; i++) latest = (int)max64(latest, parts[i]->id);
    for (int i = 0; i < node->n_in; i++) {
        Value part = parts[i];
        Facts *known = &facts[part->id];
        if (is_computed(part) && part->constant == node->constant && !known->housed && !known->reshaped &&
            (is_output || !waits_long(part, latest, facts))) {
            known->housed = true;
        } else {
            parts[i] = copy(g, part);
            parts[i]->constant = node->constant;
        }
        parts[i]->is_part = true;
    }
    node->in = parts;
    return KEEP;
}

/* Behind a last axis of extent 1, another axis has dense rows, which it would lose in a concatenation. */
static bool relies_on_strides(const Node *view) {
    return view->prim == PRIM_RESHAPE || (view->prim == PRIM_TRANSPOSE && last_extent(view->in[0]) == 1);
}

void insert_copies(Graph *g) {
    rewrite(g, copy_before_reshape, NULL);
    Facts *facts = NEW(g->pool, Facts, g->n_nodes);
    for (int i = 0; i < g->n_outputs; i++) house_output(g, &g->outputs[i], facts);
    sweep(g);

    facts = NEW(g->pool, Facts, g->n_nodes);
    for (int i = 0; i < g->n_outputs; i++) facts[viewed(g->outputs[i].value)->id].housed = true;
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        if (relies_on_strides(node) || (is_view(node) && facts[id].reshaped)) facts[node->in[0]->id].reshaped = true;
    }
    double work = 0;
    EACH_NODE (node, g) facts[node->id].work_until = work += work_of(node);
    rewrite(g, house_parts, facts);
}

/* Of a literal, a constant input or a view of one: the same, on memory that the program owns. */
typedef struct {
    bool borrowed, wanted;
    Value twin;
} Ownership;

/* Maps and packs are the only solvers that read data of any alignment. */
static bool may_borrow(const Node *node) {
    return node->constant && (node->prim == PRIM_MAP || node->prim == PRIM_PACK);
}

static void read_twins(Graph *g, Ownership *owners) {
    const Graph before = *g;
    g->nodes = NULL;
    g->n_nodes = 0;
    EACH_NODE (node, &before) {
        APPEND(g->pool, g->nodes, g->n_nodes, node);
        Ownership *own = &owners[node->id];
        g->origin = node->origin;
        if (own->wanted) own->twin = is_view(node) ? same_view(g, node, owners[node->in[0]->id].twin) : copy(g, node);
        for (int i = 0; i < node->n_in && is_step(node) && !may_borrow(node); i++)
            if (owners[node->in[i]->id].borrowed) node->in[i] = owners[node->in[i]->id].twin;
    }
    sweep(g);
}

void own_constants(Graph *g) {
    Ownership *owners = NEW(g->pool, Ownership, g->n_nodes);
    EACH_NODE (node, g)
        owners[node->id].borrowed =
            is_view(node) ? owners[node->in[0]->id].borrowed : node->constant && !is_computed(node);
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        for (int i = 0; i < node->n_in; i++) {
            Ownership *input = &owners[node->in[i]->id];
            input->wanted |= input->borrowed && (is_view(node) ? owners[id].wanted : !may_borrow(node));
        }
    }
    read_twins(g, owners);
}
