/* Orders a chain's bands by demand: a step runs when a later one needs its rows, and makes each row once. */
#include "passes/memory.h"

int64_t count_images(const Node *step, int axis) {
    int64_t images = 1;
    for (int outer = 0; outer < axis; outer++) images *= step->shape.dim[outer];
    return images;
}

int64_t band_rows(const Node *step, Banding banding) {
    int64_t pixels = 1;
    for (int axis = banding.axis + 1; axis < step->shape.rank - 1; axis++) pixels *= step->shape.dim[axis];
    int64_t rows = round_up(ceil_div(banding.pixels, pixels), step->offer->grain.dim[banding.axis]);
    return min64(rows, step->shape.dim[banding.axis]);
}

Box band_box(const Node *step, int axis, int64_t image, Span rows) {
    Box box = whole_box(&step->shape);
    if (axis != UNBANDED) box.axis[axis] = rows;
    for (int outer = axis - 1; outer >= 0; image /= step->shape.dim[outer--])
        box.axis[outer] = (Span){image % step->shape.dim[outer], image % step->shape.dim[outer] + 1};
    return box;
}

/* An axis before the last needs nothing but the same axis of the box. */
Span needed_rows(const Node *step, int input, int axis, Span rows) {
    Box box;
    box.rank = step->shape.rank;
    box.axis[axis] = rows;
    box.axis[box.rank - 1] = (Span){0, last_extent(step)};
    return needed_span(step, input, axis, &box);
}

bool reads_same_rows(const Node *step, int input, int axis) {
    Span rows = needed_rows(step, input, axis, (Span){2, 3});
    return rows.lo == 2 && rows.hi == 3 && step->in[input]->shape.dim[axis] == step->shape.dim[axis];
}

bool reads_by_rows(const Planner *planner, const Node *step, int input, int axis) {
    const Node *x = step->in[input];
    if (x->shape.rank != step->shape.rank || x->prim == PRIM_PACK || alias_of(planner, x)->aligned_axes <= axis)
        return false;
    for (int outer = 0; outer < axis; outer++)
        if (step->shape.dim[outer] * x->shape.dim[outer] > 1 && !reads_same_rows(step, input, outer)) return false;
    int64_t extent = step->shape.dim[axis];
    return needed_rows(step, input, axis, (Span){0, 1}).hi <
           needed_rows(step, input, axis, (Span){extent, extent + 1}).hi;
}

int64_t row_bytes(const Storage *storage, int axis) { return storage->bytes / count_images(storage->root, axis + 1); }

typedef struct {
    Pool *pool;
    const Planner *planner;
    const Node *const *steps;
    const Chain *chain;
    int count, axis;
    int64_t start, done[MAX_CHAIN], end[MAX_CHAIN];
    Band *bands;
    int n_bands;
} Simulation;

static bool writes(const Simulation *s, int step, const Storage *storage) {
    return storage_of(s->planner, s->steps[step]) == storage;
}

static Span kept_rows(const Simulation *s, const Storage *storage) {
    Span kept = {INT64_MAX, s->start};
    for (int at = 0; at < s->count; at++) {
        const Node *step = s->steps[at];
        if (writes(s, at, storage)) kept.hi = max64(kept.hi, s->done[at]);
        if (s->done[at] == s->end[at]) continue;
        if (writes(s, at, storage)) kept.lo = min64(kept.lo, s->done[at]);
        for (int i = 0; i < step->n_in; i++)
            if (storage_of(s->planner, step->in[i]) == storage)
                kept.lo = min64(kept.lo, needed_rows(step, i, s->axis, (Span){s->done[at], s->end[at]}).lo);
    }
    kept.lo = max64(kept.lo, s->start);
    return kept;
}

/* Runs a step up to row `wanted` at least. Its first band may be short, which lines the later ones up with demand. */
static void produce(Simulation *s, int at, int64_t wanted) {
    const Node *step = s->steps[at];
    const Storage *result = storage_of(s->planner, step);
    int64_t least = band_rows(step, s->chain->banding), grain = step->offer->grain.dim[s->axis];
    for (wanted = min64(wanted, s->end[at]); s->done[at] < wanted;) {
        int64_t lo = s->done[at], left = wanted - lo, count = ceil_div(left, max64(left / least, 1));
        Span rows = {lo, min64(round_up(lo + (lo == s->start ? count : max64(count, least)), grain), s->end[at])};
        for (int i = 0; i < step->n_in; i++)
            for (int source = 0; source < at; source++)
                if (writes(s, source, storage_of(s->planner, step->in[i])))
                    produce(s, source, needed_rows(step, i, s->axis, rows).hi);
        Span kept = is_windowed(result, s->chain) ? kept_rows(s, result) : (Span){0};
        APPEND(s->pool, s->bands, s->n_bands, (Band){s->chain->first + at, rows, kept});
        s->done[at] = rows.hi;
    }
}

static bool is_sink(const Simulation *s, int at) {
    for (int later = at + 1; later < s->count; later++)
        for (int i = 0; i < s->steps[later]->n_in; i++)
            if (writes(s, at, storage_of(s->planner, s->steps[later]->in[i]))) return false;
    return true;
}

/* The steps that nothing in the chain reads set the pace, and take turns so that they stay level. */
static void simulate(Simulation *s) {
    bool sinks[MAX_CHAIN];
    for (int at = 0; at < s->count; at++) sinks[at] = is_sink(s, at);
    for (;;) {
        int behind = -1;
        for (int at = 0; at < s->count; at++)
            if (sinks[at] && s->done[at] < s->end[at] &&
                (behind < 0 ||
                 (double)s->done[at] * (double)s->end[behind] < (double)s->done[behind] * (double)s->end[at]))
                behind = at;
        if (behind < 0) break;
        produce(s, behind, s->done[behind] + band_rows(s->steps[behind], s->chain->banding));
    }
    for (int at = 0; at < s->count; at++)
        if (!is_windowed(storage_of(s->planner, s->steps[at]), s->chain)) produce(s, at, s->end[at]);
}

static void add_sweep(Pool *pool, const Course *course, Stream *stream, int64_t image, Span rows) {
    const Chain *chain = &course->chain;
    const Sweep *before = stream->n_sweeps ? &stream->sweeps[stream->n_sweeps - 1] : NULL;
    Sweep sweep = {image, rows};
    if (chain->banding.axis == UNBANDED) {
        sweep.bands = pool_copy(pool, &(Band){chain->first}, sweep.n_bands = 1, sizeof(Band));
    } else if (before && before->rows.lo == rows.lo && before->rows.hi == rows.hi) {
        sweep.bands = before->bands;
        sweep.n_bands = before->n_bands;
    } else {
        Simulation s = {pool,   course->planner,           course->sequence->steps + chain->first,
                        chain,  chain->end - chain->first, chain->banding.axis,
                        rows.lo};
        for (int at = 0; at < s.count; at++) {
            s.done[at] = rows.lo;
            s.end[at] = min64(rows.hi, s.steps[at]->shape.dim[s.axis]);
        }
        simulate(&s);
        sweep.bands = s.bands;
        sweep.n_bands = s.n_bands;
    }
    APPEND(pool, stream->sweeps, stream->n_sweeps, sweep);
}

Course plan_course(Pool *pool, const Planner *planner, const Sequence *sequence, const Chain *chain) {
    const Node *last = sequence->steps[chain->end - 1];
    int64_t quantum = chain->quantum, per_image = quantum ? ceil_div(last->shape.dim[chain->banding.axis], quantum) : 1;
    int64_t total = count_images(last, chain->banding.axis) * per_image;
    Course course = {planner, sequence, *chain};
    course.n_streams = chain->banding.is_private ? (int)min64(planner->options.machine.threads, total) : 1;
    course.streams = NEW(pool, Stream, course.n_streams);
    for (int i = 0; i < course.n_streams; i++) {
        for (int64_t at = ceil_div(total * i, course.n_streams), end = ceil_div(total * (i + 1), course.n_streams);
             at < end;) {
            int64_t lo = at % per_image, hi = min64(lo + end - at, per_image);
            add_sweep(pool, &course, &course.streams[i], at / per_image,
                      (Span){lo * quantum, hi == per_image ? INT64_MAX : hi * quantum});
            at += hi - lo;
        }
    }
    return course;
}

int64_t window_rows(const Course *course, const Storage *storage) {
    int64_t rows = 0;
    for (const Stream *stream = course->streams; stream < course->streams + course->n_streams; stream++) {
        for (const Sweep *sweep = stream->sweeps; sweep < stream->sweeps + stream->n_sweeps; sweep++) {
            for (const Band *band = sweep->bands; band < sweep->bands + sweep->n_bands; band++)
                if (storage_of(course->planner, course->sequence->steps[band->step]) == storage)
                    rows = max64(rows, max64(band->rows.hi, band->kept.hi) - band->kept.lo);
        }
    }
    return rows;
}
