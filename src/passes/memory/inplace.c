/* A result may be stored over a value of the same layout, if no element of that is read after it is overwritten. */
#include "passes/memory/planner.h"

static bool same_layout(const Node *a, const Node *b) {
    return dtypes[a->dtype].bits == dtypes[b->dtype].bits && same_shape(&a->shape, &b->shape) &&
           same_shape(&a->strides, &b->strides);
}

/* The step itself may read the victim only element by element, as its solver allows. */
static bool reads_in_place(const Planner *p, const Node *step, const Storage *victim) {
    for (int i = 0; i < step->n_in; i++) {
        const Alias *x = alias_of(p, step->in[i]);
        if (x->storage == victim && !(step->offer->overwrites >> i & 1 && !x->offset && same_layout(step->in[i], step)))
            return false;
    }
    return true;
}

static bool stays_ahead_in(const Sweep *sweep, const Course *course, int reader, int input, int writer) {
    const Node *const *steps = course->sequence->steps;
    int axis = course->chain.banding.axis;
    Span intact = owned_rows(steps[writer], steps[course->chain.end - 1], axis, sweep->rows);
    for (const Band *band = sweep->bands; band < sweep->bands + sweep->n_bands; band++) {
        if (band->step == writer) intact.lo = band->rows.hi;
        if (band->step != reader) continue;
        Span read = needed_rows(steps[reader], input, axis, band->rows);
        if (!contains(intact, (Span){max64(read.lo, 0), min64(read.hi, steps[writer]->shape.dim[axis])})) return false;
    }
    return true;
}

/* Whether another step of the chain reads only rows that its own stream will overwrite later. */
static bool stays_ahead(const Course *course, int reader, int input, int writer) {
    if (!reads_by_rows(course->planner, course->sequence->steps[reader], input, course->chain.banding.axis))
        return false;
    for (const Stream *stream = course->streams; stream < course->streams + course->n_streams; stream++)
        for (int i = 0; i < stream->n_sweeps; i++)
            if (!stays_ahead_in(&stream->sweeps[i], course, reader, input, writer)) return false;
    return true;
}

bool may_overwrite(const Course *course, int writer, const Storage *victim) {
    const Planner *p = course->planner;
    const Chain *chain = &course->chain;
    const Node *const *steps = course->sequence->steps;
    const Storage *result = storage_of(p, steps[writer]);
    if (result->root != steps[writer] || result->bytes != victim->bytes || !reads_in_place(p, steps[writer], victim))
        return false;
    for (int at = chain->first; at < chain->end; at++) {
        if (at != writer && storage_of(p, steps[at]) == victim) return false;
        for (int i = 0; at != writer && i < steps[at]->n_in; i++)
            if (storage_of(p, steps[at]->in[i]) == victim &&
                !(same_layout(victim->root, result->root) && stays_ahead(course, at, i, writer)))
                return false;
    }
    return true;
}

/* Later operands go first, and so a fused sum's addend does. */
const Storage *find_victim(const Course *course, int writer, const bool *taken) {
    const Planner *p = course->planner;
    const Chain *chain = &course->chain;
    for (int at = writer; at >= chain->first; at--) {
        const Node *step = course->sequence->steps[at];
        for (int i = step->n_in - 1; i >= 0; i--) {
            const Storage *x = storage_of(p, step->in[i]);
            if (x->class == BUFFER_TEMPORARY && x->first < chain->first && x->last < chain->end &&
                !taken[x->root->id] && may_overwrite(course, writer, x))
                return x;
        }
    }
    return NULL;
}
