#include "help.h"

#include <stdio.h>

#define PURPOSE "compiles a neural network into a program whose memory is planned to the byte, and runs it"

static const char conventions[] =
    "GRAPH is an ONNX model, a oneDNN Graph JSON file or a saved program. Results go to stdout and messages\n"
    "to stderr. The exit status is 0 on success, 1 on failure and 2 on wrong usage.\n";

void print_overview(const Command *const *commands, int count) {
    puts("Usage: snug COMMAND [ARGUMENT]...\nsnug " PURPOSE ".\n\nCommands:");
    for (int i = 0; i < count; i++) printf("  %-8s  %s\n", commands[i]->name, commands[i]->summary);
    printf("\n%s'snug COMMAND --help' shows a command's options and an example.\n", conventions);
}

static const char *short_form(Pool *pool, const Flag *f) {
    return f->letter ? pool_printf(pool, "-%c, ", f->letter) : "";
}

static const char *long_form(Pool *pool, const Flag *f) {
    return pool_printf(pool, "--%s%s%s", f->name, f->value ? " " : "", f->value ? f->value : "");
}

void print_help(const Args *args) {
    const Command *command = args->command;
    printf("Usage: snug %s %s [OPTION]...\n%s\n\nOptions:\n", command->name, command->operands, command->summary);
    FlagList list = list_flags(args->pool, command);
    for (int i = 0; i < list.count; i++) {
        const Flag *f = list.flags[i];
        printf("  %4s%-31s  %s\n", short_form(args->pool, f), long_form(args->pool, f), f->help);
    }
    printf("\nExample:\n  %s\n", command->example);
}

/* A request, then lines of text that roff takes literally. */
static void print_roff(const char *request, const char *text) {
    printf("%s\n\\&", request);
    for (; *text; text++) printf(*text == '-' ? "\\-" : *text == '\\' ? "\\e" : *text == '\n' ? "\n\\&" : "%c", *text);
    putchar('\n');
}

void print_manual(Pool *pool, const Command *const *commands, int count) {
    puts(".TH SNUG 1 \"\" \"snug " SNUG_VERSION "\"\n.SH NAME\nsnug \\- " PURPOSE);
    print_roff(".SH SYNOPSIS", "snug COMMAND [ARGUMENT]...");
    print_roff(".SH DESCRIPTION", conventions);
    puts(".SH COMMANDS");
    for (int i = 0; i < count; i++) {
        const Command *command = commands[i];
        print_roff(".SS", pool_printf(pool, "snug %s %s", command->name, command->operands));
        print_roff(".PP", command->summary);
        FlagList list = list_flags(pool, command);
        for (const Flag **f = list.flags; f != list.flags + list.count; f++)
            print_roff(".TP\n.B", pool_printf(pool, "%s%s\n%s", short_form(pool, *f), long_form(pool, *f), (*f)->help));
        print_roff(".PP\nExample:\n.EX", command->example);
        puts(".EE");
    }
}
