/* The functions of libraries that the daemon's own code can see fail. The build passes --wrap for
 * each line that starts with HOOK. */
#include <cjson/cJSON.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tests/faults/faults.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): they are types and lists of parameters */
#define HOOK(name, type, failure, error, parameters, arguments)                                    \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        return faults_strike(#name, error) ? (failure) : __real_##name arguments;                  \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

typedef struct MHD_Response response;

// clang-format off
HOOK(malloc, void *, NULL, ENOMEM, (size_t size), (size))
HOOK(calloc, void *, NULL, ENOMEM, (size_t count, size_t size), (count, size))
HOOK(realloc, void *, NULL, ENOMEM, (void *old, size_t size), (old, size))
HOOK(reallocarray, void *, NULL, ENOMEM, (void *old, size_t count, size_t size), (old, count, size))
HOOK(posix_memalign, int, ENOMEM, ENOMEM, (void **out, size_t step, size_t size), (out, step, size))
HOOK(strdup, char *, NULL, ENOMEM, (const char *text), (text))
HOOK(strndup, char *, NULL, ENOMEM, (const char *text, size_t most), (text, most))
HOOK(vasprintf, int, -1, ENOMEM, (char **out, const char *form, va_list list), (out, form, list))
HOOK(tsearch, void *, NULL, ENOMEM, (const void *key, void **root, comparison_fn_t order),
     (key, root, order))
HOOK(pthread_create, int, EAGAIN, EAGAIN,
     (pthread_t *out, const pthread_attr_t *kind, void *(*run)(void *), void *context),
     (out, kind, run, context))
HOOK(XXH3_createState, void *, NULL, ENOMEM, (void), ())
HOOK(MHD_create_response_from_buffer, response *, NULL, ENOMEM,
     (size_t size, void *data, enum MHD_ResponseMemoryMode mode), (size, data, mode))
HOOK(MHD_create_response_from_callback, response *, NULL, ENOMEM,
     (uint64_t size, size_t piece, MHD_ContentReaderCallback fill, void *context,
      MHD_ContentReaderFreeCallback end), (size, piece, fill, context, end))
HOOK(MHD_add_response_header, enum MHD_Result, MHD_NO, ENOMEM,
     (response *to, const char *name, const char *value), (to, name, value))

/* On Linux's calling conventions open's optional mode can be passed on like any argument. */
HOOK(open, int, -1, EMFILE, (const char *path, int flags, mode_t mode), (path, flags, mode))
HOOK(fopen, FILE *, NULL, EMFILE, (const char *path, const char *mode), (path, mode))
HOOK(opendir, DIR *, NULL, EMFILE, (const char *path), (path))
HOOK(readdir, struct dirent *, NULL, EIO, (DIR *listing), (listing))
HOOK(read, ssize_t, -1, EIO, (int file, void *dst, size_t size), (file, dst, size))
HOOK(pread, ssize_t, -1, EIO, (int file, void *dst, size_t size, off_t at), (file, dst, size, at))
HOOK(write, ssize_t, -1, ENOSPC, (int file, const void *src, size_t size), (file, src, size))
HOOK(lseek, off_t, -1, EIO, (int file, off_t offset, int whence), (file, offset, whence))
HOOK(fstat, int, -1, EIO, (int file, struct stat *out), (file, out))
HOOK(stat, int, -1, EIO, (const char *path, struct stat *out), (path, out))
HOOK(fsync, int, -1, EIO, (int file), (file))
HOOK(flock, int, -1, ENOLCK, (int file, int how), (file, how))
HOOK(rename, int, -1, EIO, (const char *from, const char *to), (from, to))
HOOK(unlink, int, -1, EIO, (const char *path), (path))
HOOK(rmdir, int, -1, EIO, (const char *path), (path))
HOOK(mkdir, int, -1, ENOSPC, (const char *path, mode_t mode), (path, mode))
HOOK(memfd_create, int, -1, EMFILE, (const char *name, unsigned flags), (name, flags))
HOOK(eventfd, int, -1, EMFILE, (unsigned count, int flags), (count, flags))
HOOK(ftruncate, int, -1, ENOSPC, (int file, off_t size), (file, size))
HOOK(mmap, void *, MAP_FAILED, ENOMEM,
     (void *at, size_t size, int access, int flags, int file, off_t offset),
     (at, size, access, flags, file, offset))
// clang-format on

/* cJSON is a shared library, which --wrap does not reach. */
__attribute__((constructor)) static void hook_json(void)
{
    cJSON_InitHooks(&(cJSON_Hooks){__wrap_malloc, free});
}
