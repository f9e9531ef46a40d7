#include "operands.h"

#include "formats/ports.h"
#include "graph/model.h"
#include "progress.h"
#include "seeded.h"

static int input_index(Pool *pool, const snug_program *program, const char *name) {
    int count = (int)snug_input_count(program);
    const char **names = NEW(pool, const char *, count);
    for (int i = 0; i < count; i++) {
        names[i] = snug_input(program, i)->name;
        if (!strcmp(names[i], name)) return i;
    }
    const char *hint =
        count == 1 ? pool_printf(pool, "; its input is '%s'", names[0]) : suggestion(pool, name, names, count);
    fail(pool, SNUG_INVALID, "the graph has no input '%s'%s", name, hint);
}

static bool lacks_value(const snug_program *program, const void **values, int index, bool only_constants) {
    return !values[index] && (!only_constants || snug_input(program, index)->constant);
}

static void seed_the_rest(const Args *args, Pool *constants, const snug_graph *graph, const snug_program *program,
                          const void **values, bool only_constants) {
    int64_t seed = integer_flag(args, "seed", 0, 0, INT64_MAX);
    int count = (int)snug_input_count(program), missing = 0;
    const char *first = NULL;
    for (int i = 0; i < count; i++)
        if (lacks_value(program, values, i, only_constants) && !missing++) first = snug_input(program, i)->name;
    if (!missing) return;
    fprintf(stderr, "snug: using seeded values (--seed %lld) for input '%s'%s\n", (long long)seed, first,
            missing > 1 ? pool_printf(args->pool, " and %d more", missing - 1) : "");

    Pool *pool = pool_child(args->pool);
    const Role *roles = input_roles(expand(pool, graph));
    for (int i = 0; i < count; i++) {
        if (!lacks_value(program, values, i, only_constants)) continue;
        const snug_tensor *port = snug_input(program, i);
        void *data = port_buffer(port->constant ? constants : args->pool, port);
        show_progress("seeding", i, count);
        fill_seeded(port, roles[i], seed, data);
        values[i] = data;
    }
    clear_progress();
    pool_free(pool);
}

static const void **gather_values(const Args *args, Pool *constants, const snug_graph *graph,
                                  const snug_program *program, bool only_constants) {
    const void **values = NEW(args->pool, const void *, snug_input_count(program));
    GivenInputs given = given_inputs(args);
    for (int i = 0; i < given.count; i++) {
        const ModelTensor *known = find_tensor(graph, given.inputs[i].name);
        if (known && known->data) continue; /* load_graph has put it in the graph */
        int index = input_index(args->pool, program, given.inputs[i].name);
        const snug_tensor *port = snug_input(program, index);
        values[index] = array_for_port(port->constant ? constants : args->pool, &given.inputs[i].array, port);
    }
    seed_the_rest(args, constants, graph, program, values, only_constants);
    return values;
}

const void **input_values(const Args *args, Pool *constants, const snug_graph *graph, const snug_program *program) {
    return gather_values(args, constants, graph, program, false);
}

const void **constant_values(const Args *args, const snug_graph *graph, const snug_program *program) {
    return gather_values(args, args->pool, graph, program, true);
}

void **output_buffers(Pool *pool, const snug_program *program) {
    void **buffers = NEW(pool, void *, snug_output_count(program));
    for (size_t i = 0; i < snug_output_count(program); i++) buffers[i] = port_buffer(pool, snug_output(program, i));
    return buffers;
}
