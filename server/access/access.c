#include "server/access/access.h"

#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/access/files.h"
#include "server/core/log.h"
#include "server/core/thread.h"

struct nd_access {
    const char *path;
    pthread_t rereader;
    bool rereading;
    atomic_bool closing, has_tokens;
    pthread_rwlock_t lock; /* guards config */
    nd_config config;
};

static nd_status load(nd_access *access)
{
    nd_text text = {0};
    nd_config config = {0};
    nd_status st = nd_read_small_file(access->path, &text);
    if (!st.code) st = nd_config_parse(text.data, text.length, &config);
    if (!st.code && access->has_tokens && !config.token_count)
        st = nd_fail(ND_BAD_ARGUMENT, "it has no tokens, which would let everyone in");
    if (!st.code) {
        pthread_rwlock_wrlock(&access->lock);
        const nd_config old = access->config;
        access->config = config;
        access->has_tokens = config.token_count > 0;
        pthread_rwlock_unlock(&access->lock);
        config = old;
    }
    nd_config_free(&config);
    nd_text_free(&text);
    nd_status_locate(&st, "--config %s", access->path);
    return st;
}

/* ---- SIGHUP ---- */

static sem_t hung_up;

static void note_hangup(int signal_number)
{
    (void)signal_number;
    sem_post(&hung_up);
}

static void *reread(void *context)
{
    nd_access *access = context;
    for (;;) {
        if (sem_wait(&hung_up)) continue;
        if (access->closing) return NULL;
        const nd_status st = access->path ? load(access) : nd_ok();
        if (!access->path)
            nd_log("SIGHUP does nothing without --config");
        else if (st.code)
            nd_log("the old config stays in force: %s", st.message);
        else
            nd_log("reread %s", access->path);
    }
}

static nd_status start_rereading(nd_access *access)
{
    sem_init(&hung_up, 0, 0);
    sigaction(SIGHUP, &(struct sigaction){.sa_handler = note_hangup, .sa_flags = SA_RESTART}, NULL);
    ND_TRY(nd_thread_start(&access->rereader, reread, access));
    access->rereading = true;
    return nd_ok();
}

nd_status nd_access_open(const char *path, nd_access **out)
{
    nd_access *access = malloc(sizeof *access);
    if (!access) return nd_no_host_memory();
    /* The lock prefers writers, or a flood of requests could keep a token from being revoked. */
    *access = (nd_access){.path = path, .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    nd_status st = path ? load(access) : nd_ok();
    if (!st.code) st = start_rereading(access);
    if (st.code)
        nd_access_close(access);
    else
        *out = access;
    return st;
}

void nd_access_close(nd_access *access)
{
    if (!access) return;
    access->closing = true;
    if (access->rereading) {
        sem_post(&hung_up);
        pthread_join(access->rereader, NULL);
    }
    nd_config_free(&access->config);
    pthread_rwlock_destroy(&access->lock);
    free(access);
}

/* ---- Callers ---- */

bool nd_access_has_tokens(nd_access *access)
{
    return access->has_tokens;
}

static nd_terms terms_of(const nd_config *config, const char *name)
{
    const nd_caller *known = nd_config_named(config, name);
    return known ? known->terms : ND_USUAL_TERMS;
}

static nd_status identify_by_name(const nd_config *config, const char *name, nd_caller *out)
{
    ND_TRY(nd_check_label(name, "client"));
    *out = (nd_caller){.role = ND_ADMIN, .terms = terms_of(config, name)};
    snprintf(out->name, sizeof out->name, "%s", name);
    return nd_ok();
}

static nd_status identify_by_token(const nd_config *config, const char *token, const char *name,
                                   nd_caller *out)
{
    if (!token) return nd_fail(ND_UNAUTHORIZED, "this daemon needs Authorization: Bearer TOKEN");
    const nd_caller *bearer = nd_config_bearer(config, token);
    if (!bearer) return nd_fail(ND_UNAUTHORIZED, "the token is not one that this daemon accepts");
    if (name && strcmp(name, bearer->name))
        return nd_fail(ND_FORBIDDEN,
                       "the token is that of the client \"%s\", but X-Numd-Client names another",
                       bearer->name);
    *out = *bearer;
    return nd_ok();
}

nd_status nd_access_identify(nd_access *access, const char *token, const char *name, nd_caller *out)
{
    pthread_rwlock_rdlock(&access->lock);
    const nd_config *config = &access->config;
    const nd_status st = config->token_count
                             ? identify_by_token(config, token, name, out)
                             : identify_by_name(config, name ? name : "default", out);
    pthread_rwlock_unlock(&access->lock);
    return st;
}

nd_terms nd_access_terms(nd_access *access, const char *name)
{
    pthread_rwlock_rdlock(&access->lock);
    const nd_terms terms = terms_of(&access->config, name);
    pthread_rwlock_unlock(&access->lock);
    return terms;
}
