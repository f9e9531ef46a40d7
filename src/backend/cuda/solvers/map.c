/* The steps that have a thread for each run of their result: maps, gathers and resamplings. */
#include "backend/cuda/solvers/parts.h"

static Operand *operand_at(Work *work, int i) { return i < work->n_in ? &work->in[i] : &work->out; }

static bool reads_coordinates(const Expr *expr) {
    for (int at = 0; at < expr->count; at++)
        if (expr->instrs[at].op == OP_INDEX) return true;
    return false;
}

static bool continues(Work *work, int inner, int outer) {
    for (int i = 0; i <= work->n_in; i++) {
        const int64_t *strides = operand_at(work, i)->strides.dim;
        if (strides[outer] != strides[inner] * work->out.shape.dim[inner]) return false;
    }
    return true;
}

/* An axis takes in the next slower ones, for as long as all operands go on evenly. That makes for longer runs. */
static void merge_axes(Work *work) {
    Walk walk = walk_result(&work->out, -1);
    for (int at = 1, inner = walk.digits->out_axis; at < walk.count; at++) {
        int outer = walk.digits[at].out_axis;
        if (!continues(work, inner, outer)) {
            inner = outer;
            continue;
        }
        for (int i = 0; i <= work->n_in; i++) {
            Operand *x = operand_at(work, i);
            x->shape.dim[inner] *= x->shape.dim[outer];
            x->shape.dim[outer] = 1;
            x->strides.dim[outer] = 0;
        }
    }
}

static int dense_axis(const Operand *x) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (x->strides.dim[axis] == 1) return axis;
    return -1;
}

static int width_along(const Work *work, int axis) {
    return axis < 0 ? 1 : widest_run(work, work->out.shape.dim[axis]);
}

static Walk in_runs(Walk walk, int axis, int width) {
    for (Digit *digit = walk.digits; digit < walk.digits + walk.count; digit++)
        if (digit->out_axis == axis) *digit = (Digit){digit->extent / width, .out_axis = axis, .out_step = width};
    return walk;
}

/* One side of a transposition moves in runs, some of which lie together. The other side's elements come next. */
static Walk transposing_walk(const Operand *out, int axis, int width, int together, int across) {
    Walk walk = {0}, all = walk_result(out, across);
    add_digit(&walk, (Digit){together, .out_axis = axis, .out_step = width});
    add_digit(&walk, (Digit){out->shape.dim[across], .out_axis = across, .out_step = 1});
    all = in_runs(all, axis, together * width);
    for (int i = 0; i < all.count; i++) add_digit(&walk, all.digits[i]);
    return walk;
}

static void launch_runs(Kernel *k, const char *file, Walk walk) {
    enum { CYCLES_PER_THREAD_AND_PROCESSOR = 2 };
    const Device *device = k->script->device;
    say_walk(k, "Outputs", &walk);
    end_kernel(k, file, (Grid){ceil_div(walk_count(&walk), USUAL_THREADS), 1, USUAL_THREADS}, 1);
    add_seconds(k->script, k->work,
                (double)walk_count(&walk) / CYCLES_PER_THREAD_AND_PROCESSOR / device->processors / device->hertz);
}

void add_map(Script *script, Work work) {
    enum { RUNS_IN_A_SECTOR = 2, RUNS_IN_A_LINE = 8 };
    if (!volume(&work.out.shape)) return;
    if (!reads_coordinates(&work.expr)) merge_axes(&work);
    int axis = dense_axis(&work.out), across = axis;
    for (int i = 0; i < work.n_in && across == axis; i++)
        if (same_shape(&work.in[i].shape, &work.out.shape) && dense_axis(&work.in[i]) >= 0)
            across = dense_axis(&work.in[i]);
    bool stores_runs = width_along(&work, axis) >= width_along(&work, across);
    if (!stores_runs) SWAP(axis, across);
    int width = width_along(&work, axis);
    Kernel k = begin_kernel(script, &work, (int)max64(axis, 0), width);
    if (width == 1 || across < 0 || across == axis) {
        launch_runs(&k, "map.cuh", in_runs(walk_result(&work.out, -1), axis, width));
        return;
    }
    int64_t runs = work.out.shape.dim[axis] / width;
    int together = (int)min64(runs & -runs, stores_runs ? RUNS_IN_A_LINE : RUNS_IN_A_SECTOR);
    say_index(&k, "TOGETHER", together);
    launch_runs(&k, stores_runs && together > 1 ? "transpose.cuh" : "map.cuh",
                transposing_walk(&work.out, axis, width, together, across));
}

void add_copy(Script *script, const Operand *to, const Operand *from) {
    add_map(script, (Work){{*from}, *to, .n_in = 1, .expr = {1, &(Instr){OP_LOAD, from->dtype}}, to->dtype});
}

Operand in_order(Script *script, const Operand *x, Shape order) {
    if (decide(script, is_in_order(x, &order))) return *x;
    Operand copy = take_scratch(script, x->dtype, x->shape, order);
    add_copy(script, &copy, x);
    return copy;
}

Work epilogue_on(Script *script, const Work *work, const Operand *result) {
    Work map = {{*result}, work->out, .n_in = 1 + work->n_in - work->n_core, .core = work->out.dtype};
    memcpy(map.in + 1, work->in + work->n_core, (map.n_in - 1) * sizeof(Operand));
    Instr *instrs = NEW(script->pool, Instr, work->expr.count + 1);
    instrs[0] = (Instr){OP_LOAD, result->dtype};
    for (int at = 0; at < work->expr.count; at++) {
        Instr instr = work->expr.instrs[at];
        if (instr.op == OP_LOAD) instr.imm.i += 1 - work->n_core;
        instrs[at] = instr.op == OP_RESULT ? (Instr){OP_LOAD, result->dtype} : instr;
    }
    map.expr = (Expr){(int)max64(work->expr.count, 1), instrs};
    return map;
}

static const char *write_map(Script *script) {
    add_map(script, script->work);
    return NULL;
}

static const char *write_lookup(Script *script) {
    const Work *work = &script->work;
    int along = script->node->along.axis, axis = dense_axis(&work->out);
    int width = axis >= 0 && axis != along && !work->in[1].strides.dim[axis] ? width_along(work, axis) : 1;
    Walk walk = in_runs(walk_result(&work->out, -1), axis, width);
    Kernel k = begin_kernel(script, work, (int)max64(axis, 0), width);
    say_index(&k, "ALONG", along);
    say_index(&k, "EXTENT", work->in[0].shape.dim[along]);
    say_index(&k, "TERMS", work->in[1].shape.dim[along]);
    say_index(&k, "COUNT", work->out.shape.dim[along]);
    launch_runs(&k, script->node->prim == PRIM_GATHER ? "gather.cuh" : "resample.cuh", walk);
    return NULL;
}

const Solver cuda_map_solver = CUDA_SOLVER("cuda_map", PRIM_MAP, 1, write_map);
const Solver cuda_gather_solver = CUDA_SOLVER("cuda_gather", PRIM_GATHER, 1, write_lookup);
const Solver cuda_resample_solver = CUDA_SOLVER("cuda_resample", PRIM_RESAMPLE, 1, write_lookup);
