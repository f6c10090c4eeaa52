#include "clients/cli/progress.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/parse.h"

#define QUIET_SECONDS 0.5
#define FRAME_SECONDS 0.1
#define BAR_WIDTH 24

static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
static volatile sig_atomic_t caught;
static const char *_Atomic guarded;

static struct {
    bool terminal, active, drawn;
    double started, next_frame;
    struct sigaction before[ND_COUNT(signals)];
} bar;

static struct {
    bool active;
    uint64_t done, total;
} task;

static void catch_signal(int number)
{
    caught = number;
    if (!guarded) return;
    unlink(guarded);
    raise(number); /* This handler has been reset. */
}

static void begin(void)
{
    bar.active = true;
    bar.started = nd_now();
    bar.next_frame = bar.started + QUIET_SECONDS;
    const struct sigaction once = {.sa_handler = catch_signal, .sa_flags = SA_RESETHAND};
    for (size_t i = 0; i < ND_COUNT(signals); i++) {
        sigaction(signals[i], NULL, &bar.before[i]);
        if (bar.before[i].sa_handler != SIG_IGN) sigaction(signals[i], &once, NULL);
    }
}

static void draw_if_due(uint64_t done, uint64_t total)
{
    const double now = nd_now(), seconds = now - bar.started;
    if (!bar.terminal || now < bar.next_frame || total == 0) return;
    bar.next_frame = now + FRAME_SECONDS;
    const double part = (double)done / (double)total;
    char cells[BAR_WIDTH + 1] = {0};
    for (int i = 0; i < BAR_WIDTH; i++)
        cells[i] = i < part * BAR_WIDTH ? '#' : '-';
    fprintf(stderr, "\r[%s] %3.0f%% of %s, %s/s\033[K", cells, 100 * part, nd_size_show(total).text,
            nd_size_show((uint64_t)((double)done / seconds)).text);
    bar.drawn = true;
}

void nd_progress_erase(void)
{
    if (bar.drawn) fputs("\r\033[K", stderr);
    bar.drawn = false;
}

static int on_progress(void *context, uint64_t done, uint64_t total)
{
    (void)context;
    if (!bar.active) begin();
    if (task.active) {
        draw_if_due(task.done, task.total);
    } else if (done == total) {
        /* The daemon is computing, or the next transfer is about to start. */
        nd_progress_erase();
        bar.started = nd_now();
        bar.next_frame = bar.started + QUIET_SECONDS;
    } else {
        draw_if_due(done, total);
    }
    return caught;
}

void nd_progress_watch(numd_client *client)
{
    bar.terminal = isatty(STDERR_FILENO);
    numd_set_progress(client, on_progress, NULL);
}

void nd_progress_guard(const char *path)
{
    guarded = path;
    if (!bar.active) begin();
}

void nd_progress_end(void)
{
    guarded = NULL;
    if (!bar.active || task.active) return;
    bar.active = false;
    nd_progress_erase();
    for (size_t i = 0; i < ND_COUNT(signals); i++)
        sigaction(signals[i], &bar.before[i], NULL);
    if (caught) raise(caught);
}

void nd_progress_begin_task(uint64_t total)
{
    task.active = true;
    task.done = 0;
    task.total = total;
    begin();
}

nd_status nd_progress_advance(uint64_t bytes)
{
    task.done += bytes;
    draw_if_due(task.done, task.total);
    return caught ? nd_fail(ND_UNAVAILABLE, "interrupted") : nd_ok();
}

void nd_progress_end_task(void)
{
    task.active = false;
    nd_progress_end();
}

nd_status nd_outcome(numd_status status)
{
    nd_progress_end();
    if (!status) return nd_ok();
    if (status != NUMD_REFUSED) return nd_fail(ND_UNAVAILABLE, "%s", numd_error_message());
    return nd_fail(ND_BAD_REQUEST, "%s (%s)", numd_error_message(), numd_error_code());
}
