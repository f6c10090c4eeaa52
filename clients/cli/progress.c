#include "clients/cli/progress.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/parse.h"

#define QUIET_SECONDS 0.5
#define FRAME_SECONDS 0.1
#define BAR_WIDTH 24

static const int signals[] = {SIGINT, SIGTERM};
static volatile sig_atomic_t caught;

static struct {
    bool terminal, active, drawn;
    double started, next_frame;
    struct sigaction before[ND_COUNT(signals)];
} bar;

static void catch_signal(int number)
{
    caught = number;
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

static void draw(uint64_t done, uint64_t total, double seconds)
{
    const double part = (double)done / (double)total;
    char cells[BAR_WIDTH + 1] = {0};
    for (int i = 0; i < BAR_WIDTH; i++)
        cells[i] = i < part * BAR_WIDTH ? '#' : '-';
    fprintf(stderr, "\r[%s] %3.0f%% of %s, %s/s\033[K", cells, 100 * part, nd_size_show(total).text,
            nd_size_show((uint64_t)((double)done / seconds)).text);
    bar.drawn = true;
}

static void erase(void)
{
    if (bar.drawn) fputs("\r\033[K", stderr);
    bar.drawn = false;
}

static int on_progress(void *context, uint64_t done, uint64_t total)
{
    (void)context;
    if (!bar.active) begin();
    const double now = nd_now();
    if (done == total) {
        /* The daemon is computing, or the next transfer is about to start. */
        erase();
        bar.started = now;
        bar.next_frame = now + QUIET_SECONDS;
    } else if (bar.terminal && now >= bar.next_frame) {
        draw(done, total, now - bar.started);
        bar.next_frame = now + FRAME_SECONDS;
    }
    return caught;
}

void nd_progress_watch(numd_client *client)
{
    bar.terminal = isatty(STDERR_FILENO);
    numd_set_progress(client, on_progress, NULL);
}

void nd_progress_end(void)
{
    if (!bar.active) return;
    bar.active = false;
    erase();
    for (size_t i = 0; i < ND_COUNT(signals); i++)
        sigaction(signals[i], &bar.before[i], NULL);
    if (caught) raise(caught);
}
