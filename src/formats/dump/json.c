/* The plan as JSON, alone or inside the page that draws it. */
#include "formats/dump/page.h"
#include "formats/dump/survey.h"
#include "formats/json_text.h"

enum { SCHEMA_VERSION = 1, DIGITS = 6 };

typedef json_int_t Int;

static json_t *measured_ms(const double *seconds) { return seconds ? json_real(*seconds * 1e3) : NULL; }

static json_t *buffer_id(const Survey *s, const Fill *fill, int operand) {
    int id = fill ? s->listed_as[fill->places[operand].buffer] : -1;
    return id < 0 ? json_null() : json_integer(id);
}

static json_t *step_json(Pool *pool, const Report *report, const Survey *s, const StepFacts *step) {
    const Node *node = step->node;
    json_t *fused = new_list(pool), *inputs = new_list(pool);
    for (int i = 0; i < node->expr.count; i++)
        if (operation_name(node, i)) append_json(pool, fused, json_string(operation_name(node, i)));
    for (int i = 0; i < node->n_in; i++)
        append_json(pool, inputs, buffer_id(s, volume(&node->in[i]->shape) ? step->first : NULL, i));
    const char *name = node_label(pool, node), *ops = node_ops(pool, node), *detail = primitive_text(pool, node);
    const char *in_place = step->overwrites ? node_label(pool, step->overwrites) : NULL;
    const json_t *shape = json_integers(pool, node->shape.dim, node->shape.rank);
    return json_pack("{ss ss ss ss ss sO ss sO si sb si sO so ss? sI sf so*}", "name", name, "ops", ops, "primitive",
                     prim_name(node->prim), "detail", detail, "solver", node->offer->name, "fused", fused, "type",
                     dtypes[node->dtype].name, "shape", shape, "stage", step->stage, "chained", step->chained, "fills",
                     step->fills, "inputs", inputs, "buffer", buffer_id(s, step->first, node->n_in), "in_place",
                     in_place, "scratch_bytes", (Int)step->scratch_bytes, "estimated_ms", step->seconds * 1e3,
                     "measured_ms", measured_ms(report->measured ? &report->measured[node->id] : NULL));
}

static json_t *buffer_json(Pool *pool, const Survey *s, int id) {
    const BufferFacts *facts = &s->buffers[id];
    const Buffer *buffer = facts->buffer;
    const Node *holds = buffer->holds;
    const json_t *shape = holds ? json_integers(pool, holds->shape.dim, holds->shape.rank) : NULL;
    json_t *writers = new_list(pool);
    for (int i = 0; i < facts->n_writers; i++) append_json(pool, writers, json_integer(facts->writers[i]));
    bool is_port = buffer->class == BUFFER_INPUT || buffer->class == BUFFER_OUTPUT;
    return json_pack("{si ss ss ss ss ss? sO? sI sI si si sO}", "id", id, "name", facts->name, "ops", facts->ops,
                     "class", class_name(buffer->class), "kind", kind_name(facts), "type",
                     holds ? dtypes[holds->dtype].name : NULL, "shape", shape, "size", (Int)buffer->size, "offset",
                     (Int)(is_port ? 0 : buffer->offset), "first", is_temporary(facts) ? buffer->first : 0, "last",
                     is_temporary(facts) ? buffer->last : s->plan->main.n_stages - 1, "writers", writers);
}

static json_t *pairs_json(Pool *pool, const Plan *plan) {
    json_t *pairs = new_list(pool);
    for (int i = 0; i < plan->n_pairs; i++)
        append_json(pool, pairs,
                    json_pack("{ss ss}", "input", as_utf8(pool, plan->graph->inputs[plan->pairs[i].input].tensor.name),
                              "output", as_utf8(pool, plan->graph->outputs[plan->pairs[i].output].tensor.name)));
    return pairs;
}

static json_t *plan_json(Pool *pool, const Report *report) {
    const Plan *plan = report->plan;
    Survey s = survey_plan(pool, plan);
    json_t *stages = new_list(pool), *steps = new_list(pool), *buffers = new_list(pool), *tradeoff = new_list(pool);
    double measured = 0;
    for (int i = 0; i < plan->main.n_stages; i++)
        append_json(pool, stages,
                    json_pack("{si si sI}", "first_step", s.first_step[i], "step_count", plan->main.stages[i].n_steps,
                              "live_bytes", (Int)s.live_bytes[i]));
    for (int i = 0; i < s.n_steps; i++) {
        append_json(pool, steps, step_json(pool, report, &s, &s.steps[i]));
        if (report->measured) measured += report->measured[s.steps[i].node->id];
    }
    for (int i = 0; i < s.n_buffers; i++) append_json(pool, buffers, buffer_json(pool, &s, i));
    for (int i = 0; i < report->n_tradeoffs; i++)
        append_json(pool, tradeoff,
                    json_pack("{sI sf}", "arena_bytes", (Int)report->tradeoffs[i].arena_bytes, "estimated_ms",
                              report->tradeoffs[i].seconds * 1e3));
    const json_t *pairs = pairs_json(pool, plan);
    const char *title = as_utf8(pool, report->title);
    return own_json(pool, json_pack("{si ss si sI sI sI sI sI sI sI si sf so* sO sO sO sO sO}", "version",
                                    SCHEMA_VERSION, "title", title, "threads", plan->threads, "arena_bytes",
                                    (Int)plan->main.arena_bytes, "bound_bytes", (Int)s.bound_bytes, "refcount_bytes",
                                    (Int)report->refcount_bytes, "no_reuse_bytes", (Int)report->no_reuse_bytes,
                                    "persistent_bytes", (Int)plan->persistent_bytes, "external_bytes",
                                    (Int)s.external_bytes, "binding_bytes", (Int)plan->constants.arena_bytes,
                                    "peak_stage", s.peak_stage, "estimated_ms", s.seconds * 1e3, "measured_ms",
                                    measured_ms(report->measured ? &measured : NULL), "in_place_pairs", pairs,
                                    "tradeoff", tradeoff, "stages", stages, "steps", steps, "buffers", buffers));
}

/* A line for each member of the object and for each item of its lists, which suits both eyes and grep. */
static void print_json(Pool *pool, FILE *out, json_t *object) {
    const size_t flags = JSON_ENCODE_ANY | JSON_REAL_PRECISION(DIGITS);
    const char *key, *opening = "{";
    json_t *value;
    int failed = 0;
    json_object_foreach(object, key, value) {
        fprintf(out, "%s\n  \"%s\": ", opening, key);
        for (size_t i = 0; i < json_array_size(value); i++) {
            fputs(i ? ",\n    " : "[\n    ", out);
            failed |= json_dumpf(json_array_get(value, i), out, flags);
        }
        failed |= json_array_size(value) ? fputs("\n  ]", out) < 0 : json_dumpf(value, out, flags);
        opening = ",";
    }
    fputs("\n}\n", out);
    if (failed) fail(pool, SNUG_NO_MEMORY, "out of memory");
}

void dump_json(Pool *pool, FILE *out, const Report *report) { print_json(pool, out, plan_json(pool, report)); }

/* Without a '<', no name can end the script element or start a comment in it. */
static int write_in_script(const char *text, size_t size, void *out) {
    for (size_t i = 0; i < size; i++) (void)(text[i] == '<' ? fputs("\\u003c", out) : fputc(text[i], out));
    return 0;
}

void dump_html(Pool *pool, FILE *out, const Report *report) {
    fputs(PAGE_BEFORE_PLAN, out);
    if (json_dump_callback(plan_json(pool, report), write_in_script, out, JSON_COMPACT | JSON_REAL_PRECISION(DIGITS)))
        fail(pool, SNUG_NO_MEMORY, "out of memory");
    fputs(PAGE_AFTER_PLAN, out);
}

static json_t *node_json(Pool *pool, const Node *node) {
    json_t *inputs = new_list(pool);
    for (int i = 0; i < node->n_in; i++) append_json(pool, inputs, json_integer(node->in[i]->id));
    return json_pack("{si ss? ss ss ss ss sO ss sO sb ss?}", "id", node->id, "name",
                     node->name ? node_label(pool, node) : NULL, "ops", node_ops(pool, node), "primitive",
                     prim_name(node->prim), "detail", primitive_text(pool, node), "formula", formula_text(pool, node),
                     "inputs", inputs, "type", dtypes[node->dtype].name, "shape",
                     json_integers(pool, node->shape.dim, node->shape.rank), "constant", node->constant, "solver",
                     node->offer ? node->offer->name : NULL);
}

void dump_graph_json(Pool *pool, FILE *out, const Graph *g) {
    json_t *nodes = new_list(pool), *outputs = new_list(pool);
    EACH_NODE (node, g) append_json(pool, nodes, node_json(pool, node));
    for (int i = 0; i < g->n_outputs; i++)
        append_json(
            pool, outputs,
            json_pack("{ss si}", "name", as_utf8(pool, g->outputs[i].tensor.name), "node", g->outputs[i].value->id));
    print_json(pool, out,
               own_json(pool, json_pack("{si sO sO}", "version", SCHEMA_VERSION, "nodes", nodes, "outputs", outputs)));
}
