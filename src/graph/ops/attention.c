/* ONNX's attention and rotary embedding. Inside this file, tensors are [batch][heads][sequence][width]. */
#include "graph/ops/compose.h"

/* A tensor of rank 3 has its heads side by side in the last axis. */
static Value split_heads(Graph *g, const Call *call, Value x, const char *heads_attribute) {
    if (rank_of(x) == 4) return x;
    require_rank(g, x, 3, "a tensor of packed heads");
    int64_t heads = attr_int(call, heads_attribute);
    REQUIRE(g, heads > 0 && last_extent(x) % heads == 0, "'%s' must be given, and divide the last extent of shape %s",
            heads_attribute, shape_of(g, x));
    return move_axis(g, regroup(g, x, 2, 3, SHAPE(heads, last_extent(x) / heads)), 2, 1);
}

static Value join_heads(Graph *g, const Call *call, Value y) {
    return rank_of(call->in[0]) == 4 ? y : merge_axes(g, move_axis(g, y, 1, 2), 2, 4);
}

/* ---- Attention ---- */

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_LENGTHS };

static Value with_past(Graph *g, const Call *call, int input, int past) {
    Value x = split_heads(g, call, call->in[input], "kv_num_heads");
    return call->in[past] ? concat(g, (Value[]){call->in[past], x}, 2, 2) : x;
}

/* Consecutive heads of `a` share one head of `b`. */
static Value grouped_product(Graph *g, Value a, Value b) {
    int64_t heads = extent_of(a, 1), groups = extent_of(b, 1);
    REQUIRE(g, groups && heads % groups == 0, "%lld query heads cannot share %lld key or value heads", (long long)heads,
            (long long)groups);
    if (groups == heads || groups == 1) return matmul(g, a, b);
    Value y = matmul(g, regroup(g, a, 1, 2, SHAPE(groups, heads / groups)), regroup(g, b, 1, 2, SHAPE(groups, 1)));
    return merge_axes(g, y, 1, 3);
}

/* A mask may stop short of the last keys, which are then hidden. */
static Value apply_mask(Graph *g, Value scores, Value mask) {
    bool is_boolean = mask->dtype == SNUG_BOOLEAN;
    mask = with_rank(g, is_boolean ? mask : cast(g, mask, scores->dtype), 4);
    mask = pad_axis(g, mask, 3, 0, max64(last_extent(scores) - last_extent(mask), 0),
                    scalar_like(g, mask, is_boolean ? 0 : -INFINITY));
    check_broadcasts_to(g, mask, scores);
    return is_boolean ? keep_if(g, mask, scores, -INFINITY) : add(g, scores, mask);
}

/* The queries come after the past keys or, in a cache of fixed size, are the last of its valid keys. */
static Value apply_window(Graph *g, const Call *call, Value scores) {
    Value key = coordinates(g, SNUG_S32, scores, 3), query = coordinates(g, SNUG_S32, scores, 2);
    if (call->in[PAST_KEY]) query = plus(g, query, (double)extent_of(call->in[PAST_KEY], 2));
    if (call->in[KEY_LENGTHS]) {
        Value lengths = along(g, cast(g, call->in[KEY_LENGTHS], SNUG_S32), scores, 0);
        query = add(g, query, plus(g, lengths, (double)-extent_of(scores, 2)));
        scores = keep_if(g, less(g, key, lengths), scores, -INFINITY);
    }
    int64_t left = attr_int(call, "left_window_size");
    int64_t right = attr_int(call, "is_causal") ? 0 : attr_int(call, "right_window_size");
    if (left >= 0) scores = keep_if(g, above(g, sub(g, key, query), -(double)left - 1), scores, -INFINITY);
    return right >= 0 ? keep_if(g, below(g, sub(g, key, query), (double)right + 1), scores, -INFINITY) : scores;
}

static Value attention(Graph *g, const Call *call) {
    REQUIRE(g, !call->in[PAST_KEY] == !call->in[PAST_VALUE], "past keys and past values come together");
    REQUIRE(g, !call->in[PAST_KEY] || !call->in[KEY_LENGTHS], "past keys and key lengths exclude each other");
    int64_t exposed = attr_int(call, "qk_matmul_output_mode");
    REQUIRE(g, exposed >= 0 && exposed < 4, "qk_matmul_output_mode must be 0 to 3");
    Value query = split_heads(g, call, call->in[QUERY], "q_num_heads");
    Value key = call->out[1] = with_past(g, call, KEY, PAST_KEY),
          value = call->out[2] = with_past(g, call, VALUE, PAST_VALUE);
    double scale = find_attr(call, "scale") ? attr_float(call, "scale") : 1 / sqrt((double)last_extent(query));
    double cap = attr_float(call, "softcap");

    Value scaled = times(g, grouped_product(g, query, swap_last_axes(g, key)), scale);
    Value capped = cap > 0 ? times(g, unary(g, OP_TANH, times(g, scaled, 1 / cap)), cap) : scaled;
    Value masked = apply_window(g, call, call->in[MASK] ? apply_mask(g, capped, call->in[MASK]) : capped);
    bool can_hide_all = call->in[MASK] || call->in[KEY_LENGTHS] || attr_int(call, "left_window_size") >= 0;
    Value weights = guarded_softmax(g, masked, can_hide_all ? ZEROS_IF_HIDDEN : UNGUARDED);
    call->out[3] = (Value[]){scaled, capped, masked, weights}[exposed];
    return join_heads(g, call, grouped_product(g, weights, value));
}

/* ---- Rotary embedding ---- */

/* The cosines or sines for each position, as [batch][1][sequence][pairs]. */
static Value rotation_table(Graph *g, const Call *call, int input, int64_t pairs) {
    Value table = call->in[input], positions = call->in[3];
    require_rank(g, table, positions ? 2 : 3, "a table of the rotation");
    REQUIRE(g, last_extent(table) == pairs, "a table has %lld angles for %lld pairs", (long long)last_extent(table),
            (long long)pairs);
    if (positions) table = regroup(g, take(g, table, positions, 0), 0, 1, positions->shape);
    return regroup(g, with_rank(g, table, 3), 1, 1, SHAPE(1));
}

static Value rotary_embedding(Graph *g, const Call *call) {
    Value x = split_heads(g, call, call->in[0], "num_heads");
    int64_t width = attr_int(call, "rotary_embedding_dim") ? attr_int(call, "rotary_embedding_dim") : last_extent(x),
            pairs = width / 2;
    int side = attr_int(call, "interleaved") ? 4 : 3; /* the axis that tells a pair's members apart */
    Value halves = regroup(g, slice(g, x, 3, 0, width, 1), 3, 4, side == 4 ? SHAPE(pairs, 2) : SHAPE(2, pairs));
    Value cosines = regroup(g, rotation_table(g, call, 1, pairs), side, side, SHAPE(1));
    Value sines = regroup(g, rotation_table(g, call, 2, pairs), side, side, SHAPE(1));
    Value re = slice(g, halves, side, 0, 1, 1), im = slice(g, halves, side, 1, 1, 1);
    Value turned[] = {sub(g, mul(g, re, cosines), mul(g, im, sines)), add(g, mul(g, re, sines), mul(g, im, cosines))};
    Value parts[] = {merge_axes(g, concat(g, turned, 2, side), 3, 5), slice(g, x, 3, width, last_extent(x) - width, 1)};
    return join_heads(g, call, concat(g, parts, 2, 3));
}

const Op attention_ops[] = {
    {NULL, "Attention", attention, "query key value mask? past_key? past_value? key_lengths?",
     "y present_key? present_value? scores?",
     ATTRS({"scale", FLOAT, NO_DEFAULT}, {"softcap", FLOAT, 0}, {"is_causal", FLAG}, {"left_window_size", INT, -1},
           {"right_window_size", INT, -1}, {"q_num_heads", INT, NO_DEFAULT}, {"kv_num_heads", INT, NO_DEFAULT},
           {"qk_matmul_output_mode", INT, 0}, {"softmax_precision", INT, NO_DEFAULT}),
     MIXED},
    {NULL, "RotaryEmbedding", rotary_embedding, "x cosines sines positions?",
     ATTRS({"interleaved", FLAG}, {"num_heads", INT, NO_DEFAULT}, {"rotary_embedding_dim", INT, NO_DEFAULT})},
    {0},
};
