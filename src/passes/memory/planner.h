/* What the memory passes share. plan.c runs them: schedule, divide, alias, chain, cover, bands, buffers, tasks, place.
 */
#pragma once

#include "passes/passes.h"

/* ---- divide.c: MLPs and attention, a piece of their width at a time ---- */

void divide_products(Graph *g);

/* ---- alias.c: which values share bytes ---- */

/* The bytes of a value, and of its views and the parts that are computed inside it. */
typedef struct {
    const Node *root;
    BufferClass class;
    int port;
    int64_t bytes;
    int first, last;      /* the first step of its block that writes it, and the last that uses it; -1 for none */
    bool by_columns;      /* threads write it a range of the last axis each */
    uint32_t joined_axes; /* a bit for each axis along which parts are concatenated in it */
} Storage;

typedef struct {
    Storage *storage;
    int64_t offset;   /* in elements */
    int aligned_axes; /* on this many leading axes, its coordinates are the root's */
} Alias;

/* The steps of a block, in order. */
typedef struct {
    const Node **steps;
    int count;
} Sequence;

typedef struct {
    const Graph *graph;
    PlanOptions options;
    Alias *aliases; /* by node id */
    Sequence constants, main;
    int64_t weight_bytes; /* of all persistent storages */
} Planner;

/* Fills in the aliases and sequences, and gives the values their final strides. */
void find_aliases(Planner *planner, Graph *g);

static inline const Alias *alias_of(const Planner *p, const Node *node) { return &p->aliases[node->id]; }
static inline const Storage *storage_of(const Planner *p, const Node *node) { return alias_of(p, node)->storage; }

/* ---- split.c: sharing a box among threads ---- */

typedef struct {
    Shape pieces;        /* along each axis */
    double wait_seconds; /* for data that another thread wrote */
} Split;

/* `band_axis` is that of the chain whose band the box is, or UNBANDED. */
Split choose_split(const Planner *planner, const Node *step, const Box *box, int band_axis);
Box piece_of(const Node *step, const Box *box, const Shape *pieces, int64_t index);

/* Notes which storages are cut by columns when their steps run whole, for their readers to follow suit. */
void note_column_splits(const Planner *planner);

/* The time of some arithmetic that reads `bytes` of weights, which are not in the thread's own cache. */
double with_weights(const Planner *planner, double seconds, double bytes);

/* What a box of a step reads and writes, apart from broadcasts. */
typedef struct {
    int64_t weights, activations;
} Traffic;

Traffic traffic_of(const Node *step, const Box *box);

/* ---- chain.c: which steps run together, band by band ---- */

enum { MAX_CHAIN = 32, UNBANDED = -1 };

/* A chain visits the indices of the axes before `axis` one at a time, and `axis` itself a band of rows at a time. */
typedef struct {
    int axis;        /* or UNBANDED */
    int64_t pixels;  /* the least in a band: that is all its axes but the last */
    bool is_private; /* each thread takes a range of rows through windows of its own, and not a share of every band */
} Banding;

typedef struct {
    int first, end; /* steps */
    Banding banding;
    double seconds;
    int64_t bytes; /* an estimate of the arena while it runs */
} Chain;

/* Every way to run some consecutive steps as one stage, sorted by `end`. */
typedef struct {
    Chain *chains;
    int count;
} Chains;

Chains find_chains(Pool *pool, const Planner *planner);

/* ---- cover.c: which of them to take ---- */

/* The fastest chains that cover the main block within `bytes`, in order. Some do, from least_bytes() up. */
Chains fastest_cover(Pool *pool, const Chains *all, int64_t bytes);
int64_t least_bytes(Pool *pool, const Chains *all, double seconds); /* with which a cover takes no longer than that */
double total_seconds(const Chains *cover);
int64_t peak_bytes(const Chains *cover);

/* ---- bands.c: the order of a chain's bands ---- */

typedef struct {
    int step;
    Span rows;
    Span kept; /* the rows of the step's storage that are written and still needed, before this band */
} Band;

/* One way down some rows of one image. */
typedef struct {
    int64_t image; /* counts the indices of the axes before the band axis */
    Span rows;     /* of the last step */
    const Band *bands;
    int n_bands;
} Sweep;

typedef struct {
    Sweep *sweeps;
    int n_sweeps;
} Stream;

typedef struct {
    const Planner *planner;
    const Sequence *sequence;
    Chain chain;
    Stream *streams; /* one, unless they are private */
    int n_streams;
} Course;

Course plan_course(Pool *pool, const Planner *planner, const Sequence *sequence, const Chain *chain);

/* Private streams share out the last step's rows of all images. These are stream i's, with image k from k * extent. */
int count_streams(const Planner *planner, const Node *last, int axis);
Span stream_rows(const Node *last, int axis, int stream, int streams);

/* The rows of a step that belong to the sweep that has `rows` of the last. Each row belongs to one. */
Span owned_rows(const Node *step, const Node *last, int axis, Span rows);

/* The rows that a step has to make to meet a demand. Any that it does not own, another stream makes as well. */
Span demanded_rows(const Node *step, int axis, Span demand);

int64_t band_rows(const Node *step, Banding banding);
int64_t count_images(const Node *step, int axis);
Box band_box(const Node *step, int axis, int64_t image, Span rows);

/* The rows of an input that some rows of a step need, not cut to its extent. */
Span needed_rows(const Node *step, int input, int axis, Span rows);

/* Whether rows of the input can be told apart in its storage, and each band needs only some, of its own image. */
bool reads_by_rows(const Planner *planner, const Node *step, int input, int axis);

/* A temporary that lives and dies within a chain exists only as a window of rows. */
static inline bool is_windowed(const Storage *storage, const Chain *chain) {
    return chain->banding.axis != UNBANDED && storage->class == BUFFER_TEMPORARY && storage->first >= chain->first &&
           storage->last < chain->end;
}

int64_t row_bytes(const Storage *storage, int axis);
int64_t window_rows(const Course *course, const Storage *storage);

/* ---- inplace.c ---- */

/* Whether the result of a course's step can be stored over `victim`, whose last reader is in the course. */
bool may_overwrite(const Course *course, int step, const Storage *victim);

/* The dying temporary that the step's result should be stored over, or NULL. Skips those marked in `taken`, by root id.
 */
const Storage *find_victim(const Course *course, int writer, const bool *taken);

/* ---- buffers.c, arena.c and tasks.c ---- */

typedef struct {
    Pool *pool;
    const Planner *planner;
    Plan *plan;
    int *buffer_of; /* by root id; a private window has a buffer per stream, from this one on */
} Draft;

/* Gives each storage of a block a buffer. This is the one owner of lifetimes. */
void assign_buffers(Draft *draft, const Course *courses, int count);
void report_pairs(Draft *draft, const Course *courses, int count);
int add_buffer(Draft *draft, Buffer buffer);
void assign_fixed_buffers(Draft *draft);

/* Gives the temporaries from `first_buffer` on their offsets, and returns the arena's size. */
int64_t place_arena(Draft *draft, int first_buffer, const Block *block);

Stage make_stage(Draft *draft, const Course *course, int index);
