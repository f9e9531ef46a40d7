/* Walks the elementwise interpreter over matrices. A bundle lies along a row or, where too little of that is left, down
 * the rows. A matrix whose rows are not dense goes through a room of its own, a block at a time. */
#include "backend/kernels/convert.h"
#include "backend/kernels/steps.h"

typedef enum { IN_PLACE, SPLATTED, STAGED } Access;

/* A matrix that the program reads or writes. Vector j of a block's row i is at corner + i * row_bytes + j *
 * vector_bytes. */
typedef struct {
    Matrix matrix;
    Access access;
    int64_t size; /* of an element */
    char *room, *corner;
    int64_t row_bytes, vector_bytes;
} Port;

typedef struct {
    const MapProgram *program;
    Frame frame;
    Port ports[MAX_INSTRS + 1]; /* the result's is the first */
    int n_ports;
} Interpreter;

#define EACH_PORT(port, it) for (Port *port = (it)->ports; port < (it)->ports + (it)->n_ports; port++)

/* Fields are set one by one: copying a structure that was just written would wait for all the stores before it. */
INLINE void set_slot(Slot *slot, void *first, int64_t bundle_bytes, int64_t vector_bytes) {
    slot->first = first;
    slot->strides = slot_strides(bundle_bytes, vector_bytes);
}

typedef enum { ALONG, DOWN } Heading;

/* Runs bundles that follow each other to the right, from a vector of a row on. */
INLINE void run(Interpreter *it, Heading heading, int64_t row, int64_t vector, int64_t bundles, int vectors,
                int count) {
    Slot *slot = it->frame.slots;
    EACH_PORT (port, it)
        set_slot(slot++, port->corner + row * port->row_bytes + vector * port->vector_bytes,
                 port->vector_bytes * (heading == ALONG ? BUNDLE : 1),
                 heading == ALONG ? port->vector_bytes : port->row_bytes);
    it->frame.vectors = vectors;
    it->frame.count = count;
    bool is_whole = vectors == BUNDLE && count == LANES;
    KERNEL(run_steps)(is_whole ? it->program->whole : it->program->ragged, &it->frame, bundles);
}

static void run_block(Interpreter *it, int64_t rows, int64_t columns) {
    int64_t vectors = columns / LANES, bundles = vectors / BUNDLE;
    int spare_vectors = (int)(vectors % BUNDLE), spare_lanes = (int)(columns % LANES);
    for (int64_t row = 0; row < rows; row += BUNDLE) {
        int height = (int)min64(rows - row, BUNDLE);
        for (int i = 0; bundles && i < height; i++) run(it, ALONG, row + i, 0, bundles, BUNDLE, LANES);
        if (height < spare_vectors)
            for (int i = 0; i < height; i++) run(it, ALONG, row + i, bundles * BUNDLE, 1, spare_vectors, LANES);
        else if (spare_vectors)
            run(it, DOWN, row, bundles * BUNDLE, spare_vectors, height, LANES);
        if (spare_lanes) run(it, DOWN, row, vectors, 1, height, spare_lanes);
    }
}

static char *element_at(const Port *port, int64_t row, int64_t column) {
    const Matrix *m = &port->matrix;
    return (char *)m->data + (row * m->row_stride + column * m->column_stride) * port->size;
}

/* A lane's worth of copies of an element. */
INLINE uint32_t repeated_bits(const char *element, int64_t size) {
    uint32_t word;
    uint16_t half;
    if (size == 4) return memcpy(&word, element, 4), word;
    if (size == 2) return memcpy(&half, element, 2), half * 0x10001U;
    return (uint8_t)*element * 0x1010101U;
}

static void transfer(const Port *port, void *corner, int64_t rows, int64_t columns, bool storing) {
    const Matrix *m = &port->matrix;
    Matrix own = {corner, m->row_stride, m->column_stride, m->dtype},
           room = {port->room, port->row_bytes / port->size, 1, m->dtype};
    KERNEL(move)(storing ? &own : &room, storing ? &room : &own, rows, columns);
}

static void fetch(Port *port, int64_t row, int64_t column, int64_t rows, int64_t columns) {
    if (!port->matrix.row_stride) rows = 1;
    if (port->access == STAGED) transfer(port, element_at(port, row, column), rows, columns, false);
    for (int64_t i = 0; port->access == SPLATTED && i < rows; i++)
        store((float *)port->room + i * LANES,
              (vf32)((vu32){0} + repeated_bits(element_at(port, row + i, 0), port->size)));
}

static void lay_out(Port *port, int64_t width) {
    int64_t pitch = port->access == STAGED ? round_up(width, LANES) * port->size : (int64_t)sizeof(vf32);
    port->row_bytes = port->access == IN_PLACE  ? port->matrix.row_stride * port->size
                      : port->matrix.row_stride ? pitch
                                                : 0;
    port->vector_bytes = port->access == SPLATTED ? 0 : LANES * port->size;
}

static void run_blocks(Interpreter *it, int64_t rows, int64_t columns) {
    int64_t room = it->program->block_lanes, width = columns, height = rows;
    EACH_PORT (port, it)
        if (port->access == STAGED) width = min64(width, port->matrix.row_stride == 1 ? room / LANES : room);
    EACH_PORT (port, it) {
        if (port->access != IN_PLACE && port->matrix.row_stride)
            height = min64(height, room / (port->access == STAGED ? round_up(width, LANES) : LANES));
        lay_out(port, width);
    }
    for (int64_t row = 0; row < rows; row += height) {
        for (int64_t column = 0; column < columns; column += width) {
            int64_t block_rows = min64(height, rows - row), block_columns = min64(width, columns - column);
            EACH_PORT (port, it) {
                port->corner = port->access == IN_PLACE ? element_at(port, row, column) : port->room;
                if (port->access != IN_PLACE && port > it->ports) fetch(port, row, column, block_rows, block_columns);
            }
            run_block(it, block_rows, block_columns);
            if (it->ports->access == STAGED)
                transfer(it->ports, element_at(it->ports, row, column), block_rows, block_columns, true);
        }
    }
}

/* How many rows are worth taking as one, so that it has several whole bundles. They must follow each other in each
 * matrix, or all be the same. */
static int64_t rows_to_join(Interpreter *it, int64_t rows, int64_t columns) {
    enum { FEWEST_LINES = 8, LONG = 4 * BUNDLE * LANES };
    int64_t joined = 1;
    while ((joined * columns % (BUNDLE * LANES) || joined * columns < LONG) &&
           2 * joined * columns <= it->program->block_lanes && 2 * joined * FEWEST_LINES <= rows)
        joined *= 2;
    EACH_PORT (port, it) {
        int64_t stride = port->matrix.row_stride;
        if (port->access == IN_PLACE ? stride && stride != columns : stride || port->access == STAGED) return 1;
    }
    return joined;
}

/* A row that repeats is written out as often as rows are joined. */
static void run_joined(Interpreter *it, int64_t rows, int64_t columns, int64_t joined) {
    EACH_PORT (port, it) {
        Matrix *m = &port->matrix;
        if (port->access == IN_PLACE && !m->row_stride) {
            KERNEL(move)(&(Matrix){port->room, columns, 1, m->dtype}, m, joined, columns);
            m->data = port->room;
        }
        m->row_stride *= joined;
    }
    run_blocks(it, rows / joined, joined * columns);
    EACH_PORT (port, it) port->matrix.data = element_at(port, rows / joined, 0);
    run_blocks(it, 1, rows % joined * columns);
}

/* The processor does not see that an operand's short rows go on after a gap. One that is also the result is at hand. */
static void choose_prefetching(Interpreter *it, int64_t columns) {
    enum { SHORT = 512 };
    it->frame.prefetched = NULL;
    for (int i = it->n_ports - 1; i > 0 && columns <= SHORT; i--) {
        const Port *port = &it->ports[i];
        if (port->access != IN_PLACE || port->matrix.row_stride <= columns ||
            port->matrix.data == it->ports->matrix.data)
            continue;
        it->frame.prefetched = &it->frame.slots[i];
        it->frame.ahead = BUNDLE * port->matrix.row_stride * port->size;
    }
}

/* Returns what follows the port's room. */
INLINE float *add_port(Interpreter *it, const Matrix *m, int64_t columns, float *room) {
    Port *port = &it->ports[it->n_ports++];
    port->matrix = (Matrix){m->data, m->row_stride, m->column_stride, m->dtype};
    port->access = m->column_stride == 1 || columns == 1 ? IN_PLACE : m->column_stride ? STAGED : SPLATTED;
    port->size = dtypes[m->dtype].bits / 8;
    port->room = (char *)room;
    port->row_bytes = port->vector_bytes = 0;
    return room + it->program->block_lanes;
}

/* Leaves the ports at the columns that remain, and returns how many were done. */
static int64_t run_bytewise(Interpreter *it, int64_t rows, int64_t columns) {
    const Port *ports = it->ports;
    int64_t done = 0;
    if (columns < (int64_t)sizeof(vf32)) return 0;
    EACH_PORT (port, it)
        if (port->access != IN_PLACE) return 0;
    for (int64_t row = 0; row < rows; row++)
        done = KERNEL(map_bytes)(it->program->bytewise, element_at(ports, row, 0), element_at(ports + 1, row, 0),
                                 it->n_ports > 2 ? element_at(ports + 2, row, 0) : NULL, columns);
    EACH_PORT (port, it) port->matrix.data = element_at(port, 0, done);
    return done;
}

void KERNEL(map)(const MapProgram *program, const Matrix *matrices, const Matrix *out, int64_t rows, int64_t columns,
                 void *scratch) {
    Interpreter it;
    it.program = program;
    it.n_ports = 0;
    float *next = add_port(&it, out, columns, scratch);
    for (int i = 1; i < program->n_ports; i++) next = add_port(&it, &matrices[program->matrices[i]], columns, next);
    Slot *slot = it.frame.slots + it.n_ports;
    for (int i = 0; i < program->n_registers; i++, next += BUNDLE * LANES) set_slot(slot++, next, 0, sizeof(vf32));
    if (program->bytewise && !(columns -= run_bytewise(&it, rows, columns))) return;
    choose_prefetching(&it, columns);
    int64_t joined = rows_to_join(&it, rows, columns);
    joined > 1 ? run_joined(&it, rows, columns, joined) : run_blocks(&it, rows, columns);
}
