/* The end of every step: a run of results goes through the epilogue and is stored. Expects Out, Core, ADDS_ATOMICALLY,
 * and the generated Operands, fetch() and evaluate(). */
#pragma once

using Result = Core::Value;

using Finished = Run<Out::Type, WIDTH>;

INLINE Finished evaluate_run(const Point &point, const Operands &operands, const Result (&results)[WIDTH]) {
    Finished run = {};
    UNROLL for (int i = 0; i < WIDTH; i++)
        run.put(i, Out::Type::encode(evaluate(operands, i, moved(point, AXIS, i), results[i])));
    return run;
}

/* `operands` are fetched apart, since a load cannot pass an earlier store that may be to the same place. */
INLINE void finish(const Arguments &arguments, const Point &point, const Operands &operands,
                   const Result (&results)[WIDTH]) {
    UNROLL for (int i = 0; i < WIDTH && ADDS_ATOMICALLY; i++)
        atomicAdd((float *)Out::address(arguments, Out::offset(moved(point, AXIS, i))), float(results[i]));
    if (!ADDS_ATOMICALLY) Out::store(arguments, point, evaluate_run(point, operands, results));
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
