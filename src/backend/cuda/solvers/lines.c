/* The steps that work on whole lines: norms, scatters, cumulative sums and sorts. */
#include "backend/cuda/solvers/parts.h"

/* Starts a kernel with the walk Rows over the lines along `axis`, of which the first input has COUNT elements. */
static Kernel begin_lines(Script *script, const Work *work, int axis, int width) {
    Kernel k = begin_kernel(script, work, axis, width);
    Walk rows = walk_result(&work->out, axis);
    say_walk(&k, "Rows", &rows);
    say_index(&k, "COUNT", work->in->shape.dim[axis]);
    add_seconds(script, work, 0);
    return k;
}

static int64_t count_lines(const Work *work, int axis) { return volume(&work->out.shape) / work->out.shape.dim[axis]; }

/* Enough for the GPU, and for neighbours to read neighbours, if there is that much to share. */
static int count_lanes(const Script *script, int axis, int64_t most) {
    int64_t wanted = enough_threads(script->device) / count_lines(&script->work, axis);
    return power_of_two_below(min64(max64(wanted, script->work.in->strides.dim[axis] == 1 ? WARP : 1), most));
}

static const char *write_norm(Script *script) {
    enum { MOST_LANES = 1024, RUNS_PER_LANE = 16 };
    const Work *work = &script->work;
    const Node *node = script->node;
    int axis = node->shape.rank - 1;
    bool adjacent = work->in->strides.dim[axis] == 1;
    int width = adjacent ? widest_run(work, last_extent(node)) : 1;
    int64_t runs = last_extent(node) / width;
    int lanes = count_lanes(script, axis, min64(runs, adjacent ? MOST_LANES : WARP));
    if (adjacent) lanes = (int)clamp64(power_of_two_below(runs / RUNS_PER_LANE), lanes, MOST_LANES);
    script->overwrites = UINT32_MAX;
    Kernel k = begin_lines(script, work, axis, width);
    say(&k, "constexpr int KIND = %d, GUARD = %d;", node->norm.kind, node->norm.guard);
    say(&k, "#define EPSILON f32::decode(%#x)",
        (union {
            float f;
            unsigned bits;
        }){node->norm.epsilon}
            .bits);
    end_kernel(&k, "norm.cuh", say_teams(&k, count_lines(work, axis), lanes, adjacent), 1);
    return NULL;
}

static const char *write_cumsum(Script *script) {
    enum { SHORTEST_STRETCH = 8 };
    const Work *work = &script->work;
    int axis = script->node->along.axis;
    int lanes = count_lanes(script, axis, min64(work->in->shape.dim[axis] / SHORTEST_STRETCH, USUAL_THREADS));
    Kernel k = begin_lines(script, work, axis, 1);
    end_kernel(&k, "cumsum.cuh", say_teams(&k, count_lines(work, axis), lanes, work->in->strides.dim[axis] == 1), 1);
    return NULL;
}

static const char *write_scatter(Script *script) {
    const Work *work = &script->work;
    int axis = script->node->along.axis;
    int64_t updates = work->in[2].shape.dim[axis];
    add_copy(script, &work->out, work->in);
    int lanes = count_lanes(script, axis, min64(min64(updates, work->in->shape.dim[axis]), WARP));
    Kernel k = begin_lines(script, work, axis, 1);
    say_index(&k, "UPDATES", updates);
    say(&k, "constexpr Fold FOLD = Fold(%d);", script->node->along.fold);
    end_kernel(&k, "scatter.cuh", say_teams(&k, count_lines(work, axis), lanes, work->out.strides.dim[axis] == 1), 1);
    return NULL;
}

static const char *write_argsort(Script *script) {
    Work work = script->work;
    int axis = script->node->along.axis, passes = 1;
    int64_t count = work.in->shape.dim[axis], elements = count_lines(&work, axis) * count;
    while (1LL << passes < count) passes++;
    work.in[1] = take_scratch(script, count > INT32_MAX ? SNUG_S64 : SNUG_S32, SHAPE(2 * elements), identity_order(1));
    work.n_in = work.n_core = 2;
    Kernel k = begin_lines(script, &work, axis, 1);
    say(&k, "constexpr int FALLS = %d, LAST = %d;", script->node->along.fold == FOLD_MAX, passes - 1);
    say_index(&k, "WANTED", work.out.shape.dim[axis]);
    end_kernel(&k, "argsort.cuh", (Grid){ceil_div(elements, USUAL_THREADS), 1, USUAL_THREADS}, passes);
    return NULL;
}

const Solver cuda_norm_solver = CUDA_SOLVER("cuda_norm", PRIM_NORM, 1, write_norm);
const Solver cuda_cumsum_solver = CUDA_SOLVER("cuda_cumsum", PRIM_CUMSUM, 1, write_cumsum);
const Solver cuda_scatter_solver = CUDA_SOLVER("cuda_scatter", PRIM_SCATTER, 1, write_scatter);
const Solver cuda_argsort_solver = CUDA_SOLVER("cuda_argsort", PRIM_ARGSORT, 1, write_argsort);
