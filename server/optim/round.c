#include "server/optim/round.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/optim/step.h"

struct nd_round {
    nd_client *client;
    nd_optimizer *optimizer;
    double timeout, deadline;
    int size, present;
    nd_worker *workers[]; /* by number; NULL for those yet to come */
};

static int number_of(const nd_worker *worker)
{
    return (int)worker->arguments->options[ND_WORKER].integer;
}

static nd_status check_number(const nd_optimizer *optimizer, const nd_scalar *worker)
{
    const int workers = nd_definition_workers(&optimizer->definition);
    if (worker->given && worker->integer < workers) return nd_ok();
    return nd_fail(
        ND_BAD_ARGUMENT,
        "the optimizer is defined with workers = %d, so worker must be given, from 0 to %d",
        workers, workers - 1);
}

/* ---- Leaving ---- */

static void drop_gradients(const nd_round *round, nd_worker *worker)
{
    for (size_t i = 0; worker->gradients && i < round->optimizer->definition.member_count; i++)
        nd_block_drop(worker->gradients[i].block);
    free(worker->gradients);
    nd_charge_refund(&worker->host);
    worker->gradients = NULL;
}

/* The worker may be gone on return. */
static void dismiss(nd_round *round, nd_worker *worker, const nd_status *outcome)
{
    drop_gradients(round, worker);
    round->workers[number_of(worker)] = NULL;
    round->present--;
    nd_step_arguments_close(worker->arguments);
    nd_jobs_conclude(&round->client->jobs, &worker->deferral, outcome);
}

static void end(nd_round *round, const nd_status *outcome)
{
    /* Before any is answered, so that its next request finds all the memory free. */
    for (int i = 0; i < round->size; i++)
        if (round->workers[i]) drop_gradients(round, round->workers[i]);
    for (int i = 0; i < round->size; i++) {
        nd_worker *worker = round->workers[i];
        if (!worker) continue;
        if (!outcome->code) worker->collect(worker->deferral.work, round->optimizer);
        dismiss(round, worker, outcome);
    }
    round->optimizer->round = NULL;
    free(round);
}

static nd_status note_missing(const nd_round *round)
{
    uint8_t missing[ND_MAX_WORKERS / 8] = {0};
    int first = 0;
    for (int i = round->size - 1; i >= 0; i--) {
        if (round->workers[i]) continue;
        missing[i / 8] |= 1u << i % 8;
        first = i;
    }
    for (int i = 0; i < round->size; i++)
        if (round->workers[i]) memcpy(round->workers[i]->missing, missing, sizeof missing);
    return nd_fail(ND_WORKERS_MISSING,
                   "step %" PRId64 " waited %g s for %d of its %d workers, starting with worker "
                   "%d; nothing was changed, and every worker must send it again",
                   round->optimizer->last.number + 1, round->timeout, round->size - round->present,
                   round->size, first);
}

static void interrupt(nd_deferral *deferral, const nd_status *reason)
{
    nd_round *round = ((nd_worker *)deferral)->round;
    const nd_status outcome = reason ? *reason : note_missing(round);
    end(round, &outcome);
}

void nd_worker_print_missing(const nd_worker *worker, nd_text *out)
{
    nd_text_print(out, "[");
    for (int i = 0, printed = 0; i < ND_MAX_WORKERS; i++)
        if (worker->missing[i / 8] >> i % 8 & 1)
            nd_text_print(out, "%s%d", printed++ ? ", " : "", i);
    nd_text_print(out, "]");
}

void nd_round_print_waiting(const nd_round *round, nd_text *out)
{
    nd_text_print(out, "[");
    for (int i = 0, printed = 0; round && i < round->size; i++)
        if (round->workers[i]) nd_text_print(out, "%s%d", printed++ ? ", " : "", i);
    nd_text_print(out, "]");
}

nd_status nd_round_withdraw(nd_optimizer *optimizer, const nd_scalar *worker)
{
    ND_TRY(check_number(optimizer, worker));
    nd_round *round = optimizer->round;
    if (!round || !round->workers[worker->integer]) return nd_ok();
    const nd_status withdrawn =
        nd_fail(ND_CONFLICT, "worker %" PRId64 " has withdrawn this step", worker->integer);
    dismiss(round, round->workers[worker->integer], &withdrawn);
    if (round->present == 0) end(round, &withdrawn);
    return nd_ok();
}

void nd_round_abandon(nd_optimizer *optimizer, nd_code code, const char *what)
{
    if (!optimizer->round) return;
    const nd_status outcome =
        nd_fail(code, "the optimizer \"%s\" was %s while step %" PRId64 " waited for its workers",
                optimizer->resource.name, what, optimizer->last.number + 1);
    end(optimizer->round, &outcome);
}

/* Gradients and a step's groups go by position. b has all of a's parameters. */
static bool in_same_order(const nd_definition *a, const nd_definition *b)
{
    return a->group_count == b->group_count && !nd_definition_first_moved(b, a);
}

void nd_round_transfer(nd_optimizer *old, nd_optimizer *successor)
{
    if (!old->round) return;
    if (!in_same_order(&old->definition, &successor->definition)) {
        nd_round_abandon(old, ND_CONFLICT, "given other groups or another order");
        return;
    }
    successor->round = old->round;
    successor->round->optimizer = successor;
    old->round = NULL;
}

/* ---- Arriving ---- */

nd_status nd_round_check_worker(const nd_optimizer *optimizer, const nd_step_arguments *arguments)
{
    const nd_scalar *worker = &arguments->options[ND_WORKER];
    if (!worker->given && nd_definition_workers(&optimizer->definition) == 1) return nd_ok();
    ND_TRY(check_number(optimizer, worker));
    if (arguments->options[ND_STEP_NUMBER].given) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "a worker must give step, and the next is %" PRId64,
                   optimizer->last.number + 1);
}

/* The key of an argument on which two settled steps differ, or NULL. Giving a value that holds
 * anyway is no difference. */
static const char *first_difference(const nd_definition *definition, const nd_step_arguments *a,
                                    const nd_step_arguments *b)
{
    const char *key = nd_step_options_differ(a, b);
    for (size_t group = 0; !key && group < definition->group_count; group++) {
        nd_hypers of_a, of_b;
        nd_step_hypers(definition, a, group, &of_a);
        nd_step_hypers(definition, b, group, &of_b);
        key = nd_hypers_differ(&of_a, &of_b);
    }
    return key;
}

/* Those who wait agree with one another, so one of them can speak for all. */
static nd_status check_agreement(const nd_round *round, const nd_worker *worker)
{
    int other = 0;
    while (other < round->size && !round->workers[other])
        other++;
    if (other == round->size) return nd_ok();
    const char *key = first_difference(&round->optimizer->definition, worker->arguments,
                                       round->workers[other]->arguments);
    if (!key) return nd_ok();
    return nd_fail(ND_CONFLICT, "its %s differs from worker %d's, and all must give the same", key,
                   other);
}

/* A block that is held does not change, whatever becomes of its buffer. */
static nd_status hold_gradients(const nd_round *round, nd_worker *worker)
{
    const size_t count = round->optimizer->definition.member_count;
    worker->host.account = &round->client->heap.host;
    ND_TRY(nd_charge_add(&worker->host, count * sizeof(nd_gradient)));
    worker->gradients = calloc(count, sizeof *worker->gradients);
    if (!worker->gradients) return nd_no_host_memory();

    nd_scratch scratch = nd_scratch_begin(round->client);
    const nd_status st =
        nd_gradients_find(round->optimizer, worker->arguments, &scratch, worker->gradients);
    for (size_t i = 0; i < count; i++)
        if (worker->gradients[i].block) nd_block_hold(worker->gradients[i].block);
    const nd_status outcome = nd_scratch_end(&scratch, st);
    nd_operands_free(&worker->arguments->grads);
    return outcome;
}

static nd_status admit(nd_round *round, nd_worker *worker)
{
    nd_worker *earlier = round->workers[number_of(worker)];
    if (earlier) {
        const nd_status replaced = nd_fail(
            ND_CONFLICT, "worker %d has sent this step again, and that replaces this request",
            number_of(worker));
        dismiss(round, earlier, &replaced);
    }
    ND_TRY(nd_step_settle(&round->optimizer->definition, worker->arguments, NULL));
    ND_TRY(check_agreement(round, worker));
    return hold_gradients(round, worker);
}

static nd_status wait_for_the_rest(nd_round *round, nd_worker *worker)
{
    worker->round = round;
    worker->deferral.deadline = round->deadline;
    worker->deferral.interrupt = interrupt;
    ND_TRY(nd_jobs_defer(&round->client->jobs, &worker->deferral));
    round->workers[number_of(worker)] = worker;
    round->present++;
    return nd_ok();
}

static nd_status step_with(const nd_round *round, const nd_worker *last)
{
    const nd_gradient *each[ND_MAX_WORKERS];
    for (int i = 0; i < round->size; i++)
        each[i] = (round->workers[i] ? round->workers[i] : last)->gradients;
    return nd_step(round->client, round->optimizer, last->arguments, each);
}

static nd_status open_round(nd_client *client, nd_optimizer *optimizer)
{
    const int size = nd_definition_workers(&optimizer->definition);
    nd_round *round = optimizer->round = calloc(1, sizeof *round + size * sizeof(nd_worker *));
    if (!round) return nd_no_host_memory();
    round->client = client;
    round->optimizer = optimizer;
    round->timeout = optimizer->definition.settings[ND_SET_TIMEOUT].real;
    round->deadline = nd_now() + round->timeout;
    round->size = size;
    return nd_ok();
}

nd_status nd_round_join(nd_client *client, nd_optimizer *optimizer, nd_worker *worker)
{
    if (!optimizer->round) ND_TRY(open_round(client, optimizer));
    nd_round *round = optimizer->round;
    nd_status st = admit(round, worker);
    nd_status_locate(&st, "worker %d", number_of(worker));
    if (!st.code) {
        const bool is_last = round->present + 1 == round->size;
        st = is_last ? step_with(round, worker) : wait_for_the_rest(round, worker);
        if (!st.code && !is_last) return st;
    }
    drop_gradients(round, worker);
    end(round, &st);
    return st;
}
