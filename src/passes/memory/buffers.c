/* Turns storages into buffers. Storages that are paired in place share one, whose class is that of the last: so a run
 * of in-place steps computes straight into the caller's output or the persistent block. */
#include "passes/memory/planner.h"

int add_buffer(Draft *d, Buffer buffer) {
    APPEND(d->pool, d->plan->buffers, d->plan->n_buffers, buffer);
    return d->plan->n_buffers - 1;
}

void assign_fixed_buffers(Draft *d) {
    EACH_NODE (node, d->planner->graph) {
        const Storage *s = storage_of(d->planner, node);
        bool is_fixed = s->root == node && (s->class != BUFFER_TEMPORARY || s->first < 0);
        d->buffer_of[node->id] = is_fixed ? add_buffer(d, (Buffer){s->class, s->port, node, s->bytes}) : -1;
    }
}

/* Stages are visited last first, so the first visit is a temporary's death and each later one moves its birth. */
static void touch(Draft *d, const Course *course, int stage, const Storage *storage) {
    int *buffer = &d->buffer_of[storage->root->id];
    if (*buffer < 0) {
        bool windowed = is_windowed(storage, &course->chain);
        Buffer fresh = {BUFFER_TEMPORARY, .holds = storage->root, .size = storage->bytes, .first = stage,
                        .last = stage};
        if (windowed) fresh.size = window_rows(course, storage) * row_bytes(storage, course->chain.banding.axis);
        fresh.stream = windowed && course->n_streams > 1;
        *buffer = add_buffer(d, fresh);
        while (fresh.stream && ++fresh.stream <= course->n_streams) add_buffer(d, fresh);
    }
    Buffer *own = &d->plan->buffers[*buffer];
    if (own->class != BUFFER_INPUT && own->size &&
        (own->class != BUFFER_PERSISTENT || course->sequence == &d->planner->constants))
        own->first = stage;
}

static void pair_in_place(Draft *d, const Course *course, int at, bool *taken) {
    const Storage *result = storage_of(d->planner, course->sequence->steps[at]);
    if (d->planner->options.planner == SNUG_PLANNER_NONE || is_windowed(result, &course->chain)) return;
    const Storage *victim = find_victim(course, at, taken);
    if (!victim) return;
    taken[victim->root->id] = true;
    int buffer = d->buffer_of[victim->root->id] = d->buffer_of[result->root->id];
    if (d->plan->buffers[buffer].class == BUFFER_TEMPORARY) d->plan->buffers[buffer].holds = victim->root;
}

void assign_buffers(Draft *d, const Course *courses, int count) {
    const Planner *p = d->planner;
    bool *taken = NEW(d->pool, bool, p->graph->n_nodes);
    for (int stage = count - 1; stage >= 0; stage--) {
        const Course *course = &courses[stage];
        const Node *const *steps = course->sequence->steps;
        for (int at = course->chain.end - 1; at >= course->chain.first; at--) {
            touch(d, course, stage, storage_of(p, steps[at]));
            pair_in_place(d, course, at, taken);
        }
        for (int at = course->chain.first; at < course->chain.end; at++)
            for (int i = 0; i < steps[at]->n_in; i++) touch(d, course, stage, storage_of(p, steps[at]->in[i]));
    }
}

/* Whether all reads of the input end by the first write to the output's buffer, which is in `course`. */
static bool may_share(const Draft *d, const Course *course, const Storage *input, int output) {
    if (input->last < course->chain.first) return true;
    bool safe = input->last < course->chain.end;
    for (int at = course->chain.first; safe && at < course->chain.end; at++)
        if (d->buffer_of[storage_of(d->planner, course->sequence->steps[at])->root->id] == output)
            safe = may_overwrite(course, at, input);
    return safe;
}

static bool is_plain_port(const Storage *s) {
    return s->bytes && s->bytes == node_bytes(s->root) && !s->root->constant;
}

/* Of the inputs that could serve, an output takes the one that is read last. It tries only so many, to stay linear. */
void report_pairs(Draft *d, const Course *courses, int count) {
    enum { MOST_TRIED = 256 };
    const Graph *g = d->planner->graph;
    const Storage **unpaired = NULL;
    int n_unpaired = 0;
    EACH_NODE (node, g)
        if (node->prim == PRIM_INPUT && is_plain_port(storage_of(d->planner, node)))
            APPEND(d->pool, unpaired, n_unpaired, storage_of(d->planner, node));
    for (int port = 0; port < g->n_outputs && count; port++) {
        const Storage *output = storage_of(d->planner, g->outputs[port].value);
        int buffer = d->buffer_of[output->root->id], best = -1;
        for (int i = 0; i < min64(n_unpaired, MOST_TRIED) && is_plain_port(output); i++) {
            const Storage *x = unpaired[i];
            if (x->bytes == output->bytes && dtypes[x->root->dtype].bits == dtypes[output->root->dtype].bits &&
                (best < 0 || x->last > unpaired[best]->last) &&
                may_share(d, &courses[d->plan->buffers[buffer].first], x, buffer))
                best = i;
        }
        if (best < 0) continue;
        APPEND(d->pool, d->plan->pairs, d->plan->n_pairs, (snug_inplace_pair){unpaired[best]->port, port});
        unpaired[best] = unpaired[0];
        unpaired++, n_unpaired--;
    }
}
