#include "server/snapshots/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

typedef struct {
    char text[PATH_MAX];
} path_text;

static path_text path_of(const nd_disk *disk, const char *name)
{
    path_text path;
    snprintf(path.text, sizeof path.text, "%s/%s", disk->path, name);
    return path;
}

/* Makes a failure from errno. */
static nd_status failure(const char *action)
{
    char reason[128];
    return nd_fail(ND_STORAGE_ERROR, "cannot %s: %s", action,
                   strerror_r(errno, reason, sizeof reason));
}

/* ---- The directory ---- */

static nd_status sync_directory(const char *path)
{
    const int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return directory < 0 ? failure("open the directory") : nd_file_finish(directory);
}

/* A new directory's own name must outlast a loss of power too. */
static nd_status create_directory(const char *path)
{
    if (mkdir(path, 0700)) return errno == EEXIST ? nd_ok() : failure("create the directory");
    char above[PATH_MAX + sizeof "/.."];
    snprintf(above, sizeof above, "%s/..", path);
    return sync_directory(above);
}

nd_status nd_disk_create_parents(const char *path)
{
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        path_text parent;
        snprintf(parent.text, sizeof parent.text, "%.*s", (int)(slash - path), path);
        if (access(parent.text, F_OK)) ND_TRY(create_directory(parent.text));
    }
    return nd_ok();
}

/* *descriptor may be set after a failure too. */
static nd_status take_directory(const char *path, int *descriptor)
{
    ND_TRY(create_directory(path));
    *descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*descriptor < 0) return failure("open the directory");
    if (access(path, W_OK | X_OK)) return failure("write in the directory");
    if (!flock(*descriptor, LOCK_EX | LOCK_NB)) return nd_ok();
    if (errno == EWOULDBLOCK) return nd_fail(ND_STORAGE_ERROR, "it is locked by another numd");
    return failure("lock the directory");
}

nd_status nd_disk_open(nd_disk *disk, const char *path)
{
    *disk = (nd_disk){.descriptor = -1, .renewal = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&disk->openings, 0, 0);
    if ((size_t)snprintf(disk->path, sizeof disk->path, "%s", path) >= sizeof disk->path)
        return nd_fail(ND_STORAGE_ERROR, "the path is too long");
    return take_directory(path, &disk->descriptor);
}

static nd_status renew(const nd_disk *disk, bool *renewed)
{
    struct stat held, named;
    if (!fstat(disk->descriptor, &held) && !stat(disk->path, &named) &&
        held.st_dev == named.st_dev && held.st_ino == named.st_ino)
        return nd_ok();
    int fresh = -1;
    nd_status st = nd_disk_create_parents(disk->path);
    if (!st.code) st = take_directory(disk->path, &fresh);
    /* The number stays the same, since other saves may be using it. */
    if (!st.code && dup3(fresh, disk->descriptor, O_CLOEXEC) < 0)
        st = failure("open the directory");
    nd_file_close(fresh);
    *renewed = !st.code;
    return st;
}

nd_status nd_disk_renew(nd_disk *disk, bool *renewed)
{
    pthread_mutex_lock(&disk->renewal);
    const nd_status st = renew(disk, renewed);
    pthread_mutex_unlock(&disk->renewal);
    return st;
}

void nd_disk_close(nd_disk *disk)
{
    nd_file_close(disk->descriptor);
    sem_destroy(&disk->openings);
    pthread_mutex_destroy(&disk->renewal);
}

void nd_disk_allow(nd_disk *disk, unsigned saves)
{
    for (unsigned i = 0; i < saves; i++)
        nd_disk_leave(disk);
}

void nd_disk_enter(nd_disk *disk)
{
    while (sem_wait(&disk->openings)) /* only a signal makes it fail */
        continue;
}

void nd_disk_leave(nd_disk *disk)
{
    sem_post(&disk->openings);
}

nd_status nd_disk_list(const nd_disk *disk, const char *folder,
                       nd_status (*visit)(void *context, const char *name), void *context)
{
    DIR *listing = opendir(path_of(disk, folder).text);
    if (!listing) return failure("list the directory");
    nd_status st = nd_ok();
    while (!st.code) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry && !errno) break;
        st = entry ? visit(context, entry->d_name) : failure("list the directory");
    }
    closedir(listing);
    return st;
}

nd_status nd_disk_rename(const nd_disk *disk, const char *from, const char *to)
{
    if (!rename(path_of(disk, from).text, path_of(disk, to).text)) return nd_ok();
    return failure("rename the new file");
}

nd_status nd_disk_remove(const nd_disk *disk, const char *name)
{
    if (!unlink(path_of(disk, name).text) || errno == ENOENT) return nd_ok();
    return failure("remove the file");
}

nd_status nd_disk_sync(const nd_disk *disk)
{
    return fsync(disk->descriptor) ? failure("flush the directory") : nd_ok();
}

nd_status nd_disk_make_folder(const nd_disk *disk, const char *folder)
{
    const path_text path = path_of(disk, folder);
    ND_TRY(nd_disk_create_parents(path.text));
    return create_directory(path.text);
}

nd_status nd_disk_remove_folder(const nd_disk *disk, const char *folder)
{
    path_text path = path_of(disk, folder);
    if (rmdir(path.text)) {
        if (errno == ENOTEMPTY) return sync_directory(path.text);
        return errno == ENOENT ? nd_ok() : failure("remove the directory");
    }
    *strrchr(path.text, '/') = '\0';
    return sync_directory(path.text);
}

nd_status nd_disk_sync_folder(const nd_disk *disk, const char *folder)
{
    return sync_directory(path_of(disk, folder).text);
}

nd_status nd_disk_stat(const nd_disk *disk, const char *name, struct stat *out)
{
    if (!stat(path_of(disk, name).text, out)) return nd_ok();
    return errno == ENOENT ? nd_fail(ND_NOT_FOUND, "it is not there") : failure("look at it");
}

uint64_t nd_disk_free_bytes(const nd_disk *disk)
{
    struct statvfs facts;
    if (statvfs(disk->path, &facts) || !facts.f_blocks) return UINT64_MAX;
    return (uint64_t)facts.f_bavail * facts.f_frsize;
}

nd_status nd_disk_touch(const nd_disk *disk, const char *name)
{
    const int file = open(path_of(disk, name).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return failure("create a file");
    ND_TRY(nd_file_finish(file));
    return nd_disk_sync(disk);
}

/* ---- Files ---- */

nd_status nd_file_create(const nd_disk *disk, const char *name, int *file)
{
    /* Writing over an old one would keep its mode, or follow it if it were a link. */
    ND_TRY(nd_disk_remove(disk, name));
    *file = open(path_of(disk, name).text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return *file < 0 ? failure("create a file") : nd_ok();
}

nd_status nd_file_append(int file, const void *bytes, size_t length)
{
    for (const char *next = bytes; length > 0;) {
        const ssize_t written = write(file, next, length);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return failure("write");
        next += written;
        length -= (size_t)written;
    }
    return nd_ok();
}

nd_status nd_file_overwrite(int file, uint64_t offset, const void *bytes, size_t length)
{
    if (lseek(file, (off_t)offset, SEEK_SET) < 0) return failure("seek");
    return nd_file_append(file, bytes, length);
}

nd_status nd_file_finish(int file)
{
    const nd_status st = fsync(file) ? failure("flush to the disk") : nd_ok();
    return close(file) && !st.code ? failure("close the file") : st;
}

nd_status nd_file_open(const nd_disk *disk, const char *name, int *file)
{
    /* Without O_NONBLOCK a pipe of that name would hold up the start for ever. */
    *file = open(path_of(disk, name).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return *file < 0 ? failure("open it") : nd_ok();
}

nd_status nd_file_size(int file, uint64_t *out)
{
    struct stat facts;
    if (fstat(file, &facts)) return failure("find its size");
    if (!S_ISREG(facts.st_mode)) return nd_fail(ND_STORAGE_ERROR, "it is not a regular file");
    *out = (uint64_t)facts.st_size;
    return nd_ok();
}

nd_status nd_file_read(int file, void *dst, size_t capacity, size_t *length)
{
    ssize_t got;
    do
        got = read(file, dst, capacity);
    while (got < 0 && errno == EINTR);
    if (got < 0) return failure("read it");
    *length = (size_t)got;
    return nd_ok();
}

nd_status nd_file_read_at(int file, uint64_t offset, void *dst, size_t length)
{
    for (size_t done = 0; done < length;) {
        const ssize_t got = pread(file, (char *)dst + done, length - done, (off_t)(offset + done));
        if (got == 0) return nd_fail(ND_STORAGE_ERROR, "cannot read it: it has become shorter");
        if (got < 0 && errno != EINTR) return failure("read it");
        if (got > 0) done += (size_t)got;
    }
    return nd_ok();
}

void nd_file_close(int file)
{
    if (file >= 0) close(file);
}
