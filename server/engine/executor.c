#include "server/engine/executor.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/registry.h"
#include "server/engine/store.h"

/* Earlier flights are retired only between turns, so their replies would wait for as long as a
 * large program takes to queue. Beside that much work, a wait costs nothing. */
#define MOST_BYTES_BEHIND_FLIGHTS ND_GIB

/* Beside one for the conversion of each input. */
enum { MOST_CHECKS_OF_AN_OP = 3 };

/* For weighing a call whose time does not follow from its memory. */
#define MULTIPLY_ADDS_PER_BYTE 2

/* A call, as it is being run. */
struct nd_stage {
    nd_frame frame;
    size_t checks_end;                /* in the verdict */
    unsigned readers[ND_MAX_OUTPUTS]; /* inputs that are still to take each output */
    bool needed[ND_MAX_OUTPUTS];      /* by one of those, so it must exist */
    bool is_planned; /* by its op, which must know the specs of all its inputs for that */
    bool settled;    /* no output will be added to those planned */
};

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

nd_status nd_program_prepare(nd_program *program)
{
    nd_work *work = program->work;
    const char **stores = work->stores = calloc(program->count * ND_MAX_OUTPUTS, sizeof *stores);
    if (!stores) return nd_no_host_memory();
    for (const nd_call *call = program->calls; call < program->calls + program->count; call++)
        for (int i = 0; call->op->outputs[i].name; i++)
            if (call->store[i]) stores[work->store_count++] = call->store[i];
    program->current = program->count;
    work->dispensable = !work->store_count && program->calls->op->outputs[0].name;

    qsort(stores, work->store_count, sizeof *stores, compare_names);
    for (size_t i = 1; i < work->store_count; i++)
        if (!strcmp(stores[i - 1], stores[i]))
            return nd_fail(ND_BAD_ARGUMENT, "two outputs are to be stored as \"%s\"", stores[i]);
    ND_TRY(nd_charge_add(&work->charge, (program->count - 1) * sizeof(nd_stage)));
    program->stages = calloc(program->count, sizeof *program->stages);
    return program->stages ? nd_ok() : nd_no_host_memory();
}

void nd_program_close(nd_program *program)
{
    for (size_t i = 0; i < program->count; i++)
        nd_call_close(&program->calls[i]);
    free(program->work->stores);
    free(program->stages);
}

static nd_stage *stage_of(const nd_program *program, const nd_call *call)
{
    return &program->stages[call - program->calls];
}

static bool is_kept(const nd_program *program, const nd_call *call, int output)
{
    return program->is_plain || call->returned[output] || call->store[output];
}

/* ---- Planning ---- */

static nd_status check_outputs(const nd_program *program, const nd_call *call)
{
    const nd_stage *stage = stage_of(program, call);
    for (int i = 0; call->op->outputs[i].name; i++) {
        const nd_port *port = &call->op->outputs[i];
        if (!stage->frame.planned[i] && (call->store[i] || call->returned[i] || stage->needed[i]))
            return nd_fail(ND_BAD_ARGUMENT, "this call has no output %s%s (%s)", port->name,
                           call->store[i] ? " to store" : "", port->doc);
    }
    return nd_ok();
}

static nd_status plan_input(const nd_program *program, const nd_call *call, int i)
{
    nd_frame *frame = &stage_of(program, call)->frame;
    const nd_port *port = &call->op->inputs[i];
    const nd_source source = call->sources[i];
    if (source.call) {
        const nd_frame *maker = &stage_of(program, source.call)->frame;
        frame->inputs[i] = (nd_value){{maker->outputs[source.output].spec}, .given = true};
    } else {
        nd_status st = nd_operand_describe(&call->inputs[i], program->client, &frame->inputs[i]);
        nd_status_locate(&st, "%s", port->name);
        ND_TRY(st);
    }
    if (port->takes == ND_FLOATS) nd_want_floats(frame, i);
    if (port->takes == ND_ONLY_F32) nd_want(frame, i, ND_F32);
    return port->takes == ND_INTEGERS ? nd_want_integers(frame, i) : nd_ok();
}

/* A call that takes an output whose size only the data decides is left to be planned later. */
static nd_status plan(nd_program *program, nd_call *call)
{
    nd_stage *stage = stage_of(program, call);
    nd_frame *frame = &stage->frame;
    stage->is_planned = stage->settled = false;
    *frame = (nd_frame){call->op,
                        call->subject,
                        call->arguments,
                        program->scratch.device,
                        .waits = !call->op->plan,
                        .stream = program->scratch.stream,
                        &program->scratch,
                        .notes = call->notes,
                        &call->report};
    for (int i = 0; call->op->inputs[i].name; i++) {
        const nd_source source = call->sources[i];
        const nd_stage *maker = source.call ? stage_of(program, source.call) : NULL;
        if (maker ? maker->frame.planned[source.output] : nd_call_has_input(call, i))
            ND_TRY(plan_input(program, call, i));
        else if (maker && !maker->settled)
            return nd_ok();
    }
    if (call->op->plan) ND_TRY(call->op->plan(frame));
    stage->is_planned = call->op->plan;
    stage->settled = !frame->waits;
    return stage->settled ? check_outputs(program, call) : nd_ok();
}

/* A dimension of 0 counts as 1, since kernels may still loop over the others. */
static double weigh_tensor(const nd_spec *spec)
{
    double bytes = (double)nd_dtype_size(spec->dtype);
    for (int axis = 0; axis < spec->shape.rank; axis++)
        bytes *= (double)ND_MAX(spec->shape.dims[axis], 1);
    return bytes;
}

static double weigh_call(const nd_frame *frame)
{
    double bytes = frame->multiply_adds / MULTIPLY_ADDS_PER_BYTE;
    for (int i = 0; frame->op->inputs[i].name; i++)
        if (nd_is_given(frame, i)) bytes += weigh_tensor(&frame->inputs[i].tensor.spec);
    for (int i = 0; frame->op->outputs[i].name; i++)
        if (frame->planned[i]) bytes += weigh_tensor(&frame->outputs[i].spec);
    return bytes;
}

bool nd_program_weighs_at_most(nd_program *program, nd_device *device, uint64_t most)
{
    double bytes = 0;
    program->scratch.device = device;
    for (nd_call *call = program->calls; call < program->calls + program->count; call++) {
        const nd_stage *stage = stage_of(program, call);
        if (plan(program, call).code || !stage->is_planned) return false;
        bytes += weigh_call(&stage->frame);
        if (bytes > (double)most) return false;
    }
    return true;
}

/* ---- Judging ---- */

static bool any_set(const char *alarms)
{
    static const char none[ND_ALARM_BYTES];
    return alarms && memcmp(alarms, none, sizeof none);
}

/* With the stream idle. *again is set if the program has to start again before it can be judged. */
static nd_status judge(nd_program *program, bool *again)
{
    nd_scratch *scratch = &program->scratch;
    nd_verdict *verdict = &program->verdict;
    scratch->verdict = NULL;
    scratch->earlier = 0;
    ND_TRY(nd_verdict_read(verdict, scratch));
    for (; program->judged < program->queued; program->judged++) {
        const size_t index = program->current = program->judged;
        nd_stage *stage = &program->stages[index];
        nd_frame *frame = &stage->frame;
        const char *alarms = frame->alarms ? verdict->raised + index * ND_ALARM_BYTES : NULL;
        size_t check = index ? stage[-1].checks_end : 0;
        while (check < stage->checks_end && verdict->found[check] < 0)
            check++;

        if (check == stage->checks_end && !any_set(alarms)) {
            for (const nd_value *input = frame->inputs; input < frame->inputs + ND_MAX_INPUTS;
                 input++)
                if (input->proofs) *input->proofs |= input->proving;
            continue;
        }
        *again = index < program->first_intact;
        if (*again) break;
        if (check < stage->checks_end) return nd_verdict_refuse(verdict, scratch, check);
        ND_TRY(frame->op->finish(frame, alarms));
        ND_TRY(nd_stream_wait(scratch->stream));
    }
    return nd_ok();
}

static nd_status wait_and_judge(nd_program *program, bool *again)
{
    if (program->judged == program->queued) return nd_ok();
    ND_TRY(nd_verdict_send(&program->verdict, &program->scratch));
    ND_TRY(nd_stream_wait(program->scratch.stream));
    const nd_status st = judge(program, again);
    if (st.code) program->queued = program->judged; /* No call is judged twice. */
    return st;
}

/* ---- Queueing ---- */

static bool has_flights_before_it(const nd_program *program)
{
    return !program->work->on_host && program->client->pipeline.oldest;
}

/* A save can go on beside the part of a turn that lies between these two. */
static void begin_reading(nd_program *program)
{
    if (!program->work->on_host) nd_queue_begin_reading(&program->client->queue);
}

static void end_reading(nd_program *program)
{
    if (!program->work->on_host) nd_queue_end_reading(&program->client->queue);
}

/* A stepwise program has no flights before it, and may have later ones, which must stay. */
static void drain(nd_program *program)
{
    if (!has_flights_before_it(program) || program->stepwise) return;
    end_reading(program);
    nd_pipeline_drain(&program->client->pipeline);
    begin_reading(program);
}

static uint64_t largest_input(const nd_frame *frame, uint64_t *total)
{
    uint64_t largest = 0;
    for (int i = 0; frame->op->inputs[i].name; i++) {
        const uint64_t bytes =
            nd_is_given(frame, i) ? nd_spec_bytes(&frame->inputs[i].tensor.spec) : 0;
        largest = ND_MAX(largest, bytes);
        *total += bytes;
    }
    for (int i = 0; frame->op->outputs[i].name; i++)
        if (frame->planned[i]) *total += nd_spec_bytes(&frame->outputs[i].spec);
    return largest;
}

/* Pinned cells save a small call the copies of its results, but later calls would read them slowly.
 */
static bool suits_pinned_cells(const nd_program *program, const nd_call *call)
{
    bool returns = program->is_plain;
    for (int i = 0; call->op->outputs[i].name; i++) {
        if (call->store[i] || stage_of(program, call)->readers[i]) return false;
        returns |= call->returned[i];
    }
    return returns && program->results_pass;
}

static nd_status take_input(nd_program *program, const nd_call *call, int i, bool small)
{
    nd_scratch *scratch = &program->scratch;
    nd_value *value = &stage_of(program, call)->frame.inputs[i];
    const nd_port *port = &call->op->inputs[i];
    const nd_dtype wanted = value->tensor.spec.dtype;
    const nd_source source = call->sources[i];
    if (source.call) {
        value->tensor = source.call->outputs[source.output];
        /* The scratch must hold whatever the stream uses, and it has let go of earlier calls. */
        if (program->stepwise)
            ND_TRY(nd_holdings_add(&scratch->lent, nd_block_hold(value->tensor.block)));
    } else {
        nd_operand operand = call->inputs[i];
        operand.convert = false;
        ND_TRY(nd_operand_resolve(&operand, scratch, value));
        value->disposable &= program->overwrites_inputs && !nd_block_is_shared(value->tensor.block);
        if (call->inputs[i].convert) {
            value->proofs = NULL;
            ND_TRY(nd_value_convert(value, port->name, operand.dtype, scratch));
        }
    }
    ND_TRY(nd_value_convert(value, port->name, wanted, scratch));
    const bool slow = port->reread && !small && value->tensor.block->placement == ND_PINNED;
    return slow ? nd_value_own(value, scratch) : nd_ok();
}

/* The call holds the outputs that are kept or still to be read. The scratch may reuse the rest. */
static void pass_on_values(nd_program *program, nd_call *call)
{
    nd_stage *stage = stage_of(program, call);
    for (int i = 0; call->op->outputs[i].name; i++) {
        call->outputs[i] = stage->frame.outputs[i];
        if (stage->frame.planned[i] && (stage->readers[i] || is_kept(program, call, i)))
            nd_block_hold(call->outputs[i].block);
        else
            call->outputs[i].block = NULL;
    }
    for (const nd_source *source = call->sources; source < call->sources + ND_MAX_INPUTS; source++)
        if (source->call && --stage_of(program, source->call)->readers[source->output] == 0 &&
            !is_kept(program, source->call, source->output))
            nd_call_drop_output(source->call, source->output);
}

/* Has the kernels write a large first output straight into the caller's staging area. The caller
 * can write there too, so it takes no output that an op might read back as a count or an index. */
static nd_status place_in_area(nd_program *program, const nd_call *call)
{
    nd_frame *frame = &stage_of(program, call)->frame;
    nd_tensor *output = &frame->outputs[0];
    if (!program->room.bytes || program->room_is_taken || !frame->planned[0] || frame->waits ||
        call->store[0] || !is_kept(program, call, 0))
        return nd_ok();
    const nd_dtype dtype = output->spec.dtype;
    const uint64_t bytes = nd_spec_bytes(&output->spec);
    const bool is_data = nd_dtype_is_float(dtype) || nd_dtype_size(dtype) == 1;
    if (!is_data || bytes < ND_LEAST_IN_AREA || bytes > program->room.bytes) return nd_ok();
    program->room_is_taken = true;
    ND_TRY(nd_block_in_area(program->scratch.heap, program->room.data, bytes, &output->block));
    return nd_holdings_add(&program->scratch.lent, output->block);
}

static nd_status enqueue(nd_program *program, nd_call *call)
{
    nd_scratch *scratch = &program->scratch;
    nd_stage *stage = stage_of(program, call);
    nd_frame *frame = &stage->frame;
    const nd_op *op = call->op;
    const bool small = largest_input(frame, &program->bytes) <= ND_CELL_BYTES;
    if (frame->waits || program->bytes > MOST_BYTES_BEHIND_FLIGHTS) drain(program);
    if (!program->work->on_host)
        scratch->placement = small && suits_pinned_cells(program, call) ? ND_PINNED : ND_RESIDENT;
    scratch->verdict = frame->waits ? NULL : &program->verdict;

    for (int i = 0; op->inputs[i].name; i++)
        if (nd_is_given(frame, i)) ND_TRY(take_input(program, call, i, small));
    ND_TRY(place_in_area(program, call));
    ND_TRY(nd_make_outputs(frame));
    if (op->finish)
        ND_TRY(nd_verdict_alarms(&program->verdict, scratch, program->queued, &frame->alarms));
    ND_TRY(op->enqueue(frame));

    for (int i = 0; op->outputs[i].name; i++)
        frame->planned[i] = frame->outputs[i].block;
    stage->settled = true;
    ND_TRY(check_outputs(program, call));
    pass_on_values(program, call);
    stage->checks_end = program->verdict.count;
    program->queued++;
    return nd_ok();
}

static nd_status enqueue_all(nd_program *program, bool *again)
{
    nd_scratch *scratch = &program->scratch;
    for (size_t i = 0; i < program->count; i++) {
        nd_call *call = &program->calls[i];
        program->current = i;
        ND_TRY(nd_stream_check_cancelled(scratch->stream));
        ND_TRY(plan(program, call));
        if (i > 0 && (program->stepwise || program->stages[i].frame.waits ||
                      program->stages[i - 1].frame.waits)) {
            ND_TRY(wait_and_judge(program, again));
            if (*again) return nd_ok();
            if (program->stepwise) nd_scratch_release(scratch);
            program->current = i;
        }
        const size_t earlier = scratch->earlier = scratch->lent.count;
        const nd_status st = enqueue(program, call);
        if (scratch->earlier < earlier) program->first_intact = i;
        ND_TRY(st);
    }
    /* A finish that rewrites outputs may need memory, which later flights would have taken. */
    const nd_frame *last = &program->stages[program->count - 1].frame;
    return last->waits && last->op->finish ? wait_and_judge(program, again) : nd_ok();
}

/* ---- From the beginning to the end ---- */

/* A caller can pass all of one call's outputs on by name, without knowing which it will make. */
static void add_reader(const nd_program *program, nd_source source, const nd_port *input)
{
    nd_stage *maker = stage_of(program, source.call);
    maker->readers[source.output]++;
    maker->needed[source.output] |=
        !input->optional || strcmp(input->name, source.call->op->outputs[source.output].name);
}

/* With the stream idle: lets go of all that has been computed. */
static void reset(nd_program *program)
{
    nd_scratch_release(&program->scratch);
    nd_verdict_close(&program->verdict);
    program->queued = program->judged = program->first_intact = 0;
    program->room_is_taken = false;
    for (nd_call *call = program->calls; call < program->calls + program->count; call++) {
        for (int i = 0; call->op->outputs[i].name; i++) {
            nd_call_drop_output(call, i);
            stage_of(program, call)->readers[i] = 0;
        }
        for (int i = 0; call->op->inputs[i].name; i++)
            if (call->sources[i].call) add_reader(program, call->sources[i], &call->op->inputs[i]);
    }
}

/* It then needs no more memory than the same calls would one by one, and no memory is reused. */
static nd_status start_again(nd_program *program)
{
    ND_TRY(nd_stream_wait(program->scratch.stream));
    reset(program);
    program->stepwise = true;
    program->overwrites_inputs = program->count == 1;
    ND_TRY(enqueue_all(program, &(bool){false}));
    return wait_and_judge(program, &(bool){false});
}

/* An earlier call's verdict comes before a later call's failure, as it would one by one. */
static nd_status settle_failure(nd_program *program, nd_status failure, bool *again)
{
    const size_t failed = program->current;
    ND_TRY(wait_and_judge(program, again));
    program->current = failed;
    return *again ? nd_ok() : failure;
}

static nd_status submit(nd_program *program)
{
    for (size_t i = 0; i < program->count && program->count > 1; i++) {
        program->current = i;
        ND_TRY(plan(program, &program->calls[i]));
    }
    bool again = false;
    nd_status st = enqueue_all(program, &again);
    if (st.code == ND_QUOTA_EXCEEDED || st.code == ND_OUT_OF_MEMORY)
        again = !program->overwrites_inputs;
    else if (st.code)
        st = settle_failure(program, st, &again);
    if (again) {
        drain(program);
        return start_again(program);
    }
    return st.code ? st : nd_verdict_send(&program->verdict, &program->scratch);
}

nd_status nd_submit(nd_program *program)
{
    nd_client *client = program->client;
    program->verdict.calls = program->count;
    for (const nd_call *call = program->calls; call < program->calls + program->count; call++) {
        program->verdict.most_checks += MOST_CHECKS_OF_AN_OP;
        for (int i = 0; call->op->inputs[i].name; i++) {
            const char *buffer = call->inputs[i].buffer;
            if (buffer && nd_pipeline_will_store(&client->pipeline, buffer))
                nd_pipeline_drain(&client->pipeline);
            program->verdict.most_checks += nd_call_has_input(call, i);
        }
    }
    if (program->work->store_count) ND_TRY(nd_registry_seat(client));
    program->host_stream = (nd_stream){nd_serial_cpu()};
    program->scratch = program->work->on_host
                           ? nd_scratch_begin_on_host(client, &program->host_stream)
                           : nd_scratch_begin(client);
    reset(program);

    if (program->calls->op->outputs[0].name) {
        begin_reading(program);
    } else { /* An op without outputs changes its subject as it goes. */
        nd_pipeline_drain(&client->pipeline);
        ND_TRY(nd_work_commit(&client->pipeline, program->work));
    }
    program->overwrites_inputs = program->count == 1 && !has_flights_before_it(program);
    const nd_status st = submit(program);
    end_reading(program);
    if (!st.code) program->current = program->count;
    return st;
}

static nd_status commit(nd_program *program)
{
    program->current = program->count;
    ND_TRY(nd_work_commit(&program->client->pipeline, program->work));
    if (!program->work->store_count) return nd_ok();
    nd_named_tensor *entries = calloc(program->work->store_count, sizeof *entries);
    if (!entries) return nd_no_host_memory();
    size_t count = 0;
    for (const nd_call *call = program->calls; call < program->calls + program->count; call++)
        for (int i = 0; call->op->outputs[i].name; i++)
            if (call->store[i])
                entries[count++] = (nd_named_tensor){call->store[i], call->outputs[i]};
    const nd_status st = nd_store_commit(&program->scratch, entries, count,
                                         (nd_store_options){program->ttl, .waited = true});
    free(entries);
    return st;
}

nd_status nd_retire(nd_program *program, nd_status outcome)
{
    if (!outcome.code) {
        bool again = false;
        begin_reading(program);
        outcome = judge(program, &again);
        if (again) outcome = start_again(program);
        end_reading(program);
        if (!outcome.code) outcome = commit(program);
        if (outcome.code) nd_stream_wait(program->scratch.stream);
    }
    nd_scratch_release(&program->scratch);
    nd_verdict_close(&program->verdict);
    free(program->stages);
    program->stages = NULL;
    for (size_t i = 0; i < program->count; i++)
        nd_call_drop_inputs(&program->calls[i]);
    return outcome;
}
