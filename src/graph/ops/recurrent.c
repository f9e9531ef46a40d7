/* Recurrent layers, unrolled over their fixed number of steps. A row's variant is its number of gates. */
#include <strings.h>

#include "graph/ops/compose.h"

enum { SIMPLE = 1, GRU = 3, LSTM = 4, MAX_STEPS = 4096 };
enum { INPUT, INPUT_WEIGHTS, RECURRENCE, BIASES, LENGTHS, FIRST_HIDDEN, FIRST_CELL, PEEPHOLES };

static void check_steps(Graph *g, int64_t steps) {
    if (steps > MAX_STEPS) fail(g->pool, SNUG_UNSUPPORTED, "a sequence may have at most %d steps", MAX_STEPS);
}

/* One direction of a layer. The states are [batch][width]. */
typedef struct {
    const Call *call;
    int direction;
    int64_t width;
    Value recurrence, recurrent_bias, peepholes;
    Value hidden, cell;
} Layer;

/* The activations are one list, with as many for each direction as the kind of layer uses. */
static Value activate(Graph *g, const Layer *layer, int index, Value x) {
    int kind = layer->call->row->variant, per_direction = kind == SIMPLE ? 1 : kind - 1;
    const ModelAttr *given = find_attr(layer->call, "activations");
    const char *name = given ? given->attr.string : kind == SIMPLE || index ? "Tanh" : "Sigmoid";
    for (int skip = given ? layer->direction * per_direction + index : 0; skip && strchr(name, ','); skip--)
        name = strchr(name, ',') + 1;
    name = pool_printf(g->pool, "%.*s", (int)strcspn(name, ","), name);
    if (!strcasecmp(name, "Sigmoid")) return unary(g, OP_SIGMOID, x);
    if (!strcasecmp(name, "Tanh")) return unary(g, OP_TANH, x);
    if (!strcasecmp(name, "Relu")) return clamp(g, x, 0, INFINITY);
    fail(g->pool, SNUG_UNSUPPORTED, "activation '%s' is not supported, only Sigmoid, Tanh and Relu", name);
}

static Value open_gate(Graph *g, const Layer *layer, int activation, Value x) {
    double limit = attr_float(layer->call, "clip");
    return activate(g, layer, activation, clamp(g, x, -limit, limit));
}

static Value gates(Graph *g, const Layer *layer, Value all, int first, int count) {
    return all ? slice(g, all, 1, first * layer->width, count * layer->width, 1) : NULL;
}

static Value recur(Graph *g, const Layer *layer, Value hidden, int first, int count) {
    Value product = matmul(g, hidden, gates(g, layer, layer->recurrence, first, count));
    return add_optional(g, product, gates(g, layer, layer->recurrent_bias, first, count));
}

/* Each step is given the input's share of all the gates. */
static void simple_step(Graph *g, Layer *layer, Value input) {
    layer->hidden = open_gate(g, layer, 0, add(g, input, recur(g, layer, layer->hidden, 0, 1)));
}

static void gru_step(Graph *g, Layer *layer, Value input) {
    Value hidden = layer->hidden;
    Value opened = open_gate(g, layer, 0, add(g, gates(g, layer, input, 0, 2), recur(g, layer, hidden, 0, 2)));
    Value update = gates(g, layer, opened, 0, 1), reset = gates(g, layer, opened, 1, 1);
    Value recalled = attr_int(layer->call, "linear_before_reset") ? mul(g, reset, recur(g, layer, hidden, 2, 1))
                                                                  : recur(g, layer, mul(g, reset, hidden), 2, 1);
    Value candidate = open_gate(g, layer, 1, add(g, gates(g, layer, input, 2, 1), recalled));
    layer->hidden = add(g, mul(g, one_minus(g, update), candidate), mul(g, update, hidden));
}

static Value lstm_gate(Graph *g, const Layer *layer, Value sums, int index) {
    Value peephole = gates(g, layer, layer->peepholes, index, 1);
    return open_gate(g, layer, 0,
                     add_optional(g, gates(g, layer, sums, index, 1), peephole ? mul(g, peephole, layer->cell) : NULL));
}

static void lstm_step(Graph *g, Layer *layer, Value input) {
    enum { IN, OUT, FORGET, CANDIDATE };
    Value sums = add(g, input, recur(g, layer, layer->hidden, 0, LSTM)), in = lstm_gate(g, layer, sums, IN);
    Value forget = attr_int(layer->call, "input_forget") ? one_minus(g, in) : lstm_gate(g, layer, sums, FORGET);
    Value candidate = open_gate(g, layer, 1, gates(g, layer, sums, CANDIDATE, 1));
    layer->cell = add(g, mul(g, forget, layer->cell), mul(g, in, candidate));
    layer->hidden = mul(g, lstm_gate(g, layer, sums, OUT), activate(g, layer, 2, layer->cell));
}

/* A direction's part of an operand, whose shape is checked. NULL if it was left out. */
static Value part(Graph *g, const Layer *layer, int input, Shape shape) {
    const Call *call = layer->call;
    Value x = call->in[input];
    if (!x) return NULL;
    if (attr_int(call, "layout") && (input == FIRST_HIDDEN || input == FIRST_CELL)) x = move_axis(g, x, 1, 0);
    x = drop_axes(g, slice(g, x, 0, layer->direction, 1, 1), 1);
    require_shape(g, x, shape, pool_printf(g->pool, "a direction of '%s'", call->op->inputs[input]->tensor.name));
    return with_rank(g, x, 2);
}

static Value first_state(Graph *g, const Layer *layer, int input, int64_t batch) {
    Value given = part(g, layer, input, SHAPE(batch, layer->width));
    return given ? given : filled(g, layer->call->in[INPUT]->dtype, SHAPE(batch, layer->width), 0);
}

/* Runs over x[steps][batch][features], and returns the hidden states. A sequence that has ended keeps its state. */
static Value run_layer(Graph *g, Layer *layer, Value x, bool backwards) {
    int kind = layer->call->row->variant;
    int64_t steps = extent_of(x, 0), all = kind * layer->width;
    Value biases = part(g, layer, BIASES, SHAPE(2 * all)), lengths = layer->call->in[LENGTHS];
    Value weights = swap_last_axes(g, part(g, layer, INPUT_WEIGHTS, SHAPE(all, last_extent(x))));
    Value inputs = add_optional(g, matmul(g, x, weights), gates(g, layer, biases, 0, kind));
    layer->recurrence = swap_last_axes(g, part(g, layer, RECURRENCE, SHAPE(all, layer->width)));
    layer->recurrent_bias = gates(g, layer, biases, kind, kind);
    layer->peepholes = part(g, layer, PEEPHOLES, SHAPE(3 * layer->width));
    layer->hidden = first_state(g, layer, FIRST_HIDDEN, extent_of(x, 1));
    layer->cell = first_state(g, layer, FIRST_CELL, extent_of(x, 1));

    Value *outputs = NEW(g->pool, Value, steps);
    for (int64_t i = 0; i < steps; i++) {
        int64_t t = backwards ? steps - 1 - i : i;
        Layer before = *layer;
        (kind == SIMPLE ? simple_step
         : kind == GRU  ? gru_step
                        : lstm_step)(g, layer, drop_axes(g, slice(g, inputs, 0, t, 1, 1), 1));
        /* A state is computed in its place in the result, but a view is copied there. That lets the several maps and
         * products of gated steps form chains, in which each thread keeps to its own sequences. */
        outputs[t] = kind == SIMPLE ? layer->hidden : with_rank(g, layer->hidden, 4);
        if (!lengths) continue;
        Value is_running = above(g, along(g, lengths, layer->hidden, 0), (double)t);
        outputs[t] = keep_if(g, is_running, outputs[t], 0);
        layer->hidden = where(g, is_running, layer->hidden, before.hidden);
        layer->cell = where(g, is_running, layer->cell, before.cell);
    }
    if (lengths) { /* an empty sequence ends in zeros, as in ONNX Runtime */
        Value has_run = above(g, along(g, lengths, layer->hidden, 0), 0);
        layer->hidden = keep_if(g, has_run, layer->hidden, 0);
        layer->cell = keep_if(g, has_run, layer->cell, 0);
    }
    return reshape(g, concat(g, outputs, (int)steps, 0), SHAPE(steps, 1, extent_of(x, 1), layer->width));
}

static Value recurrent(Graph *g, const Call *call) {
    require_rank(g, call->in[INPUT], 3, "x");
    int batch_first = (int)attr_int(call, "layout"), directions = attr_is(call, "direction", "bidirectional") ? 2 : 1;
    Value x = move_axis(g, call->in[INPUT], batch_first, 0), outputs[2], hidden[2], cells[2];
    check_steps(g, extent_of(x, 0));
    for (int i = 0; i < directions; i++) {
        Layer layer = {call, i, last_extent(call->in[RECURRENCE])};
        outputs[i] = run_layer(g, &layer, x, i || attr_is(call, "direction", "reverse"));
        hidden[i] = with_rank(g, layer.hidden, 3);
        cells[i] = with_rank(g, layer.cell, 3);
    }
    call->out[1] = move_axis(g, concat(g, hidden, directions, 0), 0, batch_first);
    call->out[2] = move_axis(g, concat(g, cells, directions, 0), 0, batch_first);
    return move_axis(g, concat(g, outputs, directions, 1), 2, batch_first ? 0 : 2);
}

/* ---- Linear attention, whose state is a matrix for each value head ---- */

/* From [batch][steps][heads * width] to [batch][steps][groups][heads / groups][width], repeating heads if there are
 * fewer than groups. */
static Value by_group(Graph *g, Value x, int64_t heads, int64_t groups) {
    require_rank(g, x, 3, "a tensor of packed heads");
    REQUIRE(g, min64(heads, groups) > 0, "the numbers of heads must be positive");
    x = regroup(g, x, 2, 3, SHAPE(heads, last_extent(x) / heads));
    x = repeat(g, x, &SHAPE(1, 1, ceil_div(groups, heads), 1), REPEAT_EACH);
    return regroup(g, x, 2, 3, SHAPE(groups, extent_of(x, 2) / groups));
}

static Value step_of(Graph *g, Value x, int64_t t) { return slice(g, x, 1, t, 1, 1); }

static Value linear_attention(Graph *g, const Call *call) {
    enum { QUERY, KEY, VALUE, PAST, DECAY, RATE, GATED = 1, DELTA = 2 };
    int rule = (int[]){GATED | DELTA, GATED, DELTA, 0}[attr_choice(call, "update_rule")];
    REQUIRE(g, rule == (call->in[DECAY] ? GATED : 0) + (call->in[RATE] ? DELTA : 0),
            "the gated rules, and only they, take decay; the delta rules take beta");
    int64_t key_heads = attr_int(call, "kv_num_heads"),
            heads = attr_int(call, "v_num_heads") ? attr_int(call, "v_num_heads") : key_heads;
    Value query = by_group(g, call->in[QUERY], attr_int(call, "q_num_heads"), heads);
    Value key = by_group(g, call->in[KEY], key_heads, heads), value = by_group(g, call->in[VALUE], heads, heads);
    Value decay = rule & GATED ? swap_last_axes(g, unary(g, OP_EXP, by_group(g, call->in[DECAY], heads, heads))) : NULL;
    Value rate = rule & DELTA ? by_group(g, call->in[RATE], last_extent(call->in[RATE]), heads) : NULL;
    int64_t steps = extent_of(query, 1);
    check_steps(g, steps);

    Shape shape = SHAPE(extent_of(query, 0), heads, last_extent(key), last_extent(value));
    if (call->in[PAST]) require_shape(g, call->in[PAST], shape, "the past state");
    Value state = regroup(g, call->in[PAST] ? call->in[PAST] : filled(g, query->dtype, shape, 0), 1, 1, SHAPE(1));
    Value *states = NEW(g->pool, Value, steps + 1), *outputs = NEW(g->pool, Value, steps + 1);
    states[steps] = slice(g, state, 1, 0, 0, 1); /* so that no steps give empty results */
    outputs[steps] = matmul(g, slice(g, query, 1, 0, 0, 1), states[steps]);
    for (int64_t t = 0; t < steps; t++) {
        Value address = step_of(g, key, t), update = step_of(g, value, t);
        if (decay) state = mul(g, state, step_of(g, decay, t));
        if (rate) update = mul(g, step_of(g, rate, t), sub(g, update, matmul(g, address, state)));
        state = states[t] = add(g, state, mul(g, swap_last_axes(g, address), update));
        outputs[t] = matmul(g, step_of(g, query, t), state);
    }
    call->out[1] = reshape(g, state, shape);
    call->out[2] = concat(g, states, (int)steps + 1, 1);
    double scale = attr_float(call, "scale") != 0 ? attr_float(call, "scale") : 1 / sqrt((double)last_extent(key));
    return merge_axes(g, times(g, concat(g, outputs, (int)steps + 1, 1), scale), 2, 5);
}

#define OPERANDS "x weights recurrence biases? lengths? first_hidden?"
#define RECURRENT                                                                                     \
    ATTR("direction", ONE_OF("forward|reverse|bidirectional")), ATTR("hidden_size", INT, NO_DEFAULT), \
        ATTR("layout", FLAG), ATTR("clip", FLOAT, INFINITY), ATTR("activations", TEXT),               \
        ATTR("activation_alpha", FLOATS), ATTR("activation_beta", FLOATS)

const Op recurrent_ops[] = {
    {NULL, "RNN", recurrent, OPERANDS, "y? last_hidden?", ATTRS(RECURRENT), .variant = SIMPLE},
    {NULL, "GRU", recurrent, OPERANDS, "y? last_hidden?", ATTRS(RECURRENT, {"linear_before_reset", FLAG}),
     .variant = GRU},
    {NULL, "LSTM", recurrent, OPERANDS " first_cell? peepholes?", "y? last_hidden? last_cell?",
     ATTRS(RECURRENT, {"input_forget", FLAG}), .variant = LSTM},
    {NULL, "LinearAttention", linear_attention, "query key value past_state? decay? beta?", "y present_state states?",
     ATTRS({"q_num_heads", INT, REQUIRED}, {"kv_num_heads", INT, REQUIRED}, {"v_num_heads", INT, NO_DEFAULT},
           {"update_rule", ONE_OF("gated_delta|gated|delta|linear")}, {"scale", FLOAT, NO_DEFAULT},
           {"chunk_size", INT, 64}),
     MIXED},
    {0},
};
