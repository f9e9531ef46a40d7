/* Tables of text with a header row, as programs and spreadsheets save them. */
#pragma once

#include "base/file.h"

typedef struct {
    const char **cells; /* without quotes or the blanks around them */
    int line;
} Row;

typedef struct {
    Pool *pool;
    Row header;
    Row *rows;
    int n_columns, n_rows;
} Table;

/* Reads UTF-8 with commas, semicolons or tabs, whichever the header uses. Rows without text are dropped. */
Table read_csv(Pool *pool, MappedFile file);

/* The column that has one of the names, in any letter case; -1 if none has. The list ends with NULL. */
int find_column(const Table *table, const char *const *names);

/* Reads 12 or 12.0. Fails on anything that a spreadsheet may have rounded or grouped. */
int64_t integer_cell(const Table *table, const Row *row, int column);

/* Quotes the text if it needs it. */
void write_cell(FILE *out, const char *text);
