/* Where each window has its maximum, which is what the gradient of a max pool needs. */
#include "backend/solvers/geometry.h"

typedef struct {
    Windows windows;
    int64_t n_taps;
} Winners;

static Contenders contenders_in(const Winners *w, Workspace *workspace) {
    const float **pixels = TAKE(workspace, const float *, w->n_taps);
    return (Contenders){pixels, TAKE(workspace, int32_t, w->n_taps)};
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_TAP = 6, PER_VECTOR = 2 };
    const Winners *w = state_of(node);
    Workspace workspace = {0};
    contenders_in(w, &workspace);
    int64_t vectors = ceil_div(length(columns_of(box)), w->windows.kernels->lanes);
    return (Cost){CYCLE * (double)rows_of(box) * (double)w->n_taps * (double)(PER_TAP + PER_VECTOR * vectors),
                  workspace.bytes};
}

static void list_taps(const Winners *w, const Tensor *x, const Shape *at, Contenders *c) {
    const Taps *taps = w->windows.taps;
    const Span *input = w->windows.input.axis;
    c->count = 0;
    for (int64_t i = 0; i < taps[DEPTH].size; i++) {
        for (int64_t j = 0; j < taps[HEIGHT].size; j++) {
            int64_t d = tap_position(taps[DEPTH], at->dim[DEPTH], i),
                    h = tap_position(taps[HEIGHT], at->dim[HEIGHT], j);
            if (!is_inside(d, input[DEPTH].hi) || !is_inside(h, input[HEIGHT].hi)) continue;
            for (int64_t k = 0; k < taps[WIDTH].size; k++) {
                int64_t column = tap_position(taps[WIDTH], at->dim[WIDTH], k);
                if (!is_inside(column, input[WIDTH].hi)) continue;
                c->pixels[c->count] = pixel_at(x, at->dim[BATCH], d, h, column) + at->dim[CHANNEL];
                c->positions[c->count++] = (int32_t)((d * input[HEIGHT].hi + h) * input[WIDTH].hi + column);
            }
        }
    }
}

static bool run(const Job *given) {
    ImageJob lifted;
    lift_job(given, &lifted);
    const Job *job = &lifted.job;
    const Winners *w = state_of(job->node);
    Contenders contenders = contenders_in(w, &(Workspace){job->scratch});
    Box pixels = *job->box;
    pixels.axis[CHANNEL].hi = pixels.axis[CHANNEL].lo + 1;
    Shape at = box_start(&pixels);
    do {
        list_taps(w, job->in, &at, &contenders);
        w->windows.kernels->winners(&contenders, length(job->box->axis[CHANNEL]),
                                    (int64_t *)job->out->data + offset_at(job->out, &at));
    } while (next_index(&pixels, &at));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node, *x = node->in[0];
    if (x->dtype != SNUG_F32 || node->window.fold != FOLD_ARGMAX) return "is not the position of a maximum of f32";
    Shape input = lifted_shape(&x->shape);
    Winners *w = NEW(problem->pool, Winners, 1);
    *w = (Winners){{problem->cpu->kernels, .input = whole_box(&input)}, 1};
    lift_taps(node->window.taps, node->shape.rank, w->windows.taps);
    for (int axis = DEPTH; axis <= WIDTH; axis++) w->n_taps *= min64(w->windows.taps[axis].size, input.dim[axis]);
    if (input.dim[DEPTH] * input.dim[HEIGHT] * input.dim[WIDTH] > INT32_MAX) return "has too many pixels";
    set_offer(proposal, row_grain(node, problem->cpu->kernels->lanes), cost, run, w);
    proposal->dense_inputs = 1;
    return NULL;
}

const Solver winners_solver = {"winners", PRIM_WINDOW, .variants = 1, .propose = propose};
