/* Finds the storage of every value, and each storage's class. A view lies in its input, and a part in its
 * concatenation. */
#include "passes/memory/planner.h"

static int count_aligned_axes(const Node *node, const Node *root, int64_t offset) {
    int axis = 0;
    for (Shape inner = node->shape; axis < inner.rank && axis < root->shape.rank; axis++) {
        int64_t extent = inner.dim[axis];
        if (extent != root->shape.dim[axis]) break;
        inner.dim[axis] = 1;
        int64_t highest = offset;
        for (int i = axis + 1; i < inner.rank; i++) highest += (inner.dim[i] - 1) * max64(node->strides.dim[i], 0);
        if (extent > 1 && (node->strides.dim[axis] != root->strides.dim[axis] || highest >= root->strides.dim[axis]))
            break;
    }
    return axis;
}

static void place_parts(Alias *aliases, const Node *concat) {
    Alias at = aliases[concat->id];
    at.storage->joined_axes |= 1U << concat->along.axis;
    for (int i = 0; i < concat->n_in; i++) {
        Value part = concat->in[i];
        part->strides = concat->strides;
        aliases[part->id] = at;
        at.offset += part->shape.dim[concat->along.axis] * concat->strides.dim[concat->along.axis];
    }
}

static Storage *new_storage(Pool *pool, const Node *root) {
    Storage *storage = NEW(pool, Storage, 1);
    BufferClass class = root->prim == PRIM_INPUT      ? BUFFER_INPUT
                        : root->prim == PRIM_CONSTANT ? BUFFER_LITERAL
                                                      : BUFFER_TEMPORARY;
    *storage = (Storage){root,
                         class,
                         class == BUFFER_INPUT ? root->port : 0,
                         bytes_of(root->dtype, span_of(&root->shape, &root->strides)),
                         -1,
                         -1};
    return storage;
}

static void join_storages(Planner *p, Graph *g) {
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        if (!is_view(node) && !p->aliases[id].storage) p->aliases[id].storage = new_storage(g->pool, node);
        if (node->prim == PRIM_CONCAT) place_parts(p->aliases, node);
    }
    EACH_NODE (node, g) {
        Alias *alias = &p->aliases[node->id];
        if (is_view(node)) {
            derive_strides(node);
            *alias = p->aliases[node->in[0]->id];
            alias->offset += view_offset(node);
        }
        alias->aligned_axes = count_aligned_axes(node, alias->storage->root, alias->offset);
    }
}

static void note_step(Planner *p, Pool *pool, const Node *step) {
    Sequence *sequence = step->constant ? &p->constants : &p->main;
    Storage *result = p->aliases[step->id].storage;
    if (result->first < 0) result->first = sequence->count;
    result->last = sequence->count;
    for (int i = 0; i < step->n_in; i++) {
        Storage *read = p->aliases[step->in[i]->id].storage;
        if (read->root->constant == step->constant) {
            read->last = sequence->count;
        } else if (read->class != BUFFER_PERSISTENT) {
            read->class = BUFFER_PERSISTENT;
            p->weight_bytes += read->bytes;
        }
    }
    APPEND(pool, sequence->steps, sequence->count, step);
}

void find_aliases(Planner *p, Graph *g) {
    p->aliases = NEW(g->pool, Alias, g->n_nodes);
    join_storages(p, g);
    for (int port = 0; port < g->n_outputs; port++) {
        Storage *storage = p->aliases[g->outputs[port].value->id].storage;
        storage->class = BUFFER_OUTPUT;
        storage->port = port;
    }
    EACH_NODE (node, g) {
        if (is_step(node) && volume(&node->shape)) note_step(p, g->pool, node);
        for (int axis = 0; axis < node->shape.rank; axis++)
            if (node->shape.dim[axis] == 1) node->strides.dim[axis] = 0;
    }
}
