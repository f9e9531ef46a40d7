/* Placement against brute force. */
#include "testing.h"

#include "dice.h"
#include "passes/memory/packing.h"
#include "passes/memory/place.h"

static bool collide(const Item *a, const Item *b) {
    return max64(a->life.lo, b->life.lo) < min64(a->life.hi, b->life.hi) &&
           max64(a->offset, b->offset) < min64(a->offset + a->size, b->offset + b->size);
}

static bool is_clear(const Item *items, int index) {
    for (int i = 0; i < index; i++)
        if (collide(&items[i], &items[index])) return false;
    return true;
}

static bool fits_somehow(Item *items, int count, int placed, int64_t capacity) {
    if (placed == count) return true;
    Item *item = &items[placed];
    if (!item->pinned) item->offset = 0;
    for (; item->offset + item->size <= capacity; item->offset += item->alignment) {
        if (is_clear(items, placed) && fits_somehow(items, count, placed + 1, capacity)) return true;
        if (item->pinned) break;
    }
    return false;
}

static void assert_valid(const Item *items, int count, int64_t height) {
    for (int i = 0; i < count; i++) {
        assert_true(is_clear(items, i) && items[i].offset >= 0 && items[i].offset + items[i].size <= height);
        assert_int_equal(items[i].offset % items[i].alignment, 0);
    }
}

static void the_search_finds_and_proves_the_optimum(void **state) {
    USE_POOL;
    int above_the_bound = 0;
    for (int seed = 0; seed < 1500; seed++) {
        Dice dice = seeded_dice(seed);
        Item items[7];
        for (int i = 0; i < COUNT(items); i++) {
            int birth = roll(&dice, 0, 6), life = roll(&dice, 0, 4), size = roll(&dice, 0, 4);
            items[i] = (Item){{birth, birth + life}, size, one_in(&dice, 3) ? roll(&dice, 2, 4) : 1};
        }
        if (one_in(&dice, 2)) items[0] = (Item){items[0].life, items[0].size, 1, roll(&dice, 0, 4), true};
        int64_t pin = items[0].offset;
        Packing packing = make_packing(pool, items, COUNT(items));
        Packed packed = pack_items(pool, items, COUNT(items), LEAST_CAPACITY, WORK_PER_SECOND);
        assert_valid(items, COUNT(items), packed.height);
        assert_true(!items[0].pinned || items[0].offset == pin);
        assert_int_equal(packed.least, packed.height);
        assert_false(fits_somehow(items, COUNT(items), 0, packed.height - 1));
        int64_t work = WORK_PER_SECOND, offsets[COUNT(items)];
        assert_int_equal(search_packing(&packing, packed.height, &work, offsets), FITS);
        above_the_bound += packed.height > packing.bound;
    }
    assert_true(above_the_bound > 100);
}

static int64_t place(Pool *pool, Buffer *buffers, int count, snug_planner planner) {
    Buffer **list = NEW(pool, Buffer *, count);
    Item *items = NEW(pool, Item, count);
    for (int i = 0; i < count; i++) list[i] = &buffers[i];
    int64_t bytes = place_buffers(pool, list, count, planner);
    for (int i = 0; i < count; i++)
        items[i] = (Item){{list[i]->first, list[i]->last + 1}, list[i]->size, SNUG_ALIGNMENT, list[i]->offset};
    assert_valid(items, count, bytes);
    assert_true(bytes >= make_packing(pool, items, count).bound);
    return bytes;
}

static void every_planner_keeps_live_buffers_apart(void **state) {
    USE_POOL;
    for (int seed = 0; seed < 100; seed++) {
        Dice dice = seeded_dice(seed);
        Buffer buffers[200];
        for (int i = 0; i < 2 * seed; i++) {
            buffers[i] = (Buffer){.size = roll(&dice, 0, 1 << roll(&dice, 0, 16))};
            buffers[i].first = roll(&dice, 0, seed);
            buffers[i].last = buffers[i].first + roll(&dice, 0, 1 << roll(&dice, 0, 5));
        }
        int64_t packed = place(pool, buffers, 2 * seed, SNUG_PLANNER_PACKED);
        int64_t slots = place(pool, buffers, 2 * seed, SNUG_PLANNER_REFCOUNT);
        assert_true(packed <= slots && slots <= place(pool, buffers, 2 * seed, SNUG_PLANNER_NONE));
    }
}

static int64_t place_chain(Pool *pool, Shape sizes, snug_planner planner) {
    Buffer buffers[MAX_RANK];
    for (int i = 0; i < sizes.rank; i++)
        buffers[i] = (Buffer){.size = sizes.dim[i] * SNUG_ALIGNMENT, .first = i, i + 1};
    return place(pool, buffers, sizes.rank, planner) / SNUG_ALIGNMENT;
}

static void offsets_beat_slots_on_a_chain(void **state) {
    USE_POOL;
    assert_int_equal(place_chain(pool, SHAPE(16, 1, 1, 16), SNUG_PLANNER_PACKED), 17);
    assert_int_equal(place_chain(pool, SHAPE(16, 1, 1, 16), SNUG_PLANNER_REFCOUNT), 32);
    assert_int_equal(place_chain(pool, SHAPE(16, 1, 1, 16), SNUG_PLANNER_NONE), 34);
    assert_int_equal(place_chain(pool, SHAPE(17, 1, 1, 17), SNUG_PLANNER_REFCOUNT), 19); /* too large a slot to take */
    assert_int_equal(place_chain(pool, SHAPE(100, 80, 60), SNUG_PLANNER_PACKED), 180);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(the_search_finds_and_proves_the_optimum),
        POOL_TEST(every_planner_keeps_live_buffers_apart),
        POOL_TEST(offsets_beat_slots_on_a_chain),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
