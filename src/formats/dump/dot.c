/* Graphs for Graphviz. Constants are left out, since they would outnumber the steps. */
#include "base/units.h"
#include "formats/dump/survey.h"
#include "formats/json_text.h"

enum { LINE_WIDTH = 48 };

/* In a label, Graphviz reads backslash escapes and HTML entities. */
static void print_line(Pool *pool, FILE *out, const char *text) {
    for (const char *at = shortened(pool, text, LINE_WIDTH); *at; at++) {
        if (*at == '"' || *at == '\\') fputc('\\', out);
        fputc(*at, out);
        if (*at == '&') fputs("amp;", out);
    }
    if (*text) fputs("\\n", out);
}

static const char *home_text(Pool *pool, const Survey *s, const Node *node) {
    const StepFacts *step = s && s->step_of[node->id] >= 0 ? &s->steps[s->step_of[node->id]] : NULL;
    if (!step || !step->first) return "";
    const BufferFacts *facts = &s->buffers[s->listed_as[step->first->places[node->n_in].buffer]];
    const char *place = is_temporary(facts) ? pool_printf(pool, "at %lld", (long long)facts->buffer->offset) : "output";
    return pool_printf(pool, "%s%s%s %s", step->overwrites ? "in place, " : "", facts->is_window ? "window of " : "",
                       size_text(pool, facts->buffer->size), place);
}

static void print_node(Pool *pool, FILE *out, const Survey *s, const Node *node) {
    const char *style = node->prim == PRIM_INPUT ? "shape=ellipse " : is_step(node) ? "" : "style=dashed ";
    fprintf(out, "  n%d [%slabel=\"", node->id, style);
    print_line(pool, out, node->name ? node_label(pool, node) : "");
    print_line(pool, out, primitive_text(pool, node));
    print_line(pool, out, operations_text(pool, node));
    print_line(pool, out, node->offer && node->prim != PRIM_MAP ? node->offer->name : "");
    print_line(pool, out, type_text(pool, node));
    print_line(pool, out, home_text(pool, s, node));
    fputs("\"];\n", out);
    for (int i = 0; i < node->n_in; i++)
        if (!node->in[i]->constant) fprintf(out, "  n%d -> n%d;\n", node->in[i]->id, node->id);
}

static void print_chains(Pool *pool, FILE *out, const Survey *s) {
    for (int stage = 0; stage < s->plan->main.n_stages; stage++) {
        if (s->plan->main.stages[stage].n_steps < 2) continue;
        fprintf(out, "  subgraph cluster_%d { label=\"chain: %s\"; labeljust=l; color=purple;", stage,
                steps_text(pool, s, stage, stage));
        for (int i = s->first_step[stage]; i < s->first_step[stage + 1]; i++)
            fprintf(out, " n%d;", s->steps[i].node->id);
        fputs(" }\n", out);
    }
}

static void print_graph(Pool *pool, FILE *out, const Graph *g, const Survey *s) {
    fputs("digraph snug {\n  fontname=Helvetica;\n  node [shape=box fontname=Helvetica fontsize=10];\n", out);
    EACH_NODE (node, g)
        if (!node->constant) print_node(pool, out, s, node);
    for (int i = 0; i < g->n_outputs; i++) {
        fprintf(out, "  o%d [shape=ellipse label=\"", i);
        print_line(pool, out, as_utf8(pool, g->outputs[i].tensor.name));
        fputs("\"];\n", out);
        if (!g->outputs[i].value->constant) fprintf(out, "  n%d -> o%d;\n", g->outputs[i].value->id, i);
    }
    if (s) print_chains(pool, out, s);
    fputs("}\n", out);
}

void dump_dot(Pool *pool, FILE *out, const Report *report) {
    Survey s = survey_plan(pool, report->plan);
    print_graph(pool, out, report->plan->graph, &s);
}

void dump_graph_dot(Pool *pool, FILE *out, const Graph *g) { print_graph(pool, out, g, NULL); }
