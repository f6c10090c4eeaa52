#include "server/core/log.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/clock.h"
#include "server/core/thread.h"

#define BACKLOG_BYTES (256 * ND_KIB)
#define FLUSH_SECONDS 1.0

static struct {
    pthread_mutex_t lock; /* guards the rest, and is never held across a write */
    pthread_cond_t changed;
    bool has_writer, writing;
    char backlog[BACKLOG_BYTES]; /* whole lines */
    size_t length;
    _Atomic uint64_t dropped;
    uint64_t reported; /* of those, in the log itself */
} state = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

/* A line goes in one call, so that it does not mingle with those of other processes. */
static void write_line(const char *line, size_t length)
{
    while (length > 0) {
        const ssize_t written = writev(STDERR_FILENO, &(struct iovec){(char *)line, length}, 1);
        if (written > 0) {
            line += written;
            length -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            state.dropped++;
            return;
        }
    }
}

static void write_lines(const char *lines, size_t length)
{
    for (const char *end = lines + length, *next; lines < end; lines = next) {
        next = (const char *)memchr(lines, '\n', (size_t)(end - lines)) + 1;
        write_line(lines, (size_t)(next - lines));
    }
}

static void report_dropped(void)
{
    const uint64_t dropped = state.dropped;
    if (dropped == state.reported) return;
    char line[96];
    write_line(line, (size_t)snprintf(line, sizeof line,
                                      "numd: %" PRIu64 " lines were dropped from this log\n",
                                      dropped - state.reported));
    state.reported = dropped;
}

static void *run_writer(void *context)
{
    (void)context;
    static char batch[BACKLOG_BYTES];
    pthread_mutex_lock(&state.lock);
    for (;;) {
        while (state.length == 0)
            pthread_cond_wait(&state.changed, &state.lock);
        const size_t length = state.length;
        memcpy(batch, state.backlog, length);
        state.length = 0;
        state.writing = true;
        pthread_mutex_unlock(&state.lock);
        write_lines(batch, length);
        report_dropped();
        pthread_mutex_lock(&state.lock);
        state.writing = false;
        pthread_cond_broadcast(&state.changed);
    }
    return NULL;
}

nd_status nd_log_start(void)
{
    /* It is never joined, since it may be stuck in a write when the process ends. */
    pthread_t writer;
    ND_TRY(nd_thread_start(&writer, run_writer, NULL));
    pthread_detach(writer);
    state.has_writer = true;
    return nd_ok();
}

void nd_log(const char *format, ...)
{
    char line[PIPE_BUF] = "numd: ";
    size_t length = strlen(line);
    va_list values;
    va_start(values, format);
    vsnprintf(line + length, sizeof line - length, format, values);
    va_end(values);
    length = strlen(line);
    line[length++] = '\n';
    if (!state.has_writer) {
        write_line(line, length);
        return;
    }

    pthread_mutex_lock(&state.lock);
    if (length <= BACKLOG_BYTES - state.length) {
        memcpy(state.backlog + state.length, line, length);
        state.length += length;
        pthread_cond_broadcast(&state.changed);
    } else {
        state.dropped++;
    }
    pthread_mutex_unlock(&state.lock);
}

nd_status nd_logged(nd_status st)
{
    if (st.code) nd_log("%s", st.message);
    return st;
}

void nd_log_flush(void)
{
    const struct timespec deadline = nd_deadline(nd_now() + FLUSH_SECONDS);
    pthread_mutex_lock(&state.lock);
    for (bool late = false; (state.length > 0 || state.writing) && !late;)
        late = pthread_cond_clockwait(&state.changed, &state.lock, CLOCK_MONOTONIC, &deadline);
    pthread_mutex_unlock(&state.lock);
}

uint64_t nd_log_dropped(void)
{
    return state.dropped;
}
