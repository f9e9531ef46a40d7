/* Writes JSON graphs, inferring each result as it goes. */
#pragma once

#include <jansson.h>

#include "graph/model.h"

typedef struct {
    int id;
    Dtype dtype;
    Shape shape;
    double tolerance; /* relative to its largest element, or to 1; 0 while nothing has been rounded */
    json_t *json;
    json_t *literal; /* the Constant op that makes it, or NULL */
} Wire;

typedef struct {
    Pool *pool;
    json_t *graph;
    int n_wires;
} Sketch;

Sketch new_sketch(Pool *pool);

/* A graph's text as a model that lasts as long as the pool. */
Model *read_sketch(Pool *pool, const json_t *graph);

snug_program *compile_sketch(const Sketch *s, snug_options options); /* freed with the pool */

Wire *sketch_input(Sketch *s, Dtype dtype, Shape shape);
Wire *sketch_weights(Sketch *s, Dtype dtype, Shape shape, double scale); /* a constant, within ±scale */
Wire *sketch_ints(Sketch *s, Shape values);
Wire *sketch_float(Sketch *s, double value);

/* Marks a wire as an output. Those that nothing reads are outputs anyway. */
void sketch_output(Sketch *s, const Wire *wire);

/* Takes over `attrs`, which is NULL or an object of plain values. `inputs` ends with NULL. */
Wire *sketch_op(Sketch *s, int opset, const char *kind, json_t *attrs, Wire *const *inputs);

enum { OPSET = 17 };

#define ONEDNN_OP(s, kind, attrs, ...) sketch_op(s, 0, kind, attrs, (Wire *[]){__VA_ARGS__, NULL})
#define OP_WITH(s, kind, attrs, ...) sketch_op(s, OPSET, kind, attrs, (Wire *[]){__VA_ARGS__, NULL})
#define OP(s, kind, ...) OP_WITH(s, kind, NULL, __VA_ARGS__)
#define INT_ATTR(name, value) json_pack("{si}", name, (int)(value))
#define INTS_ATTR(name, values) json_pack("{so}", name, json_ints(values))

json_t *json_ints(Shape values);

/* A small graph of odd shapes, an image network or a token network, with anything mixed in. */
json_t *random_graph(Pool *pool, uint64_t seed);
