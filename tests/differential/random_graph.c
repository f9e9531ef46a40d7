#include "maker.h"

enum { MAX_ELEMENTS = 60000 };

Shape shuffled_axes(Maker *m, int rank) {
    Shape order = {rank};
    for (int i = 0; i < rank; i++) {
        int j = roll(m->dice, 0, i);
        order.dim[i] = order.dim[j];
        order.dim[j] = i;
    }
    return order;
}

/* Sometimes gives a port its axes in another order, with gaps. */
static Wire *vary_layout(Maker *m, Wire *x) {
    if (!one_in(m->dice, 6) || !is_full(x, 1)) return x;
    Shape order = shuffled_axes(m, x->shape.rank), strides = order;
    for (int64_t i = 0, stride = 1; i < order.rank; stride *= x->shape.dim[order.dim[i++]])
        strides.dim[order.dim[i]] = stride += one_in(m->dice, 6);
    json_object_set_new(x->json, "stride", json_ints(strides));
    return x;
}

Wire *fresh(Maker *m, Dtype dtype, Shape shape, double scale) {
    Wire *x = sketch_weights(m->s, dtype, shape, scale);
    if (one_in(m->dice, 5)) json_object_del(x->json, "property_type");
    return vary_layout(m, x);
}

Wire *sibling(Maker *m, Wire *x, int free_axis) {
    Wire *found = x;
    for (int i = 0, seen = 0; i < m->n_wires; i++) {
        Shape shape = m->wires[i]->shape;
        if (free_axis >= 0) shape.dim[free_axis] = x->shape.dim[free_axis];
        if (m->wires[i] == x && !one_in(m->dice, 4)) continue;
        if (m->wires[i]->dtype == x->dtype && same_shape(&shape, &x->shape) && one_in(m->dice, ++seen))
            found = m->wires[i];
    }
    return found;
}

/* ---- Graphs ---- */

typedef enum { ODD, IMAGES, TOKENS, TALL_IMAGES, FLAVOURS } Flavour;

static const struct {
    Move *apply;
    int odds[FLAVOURS];
} moves[] = {
    {activated, {12, 20, 14, 10}}, {combined, {16, 20, 20, 14}}, {selected, {3, 1, 1, 0}},
    {converted, {5, 1, 2, 0}},     {requantized, {2, 1, 1, 0}},  {transposed, {9, 1, 4, 0}},
    {reshaped, {9, 1, 4, 0}},      {sliced, {9, 3, 3, 1}},       {expanded, {3, 0, 1, 0}},
    {joined, {9, 8, 4, 5}},        {padded, {2, 2, 1, 1}},       {gathered, {3, 0, 1, 0}},
    {scattered, {3, 1, 2, 0}},     {convolved, {6, 44, 1, 60}},  {pooled, {3, 10, 1, 8}},
    {resized, {1, 2, 0, 1}},       {unpooled, {2, 5, 1, 1}},     {differentiated, {2, 4, 1, 1}},
    {multiplied, {5, 1, 22, 0}},   {attended, {2, 1, 8, 0}},     {normalised, {5, 5, 14, 2}},
    {reduced, {5, 1, 2, 0}},       {widened, {0, 0, 4, 0}},      {propagated, {2, 1, 4, 0}},
    {correlated, {2, 2, 2, 0}},
};

static Wire *random_move(Maker *m, Flavour flavour, Wire *x) {
    int total = 0, chosen = 0;
    for (int i = 0; i < COUNT(moves); i++) total += moves[i].odds[flavour];
    for (int left = roll(m->dice, 0, total - 1); left >= moves[chosen].odds[flavour];)
        left -= moves[chosen++].odds[flavour];
    return moves[chosen].apply(m, x);
}

static Shape input_shape(Maker *m, Flavour flavour) {
    const Shape most[] = {SHAPE(6, 5, 7, 6, 3), SHAPE(3, 20, 48, 24), SHAPE(3, 90, 70), SHAPE(2, 12, 60, 14)};
    Shape shape = most[flavour];
    if (flavour == ODD) shape.rank = roll(m->dice, 0, shape.rank);
    bool is_large = flavour == ODD || one_in(m->dice, 5); /* those take most of the time */
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dim[axis] = roll(m->dice, 1, is_large || axis == 1 ? shape.dim[axis] : ceil_div(shape.dim[axis], 3));
    if (flavour == TALL_IMAGES) shape.dim[2] += is_large ? 60 : 24; /* many bands, so that windows slide */
    if (flavour != ODD && one_in(m->dice, 2)) shape.dim[0] = 1;
    return shape;
}

json_t *random_graph(Pool *pool, uint64_t seed) {
    Sketch sketch = new_sketch(pool);
    Dice dice = seeded_dice(seed);
    Maker m = {&sketch, &dice};
    Flavour flavour = roll(&dice, 0, FLAVOURS - 1);
    Shape shape = input_shape(&m, flavour);
    do m.wires[m.n_wires++] = vary_layout(&m, sketch_input(&sketch, SNUG_F32, shape));
    while (m.n_wires < 3 && one_in(&dice, 3));
    if (one_in(&dice, 4)) m.wires[m.n_wires++] = sketch_weights(&sketch, SNUG_F32, shape, 1);

    int n_inputs = m.n_wires, wanted = n_inputs + roll(&dice, 1, 20);
    for (int tries = 0; m.n_wires < wanted && (tries < 100 || m.n_wires == n_inputs); tries++) {
        Wire *x =
            m.wires[one_in(&dice, flavour == TALL_IMAGES ? 12 : 5) ? roll(&dice, 0, m.n_wires - 1) : m.n_wires - 1];
        if (volume(&x->shape) > MAX_ELEMENTS && m.n_wires > n_inputs) continue;
        Wire *y = random_move(&m, flavour, x);
        if (y) m.wires[m.n_wires++] = y;
    }
    for (int i = n_inputs; i < m.n_wires; i++)
        if (i == m.n_wires - 1 || one_in(&dice, 12)) sketch_output(&sketch, vary_layout(&m, m.wires[i]));
    return sketch.graph;
}
