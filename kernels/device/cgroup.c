/* /proc/self/cgroup names the process's group in each hierarchy, and /proc/self/mountinfo says
 * where a hierarchy's folders are. A container often has only its own part of them mounted. */
#include "kernels/device/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"

/* A line of /proc/self/cgroup. */
typedef struct {
    const char *controllers; /* such as "cpu,cpuacct"; empty in version 2 */
    const char *path;
} membership;

/* A line of /proc/self/mountinfo. */
typedef struct {
    char *top; /* the path of the group that is mounted */
    char *point;
    const char *type, *options;
} mount;

static FILE *open_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    const int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Gives a word of a file, counting from 0, as a positive number. The words for no limit are "max"
 * and "-1", and they give 0, as a missing file does. */
static uint64_t read_number(const char *folder, const char *name, int word)
{
    FILE *file = open_in(folder, name);
    if (!file) return 0;
    char words[2][32];
    int64_t number = 0;
    if (fscanf(file, "%31s %31s", words[0], words[1]) > word)
        nd_parse_integer(words[word], &number);
    fclose(file);
    return (uint64_t)ND_MAX(number, 0);
}

static void apply_group(const char *folder, bool version_2, nd_cgroup_limits *limits)
{
    const uint64_t memory =
        read_number(folder, version_2 ? "memory.max" : "memory.limit_in_bytes", 0);
    if (memory) limits->memory = ND_MIN(limits->memory, memory);

    const uint64_t quota = read_number(folder, version_2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    if (!quota) return;
    const uint64_t period =
        version_2 ? read_number(folder, "cpu.max", 1) : read_number(folder, "cpu.cfs_period_us", 0);
    if (period) limits->cores = ND_MIN(limits->cores, (quota + period - 1) / period);
}

/* mountinfo writes a space or a backslash in a path as a backslash and three octal digits. */
static void unescape(char *path)
{
    for (; (path = strchr(path, '\\')) && strspn(path + 1, "01234567") >= 3; path++) {
        *path = (char)((path[1] - '0') << 6 | (path[2] - '0') << 3 | (path[3] - '0'));
        memmove(path + 1, path + 4, strlen(path + 4) + 1);
    }
}

/* The line is "id parent device top point options [tag]... - type source options". */
static bool parse_mount(char *line, mount *out)
{
    char *tail = strstr(line, " - ");
    if (!tail) return false;
    tail += strlen(" - ");
    out->type = strsep(&tail, " ");
    strsep(&tail, " ");
    out->options = strsep(&tail, "\n");
    for (int field = 0; field < 4; field++)
        out->top = strsep(&line, " ");
    out->point = strsep(&line, " ");
    if (!out->options || !out->point) return false;
    unescape(out->top);
    unescape(out->point);
    return true;
}

static bool lists(const char *list, const char *item)
{
    const size_t length = strlen(item);
    for (const char *at = list; (at = strstr(at, item)); at++)
        if ((at == list || at[-1] == ',') && (!at[length] || at[length] == ',')) return true;
    return false;
}

static bool shows_limits_of(const mount *mounted, const membership *own)
{
    if (!*own->controllers) return !strcmp(mounted->type, "cgroup2");
    if (strcmp(mounted->type, "cgroup")) return false;
    return (lists(own->controllers, "memory") && lists(mounted->options, "memory")) ||
           (lists(own->controllers, "cpu") && lists(mounted->options, "cpu"));
}

/* Gives the part of path that lies below top, or NULL if path is elsewhere. A group outside the
 * process's cgroup namespace has a path that starts with "/..". */
static const char *below(const char *top, const char *path)
{
    const size_t length = strcmp(top, "/") ? strlen(top) : 0;
    if (strncmp(path, top, length)) return NULL;
    const char *rest = path + length;
    if (!strcmp(rest, "/..") || !strncmp(rest, "/../", 4)) return NULL;
    return !strcmp(rest, "/") ? "" : !*rest || *rest == '/' ? rest : NULL;
}

/* Applies the process's own group, and then each ancestor up to the one that is mounted. */
static void apply_mount(const char *root, const mount *mounted, const membership *own,
                        nd_cgroup_limits *limits)
{
    const char *rest = below(mounted->top, own->path);
    char folder[PATH_MAX];
    if (!rest ||
        snprintf(folder, sizeof folder, "%s%s%s", root, mounted->point, rest) >= (int)sizeof folder)
        return;
    char *const start_of_rest = folder + strlen(root) + strlen(mounted->point);
    for (char *end = strchr(folder, '\0'); end; end = strrchr(start_of_rest, '/')) {
        *end = '\0';
        apply_group(folder, !*own->controllers, limits);
    }
}

nd_cgroup_limits nd_cgroup_read(const char *root)
{
    nd_cgroup_limits limits = {UINT64_MAX, UINT64_MAX};
    FILE *groups = open_in(root, "proc/self/cgroup");
    FILE *mounts = open_in(root, "proc/self/mountinfo");
    char mount_line[2 * PATH_MAX], group_line[2 * PATH_MAX];
    while (groups && mounts && fgets(mount_line, sizeof mount_line, mounts)) {
        mount mounted;
        if (!parse_mount(mount_line, &mounted) || !strstr(mounted.type, "cgroup")) continue;
        if (fseek(groups, 0, SEEK_SET)) break;
        while (fgets(group_line, sizeof group_line, groups)) {
            char *fields = group_line; /* The line is "id:controllers:path". */
            strsep(&fields, ":");
            membership own = {.controllers = strsep(&fields, ":")};
            own.path = strsep(&fields, "\n");
            if (own.path && shows_limits_of(&mounted, &own))
                apply_mount(root, &mounted, &own, &limits);
        }
    }
    if (groups) fclose(groups);
    if (mounts) fclose(mounts);
    return limits;
}
