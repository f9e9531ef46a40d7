/* The file is one JSON object, replaced as a whole: readers need no lock, and writers take turns on a file beside it.
 */
#include "backend/tuning_db.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "base/units.h"

enum { FORMAT_VERSION = 1, MAX_BYTES = 256 << 20, LOCK_SECONDS = 5, LOCK_POLL_MICROSECONDS = 2000 };

/* The document in the file, or a new one if there is no file yet. */
static json_t *read_document(Pool *pool, const char *path) {
    struct stat info;
    bool exists = !stat(path, &info);
    if (!exists && errno != ENOENT && errno != ENOTDIR) fail(pool, SNUG_IO, "%s", strerror(errno));
    if (exists && !S_ISREG(info.st_mode)) fail(pool, SNUG_IO, "it is not a regular file");
    if (exists && info.st_size > MAX_BYTES) fail(pool, SNUG_IO, "it has over %d MiB", MAX_BYTES >> 20);
    if (!exists || !info.st_size)
        return own_json(pool, json_pack("{s:i, s:{}}", "version", FORMAT_VERSION, "problems"));
    json_error_t error;
    json_t *document = json_load_file(path, 0, &error);
    if (!document) fail(pool, SNUG_INVALID, "it is damaged or unreadable (%s); remove it to tune anew", error.text);
    own_json(pool, document);
    if (json_integer_value(json_object_get(document, "version")) != FORMAT_VERSION ||
        !json_is_object(json_object_get(document, "problems")))
        fail(pool, SNUG_INVALID, "it is not a tuning database of version %d", FORMAT_VERSION);
    return document;
}

static void read_entries(Pool *pool, void *object) {
    const TuningDb *db = object;
    json_object_update(db->entries, json_object_get(read_document(pool, db->path), "problems"));
}

/* Until the pool is freed. */
static void take_lock(Pool *pool, const char *path) {
    int lock = open_in_pool(pool, pool_printf(pool, "%s.lock", path), O_RDWR | O_CREAT);
    if (lock < 0) fail(pool, SNUG_IO, "it cannot be locked: %s", strerror(errno));
    for (double deadline = seconds_now() + LOCK_SECONDS; flock(lock, LOCK_EX | LOCK_NB);) {
        if (errno != EWOULDBLOCK) fail(pool, SNUG_IO, "it cannot be locked: %s", strerror(errno));
        if (seconds_now() > deadline) fail(pool, SNUG_IO, "it stayed locked for %d seconds", LOCK_SECONDS);
        usleep(LOCK_POLL_MICROSECONDS);
    }
}

static void merge_into_file(Pool *pool, void *object) {
    const TuningDb *db = object;
    /* Renaming would replace even a read-only file. */
    struct stat info;
    if (!stat(db->path, &info) && (!(info.st_mode & S_IWUSR) || access(db->path, W_OK)))
        fail(pool, SNUG_IO, "it is read-only");
    make_directories(pool, pool_printf(pool, "%.*s", (int)(basename(db->path) - db->path), db->path));
    take_lock(pool, db->path);
    json_t *document = read_document(pool, db->path);
    if (json_object_update_recursive(json_object_get(document, "problems"), db->unsaved))
        fail(pool, SNUG_NO_MEMORY, "out of memory");
    NewFile *file = begin_file(pool, db->path);
    if (json_dumpf(document, file->stream, JSON_INDENT(1) | JSON_SORT_KEYS | JSON_REAL_PRECISION(4)))
        fail(pool, SNUG_IO, "it cannot be written: %s", strerror(errno));
    finish_file(file);
    json_object_clear(db->unsaved);
}

/* A failure of `action` is only a warning. */
static void attempt(TuningDb *db, void (*action)(Pool *, void *), const char *consequence) {
    snug_error error;
    if (db->path && !db->warning && !try_in_own_pool(action, db, &error))
        db->warning = pool_printf(db->pool, "the tuning database %s is %s: %s", db->path, consequence, error.message);
}

TuningDb *open_tuning_db(Pool *pool) {
    TuningDb *db = NEW(pool, TuningDb, 1);
    *db = (TuningDb){pool, cache_path(pool, "SNUG_TUNING_DB", pool_printf(pool, "tuning-v%d.json", FORMAT_VERSION)),
                     own_json(pool, json_object()), own_json(pool, json_object())};
    attempt(db, read_entries, "ignored");
    return db;
}

bool has_timings(const TuningDb *db) { return json_object_size(db->entries); }

double stored_seconds(const TuningDb *db, const char *problem, const char *candidate) {
    double seconds = json_number_value(json_object_get(json_object_get(db->entries, problem), candidate));
    return seconds > 0 ? seconds : 0;
}

void record_seconds(TuningDb *db, const char *problem, const char *candidate, double seconds) {
    json_t *tables[] = {db->entries, db->unsaved};
    for (int i = 0; i < COUNT(tables); i++) {
        json_t *entry = own_json(db->pool, json_pack("{s:{s:f}}", problem, candidate, seconds));
        if (json_object_update_recursive(tables[i], entry)) fail(db->pool, SNUG_NO_MEMORY, "out of memory");
    }
}

void save_tuning_db(TuningDb *db) {
    if (json_object_size(db->unsaved)) attempt(db, merge_into_file, "not updated");
}
