#include "formats/dump/survey.h"

#include "formats/json_text.h"

static int *unlisted(Pool *pool, int count) { return memset(NEW(pool, int, count), -1, count * sizeof(int)); }

static BufferFacts *list_buffer(Survey *s, int index) {
    if (s->listed_as[index] < 0) s->buffers[s->listed_as[index] = s->n_buffers++].buffer = &s->plan->buffers[index];
    return &s->buffers[s->listed_as[index]];
}

static BufferFacts *note_writer(Pool *pool, Survey *s, int buffer, int step) {
    BufferFacts *facts = list_buffer(s, buffer);
    for (int i = facts->n_writers - 1; i >= 0 && s->steps[facts->writers[i]].stage == s->steps[step].stage; i--)
        if (facts->writers[i] == step) return facts;
    APPEND(pool, facts->writers, facts->n_writers, step);
    return facts;
}

static const Node *overwritten_input(const Fill *fill) {
    const Node *node = fill->node;
    Place result = fill->places[node->n_in];
    for (int i = 0; i < node->n_in; i++)
        if (fill->places[i].buffer == result.buffer && fill->places[i].offset == result.offset &&
            node->offer->overwrites >> i & 1 && same_shape(&node->in[i]->shape, &node->shape))
            return node->in[i];
    return NULL;
}

static void note_fill(Pool *pool, Survey *s, const Fill *fill) {
    const Node *node = fill->node;
    int index = s->step_of[node->id];
    StepFacts *step = &s->steps[index];
    Cost cost = node->offer->cost(node, &fill->box);
    if (!step->fills++) step->first = fill, step->overwrites = overwritten_input(fill);
    step->seconds += cost.seconds;
    step->scratch_bytes = max64(step->scratch_bytes, cost.scratch);
    for (int i = 0; i < node->n_in; i++)
        if (volume(&node->in[i]->shape)) list_buffer(s, fill->places[i].buffer);
    BufferFacts *result = note_writer(pool, s, fill->places[node->n_in].buffer, index);
    result->is_window |= result->buffer->size < node_bytes(node);
    if (cost.scratch) note_writer(pool, s, fill->scratch.buffer, index)->is_scratch = true;
}

static void note_stage(Pool *pool, Survey *s, int index) {
    const Stage *stage = &s->plan->main.stages[index];
    StepFacts *steps = &s->steps[s->n_steps];
    for (int i = 0; i < stage->n_steps; i++) {
        s->step_of[stage->steps[i]->id] = s->n_steps++;
        steps[i] = (StepFacts){stage->steps[i], index, .chained = stage->n_steps > 1};
    }
    s->first_step[index + 1] = s->n_steps;
    for (int p = 0; p < stage->n_phases; p++)
        for (int l = 0; l < stage->phases[p].n_lanes; l++) {
            const Lane *lane = &stage->phases[p].lanes[l];
            for (int t = 0; t < lane->n_tasks; t++)
                if (!lane->tasks[t].slides) note_fill(pool, s, &lane->tasks[t].fill);
        }
    double alone = 0;
    for (int i = 0; i < stage->n_steps; i++) alone += steps[i].seconds;
    for (int i = 0; i < stage->n_steps && alone > 0; i++) steps[i].seconds *= stage->seconds / alone;
    s->seconds += stage->seconds;
}

static void name_buffer(Pool *pool, const Survey *s, BufferFacts *facts) {
    const Buffer *buffer = facts->buffer;
    const Graph *g = s->plan->graph;
    const Node *source = buffer->holds ? buffer->holds : facts->n_writers ? s->steps[facts->writers[0]].node : NULL;
    facts->ops = source ? node_ops(pool, source) : "";
    if (buffer->class == BUFFER_INPUT || buffer->class == BUFFER_OUTPUT)
        facts->name = as_utf8(pool, (buffer->class == BUFFER_INPUT ? g->inputs : g->outputs)[buffer->port].tensor.name);
    else
        facts->name = buffer->holds ? node_label(pool, buffer->holds) : "scratch";
}

static void find_peak(Survey *s) {
    for (const BufferFacts *facts = s->buffers; facts < s->buffers + s->n_buffers; facts++) {
        if (!is_temporary(facts)) continue;
        int64_t bytes = round_up(facts->buffer->size, SNUG_ALIGNMENT);
        s->live_bytes[facts->buffer->first] += bytes;
        s->live_bytes[facts->buffer->last + 1] -= bytes;
    }
    for (int stage = 0; stage < s->plan->main.n_stages; stage++) {
        s->live_bytes[stage + 1] += s->live_bytes[stage];
        if (s->live_bytes[stage] > s->bound_bytes) s->bound_bytes = s->live_bytes[s->peak_stage = stage];
    }
}

Survey survey_plan(Pool *pool, const Plan *plan) {
    const Graph *g = plan->graph;
    Survey s = {
        .plan = plan,
        .steps = NEW(pool, StepFacts, g->n_nodes),
        .buffers = NEW(pool, BufferFacts, plan->n_buffers),
        .step_of = unlisted(pool, g->n_nodes),
        .listed_as = unlisted(pool, plan->n_buffers),
        .first_step = NEW(pool, int, plan->main.n_stages + 1),
        .live_bytes = NEW(pool, int64_t, plan->main.n_stages + 1),
    };
    for (int i = 0; i < plan->n_buffers; i++) {
        const Buffer *buffer = &plan->buffers[i];
        if (buffer->class == BUFFER_OUTPUT ||
            (buffer->class == BUFFER_INPUT && !g->inputs[buffer->port].tensor.constant))
            s.external_bytes += list_buffer(&s, i)->buffer->size;
    }
    for (int stage = 0; stage < plan->main.n_stages; stage++) note_stage(pool, &s, stage);
    for (int i = 0; i < s.n_buffers; i++) name_buffer(pool, &s, &s.buffers[i]);
    find_peak(&s);
    return s;
}

const char *class_name(BufferClass class) {
    return (const char *[]){"input", "output", "literal", "persistent", "temporary"}[class];
}

const char *steps_text(Pool *pool, const Survey *s, int first, int last) {
    int from = s->first_step[first], to = s->first_step[last + 1] - 1;
    return to > from ? pool_printf(pool, "steps %d to %d", from, to) : pool_printf(pool, "step %d", from);
}
