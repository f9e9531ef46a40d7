/* benchdnn's descriptors, such as mb8ic64ih56oc64kh3ph1. */
#include <ctype.h>
#include <stdlib.h>

#include "conv_problem.h"

enum { KEY_I, KEY_O, KEY_K, KEY_S, KEY_P, KEY_D, AXIS_KEYS, NOT_GIVEN = -1 };

static const char kinds[] = "iokspd", letters[] = "dhw"; /* a key is one of each */

typedef struct {
    int64_t value[AXIS_KEYS];
} Axis;

int64_t read_count(Pool *pool, const char **text) {
    char *end;
    int64_t value = strtoll(*text, &end, 10);
    if (!isdigit((unsigned char)**text) || value > LARGEST_CONV_NUMBER)
        fail(pool, SNUG_INVALID, "expected a number from 0 to %d at '%.40s'", LARGEST_CONV_NUMBER, *text);
    *text = end;
    return value;
}

static int64_t *find_key(const char *key, ConvProblem *p, Axis *axes) {
    if (*key == 'g') return &p->groups;
    if (!strncmp(key, "mb", 2)) return &p->batch;
    if (!strncmp(key, "ic", 2)) return &p->in_channels;
    if (!strncmp(key, "oc", 2)) return &p->out_channels;
    const char *kind = strchr(kinds, key[0]), *letter = key[1] ? strchr(letters, key[1]) : NULL;
    return kind && letter ? &axes[letter - letters].value[kind - kinds] : NULL;
}

static bool in_use(const Axis *axis) {
    for (int key = 0; key < AXIS_KEYS; key++)
        if (axis->value[key] > (key == KEY_S)) return true;
    return false;
}

static void add_axis(Pool *pool, ConvProblem *p, const Axis *axis, char letter) {
    const int64_t *v = axis->value;
    if (!v[KEY_I] || !v[KEY_K] || !v[KEY_S])
        fail(pool, SNUG_INVALID, "i%c, k%c and s%c must be positive", letter, letter, letter);
    Taps taps = {v[KEY_K], v[KEY_S], v[KEY_D] + 1, max64(v[KEY_P], 0)};
    int64_t room = v[KEY_I] - kernel_span(taps), out = v[KEY_O] ? v[KEY_O] : (room + 2 * taps.pad) / taps.stride + 1;
    if (out < 1) fail(pool, SNUG_INVALID, "the kernel and the padding leave no output along %c", letter);
    if (v[KEY_O] && v[KEY_P] == NOT_GIVEN) taps.pad = ((out - 1) * taps.stride - room) / 2;
    p->in[p->spatial] = v[KEY_I];
    p->out[p->spatial] = out;
    p->taps[p->spatial++] = taps;
}

/* The first axis in use sets the rank. If it is the only one, the others copy it. */
static void add_axes(Pool *pool, ConvProblem *p, const Axis *axes) {
    int first = 0, used = in_use(&axes[0]) + in_use(&axes[1]) + in_use(&axes[2]);
    if (!used) fail(pool, SNUG_INVALID, "no spatial axis is described");
    while (!in_use(&axes[first])) first++;
    p->spatial = 0;
    for (int i = first; i < MAX_SPATIAL; i++) add_axis(pool, p, &axes[used == 1 ? first : i], letters[i]);
}

ConvProblem read_descriptor(Pool *pool, const char *text, const ConvProblem *defaults) {
    ConvProblem p = *defaults;
    Axis unused = {{[KEY_S] = 1, [KEY_P] = NOT_GIVEN}}, axes[MAX_SPATIAL] = {unused, unused, unused};
    p.batch = 2;
    p.groups = 1;
    p.in_channels = p.out_channels = 0;
    for (; *text && *text != 'n'; text += *text == '_') {
        int64_t *value = find_key(text, &p, axes);
        if (!value) fail(pool, SNUG_INVALID, "no such file, and no key of a descriptor starts '%.40s'", text);
        text += *text == 'g' ? 1 : 2;
        *value = read_count(pool, &text);
    }
    if (!p.in_channels || !p.out_channels) fail(pool, SNUG_INVALID, "ic and oc must be given and positive");
    if (*text) text += 1 + (text[1] == '"');
    p.name = pool_printf(pool, "%.*s", (int)strcspn(text, "\""), text);
    p.groups = max64(p.groups, 1);
    add_axes(pool, &p, axes);
    return p;
}

const char *descriptor_of(Pool *pool, const ConvProblem *p) {
    const char *text = pool_printf(pool, "mb%lldg%lldic%lldoc%lld", (long long)p->batch, (long long)p->groups,
                                   (long long)p->in_channels, (long long)p->out_channels);
    for (int i = 0; i < p->spatial; i++) {
        Taps taps = p->taps[i];
        Axis axis = {{p->in[i], p->out[i], taps.size, taps.stride, taps.pad, taps.dilation - 1}};
        for (int key = 0; key < AXIS_KEYS; key++)
            if (key <= KEY_K || (key == KEY_P ? taps.pad >= 0 : axis.value[key] != (key == KEY_S)))
                text = pool_printf(pool, "%s%s%c%c%lld", text, key ? "" : "_", kinds[key],
                                   letters[MAX_SPATIAL - p->spatial + i], (long long)axis.value[key]);
    }
    return text;
}
