#include "backend/rescaling.h"

#include <math.h>

/* The parts of a stage, in the order in which they run. */
typedef enum { OPENED, SCALED, SHIFTED, ADDED, RAISED, LOWERED, ROUNDED } Progress;

typedef struct {
    const Node *node;
    const Instr *instrs;
    int uses[MAX_INSTRS], readers[MAX_INSTRS]; /* the last of each */
    RescalePlan plan;
    Progress progress;
    int done; /* the instruction whose value the plan computes so far */
} Matcher;

static const Node *loaded(const Matcher *m, int at) {
    return m->instrs[at].op == OP_LOAD ? m->node->in[m->instrs[at].imm.i] : NULL;
}

static bool is_row(const Node *x, const Node *node) { return last_extent(x) == last_extent(node) && has_dense_rows(x); }

static bool is_number(const Matcher *m, int at, float *number) {
    if (m->instrs[at].op != OP_CONSTANT || isnan(m->instrs[at].imm.f)) return false;
    *number = (float)m->instrs[at].imm.f;
    return true;
}

static bool is_per_channel(const Matcher *m, int at, ChannelSource *source) {
    const Node *x = loaded(m, at);
    source->input = x ? (int)m->instrs[at].imm.i : -1;
    if (!x) return is_number(m, at, &source->number);
    return volume(&x->shape) == 1 || (volume(&x->shape) == last_extent(x) && is_row(x, m->node));
}

/* Moves on to the only reader of what is done, if that is an `op`. Returns its other operand, or -1. */
static int follow(Matcher *m, Opcode op) {
    const Instr *reader = &m->instrs[m->readers[m->done]];
    bool is_first = reader->arg[0] == m->done;
    if (m->uses[m->done] != 1 || reader->op != op || (op == OP_SUB && !is_first)) return -1;
    m->done = m->readers[m->done];
    return arity(op) == 1 ? m->done : reader->arg[is_first];
}

static bool follow_cast(Matcher *m, Dtype dtype) {
    return follow(m, OP_CAST) >= 0 && m->instrs[m->done].dtype == dtype;
}

/* The index of a stage that is yet to do `part`, or -1 if there is no room for one. */
static int stage_for(Matcher *m, Progress part) {
    Rescaling *r = &m->plan.rescaling;
    if (m->progress >= part) {
        if (r->n_stages == MAX_STAGES) return -1;
        m->plan.scales[r->n_stages] = (ChannelSource){-1, 1};
        m->plan.offsets[r->n_stages] = (ChannelSource){-1, -0.0f};
        r->stages[r->n_stages++] = (RescaleStage){.lo = -INFINITY, .hi = INFINITY};
    }
    m->progress = part;
    return r->n_stages - 1;
}

static bool set_channels(Matcher *m, Progress part, ChannelSource source) {
    int stage = stage_for(m, part);
    if (stage >= 0) (part == SCALED ? m->plan.scales : m->plan.offsets)[stage] = source;
    return stage >= 0;
}

/* ---- Rules. A rule that fails may leave the matcher in any state. ---- */

static bool take_scale(Matcher *m) {
    ChannelSource scale;
    int at = follow(m, OP_MUL);
    return at >= 0 && is_per_channel(m, at, &scale) && set_channels(m, SCALED, scale);
}

static bool take_subtrahend(Matcher *m) {
    float number;
    int at = follow(m, OP_SUB);
    if (at < 0 || !is_number(m, at, &number)) return false;
    float *zero = &m->plan.rescaling.stages[m->plan.rescaling.n_stages - 1].zero;
    if (m->progress != ROUNDED || number != *zero) return set_channels(m, SHIFTED, (ChannelSource){-1, -number});
    *zero = 0;
    return true;
}

/* An offset, or weight * addend, or the sum of the two. The addend is f32 or bytes. */
static bool take_sum(Matcher *m) {
    ChannelSource offset;
    float weight = 1;
    int at = follow(m, OP_ADD);
    if (at < 0) return false;
    if (is_per_channel(m, at, &offset)) return set_channels(m, SHIFTED, offset);
    if (m->instrs[at].op == OP_ADD) {
        if (!is_per_channel(m, m->instrs[at].arg[1], &offset) || !set_channels(m, SHIFTED, offset)) return false;
        at = m->instrs[at].arg[0];
    }
    if (m->instrs[at].op == OP_MUL && is_number(m, m->instrs[at].arg[1], &weight)) at = m->instrs[at].arg[0];
    if (isinf(weight)) return false;
    if (m->instrs[at].op == OP_CAST && is_int8(m->instrs[m->instrs[at].arg[0]].dtype)) at = m->instrs[at].arg[0];
    const Node *x = loaded(m, at);
    int stage = stage_for(m, ADDED);
    if (!x || !is_row(x, m->node) || m->plan.addend >= 0 || stage < 0) return false;
    m->plan.addend = (int)m->instrs[at].imm.i;
    m->plan.rescaling.stages[stage].addend = x->dtype;
    m->plan.rescaling.stages[stage].weight = weight;
    return true;
}

static bool take_bound(Matcher *m) {
    int lo = follow(m, OP_MAX), at = lo < 0 ? follow(m, OP_MIN) : lo, index = stage_for(m, lo < 0 ? LOWERED : RAISED);
    if (at < 0 || index < 0) return false;
    RescaleStage *stage = &m->plan.rescaling.stages[index];
    return is_number(m, at, lo < 0 ? &stage->hi : &stage->lo);
}

/* A quantisation whose bytes are the result, or are made floats again. */
static bool take_rounding(Matcher *m) {
    if (follow(m, OP_ROUND) < 0) return false;
    float zero = 0;
    int at = follow(m, OP_ADD), index = stage_for(m, ROUNDED);
    if (index < 0 || (at >= 0 && !is_number(m, at, &zero)) || follow(m, OP_CAST) < 0) return false;
    Dtype dtype = m->instrs[m->done].dtype;
    if (!is_int8(dtype) || zero != floorf(zero) || fabsf(zero) > UINT8_MAX) return false;
    RescaleStage *stage = &m->plan.rescaling.stages[index];
    float lowest = (float)dtypes[dtype].lowest - zero, highest = (float)dtypes[dtype].highest - zero;
    stage->lo = fminf(fmaxf(stage->lo, lowest), highest);
    stage->hi = fminf(fmaxf(stage->hi, lowest), highest);
    stage->rounds = true;
    stage->zero = zero;
    m->plan.rescaling.gives_bytes = m->done == m->node->expr.count - 1;
    return m->plan.rescaling.gives_bytes || follow_cast(m, SNUG_F32);
}

static bool take_terms(Matcher *m) {
    int at = follow(m, OP_SUB), *count = &m->plan.rescaling.n_terms;
    if (at < 0 || m->instrs[at].dtype != SNUG_S32 || !loaded(m, at) || !has_dense_rows(loaded(m, at)) ||
        *count == MAX_TERMS)
        return false;
    m->plan.terms[(*count)++] = (int)m->instrs[at].imm.i;
    return true;
}

static bool take_conversion(Matcher *m) {
    return (m->instrs[m->done].dtype == SNUG_F32 || follow_cast(m, SNUG_F32)) && stage_for(m, OPENED) == 0;
}

static bool try_rule(Matcher *m, bool (*rule)(Matcher *)) {
    Matcher trial = *m;
    if (!rule(&trial)) return false;
    *m = trial;
    return true;
}

const char *plan_rescaling(const Problem *problem, RescalePlan *plan) {
    const Expr *expr = &problem->node->expr;
    Matcher m = {problem->node, expr->instrs, .plan = {.addend = -1}};
    const char *why_not = plan_epilogue(problem, false, &m.plan.rest);
    for (int at = 0; at < expr->count; at++) {
        for (int i = 0; i < arity(m.instrs[at].op); i++)
            m.uses[m.instrs[at].arg[i]]++, m.readers[m.instrs[at].arg[i]] = at;
        if (m.instrs[at].op == OP_RESULT) m.done = at;
    }
    if (m.plan.rest.tail) {
        while (try_rule(&m, take_terms)) continue;
        for (bool goes_on = try_rule(&m, take_conversion); goes_on;)
            goes_on = try_rule(&m, take_scale) || try_rule(&m, take_sum) || try_rule(&m, take_subtrahend) ||
                      try_rule(&m, take_bound) || try_rule(&m, take_rounding);
        m.plan.rest.cycles = 0;
        m.plan.rest.tail = m.done < expr->count - 1 ? compile_map(problem, m.done, &m.plan.rest.cycles) : NULL;
    }
    *plan = m.plan;
    return why_not;
}

static ChannelValues values_of(const ChannelSource *source, const Job *job) {
    if (source->input < 0) return (ChannelValues){&source->number};
    const Tensor *t = &job->in[source->input];
    return (ChannelValues){floats_at(t, t->offset), last_extent(job->node->in[source->input]) > 1};
}

Rescaling rescaling_for(const RescalePlan *plan, const Job *job) {
    Rescaling r = plan->rescaling;
    for (int i = 0; i < r.n_stages; i++) {
        r.stages[i].scale = values_of(&plan->scales[i], job);
        r.stages[i].offset = values_of(&plan->offsets[i], job);
    }
    return r;
}
