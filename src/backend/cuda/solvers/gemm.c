#include "backend/cuda/solvers/gemm.h"

#include <stdlib.h>

const char *find_precision(const Device *device, const Work *work, Precision *precision) {
    Dtype a = work->in[LEFT].dtype, b = work->in[RIGHT].dtype;
    *precision = AS_STORED;
    if ((is_int8(a) && is_int8(b)) || (is_half_float(a) && a == b)) return NULL;
    if (work->core != SNUG_F32) return "has a type that tensor cores do not take";
    *precision = device->options.tf32 ? TF32 : SPLIT;
    return *precision == SPLIT && device->options.exact ? "is ruled out by the exact math mode" : NULL;
}

/* ---- Planning ---- */

static const Walk *lines_of(const Contraction *c, Side side) { return side == LEFT ? &c->rows : &c->columns; }

static Feed plan_feed(const TiledGemm *g, const Operand *x, Side side, int lines) {
    enum { NARROWEST_COPY = 4, TRANSPOSED_LINES = 64 };
    const Contraction *c = g->c;
    Feed feed = {g->precision == AS_STORED ? x->dtype : SNUG_F32, lines, ALONG_DEPTH, .is_regular = true, true};
    int size = element_bytes(feed.item);
    for (feed.unit = WIDEST_ACCESS / size; feed.unit > 1 && feed.unit * size >= NARROWEST_COPY; feed.unit /= 2) {
        if (has_packed_runs(c, &c->depth, x, side, feed.unit)) return feed;
        if (!is_half_float(feed.item) || lines < TRANSPOSED_LINES ||
            !has_packed_runs(c, lines_of(c, side), x, side, feed.unit))
            continue;
        feed.path = TRANSPOSED;
        return feed;
    }
    if (lines_of(c, side)->count && llabs(first_stride(lines_of(c, side), side)) < llabs(first_stride(&c->depth, side)))
        feed.path = ALONG_LINES;
    feed.unit = (feed.path == ALONG_LINES ? WIDEST_ACCESS : NARROWEST_COPY) / size;
    feed.is_regular = has_runs(&c->depth, side, feed.unit);
    feed.at_once = false;
    return feed;
}

static int count_pieces(const Feed *feed) { return feed->lines * ROW_BYTES / (feed->unit * element_bytes(feed->item)); }

static int count_registers(const TiledGemm *g) {
    enum { OTHERS = 40 };
    int count = OTHERS + g->feeds[RIGHT].lines / 2 * (g->precision == SPLIT ? 2 : 1);
    for (Side side = LEFT; side <= RIGHT; side++) {
        const Feed *feed = &g->feeds[side];
        if (feed->path == ALONG_DEPTH) count += count_pieces(feed) / g->threads * (side == LEFT ? 3 : 1);
        if (!g->feeds[side].is_copied) count += feed->lines * ROW_BYTES / 4 / g->threads;
    }
    return count;
}

/* Several blocks on a processor hide each other's starts and ends. One that is alone there needs a deeper ring, but
 * leaves room for the next kernel to start in if it can. */
static void share_processor(const Device *device, TiledGemm *g) {
    enum { REGISTERS = 1 << 16, MOST_REGISTERS = 255, RESERVED = 1024, MOST_BLOCKS = 4, DEEP = 4, DEEPEST = 8 };
    int rows = g->feeds[LEFT].lines, columns = g->feeds[RIGHT].lines, registers = count_registers(g);
    int slot = (rows + columns) * ROW_BYTES * (g->precision == SPLIT ? 2 : 1), sums = rows * columns * 4;
    bool copies = g->feeds[LEFT].is_copied || g->feeds[RIGHT].is_copied;
    int64_t stages = ceil_div(g->stages, g->splits), fewest = min64(stages, copies ? 3 : 2);
    int64_t wanted = min64(ceil_div(g->tiles * g->splits, device->processors), MOST_BLOCKS);
    g->blocks = registers > MOST_REGISTERS ? 0 : (int)min64(wanted, REGISTERS / (g->threads * registers));
    while (g->blocks && device->shared_bytes / g->blocks - RESERVED < max64(fewest * slot, sums)) g->blocks--;
    if (!g->blocks) return;
    int room = (device->shared_bytes / g->blocks - RESERVED) / slot,
        half = (device->shared_bytes / 2 - RESERVED) / slot;
    if (g->blocks == 1 && half >= DEEP) room = half;
    g->slots = stages <= room ? (int)min64(stages + 2, DEEPEST) : (int)min64(room, DEEPEST);
    if (!copies) g->slots = (int)min64(g->slots, g->precision == SPLIT ? 2 : 3);
    g->slots = (int)max64(g->slots, 2);
    g->pending = device->has_wgmma && g->precision != SPLIT && g->slots >= (copies ? DEEP : 3);
    g->shared_bytes = (int)max64(min64(g->slots, stages) * slot, sums);
}

TiledGemm plan_gemm(const Device *device, const Work *work, const Contraction *c, Shape tile, int64_t splits) {
    TiledGemm g = {c, .tiles = walk_count(&c->batch), .splits = splits, .threads = 2 * (int)tile.dim[LEFT]};
    find_precision(device, work, &g.precision);
    for (Side side = LEFT; side <= RIGHT; side++) {
        g.feeds[side] = plan_feed(&g, &work->in[side], side, (int)tile.dim[side]);
        g.feeds[side].is_copied = g.feeds[side].at_once && (g.precision == AS_STORED || work->in[side].is_tf32);
        g.tiles *= ceil_div(walk_count(lines_of(c, side)), tile.dim[side]);
    }
    g.stages = ceil_div(walk_count(&c->depth), ROW_BYTES / element_bytes(g.feeds->item));
    share_processor(device, &g);
    return g;
}

/* ---- Time ---- */

/* The constants are cycles, fitted to the layers of ResNet-50 and to gradients on an H100. */

/* Of all threads' instructions for a stage of one operand. */
static double feed_cycles(const TiledGemm *g, Side side) {
    const double per_piece = 0.21, per_gathered = 0.2, per_stray = 0.18, per_held_byte = 0.0086;
    const Feed *feed = &g->feeds[side];
    double elements = feed->at_once ? 0 : feed->unit * (feed->is_regular ? per_gathered : per_stray);
    double held_bytes = feed->is_copied ? 0 : feed->lines * ROW_BYTES * (g->precision == SPLIT ? 3 : 1);
    return count_pieces(feed) * (per_piece + elements) + per_held_byte * held_bytes;
}

/* What a stage takes of a processor: of its tensor cores, its shared memory, and its way from the caches. */
static double stage_cycles(const Device *device, const TiledGemm *g) {
    const double per_product = 0.042, per_shared_row = 1.2;
    double rows = g->feeds[LEFT].lines, columns = g->feeds[RIGHT].lines, band = device->has_wgmma ? 64 : 16;
    double parts = g->precision == SPLIT ? 2 : 1;
    double multiplying = per_product * parts * rows * columns * (device->architecture == 90 ? 1 : 2);
    double shared_rows = parts * (rows / band * (band + columns) + rows + columns);
    return overlapped(overlapped(multiplying, per_shared_row * shared_rows),
                      feed_cycles(g, LEFT) + feed_cycles(g, RIGHT));
}

/* Blocks on one processor share its throughput, and hide each other's waits. */
double gemm_seconds(const Device *device, const TiledGemm *g) {
    const double per_sum = 0.15, wait_per_sum = 0.017, wait_per_tile = 82, wait_per_stage = 9.7, latency = 410;
    double stages = (double)ceil_div(g->stages, g->splits), stage = stage_cycles(device, g);
    double tiles = (double)ceil_div(g->tiles * g->splits, device->processors), waves = ceil(tiles / g->blocks);
    double sums = g->feeds[LEFT].lines * g->feeds[RIGHT].lines;
    int ahead = g->feeds[LEFT].is_copied && g->feeds[RIGHT].is_copied ? g->slots - 1 - g->pending : 1;
    double alone = wait_per_tile + wait_per_sum * sums + stages * overlapped(stage + wait_per_stage, latency / ahead);
    return overlapped(tiles * (stages * stage + per_sum * sums), waves * alone) / device->hertz;
}

/* ---- Source ---- */

static void write_instructions(Kernel *k, const TiledGemm *g) {
    Dtype a = g->feeds[LEFT].item, b = g->feeds[RIGHT].item;
    const char *left = a == SNUG_F32 ? "tf32" : dtypes[a].name, *right = b == SNUG_F32 ? "tf32" : dtypes[b].name;
    const char *sum = dtypes[k->work->core].name;
    int depth = 32 / element_bytes(a);
    say(k, "#define COLUMNS %d\n#define SUM_REGISTER \"+%c\"", g->feeds[RIGHT].lines, is_float(a) ? 'f' : 'r');
    if (!k->script->device->has_wgmma) {
        say(k, "#define MMA_TYPES \"k%d.row.col.%s.%s.%s.%s\"", depth, sum, left, right, sum);
        return;
    }
    say(k, "#define WGMMA_TYPES \"k%d.%s.%s.%s\"", depth, sum, left, right);
    if (is_half_float(a))
        say(k, "#define WGMMA_FLAGS \", 1, 1, %d, %d\"", g->feeds[LEFT].path == TRANSPOSED,
            g->feeds[RIGHT].path == TRANSPOSED);
    else
        say(k, "#define WGMMA_FLAGS \"%s\"", is_float(a) ? ", 1, 1" : "");
}

static void write_feed(Kernel *k, const TiledGemm *g, Side side) {
    const Feed *feed = &g->feeds[side];
    say(k, "struct %s {\n    using Source = In%d;\n    using Item = %s;\n    using Lines = %s;",
        side ? "Right" : "Left", side, dtypes[feed->item].name, side ? "Columns" : "Rows");
    say(k, "    static constexpr int IS_LEFT = %d, LINES = %d, PATH = %d, UNIT = %d, IS_REGULAR = %d, AT_ONCE = %d;",
        side == LEFT, feed->lines, feed->path, feed->unit, feed->is_regular, feed->at_once);
    say(k, "    static constexpr bool IS_COPIED = %d;", feed->is_copied);
    say(k, "    static constexpr Index STEP = %lld;\n};", (long long)first_stride(&g->c->depth, side));
}

/* Whether the result's neighbours in memory are in the next row. */
static bool stores_down(const Operand *out, const Contraction *c) {
    return c->rows.count && out->strides.dim[c->rows.digits->out_axis] == 1;
}

void add_gemm(Script *script, const Work *work, const TiledGemm *g) {
    const Contraction *c = g->c;
    Kernel k = begin_kernel(script, work, work->out.shape.rank - 1, widest_run(work, walk_count(&c->columns)));
    say_walk(&k, "Batch", &c->batch);
    say_walk(&k, "Rows", &c->rows);
    say_walk(&k, "Columns", &c->columns);
    write_contraction(&k, c, g->splits);
    write_instructions(&k, g);
    write_feed(&k, g, LEFT);
    write_feed(&k, g, RIGHT);
    say(&k, "constexpr int ROWS = %d, PRECISION = %d, SLOTS = %d, PENDING = %d, BLOCKS = %d;", g->feeds[LEFT].lines,
        g->precision, g->slots, g->pending, g->blocks);
    say(&k, "constexpr bool HAS_WEIGHTS = %d, STORES_DOWN = %d;", work->in[RIGHT].is_constant,
        stores_down(&work->out, c));
    end_kernel(&k, "gemm.cuh", (Grid){g->tiles, g->splits, g->threads, g->shared_bytes}, 1);
    add_seconds(script, work, gemm_seconds(script->device, g));
}
