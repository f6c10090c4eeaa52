/* The folder of a model: the files that go with its weights, and a new folder that takes its place
 * only once it is whole. */
#pragma once

#include <limits.h>

#include "clients/cli/checkpoint/document.h"

/* Has room for any folder and name that the system accepts, and it refuses a longer path. */
typedef struct {
    char text[2 * PATH_MAX];
} nd_path;

nd_path nd_path_in(const char *folder, const char *name);
bool nd_is_folder(const char *path);
/* Through links too. False if either is missing. */
bool nd_same_file(const char *a, const char *b);

/* Sorts what a folder holds, but for hidden entries, into two lists of names. To companions go the
 * files to copy, by their paths inside the folder. To weights go the files of weights, in any
 * format, and the subfolders that hold such files. Links count as what they lead to. */
nd_status nd_folder_survey(const char *folder, cJSON *companions, cJSON *weights);

/* Start it at {0}, and end it with nd_folder_discard whatever has happened.
 * Messages do not name the folder. */
typedef struct {
    char target[PATH_MAX];
    char path[PATH_MAX + 8]; /* where its files are written; empty if there is no draft */
} nd_folder_draft;

/* Fails if path exists as anything but an empty folder. */
nd_status nd_folder_open(const char *path, nd_folder_draft *out);
/* Copies the file at that path inside the folder from. A signal makes it fail. */
nd_status nd_folder_copy(const nd_folder_draft *draft, const char *from, const char *name);
nd_status nd_folder_commit(nd_folder_draft *draft);
void nd_folder_discard(nd_folder_draft *draft);
