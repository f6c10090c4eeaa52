#include "server/engine/small.h"

#include "server/core/transfer.h"

/* The kernels of such a program take about as long as its launches. */
#define MOST_BYTES_IN_CONVOY (512 * ND_KIB)

/* These two go through the inputs of all the calls, given or not. */
static size_t input_count(const nd_program *program)
{
    return program->count * ND_MAX_INPUTS;
}

static const nd_operand *input_at(const nd_program *program, size_t i)
{
    return &program->calls[i / ND_MAX_INPUTS].inputs[i % ND_MAX_INPUTS];
}

static bool is_hosted(const nd_operand *input)
{
    return input->tensor.block && input->tensor.block->placement == ND_HOSTED;
}

static bool is_host_call(nd_program *program, uint64_t most_bytes)
{
    if (program->work->store_count) return false;
    for (size_t i = 0; i < input_count(program); i++) {
        const nd_operand *input = input_at(program, i);
        if (nd_operand_is_given(input) && !is_hosted(input)) return false;
    }
    return nd_program_weighs_at_most(program, nd_serial_cpu(), most_bytes);
}

/* A buffer that a flight is still to store has no size yet, and reading it takes a wait. */
static bool can_follow(void *context)
{
    nd_program *program = context;
    nd_client *client = program->client;
    for (size_t i = 0; i < input_count(program); i++) {
        const nd_operand *input = input_at(program, i);
        if (input->buffer && nd_pipeline_will_store(&client->pipeline, input->buffer)) return false;
    }
    return nd_program_weighs_at_most(program, client->stream->device, MOST_BYTES_IN_CONVOY);
}

nd_status nd_program_choose_device(nd_program *program, const nd_limits *limits)
{
    program->work->on_host = is_host_call(program, limits->max_host_call);
    if (program->work->on_host) return nd_ok();

    program->work->gauge = (nd_gauge){can_follow, program};
    const nd_placement placement = program->results_pass ? ND_PINNED : ND_RESIDENT;
    for (size_t i = 0; i < input_count(program); i++) {
        const nd_operand *input = input_at(program, i);
        if (is_hosted(input)) ND_TRY(nd_upload_hosted(input->tensor.block, placement));
    }
    return nd_ok();
}
