#include "server/optim/round.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void nd_round_drop_gradients(const nd_round *round, nd_worker *worker)
{
    for (size_t i = 0; worker->gradients && i < round->parameter_count; i++)
        nd_block_drop(worker->gradients[i].tensor.block);
    free(worker->gradients);
    nd_charge_refund(&worker->host);
    worker->gradients = NULL;
}

void nd_round_dismiss(nd_round *round, nd_worker *worker, const nd_status *outcome)
{
    nd_round_drop_gradients(round, worker);
    round->workers[nd_worker_number(worker)] = NULL;
    round->present--;
    nd_step_arguments_close(worker->arguments);
    nd_jobs_conclude(&round->client->jobs, &worker->deferral, outcome);
}

void nd_round_end(nd_round *round, const nd_status *outcome)
{
    /* Before any is answered, so that its next request finds all the memory free. */
    for (int i = 0; i < round->size; i++)
        if (round->workers[i]) nd_round_drop_gradients(round, round->workers[i]);
    for (int i = 0; i < round->size; i++)
        if (round->workers[i]) nd_round_dismiss(round, round->workers[i], outcome);
    *round->home = NULL;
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
                   round->step, round->timeout, round->size - round->present, round->size, first);
}

static void interrupt(nd_deferral *deferral, const nd_status *reason)
{
    nd_round *round = ((nd_worker *)deferral)->round;
    const nd_status outcome = reason ? *reason : note_missing(round);
    nd_round_end(round, &outcome);
}

nd_status nd_round_add(nd_round *round, nd_worker *worker)
{
    worker->round = round;
    worker->deferral.deadline = round->deadline;
    worker->deferral.interrupt = interrupt;
    ND_TRY(nd_jobs_defer(&round->client->jobs, &worker->deferral));
    round->workers[nd_worker_number(worker)] = worker;
    round->present++;
    return nd_ok();
}

void nd_worker_print_missing(const nd_worker *worker, nd_text *out)
{
    nd_text_item(out, "\"missing\": [");
    for (int i = 0; i < ND_MAX_WORKERS; i++)
        if (worker->missing[i / 8] >> i % 8 & 1) nd_text_item(out, "%d", i);
    nd_text_print(out, "]");
}

void nd_round_print_waiting(const nd_round *round, nd_text *out)
{
    nd_text_item(out, "\"waiting\": [");
    for (int i = 0; round && i < round->size; i++)
        if (round->workers[i]) nd_text_item(out, "%d", i);
    nd_text_print(out, "]");
}
