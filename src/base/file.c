#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_STREAM_BYTES (INT64_C(4) << 30)

static _Noreturn void fail_on_file(Pool *pool, const char *action, const char *path) {
    int cause = errno;
    const char *place = set_place(pool, NULL);
    if (place && strcmp(place, path) != 0) set_place(pool, place);
    fail(pool, cause == ENOMEM ? SNUG_NO_MEMORY : SNUG_IO, "%s: cannot %s: %s", path, action, strerror(cause));
}

static void close_descriptor(void *descriptor) { close(*(int *)descriptor); }

int open_in_pool(Pool *pool, const char *path, int flags) {
    int *descriptor = NEW(pool, int, 1);
    *descriptor = open(path, flags | O_CLOEXEC, DEFFILEMODE);
    if (*descriptor >= 0) pool_defer(pool, close_descriptor, descriptor);
    return *descriptor;
}

typedef struct {
    MappedFile file;
    int source, copy; /* descriptors, or -1 */
} Mapping;

static void close_descriptors(Mapping *mapping) {
    if (mapping->source >= 0) close(mapping->source);
    if (mapping->copy >= 0) close(mapping->copy);
    mapping->source = mapping->copy = -1;
}

static void release_mapping(void *object) {
    Mapping *mapping = object;
    close_descriptors(mapping);
    if (mapping->file.size) munmap((void *)mapping->file.data, mapping->file.size);
}

/* What cannot be mapped goes into a file in memory, so that all else treats the two alike. */
static bool copy_stream(Mapping *mapping) {
    mapping->copy = memfd_create("snug", MFD_CLOEXEC);
    char block[1 << 14];
    for (int64_t total = 0; mapping->copy >= 0;) {
        ssize_t got = TEMP_FAILURE_RETRY(read(mapping->source, block, sizeof block));
        if (got <= 0) return got == 0;
        errno = EFBIG;
        if ((total += got) > MAX_STREAM_BYTES || write(mapping->copy, block, got) != got) break;
    }
    return false;
}

MappedFile map_file(Pool *pool, const char *path) {
    Mapping *mapping = NEW(pool, Mapping, 1);
    *mapping = (Mapping){{(const uint8_t *)"", 0}, open(path, O_RDONLY | O_CLOEXEC), -1};
    pool_defer(pool, release_mapping, mapping);
    struct stat info;
    if (mapping->source < 0 || fstat(mapping->source, &info)) fail_on_file(pool, "open", path);
    if (S_ISCHR(info.st_mode)) fail(pool, SNUG_IO, "%s is a device, not a file", path); /* which may never end */
    if (!S_ISREG(info.st_mode) && (!copy_stream(mapping) || fstat(mapping->copy, &info)))
        fail_on_file(pool, "read", path);
    if (info.st_size) {
        int descriptor = mapping->copy >= 0 ? mapping->copy : mapping->source;
        void *data = mmap(NULL, info.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
        if (data == MAP_FAILED) fail_on_file(pool, "map", path);
        mapping->file = (MappedFile){data, info.st_size};
    }
    close_descriptors(mapping);
    return mapping->file;
}

MappedFile without_byte_order_mark(MappedFile file) {
    return file.size >= 3 && !memcmp(file.data, "\xef\xbb\xbf", 3) ? (MappedFile){file.data + 3, file.size - 3} : file;
}

char *text_of(Pool *pool, MappedFile file) {
    file = without_byte_order_mark(file);
    if (file.size && memchr(file.data, 0, file.size)) return NULL;
    char *text = NEW(pool, char, (int64_t)file.size + 1);
    return file.size ? memcpy(text, file.data, file.size) : text;
}

MappedFile map_again(Pool *pool, MappedFile part) {
    if (!part.size) return (MappedFile){0};
    Mapping *mapping = pool_copy(pool, &(Mapping){.source = -1, .copy = -1}, 1, sizeof *mapping);
    pool_defer(pool, release_mapping, mapping);
    size_t head = (uintptr_t)part.data % getpagesize();
    const uint8_t *data = mremap((void *)(part.data - head), 0, head + part.size, MREMAP_MAYMOVE);
    if (data == MAP_FAILED) fail(pool, SNUG_NO_MEMORY, "cannot map the file again: %s", strerror(errno));
    mapping->file = (MappedFile){data, head + part.size};
    return (MappedFile){data + head, part.size};
}

void release_pages(const MappedFile *file) {
    if (file->size) madvise((void *)file->data, file->size, MADV_DONTNEED);
}

static void discard_file(void *object) {
    NewFile *file = object;
    if (file->stream) fclose(file->stream);
    if (file->temporary) unlink(file->temporary);
}

/* The new file lies beside the one that a symbolic link leads to, and gets its permissions. */
static void open_temporary(NewFile *file, const struct stat *old) {
    char *resolved = realpath(file->path, NEW(file->pool, char, PATH_MAX));
    file->target = resolved ? resolved : file->path;
    unsigned long long tag = 0;
    if (getrandom(&tag, sizeof tag, 0) < 0) return;
    int directory_length = (int)(basename(file->target) - file->target);
    const char *name = pool_printf(file->pool, "%.*s.snug-%llx", directory_length, file->target, tag);
    file->stream = fopen(name, "wxe");
    if (file->stream) file->temporary = name;
    if (file->stream && old) fchmod(fileno(file->stream), old->st_mode & ACCESSPERMS);
}

NewFile *begin_file(Pool *pool, const char *path) {
    NewFile *file = NEW(pool, NewFile, 1);
    *file = (NewFile){.pool = pool, .path = path};
    pool_defer(pool, discard_file, file);
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        file->stream = fopen(path, "we");
    else
        open_temporary(file, exists ? &old : NULL);
    if (!file->stream) fail_on_file(pool, "write", path);
    return file;
}

void finish_file(NewFile *file) {
    bool failed = ferror(file->stream);
    failed |= fclose(file->stream) != 0;
    file->stream = NULL;
    if (failed || (file->temporary && rename(file->temporary, file->target)))
        fail_on_file(file->pool, "write", file->path);
    file->temporary = NULL;
}

void replace_file(Pool *pool, const char *path, const void *data, size_t size) {
    NewFile *file = begin_file(pool, path);
    fwrite(data, 1, size, file->stream);
    finish_file(file);
}

void make_directories(Pool *pool, const char *path) {
    for (size_t end = 1; end <= strlen(path); end++) {
        if (path[end] && path[end] != '/') continue;
        const char *prefix = pool_printf(pool, "%.*s", (int)end, path);
        if (mkdir(prefix, ACCESSPERMS) && errno != EEXIST) fail_on_file(pool, "create the directory", prefix);
    }
}

const char *cache_path(Pool *pool, const char *variable, const char *name) {
    const char *chosen = getenv(variable), *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (chosen) return *chosen ? pool_text(pool, chosen) : NULL;
    if (!cache || *cache != '/') cache = home && *home ? pool_printf(pool, "%s/.cache", home) : NULL;
    return cache ? pool_printf(pool, "%s/snug/%s", cache, name) : NULL;
}
