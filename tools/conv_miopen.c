/* MIOpenDriver's flags. */
#include "conv_problem.h"

static const char no_effect[] = "accepted, and without effect", refused[] = "not supported, except for its default";

const Flag miopen_flags[] = {
    {"batchsize", "N", "default 100", 'n'},
    {"in_channels", "N", "default 3", 'c'},
    {"out_channels", "N", "default 32", 'k'},
    {"group_count", "N", "default 1", 'g'},
    {"spatial_dim", "2|3", "the depth flags need 3", '_'},
    {"in_d", "N", "input depth (default 32)", '!'},
    {"in_h", "N", "input height", 'H'},
    {"in_w", "N", "input width", 'W'},
    {"fil_d", "N", "filter depth (default 3)", '@'},
    {"fil_h", "N", "filter height", 'y'},
    {"fil_w", "N", "filter width", 'x'},
    {"pad_d", "N", "padding on both sides (default 0)", '$'},
    {"pad_h", "N", "", 'p'},
    {"pad_w", "N", "", 'q'},
    {"conv_stride_d", "N", "default 1", '#'},
    {"conv_stride_h", "N", "", 'u'},
    {"conv_stride_w", "N", "", 'v'},
    {"dilation_d", "N", "default 1, which is dense", '^'},
    {"dilation_h", "N", "", 'l'},
    {"dilation_w", "N", "", 'j'},
    {"trans_output_pad_d", "N", "output padding of a transposed convolution", '%'},
    {"trans_output_pad_h", "N", "", 'Y'},
    {"trans_output_pad_w", "N", "", 'X'},
    {"pad_mode", "default|same|valid", "in place of the pads", 'z'},
    {"mode", "conv|trans", "trans: transposed convolution", 'm'},
    /* The flags from here on also apply to descriptors. */
    {"forw", "MASK", "1 forward, 2 backward data, 4 backward weights; 0 is all", 'F'},
    {"in_layout", "NCHW|NHWC|NCDHW|NDHWC", "of the input", 'I'},
    {"fil_layout", "NCHW|NHWC|NCDHW|NDHWC", "of the weights", 'f'},
    {"out_layout", "NCHW|NHWC|NCDHW|NDHWC", "of the output", 'O'},
    {"bias", "0|1", "add a bias, and compute its gradient with the weights'", 'b'},
    {"iter", "N", "the most timed runs (default 10)", 'i'},
    {"verify", "1|0", "compare with the float64 reference", 'V'},
    {"search", "0|1", "tune first, and store the results", 's'},
    {"time", "N", "accepted: times are always printed", 't'},
    {"wall", "N", no_effect, 'w'},
    {"solution", "N", no_effect, 'S'},
    {"printconv", "N", no_effect, 'P'},
    {"dump_output", "N", no_effect, 'o'},
    {"verification_cache", "DIR", no_effect, 'C'},
    {"gpualloc", "N", no_effect, 'G'},
    {"in_data", "FILE", refused, 'd'},
    {"weights", "FILE", refused, 'e'},
    {"in_bias", "FILE", refused, 'a'},
    {"dout_data", "FILE", refused, 'D'},
    {"tensor_vect", "0", refused, 'Z'},
    {"vector_length", "1", refused, 'L'},
    {"in_cast_type", "-1", refused, 'U'},
    {"wei_cast_type", "-1", refused, 'R'},
    {"out_cast_type", "-1", refused, 'T'},
    {"pad_val", "0", refused, 'r'},
    {NULL},
};

const char *given_shape_flag(const Args *args) {
    for (const Flag *f = miopen_flags; f->letter != 'F'; f++)
        if (flag(args, f->name)) return f->name;
    return NULL;
}

static void refuse_unsupported_flags(const Args *args) {
    for (int i = 0; i < args->n_given; i++) {
        GivenFlag given = args->given[i];
        if (given.flag->help == refused && *given.value && strcmp(given.value, given.flag->value) != 0)
            fail(args->pool, SNUG_UNSUPPORTED, "--%s %s is not supported", given.flag->name, given.value);
    }
}

static int64_t count_flag(const Args *args, const char *name, int64_t fallback) {
    return integer_flag(args, name, fallback, fallback > 0, LARGEST_CONV_NUMBER);
}

static int64_t axis_flag(const Args *args, const char *stem, char axis, int64_t fallback) {
    return count_flag(args, pool_printf(args->pool, "%s_%c", stem, axis), fallback);
}

static void apply_pad_mode(const Args *args, ConvProblem *p) {
    enum { PAD_DEFAULT, PAD_SAME, PAD_VALID };
    int mode = choice_flag(args, "pad_mode");
    bool dense = true, pointwise = true;
    for (int i = 0; i < p->spatial; i++) {
        dense &= p->taps[i].dilation == 1;
        pointwise &= p->taps[i].size == 1;
    }
    if (mode == PAD_DEFAULT || p->transposed || !(dense || pointwise)) return;
    for (int i = 0; i < p->spatial; i++) {
        int64_t last_step = (p->in[i] - 1) % p->taps[i].stride + 1;
        p->taps[i].pad = mode == PAD_SAME ? max64(p->taps[i].size - last_step, 0) / 2 : 0;
    }
}

static void read_axes(const Args *args, ConvProblem *p) {
    const char *axes = p->spatial == 3 ? "dhw" : "hw";
    for (int i = 0; i < p->spatial; i++) {
        p->in[i] = axis_flag(args, "in", axes[i], 32);
        p->taps[i] = (Taps){axis_flag(args, "fil", axes[i], 3), axis_flag(args, "conv_stride", axes[i], 1),
                            axis_flag(args, "dilation", axes[i], 1), axis_flag(args, "pad", axes[i], 0)};
    }
    apply_pad_mode(args, p);
    for (int i = 0; i < p->spatial; i++) {
        Taps taps = p->taps[i];
        int64_t extra = axis_flag(args, "trans_output_pad", axes[i], 0), overhang = kernel_span(taps) - 2 * taps.pad;
        p->out[i] = p->transposed ? (p->in[i] - 1) * taps.stride + overhang + extra
                                  : floor_div(p->in[i] - overhang, taps.stride) + 1;
        if (p->out[i] < 1) usage_error(args, "the filter and the padding leave no output along %c", axes[i]);
    }
}

static Dtype driver_dtype(const char *word) {
    static const char *const drivers[DTYPE_COUNT] = {
        [SNUG_F32] = "conv", [SNUG_F16] = "convfp16", [SNUG_BF16] = "convbfp16", [SNUG_S8] = "convint8"};
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (drivers[dtype] && !strcmp(word, drivers[dtype])) return dtype;
    return SNUG_UNDEFINED;
}

bool is_conv_driver(const char *word) { return driver_dtype(word); }

ConvProblem read_miopen_problem(const Args *args, const char *driver) {
    static const char *const layouts[CONV_TENSORS] = {"in_layout", "fil_layout", "out_layout"};
    refuse_unsupported_flags(args);
    Dtype dtype = driver_dtype(driver);
    unsigned directions = integer_flag(args, "forw", 0, 0, 7);
    ConvProblem p = {.name = "",
                     .spatial = 2 + choice_flag(args, "spatial_dim"),
                     .batch = count_flag(args, "batchsize", 100),
                     .groups = count_flag(args, "group_count", 1),
                     .in_channels = count_flag(args, "in_channels", 3),
                     .out_channels = count_flag(args, "out_channels", 32),
                     .transposed = choice_flag(args, "mode"),
                     .bias = choice_flag(args, "bias"),
                     .directions = directions ? directions : 7,
                     .dtype = {dtype, dtype, is_float(dtype) ? dtype : SNUG_S32}};
    for (int i = 0; i < CONV_TENSORS; i++) p.channels_last[i] = choice_flag(args, layouts[i]) % 2;
    read_axes(args, &p);
    return p;
}
