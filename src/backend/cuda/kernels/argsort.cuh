/* One pass of a merge sort, with a thread for each element: its new place is its place in its own run, plus how many of
 * the neighbouring run go before it. In1 holds two orders for each line, which the passes use in turn. Expects Rows,
 * THREADS, FALLS, and that WANTED of COUNT positions are stored in pass LAST. */

using Key = In0::Value;

INLINE bool goes_before(Key a, Key b) {
    if (!FALLS) return sorts_before(a, b);
    return IS_REAL<Key> ? sorts_before(negate(a), negate(b)) : b < a;
}

KERNEL(THREADS, 1)(const Arguments arguments) {
    Index thread = team_number(THREADS, threadIdx.x), row = thread / COUNT, own = thread % COUNT;
    await_previous_kernel();
    if (row >= Rows::COUNT) return;
    Point line = Rows::at(row).out;
    int pass = arguments.pass;
    auto order = [&](int which, Index place) { return In1::address(arguments, (row * 2 + which % 2) * COUNT + place); };
    auto position_at = [&](Index place) { return pass ? Index(*order(pass, place)) : place; };
    auto key_at = [&](Index place) { return In0::value(arguments, moved(line, AXIS, position_at(place))); };

    Index length = Index(1) << pass, pair = own & -2 * length;
    bool is_second = own & length;
    Index other = least(is_second ? pair : pair + length, COUNT), low = other, high = least(other + length, COUNT);
    for (Key key = key_at(own); low < high;) {
        Index middle = low + (high - low) / 2;
        if (is_second ? !goes_before(key, key_at(middle)) : goes_before(key_at(middle), key))
            low = middle + 1;
        else
            high = middle;
    }
    Index place = pair + (own & (length - 1)) + (low - other);
    if (pass < LAST) *order(pass + 1, place) = position_at(own);
    if (pass == LAST && place < WANTED) finish(arguments, moved(line, AXIS, place), {position_at(own)});
}
