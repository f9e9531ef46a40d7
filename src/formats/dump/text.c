/* The plan for a terminal of 100 columns, and its buffers as CSV. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/units.h"
#include "formats/csv.h"
#include "formats/dump/survey.h"
#include "formats/json_text.h"

enum { MOST_AT_PEAK = 20 };

static void print_total(Pool *pool, FILE *out, const char *title, int64_t bytes, int64_t arena) {
    fprintf(out, "%-22s %12s %16" PRId64 " bytes", title, size_text(pool, bytes), bytes);
    if (arena) fprintf(out, " %9.2fx", (double)bytes / (double)arena);
    fputc('\n', out);
}

static void print_totals(Pool *pool, FILE *out, const Report *report, const Survey *s) {
    const Plan *plan = report->plan;
    int64_t arena = plan->main.arena_bytes;
    if (*report->title) fprintf(out, "%s: ", shortened(pool, as_utf8(pool, report->title), 30));
    fprintf(out, "%d steps in %d stages, about %.3g ms, threads: %d\n\n", s->n_steps, plan->main.n_stages,
            s->seconds * 1e3, plan->threads);
    print_total(pool, out, "arena", arena, 0);
    print_total(pool, out, "  its lower bound", s->bound_bytes, arena);
    print_total(pool, out, "  ref-counted reuse", report->refcount_bytes, arena);
    print_total(pool, out, "  no reuse", report->no_reuse_bytes, arena);
    print_total(pool, out, "persistent", plan->persistent_bytes, 0);
    print_total(pool, out, "external", s->external_bytes, 0);
    for (int i = 0; i < plan->n_pairs; i++) {
        const char *input = as_utf8(pool, plan->graph->inputs[plan->pairs[i].input].tensor.name);
        const char *output = as_utf8(pool, plan->graph->outputs[plan->pairs[i].output].tensor.name);
        fprintf(out, "  input %s and output %s may share a buffer\n", shortened(pool, input, 30),
                shortened(pool, output, 30));
    }
}

static int by_falling_size(const void *left, const void *right) {
    const Buffer *a = ((const BufferFacts *)left)->buffer, *b = ((const BufferFacts *)right)->buffer;
    return a->size != b->size ? (a->size < b->size ? 1 : -1) : (int)(a - b);
}

static void print_peak(Pool *pool, FILE *out, const Survey *s) {
    BufferFacts *live = NEW(pool, BufferFacts, s->n_buffers);
    int count = 0;
    for (const BufferFacts *facts = s->buffers; facts < s->buffers + s->n_buffers; facts++)
        if (is_temporary(facts) && facts->buffer->first <= s->peak_stage && s->peak_stage <= facts->buffer->last)
            live[count++] = *facts;
    qsort(live, count, sizeof *live, by_falling_size);
    fprintf(out, "\nLive at the peak, in %s:\n%11s  %-7s  %-36s  from\n",
            steps_text(pool, s, s->peak_stage, s->peak_stage), "size", "kind", "buffer");
    int64_t rest = 0;
    for (int i = 0; i < count; i++) {
        if (i >= MOST_AT_PEAK)
            rest += live[i].buffer->size;
        else
            fprintf(out, "%11s  %-7s  %s  %s\n", size_text(pool, live[i].buffer->size), kind_name(&live[i]),
                    column(pool, live[i].name, 36), shortened(pool, live[i].ops, 40));
    }
    if (count > MOST_AT_PEAK)
        fprintf(out, "%11s  in %d smaller buffers\n", size_text(pool, rest), count - MOST_AT_PEAK);
}

/* A bracket down the side of a chain. */
static char chain_mark(const Survey *s, int index) {
    int stage = s->steps[index].stage;
    if (!s->steps[index].chained) return ' ';
    return index == s->first_step[stage] ? '/' : index + 1 == s->first_step[stage + 1] ? '\\' : '|';
}

static void print_step(Pool *pool, FILE *out, const Report *report, const Survey *s, int index) {
    const StepFacts *step = &s->steps[index];
    const Node *node = step->node;
    char mark = chain_mark(s, index);
    fprintf(out, "%6d %c %s %s %s %11s %11s %8.3f\n", index, mark, column(pool, node_label(pool, node), 23),
            column(pool, node->offer->name, 13), column(pool, type_text(pool, node), 20),
            size_text(pool, s->live_bytes[step->stage]),
            step->scratch_bytes ? size_text(pool, step->scratch_bytes) : "-",
            1e3 * (report->measured ? report->measured[node->id] : step->seconds));
    const char *work = operations_text(pool, node);
    if (node->prim != PRIM_MAP)
        work = pool_printf(pool, "%s%s%s", primitive_text(pool, node), *work ? " + " : "", work);
    fprintf(out, "%6s %c   %s", "", mark == '/' || mark == '|' ? '|' : ' ',
            shortened(pool, *work ? work : "copy", step->overwrites ? 48 : 88));
    if (step->overwrites) fprintf(out, "; in place over %s", shortened(pool, node_label(pool, step->overwrites), 24));
    fputc('\n', out);
}

void dump_text(Pool *pool, FILE *out, const Report *report) {
    Survey s = survey_plan(pool, report->plan);
    print_totals(pool, out, report, &s);
    if (s.bound_bytes) print_peak(pool, out, &s);
    fprintf(out, "\nSteps, with a bracket down each chain, and %s times:\n",
            report->measured ? "measured" : "estimated");
    fprintf(out, "%6s   %-23s %-13s %-20s %11s %11s %8s\n", "step", "result", "solver", "type", "live", "scratch",
            "ms");
    for (int i = 0; i < s.n_steps; i++) print_step(pool, out, report, &s, i);
}

/* An id starts with the buffer's number, so that it is unique and no spreadsheet takes it for a formula. It has no
 * comma, which MiniMalloc's reader would split at, quoted or not. */
void dump_csv(Pool *pool, FILE *out, const Report *report) {
    Survey s = survey_plan(pool, report->plan);
    fputs("id,lower,upper,size\n", out);
    for (int i = 0; i < s.n_buffers; i++) {
        if (!is_temporary(&s.buffers[i])) continue;
        const Buffer *buffer = s.buffers[i].buffer;
        char *id = pool_printf(pool, "%d:%s", i, shortened(pool, s.buffers[i].name, INT32_MAX));
        for (char *at = id; (at = strpbrk(at, ",;")); at++) *at = '_';
        write_cell(out, id);
        fprintf(out, ",%d,%d,%" PRId64 "\n", buffer->first, buffer->last + 1, round_up(buffer->size, SNUG_ALIGNMENT));
    }
}

void dump_graph_text(Pool *pool, FILE *out, const Graph *g) {
    EACH_NODE (node, g) {
        fprintf(out, "%%%d: %s = %s", node->id, type_text(pool, node), primitive_text(pool, node));
        for (int i = 0; i < node->n_core; i++) fprintf(out, "%s%%%d", i ? ", " : " of ", node->in[i]->id);
        if (node->expr.count) fprintf(out, "%s%s", node->prim == PRIM_MAP ? " " : ", then ", formula_text(pool, node));
        if (node->offer) fprintf(out, ", by %s", node->offer->name);
        if (node->constant && node->prim != PRIM_CONSTANT) fputs(", constant", out);
        if (node->name) fprintf(out, "  # %s", shortened(pool, node_label(pool, node), 60));
        fputc('\n', out);
    }
    for (int i = 0; i < g->n_outputs; i++)
        fprintf(out, "output %s = %%%d\n", shortened(pool, as_utf8(pool, g->outputs[i].tensor.name), 60),
                g->outputs[i].value->id);
}
