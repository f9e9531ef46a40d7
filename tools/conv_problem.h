/* Single convolutions, as MIOpenDriver's flags and benchdnn's descriptors state them. */
#pragma once

#include "args.h"
#include "graph/graph.h"

/* The forward pass's input, weights and output; a gradient has the type and layout of its tensor. */
enum { CONV_X, CONV_W, CONV_Y, CONV_TENSORS };

/* Far above any real extent, and small enough that no product of two overflows. */
enum { LARGEST_CONV_NUMBER = INT32_MAX };

typedef struct {
    const char *name;
    int spatial;
    int64_t batch, groups, in_channels, out_channels; /* the channels are totals over the groups */
    int64_t in[MAX_SPATIAL], out[MAX_SPATIAL];
    Taps taps[MAX_SPATIAL];
    bool transposed, bias;
    bool variable_weights; /* they are packed on every run */
    Direction direction;
    unsigned directions; /* bit d: Direction d is to be run */
    Dtype dtype[CONV_TENSORS];
    bool channels_last[CONV_TENSORS];
} ConvProblem;

typedef struct {
    ConvProblem *problems;
    int count;
} ConvProblems;

static inline int64_t kernel_span(Taps taps) { return (taps.size - 1) * taps.dilation + 1; }

extern const Flag miopen_flags[], benchdnn_flags[];

bool is_conv_driver(const char *word); /* conv, convfp16, convbfp16 or convint8 */

/* The problem of the flags, which have a default for everything. */
ConvProblem read_miopen_problem(const Args *args, const char *driver);

/* Whether a flag was given that describes a shape, which a descriptor would overrule. */
const char *given_shape_flag(const Args *args);

/* The problem with each combination of the values of --mb, --dir and their kin. */
ConvProblems with_benchdnn_options(const Args *args, const ConvProblem *problem);

/* The problems of the operands and of --batch, which take from `defaults` what they leave open. */
ConvProblems read_benchdnn_problems(const Args *args, const ConvProblem *defaults);

/* Whether some line of the text comes from MIOpen's or oneDNN's logging. */
bool is_conv_log(const char *text);

/* Appends each distinct convolution of such a log, whose other lines are skipped. It overwrites the text. */
void read_conv_log(const Args *args, const char *path, char *text, ConvProblems *found);

/* The primitives of a ConvProblem's `direction`. Inputs have their axes in the order batch, space, channels. */
Graph *conv_graph(Pool *pool, const void *problem);

/* A number from 0 to LARGEST_CONV_NUMBER, which `text` is moved past. */
int64_t read_count(Pool *pool, const char **text);

/* In benchdnn's syntax. What that does not state comes from `defaults`. */
ConvProblem read_descriptor(Pool *pool, const char *text, const ConvProblem *defaults);

/* In the same syntax, without the name. */
const char *descriptor_of(Pool *pool, const ConvProblem *problem);
