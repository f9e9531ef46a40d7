/* snug pack: the buffer placer on its own, on files in MiniMalloc's format. */
#include <inttypes.h>
#include <strings.h>

#include "args.h"
#include "base/units.h"
#include "formats/csv.h"
#include "passes/memory/packing.h"

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

enum { DEFAULT_EFFORT = 4, MAX_EFFORT = 1000000 };

typedef struct {
    int id, lower, upper, size, alignment, offset, gaps; /* -1 if absent */
} Columns;

static int required_column(const Table *table, const char *const *names) {
    int column = find_column(table, names);
    if (column < 0)
        fail(table->pool, SNUG_INVALID, "line %d: the header has no column '%s'; it needs id, lower, upper and size",
             table->header.line, names[0]);
    return column;
}

static Columns find_columns(const Table *table) {
    Columns columns;
    columns.id = required_column(table, NAMES("id", "buffer", "buffer_id"));
    columns.lower = required_column(table, NAMES("lower", "start", "begin"));
    columns.upper = required_column(table, NAMES("upper", "end"));
    columns.size = required_column(table, NAMES("size"));
    columns.alignment = find_column(table, NAMES("alignment"));
    columns.offset = find_column(table, NAMES("offset"));
    columns.gaps = find_column(table, NAMES("gaps"));
    return columns;
}

static bool is_given(const Row *row, int column) { return column >= 0 && *row->cells[column]; }

static int64_t cell_from(const Table *table, const Row *row, int column, int64_t lowest) {
    int64_t number = integer_cell(table, row, column);
    if (number < lowest)
        fail(table->pool, SNUG_INVALID, "line %d: %s is %" PRId64 ", but must be at least %" PRId64, row->line,
             table->header.cells[column], number, lowest);
    return number;
}

static Item read_item(const Table *table, const Row *row, Columns columns) {
    Item item = {.life.lo = integer_cell(table, row, columns.lower), .pinned = is_given(row, columns.offset)};
    bool inclusive = !strcasecmp(table->header.cells[columns.upper], "end");
    item.life.hi = checked_add(table->pool, cell_from(table, row, columns.upper, item.life.lo), inclusive);
    item.size = cell_from(table, row, columns.size, 0);
    item.alignment = is_given(row, columns.alignment) ? cell_from(table, row, columns.alignment, 1) : 1;
    if (item.pinned) item.offset = cell_from(table, row, columns.offset, 0);
    if (row == &table->rows[table->n_rows - 1] && !strcasecmp(row->cells[columns.id], "total"))
        fail(table->pool, SNUG_INVALID, "line %d looks like a row of totals; remove it, or rename the buffer",
             row->line);
    if (item.offset % item.alignment)
        fail(table->pool, SNUG_INVALID, "line %d: the offset is not a multiple of the alignment", row->line);
    return item;
}

static void write_row(FILE *out, const Table *table, const Row *row, int old_offsets) {
    for (int column = 0; column < table->n_columns; column++) {
        if (column == old_offsets) continue;
        write_cell(out, row->cells[column]);
        fputc(',', out);
    }
}

static void write_solution(FILE *out, const Table *table, int old_offsets, const Item *items) {
    write_row(out, table, &table->header, old_offsets);
    fputs("offset\n", out);
    for (int i = 0; i < table->n_rows; i++) {
        write_row(out, table, &table->rows[i], old_offsets);
        fprintf(out, "%" PRId64 "\n", items[i].offset);
    }
}

static void require_fit(Pool *pool, Packed packed, int64_t capacity, bool has_gaps) {
    if (packed.height <= capacity) return;
    if (has_gaps)
        fail(pool, SNUG_OVER_LIMIT,
             "not found: snug keeps buffers live through their gaps, and so needs %" PRId64 " bytes, not %" PRId64,
             packed.height, capacity);
    if (packed.least > capacity)
        fail(pool, SNUG_OVER_LIMIT,
             "impossible: no placement fits %" PRId64 " bytes; any needs at least %" PRId64 ", and %" PRId64
             " is enough",
             capacity, packed.least, packed.height);
    fail(pool, SNUG_OVER_LIMIT,
         "not found in time: a placement in %" PRId64 " bytes may exist, and %" PRId64
         " is enough; a higher --effort searches for longer",
         capacity, packed.height);
}

static void pack(const Args *args) {
    Pool *pool = args->pool;
    int64_t capacity = size_flag(args, "capacity", LEAST_CAPACITY);
    int64_t effort =
        integer_flag(args, "effort", capacity == LEAST_CAPACITY ? DEFAULT_EFFORT : 10 * DEFAULT_EFFORT, 0, MAX_EFFORT);
    set_place(pool, args->operands[0]);
    Table table = read_csv(pool, map_file(pool, args->operands[0]));
    Columns columns = find_columns(&table);
    Item *items = NEW(pool, Item, table.n_rows);
    bool has_gaps = false;
    for (int i = 0; i < table.n_rows; i++) {
        items[i] = read_item(&table, &table.rows[i], columns);
        has_gaps |= is_given(&table.rows[i], columns.gaps);
    }
    Packed packed = pack_items(pool, items, table.n_rows, capacity, effort * WORK_PER_SECOND);
    if (capacity != LEAST_CAPACITY) require_fit(pool, packed, capacity, has_gaps);

    set_place(pool, NULL);
    NewFile *file = flag(args, "output") ? begin_file(pool, flag(args, "output")) : NULL;
    write_solution(file ? file->stream : stdout, &table, columns.offset, items);
    if (file) finish_file(file);
    FILE *summary = file ? stdout : stderr;
    fprintf(summary, "%d buffers in %" PRId64 " bytes (%s)", table.n_rows, packed.height,
            size_text(pool, packed.height));
    if (has_gaps)
        fputs(", each kept live through its gaps\n", summary);
    else if (packed.height == packed.least)
        fputs(", which is the least possible\n", summary);
    else
        fprintf(summary, ", %.3f%% above the bound of %" PRId64 "\n",
                100.0 * (packed.height - packed.least) / packed.least, packed.least);
}

static const Flag flags[] = {
    {"capacity", "SIZE", "stop at the first placement that fits; by default, look for the smallest"},
    {"effort", "N", "search for about N seconds, counted in steps so that the result never varies"},
    {"output", "FILE", "write the rows with their offsets here, not to standard output", 'o'},
    {NULL},
};

const Command pack_command = {
    "pack",
    "FILE.csv",
    "Places buffers with known lifetimes in the least memory.",
    "snug pack buffers.csv --capacity 1MiB -o placed.csv",
    1,
    1,
    {flags},
    pack,
};
