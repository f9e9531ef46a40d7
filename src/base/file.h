/* Whole files, in and out. Failure messages name the file, unless the pool's place already does. */
#pragma once

#include <stdio.h>

#include "base/pool.h"

typedef struct {
    const uint8_t *data;
    size_t size;
} MappedFile;

/* As open(), until the pool is freed. */
int open_in_pool(Pool *pool, const char *path, int flags);

/* Maps a file for reading until the pool is freed. A pipe is read to its end. */
MappedFile map_file(Pool *pool, const char *path);

MappedFile without_byte_order_mark(MappedFile file);

/* The same as a string that may be changed; NULL if it has a zero byte, as UTF-16 does. */
char *text_of(Pool *pool, MappedFile file);

/* A second mapping of a part of a mapped file, which shares its pages and may outlive it. */
MappedFile map_again(Pool *pool, MappedFile part);

/* Lets the resident pages go; they are read again if they are touched again. */
void release_pages(const MappedFile *file);

/* What is written to `stream` takes the place of the file at `path` in one step, when finish_file is called. If the
 * pool is freed first, the old file stays as it was. A pipe or device is simply written to. */
typedef struct {
    FILE *stream;
    Pool *pool;
    const char *path, *target, *temporary;
} NewFile;

NewFile *begin_file(Pool *pool, const char *path);
void finish_file(NewFile *file); /* fails if any write did */

void replace_file(Pool *pool, const char *path, const void *data, size_t size);

/* Like mkdir -p. */
void make_directories(Pool *pool, const char *path);

/* What the environment `variable` names, or NULL if it is empty. If it is not set, `name` in the user's cache. */
const char *cache_path(Pool *pool, const char *variable, const char *name);
