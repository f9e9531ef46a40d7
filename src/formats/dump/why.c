/* Where one tensor lives, and why. The reasons are read off the finished plan. */
#include <stdarg.h>

#include "base/units.h"
#include "formats/dump/survey.h"
#include "formats/json_text.h"

enum { NAME_WIDTH = 60, LINE_WIDTH = 100, INDENT = 12, MOST_LISTED = 12 };

typedef struct {
    Pool *pool;
    FILE *out;
    Survey s;
    const Node **roots; /* by node id: the value whose bytes it shows, or the outermost concatenation around that */
} Inquiry;

PRINTF(3) static void say(const Inquiry *q, const char *topic, const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    for (const char *at = text; *at; topic = "", at += *at == ' ') {
        const char *gap = strlen(at) > LINE_WIDTH - INDENT ? memrchr(at, ' ', LINE_WIDTH - INDENT + 1) : NULL;
        int size = (int)(gap ? (size_t)(gap - at) : strlen(at));
        fprintf(q->out, "  %-*s%.*s\n", INDENT - 2, topic, size, at);
        at += size;
    }
}

static const char *quoted(const Inquiry *q, const char *text) {
    return pool_printf(q->pool, "'%s'", shortened(q->pool, as_utf8(q->pool, text), NAME_WIDTH));
}

static const char *named(const Inquiry *q, const Node *node) { return quoted(q, node_label(q->pool, node)); }

static const Node **find_roots(Pool *pool, const Graph *g) {
    const Node **roots = NEW(pool, const Node *, g->n_nodes);
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        if (!roots[id]) roots[id] = node;
        for (int i = 0; node->prim == PRIM_CONCAT && i < node->n_in; i++) roots[node->in[i]->id] = roots[id];
    }
    EACH_NODE (node, g)
        if (is_view(node)) roots[node->id] = roots[node->in[0]->id];
    return roots;
}

static const Buffer *buffer_of(const Inquiry *q, const Node *node) {
    return &q->s.plan->buffers[q->s.plan->places[node->id].buffer];
}

static bool is_windowed(const Inquiry *q, const Node *node) {
    int listed = q->s.listed_as[q->s.plan->places[node->id].buffer];
    return listed >= 0 && q->s.buffers[listed].is_window;
}

/* Through any alias; -1 for none. */
static int last_reader(const Inquiry *q, const Node *node) {
    for (int step = q->s.n_steps - 1; step >= 0; step--)
        for (int i = 0; i < q->s.steps[step].node->n_in; i++)
            if (q->roots[q->s.steps[step].node->in[i]->id] == q->roots[node->id]) return step;
    return -1;
}

static void say_home(const Inquiry *q, const Node *node) {
    const Buffer *buffer = buffer_of(q, node);
    const Graph *g = q->s.plan->graph;
    long long offset = buffer->offset;
    const char *size = size_text(q->pool, buffer->size);
    if (!volume(&node->shape))
        say(q, "lives", "nowhere, since it is empty");
    else if (buffer->class == BUFFER_INPUT || buffer->class == BUFFER_OUTPUT)
        say(q, "lives", "in the caller's buffer for %s %s", class_name(buffer->class),
            quoted(q, (buffer->class == BUFFER_INPUT ? g->inputs : g->outputs)[buffer->port].tensor.name));
    else if (buffer->class == BUFFER_PERSISTENT)
        say(q, "lives", "in the persistent block, in %s at offset %lld", size, offset);
    else if (node->constant)
        say(q, "lives", "only while constants are bound; runs read what is made from it");
    else
        say(q, "lives", "in the arena, in %s%s at offset %lld, during %s",
            is_windowed(q, node) ? "a sliding window of " : "", size, offset,
            steps_text(q->pool, &q->s, buffer->first, buffer->last));
}

static const char *kinship(const Inquiry *q, const Node *node, const Node *other) {
    if (q->roots[other->id] != q->roots[node->id])
        return other->id < node->id ? "was in the same buffer before it" : "takes over its buffer";
    if (viewed(other) == viewed(node)) return is_view(other) ? "is a view of the same bytes" : "is what it views";
    return other->prim == PRIM_CONCAT ? "is a concatenation in the same buffer" : "lies in the same concatenation";
}

static void say_aliases(const Inquiry *q, const Node *node) {
    int count = 0;
    EACH_NODE (other, q->s.plan->graph) {
        if (other == node || buffer_of(q, other) != buffer_of(q, node) || (is_view(other) && !other->name)) continue;
        if (count < MOST_LISTED) say(q, count ? "" : "aliases", "%s %s", named(q, other), kinship(q, node, other));
        count++;
    }
    if (!count) say(q, "aliases", "nothing else");
    if (count > MOST_LISTED) say(q, "", "and %d more", count - MOST_LISTED);
}

static const char *obstacle(const Inquiry *q, const StepFacts *step, int input) {
    const Node *node = step->node, *x = node->in[input];
    int reader = last_reader(q, x);
    if (q->roots[x->id]->prim == PRIM_INPUT) return "that is the caller's input, which is never written";
    if (reader > q->s.step_of[node->id]) return pool_printf(q->pool, "step %d still reads that", reader);
    if (!(node->offer->overwrites >> input & 1))
        return pool_printf(q->pool, "%s does not read that element by element", node->offer->name);
    if (node_bytes(q->roots[x->id]) != node_bytes(node) || !same_shape(&x->shape, &node->shape) ||
        !same_shape(&x->strides, &node->strides))
        return "that has another size or layout";
    for (int i = 0; i < node->n_in; i++)
        if (q->roots[node->in[i]->id] == q->roots[x->id] && (node->in[i] != x || !(node->offer->overwrites >> i & 1)))
            return "the step also reads that in another way";
    if (buffer_of(q, x)->class == BUFFER_OUTPUT) return "that is an output";
    if (q->roots[node->id] != node) return "it has to lie in its concatenation";
    if (step->chained && buffer_of(q, x)->first == step->stage) return "that exists only within their chain";
    if (is_windowed(q, node)) return "it needs only a window";
    if (step->overwrites) return "it takes the place of another operand";
    return step->chained ? "other steps of the chain need those rows" : "this planner reuses nothing";
}

static void say_in_place(const Inquiry *q, const StepFacts *step) {
    const Node *node = step->node;
    const char *topic = "in place";
    for (int i = 0; i < node->n_in; i++) {
        const Node *x = node->in[i];
        if (x->constant || !volume(&x->shape)) continue;
        if (x == step->overwrites)
            say(q, topic, "over %s, whose last reader this step is", named(q, x));
        else if (buffer_of(q, x) == buffer_of(q, node) && q->roots[x->id] != q->roots[node->id])
            say(q, topic, "over the rows of %s that the chain has consumed", named(q, x));
        else
            say(q, topic, "not over %s: %s", named(q, x), obstacle(q, step, i));
        topic = "";
    }
}

static void explain_node(const Inquiry *q, const Node *node) {
    fprintf(q->out, "%s: %s, %s\n", named(q, node), shortened(q->pool, type_text(q->pool, node), 24),
            size_text(q->pool, node_bytes(node)));
    int index = q->s.step_of[viewed(node)->id], reader = last_reader(q, node);
    const StepFacts *step = index < 0 ? NULL : &q->s.steps[index];
    if (step)
        say(q, "made by", "step %d (%s), from %s%s%s", index, step->node->offer->name,
            quoted(q, node_ops(q->pool, step->node)), step->chained ? ", in the chain of " : "",
            step->chained ? steps_text(q->pool, &q->s, step->stage, step->stage) : "");
    if (reader >= 0) say(q, "last read", "by step %d, for %s", reader, named(q, q->s.steps[reader].node));
    say_home(q, node);
    say_aliases(q, node);
    if (step) say_in_place(q, step);
}

static const Node *find_node(Pool *pool, const Graph *g, const char *name) {
    for (int i = 0; i < g->n_outputs; i++)
        if (!strcmp(g->outputs[i].tensor.name, name)) return g->outputs[i].value;
    EACH_NODE (node, g)
        if (!strcmp(node->name ? node->name : node_label(pool, node), name)) return node;
    return NULL;
}

/* Follows first readers to a tensor that the plan does have. */
static const Node *find_heir(Pool *pool, const Graph *g, const Model *model, const ModelTensor *tensor) {
    const ModelOp **ops = sorted_ops(pool, model, find_writers(pool, model));
    for (int at = 0, hops = 0; at < model->n_ops && hops < MAX_INSTRS; at++)
        for (int i = 0; i < ops[at]->n_inputs; i++) {
            if (ops[at]->inputs[i] != tensor || !ops[at]->n_outputs || !ops[at]->outputs[0]) continue;
            tensor = ops[at]->outputs[0];
            hops++;
            const Node *node = find_node(pool, g, tensor->tensor.name);
            if (node) return node;
        }
    return NULL;
}

void explain_tensor(Pool *pool, FILE *out, const Plan *plan, const Model *model, const char *name) {
    Inquiry q = {pool, out, survey_plan(pool, plan), find_roots(pool, plan->graph)};
    const Node *node = find_node(pool, plan->graph, name);
    const ModelTensor *tensor = NULL;
    if (model) HASH_FIND_STR(model->by_name, name, tensor);
    if (!node && !tensor)
        fail(pool, SNUG_INVALID, "there is no tensor '%s'%s", name, model ? "" : " with memory of its own");
    if (!node) {
        fprintf(out, "%s has no memory of its own:\n", quoted(&q, name));
        node = find_heir(pool, plan->graph, model, tensor);
        fputs(node ? "it was fused or folded into what follows it.\n\n" : "no output needs it.\n", out);
    }
    if (node) explain_node(&q, node);
}
