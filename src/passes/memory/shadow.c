/* Recursion here follows the levels of a region and the nesting of patterns, whose periods at least halve each time. */
#include "passes/memory/shadow.h"

#include <stdlib.h>

/* Reaches from the end of the one before to `end`. It holds one mark throughout, or a pattern that repeats from the
 * mark's origin, both ways. The origins in a pattern count from there too, and patterns never change. */
typedef struct Segment {
    int64_t end;
    Mark mark;
    const Shadow *pattern;
} Segment;

/* A region cut down to a level, moved to `start` and seen through a window. */
typedef struct {
    const Region *region;
    int depth;
    int64_t start;
    Span window;
} Part;

void contiguous_region(Region *region, int64_t start, int64_t size) {
    region->start = start;
    region->depth = 0;
    region->level[0].span = size;
}

void box_region(Region *region, int64_t origin, int unit, const Shape *strides, const Box *box) {
    struct {
        int64_t count, stride;
    } axes[MAX_RANK];
    int n_axes = 0;
    contiguous_region(region, origin, unit);
    for (int axis = box->rank - 1; axis >= 0; axis--) {
        int64_t count = length(box->axis[axis]), stride = strides->dim[axis] * unit;
        region->start += stride * (stride < 0 ? box->axis[axis].hi - 1 : box->axis[axis].lo);
        if (count == 1 || !stride) continue;
        int at = n_axes++;
        for (; at && axes[at - 1].stride > llabs(stride); at--) axes[at] = axes[at - 1];
        axes[at].count = count;
        axes[at].stride = llabs(stride);
    }
    for (int i = 0; i < n_axes; i++) {
        __auto_type top = &region->level[region->depth];
        int64_t span = top->span + (axes[i].count - 1) * axes[i].stride;
        if (axes[i].stride != (region->depth ? top->count * top->stride : top->span)) {
            top = &region->level[++region->depth];
            top->count = axes[i].count;
            top->stride = axes[i].stride;
        } else if (region->depth) {
            top->count *= axes[i].count;
        }
        top->span = span;
    }
}

static Part whole_part(const Region *region) { return (Part){region, region->depth, region->start, {0, INT64_MAX}}; }

static Span hull_of(const Part *part) {
    int64_t end = part->start + part->region->level[part->depth].span;
    return (Span){max64(part->start, part->window.lo), min64(end, part->window.hi)};
}

/* The part's stride if it is the same pattern throughout its hull. Repeats that interleave have no period. */
static int64_t part_period(const Part *part) {
    __auto_type level = &part->region->level[part->depth];
    return !part->depth ? 1 : level[-1].span <= level->stride ? level->stride : 0;
}

/* Which of the part's repeats meet `window`. */
static Span repeats_in(const Part *part, Span window) {
    __auto_type level = &part->region->level[part->depth];
    return (Span){max64(floor_div(window.lo - part->start - level[-1].span, level->stride) + 1, 0),
                  min64(ceil_div(window.hi - part->start, level->stride), level->count)};
}

static Part repeat_of(const Part *part, int64_t k, Span window) {
    return (Part){part->region, part->depth - 1, part->start + k * part->region->level[part->depth].stride, window};
}

static int64_t period_of(const Shadow *pattern) { return pattern->segments[pattern->count - 1].end; }

/* After how many addresses both a segment and a part repeat; 0 if they never do. */
static int64_t common_period(const Segment *segment, const Part *part) {
    int64_t own = part_period(part), other = segment->pattern ? period_of(segment->pattern) : 1, both;
    return __builtin_mul_overflow(own / gcd(own, other), other, &both) ? 0 : both;
}

static bool same_mark(Mark a, Mark b) { return a.value == b.value && (!a.value || a.origin == b.origin); }

static bool same_content(const Segment *a, const Segment *b) {
    if (!a->pattern || !b->pattern) return a->pattern == b->pattern && same_mark(a->mark, b->mark);
    bool same = a->mark.origin == b->mark.origin && a->pattern->count == b->pattern->count;
    for (int i = 0; same && a->pattern != b->pattern && i < a->pattern->count; i++) {
        const Segment *x = &a->pattern->segments[i], *y = &b->pattern->segments[i];
        same = x->end == y->end && same_content(x, y);
    }
    return same;
}

static Segment *nth(const Shadow *shadow, int index) {
    return &shadow->segments[index < shadow->gap ? index : index + shadow->capacity - shadow->count];
}

static void move_gap(Shadow *shadow, int to) {
    Segment *low = &shadow->segments[min64(to, shadow->gap)], *high = low + shadow->capacity - shadow->count;
    memmove(to < shadow->gap ? high : low, to < shadow->gap ? low : high, abs(to - shadow->gap) * sizeof *low);
    shadow->gap = to;
}

static int segment_at(const Shadow *shadow, int64_t address) {
    int lo = 0;
    for (int hi = shadow->count - 1; lo < hi;) {
        int middle = (lo + hi) / 2;
        if (nth(shadow, middle)->end <= address)
            lo = middle + 1;
        else
            hi = middle;
    }
    return lo;
}

static Shadow shadow_of(Pool *pool, const Segment *segments, int count, int capacity) {
    return (Shadow){memcpy(NEW(pool, Segment, capacity), segments, count * sizeof(Segment)), count, capacity, count};
}

/* Puts `fresh` from `start` to its end, and joins it with equal neighbours. */
static void replace(Pool *pool, Shadow *shadow, int64_t start, Segment fresh) {
    if (shadow->count + 2 > shadow->capacity) {
        move_gap(shadow, shadow->count);
        *shadow = shadow_of(pool, shadow->segments, shadow->count, 2 * shadow->count + 2);
    }
    int before = start ? segment_at(shadow, start - 1) : -1, after = before < 0 ? 0 : before;
    while (after < shadow->count && nth(shadow, after)->end <= fresh.end) after++;
    int at = before >= 0 && same_content(nth(shadow, before), &fresh) ? before : before + 1;
    if (after < shadow->count && same_content(nth(shadow, after), &fresh)) fresh.end = nth(shadow, after++)->end;
    Segment previous = at ? *nth(shadow, at - 1) : fresh; /* `fresh` may cut it in two */
    if (after != at + 1) {
        move_gap(shadow, after);
        shadow->count += at + 1 - after;
        shadow->gap = at + 1;
    }
    previous.end = min64(previous.end, start);
    if (at) *nth(shadow, at - 1) = previous;
    *nth(shadow, at) = fresh;
}

void shadow_clear(Pool *pool, Shadow *shadow) {
    if (!shadow->capacity) *shadow = shadow_of(pool, &(Segment){0}, 1, 16);
    shadow->segments[0] = (Segment){INT64_MAX};
    shadow->count = shadow->gap = 1;
}

static void write_part(Pool *pool, Shadow *shadow, const Part *part, Mark mark);

/* What `old` becomes where a part lies over it. They have `period` in common, which fits twice after `start`. */
static Segment overlaid(Pool *pool, Segment old, const Part *part, Mark mark, int64_t start, int64_t period) {
    int64_t origin = old.mark.origin, base = origin + round_up(start - origin, period);
    Shadow pattern = old.pattern && period_of(old.pattern) == period
                         ? shadow_of(pool, old.pattern->segments, old.pattern->count, old.pattern->count + 4)
                         : shadow_of(pool, &(Segment){period, {old.mark.value}, old.pattern}, 1, 5);
    write_part(pool, &pattern, &(Part){part->region, part->depth, part->start - base, {0, period}},
               (Mark){mark.value, mark.origin - origin});
    move_gap(&pattern, pattern.count); /* so that it can be read as an array */
    if (pattern.count == 1 && !pattern.segments[0].pattern) return (Segment){old.end, mark};
    return (Segment){old.end, {0, origin}, pool_copy(pool, &pattern, 1, sizeof pattern)};
}

/* Writes a pattern out, period by period, if the patterns within it keep in step from one to the next. */
static bool unroll(Pool *pool, Shadow *shadow, Segment old, Span span) {
    int64_t period = period_of(old.pattern), origin = old.mark.origin;
    const Segment *first = old.pattern->segments, *last = first + old.pattern->count - 1;
    for (const Segment *s = first; s <= last; s++)
        if (s->pattern && period % period_of(s->pattern)) return false;
    for (int64_t base = origin + round_down(span.lo - origin, period); base < span.hi; base += period) {
        for (const Segment *s = first; s <= last; s++) {
            Segment own = {min64(base + s->end, span.hi), {s->mark.value, s->mark.origin + origin}, s->pattern};
            if (own.end <= span.lo) continue;
            replace(pool, shadow, span.lo, own);
            span.lo = own.end;
        }
    }
    return true;
}

static void write_part(Pool *pool, Shadow *shadow, const Part *part, Mark mark) {
    Span all = hull_of(part);
    if (!part->depth) {
        if (all.lo < all.hi) replace(pool, shadow, all.lo, (Segment){all.hi, mark});
        return;
    }
    for (Span span = {all.lo}; span.lo < all.hi; span.lo = span.hi) {
        Segment old = *nth(shadow, segment_at(shadow, span.lo));
        old.end = span.hi = min64(old.end, all.hi);
        int64_t period = common_period(&old, part);
        if (period && length(span) / 2 > period) {
            replace(pool, shadow, span.lo, overlaid(pool, old, part, mark, span.lo, period));
            continue;
        }
        bool is_coarse = old.pattern && period && period_of(old.pattern) / part_period(part) > old.pattern->count;
        if (is_coarse && unroll(pool, shadow, old, span)) {
            span.hi = span.lo;
            continue;
        }
        for (Span k = repeats_in(part, span); k.lo < k.hi; k.lo++) {
            Part repeat = repeat_of(part, k.lo, span);
            write_part(pool, shadow, &repeat, mark);
        }
    }
}

void shadow_write(Pool *pool, Shadow *shadow, const Region *region, Mark mark) {
    Part part = whole_part(region);
    write_part(pool, shadow, &part, mark);
}

void shadow_move(Pool *pool, Shadow *shadow, int64_t to, int64_t from, int64_t size) {
    int first = segment_at(shadow, from), count = segment_at(shadow, from + size - 1) + 1 - first;
    Segment *moved = NEW(pool, Segment, count);
    for (int i = 0; i < count; i++) moved[i] = *nth(shadow, first + i);
    for (int i = 0; i < count; i++) {
        moved[i].end = min64(moved[i].end, from + size) + (to - from);
        moved[i].mark.origin += to - from;
        replace(pool, shadow, i ? moved[i - 1].end : to, moved[i]);
    }
}

static bool holds_part(const Shadow *shadow, const Part *part, Expected expected, int *found);

static bool pattern_holds(const Segment *segment, const Part *part, Span span, Expected expected, int *found) {
    int64_t period = period_of(segment->pattern), origin = segment->mark.origin;
    expected.mark.origin -= origin;
    for (int64_t base = origin + round_down(span.lo - origin, period); base < span.hi; base += period) {
        Span window = {max64(span.lo - base, 0), min64(span.hi - base, period)};
        if (!holds_part(segment->pattern, &(Part){part->region, part->depth, part->start - base, window}, expected,
                        found))
            return false;
    }
    return true;
}

static bool segment_holds(const Shadow *shadow, int at, const Part *part, Span span, Expected expected, int *found) {
    const Segment *segment = nth(shadow, at);
    if (!segment->pattern) {
        if (same_mark(segment->mark, expected.mark) || (expected.or_nothing && !segment->mark.value)) return true;
        *found = segment->mark.value;
        if (!part->depth) return false;
    } else {
        /* One common period tells about all of the span. It is walked by the longer of the two periods. */
        int64_t common = common_period(segment, part);
        if (common) span.hi = span.lo + min64(length(span), common);
        if (part_period(part) && part_period(part) <= period_of(segment->pattern))
            return pattern_holds(segment, part, span, expected, found);
    }
    for (Span k = repeats_in(part, span); k.lo < k.hi; k.lo++) {
        Part repeat = repeat_of(part, k.lo, span);
        if (!holds_part(shadow, &repeat, expected, found)) return false;
    }
    return true;
}

static bool holds_part(const Shadow *shadow, const Part *part, Expected expected, int *found) {
    Span all = hull_of(part), span = {all.lo};
    for (int at = segment_at(shadow, all.lo); span.lo < all.hi; at++, span.lo = span.hi) {
        span.hi = min64(nth(shadow, at)->end, all.hi);
        if (!segment_holds(shadow, at, part, span, expected, found)) return false;
    }
    return true;
}

bool shadow_holds(const Shadow *shadow, const Region *region, Expected expected, int *found) {
    Part part = whole_part(region);
    return holds_part(shadow, &part, expected, found);
}
