/* The user's store of measured times: problem -> candidate -> seconds, both keys being text. Trouble with the file
 * never fails a call: it leaves one warning, and the file as it was. */
#pragma once

#include "base/pool.h"

typedef struct {
    Pool *pool;
    const char *path;       /* NULL if the user has no such file, or does not want one */
    struct json_t *entries; /* what was read, and what was recorded since */
    struct json_t *unsaved;
    const char *warning; /* the first trouble, or NULL */
} TuningDb;

/* Reads $SNUG_TUNING_DB (empty for none), or else the file in the user's cache directory. The pool closes it. */
TuningDb *open_tuning_db(Pool *pool);

bool has_timings(const TuningDb *db);

/* 0 if the database has no sound entry. */
double stored_seconds(const TuningDb *db, const char *problem, const char *candidate);

void record_seconds(TuningDb *db, const char *problem, const char *candidate, double seconds);

/* Merges what was recorded into the file as it is now, in turn with other processes. */
void save_tuning_db(TuningDb *db);
