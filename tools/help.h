/* Help and the manual page, both made from the commands' tables. */
#pragma once

#include "args.h"

void print_overview(const Command *const *commands, int count);
void print_help(const Args *args);
void print_manual(Pool *pool, const Command *const *commands, int count); /* in roff */
