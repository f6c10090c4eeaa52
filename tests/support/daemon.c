#include "tests/support/daemon.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/environment.h"

enum { MAX_WORDS = 64 };

static pid_t spawn(const char *const *flags, int output)
{
    const char *words[MAX_WORDS + 1] = {0};
    size_t count = 0;

    char wrapper[512], *rest = NULL;
    const char *wanted = getenv("NUMD_TEST_WRAPPER");
    snprintf(wrapper, sizeof wrapper, "%s", wanted ? wanted : "");
    for (char *word = strtok_r(wrapper, " ", &rest); word && count < MAX_WORDS / 2;
         word = strtok_r(NULL, " ", &rest))
        words[count++] = word;

    const test_path program = test_program_path("numd");
    const char *const defaults[] = {program.text,   "--listen",    "127.0.0.1:0", "--backend",
                                    test_backend(), "--state-dir", "none"};
    for (size_t i = 0; i < ND_COUNT(defaults); i++)
        words[count++] = defaults[i];
    while (flags && *flags && count < MAX_WORDS)
        words[count++] = *flags++;

    const pid_t pid = fork();
    if (pid != 0) return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Most tests make small calls, and on a card they are there to test its kernels. */
    if (test_on_cuda()) setenv("NUMD_MAX_HOST_CALL", "0", 1);
    dup2(output, STDOUT_FILENO);
    execvp(words[0], (char *const *)words);
    _exit(127);
}

nd_status test_daemon_start(test_daemon *daemon, const char *const *flags)
{
    *daemon = (test_daemon){0};
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return nd_fail(ND_INTERNAL, "cannot make a pipe");
    daemon->pid = spawn(flags, ends[1]);
    close(ends[1]);

    FILE *output = fdopen(ends[0], "r");
    if (!output) return nd_no_host_memory();
    bool ready = false;
    for (char line[512]; !ready && fgets(line, sizeof line, output);)
        ready = sscanf(line, "numd listening on %159s", daemon->url) == 1;
    fclose(output);
    if (!ready) {
        int status = 0;
        waitpid(daemon->pid, &status, 0);
        return nd_fail(ND_UNAVAILABLE, "numd did not start (exit status %d)", WEXITSTATUS(status));
    }
    if (!strncmp(daemon->url, "http", 4))
        daemon->port = (int)strtol(strrchr(daemon->url, ':') + 1, NULL, 10);
    return nd_ok();
}

/* A wrapper may not pass signals on, so they go to the last of its line of first children. */
static pid_t innermost(pid_t pid)
{
    char text[64];
    snprintf(text, sizeof text, "/proc/%d/task/%d/children", (int)pid, (int)pid);
    FILE *file = fopen(text, "re");
    if (!file) return pid;
    const pid_t child = fgets(text, sizeof text, file) ? (pid_t)strtol(text, NULL, 10) : 0;
    fclose(file);
    return child > 0 ? innermost(child) : pid;
}

nd_status test_daemon_stop(test_daemon *daemon)
{
    if (daemon->pid <= 0) return nd_fail(ND_INTERNAL, "numd is not running");
    int status = 0;
    kill(innermost(daemon->pid), SIGTERM);
    waitpid(daemon->pid, &status, 0);
    daemon->pid = 0;
    if (WIFSIGNALED(status))
        return nd_fail(ND_INTERNAL, "numd died of signal %d", WTERMSIG(status));
    if (WEXITSTATUS(status))
        return nd_fail(ND_INTERNAL, "numd exited with %d", WEXITSTATUS(status));
    return nd_ok();
}

uint64_t test_daemon_memory(const test_daemon *daemon, const char *field)
{
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/status", (int)daemon->pid);
    FILE *file = fopen(line, "re");
    if (!file) return 0;
    uint64_t kibibytes = 0;
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field)) && line[strlen(field)] == ':')
            kibibytes = strtoull(line + strlen(field) + 1, NULL, 10);
    fclose(file);
    return kibibytes * ND_KIB;
}
