/* The maxima of windows of bytes. The compiler vectorises the one loop that matters. */
#include "backend/solvers/geometry.h"

enum { CHUNK = 64 }; /* channels */

static int64_t taps_of(const Node *node) {
    int64_t taps = 1;
    for (int i = 0; i < node->shape.rank - 2; i++) taps *= node->window.taps[i].size;
    return taps;
}

static Cost cost(const Node *node, const Box *box) {
    return (Cost){CYCLE * (double)(rows_of(box) * ceil_div(length(columns_of(box)), CHUNK)) *
                  (10 + 3 * (double)taps_of(node))};
}

/* The positions on an axis that an output reads. They lie a dilation apart. */
static Span positions(Taps taps, int64_t output, int64_t extent) {
    int64_t first = tap_position(taps, output, 0);
    return (Span){first >= 0 ? first : first + round_up(-first, taps.dilation),
                  min64(tap_position(taps, output, taps.size - 1) + 1, extent)};
}

/* `flip` makes signed bytes compare as unsigned ones. */
static inline __attribute__((always_inline)) void pool_chunk(const uint8_t *x, const int64_t *strides, const Taps *taps,
                                                             const Span *read, int64_t count, uint8_t flip,
                                                             uint8_t *y) {
    uint8_t most[CHUNK] = {0};
    for (int64_t d = read[DEPTH].lo; d < read[DEPTH].hi; d += taps[DEPTH].dilation) {
        for (int64_t h = read[HEIGHT].lo; h < read[HEIGHT].hi; h += taps[HEIGHT].dilation) {
            for (int64_t w = read[WIDTH].lo; w < read[WIDTH].hi; w += taps[WIDTH].dilation) {
                const uint8_t *pixel = x + d * strides[DEPTH] + h * strides[HEIGHT] + w * strides[WIDTH];
                for (int64_t c = 0; c < count; c++) {
                    uint8_t level = pixel[c] ^ flip;
                    most[c] = level > most[c] ? level : most[c];
                }
            }
        }
    }
    for (int64_t c = 0; c < count; c++) y[c] = most[c] ^ flip;
}

static bool run(const Job *given) {
    ImageJob lifted;
    lift_job(given, &lifted);
    const Tensor *x = lifted.job.in, *y = lifted.job.out;
    Taps taps[IMAGE_RANK];
    lift_taps(given->node->window.taps, given->box->rank, taps);
    Shape input = lifted_shape(&given->node->in[0]->shape), at = box_start(&lifted.box);
    uint8_t flip = x->dtype == SNUG_S8 ? 0x80 : 0;
    at.rank = CHANNEL;
    do {
        Span read[IMAGE_RANK], channels = lifted.box.axis[CHANNEL];
        for (int axis = DEPTH; axis <= WIDTH; axis++) read[axis] = positions(taps[axis], at.dim[axis], input.dim[axis]);
        const uint8_t *image = (const uint8_t *)x->data + (x->offset + at.dim[BATCH] * x->strides[BATCH]);
        uint8_t *out = (uint8_t *)y->data + offset_at(y, &at);
        int64_t c = channels.lo;
        for (; c + CHUNK <= channels.hi; c += CHUNK)
            pool_chunk(image + c, x->strides, taps, read, CHUNK, flip, out + c);
        if (c < channels.hi) pool_chunk(image + c, x->strides, taps, read, channels.hi - c, flip, out + c);
    } while (next_index(&lifted.box, &at));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    if (!is_int8(node->in[0]->dtype) || node->window.fold != FOLD_MAX || node->expr.count)
        return "is not a maximum of bytes";
    set_offer(proposal, row_grain(node, CHUNK), cost, run, NULL);
    proposal->dense_inputs = 1;
    return NULL;
}

const Solver int8_pool_solver = {"int8_pool", PRIM_WINDOW, .variants = 1, .propose = propose};
