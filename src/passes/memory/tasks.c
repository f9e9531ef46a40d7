/* Turns a course into the phases and tasks that the executor runs. */
#include "passes/memory/planner.h"

enum { UNSET = -1 };

typedef struct {
    Draft *draft;
    const Course *course;
    Stage stage;
    int64_t scratch_bytes; /* per lane */
    int stream;
    int64_t image, fronts[MAX_CHAIN]; /* the row at the front of each window, by its first writer */
    Shape splits[MAX_CHAIN];          /* of each step's last band, which had `split_rows` */
    int64_t split_rows[MAX_CHAIN];
} Writer;

static void add_phase(Writer *w, int64_t lanes) {
    Pool *pool = w->draft->pool;
    APPEND(pool, w->stage.phases, w->stage.n_phases, (Phase){NEW(pool, Lane, lanes), (int)lanes});
}

static void add_task(Writer *w, int64_t index, Task task) {
    Lane *lane = &w->stage.phases[w->stage.n_phases - 1].lanes[index];
    APPEND(w->draft->pool, lane->tasks, lane->n_tasks, task);
}

static int64_t *front_of(Writer *w, const Storage *window) {
    return &w->fronts[window->first - w->course->chain.first];
}

static Place place_of(Writer *w, const Node *x) {
    const Alias *alias = alias_of(w->draft->planner, x);
    const Storage *storage = alias->storage;
    Place place = {w->draft->buffer_of[storage->root->id], alias->offset};
    if (!is_windowed(storage, &w->course->chain)) return place;
    int axis = w->course->chain.banding.axis;
    int64_t row = volume(&storage->root->shape) / count_images(storage->root, axis + 1);
    place.buffer += w->stream;
    place.offset -= (w->image * storage->root->shape.dim[axis] + *front_of(w, storage)) * row;
    return place;
}

/* Where threads share a window, each moves its own part of every row. Many rows are short ones, and not worth a
 * task each. */
static void make_room(Writer *w, const Storage *window, const Band *band) {
    enum { MANY_ROWS = 32 };
    const Chain *chain = &w->course->chain;
    int buffer = w->draft->buffer_of[window->root->id] + w->stream;
    int64_t row = row_bytes(window, chain->banding.axis), *front = front_of(w, window);
    if (*front == UNSET) *front = band->kept.lo;
    if ((band->rows.hi - *front) * row <= w->draft->plan->buffers[buffer].size) return;
    int64_t from = (band->kept.lo - *front) * row, rows = length(band->kept);
    *front = band->kept.lo;
    if (rows <= 0) return;
    int64_t part = round_up(ceil_div(row, w->draft->planner->options.machine.threads), SNUG_ALIGNMENT);
    if (chain->banding.is_private || part >= row || rows > MANY_ROWS) {
        if (!chain->banding.is_private) add_phase(w, 1);
        add_task(w, chain->banding.is_private ? w->stream : 0, (Task){true, .slide = {buffer, from, 0, rows * row}});
        return;
    }
    add_phase(w, ceil_div(row, part));
    for (int64_t at = 0; at < row; at += part)
        for (int64_t to = at; to < rows * row; to += row)
            add_task(w, at / part, (Task){true, .slide = {buffer, from + to, to, min64(part, row - at)}});
}

static void add_fill(Writer *w, int64_t lane, const Node *step, const Box *box, const Place *places) {
    w->scratch_bytes = max64(w->scratch_bytes, round_up(step->offer->cost(step, box).scratch, SNUG_ALIGNMENT));
    add_task(w, lane, (Task){.fill = {step, *box, places}});
}

static void add_band(Writer *w, const Band *band) {
    const Planner *p = w->draft->planner;
    const Chain *chain = &w->course->chain;
    const Node *step = w->course->sequence->steps[band->step];
    if (is_windowed(storage_of(p, step), chain)) make_room(w, storage_of(p, step), band);
    Place *places = NEW(w->draft->pool, Place, step->n_in + 1);
    for (int i = 0; i <= step->n_in; i++) places[i] = place_of(w, i < step->n_in ? step->in[i] : step);
    Box box = band_box(step, chain->banding.axis, w->image, band->rows);
    if (chain->banding.is_private) {
        add_fill(w, w->stream, step, &box, places);
        return;
    }
    int at = band->step - chain->first;
    Shape *split = &w->splits[at];
    if (w->split_rows[at] != length(band->rows) + 1) *split = choose_split(p, step, &box, chain->banding.axis).pieces;
    w->split_rows[at] = length(band->rows) + 1;
    add_phase(w, volume(split));
    for (int64_t lane = 0; lane < volume(split); lane++) {
        Box piece = piece_of(step, &box, split, lane);
        add_fill(w, lane, step, &piece, places);
    }
}

/* A lane runs one task at a time, so all the steps of a stage share its scratch. */
static void share_out_scratch(Writer *w, int index) {
    int first = w->draft->plan->n_buffers, lanes = 1;
    for (const Phase *phase = w->stage.phases; phase < w->stage.phases + w->stage.n_phases; phase++) {
        if (w->scratch_bytes) lanes = (int)max64(lanes, phase->n_lanes);
        for (int lane = 0; lane < phase->n_lanes; lane++)
            for (int i = 0; i < phase->lanes[lane].n_tasks; i++) {
                Task *task = &phase->lanes[lane].tasks[i];
                if (!task->slides) task->fill.scratch.buffer = first + (w->scratch_bytes ? lane : 0);
            }
    }
    for (int lane = 0; lane < lanes; lane++)
        add_buffer(w->draft, (Buffer){BUFFER_TEMPORARY, .size = w->scratch_bytes, .first = index, .last = index,
                                      .stream = lanes > 1 ? lane + 1 : 0});
}

Stage make_stage(Draft *draft, const Course *course, int index) {
    const Chain *chain = &course->chain;
    Writer w = {
        draft,
        course,
        {course->sequence->steps + chain->first, .n_steps = chain->end - chain->first, .seconds = chain->seconds}};
    if (chain->banding.is_private) add_phase(&w, course->n_streams);
    for (w.stream = 0; w.stream < course->n_streams; w.stream++) {
        const Stream *stream = &course->streams[w.stream];
        for (const Sweep *sweep = stream->sweeps; sweep < stream->sweeps + stream->n_sweeps; sweep++) {
            w.image = sweep->image;
            for (int i = 0; i < w.stage.n_steps; i++) w.fronts[i] = UNSET;
            for (int i = 0; i < sweep->n_bands; i++) add_band(&w, &sweep->bands[i]);
        }
    }
    share_out_scratch(&w, index);
    return w.stage;
}
