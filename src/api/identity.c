#include "api/identity.h"

static uint64_t mix_literal(uint64_t hash, const Node *node, const Model *model) {
    enum { SMALL = 256 };
    if (!model && node_bytes(node) > SMALL) return MIX(hash, (int64_t)(uintptr_t)node->data);
    for (int i = 0; model && i < model->n_files; i++) {
        uintptr_t offset = (uintptr_t)node->data - (uintptr_t)model->files[i].data;
        if (offset < model->files[i].size) return MIX(hash, i, (int64_t)offset);
    }
    return checksum(node->data, node_bytes(node), hash);
}

static uint64_t mix_taps(uint64_t hash, const Node *node, const Taps *taps) {
    return checksum(taps, (node->shape.rank - 2) * sizeof *taps, hash);
}

static uint64_t mix_conv(uint64_t hash, const Node *node) {
    return mix_taps(MIX(hash, node->conv.direction, node->conv.groups, node->conv.fill), node, node->conv.taps);
}

static uint64_t mix_offer(uint64_t hash, const Offer *offer) {
    return mix_text(MIX(hash, offer->variant), offer->name);
}

/* See Proposal.pack for what may decide a layout. */
static uint64_t mix_reader(uint64_t hash, const Node *reader) {
    hash = MIX(hash, reader->in[0]->dtype);
    if (reader->prim != PRIM_CONV) return hash;
    hash = mix_offer(hash, reader->offer);
    Shape image = reader->shape;
    image.dim[0] = 1;
    return mix_conv(reader->conv.direction == CONV_FORWARD ? hash : mix_shape(hash, &image), reader);
}

static uint64_t mix_expr(uint64_t hash, const Expr *expr) {
    for (const Instr *instr = expr->instrs; instr && instr < expr->instrs + expr->count; instr++)
        hash = MIX(hash, instr->op, instr->dtype, instr->arg[0], instr->arg[1], instr->arg[2], instr->imm.i);
    return hash;
}

/* Every primitive is listed, so that the compiler misses a new one. */
static uint64_t mix_parameters(uint64_t hash, const Node *node, const Node *reader, const Model *model) {
    switch (node->prim) {
    case PRIM_INPUT: return MIX(hash, node->port);
    case PRIM_ATTENTION: return MIX(hash, node->id);
    case PRIM_CONSTANT: return mix_literal(hash, node, model);
    case PRIM_TRANSPOSE: return mix_shape(hash, node->order);
    case PRIM_SLICE: return MIX(hash, node->slice.axis, node->slice.start, node->slice.step);
    case PRIM_REDUCE:
        return checksum(&node->reduce.ceiling, sizeof(float),
                        MIX(hash, node->reduce.fold, node->reduce.axes, node->reduce.squares));
    case PRIM_WINDOW: return mix_taps(MIX(hash, node->window.fold), node, node->window.taps);
    case PRIM_NORM:
    case PRIM_NORM_GRADIENT: return checksum(&node->norm, sizeof node->norm, hash);
    case PRIM_CONV: return mix_conv(hash, node);
    case PRIM_PACK: return mix_reader(hash, reader);
    case PRIM_CONCAT:
    case PRIM_GATHER:
    case PRIM_RESAMPLE:
    case PRIM_SCATTER:
    case PRIM_CUMSUM:
    case PRIM_ARGSORT: return MIX(hash, node->along.axis, node->along.fold);
    case PRIM_RESHAPE:
    case PRIM_BROADCAST:
    case PRIM_MAP:
    case PRIM_MATMUL:
    case PRIM_COUNT: break;
    }
    return hash;
}

const uint64_t *identify_constants(Pool *pool, const Graph *g, const Model *model, uint64_t seed) {
    uint64_t *identities = NEW(pool, uint64_t, g->n_nodes);
    const Node **readers = NEW(pool, const Node *, g->n_nodes);
    EACH_NODE (node, g)
        for (int i = 0; i < node->n_in; i++) readers[node->in[i]->id] = node;
    EACH_NODE (node, g) {
        if (!node->constant) continue;
        uint64_t hash = mix_shape(mix_shape(MIX(seed, node->prim, node->dtype), &node->shape), &node->strides);
        for (int i = 0; i < node->n_in; i++) hash = MIX(hash, (int64_t)identities[node->in[i]->id]);
        if (node->offer) hash = mix_offer(hash, node->offer);
        identities[node->id] = mix_parameters(mix_expr(hash, &node->expr), node, readers[node->id], model);
    }
    return identities;
}
