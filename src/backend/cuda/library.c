#include "backend/cuda/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

static bool fill_table(const Library *library) {
    char file[64];
    snprintf(file, sizeof file, "%s.so.%d", library->file, library->version);
    void *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL), **functions = library->table;
    for (int i = 0; handle && library->names[i]; i++)
        if (!(functions[i] = dlsym(handle, library->names[i]))) return false;
    return handle;
}

const char *load_library(Library *library) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!library->was_tried && !fill_table(library))
        snprintf(library->failure, sizeof library->failure, "%s", dlerror());
    library->was_tried = true;
    pthread_mutex_unlock(&lock);
    return *library->failure ? library->failure : NULL;
}
