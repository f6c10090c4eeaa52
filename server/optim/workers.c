/* How the workers of an optimizer join its round, and how the last of them takes the step. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/clock.h"
#include "server/optim/step.h"

static nd_status check_number(const nd_optimizer *optimizer, const nd_scalar *worker)
{
    const int workers = nd_definition_workers(&optimizer->definition);
    if (worker->given && worker->integer < workers) return nd_ok();
    return nd_fail(
        ND_BAD_ARGUMENT,
        "the optimizer is defined with workers = %d, so worker must be given, from 0 to %d",
        workers, workers - 1);
}

nd_status nd_worker_withdraw(nd_optimizer *optimizer, const nd_scalar *worker)
{
    ND_TRY(check_number(optimizer, worker));
    nd_round *round = optimizer->round;
    if (!round || !round->workers[worker->integer]) return nd_ok();
    const nd_status withdrawn =
        nd_fail(ND_CONFLICT, "worker %" PRId64 " has withdrawn this step", worker->integer);
    nd_round_dismiss(round, round->workers[worker->integer], &withdrawn);
    if (round->present == 0) nd_round_end(round, &withdrawn);
    return nd_ok();
}

nd_status nd_worker_check(const nd_optimizer *optimizer, const nd_step_arguments *arguments)
{
    const nd_scalar *worker = &arguments->options[ND_WORKER];
    if (!worker->given && nd_definition_workers(&optimizer->definition) == 1) return nd_ok();
    ND_TRY(check_number(optimizer, worker));
    if (arguments->options[ND_STEP_NUMBER].given) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "a worker must give step, and the next is %" PRId64,
                   optimizer->last.number + 1);
}

/* Those who wait agree with one another, so one of them can speak for all. Giving a value that
 * holds anyway is no difference. Both steps have been settled. */
static nd_status check_agreement(const nd_optimizer *optimizer, const nd_worker *worker)
{
    const nd_round *round = optimizer->round;
    if (!round->present) return nd_ok();
    int other = 0;
    while (!round->workers[other])
        other++;
    const nd_step_arguments *a = worker->arguments, *b = round->workers[other]->arguments;
    const char *key = nd_step_options_differ(a, b);
    for (size_t group = 0; !key && group < optimizer->definition.group_count; group++) {
        nd_hypers of_a, of_b;
        nd_step_hypers(&optimizer->definition, a, group, &of_a);
        nd_step_hypers(&optimizer->definition, b, group, &of_b);
        key = nd_hypers_differ(&of_a, &of_b, false);
    }
    if (!key) return nd_ok();
    return nd_fail(ND_CONFLICT, "its %s differs from worker %d's, and all must give the same", key,
                   other);
}

/* A block that is held does not change, whatever becomes of its buffer. */
static nd_status hold_gradients(nd_client *client, nd_optimizer *optimizer, nd_worker *worker)
{
    const size_t count = optimizer->definition.member_count;
    worker->host.account = &client->heap.host;
    ND_TRY(nd_charge_add(&worker->host, count * sizeof *worker->gradients));
    worker->gradients = calloc(count, sizeof *worker->gradients);
    if (!worker->gradients) return nd_no_host_memory();

    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_gradients_find(optimizer, worker->arguments, &scratch, worker->gradients);
    for (size_t i = 0; i < count; i++)
        if (worker->gradients[i].tensor.block) nd_block_hold(worker->gradients[i].tensor.block);
    /* Work has been queued only if a gradient was converted, which takes a block. */
    if (nd_scratch_mark(&scratch)) st = nd_scratch_end(&scratch, st);
    nd_operands_free(&worker->arguments->grads);
    return st;
}

static nd_status admit(nd_client *client, nd_optimizer *optimizer, nd_worker *worker)
{
    nd_worker *earlier = optimizer->round->workers[nd_worker_number(worker)];
    if (earlier) {
        const nd_status replaced = nd_fail(
            ND_CONFLICT, "worker %d has sent this step again, and that replaces this request",
            nd_worker_number(worker));
        nd_round_dismiss(optimizer->round, earlier, &replaced);
    }
    ND_TRY(nd_step_settle(&optimizer->definition, worker->arguments, NULL));
    ND_TRY(check_agreement(optimizer, worker));
    return hold_gradients(client, optimizer, worker);
}

static nd_status step_with(nd_client *client, nd_optimizer *optimizer, const nd_worker *last)
{
    const nd_round *round = optimizer->round;
    const nd_value *each[ND_MAX_WORKERS];
    for (int i = 0; i < round->size; i++)
        each[i] = (round->workers[i] ? round->workers[i] : last)->gradients;
    ND_TRY(nd_step(client, optimizer, last->arguments, each));
    for (int i = 0; i < round->size; i++)
        if (round->workers[i])
            round->workers[i]->collect(round->workers[i]->deferral.work, optimizer);
    return nd_ok();
}

static nd_status open_round(nd_client *client, nd_optimizer *optimizer)
{
    const nd_definition *definition = &optimizer->definition;
    const int size = nd_definition_workers(definition);
    const double timeout = definition->settings[ND_SET_TIMEOUT].real;
    optimizer->round = calloc(1, sizeof(nd_round) + size * sizeof(nd_worker *));
    if (!optimizer->round) return nd_no_host_memory();
    *optimizer->round = (nd_round){client,
                                   &optimizer->round,
                                   optimizer->last.number + 1,
                                   definition->member_count,
                                   timeout,
                                   nd_now() + timeout,
                                   size};
    return nd_ok();
}

nd_status nd_worker_join(nd_client *client, nd_optimizer *optimizer, nd_worker *worker)
{
    if (!optimizer->round) ND_TRY(open_round(client, optimizer));
    nd_round *round = optimizer->round;
    nd_status st = admit(client, optimizer, worker);
    nd_status_locate(&st, "worker %d", nd_worker_number(worker));
    if (!st.code) {
        const bool is_last = round->present + 1 == round->size;
        st = is_last ? step_with(client, optimizer, worker) : nd_round_add(round, worker);
        if (!st.code && !is_last) return st;
    }
    nd_round_drop_gradients(round, worker);
    nd_round_end(round, &st);
    return st;
}
