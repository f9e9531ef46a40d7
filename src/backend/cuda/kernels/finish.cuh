/* The end of every step: a run of results goes through the epilogue and is stored. Expects Out, Core, ADDS_ATOMICALLY,
 * and the generated Operands, fetch() and evaluate(). */
#pragma once

using Result = Core::Value;

/* `operands` are fetched apart, since a load cannot pass an earlier store that may be to the same place. */
INLINE void finish(const Arguments &arguments, const Point &point, const Operands &operands,
                   const Result (&results)[WIDTH]) {
    Run<Out::Type, WIDTH> run = {};
    UNROLL for (int i = 0; i < WIDTH; i++) {
        Point own = moved(point, AXIS, i);
        if (ADDS_ATOMICALLY) atomicAdd((float *)Out::address(arguments, Out::offset(own)), float(results[i]));
        run.put(i, Out::Type::encode(evaluate(operands, i, own, results[i])));
    }
    if (!ADDS_ATOMICALLY) Out::store(arguments, point, run);
}

INLINE void finish(const Arguments &arguments, const Point &point, const Result (&results)[WIDTH]) {
    finish(arguments, point, fetch(arguments, point), results);
}

/* An index along an axis of `extent`, counted from the end if it is negative; or -1, after reporting it. */
INLINE Index checked_index(const Arguments &arguments, int64 index, int64 extent) {
    if (index >= -extent && index < extent) return index < 0 ? index + extent : index;
    *arguments.fault = int(arguments.step);
    return -1;
}
