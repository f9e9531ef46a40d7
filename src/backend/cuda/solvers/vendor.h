/* What the solvers on NVIDIA's libraries share. */
#pragma once

#include "backend/cuda/solvers/parts.h"

enum { LIBRARY_VARIANTS = 8, MOST_WORKSPACE = 256 << 20 };

/* The operands of a library's call. Those from BIAS on are optional. */
enum { FIRST, SECOND, BIAS, ADDEND, WORKSPACE, RESULT, CALL_OPERANDS };

/* A library computes product + addend + bias, or some of that. A map does the rest of the epilogue, ReLUs included:
 * those of the libraries do not promise to pass NaN on. */
typedef struct {
    Work work;
    bool has_bias, has_addend;
    int last; /* the instruction of the epilogue that it computes */
    bool is_last;
} Call;

/* Returns why no library takes the step, or NULL. */
const char *check_operands(const Script *script);

/* Stores the result densely in `order`: in its place if it can, and otherwise in the scratch. `share` is that of the
 * GPU's peak rate which the library reaches. */
Call begin_call(Script *script, const Operand *first, const Operand *second, Shape order, bool fuses, double share);

typedef struct {
    Handle handle;
    const char *absence; /* the reason to decline if it does not load */
    Library *library;
    bool (*open)(void **handle);
    void (*close)(void *handle);
    const char *(*add_call)(Script *script, Call *call, void *handle); /* declines, or else ends the call */
} Vendor;

/* Loads the library only if it may win. Returns why it declines, or NULL. */
const char *ask_vendor(Script *script, const Vendor *vendor, Call *call);

void end_call(Script *script, Call *call, int64_t workspace_bytes, Launch launch);
