#include "server/state_dir.h"

#include <ctype.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/text.h"
#include "server/core/log.h"
#include "server/snapshots/disk.h"

/* The XDG specification has a variable that is empty or relative ignored. */
static const char *path_in(const char *variable)
{
    const char *path = getenv(variable);
    return path && path[0] == '/' ? path : NULL;
}

static nd_status append_state_home(nd_text *path)
{
    const char *state_home = path_in("XDG_STATE_HOME"), *home = path_in("HOME");
    const struct passwd *user = state_home || home ? NULL : getpwuid(geteuid());
    if (!state_home && !home && !user)
        return nd_fail(ND_UNAVAILABLE, "neither XDG_STATE_HOME nor HOME is set");
    if (state_home)
        nd_text_print(path, "%s", state_home);
    else
        nd_text_print(path, "%s/.local/state", home ? home : user->pw_dir);
    return nd_ok();
}

static void append_as_name(nd_text *path, const char *text)
{
    for (; *text; text++)
        nd_text_append(path, isalnum((unsigned char)*text) || *text == '.' ? text : "-", 1);
}

/* The address is the one that was bound, so that two spellings of it share their state. A socket's
 * whole path could be too long for a name, so a hash of it tells like names apart. */
static void append_address(nd_text *path, const nd_listener *listener)
{
    const char *host = strstr(listener->url, "//");
    if (!strncmp(listener->url, "http", strlen("http"))) {
        append_as_name(path, host + strlen("//"));
        return;
    }
    char resolved[PATH_MAX];
    const char *socket =
        listener->path && realpath(listener->path, resolved) ? resolved : listener->url;
    append_as_name(path, basename(socket));
    nd_text_print(path, "-%016" PRIx64, XXH3_64bits(socket, strlen(socket)));
}

/* Hosts often share their users' homes, and a host may run a daemon for each GPU. */
static nd_status open_default(const nd_listener *listener, nd_text *path, nd_snapshots **out)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    ND_TRY(append_state_home(path));
    nd_text_print(path, "/numd/");
    append_as_name(path, host);
    nd_text_print(path, "_");
    append_address(path, listener);
    ND_TRY(nd_text_status(path));

    nd_status st = nd_disk_create_parents(path->data);
    if (!st.code) st = nd_snapshots_open(path->data, out);
    nd_status_locate(&st, "%.200s", path->data);
    return st;
}

static void report(const char *directory, uint64_t interval)
{
    if (interval)
        nd_log("keeping state in %s, saved every %" PRIu64 " s and at a stop", directory, interval);
    else
        nd_log("keeping state in %s, saved only on request and at a stop", directory);
}

nd_status nd_state_dir_open(const nd_settings *settings, const nd_listener *listener,
                            nd_snapshots **out)
{
    const char *given = settings->state_dir;
    if (given ? !strcmp(given, "none") : nd_is_any_port(settings->listen)) {
        nd_log("keeping no state (%s), so all that clients hold is lost at a stop",
               given ? "--state-dir none" : "port 0 without --state-dir");
        return nd_ok();
    }
    nd_text path = {0};
    nd_status st = given ? nd_snapshots_open(given, out) : open_default(listener, &path, out);
    if (!st.code)
        report(given ? given : path.data, settings->snapshot_interval);
    else if (given)
        nd_status_locate(&st, "--state-dir %.200s", given);
    else
        st = nd_fail(st.code,
                     "there is nowhere to keep state: %.340s. Give --state-dir a directory, or "
                     "none to keep nothing",
                     st.message);
    nd_text_free(&path);
    return st;
}
