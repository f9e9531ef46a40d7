#include "base/units.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

static const char prefixes[] = "KMGT";

/* The bytes in a unit, or NaN. */
static double unit_bytes(const char *unit) {
    if (!*unit || !strcasecmp(unit, "B")) return 1;
    const char *prefix = strchr(prefixes, toupper((unsigned char)*unit++));
    if (!prefix) return NAN;
    double power = (double)(prefix - prefixes + 1);
    if (!*unit || !strcasecmp(unit, "i") || !strcasecmp(unit, "iB")) return pow(1024, power);
    return strcasecmp(unit, "B") ? NAN : pow(1000, power);
}

bool parse_size(const char *text, int64_t *bytes) {
    char *unit;
    double size = strtod(text, &unit);
    if (unit == text) return false;
    size *= unit_bytes(unit + strspn(unit, " "));
    if (!(size >= 0 && size < 0x1p63)) return false;
    *bytes = (int64_t)size;
    return true;
}

const char *size_text(Pool *pool, int64_t bytes) {
    if (bytes < 1024) return pool_printf(pool, "%lld B", (long long)bytes);
    int power = (int)min64(ilogb((double)bytes) / 10, (int64_t)strlen(prefixes));
    return pool_printf(pool, "%.2f %ciB", ldexp((double)bytes, -10 * power), prefixes[power - 1]);
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
