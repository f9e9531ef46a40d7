/* An exact search for a placement within a capacity. It builds from the bottom up: each section has a floor, and a
 * choice is whether some item goes on the floor of a valley or has another beneath it. Only placements in which every
 * item rests on something are visited. Short dives restart with what they have learnt: which sections overflow, and so
 * should be settled first, and which items were left over there, and so should go lower. */
#include <math.h>
#include <stdlib.h>

#include "passes/memory/packing.h"

enum {
    UNPLACED = -1,
    BARRED = -1,
    MAX_MEMBERS = 1 << 20, /* of all sections together, which bounds the memory */
    SHORTEST_DIVE = 100,   /* dead ends */
    CHOICE_WORK = 100,
};

typedef struct {
    int64_t *at, old;
} Change;

typedef struct {
    Span part; /* sections that no unplaced item joins to any others */
    int item;
    int64_t n_changes;
    bool refused;
} Choice;

typedef struct {
    Pool *pool;
    const Item *items;
    int n_items, n_sections;
    int64_t capacity, work;

    /* By section. */
    int *first_born;   /* the first item that starts here or later */
    int *first_member; /* in `members`, which lists the items that are live in each */
    int *members, *covers;
    int64_t *floor, *rest; /* no unplaced item goes lower; their bytes */
    int64_t *crossing;     /* unplaced items that are also live in the section before */
    double *section_blame;

    /* By item. */
    int64_t *offset;
    int64_t *low;    /* the highest floor in its life */
    int64_t *ground; /* the top of the placed items beneath it; BARRED while another has to go there first */
    double *item_blame, *priority;

    Change *changes;
    Choice *choices;
    int64_t n_changes, change_room, n_choices, choice_room;
} Search;

static void set(Search *s, int64_t *at, int64_t value) {
    if (s->n_changes == s->change_room)
        s->changes = pool_make_room(s->pool, s->changes, s->change_room++, sizeof(Change));
    s->changes[s->n_changes++] = (Change){at, *at};
    *at = value;
    s->work -= 2;
}

static void undo(Search *s, int64_t n_changes) {
    for (; s->n_changes > n_changes; s->n_changes--)
        *s->changes[s->n_changes - 1].at = s->changes[s->n_changes - 1].old;
}

#define EACH_MEMBER(item, s, section)                \
    for (int at_ = (s)->first_member[section], item; \
         at_ < (s)->first_member[(section) + 1] && (item = (s)->members[at_], 1); at_++)

/* ---- Consequences ---- */

static bool overflow(Search *s, int64_t section) {
    s->section_blame[section]++;
    EACH_MEMBER (item, s, section) s->item_blame[item] += s->offset[item] == UNPLACED;
    return false;
}

static bool set_floor(Search *s, int64_t section, int64_t height) {
    set(s, &s->floor[section], height);
    return height + s->rest[section] <= s->capacity || overflow(s, section);
}

/* False if it is pinned lower. */
static bool lift_item(Search *s, int item, int64_t height, bool solid, Span *lifted) {
    if (s->offset[item] != UNPLACED) return true;
    if (solid && s->ground[item] < height) set(s, &s->ground[item], height);
    if (s->low[item] >= height) return true;
    set(s, &s->low[item], height);
    *lifted = (Span){min64(lifted->lo, s->items[item].life.lo), max64(lifted->hi, s->items[item].life.hi)};
    return !s->items[item].pinned || height <= s->items[item].offset;
}

/* The room below a section's lowest unplaced item is lost. */
static bool lift_section(Search *s, int64_t section) {
    int64_t lowest = INT64_MAX;
    EACH_MEMBER (item, s, section) {
        s->work--;
        if (s->offset[item] != UNPLACED) continue;
        if (s->low[item] <= s->floor[section]) return true;
        lowest = min64(lowest, s->low[item]);
    }
    return set_floor(s, section, lowest);
}

/* Raises a stretch of floor, by an item if `solid` or else by giving up the room. False if something cannot fit now. */
static bool raise_floor(Search *s, Span span, int64_t height, bool solid) {
    for (int64_t section = span.lo; section < span.hi; section++)
        if (!set_floor(s, section, height)) return false;
    Span lifted = span;
    EACH_MEMBER (item, s, span.lo)
        if (!lift_item(s, item, height, solid, &lifted)) return overflow(s, span.lo);
    for (int item = s->first_born[span.lo + 1]; item < s->first_born[span.hi]; item++)
        if (!lift_item(s, item, height, solid, &lifted)) return overflow(s, s->items[item].life.lo);
    for (int64_t section = lifted.lo; section < lifted.hi; section++)
        if (s->rest[section] && !lift_section(s, section)) return false;
    return true;
}

static int64_t resting_place(const Item *item, int64_t ground) {
    return item->pinned ? item->offset : item->alignment > 1 ? round_up(ground, item->alignment) : ground;
}

static bool place(Search *s, int index) {
    const Item *item = &s->items[index];
    set(s, &s->offset[index], resting_place(item, s->ground[index]));
    for (int64_t section = item->life.lo; section < item->life.hi; section++) {
        set(s, &s->rest[section], s->rest[section] - item->size);
        if (section > item->life.lo) set(s, &s->crossing[section], s->crossing[section] - 1);
    }
    return raise_floor(s, item->life, s->offset[index] + item->size, true);
}

/* Its twins would fare no better there. */
static void bar(Search *s, int index) {
    const Item *item = &s->items[index];
    for (int i = s->first_born[item->life.lo]; i < s->first_born[item->life.lo + 1]; i++) {
        const Item *other = &s->items[i];
        bool is_twin = other->life.hi == item->life.hi && other->size == item->size &&
                       other->alignment == item->alignment && !other->pinned && !item->pinned;
        if (i == index || is_twin) set(s, &s->ground[i], BARRED);
    }
}

/* ---- Choices ---- */

/* A level stretch of floor, with the floors beside it; INT64_MAX at the end of a part. */
typedef struct {
    Span span;
    int64_t height, left, right;
} Valley;

typedef struct {
    Valley valley;
    int64_t section;
    double freedom; /* its ways to go on, discounted by its blame */
} Spot;

typedef enum { DEAD_END, MOVED, UNDECIDED } Progress;

static bool lies_in(const Search *s, int item, const Valley *valley) {
    Span life = s->items[item].life;
    return s->offset[item] == UNPLACED && life.lo >= valley->span.lo && life.hi <= valley->span.hi;
}

static bool can_rest(const Search *s, int item) {
    return s->ground[item] != BARRED && resting_place(&s->items[item], s->ground[item]) >= s->low[item];
}

/* Nothing can rest here, so the room is lost up to the lower wall. If an item would fit into that room, the placement
 * with the item there is at least as good, and is met elsewhere. */
static Progress fill_in(Search *s, const Valley *valley, int64_t lowest_top) {
    int64_t wall = min64(valley->left, valley->right);
    if (wall < lowest_top) return raise_floor(s, valley->span, wall, false) ? MOVED : DEAD_END;
    for (int64_t section = valley->span.lo; section < valley->span.hi; section++)
        s->section_blame[section] += 1.0 / length(valley->span);
    return DEAD_END;
}

/* Makes the move that the valley forces, or else updates `tightest`. */
static Progress survey(Search *s, const Valley *valley, Spot *tightest) {
    Span span = valley->span;
    int64_t lowest_top = INT64_MAX, next_level = INT64_MAX;
    memset(&s->covers[span.lo], 0, (length(span) + 1) * sizeof(int));
    s->work -= 2 * length(span) + s->first_born[span.hi] - s->first_born[span.lo];
    for (int i = s->first_born[span.lo]; i < s->first_born[span.hi]; i++) {
        if (!lies_in(s, i, valley)) continue;
        int64_t top = resting_place(&s->items[i], valley->height) + s->items[i].size;
        lowest_top = min64(lowest_top, top);
        if (!can_rest(s, i)) continue;
        next_level = min64(next_level, top);
        s->covers[s->items[i].life.lo]++;
        s->covers[s->items[i].life.hi]--;
    }
    if (next_level == INT64_MAX) return fill_in(s, valley, lowest_top);
    next_level = min64(next_level, min64(valley->left, valley->right));
    for (int64_t section = span.lo, covers = 0; section < span.hi; section++) {
        bool may_stay_empty = next_level + s->rest[section] <= s->capacity;
        covers += s->covers[section];
        if (!covers && !may_stay_empty) return overflow(s, section), DEAD_END;
        int64_t ways = covers + 2 * may_stay_empty;
        double freedom = ways == 1 ? 0 : ways / s->section_blame[section];
        if (covers && freedom < tightest->freedom) *tightest = (Spot){*valley, section, freedom};
    }
    return UNDECIDED;
}

/* Touching a wall leaves one valley instead of two, and reaching its very top leaves a wider floor. */
static double wall_bonus(bool touches, int64_t top, int64_t wall) { return !touches ? 1 : top == wall ? 16 : 2; }

static int best_item(const Search *s, const Spot *spot) {
    const Valley *valley = &spot->valley;
    int best = 0;
    double highest = -1;
    EACH_MEMBER (i, s, spot->section) {
        if (!lies_in(s, i, valley) || !can_rest(s, i)) continue;
        const Item *item = &s->items[i];
        int64_t top = valley->height + item->size;
        double merit = s->priority[i] * wall_bonus(item->life.lo == valley->span.lo, top, valley->left) *
                       wall_bonus(item->life.hi == valley->span.hi, top, valley->right);
        if (item->pinned) merit = item->offset == valley->height ? INFINITY : 1 / (1 + (double)item->offset);
        if (merit > highest) highest = merit, best = i;
    }
    return best;
}

static bool advance(Search *s, Span part) {
    Spot tightest = {.freedom = INFINITY};
    s->work -= CHOICE_WORK + 2 * length(part);
    for (Span span = {part.lo}; span.lo < part.hi; span.lo = span.hi) {
        int64_t height = s->floor[span.lo];
        for (span.hi = span.lo + 1; span.hi < part.hi && s->floor[span.hi] == height;) span.hi++;
        Valley valley = {span, height, span.lo > part.lo ? s->floor[span.lo - 1] : INT64_MAX,
                         span.hi < part.hi ? s->floor[span.hi] : INT64_MAX};
        if (valley.left < height || valley.right < height) continue;
        Progress progress = survey(s, &valley, &tightest);
        if (progress != UNDECIDED) return progress == MOVED;
    }
    if (s->n_choices == s->choice_room)
        s->choices = pool_make_room(s->pool, s->choices, s->choice_room++, sizeof(Choice));
    s->choices[s->n_choices] = (Choice){part, best_item(s, &tightest), s->n_changes};
    return place(s, s->choices[s->n_choices++].item);
}

/* Takes back the latest choice that bears on a part that has failed. False if none is left. */
static bool retreat(Search *s, Span part) {
    for (; s->n_choices; s->n_choices--) {
        Choice *choice = &s->choices[s->n_choices - 1];
        if (!contains(choice->part, part)) continue;
        part = choice->part;
        if (choice->refused) continue;
        undo(s, choice->n_changes);
        bar(s, choice->item);
        return choice->refused = true;
    }
    return false;
}

/* Empty if all items in `range` are placed. */
static Span most_blamed_part(Search *s, Span range) {
    Span worst = {0};
    double highest = 0;
    s->work -= length(range);
    for (Span part = {range.lo}; part.lo < range.hi; part.lo = part.hi) {
        double blame = s->section_blame[part.lo];
        for (part.hi = part.lo + 1; part.hi < range.hi && s->crossing[part.hi];) blame += s->section_blame[part.hi++];
        if (s->rest[part.lo] && blame > highest) highest = blame, worst = part;
    }
    return worst;
}

/* A part is finished before another is begun. */
static Span next_part(Search *s) {
    Span finished = {0};
    for (int64_t i = s->n_choices - 1; i >= 0; i--, s->work--) {
        Span range = s->choices[i].part;
        if (length(finished) && (!contains(range, finished) || contains(finished, range))) continue;
        Span part = most_blamed_part(s, range);
        if (length(part)) return part;
        finished = range;
    }
    return most_blamed_part(s, (Span){0, s->n_sections});
}

static Verdict dive(Search *s, int64_t dead_ends) {
    for (Span part; length(part = next_part(s));) {
        if (s->work <= 0) return UNKNOWN;
        if (advance(s, part)) continue;
        if (!retreat(s, part)) return IMPOSSIBLE;
        if (!--dead_ends) return UNKNOWN;
    }
    return FITS;
}

/* ---- Restarts ---- */

/* Long and large items go low. The dives differ in which of the two counts more, and by a little noise. */
static void restart(Search *s, int64_t round, unsigned short *noise) {
    const double memory = 0.9;
    undo(s, 0);
    s->n_choices = 0;
    s->work -= 10 * s->n_items;
    for (int i = 0; i < s->n_items; i++) {
        double life = (double)length(s->items[i].life);
        double weights[] = {life * life, life, life * life * life * life, sqrt(life)};
        s->priority[i] = s->items[i].size * weights[round % COUNT(weights)] * sqrt(sqrt(1 + s->item_blame[i])) *
                         (3 + erand48(noise));
        s->item_blame[i] *= memory;
    }
    for (int i = 0; i < s->n_sections; i++) s->section_blame[i] = 1 + (s->section_blame[i] - 1) * memory;
}

static int64_t count_members(const Packing *p) {
    int64_t count = 0;
    for (int i = 0; i < p->n_items; i++) count += length(p->items[i].life);
    return count;
}

static void index_sections(Search *s) {
    for (int i = 0; i < s->n_items; i++) {
        Span life = s->items[i].life;
        s->first_born[life.lo + 1]++;
        for (int64_t section = life.lo; section < life.hi; section++) {
            s->first_member[section]++;
            s->rest[section] += s->items[i].size;
            s->crossing[section] += section > life.lo;
        }
    }
    for (int section = 0; section < s->n_sections; section++) {
        s->first_born[section + 1] += s->first_born[section];
        s->first_member[section + 1] += s->first_member[section];
        s->section_blame[section] = 1;
    }
    s->members = NEW(s->pool, int, s->first_member[s->n_sections]);
    for (int i = 0; i < s->n_items; i++) {
        s->offset[i] = UNPLACED;
        for (int64_t section = s->items[i].life.lo; section < s->items[i].life.hi; section++)
            s->members[--s->first_member[section]] = i;
    }
}

static Search start_search(const Packing *p, int64_t capacity, int64_t work) {
    Pool *pool = pool_child(p->pool);
    int items = p->n_items, sections = p->n_sections + 1;
    Search s = {
        pool,
        p->items,
        items,
        p->n_sections,
        capacity,
        work,
        .first_born = NEW(pool, int, sections),
        .first_member = NEW(pool, int, sections),
        .covers = NEW(pool, int, sections),
        .floor = NEW(pool, int64_t, sections),
        .rest = NEW(pool, int64_t, sections),
        .crossing = NEW(pool, int64_t, sections),
        .section_blame = NEW(pool, double, sections),
        .offset = NEW(pool, int64_t, items),
        .low = NEW(pool, int64_t, items),
        .ground = NEW(pool, int64_t, items),
        .item_blame = NEW(pool, double, items),
        .priority = NEW(pool, double, items),
    };
    index_sections(&s);
    return s;
}

int64_t dive_work(const Packing *p) {
    return p->n_items * ((int64_t)p->n_sections + CHOICE_WORK) + 4 * count_members(p);
}

bool can_search(const Packing *p, int64_t work) { return count_members(p) <= MAX_MEMBERS && work >= dive_work(p); }

Verdict search_packing(const Packing *p, int64_t capacity, int64_t *work, int64_t *offsets) {
    Search s = start_search(p, capacity, *work);
    unsigned short noise[3] = {0};
    Verdict verdict = UNKNOWN;
    /* The lengths of the dives are Luby's 1, 1, 2, 1, 1, 2, 4..., as Knuth generates them. */
    for (int64_t round = 1, u = 1, luby = 1; verdict == UNKNOWN && s.work > 0; round++) {
        restart(&s, round, noise);
        verdict = dive(&s, SHORTEST_DIVE * luby);
        if ((u & -u) == luby)
            u++, luby = 1;
        else
            luby *= 2;
    }
    if (verdict == FITS) memcpy(offsets, s.offset, s.n_items * sizeof *offsets);
    *work = s.work;
    pool_free(s.pool);
    return verdict;
}
