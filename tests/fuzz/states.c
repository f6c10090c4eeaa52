/* State files and snapshots. One that is refused leaves the client with nothing. One that is taken
 * gives a client whose snapshot restores to the same bytes, before a step and after it. */
#include <sys/mman.h>
#include <unistd.h>

#include "proto_json/decoder.h"
#include "server/optim/state_file.h"
#include "server/optim/step.h"
#include "server/snapshots/capture.h"
#include "tests/fuzz/registry.h"

static nd_registry *registry;
static nd_client *client, *twin;
static int file;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    registry = open_registry();
    REQUIRE_OK(nd_registry_client(registry, "client", &client));
    REQUIRE_OK(nd_registry_client(registry, "twin", &twin));
    REQUIRE((file = memfd_create("snapshot", MFD_CLOEXEC)) >= 0);
    return 0;
}

/* ---- Snapshots ---- */

static void set_file(const void *bytes, size_t size)
{
    REQUIRE(!ftruncate(file, 0) && pwrite(file, bytes, size, 0) == (ssize_t)size);
    REQUIRE(lseek(file, 0, SEEK_SET) == 0);
}

/* No mutation could keep the checksum right by itself. */
static bool restore_with_checksum_mended(const uint8_t *data, size_t size)
{
    nd_checksum checksum;
    REQUIRE_OK(nd_checksum_open(&checksum));
    nd_checksum_add(&checksum, (const char *)data, size);
    const nd_digits digits = nd_checksum_digits(&checksum);
    nd_checksum_close(&checksum);
    set_file(data, size);
    REQUIRE(pwrite(file, digits.text, strlen(digits.text), ND_CHECKSUM_OFFSET) > 0);
    return accepted(nd_snapshot_read(client, file, &(nd_contents){0}));
}

static void save(nd_client *whom, int into, nd_contents *out)
{
    nd_capture *capture;
    REQUIRE_OK(nd_capture_new(&capture));
    REQUIRE_OK(nd_snapshot_list(whom, false, capture, out));
    REQUIRE_OK(nd_capture_write(capture, into, NULL, &out->bytes, &out->checksum));
    nd_capture_drop(capture);
}

static void save_and_restore(void)
{
    nd_contents saved, restored, again;
    set_file("", 0);
    save(client, file, &saved);
    REQUIRE(lseek(file, 0, SEEK_SET) == 0);
    nd_place turn;
    nd_place_take(&turn, &twin->queue);
    nd_place_await_turn(&turn);
    const nd_status st = nd_snapshot_read(twin, file, &restored);
    if (st.code != ND_OUT_OF_MEMORY) { /* the two share the limit */
        REQUIRE_OK(st);
        save(twin, ND_NO_FILE, &again);
        REQUIRE(again.bytes == saved.bytes && !strcmp(again.checksum.text, saved.checksum.text));
    }
    nd_place_leave(&turn);
    nd_client_empty(twin);
}

/* ---- State files ---- */

typedef struct {
    nd_operands tensors;
    const cJSON *metadata;
} state_file;

static nd_status declare(void *context, const nd_wire_tensor *tensors, size_t count,
                         const cJSON *metadata)
{
    state_file *state = context;
    state->metadata = metadata;
    for (size_t i = 0; i < count; i++) {
        nd_operand *operand;
        ND_TRY(nd_operands_add(&state->tensors, tensors[i].name, &operand));
        operand->tensor.spec = tensors[i].spec;
        ND_TRY(nd_block_new(&client->heap, nd_spec_bytes(&tensors[i].spec), ND_RESIDENT,
                            &operand->tensor.block));
    }
    return nd_ok();
}

/* The file is fed whole, so each tensor comes in one piece. */
static nd_status fill(void *context, size_t index, const void *bytes, size_t length)
{
    const nd_block *block = ((state_file *)context)->tensors.items[index].operand.tensor.block;
    REQUIRE(length == block->bytes);
    memcpy(block->data, bytes, length);
    return nd_ok();
}

static bool import_state(const uint8_t *data, size_t size)
{
    state_file state = {0};
    const nd_decoder_options options = {.format = ND_FORMAT_SAFETENSORS,
                                        .length = size,
                                        .limits = ND_DEFAULT_WIRE_LIMITS,
                                        .sink = {&state, declare, fill}};
    nd_decoder *decoder;
    nd_status st = nd_decoder_open(&options, &decoder);
    if (!st.code) st = nd_decoder_feed(decoder, data, size);
    if (!st.code) st = nd_decoder_finish(decoder);
    if (!st.code)
        st = nd_state_file_import(client, "o", state.metadata, &state.tensors, (nd_scalar){0});
    nd_operands_free(&state.tensors);
    nd_decoder_close(decoder);
    return accepted(st);
}

/* ---- Either ---- */

/* Whatever state was let in must be safe to step with. */
static bool step(nd_optimizer *optimizer)
{
    nd_step_arguments arguments;
    nd_step_arguments_open(&arguments, NULL);
    arguments.grads_listed = true;
    nd_status st = nd_ok();
    for (size_t i = 0; i < optimizer->definition.member_count && !st.code; i++) {
        const nd_buffer *buffer = optimizer->states[i].buffer;
        nd_tensor grad = {{ND_F32, buffer->tensor.spec.shape}};
        st = nd_block_new(&client->heap, nd_spec_bytes(&grad.spec), ND_RESIDENT, &grad.block);
        if (st.code) break;
        for (int64_t k = 0; k < nd_shape_count(&grad.spec.shape); k++)
            nd_store_f32(ND_F32, grad.block->data, k, (float)(k % 7 - 3));
        st = nd_operands_hold(&arguments.grads, buffer->name, &grad);
        nd_block_drop(grad.block);
    }
    if (!st.code) st = nd_step(client, optimizer, &arguments, NULL);
    nd_step_arguments_close(&arguments);
    return accepted(st);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char mark[] = "\"checksum\":\"";
    const bool is_snapshot = size >= ND_CHECKSUM_OFFSET + sizeof(nd_digits) &&
                             !memcmp(data + ND_CHECKSUM_OFFSET - strlen(mark), mark, strlen(mark));
    nd_place turn;
    nd_place_take(&turn, &client->queue);
    nd_place_await_turn(&turn);
    const bool taken =
        is_snapshot ? restore_with_checksum_mended(data, size) : import_state(data, size);
    if (taken) save_and_restore();
    bool stepped = false;
    ND_EACH_RESOURCE (item, &client->resources, ND_OPTIMIZERS)
        stepped |= step((nd_optimizer *)item);
    if (stepped) save_and_restore();
    REQUIRE(taken || (!client->resources.counts[ND_OPTIMIZERS] && client->buffers.count == 0));
    nd_place_leave(&turn);
    nd_client_empty(client);
    REQUIRE(registry->memory.total.used == 0 && registry->memory.host.used == 0);
    return 0;
}
