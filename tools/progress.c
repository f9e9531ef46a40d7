#include "progress.h"

#include <stdio.h>
#include <unistd.h>

#include "base/units.h"

#define ERASE_LINE "\r\033[K"

static double drawn_at; /* 0 if there is no bar */

void show_progress(const char *label, int64_t done, int64_t total) {
    static const char bar[] = "##############################";
    if (seconds_now() - drawn_at < 0.05 || !isatty(STDERR_FILENO)) return;
    drawn_at = seconds_now();
    double part = (double)clamp64(done, 0, total) / (double)max64(total, 1);
    int width = COUNT(bar) - 1;
    fprintf(stderr, ERASE_LINE "%.36s [%-*.*s] %3.0f%%", label, width, (int)(part * width), bar, 100 * part);
}

void clear_progress(void) {
    if (drawn_at) fputs(ERASE_LINE, stderr);
    drawn_at = 0;
}
