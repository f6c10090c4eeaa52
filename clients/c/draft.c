#include "clients/c/draft.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static nd_status system_failure(void)
{
    return nd_fail(ND_INTERNAL, "%s", strerror(errno));
}

nd_status nd_draft_open(const char *path, nd_draft *out)
{
    /* Through a link, it is the file at its end that is replaced. */
    if (!realpath(path, out->target) &&
        snprintf(out->target, sizeof out->target, "%s", path) >= (int)sizeof out->target)
        return nd_fail(ND_BAD_ARGUMENT, "the path is too long");
    struct stat old;
    const bool replaces = !stat(out->target, &old);
    if (replaces && !S_ISREG(old.st_mode))
        return nd_fail(ND_BAD_ARGUMENT, "this exists and is not a regular file");

    /* After mkstemp a new file would need the umask, which no thread can safely read. */
    uint32_t bits;
    if (getentropy(&bits, sizeof bits)) return system_failure();
    snprintf(out->path, sizeof out->path, "%s.%08" PRIx32, out->target, bits);
    const mode_t mode = replaces ? old.st_mode & 0777 : 0666;
    const int descriptor = open(out->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0) return system_failure();
    if (replaces) fchmod(descriptor, mode); /* some file systems have none to set */

    if ((out->file = fdopen(descriptor, "wb"))) return nd_ok();
    close(descriptor);
    unlink(out->path);
    return nd_no_host_memory();
}

/* Makes the rename outlast a power cut, where the folder allows it. Spoils path. */
static void sync_folder_of(char *path)
{
    const int folder = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return;
    fsync(folder);
    close(folder);
}

nd_status nd_draft_commit(nd_draft *draft)
{
    nd_status st = nd_ok();
    if (fflush(draft->file) || ferror(draft->file) || fsync(fileno(draft->file)))
        st = system_failure();
    if (fclose(draft->file) && !st.code) st = system_failure();
    if (!st.code && rename(draft->path, draft->target)) st = system_failure();
    if (st.code)
        unlink(draft->path);
    else
        sync_folder_of(draft->target);
    return st;
}

void nd_draft_discard(nd_draft *draft)
{
    fclose(draft->file);
    unlink(draft->path);
}
