/* libnvrtc, which compiles for the emulator with g++. A misaligned access traps, as it does on a GPU. */
#include <nvrtc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters, readability-inconsistent-declaration-parameter-name)

enum { PATH_BYTES = 4096 };

struct _nvrtcProgram {
    char folder[PATH_BYTES / 2];
};

static FILE *open_in(const char *folder, const char *name, const char *mode) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, mode);
}

static bool write_in(const char *folder, const char *name, const char *text) {
    FILE *file = open_in(folder, name, "w");
    return file && (fputs(text, file), !fclose(file));
}

/* Gives the size if `to` is NULL. */
static nvrtcResult read_in(nvrtcProgram program, const char *name, char *to, size_t *size) {
    FILE *file = open_in(program->folder, name, "r");
    if (!file) return NVRTC_ERROR_INVALID_PROGRAM;
    fseek(file, 0, SEEK_END);
    *size = ftell(file);
    fseek(file, 0, SEEK_SET);
    if (to) *size = fread(to, 1, *size, file);
    return fclose(file), NVRTC_SUCCESS;
}

static bool shell(const char *command, nvrtcProgram program) {
    char line[2 * PATH_BYTES];
    snprintf(line, sizeof line, "cd '%s' && %s", program->folder, command);
    return !system(line);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name, int count,
                               const char *const *texts, const char *const *names) {
    char *folder = (*program = malloc(sizeof **program))->folder;
    snprintf(folder, sizeof(*program)->folder, "%s/snug-kernel-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    bool written = mkdtemp(folder) && write_in(folder, "step.cpp", source);
    for (int i = 0; written && i < count; i++)
        if (!strstr(names[i], "ptx")) written = write_in(folder, names[i], texts[i]);
    return written ? NVRTC_SUCCESS : NVRTC_ERROR_PROGRAM_CREATION_FAILURE;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    return shell("g++ -std=c++17 -w -pipe -fwrapv -fno-gnu-unique -fsanitize=alignment "
                 "-fsanitize-undefined-trap-on-error -shared -fPIC -nostdlib -Wl,-Bsymbolic -I'" SOURCE_FOLDER
                 "' step.cpp '" DRIVER_FILE "' -lm -o step.so 2>log",
                 program)
               ? NVRTC_SUCCESS
               : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    bool removed = shell("rm -r \"$PWD\"", *program);
    return free(*program), removed ? NVRTC_SUCCESS : NVRTC_ERROR_INTERNAL_ERROR;
}

nvrtcResult nvrtcVersion(int *major, int *minor) { return *major = *minor = 0, NVRTC_SUCCESS; }
const char *nvrtcGetErrorString(nvrtcResult result) { return "g++ failed"; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) { return read_in(program, "log", NULL, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) { return read_in(program, "log", log, &(size_t){0}); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) { return read_in(program, "step.so", NULL, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *to) { return read_in(program, "step.so", to, &(size_t){0}); }

// NOLINTEND(misc-unused-parameters, readability-inconsistent-declaration-parameter-name)
