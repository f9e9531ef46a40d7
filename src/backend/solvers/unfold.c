#include "backend/solvers/unfold.h"

Box filter_of(const Taps *taps, int64_t channels) {
    return whole_box(&SHAPE(taps[DEPTH].size, taps[HEIGHT].size, taps[WIDTH].size, channels, 1));
}

int64_t most_read(const Windows *windows, const Box *pixels) {
    int64_t count = length(pixels->axis[BATCH]);
    for (int axis = DEPTH; axis <= WIDTH; axis++) {
        Taps taps = windows->taps[axis];
        count *= min64((length(pixels->axis[axis]) - 1) * taps.stride + (taps.size - 1) * taps.dilation + 1,
                       windows->input.axis[axis].hi);
    }
    return count;
}

static void *address_in(const Tensor *t, int64_t offset) {
    return (char *)t->data + offset * (dtypes[t->dtype].bits / 8);
}

static void copy_rows(const Kernels *kernels, const Matrix *to, const Matrix *from, int64_t rows, int64_t columns) {
    if (rows <= 0) return;
    if (to->dtype == SNUG_U8)
        kernels->copy_bytes(to, from, rows, columns);
    else
        (from->dtype == SNUG_F32 ? kernels->copy : kernels->widen)(to, from, rows, columns);
}

static void copy_box(const Kernels *kernels, const Tensor *to, const Tensor *from, Box box) {
    if (!box_volume(&box)) return;
    Shape strides = shape_from(IMAGE_RANK, from->strides);
    if (length(box.axis[CHANNEL]) == 1) strides.dim[CHANNEL] = 1;
    Tensor both[] = {*to, {.strides = strides.dim}};
    int64_t columns = take_line(&box, CHANNEL, both, 2);
    Runs runs = first_run(&box, both, 2);
    do {
        Matrix source = {address_in(from, offset_at(from, &runs.at)), strides.dim[runs.axis], strides.dim[CHANNEL],
                         from->dtype};
        copy_rows(kernels, &(Matrix){floats_at(to, offset_at(to, &runs.at)), to->strides[runs.axis], 1, SNUG_F32},
                  &source, runs.rows, columns);
    } while (next_run(&runs));
}

Tensor stage_box(const Kernels *kernels, const Tensor *from, const Box *box, float *room, int64_t pitch,
                 int64_t strides[IMAGE_RANK]) {
    Tensor to = lay_out_box(box, room, SNUG_F32, pitch, strides);
    copy_box(kernels, &to, from, *box);
    return to;
}

Tensor stage_padded(const Windows *windows, const Tensor *from, const Box *pixels, Span channels, float *room,
                    int64_t strides[IMAGE_RANK]) {
    Box padded = padded_box(windows, pixels, channels), read = read_box(windows, pixels, channels);
    Tensor to = lay_out_box(&padded, room, SNUG_F32, length(channels), strides);
    if (box_volume(&read) < box_volume(&padded)) memset(room, 0, box_volume(&padded) * sizeof *room);
    copy_box(windows->kernels, &to, from, read);
    return to;
}

void clear_box(const Tensor *t, const Box *box) {
    Box rest = *box;
    int64_t count = take_line(&rest, CHANNEL, t, 1);
    Shape at = box_start(box);
    do memset(floats_at(t, offset_at(t, &at)), 0, count * sizeof(float));
    while (next_index(&rest, &at));
}

/* One line of pixels under one row of the filter. */
typedef struct {
    const Windows *windows;
    const Tensor *x;
    int64_t start, channels; /* the offset of column 0; how many each tap has */
    Span pixels, taps;
    Matrix to;
    bool folds;
} Line;

/* Those of the line's pixels whose taps from `first` to `last` all exist. */
static Span covered(const Line *line, int64_t first, int64_t last) {
    Taps taps = line->windows->taps[WIDTH];
    Span columns = line->windows->input.axis[WIDTH];
    int64_t lo = line->pixels.lo, hi = line->pixels.hi;
    while (lo < hi && tap_position(taps, lo, first) < columns.lo) lo++;
    while (lo < hi && tap_position(taps, hi - 1, last) >= columns.hi) hi--;
    return (Span){lo, hi};
}

static char *slot_of(const Line *line, int64_t pixel, int64_t tap) {
    int64_t element = (pixel - line->pixels.lo) * line->to.row_stride + (tap - line->taps.lo) * line->channels;
    return (char *)line->to.data + element * (dtypes[line->to.dtype].bits / 8);
}

static void copy_taps(const Line *line, Span pixels, int64_t tap, int64_t count) {
    const Tensor *x = line->x;
    Taps taps = line->windows->taps[WIDTH];
    Matrix to = line->to,
           from = {address_in(x, line->start + tap_position(taps, pixels.lo, tap) * x->strides[WIDTH]),
                   taps.stride * x->strides[WIDTH], line->channels > 1 ? x->strides[CHANNEL] : 1, x->dtype};
    to.data = slot_of(line, pixels.lo, tap);
    if (line->folds)
        line->windows->kernels->accumulate(&from, &to, length(pixels), count * line->channels);
    else
        copy_rows(line->windows->kernels, &to, &from, length(pixels), count * line->channels);
}

static void clear_taps(const Line *line, Span pixels, int64_t tap, int64_t count) {
    for (int64_t pixel = pixels.lo; pixel < pixels.hi && !line->folds; pixel++)
        memset(slot_of(line, pixel, tap), line->windows->fill, bytes_of(line->to.dtype, count * line->channels));
}

static void unfold_tap_by_tap(Line line, Span pixels) {
    line.to.data = slot_of(&line, pixels.lo, line.taps.lo);
    line.pixels = pixels;
    for (int64_t tap = line.taps.lo; tap < line.taps.hi && length(pixels); tap++) {
        Span inside = covered(&line, tap, tap);
        clear_taps(&line, (Span){pixels.lo, inside.lo}, tap, 1);
        copy_taps(&line, inside, tap, 1);
        clear_taps(&line, (Span){inside.hi, pixels.hi}, tap, 1);
    }
}

/* Taps that follow each other in memory are copied together, wherever none of them is padding. */
static void unfold_line(const Line *line) {
    const int64_t *strides = line->x->strides;
    bool adjoin = line->windows->taps[WIDTH].dilation * strides[WIDTH] == line->channels &&
                  (line->channels == 1 || strides[CHANNEL] == 1);
    Span inner = adjoin ? covered(line, line->taps.lo, line->taps.hi - 1) : (Span){line->pixels.hi, line->pixels.hi};
    unfold_tap_by_tap(*line, (Span){line->pixels.lo, inner.lo});
    copy_taps(line, inner, line->taps.lo, length(line->taps));
    unfold_tap_by_tap(*line, (Span){inner.hi, line->pixels.hi});
}

static bool lies_in(Span span, int64_t i) { return i >= span.lo && i < span.hi; }

static void visit_lines(const Windows *windows, const Tensor *x, const Box *pixels, const Box *filter, Matrix to,
                        bool folds) {
    const int64_t *strides = x->strides;
    Line line = {windows, x,    0, length(filter->axis[FILTER_IN]), pixels->axis[WIDTH], filter->axis[FILTER_WIDTH],
                 to,      folds};
    Shape at = box_start(pixels);
    at.rank = WIDTH;
    do {
        for (int64_t i = filter->axis[FILTER_DEPTH].lo; i < filter->axis[FILTER_DEPTH].hi; i++) {
            for (int64_t j = filter->axis[FILTER_HEIGHT].lo; j < filter->axis[FILTER_HEIGHT].hi; j++) {
                int64_t d = tap_position(windows->taps[DEPTH], at.dim[DEPTH], i),
                        h = tap_position(windows->taps[HEIGHT], at.dim[HEIGHT], j);
                if (lies_in(windows->input.axis[DEPTH], d) && lies_in(windows->input.axis[HEIGHT], h)) {
                    line.start = x->offset + at.dim[BATCH] * strides[BATCH] + d * strides[DEPTH] + h * strides[HEIGHT] +
                                 filter->axis[FILTER_IN].lo * strides[CHANNEL];
                    unfold_line(&line);
                } else {
                    clear_taps(&line, line.pixels, line.taps.lo, length(line.taps));
                }
                line.to.data = slot_of(&line, line.pixels.lo, line.taps.hi);
            }
        }
        line.to = to;
        line.to.data = to.data = slot_of(&line, line.pixels.hi, line.taps.lo);
    } while (next_index(pixels, &at));
}

void unfold(const Windows *windows, const Tensor *x, const Box *pixels, const Box *filter, Matrix to) {
    visit_lines(windows, x, pixels, filter, to, false);
}

void fold_back(const Windows *windows, const Tensor *x, const Box *pixels, const Box *filter, Matrix from) {
    visit_lines(windows, x, pixels, filter, from, true);
}

double unfold_cycles(const Windows *windows, int64_t taps, int64_t channels) {
    int64_t across = min64(windows->taps[WIDTH].size, taps);
    return 2 * (double)ceil_div(taps, across) * (double)(1 + ceil_div(across * channels, windows->kernels->lanes));
}
