#include "server/engine/verdict.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/element.h"

/* The block must be new, since the host may fill it at once. */
static nd_status fill_new(nd_scratch *scratch, nd_block *block, uint8_t byte)
{
    if (!block->on_host) return nd_stream_fill(scratch->stream, block->data, byte, block->bytes);
    memset(block->data, byte, block->bytes);
    return nd_ok();
}

/* ---- One check ---- */

/* Except in a small call the words are on the device, since kernels lower them with atomics. */
static nd_status open_checks(nd_verdict *verdict, nd_scratch *scratch)
{
    verdict->checks = malloc(verdict->most_checks * sizeof *verdict->checks);
    verdict->found = malloc(verdict->most_checks * sizeof *verdict->found);
    if (!verdict->checks || !verdict->found) return nd_no_host_memory();
    ND_TRY(nd_scratch_new_block(scratch, verdict->most_checks * sizeof(uint64_t),
                                verdict->calls == 1 ? scratch->placement : ND_RESIDENT,
                                &verdict->words));
    return fill_new(scratch, verdict->words, 0xff);
}

nd_status nd_check_begin_now(nd_scratch *scratch, nd_check *check)
{
    ND_TRY(nd_scratch_block(scratch, sizeof(uint64_t), &check->word));
    check->first_bad = check->word->data;
    return nd_stream_fill(scratch->stream, check->first_bad, 0xff, sizeof(uint64_t));
}

nd_status nd_check_begin(nd_scratch *scratch, nd_check *check)
{
    nd_verdict *verdict = scratch->verdict;
    if (!verdict || verdict->count == verdict->most_checks)
        return nd_check_begin_now(scratch, check);
    if (!verdict->words) ND_TRY(open_checks(verdict, scratch));
    check->first_bad = (uint64_t *)verdict->words->data + verdict->count++;
    return nd_ok();
}

nd_status nd_fetch_element(nd_scratch *scratch, const nd_tensor *tensor, int64_t i,
                           nd_any_element *out)
{
    const size_t size = nd_dtype_size(tensor->spec.dtype);
    return nd_block_fetch(tensor->block, scratch->stream, tensor->offset + i * size, out, size);
}

nd_status nd_fetch_real(nd_scratch *scratch, const nd_tensor *tensor, int64_t i, double *out)
{
    nd_any_element element;
    ND_TRY(nd_fetch_element(scratch, tensor, i, &element));
    *out = nd_load_real(tensor->spec.dtype, &element, 0);
    return nd_ok();
}

static nd_status refuse(nd_scratch *scratch, const nd_check *check, int64_t at)
{
    if (check->refuse) return check->refuse(scratch, check, at);
    double value;
    ND_TRY(nd_fetch_real(scratch, &check->tensor, at, &value));
    const int digits = check->tensor.spec.dtype == ND_F32 ? 9 : 10;
    nd_status st = isnan(value)
                       ? nd_fail(ND_BAD_ARGUMENT, "element %" PRId64 " is NaN, %s", at, check->why)
                       : nd_fail(ND_BAD_ARGUMENT, "element %" PRId64 " is %.*g, %s", at, digits,
                                 value, check->why);
    if (check->name) nd_status_locate(&st, "%s", check->name);
    return st;
}

nd_status nd_check_read(nd_scratch *scratch, const nd_check *check, int64_t *at)
{
    return nd_block_fetch(check->word, scratch->stream, 0, at, sizeof *at);
}

nd_status nd_check_end(nd_scratch *scratch, const nd_check *check)
{
    if (!check->word) {
        const nd_verdict *verdict = scratch->verdict;
        verdict->checks[check->first_bad - (uint64_t *)verdict->words->data] = *check;
        return nd_ok();
    }
    int64_t at;
    ND_TRY(nd_check_read(scratch, check, &at));
    return at < 0 ? nd_ok() : refuse(scratch, check, at);
}

/* ---- The whole verdict ---- */

nd_status nd_verdict_alarms(nd_verdict *verdict, nd_scratch *scratch, size_t call, void **out)
{
    if (!verdict->alarms) {
        verdict->raised = calloc(verdict->calls, ND_ALARM_BYTES);
        if (!verdict->raised) return nd_no_host_memory();
        ND_TRY(nd_scratch_new_block(scratch, verdict->calls * ND_ALARM_BYTES, ND_PINNED,
                                    &verdict->alarms));
        ND_TRY(fill_new(scratch, verdict->alarms, 0));
    }
    *out = (char *)verdict->alarms->data + call * ND_ALARM_BYTES;
    return nd_ok();
}

nd_status nd_verdict_send(nd_verdict *verdict, nd_scratch *scratch)
{
    if (!verdict->count || verdict->words->on_host) return nd_ok();
    const size_t bytes = verdict->count * sizeof(uint64_t);
    nd_block_drop(verdict->pinned_words);
    verdict->pinned_words = NULL;
    ND_TRY(nd_scratch_new_block(scratch, bytes, ND_PINNED, &verdict->pinned_words));
    return nd_stream_copy(scratch->stream, verdict->pinned_words->data, verdict->words->data,
                          bytes);
}

static nd_status read_block(nd_scratch *scratch, const nd_block *block, void *out, size_t bytes)
{
    if (!block->on_host) return nd_block_fetch(block, scratch->stream, 0, out, bytes);
    memcpy(out, block->data, bytes);
    return nd_ok();
}

nd_status nd_verdict_read(nd_verdict *verdict, nd_scratch *scratch)
{
    if (verdict->count)
        ND_TRY(read_block(scratch, verdict->pinned_words ? verdict->pinned_words : verdict->words,
                          verdict->found, verdict->count * sizeof(uint64_t)));
    if (!verdict->alarms) return nd_ok();
    return read_block(scratch, verdict->alarms, verdict->raised, verdict->alarms->bytes);
}

nd_status nd_verdict_refuse(const nd_verdict *verdict, nd_scratch *scratch, size_t check)
{
    return refuse(scratch, &verdict->checks[check], verdict->found[check]);
}

void nd_verdict_close(nd_verdict *verdict)
{
    nd_block_drop(verdict->words);
    nd_block_drop(verdict->pinned_words);
    nd_block_drop(verdict->alarms);
    free(verdict->checks);
    free(verdict->found);
    free(verdict->raised);
    *verdict = (nd_verdict){verdict->most_checks, verdict->calls};
}
