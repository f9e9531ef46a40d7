/* Whole files, in and out. */
#pragma once

#include "base/pool.h"

typedef struct {
    const uint8_t *data;
    size_t size;
} MappedFile;

/* Maps a file for reading until the pool is freed. */
MappedFile map_file(Pool *pool, const char *path);

/* Lets the resident pages go; they are read again if they are touched again. */
void release_pages(const MappedFile *file);
