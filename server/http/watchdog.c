#include "server/http/watchdog.h"

#include <linux/sockios.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/clock.h"
#include "server/core/names.h"
#include "server/core/thread.h"

#define CHECK_SECONDS 0.125
#define IDLE_SECONDS 60
#define CATCH_UP_MICROSECONDS 2000
/* A transfer is judged this many times a window, each time over the whole window before. */
#define SAMPLES 8
/* Replies are counted a piece at a time, so a reader may be this far ahead of its count. */
#define READER_SLACK (256 * ND_KIB)

struct nd_watch {
    nd_watchdog *watchdog;
    int socket;
    _Atomic uint64_t moved; /* in this phase */

    /* The watchdog's lock guards these. Only the connection's thread changes the first two, so it
     * reads them freely. */
    char client[ND_MAX_LABEL + 1]; /* empty while it is anonymous */
    bool extra;                    /* beyond its client's share */
    bool cut;
    LIST_ENTRY(nd_watch) link;

    /* Each request changes the rest several times. So once the connection is a client's, and can no
     * longer be evicted, this lock guards them in place of the watchdog's. */
    pthread_mutex_t lock;
    nd_phase phase;
    double since, sampled_at;
    int64_t samples[SAMPLES]; /* a ring of the latest counts */
    uint64_t sample_count;
};

struct nd_watchdog {
    const nd_limits *limits;
    nd_ticker ticker;
    pthread_mutex_t lock; /* guards the rest */
    LIST_HEAD(, nd_watch) watches;
    size_t open, dying; /* those not yet cut, and those that have been */
    atomic_size_t busy;
};

static bool is_busy(nd_phase phase)
{
    return phase == ND_RECEIVING || phase == ND_WORKING || phase == ND_SENDING;
}

/* ---- With the lock held ---- */

/* The connection's own thread notices, and cleans up as if the peer had left. */
static void cut(nd_watch *watch)
{
    /* Without a reset, the kernel would go on holding what a stalled reader has not taken. */
    if (watch->phase == ND_SENDING)
        setsockopt(watch->socket, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
    shutdown(watch->socket, SHUT_RDWR);
    watch->cut = true;
    watch->watchdog->open--;
    watch->watchdog->dying++;
}

/* A socket holds megabytes, which say nothing of its reader's pace. */
static int64_t delivered(const nd_watch *watch)
{
    int queued = 0;
    if (watch->phase == ND_SENDING) ioctl(watch->socket, SIOCOUTQ, &queued);
    return (int64_t)watch->moved - queued;
}

static bool transfer_is_too_slow(nd_watch *watch, const nd_limits *limits, double now)
{
    /* The first count is taken too: the socket may still hold the end of an earlier reply. */
    const double spacing = watch->sample_count ? (double)limits->rate_window / SAMPLES : 0;
    if (now - watch->sampled_at < spacing) return false;
    int64_t *sample = &watch->samples[watch->sample_count++ % SAMPLES];
    const int64_t window_ago = *sample;
    *sample = delivered(watch);
    watch->sampled_at = now;

    const double slack = watch->phase == ND_SENDING ? READER_SLACK : 0;
    const double due = (double)limits->min_rate * (double)limits->rate_window - slack;
    return watch->sample_count > SAMPLES && (double)(*sample - window_ago) < ND_MAX(due, 1);
}

static bool is_too_slow(nd_watch *watch, const nd_limits *limits, double now)
{
    const double waited = now - watch->since;
    switch (watch->phase) {
    case ND_AWAITING_HEADERS: return waited > (double)limits->header_timeout;
    case ND_IDLE:
    case ND_CLOSING: return waited > IDLE_SECONDS;
    case ND_RECEIVING:
    case ND_SENDING: return transfer_is_too_slow(watch, limits, now);
    default: return false;
    }
}

static void evict_anonymous(nd_watchdog *watchdog)
{
    nd_watch *oldest = NULL, *watch;
    LIST_FOREACH (watch, &watchdog->watches, link)
        if (!watch->client[0] && !watch->cut && watch->phase != ND_WORKING &&
            (!oldest || watch->since <= oldest->since))
            oldest = watch;
    if (oldest) cut(oldest);
}

static nd_status reassign(nd_watch *watch, const char *client, size_t most_extra)
{
    const nd_limits *limits = watch->watchdog->limits;
    size_t all = 0, all_kept = 0, kept = 0, extra = 0;
    watch->client[0] = '\0';
    const nd_watch *other;
    LIST_FOREACH (other, &watch->watchdog->watches, link) {
        all += other->client[0] != '\0';
        all_kept += other->client[0] && !other->extra;
        if (!strcmp(other->client, client)) *(other->extra ? &extra : &kept) += 1;
    }
    if (all >= limits->max_connections)
        return nd_fail(ND_BUSY, "%zu other connections are open (--max-connections)", all);
    if (extra >= most_extra)
        return nd_fail(ND_BUSY, "this client has %zu connections open (--max-client-connections)",
                       kept + extra);
    snprintf(watch->client, sizeof watch->client, "%s", client);
    watch->extra = kept >= limits->max_client_connections || all_kept >= limits->kept_connections;
    return nd_ok();
}

/* ---- The watchdog ---- */

static void cut_slow_connections(void *context)
{
    nd_watchdog *watchdog = context;
    nd_watch *watch;
    pthread_mutex_lock(&watchdog->lock);
    const double now = nd_now();
    LIST_FOREACH (watch, &watchdog->watches, link) {
        pthread_mutex_lock(&watch->lock);
        if (!watch->cut && is_too_slow(watch, watchdog->limits, now)) cut(watch);
        pthread_mutex_unlock(&watch->lock);
    }
    pthread_mutex_unlock(&watchdog->lock);
}

nd_status nd_watchdog_start(const nd_limits *limits, nd_watchdog **out)
{
    nd_watchdog *watchdog = malloc(sizeof *watchdog);
    if (!watchdog) return nd_no_host_memory();
    *watchdog = (nd_watchdog){.limits = limits, .lock = PTHREAD_MUTEX_INITIALIZER};
    *out = watchdog;
    return nd_ticker_start(&watchdog->ticker, CHECK_SECONDS, cut_slow_connections, watchdog);
}

void nd_watchdog_stop(nd_watchdog *watchdog)
{
    if (!watchdog) return;
    nd_ticker_stop(&watchdog->ticker);
    pthread_mutex_destroy(&watchdog->lock);
    free(watchdog);
}

size_t nd_watchdog_count(nd_watchdog *watchdog)
{
    pthread_mutex_lock(&watchdog->lock);
    const size_t open = watchdog->open;
    pthread_mutex_unlock(&watchdog->lock);
    return open;
}

bool nd_watchdog_is_crowded(nd_watchdog *watchdog)
{
    return nd_watchdog_count(watchdog) > watchdog->limits->kept_connections;
}

size_t nd_watchdog_count_busy(const nd_watchdog *watchdog)
{
    return watchdog->busy;
}

/* ---- One connection ---- */

nd_watch *nd_watch_begin(nd_watchdog *watchdog, int socket)
{
    nd_watch *watch = malloc(sizeof *watch);
    if (!watch) {
        shutdown(socket, SHUT_RDWR);
        return NULL;
    }
    *watch = (nd_watch){.watchdog = watchdog,
                        .socket = socket,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .phase = ND_AWAITING_HEADERS,
                        .since = nd_now()};
    pthread_mutex_lock(&watchdog->lock);
    if (++watchdog->open > watchdog->limits->max_connections + watchdog->limits->spare_connections)
        evict_anonymous(watchdog);
    LIST_INSERT_HEAD(&watchdog->watches, watch, link);
    const bool outruns = watchdog->dying > watchdog->limits->dying_connections / 2;
    pthread_mutex_unlock(&watchdog->lock);
    /* libmicrohttpd counts a cut connection until its thread has ended, and at its limit it turns
     * away everyone. So in a flood the accepting thread lets those threads catch up. */
    if (outruns) usleep(CATCH_UP_MICROSECONDS);
    return watch;
}

void nd_watch_end(nd_watch *watch)
{
    if (!watch) return;
    nd_watchdog *watchdog = watch->watchdog;
    pthread_mutex_lock(&watchdog->lock);
    LIST_REMOVE(watch, link);
    watchdog->open -= !watch->cut;
    watchdog->dying -= watch->cut;
    watchdog->busy -= is_busy(watch->phase);
    pthread_mutex_unlock(&watchdog->lock);
    pthread_mutex_destroy(&watch->lock);
    free(watch);
}

void nd_watch_enter(nd_watch *watch, nd_phase phase)
{
    const double now = nd_now();
    const bool stays_claimed = watch->client[0] && phase != ND_CLOSING;
    pthread_mutex_t *lock = stays_claimed ? &watch->lock : &watch->watchdog->lock;
    pthread_mutex_lock(lock);
    /* A new connection's time for headers has been running since it was accepted. */
    if (phase != watch->phase) watch->since = now;
    if (is_busy(phase) && !is_busy(watch->phase)) watch->watchdog->busy++;
    if (!is_busy(phase) && is_busy(watch->phase)) watch->watchdog->busy--;
    watch->phase = phase;
    watch->moved = 0;
    watch->sample_count = 0;
    if (phase == ND_CLOSING) watch->client[0] = '\0';
    pthread_mutex_unlock(lock);
}

_Atomic uint64_t *nd_watch_meter(nd_watch *watch)
{
    return &watch->moved;
}

nd_status nd_watch_claim(nd_watch *watch, const char *client, size_t most_extra, bool *keep)
{
    nd_status st = nd_ok();
    if (strcmp(watch->client, client)) {
        pthread_mutex_lock(&watch->watchdog->lock);
        st = reassign(watch, client, most_extra);
        pthread_mutex_unlock(&watch->watchdog->lock);
    }
    *keep = !st.code && !watch->extra;
    return st;
}
