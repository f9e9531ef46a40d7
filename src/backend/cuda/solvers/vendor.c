#include "backend/cuda/solvers/vendor.h"

const char *check_operands(const Script *script) {
    const Operand *a = &script->work.in[FIRST], *b = &script->work.in[SECOND];
    if (a->dtype != b->dtype || (a->dtype != SNUG_F32 && !is_half_float(a->dtype))) return "is not in f32, f16 or bf16";
    if (!volume(&a->shape) || !volume(&b->shape)) return "is empty";
    return max64(max64(volume(&a->shape), volume(&b->shape)), volume(&script->node->shape)) > INT32_MAX
               ? "has a tensor of over 2^31 elements"
               : NULL;
}

static bool take_term(Script *script, Call *call, const Instr *sum, const Shape *order) {
    const Work *work = &script->work;
    const Instr *term = &work->expr.instrs[sum->arg[sum->arg[0] == call->last]];
    if (term->op == OP_CAST && term->dtype == SNUG_F32) term = &work->expr.instrs[term->arg[0]];
    if (term->op != OP_LOAD || term->dtype != work->in->dtype) return false;
    const Operand *x = &work->in[term->imm.i];
    int64_t channels = last_extent(script->node);
    bool is_bias = volume(&x->shape) == channels && x->shape.dim[x->shape.rank - 1] == channels && !call->has_bias;
    bool is_addend = same_shape(&x->shape, &work->out.shape) && !call->has_addend;
    if (!(is_bias || is_addend) || !decide(script, is_in_order(x, order))) return false;
    call->work.in[is_bias ? BIAS : ADDEND] = *x;
    *(is_bias ? &call->has_bias : &call->has_addend) = true;
    return true;
}

/* Follows the result through the epilogue, to the last value of the operands' type that the library can compute. */
static Call take_epilogue(Script *script, Call call, const Shape *order, bool fuses) {
    const Expr *expr = &script->work.expr;
    Dtype dtype = script->work.in->dtype;
    while (call.last < expr->count && expr->instrs[call.last].op != OP_RESULT) call.last++;
    Call taken = call;
    for (const Instr *next; (next = sole_reader(expr, call.last));) {
        bool is_taken = next->op == OP_CAST ? next->dtype == dtype || next->dtype == SNUG_F32
                                            : next->op == OP_ADD && fuses && take_term(script, &call, next, order);
        if (!is_taken) break;
        call.last = (int)(next - expr->instrs);
        if (next->dtype == dtype) taken = call;
    }
    return taken;
}

static double peak_flops(const Device *device, Dtype dtype) {
    double per_cycle = device->architecture == 90 ? 4096 : 2048;
    if (dtype == SNUG_F32) per_cycle = device->options.tf32 ? per_cycle / 2 : 256;
    return per_cycle * device->processors * device->hertz;
}

Call begin_call(Script *script, const Operand *first, const Operand *second, Shape order, bool fuses, double share) {
    const double calling = 2e-6; /* such a kernel does not start while the one before it ends */
    const Work *step = &script->work;
    const Operand absent = {first->address, first->dtype};
    Call call = {{{*first, *second, absent, absent, absent}, step->out, .n_in = RESULT}};
    call = take_epilogue(script, call, &order, fuses);
    Dtype stored = step->expr.count ? step->expr.instrs[call.last].dtype : step->core;
    call.is_last = call.last + 1 >= step->expr.count && decide(script, is_in_order(&step->out, &order));
    if (!call.is_last) {
        call.work.out = take_scratch(script, stored, step->out.shape, order);
        script->seconds += calling + 2 * (double)bytes_of(stored, volume(&step->out.shape)) / script->device->bandwidth;
    }
    script->overwrites = 0;
    script->seconds += calling;
    add_seconds(script, &call.work, 2 * products_of(script->node) / (share * peak_flops(script->device, first->dtype)));
    return call;
}

static void *handle_of(const Device *device, const Vendor *vendor) {
    void **handle = &device->handles[vendor->handle], *opened;
    if (!*handle && !load_library(vendor->library) && vendor->open(&opened))
        defer_on_device(device->pool, device, vendor->close, *handle = opened);
    return *handle;
}

const char *ask_vendor(Script *script, const Vendor *vendor, Call *call) {
    if (script->seconds >= script->to_beat) return "has a faster solver";
    Pool *scope = enter_device(script->pool, script->device);
    void *handle = handle_of(script->device, vendor);
    const char *why_not = handle ? vendor->add_call(script, call, handle) : vendor->absence;
    pool_free(scope);
    return why_not;
}

void end_call(Script *script, Call *call, int64_t workspace_bytes, Launch launch) {
    if (workspace_bytes)
        call->work.in[WORKSPACE] = take_scratch(script, SNUG_U8, SHAPE(workspace_bytes), identity_order(1));
    add_launch(script, &call->work, launch);
    if (call->is_last || script->is_draft) return;
    Work rest = script->work;
    if (rest.expr.count) {
        Instr *instrs = pool_copy(script->pool, rest.expr.instrs, rest.expr.count, sizeof(Instr));
        instrs[call->last].op = OP_RESULT;
        rest.expr.instrs = instrs;
    }
    add_map(script, epilogue_on(script, &rest, &call->work.out));
}
