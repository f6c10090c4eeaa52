/* A run's checkpoints: their files, and the JSON that says where one comes from or goes. The client
 * has the buffers w and scratch, and the optimizer o of w. What is gathered reads the same from its
 * file, and nothing that is read, exported or restored leaves memory behind. */
#include <sys/mman.h>
#include <unistd.h>

#include "server/optim/optimizer.h"
#include "server/runs/contents.h"
#include "tests/fuzz/registry.h"

#define DEFINITION                                                                                 \
    "{\"algorithm\": \"adam\", \"params\": [\"w\"], \"state\": \"blockwise8\", "                   \
    "\"min_8bit_size\": 8}"
/* It serves both as the sources of a checkpoint and as its targets. */
#define PARTS                                                                                      \
    "{\"tensors\": {\"model/w\": {\"buffer\": \"w\"}}, "                                           \
    "\"optimizers\": {\"adam\": {\"name\": \"o\", \"keys\": [\"state.0\"]}}}"

static nd_registry *registry;
static nd_client *client;
static nd_json definition_json, parts;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    registry = open_registry();
    REQUIRE_OK(nd_registry_client(registry, "client", &client));
    REQUIRE_OK(nd_parse_json_text(DEFINITION, NULL, &definition_json));
    REQUIRE_OK(nd_parse_json_text(PARTS, NULL, &parts));
    return 0;
}

static void add_buffer(const char *name, nd_spec spec)
{
    nd_named_tensor entry = {name, {spec}};
    REQUIRE_OK(nd_block_new(&client->heap, nd_spec_bytes(&spec), ND_RESIDENT, &entry.tensor.block));
    memset(entry.tensor.block->data, 1, entry.tensor.block->bytes);
    REQUIRE_OK(nd_buffers_store(&client->buffers, &entry, 1, 0));
    nd_block_drop(entry.tensor.block);
}

static void fill_client(void)
{
    nd_definition definition;
    add_buffer("w", (nd_spec){ND_F32, {2, {3, 7}}});
    add_buffer("scratch", (nd_spec){ND_U8, {1, {256}}});
    REQUIRE_OK(nd_definition_read(definition_json.root, NULL, &definition));
    REQUIRE_OK(nd_optimizer_define(client, "o", &definition));
    nd_definition_free(&definition);
}

static int new_file(const void *bytes, size_t size)
{
    const int file = memfd_create("checkpoint", MFD_CLOEXEC);
    REQUIRE(file >= 0 && pwrite(file, bytes, size, 0) == (ssize_t)size);
    return file;
}

/* ---- JSON ---- */

/* Takes a checkpoint through host memory into a file, and opens that. NULL if it is refused. */
static nd_capture *take(const char *sources)
{
    cJSON *metadata = cJSON_CreateObject();
    nd_capture *taken = NULL, *opened = NULL;
    nd_operands body = {0};
    nd_buffer *sent;
    REQUIRE_OK(nd_buffers_use(&client->buffers, "scratch", &sent));
    REQUIRE_OK(nd_operands_hold(&body, "loader/at", &sent->tensor));
    REQUIRE(cJSON_AddStringToObject(metadata, "sources", sources));
    if (accepted(nd_checkpoint_gather(client, 1, &body, metadata, &taken))) {
        nd_image *image = NULL;
        nd_digits written, reread;
        const int file = new_file("", 0);
        REQUIRE_OK(nd_image_reserve(&image, &registry->memory, &client->heap.host, taken->bytes));
        REQUIRE_OK(nd_capture_copy(taken, image));
        REQUIRE_OK(nd_capture_write(taken, file, NULL, &(uint64_t){0}, &written));
        REQUIRE_OK(nd_capture_open(file, &opened));
        REQUIRE_OK(nd_capture_verify(opened));
        REQUIRE_OK(nd_capture_index(opened));
        REQUIRE_OK(nd_capture_write(opened, ND_NO_FILE, NULL, &(uint64_t){0}, &reread));
        REQUIRE(!strcmp(written.text, reread.text));
    }
    nd_capture_drop(taken);
    nd_operands_free(&body);
    cJSON_Delete(metadata);
    return opened;
}

static void restore(const nd_capture *contents, const cJSON *targets)
{
    nd_selection returned = {0};
    accepted(nd_checkpoint_select(contents, nd_json_member(targets, "return"), &returned));
    nd_selection_free(&returned);
    accepted(nd_checkpoint_restore(client, contents, targets));
}

static void try_json(const uint8_t *data, size_t size)
{
    nd_text text = text_of(data, size);
    nd_json targets;
    nd_capture_drop(take(text.data));
    if (accepted(nd_json_parse(&text, ND_DEFAULT_WIRE_LIMITS, &targets))) {
        nd_capture *contents = take(PARTS);
        REQUIRE_OK(nd_checkpoint_restore(client, contents, parts.root));
        restore(contents, targets.root);
        nd_capture_drop(contents);
    }
    nd_json_free(&targets);
}

/* ---- Files. Their checksum is not verified, since no mutation could keep it right. ---- */

static void export_part(const nd_capture *contents, const char *part)
{
    nd_selection selection = {0};
    nd_capture_source source = {contents};
    const bool selected = accepted(nd_checkpoint_select_part(contents, part, false, &selection));
    for (size_t i = 0; selected && i < selection.count; i++) {
        const nd_encoder_tensor *tensor = &selection.tensors[i];
        const uint64_t bytes = nd_spec_bytes(&tensor->spec);
        char last;
        if (bytes) REQUIRE_OK(nd_capture_read(&source, tensor->handle, bytes - 1, &last, 1));
    }
    nd_reader_close(&source.reader);
    nd_selection_free(&selection);
}

static void try_file(const uint8_t *data, size_t size)
{
    nd_capture *contents;
    if (accepted(nd_capture_open(new_file(data, size), &contents)) &&
        accepted(nd_capture_index(contents)) && accepted(nd_checkpoint_check_format(contents))) {
        export_part(contents, NULL);
        export_part(contents, "model");
        restore(contents, parts.root);
    }
    nd_capture_drop(contents);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    nd_place turn;
    nd_place_take(&turn, &client->queue);
    nd_place_await_turn(&turn);
    fill_client();
    (size && data[0] == '{' ? try_json : try_file)(data, size);
    nd_place_leave(&turn);
    nd_client_empty(client);
    REQUIRE(registry->memory.total.used == 0 && registry->memory.host.used == 0);
    return 0;
}
