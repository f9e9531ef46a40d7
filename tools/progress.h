/* A progress bar on stderr, which is drawn only on a terminal. */
#pragma once

#include "base/base.h"

void show_progress(const char *label, int64_t done, int64_t total);

/* Removes the bar, if there is one: call it before printing anything else. */
void clear_progress(void);
