/* Checks that the tables in docs/ops.md are what the op table gives or, with --update, makes them so. */
#include <stdio.h>
#include <stdlib.h>

#include "graph/ops/op.h"

static void print_operands(FILE *out, const char *operands) {
    Operand operand = {0};
    for (int i = 0; !operand.repeats && (operand = nth_operand(operands, i)).length; i++) {
        const char *bold = operand.is_static ? "**" : "";
        fprintf(out, "%s%s%s%.*s%s%s%s", i ? ", " : " ", operand.is_optional ? "[" : "", bold, operand.length,
                operand.name, bold, operand.repeats ? "…" : "", operand.is_optional ? "]" : "");
    }
}

static void print_attribute(FILE *out, const AttrSpec *spec) {
    fprintf(out, spec->required ? "**%s**" : "%s", spec->name);
    bool is_number = spec->kind == FLAG || spec->kind == INT || spec->kind == FLOAT;
    if (is_number && !spec->required && !isnan(spec->fallback)) fprintf(out, "=%g", spec->fallback);
    if (spec->choices) fputc('=', out);
    for (const char *at = spec->choices; at && *at; at++) fputc(*at == '|' ? '/' : *at, out);
}

static void print_kind(FILE *out, const char *kind) { kind ? fprintf(out, " `%s` |", kind) : fputs(" |", out); }

static void print_row(FILE *out, const Op *row) {
    fputc('|', out);
    print_kind(out, row->onednn);
    print_kind(out, row->onnx);
    print_operands(out, row->inputs);
    fputs(" →", out);
    print_operands(out, row->outputs);
    fputs(" |", out);
    for (const AttrSpec *spec = row->attrs; spec && spec->name; spec++) {
        fputs(spec == row->attrs ? " " : ", ", out);
        print_attribute(out, spec);
    }
    fputs(" |\n", out);
}

static void print_tables(FILE *out) {
    for (const Family *family = families; family->title; family++) {
        fprintf(out, "\n### %s\n\n| oneDNN Graph | ONNX | Operands | Attributes |\n|---|---|---|---|\n", family->title);
        for (const Op *row = family->rows; row->inputs; row++) print_row(out, row);
    }
}

static void check_manual(Pool *pool, const char *path, bool updates) {
    static const char marker[] = "--update -->\n";
    MappedFile file = map_file(pool, path);
    const uint8_t *found = memmem(file.data, file.size, marker, strlen(marker));
    if (!found) fail(pool, SNUG_INVALID, "%s has no place for the tables", path);

    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    fwrite(file.data, 1, found - file.data + strlen(marker), out);
    print_tables(out);
    fclose(out);
    pool_defer(pool, free, text);
    if (updates)
        replace_file(pool, path, text, size);
    else if (size != file.size || memcmp(text, file.data, size) != 0)
        fail(pool, SNUG_INVALID, "%s is out of date: run ops_manual %s --update", path, path);
}

int main(int argc, char **argv) {
    static snug_error error;
    Pool *pool = argc > 1 ? pool_create(&error) : NULL;
    if (!pool) return 2;
    if (setjmp(*on_failure(pool, &error))) {
        fprintf(stderr, "%s\n", error.message);
        pool_free(pool);
        return 1;
    }
    check_manual(pool, argv[1], argc > 2 && !strcmp(argv[2], "--update"));
    pool_free(pool);
    return 0;
}
