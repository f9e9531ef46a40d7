#include "backend/cuda/solvers/vendor.h"

const char *check_operands(const Script *script) {
    const Operand *a = &script->work.in[FIRST], *b = &script->work.in[SECOND];
    if (a->dtype != b->dtype || (a->dtype != SNUG_F32 && a->dtype != SNUG_F16 && a->dtype != SNUG_BF16))
        return "is not in f32, f16 or bf16";
    if (!volume(&a->shape) || !volume(&b->shape)) return "is empty";
    return max64(max64(volume(&a->shape), volume(&b->shape)), volume(&script->node->shape)) > INT32_MAX
               ? "has a tensor of over 2^31 elements"
               : NULL;
}

/* The one instruction that reads this one, or NULL. `other` gets its second operand, if it has one. */
static const Instr *sole_reader(const Expr *expr, int at, const Instr **other) {
    const Instr *reader = NULL;
    for (int later = at + 1; later < expr->count; later++) {
        const Instr *instr = &expr->instrs[later];
        for (int i = 0; i < arity(instr->op); i++) {
            if (instr->arg[i] != at) continue;
            if (reader) return NULL;
            reader = instr;
            *other = arity(instr->op) == 2 ? &expr->instrs[instr->arg[1 - i]] : NULL;
        }
    }
    return reader;
}

static bool take_term(Script *script, Call *call, const Instr *term, const Shape *order) {
    const Work *work = &script->work;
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
static Call take_epilogue(Script *script, Call call, const Shape *order, bool fuses, bool may_clamp) {
    const Expr *expr = &script->work.expr;
    Dtype dtype = script->work.in->dtype;
    while (call.last < expr->count && expr->instrs[call.last].op != OP_RESULT) call.last++;
    Call taken = call;
    for (const Instr *next, *other = NULL; (next = sole_reader(expr, call.last, &other));) {
        bool is_relu = next->op == OP_MAX && other->op == OP_CONSTANT && other->imm.f == 0;
        if (is_relu && fuses && may_clamp)
            call.clamps = true;
        else if (next->op == OP_CAST
                     ? next->dtype != dtype && next->dtype != SNUG_F32
                     : next->op != OP_ADD || !fuses || call.clamps || !take_term(script, &call, other, order))
            break;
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

Call begin_call(Script *script, const Operand *first, const Operand *second, Shape order, bool fuses, bool may_clamp,
                double share) {
    const double calling = 2e-6; /* such a kernel does not start while the one before it ends */
    const Work *step = &script->work;
    const Operand absent = {first->address, first->dtype};
    Call call = {{{*first, *second, absent, absent, absent}, step->out, .n_in = RESULT}};
    call = take_epilogue(script, call, &order, fuses, may_clamp);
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
