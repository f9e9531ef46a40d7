/* CUDA's libraries are loaded when they are first wanted. Each has a table of functions, which keep their names. */
#pragma once

#include "base/base.h"

#define TEXT_OF(name) #name
#define AS_POINTER(name) __typeof__(name) *(name);
#define AS_NAME(name) TEXT_OF(name), /* after the header's macros have added a version to it */

typedef struct {
    const char *file;
    int version;
    const char *const *names; /* ends with NULL */
    void *table;
    bool was_tried;
    char failure[256];
} Library;

/* `table` is a struct of FUNCTIONS(AS_POINTER). */
#define LIBRARY(library, file, version, table, FUNCTIONS) \
    static Library library = {file, version, (const char *const[]){FUNCTIONS(AS_NAME) NULL}, &(table)}

/* Returns why it cannot be loaded, or NULL. */
const char *load_library(Library *library);
