/* Orders a chain's bands by demand: a step runs when a later one needs its rows, and makes each row once. */
#include "passes/memory/planner.h"

int64_t count_images(const Node *step, int axis) {
    int64_t images = 1;
    for (int outer = 0; outer < axis; outer++) images *= step->shape.dim[outer];
    return images;
}

/* A reduction counts the pixels that it reads. */
int64_t band_rows(const Node *step, Banding banding) {
    const Shape *shape = step->prim == PRIM_REDUCE ? &step->in[0]->shape : &step->shape;
    int64_t pixels = 1;
    for (int axis = banding.axis + 1; axis < shape->rank - 1; axis++) pixels *= max64(shape->dim[axis], 1);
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

static bool reads_same_rows(const Node *step, int input, int axis) {
    Span rows = needed_rows(step, input, axis, (Span){2, 3});
    return rows.lo == 2 && rows.hi == 3 && step->in[input]->shape.dim[axis] == step->shape.dim[axis];
}

bool reads_by_rows(const Planner *planner, const Node *step, int input, int axis) {
    const Node *x = step->in[input];
    if (x->shape.rank != step->shape.rank || x->prim == PRIM_PACK || alias_of(planner, x)->aligned_axes <= axis)
        return false;
    for (int outer = 0; outer < axis; outer++)
        if (max64(step->shape.dim[outer], x->shape.dim[outer]) > 1 && !reads_same_rows(step, input, outer))
            return false;
    int64_t extent = step->shape.dim[axis];
    return needed_rows(step, input, axis, (Span){0, 1}).hi <
           needed_rows(step, input, axis, (Span){extent, extent + 1}).hi;
}

int64_t row_bytes(const Storage *storage, int axis) { return storage->bytes / count_images(storage->root, axis + 1); }

static int64_t count_grains(const Node *step, int axis) {
    return ceil_div(step->shape.dim[axis], step->offer->grain.dim[axis]);
}

int count_streams(const Planner *planner, const Node *last, int axis) {
    return (int)min64(planner->options.machine.threads, count_images(last, axis) * count_grains(last, axis));
}

static int64_t stream_start(const Node *last, int axis, int stream, int streams) {
    int64_t per_image = count_grains(last, axis), at = ceil_div(count_images(last, axis) * per_image * stream, streams);
    return at / per_image * last->shape.dim[axis] + at % per_image * last->offer->grain.dim[axis];
}

Span stream_rows(const Node *last, int axis, int stream, int streams) {
    return (Span){stream_start(last, axis, stream, streams), stream_start(last, axis, stream + 1, streams)};
}

static int64_t matching_row(const Node *step, const Node *last, int axis, int64_t row) {
    int64_t extent = step->shape.dim[axis];
    return min64(round_up((int64_t)((__int128)row * extent / last->shape.dim[axis]), step->offer->grain.dim[axis]),
                 extent);
}

Span owned_rows(const Node *step, const Node *last, int axis, Span rows) {
    return (Span){matching_row(step, last, axis, rows.lo), matching_row(step, last, axis, rows.hi)};
}

Span demanded_rows(const Node *step, int axis, Span demand) {
    int64_t grain = step->offer->grain.dim[axis], extent = step->shape.dim[axis];
    if (max64(demand.lo, 0) >= min64(demand.hi, extent)) return (Span){0, 0};
    return (Span){round_down(max64(demand.lo, 0), grain), min64(round_up(demand.hi, grain), extent)};
}

typedef struct {
    Pool *pool;
    const Planner *planner;
    const Node *const *steps;
    const Chain *chain;
    int count, axis;
    int64_t start[MAX_CHAIN], done[MAX_CHAIN], end[MAX_CHAIN];
    bool is_sink[MAX_CHAIN]; /* nothing in the chain reads it */
    Band *bands;
    int n_bands;
} Simulation;

static bool writes(const Simulation *s, int step, const Storage *storage) {
    return storage_of(s->planner, s->steps[step]) == storage;
}

static Span kept_rows(const Simulation *s, const Storage *storage) {
    Span written = NO_SPAN;
    int64_t needed = INT64_MAX;
    for (int at = 0; at < s->count; at++) {
        const Node *step = s->steps[at];
        if (writes(s, at, storage) && s->start[at] < s->end[at])
            written = hull(written, (Span){s->start[at], s->done[at]});
        if (s->done[at] == s->end[at]) continue;
        if (writes(s, at, storage)) needed = min64(needed, s->done[at]);
        for (int i = 0; i < step->n_in; i++)
            if (storage_of(s->planner, step->in[i]) == storage)
                needed = min64(needed, needed_rows(step, i, s->axis, (Span){s->done[at], s->end[at]}).lo);
    }
    return (Span){max64(needed, written.lo), written.hi};
}

/* Runs a step up to row `wanted` at least. Its first band may be short, which lines the later ones up with demand. */
static void produce(Simulation *s, int at, int64_t wanted) {
    const Node *step = s->steps[at];
    const Storage *result = storage_of(s->planner, step);
    int64_t least = band_rows(step, s->chain->banding), grain = step->offer->grain.dim[s->axis];
    for (wanted = min64(wanted, s->end[at]); s->done[at] < wanted;) {
        int64_t lo = s->done[at], left = wanted - lo, count = ceil_div(left, max64(left / least, 1));
        Span rows = {lo, min64(round_up(lo + (lo == s->start[at] ? count : max64(count, least)), grain), s->end[at])};
        for (int i = 0; i < step->n_in; i++)
            for (int source = 0; source < at; source++)
                if (writes(s, source, storage_of(s->planner, step->in[i])))
                    produce(s, source, needed_rows(step, i, s->axis, rows).hi);
        Span kept = is_windowed(result, s->chain) ? kept_rows(s, result) : (Span){0};
        APPEND(s->pool, s->bands, s->n_bands, (Band){s->chain->first + at, rows, kept});
        s->done[at] = rows.hi;
    }
}

/* Sets the rows that each step makes. False if a step would write another stream's rows of a whole tensor. */
static bool find_ranges(Simulation *s, Span rows) {
    for (int at = s->count - 1; at >= 0; at--) {
        const Node *step = s->steps[at];
        Span demand = NO_SPAN, range = owned_rows(step, s->steps[s->count - 1], s->axis, rows);
        s->is_sink[at] = true;
        for (int later = at + 1; later < s->count; later++) {
            for (int i = 0; i < s->steps[later]->n_in; i++) {
                if (!writes(s, at, storage_of(s->planner, s->steps[later]->in[i]))) continue;
                s->is_sink[at] = false;
                if (s->start[later] < s->end[later])
                    demand =
                        hull(demand, needed_rows(s->steps[later], i, s->axis, (Span){s->start[later], s->end[later]}));
            }
        }
        demand = demanded_rows(step, s->axis, demand);
        if (is_windowed(storage_of(s->planner, step), s->chain)) range = demand;
        if (!contains(range, demand)) return false;
        s->start[at] = s->done[at] = range.lo;
        s->end[at] = range.hi;
    }
    return true;
}

static double progress(const Simulation *s, int at) {
    return (double)(s->done[at] - s->start[at]) / (double)(s->end[at] - s->start[at]);
}

/* The sinks set the pace, and take turns so that they stay level. */
static void simulate(Simulation *s) {
    for (;;) {
        int behind = -1;
        for (int at = 0; at < s->count; at++)
            if (s->is_sink[at] && s->done[at] < s->end[at] && (behind < 0 || progress(s, at) < progress(s, behind)))
                behind = at;
        if (behind < 0) break;
        produce(s, behind, s->done[behind] + band_rows(s->steps[behind], s->chain->banding));
    }
    for (int at = 0; at < s->count; at++)
        if (!is_windowed(storage_of(s->planner, s->steps[at]), s->chain)) produce(s, at, s->end[at]);
}

static bool add_sweep(Pool *pool, const Course *course, Stream *stream, int64_t image, Span rows) {
    const Chain *chain = &course->chain;
    const Sweep *before = stream->n_sweeps ? &stream->sweeps[stream->n_sweeps - 1] : NULL;
    Sweep sweep = {image, rows};
    if (before && before->rows.lo == rows.lo && before->rows.hi == rows.hi) {
        sweep.bands = before->bands;
        sweep.n_bands = before->n_bands;
    } else {
        Simulation s = {pool,  course->planner,           course->sequence->steps + chain->first,
                        chain, chain->end - chain->first, chain->banding.axis};
        if (!find_ranges(&s, rows)) return false;
        simulate(&s);
        sweep.bands = s.bands ? s.bands : NEW(pool, Band, 0); /* loops add its count to it */
        sweep.n_bands = s.n_bands;
    }
    APPEND(pool, stream->sweeps, stream->n_sweeps, sweep);
    return true;
}

static bool add_streams(Pool *pool, Course *course) {
    const Node *last = course->sequence->steps[course->chain.end - 1];
    int axis = course->chain.banding.axis;
    course->n_streams = course->chain.banding.is_private ? count_streams(course->planner, last, axis) : 1;
    course->streams = NEW(pool, Stream, course->n_streams);
    for (int i = 0; i < course->n_streams; i++) {
        Span rows = stream_rows(last, axis, i, course->n_streams);
        for (int64_t extent = last->shape.dim[axis], image = rows.lo / extent; image * extent < rows.hi; image++) {
            Span within = {max64(rows.lo - image * extent, 0), min64(rows.hi - image * extent, extent)};
            if (!add_sweep(pool, course, &course->streams[i], image, within)) return false;
        }
    }
    return true;
}

Course plan_course(Pool *pool, const Planner *planner, const Sequence *sequence, const Chain *chain) {
    Course course = {planner, sequence, *chain, .n_streams = 1};
    if (chain->banding.axis == UNBANDED) {
        Sweep sweep = {.bands = pool_copy(pool, &(Band){chain->first}, 1, sizeof(Band)), .n_bands = 1};
        course.streams = pool_copy(pool, &(Stream){pool_copy(pool, &sweep, 1, sizeof sweep), 1}, 1, sizeof(Stream));
        return course;
    }
    /* The estimate looked at one seam between streams only. A shared course has none. */
    while (!add_streams(pool, &course)) course.chain.banding.is_private = false;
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
