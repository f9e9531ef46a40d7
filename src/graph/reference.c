/* What the steps other than products mean. */
#include <math.h>

#include "graph/reference_internal.h"

static Number load(const Tensor *t, int64_t offset) { return load_number(t->dtype, t->data, offset); }

/* ---- Folds ---- */

typedef struct {
    Fold fold;
    Dtype dtype;
    Number value;
    int64_t winner; /* of FOLD_ARGMAX */
} Folding;

static Folding start_fold(Fold fold, Dtype dtype) {
    Number identity = convert_number(dtype, SNUG_S64, (Number){.i = fold == FOLD_PRODUCT});
    if (fold == FOLD_MAX) identity = is_float(dtype) ? (Number){.f = -INFINITY} : (Number){.i = dtypes[dtype].lowest};
    if (fold == FOLD_MIN) identity = is_float(dtype) ? (Number){.f = INFINITY} : (Number){.i = dtypes[dtype].highest};
    return (Folding){fold, dtype, identity, -1};
}

static Number combine(Fold fold, Dtype dtype, Number so_far, Number x) {
    static const Opcode opcodes[] = {
        [FOLD_SUM] = OP_ADD, [FOLD_PRODUCT] = OP_MUL, [FOLD_MAX] = OP_MAX, [FOLD_MIN] = OP_MIN};
    return fold < FOLD_ARGMAX ? apply_opcode(opcodes[fold], dtype, so_far, x) : x;
}

/* The order in which NaN is the largest. */
static bool sorts_before(Dtype dtype, Number a, Number b) {
    return is_float(dtype) ? a.f < b.f || (isnan(b.f) && !isnan(a.f)) : a.i < b.i;
}

static void fold_in(Folding *f, Number x, int64_t position) {
    if (f->fold == FOLD_ARGMAX && f->winner >= 0 && !sorts_before(f->dtype, f->value, x)) return;
    f->value = combine(f->fold, f->dtype, f->value, x);
    f->winner = position;
}

static Number folded(const Folding *f) { return f->fold == FOLD_ARGMAX ? (Number){.i = f->winner} : f->value; }

static double deviation_of(const Step *step, double x, const Shape *index) {
    double centred = x - load_input(step, SUM_CENTRES, index).f, ceiling = step->node->reduce.ceiling;
    return (centred > ceiling ? ceiling : centred) * load_input(step, SUM_SCALES, index).f;
}

static Number reduce_element(const Step *step, const Shape *index) {
    const Node *node = step->node;
    Folding f = start_fold(node->reduce.fold, step->in->dtype);
    Box part = whole_box(&node->in[0]->shape);
    for (int axis = 0; axis < part.rank; axis++)
        if (!(node->reduce.axes >> axis & 1)) part.axis[axis] = (Span){index->dim[axis], index->dim[axis] + 1};
    Shape at = box_start(&part);
    for (int64_t i = 0, count = box_volume(&part); i < count; i++, next_index(&part, &at)) {
        Number term = load(step->in, offset_at(step->in, &at));
        if (node->n_core > SUM_CENTRES) term.f = deviation_of(step, term.f, &at);
        if (node->n_core > SUM_FACTORS) term.f *= node->reduce.squares ? term.f : load_input(step, SUM_FACTORS, &at).f;
        fold_in(&f, term, i);
    }
    return folded(&f);
}

static Number window_element(const Step *step, const Shape *index) {
    const Taps *taps = step->node->window.taps;
    const int64_t *extents = step->node->in[0]->shape.dim + 1;
    Box inside = {.rank = index->rank - 2};
    int64_t origin[MAX_SPATIAL] = {0};
    for (int axis = 0; axis < inside.rank; axis++) {
        origin[axis] = index->dim[axis + 1] * taps[axis].stride - taps[axis].pad;
        inside.axis[axis] = (Span){max64(0, ceil_div(-origin[axis], taps[axis].dilation)),
                                   min64(taps[axis].size, ceil_div(extents[axis] - origin[axis], taps[axis].dilation))};
    }
    Folding f = start_fold(step->node->window.fold, step->in->dtype);
    Shape tap = box_start(&inside), at = *index;
    for (int64_t left = box_volume(&inside); left; left--, next_index(&inside, &tap)) {
        int64_t position = 0;
        for (int axis = 0; axis < inside.rank; axis++) {
            at.dim[axis + 1] = origin[axis] + tap.dim[axis] * taps[axis].dilation;
            position = position * extents[axis] + at.dim[axis + 1];
        }
        fold_in(&f, load(step->in, offset_at(step->in, &at)), position);
    }
    return folded(&f);
}

/* ---- Indexing ---- */

/* Reads element `index` of the second input as a position along the step's axis of the first; -1 if out of range. */
static int64_t read_position(const Step *step, const Shape *index) {
    int64_t extent = step->node->in[0]->shape.dim[step->node->along.axis];
    int64_t position = load(&step->in[1], broadcast_offset(step, 1, index)).i;
    if (position < -extent || position >= extent) return -1;
    return position < 0 ? position + extent : position;
}

static bool gather_element(const Step *step, const Shape *index, Number *result) {
    Shape source = *index;
    int64_t position = source.dim[step->node->along.axis] = read_position(step, index);
    if (position >= 0) *result = load(step->in, broadcast_offset(step, 0, &source));
    return position >= 0;
}

static Number resample_element(const Step *step, const Shape *index) {
    const Node *node = step->node;
    int axis = node->along.axis;
    double sum = 0;
    Shape source = *index;
    for (Shape tap = *index; tap.dim[axis] < node->in[1]->shape.dim[axis]; tap.dim[axis] += node->shape.dim[axis]) {
        source.dim[axis] = load_input(step, 1, &tap).i;
        if (source.dim[axis] >= 0 && source.dim[axis] < node->in[0]->shape.dim[axis])
            sum += load_input(step, 2, &tap).f * load_input(step, 0, &source).f;
    }
    return (Number){.f = sum};
}

static bool fill_element(const Step *step, const Shape *index) {
    Number result = {0};
    if (step->node->prim == PRIM_REDUCE) result = reduce_element(step, index);
    if (step->node->prim == PRIM_WINDOW) result = window_element(step, index);
    if (step->node->prim == PRIM_RESAMPLE) result = resample_element(step, index);
    bool in_range = step->node->prim != PRIM_GATHER || gather_element(step, index, &result);
    finish_element(step, index, result);
    return in_range;
}

/* ---- Steps that work on whole lines ---- */

static int line_axis(const Node *node) {
    if (node->prim == PRIM_NORM || node->prim == PRIM_NORM_GRADIENT) return node->shape.rank - 1;
    return node->prim >= PRIM_SCATTER && node->prim <= PRIM_ARGSORT ? node->along.axis : -1;
}

typedef struct {
    const Tensor *tensor;
    int64_t first, stride;
    bool falls; /* when it is sorted */
} Line;

static Line line_at(const Tensor *t, const Shape *start, int axis) {
    return (Line){t, offset_at(t, start), t->strides[axis]};
}

static Number get(Line line, int64_t i) { return load(line.tensor, line.first + i * line.stride); }

static void set(Line line, int64_t i, Number x) {
    store_number(line.tensor->dtype, line.tensor->data, line.first + i * line.stride, x);
}

static void norm_line(const Step *step, Shape index, Line x, int64_t count) {
    NormKind kind = step->node->norm.kind;
    bool softmax = kind == NORM_SOFTMAX || kind == NORM_LOG_SOFTMAX;
    Folding f = start_fold(softmax ? FOLD_MAX : FOLD_SUM, SNUG_F32);
    for (int64_t i = 0; i < count; i++) fold_in(&f, get(x, i), i);
    double centre = softmax ? f.value.f : kind == NORM_LAYER ? f.value.f / (double)count : 0, total = 0;
    int64_t maxima = 0; /* their ones are kept apart, where they cannot swamp the rest of a logarithm's sum */
    for (int64_t i = 0; i < count; i++) {
        double centred = get(x, i).f - centre;
        maxima += softmax && centred == 0;
        total += softmax && centred != 0 ? exp(centred) : centred * centred;
    }
    double log_total = log1p(total + (double)(maxima - 1));
    total += (double)maxima;
    double deviation = sqrt(total / (double)count + step->node->norm.epsilon);
    for (int64_t i = 0; i < count; i++) {
        double centred = get(x, i).f - centre;
        double y = kind == NORM_SOFTMAX ? exp(centred) / total : softmax ? centred - log_total : centred / deviation;
        index.dim[index.rank - 1] = i;
        finish_element(step, &index, (Number){.f = gives_zeros(step->node->norm.guard, centre) ? 0 : y});
    }
}

static double input_or(const Step *step, int input, const Shape *index, double missing) {
    return input < step->node->n_core ? load_input(step, input, index).f : missing;
}

static void norm_gradient_line(const Step *step, Shape index, Line dy, int64_t count) {
    Line x = line_at(&step->in[NORM_X], &index, index.rank - 1);
    double centre = input_or(step, NORM_CENTRE, &index, 0), scale = input_or(step, NORM_SCALE, &index, 1);
    double sum = 0, overlap = 0;
    int64_t *i = &index.dim[index.rank - 1];
    for (*i = 0; *i < count; ++*i) {
        double g = get(dy, *i).f * input_or(step, NORM_GAMMA, &index, 1);
        sum += g;
        overlap += g * ((get(x, *i).f - centre) * scale);
    }
    for (*i = 0; *i < count; ++*i) {
        double g = get(dy, *i).f * input_or(step, NORM_GAMMA, &index, 1), u = (get(x, *i).f - centre) * scale;
        double dx = step->node->norm.kind == NORM_SOFTMAX ? u * (g - overlap)
                                                          : (g - (sum + u * overlap) / (double)count) * scale;
        finish_element(step, &index, (Number){.f = dx});
    }
}

static bool scatter_line(const Step *step, Shape index, Line x, Line y, int64_t count) {
    const Node *node = step->node;
    int axis = node->along.axis;
    Line updates = line_at(&step->in[2], &index, axis);
    for (int64_t i = 0; i < count; i++) set(y, i, get(x, i));
    for (int64_t i = 0; i < node->in[2]->shape.dim[axis]; i++) {
        index.dim[axis] = i;
        int64_t position = read_position(step, &index);
        if (position < 0) return false;
        set(y, position, combine(node->along.fold, node->dtype, get(y, position), get(updates, i)));
    }
    return true;
}

static void cumsum_line(Line x, Line y, int64_t count) {
    Folding f = start_fold(FOLD_SUM, x.tensor->dtype);
    for (int64_t i = 0; i < count; i++) {
        fold_in(&f, get(x, i), i);
        set(y, i, f.value);
    }
}

static Number sort_key(Line x, int64_t i) {
    Number key = get(x, i);
    return !x.falls ? key : is_float(x.tensor->dtype) ? (Number){.f = -key.f} : (Number){.i = ~key.i};
}

static bool position_before(Line x, int64_t a, int64_t b) {
    Dtype dtype = x.tensor->dtype;
    Number of_a = sort_key(x, a), of_b = sort_key(x, b);
    return a < b ? !sorts_before(dtype, of_b, of_a) : sorts_before(dtype, of_a, of_b);
}

/* Puts `position` into the heap's vacant `slot`, or as far below it as it belongs. */
static void sift_down(Line x, Line heap, int64_t count, int64_t slot, int64_t position) {
    for (int64_t child = 2 * slot + 1; child < count; slot = child, child = 2 * slot + 1) {
        child += child + 1 < count && position_before(x, get(heap, child).i, get(heap, child + 1).i);
        if (position_before(x, get(heap, child).i, position)) break;
        set(heap, slot, get(heap, child));
    }
    set(heap, slot, (Number){.i = position});
}

/* Heapsort, because qsort may allocate and cannot stride. */
static void argsort_line(Line x, int64_t elements, Line y, int64_t count) {
    for (int64_t i = count - 1; i >= 0; i--) sift_down(x, y, count, i, i);
    for (int64_t i = count; i < elements; i++)
        if (position_before(x, i, get(y, 0).i)) sift_down(x, y, count, 0, i);
    for (int64_t last = count - 1; last > 0; last--) {
        int64_t displaced = get(y, last).i;
        set(y, last, get(y, 0));
        sift_down(x, y, last, 0, displaced);
    }
}

static bool fill_line(const Step *step, const Shape *start, int axis) {
    Line x = line_at(step->in, start, axis), y = line_at(step->out, start, axis);
    int64_t count = step->node->shape.dim[axis];
    switch (step->node->prim) {
    case PRIM_NORM: norm_line(step, *start, x, count); return true;
    case PRIM_NORM_GRADIENT: norm_gradient_line(step, *start, x, count); return true;
    case PRIM_CUMSUM: cumsum_line(x, y, count); return true;
    case PRIM_ARGSORT:
        x.falls = step->node->along.fold == FOLD_MAX;
        argsort_line(x, step->node->in[0]->shape.dim[axis], y, count);
        return true;
    default: return scatter_line(step, *start, x, y, count);
    }
}

/* ---- Any step ---- */

bool reference_fill(const Node *node, const Tensor *in, const Tensor *out, const Box *box) {
    Step step = {node, in, out};
    if (!box_volume(box)) return true;
    if (node->prim == PRIM_MATMUL || node->prim == PRIM_CONV || node->prim == PRIM_ATTENTION) {
        (node->prim == PRIM_ATTENTION ? fill_attention : fill_product)(&step, box);
        return true;
    }
    int axis = line_axis(node);
    Box starts = *box;
    if (axis >= 0) starts.axis[axis] = (Span){0, 1};
    Shape index = box_start(&starts);
    bool in_range = true;
    do in_range &= axis < 0 ? fill_element(&step, &index) : fill_line(&step, &index, axis);
    while (next_index(&starts, &index));
    return in_range;
}

Shape reference_grain(const Node *node) {
    Shape grain = node->shape;
    bool shares_bytes = dtypes[node->dtype].bits < 8;
    for (int axis = 0; axis < grain.rank; axis++)
        grain.dim[axis] = shares_bytes || axis == line_axis(node) ? max64(grain.dim[axis], 1) : 1;
    return grain;
}
