/* Every file operation that snapshots and runs make. A failure is storage_error, in the system's
 * words. */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/stat.h>

#include "common/status.h"

/* A directory that is this process's alone. */
typedef struct {
    char path[PATH_MAX - 2 * NAME_MAX];
    int descriptor; /* holds the lock */
    pthread_mutex_t renewal;
    sem_t openings; /* how many more saves may have a file open */
} nd_disk;

/* Creates the directory if it is missing, but not its parent. Call nd_disk_close whatever the
 * outcome. */
nd_status nd_disk_open(nd_disk *disk, const char *path);
void nd_disk_close(nd_disk *disk);
/* If the directory has been removed, makes it again, parents and all, locks it and sets *renewed.
 */
nd_status nd_disk_renew(nd_disk *disk, bool *renewed);
/* Creates those directories above path that are missing. */
nd_status nd_disk_create_parents(const char *path);

/* A save brackets its use of files with these, so that the descriptors set aside for saves suffice.
 * nd_disk_allow says how many those are. */
void nd_disk_allow(nd_disk *disk, unsigned saves);
void nd_disk_enter(nd_disk *disk);
void nd_disk_leave(nd_disk *disk);

/* The names of files and folders start from the directory, which is itself the folder ".". */

/* Calls visit with the name of each entry, until it fails. */
nd_status nd_disk_list(const nd_disk *disk, const char *folder,
                       nd_status (*visit)(void *context, const char *name), void *context);
/* Neither of these is durable before nd_disk_sync. A file that is not there counts as removed. */
nd_status nd_disk_rename(const nd_disk *disk, const char *from, const char *to);
nd_status nd_disk_remove(const nd_disk *disk, const char *name);
nd_status nd_disk_sync(const nd_disk *disk);
/* Both are durable. The first also makes the folders above it, and the second leaves a folder that
 * is not empty. */
nd_status nd_disk_make_folder(const nd_disk *disk, const char *folder);
nd_status nd_disk_remove_folder(const nd_disk *disk, const char *folder);
nd_status nd_disk_sync_folder(const nd_disk *disk, const char *folder);
/* Gives not_found if there is nothing of that name. */
nd_status nd_disk_stat(const nd_disk *disk, const char *name, struct stat *out);
/* The bytes that can still be written, or UINT64_MAX if the file system does not say. */
uint64_t nd_disk_free_bytes(const nd_disk *disk);
/* Sees to it, durably, that there is a file of that name. */
nd_status nd_disk_touch(const nd_disk *disk, const char *name);

/* Creates an empty file that only its owner can read, in place of any of that name. The caller ends
 * *file with nd_file_finish or nd_file_close. */
nd_status nd_file_create(const nd_disk *disk, const char *name, int *file);
nd_status nd_file_append(int file, const void *bytes, size_t length);
nd_status nd_file_overwrite(int file, uint64_t offset, const void *bytes, size_t length);
/* Makes the contents durable. Closes the file whatever the outcome. */
nd_status nd_file_finish(int file);

/* Opens a file for reading. The caller ends *file with nd_file_close. */
nd_status nd_file_open(const nd_disk *disk, const char *name, int *file);
/* Refuses what is not a regular file. */
nd_status nd_file_size(int file, uint64_t *out);
/* *length is 0 only at the end. */
nd_status nd_file_read(int file, void *dst, size_t capacity, size_t *length);
/* Reads all of the range, from any number of threads. */
nd_status nd_file_read_at(int file, uint64_t offset, void *dst, size_t length);
/* Accepts -1. */
void nd_file_close(int file);
