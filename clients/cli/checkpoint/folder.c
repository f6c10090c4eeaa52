#include "clients/cli/checkpoint/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <stdlib.h>
#include <unistd.h>

#include "clients/cli/checkpoint/kinds.h"
#include "clients/cli/checkpoint/layers.h"
#include "clients/cli/progress.h"

nd_path nd_path_in(const char *folder, const char *name)
{
    nd_path path;
    const bool closed = nd_name_matches(folder, "*/");
    snprintf(path.text, sizeof path.text, "%.*s%s%.*s", PATH_MAX, folder, closed ? "" : "/",
             PATH_MAX - 2, name);
    return path;
}

bool nd_is_folder(const char *path)
{
    struct stat about;
    return !stat(path, &about) && S_ISDIR(about.st_mode);
}

bool nd_same_file(const char *a, const char *b)
{
    struct stat left, right;
    return !stat(a, &left) && !stat(b, &right) && left.st_dev == right.st_dev &&
           left.st_ino == right.st_ino;
}

/* ---- What a folder holds ---- */

/* An adapter, and a numbered module of sentence-transformers, add to the model and go with it. */
static bool is_weights(const char *path)
{
    if (nd_name_matches(path, "adapter_model.*") || nd_name_matches(path, "[0-9]_*/*"))
        return false;
    const char *list = "*.safetensors *.index.json *model*.bin */weight.bin *.pt *.pth *.ckpt *.h5 "
                       "*.msgpack *.ot *.onnx *.onnx?data *.gguf *.tflite *.mlmodel";
    for (nd_word pattern; nd_next_word(&list, &pattern);)
        if (nd_name_matches(path, pattern.text)) return true;
    return false;
}

static nd_status append(cJSON *list, const char *name)
{
    return cJSON_AddItemToArray(list, cJSON_CreateString(name)) ? nd_ok() : nd_no_host_memory();
}

static int by_name(const FTSENT **left, const FTSENT **right)
{
    return strcmp((*left)->fts_name, (*right)->fts_name);
}

/* The entry of the surveyed folder itself that this one lies in. Its fts_number says that it holds
 * weights. */
static FTSENT *top_of(FTSENT *entry)
{
    while (entry->fts_level > 1)
        entry = entry->fts_parent;
    return entry;
}

/* Takes back the files of top that were listed before path turned out to be weights. */
static nd_status set_aside(FTSENT *top, const char *path, cJSON *companions, cJSON *weights)
{
    top->fts_number = 1;
    const size_t length = top->fts_namelen + 1;
    while (companions->child && !strncmp(companions->child->prev->valuestring, path, length))
        cJSON_Delete(cJSON_DetachItemViaPointer(companions, companions->child->prev));
    return append(weights, top->fts_name);
}

nd_status nd_folder_survey(const char *folder, cJSON *companions, cJSON *weights)
{
    nd_path root = nd_path_in(folder, ".");
    FTS *walk = fts_open((char *[]){root.text, NULL}, FTS_LOGICAL, by_name);
    if (!walk) return nd_system_failure();
    nd_status st = nd_ok();
    for (FTSENT *entry; !st.code && (entry = fts_read(walk));) {
        const int type = entry->fts_info;
        const char *path = entry->fts_level ? entry->fts_path + strlen(root.text) + 1 : ".";
        if (entry->fts_level && (entry->fts_name[0] == '.' || top_of(entry)->fts_number))
            fts_set(walk, entry, FTS_SKIP);
        else if (type != FTS_D && type != FTS_DP && is_weights(path))
            st = set_aside(top_of(entry), path, companions, weights);
        else if (type == FTS_F)
            st = append(companions, path);
        else if (type == FTS_SLNONE)
            st = nd_fail(ND_BAD_ARGUMENT, "%.200s is a link to nothing", path);
        else if (type == FTS_DNR || type == FTS_NS || type == FTS_ERR)
            st = nd_fail(ND_INTERNAL, "%.200s: %s", path, strerror(entry->fts_errno));
    }
    fts_close(walk);
    return st;
}

/* ---- The draft ---- */

static nd_status check_empty(const char *path)
{
    DIR *folder = opendir(path);
    if (!folder) return nd_system_failure();
    const struct dirent *entry;
    while ((entry = readdir(folder)) &&
           (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")))
        continue;
    const bool empty = !entry;
    closedir(folder);
    return empty ? nd_ok()
                 : nd_fail(ND_BAD_ARGUMENT, "this folder is not empty; give -o a new name");
}

/* A rename cannot replace a mount point, and would leave the user's shell in a deleted folder. */
static nd_status check_replaceable(const char *path, const struct stat *about)
{
    struct stat parent;
    ND_TRY(check_empty(path));
    if (stat(nd_path_in(path, "..").text, &parent)) return nd_system_failure();
    if (parent.st_dev == about->st_dev && !nd_same_file(path, ".")) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the working folder or a mount point cannot be replaced; give "
                                    "-o a new name inside it");
}

nd_status nd_folder_open(const char *path, nd_folder_draft *out)
{
    const mode_t mask = umask(0);
    umask(mask);
    struct stat old = {.st_mode = 0777 & ~mask};
    if (realpath(path, out->target)) {
        if (stat(out->target, &old)) return nd_system_failure();
        ND_TRY(check_replaceable(out->target, &old));
    } else if (errno != ENOENT || !lstat(path, &old)) {
        return nd_system_failure();
    } else {
        size_t length = strlen(path);
        while (length > 1 && path[length - 1] == '/')
            length--;
        snprintf(out->target, sizeof out->target, "%.*s", (int)length, path);
    }
    char draft[sizeof out->path];
    snprintf(draft, sizeof draft, "%s.XXXXXX", out->target);
    if (!mkdtemp(draft)) return nd_system_failure();
    memcpy(out->path, draft, sizeof draft);
    chmod(draft, old.st_mode & 07777); /* some file systems have none to set */
    return nd_ok();
}

static nd_status make_subfolders(const nd_folder_draft *draft, char *path)
{
    for (char *slash = path + strlen(draft->path); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path, 0777) && errno != EEXIST) return nd_system_failure();
        *slash = '/';
    }
    return nd_ok();
}

static nd_status copy_stream(FILE *from, const char *path)
{
    char piece[64 * ND_KIB];
    nd_draft copy;
    ND_TRY(nd_draft_open(path, &copy));
    nd_status st = nd_ok();
    while (!st.code && !feof(from)) {
        const size_t length = fread(piece, 1, sizeof piece, from);
        st = ferror(from) || fwrite(piece, 1, length, copy.file) < length ? nd_system_failure()
                                                                          : nd_progress_advance(0);
        if (ferror(from)) break;
    }
    if (!st.code) return nd_draft_commit(&copy);
    nd_draft_discard(&copy);
    return st;
}

nd_status nd_folder_copy(const nd_folder_draft *draft, const char *from, const char *name)
{
    nd_path to = nd_path_in(draft->path, name);
    ND_TRY(make_subfolders(draft, to.text));
    FILE *file = fopen(nd_path_in(from, name).text, "rbe");
    if (!file) return nd_system_failure();
    const nd_status st = copy_stream(file, to.text);
    fclose(file);
    return st;
}

/* The rename fails if the target has gained a file in the meantime, so it never loses one. */
nd_status nd_folder_commit(nd_folder_draft *draft)
{
    if (rename(draft->path, draft->target)) return nd_system_failure();
    draft->path[0] = '\0';
    const int parent = open(nd_path_in(draft->target, "..").text, O_RDONLY | O_CLOEXEC);
    if (parent >= 0) {
        fsync(parent);
        close(parent);
    }
    return nd_ok();
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about, (void)type, (void)place;
    remove(path);
    return 0;
}

void nd_folder_discard(nd_folder_draft *draft)
{
    enum { OPEN_FOLDERS = 8 };
    if (draft->path[0]) nftw(draft->path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}
