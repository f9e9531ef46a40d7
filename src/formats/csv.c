#include "formats/csv.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

enum { MAX_CSV_BYTES = 256 << 20, MAX_COLUMNS = 1024 };

typedef struct {
    Pool *pool;
    char *at; /* in a copy of the file, which the cells overwrite */
    int line;
    char separators[4];
} Reader;

static bool is_line_end(char c) { return !c || c == '\n' || c == '\r'; }
static bool is_cell_end(const Reader *r, char c) { return is_line_end(c) || strchr(r->separators, c); }
static bool is_blank(const Reader *r, char c) { return (c == ' ' || c == '\t') && !is_cell_end(r, c); }

static char *copy_quoted(Reader *r, char *to) {
    int line = r->line;
    for (r->at++; *r->at != '"' || *++r->at == '"'; *to++ = *r->at++) {
        if (!*r->at) fail(r->pool, SNUG_INVALID, "line %d: a quote is never closed", line);
        r->line += *r->at == '\n';
    }
    return to;
}

/* Also reads the character that ends the cell, into *end. */
static const char *read_cell(Reader *r, char *end) {
    while (is_blank(r, *r->at)) r->at++;
    char *cell = r->at, *quoted = *cell == '"' ? copy_quoted(r, cell) : cell, *to = quoted;
    while (!is_cell_end(r, *r->at)) *to++ = *r->at++;
    while (to > quoted && is_blank(r, to[-1])) to--;
    *end = *r->at;
    if (*end) r->at += *end == '\r' && r->at[1] == '\n' ? 2 : 1;
    *to = '\0';
    return cell;
}

/* Returns the number of cells up to the last with text. The others are "". */
static int read_row(Reader *r, const char **cells, int *given) {
    int count = 0;
    char end = ',';
    for (*given = 0; !is_line_end(end); ++*given) {
        if (*given == MAX_COLUMNS) fail(r->pool, SNUG_INVALID, "line %d: more than %d columns", r->line, MAX_COLUMNS);
        cells[*given] = read_cell(r, &end);
        if (*cells[*given]) count = *given + 1;
        if (count == 1 && !*given && !is_line_end(end)) memcpy(r->separators, (char[]){end, '\0'}, 2);
    }
    r->line++;
    return count;
}

Table read_csv(Pool *pool, MappedFile file) {
    if (file.size > MAX_CSV_BYTES) fail(pool, SNUG_INVALID, "a CSV file may have at most %d MiB", MAX_CSV_BYTES >> 20);
    Reader r = {pool, text_of(pool, file), 1, ",;\t"};
    if (!r.at) fail(pool, SNUG_INVALID, "not UTF-8 text; save it as CSV UTF-8");
    if (!strncmp(r.at, "sep=", 4)) r.at += strcspn(r.at, "\r\n"); /* a hint for Excel */
    Table table = {pool};
    while (*r.at) {
        const char *cells[MAX_COLUMNS];
        int line = r.line, given, count = read_row(&r, cells, &given);
        if (!count) continue;
        if (!table.n_columns) table.n_columns = count;
        if (count > table.n_columns || given < table.n_columns)
            fail(pool, SNUG_INVALID, "line %d has %d fields, but the header on line %d has %d", line,
                 count > table.n_columns ? count : given, table.header.line, table.n_columns);
        Row row = {pool_copy(pool, cells, table.n_columns, sizeof *cells), line};
        if (table.header.cells)
            APPEND(pool, table.rows, table.n_rows, row);
        else
            table.header = row;
    }
    if (!table.n_columns) fail(pool, SNUG_INVALID, "the file is empty; it needs a header row");
    return table;
}

int find_column(const Table *table, const char *const *names) {
    const char **header = table->header.cells;
    int found = -1;
    for (int column = 0; column < table->n_columns; column++)
        for (const char *const *name = names; *name; name++) {
            if (strcasecmp(header[column], *name) != 0) continue;
            if (found >= 0)
                fail(table->pool, SNUG_INVALID, "line %d: columns '%s' and '%s' mean the same", table->header.line,
                     header[found], header[column]);
            found = column;
        }
    return found;
}

int64_t integer_cell(const Table *table, const Row *row, int column) {
    const char *text = row->cells[column];
    char *end;
    errno = 0;
    int64_t number = strtoll(text, &end, 10);
    if (end > text && (*end == '.' || *end == ',')) {
        size_t zeros = strspn(end + 1, "0");
        if (zeros != 3) end += 1 + zeros; /* 1.000 may be a thousand */
    }
    if (end == text || *end || errno)
        fail(table->pool, SNUG_INVALID, "line %d: %s is '%.40s', which is not a 64-bit integer in plain digits",
             row->line, table->header.cells[column], text);
    return number;
}

void write_cell(FILE *out, const char *text) {
    if (!strpbrk(text, "\",\r\n")) {
        fputs(text, out);
        return;
    }
    fputc('"', out);
    for (; *text; text++) {
        if (*text == '"') fputc('"', out);
        fputc(*text, out);
    }
    fputc('"', out);
}
