/* Shadow memory against an array with a mark for every address. */
#include "testing.h"

#include "dice.h"
#include "passes/memory/shadow.h"

enum { SIZE = 2048 };

typedef struct {
    int64_t origin;
    int unit;
    Shape strides;
    Box box;
} Strided;

/* Few distinct extents, so that periods often agree; some strides are reversed, zero or interleaved. */
static Strided random_strided(Dice *dice) {
    Shape shape = {roll(dice, 0, 3)};
    for (int axis = 0; axis < shape.rank; axis++) shape.dim[axis] = 4 * roll(dice, 1, 2);
    Strided s = {SIZE / 2 - roll(dice, 0, 3) * roll(dice, 0, 32), 1, dense_strides(&shape), whole_box(&shape)};
    if (shape.rank < 3) s.unit = roll(dice, 1, 2);
    for (int axis = 0; axis < shape.rank; axis++) {
        if (one_in(dice, 2)) s.box.axis[axis].lo = roll(dice, 0, shape.dim[axis] - 1);
        if (one_in(dice, 2)) s.box.axis[axis].hi = roll(dice, s.box.axis[axis].lo + 1, shape.dim[axis]);
        if (one_in(dice, 8)) s.strides.dim[axis] *= -1;
        if (one_in(dice, 12)) s.strides.dim[axis] = roll(dice, 0, 5);
    }
    return s;
}

static int addresses_of(const Strided *s, int64_t *addresses) {
    Tensor tensor = {.strides = s->strides.dim};
    Shape index = box_start(&s->box);
    int count = 0;
    do
        for (int i = 0; i < s->unit; i++) addresses[count++] = s->origin + offset_at(&tensor, &index) * s->unit + i;
    while (next_index(&s->box, &index));
    return count;
}

static bool is_expected(Mark mark, Expected expected) {
    if (!mark.value) return expected.or_nothing || !expected.mark.value;
    return mark.value == expected.mark.value && mark.origin == expected.mark.origin;
}

static void agrees_with_a_plain_array(void **state) {
    USE_POOL;
    int held = 0;
    for (int seed = 0; seed < 500; seed++) {
        Dice dice = seeded_dice(seed);
        Mark plain[SIZE] = {0};
        Shadow shadow = {0};
        shadow_clear(pool, &shadow);
        for (int turn = 0; turn < 100; turn++) {
            Strided s = random_strided(&dice);
            Region region;
            box_region(&region, s.origin, s.unit, &s.strides, &s.box);
            int64_t addresses[SIZE] = {0};
            int count = addresses_of(&s, addresses), found;
            if (one_in(&dice, 4)) {
                Mark mark = {roll(&dice, 0, 2), roll(&dice, 0, 1)};
                shadow_write(pool, &shadow, &region, mark);
                for (int i = 0; i < count; i++) plain[addresses[i]] = mark;
            } else if (one_in(&dice, 16)) {
                int to = roll(&dice, 900, 1100), from = roll(&dice, 900, 1100), size = roll(&dice, 1, 300);
                shadow_move(pool, &shadow, to, from, size);
                memmove(&plain[to], &plain[from], size * sizeof *plain);
                for (int i = 0; i < size; i++) plain[to + i].origin += to - from;
            } else {
                Expected expected = {plain[addresses[0]], one_in(&dice, 2)};
                bool holds = true;
                for (int i = 0; i < count; i++) holds &= is_expected(plain[addresses[i]], expected);
                assert_int_equal(shadow_holds(&shadow, &region, expected, &found), holds);
                held += holds && expected.mark.value && region.depth;
            }
        }
    }
    assert_true(held > 1000);
}

static void interleaved_parts_of_a_huge_tensor_stay_small(void **state) {
    USE_POOL;
    const int64_t rows = INT64_C(1) << 40;
    Shadow shadow = {0};
    Region region;
    int found;
    shadow_clear(pool, &shadow);
    for (int part = 0; part < 3; part++) {
        contiguous_region(&region, 0, 3 * rows);
        assert_false(shadow_holds(&shadow, &region, (Expected){{7}}, &found));
        box_region(&region, 0, 1, &SHAPE(3, 1), &(Box){2, {{0, rows}, {part, part + 1}}});
        shadow_write(pool, &shadow, &region, (Mark){7});
    }
    contiguous_region(&region, 0, 3 * rows);
    assert_true(shadow_holds(&shadow, &region, (Expected){{7}}, &found));
    assert_true(shadow.count < 8);
}

/* As when three axes are padded in turn. */
static void frames_with_different_periods_stay_small(void **state) {
    USE_POOL;
    const int64_t planes = INT64_C(1) << 40;
    const Span frame[][2] = {{{1, 5}, {1, 6}}, {{0, 6}, {0, 1}}, {{0, 1}, {1, 6}}, {{5, 6}, {1, 6}}, {{0, 6}, {6, 7}}};
    for (int first = 0; first < COUNT(frame); first++) {
        Shadow shadow = {0};
        Region region;
        int found;
        shadow_clear(pool, &shadow);
        box_region(&region, 0, 1, &SHAPE(5), &(Box){1, {{0, 8 * planes}}});
        shadow_write(pool, &shadow, &region, (Mark){3});
        for (int i = 0; i < COUNT(frame); i++) {
            const Span *part = frame[(first + i) % COUNT(frame)];
            box_region(&region, 0, 1, &SHAPE(42, 7, 1), &(Box){3, {{0, planes}, part[0], part[1]}});
            assert_false(shadow_holds(&shadow, &region, (Expected){{7}}, &found));
            shadow_write(pool, &shadow, &region, (Mark){7});
            assert_true(shadow_holds(&shadow, &region, (Expected){{7}}, &found));
        }
        contiguous_region(&region, 0, 42 * planes);
        assert_true(shadow_holds(&shadow, &region, (Expected){{7}}, &found));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(agrees_with_a_plain_array),
        POOL_TEST(interleaved_parts_of_a_huge_tensor_stay_small),
        POOL_TEST(frames_with_different_periods_stay_small),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
