/* The op table. A row gives an op's names, operands and attributes, and its meaning in primitives. */
#pragma once

#include <math.h>

#include "graph/builders/checks.h"
#include "graph/model.h"

typedef enum { FLAG, INT, INTS, FLOAT, FLOATS, TEXT, TENSOR } AttrKind;

typedef struct {
    const char *name;
    AttrKind kind;
    double fallback;     /* of a single number; NO_DEFAULT if leaving it out means something else */
    const char *choices; /* of a text, as "a|b|c", in any letter case; the first is the default */
    bool required;
} AttrSpec;

#define NO_DEFAULT NAN
#define REQUIRED .required = true
#define ONE_OF(texts) TEXT, .choices = texts
#define ATTRS(...) .attrs = ((const AttrSpec[]){__VA_ARGS__, {0}})

/* For attributes that several rows share. */
#define ATTR(...) \
    { __VA_ARGS__ }

/* By default the first input is a float, and the other floats, in and out, have its type. They are widened to f32
 * before the op is expanded, and rounded once afterwards. */
typedef enum {
    INTEGERS = 1, /* the first input may be an integer or a boolean */
    MIXED = 2,    /* floats may differ in type, and a result has the one that it is declared with */
    MIXED_IN_ONEDNN = 4,
    ANY_TYPE = 8,       /* nothing is checked, widened or rounded */
    SHAPE_ONLY = 16,    /* the inputs' values are not read */
    COUNTS_VALUES = 32, /* its shape follows from data rather than from a parameter, so it works on constants only */
} Traits;

typedef struct Call Call;

typedef struct {
    const char *onednn, *onnx; /* NULL in a dialect that lacks it or means something else by it */
    Value (*expand)(Graph *g, const Call *call);

    /* Names between spaces. After a name, `!` says that its value must be known at compile time, `?` that it is
     * optional and `*` that it may repeat. NULL outputs stands for "y". */
    const char *inputs, *outputs;
    const AttrSpec *attrs;
    Traits traits;
    int variant; /* tells apart the rows that share a function */
} Op;

enum { MAX_NAMED_OPERANDS = 10, NEWEST_OPSET = 29 };

/* One op of a model as it is expanded. `expand` returns the first result and stores any others in `out`. Both arrays
 * have room for every operand that the row names, and an input that is left out is NULL. */
struct Call {
    Pool *pool;
    const Op *row;
    const ModelOp *op;
    Value *in, *out;
};

/* ---- The table ---- */

typedef struct {
    const char *title;
    const Op *rows; /* up to one without inputs */
} Family;

extern const Family families[]; /* up to one without a title */

const Op *find_row(const ModelOp *op); /* NULL if the op is not supported */
const AttrSpec *find_spec(const Op *row, const char *name);

/* Checks the operands and attributes that an op has against those of its row. */
void check_op(Pool *pool, const Op *row, const ModelOp *op);

typedef struct {
    const char *name; /* not terminated */
    int length;       /* 0 if there is no such operand */
    bool is_static, is_optional, repeats;
} Operand;

Operand nth_operand(const char *operands, int index);

/* ---- What a call was given ---- */

typedef struct {
    int64_t count;
    const int64_t *at;
} Ints;

typedef struct {
    int64_t count;
    const float *at;
} Floats;

static inline bool is_onnx(const Call *call) { return call->op->opset > 0; }

bool has_output(const Call *call, int index);
const ModelAttr *find_attr(const Call *call, const char *name); /* NULL if it was left out */

/* An attribute that was left out has its row's default. Lists are empty by default. */
int64_t attr_int(const Call *call, const char *name);
double attr_float(const Call *call, const char *name);
Ints attr_ints(const Call *call, const char *name);
Floats attr_floats(const Call *call, const char *name);
int attr_choice(const Call *call, const char *name); /* its place among the row's choices */
bool attr_is(const Call *call, const char *name, const char *choice);
int attr_axis(const Call *call, const char *name); /* an axis of the first input */

/* A list with an entry per axis, or `fallback` for each if it is left out. */
Shape attr_per_axis(Graph *g, const Call *call, const char *name, int rank, int64_t fallback);

/* The values of an input that must be known at compile time or, without that input, of the attribute `name`, if that is
 * not NULL. Many ops moved from the one to the other between opsets. */
Ints static_ints(Graph *g, const Call *call, int input, const char *name);
Floats static_floats(Graph *g, const Call *call, int input, const char *name);
int64_t static_int(Graph *g, const Call *call, int input, const char *name); /* exactly one */
double static_float(Graph *g, const Call *call, int input);

bool is_run_time(Graph *g, const Call *call, int input); /* whether it is there, with a value that is not yet known */

/* The first result's shape from an input or an attribute or, if neither tells it at compile time, its declaration. */
Shape stated_shape(Graph *g, const Call *call, int input, const char *name, int rank);

/* The type that the graph declares for the first result of an op that cannot infer it. */
Dtype declared_dtype(const Call *call);
