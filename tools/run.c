#include "args.h"

static void run(const Args *args) { fail(args->pool, SNUG_UNSUPPORTED, "this build cannot run graphs"); }

const Command run_command = {"run", "GRAPH", "Runs a graph once.", "snug run model.onnx", 1, 1, {NULL}, run};
