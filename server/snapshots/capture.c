#include "server/snapshots/capture.h"

#include <stdio.h>
#include <stdlib.h>

#include "proto_json/safetensors.h"
#include "proto_json/triangles.h"
#include "server/snapshots/disk.h"

/* Copies are fastest between aligned addresses. */
#define ALIGNMENT 256
/* Blocks are let go of after each batch, so a step need not wait for more than its own state. */
#define BATCH_BYTES (256 * ND_MIB)

/* ---- Listing ---- */

static nd_status make_empty(int file, nd_capture **out)
{
    *out = malloc(sizeof **out);
    if (!*out) return nd_no_host_memory();
    **out = (nd_capture){.file = file, .holders = 1};
    return nd_ok();
}

nd_status nd_capture_new(nd_capture **out)
{
    ND_TRY(make_empty(ND_NO_FILE, out));
    nd_capture_note(*out, "", "checksum", ND_BLANK_CHECKSUM); /* first, which gives it its offset */
    return nd_ok();
}

nd_capture *nd_capture_hold(nd_capture *capture)
{
    capture->holders++;
    return capture;
}

void nd_capture_drop(nd_capture *capture)
{
    if (!capture || --capture->holders > 0) return;
    for (size_t i = 0; i < capture->count; i++) {
        free(capture->tensors[i].name);
        nd_block_let_go(capture->tensors[i].block);
    }
    free(capture->tensors);
    free(capture->by_name);
    nd_text_free(&capture->metadata);
    nd_image_free(capture->image);
    nd_file_close(capture->file);
    nd_charge_refund(&capture->record);
    free(capture);
}

static uint64_t aligned_bytes(const nd_spec *spec)
{
    return (uint64_t)nd_round_up((int64_t)nd_spec_bytes(spec), ALIGNMENT);
}

/* A tensor without a block is one that lies in the capture's file. */
nd_status nd_capture_add(nd_capture *capture, const char *prefix, const char *name,
                         const nd_tensor *tensor)
{
    if (capture->count == capture->capacity) {
        const size_t capacity = ND_MAX(2 * capture->capacity, 16);
        nd_captured *grown = reallocarray(capture->tensors, capacity, sizeof *grown);
        if (!grown) return nd_no_host_memory();
        capture->tensors = grown;
        capture->capacity = capacity;
    }
    char *joined = malloc(strlen(prefix) + strlen(name) + 1);
    if (!joined) return nd_no_host_memory();
    stpcpy(stpcpy(joined, prefix), name);
    nd_block *block = tensor->block ? nd_block_hold_still(tensor->block) : NULL;
    capture->tensors[capture->count++] = (nd_captured){joined, tensor->spec, block, tensor->offset};
    capture->bytes += aligned_bytes(&tensor->spec);
    return nd_ok();
}

void nd_capture_note(nd_capture *capture, const char *prefix, const char *key, const char *value)
{
    nd_text_append(&capture->metadata, prefix, strlen(prefix));
    nd_text_append(&capture->metadata, key, strlen(key) + 1);
    nd_text_append(&capture->metadata, value, strlen(value) + 1);
}

const char *nd_capture_next_key(const nd_capture *capture, const char *previous)
{
    const nd_text *text = &capture->metadata;
    const char *key = previous ? nd_capture_value_at(nd_capture_value_at(previous)) : text->data;
    return key && key < text->data + text->length ? key : NULL;
}

const char *nd_capture_value(const nd_capture *capture, const char *key)
{
    for (const char *each = NULL; (each = nd_capture_next_key(capture, each));)
        if (!strcmp(each, key)) return nd_capture_value_at(each);
    return NULL;
}

const char **nd_capture_list_metadata(const nd_capture *capture)
{
    size_t strings = 0;
    for (const char *key = NULL; (key = nd_capture_next_key(capture, key));)
        strings += 2;
    const char **list = calloc(strings + 1, sizeof(char *)), **next = list;
    for (const char *key = NULL; list && (key = nd_capture_next_key(capture, key)); next += 2)
        next[0] = key, next[1] = nd_capture_value_at(key);
    return list;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(const nd_captured *const *)a)->name, (*(const nd_captured *const *)b)->name);
}

nd_status nd_capture_index(nd_capture *capture)
{
    const nd_captured **sorted = capture->by_name =
        calloc(capture->count + 1, sizeof(nd_captured *));
    if (!sorted) return nd_no_host_memory();
    for (size_t i = 0; i < capture->count; i++)
        sorted[i] = &capture->tensors[i];
    qsort(sorted, capture->count, sizeof(nd_captured *), compare_names);
    for (size_t i = 1; i < capture->count; i++)
        if (!compare_names(&sorted[i - 1], &sorted[i]))
            return nd_fail(ND_BAD_ARGUMENT, "two tensors have the key \"%.200s\"", sorted[i]->name);
    return nd_ok();
}

const nd_captured *nd_capture_find(const nd_capture *capture, const char *name)
{
    const nd_captured *wanted = &(nd_captured){(char *)name};
    const nd_captured **found =
        bsearch(&wanted, capture->by_name, capture->count, sizeof(nd_captured *), compare_names);
    return found ? *found : NULL;
}

uint64_t nd_capture_footprint(const nd_capture *capture)
{
    uint64_t bytes = capture->metadata.capacity +
                     capture->capacity * (sizeof(nd_captured) + sizeof(nd_captured *));
    for (size_t i = 0; i < capture->count; i++)
        bytes += strlen(capture->tensors[i].name);
    return bytes;
}

uint64_t nd_capture_bound(const nd_capture *capture)
{
    return capture->bytes + nd_capture_footprint(capture);
}

/* ---- Copying to an image ---- */

/* Copies the next batch, and moves *next and *at past it. */
static nd_status copy_batch(nd_capture *capture, nd_stream *stream, size_t *next, uint64_t *at)
{
    nd_status st = nd_ok();
    const size_t first = *next;
    for (const uint64_t start = *at;
         *next < capture->count && *at - start < BATCH_BYTES && !st.code;) {
        nd_captured *tensor = &capture->tensors[(*next)++];
        st = nd_image_save(capture->image, *at, stream, tensor->block, tensor->offset,
                           nd_spec_bytes(&tensor->spec));
        tensor->offset = *at;
        *at += aligned_bytes(&tensor->spec);
    }
    const nd_status waited = nd_stream_wait(stream);
    for (size_t i = first; i < *next; i++) {
        nd_block_let_go(capture->tensors[i].block);
        capture->tensors[i].block = NULL;
    }
    return st.code ? st : waited;
}

nd_status nd_capture_copy(nd_capture *capture, nd_image *image)
{
    nd_device *device = image->memory->device;
    nd_stream *stream;
    capture->image = image;
    ND_TRY(device->open_stream(device, &stream));
    nd_status st = nd_ok();
    uint64_t at = 0;
    for (size_t next = 0; next < capture->count && !st.code;)
        st = copy_batch(capture, stream, &next, &at);
    device->close_stream(stream);
    if (st.code || device->healthy(device)) return st;
    return nd_fail(ND_DEVICE_ERROR, "the GPU has faulted, so what was read from it is not kept");
}

/* ---- Reading ---- */

nd_status nd_capture_read(void *context, const void *handle, uint64_t offset, void *dst,
                          size_t length)
{
    nd_capture_source *source = context;
    const nd_capture *capture = source->capture;
    const nd_captured *tensor = handle;
    offset += tensor->offset;
    if (tensor->block) return nd_reader_read(&source->reader, tensor->block, offset, dst, length);
    if (!capture->image) return nd_file_read_at(capture->file, offset, dst, length);
    nd_image_read(capture->image, offset, dst, length);
    return nd_ok();
}

nd_status nd_capture_load(const nd_capture *capture, const nd_captured *tensor, nd_stream *stream,
                          nd_writer *writer, nd_block *block, uint64_t offset)
{
    const uint64_t bytes = nd_spec_bytes(&tensor->spec);
    if (capture->image)
        return nd_image_load(capture->image, tensor->offset, stream, block, offset, bytes);
    if (block->on_host)
        return nd_file_read_at(capture->file, tensor->offset, (char *)block->data + offset, bytes);
    char *piece = malloc(ND_SNAPSHOT_PIECE);
    nd_status st = piece ? nd_writer_seek(writer, block, offset) : nd_no_host_memory();
    for (uint64_t at = 0; at < bytes && !st.code; at += ND_SNAPSHOT_PIECE) {
        const size_t length = ND_MIN(bytes - at, ND_SNAPSHOT_PIECE);
        st = nd_file_read_at(capture->file, tensor->offset + at, piece, length);
        if (!st.code) st = nd_writer_append(writer, block, piece, length);
    }
    free(piece);
    return st;
}

/* ---- Writing a file ---- */

static nd_status plan(const nd_capture *capture, nd_encoder *encoder)
{
    ND_TRY(nd_text_status(&capture->metadata));
    nd_encoder_tensor *tensors = calloc(capture->count + 1, sizeof *tensors);
    const char **metadata = nd_capture_list_metadata(capture);
    const bool has_memory = tensors && metadata;
    if (has_memory) {
        for (size_t i = 0; i < capture->count; i++) {
            const nd_captured *tensor = &capture->tensors[i];
            tensors[i] = (nd_encoder_tensor){tensor->name, tensor->spec, tensor};
        }
        nd_encoder_add_safetensors(encoder, tensors, capture->count, metadata);
    }
    free(tensors);
    free(metadata);
    return has_memory ? nd_encoder_status(encoder) : nd_no_host_memory();
}

/* What is hashed is the copy that is written, so mapped memory that changes cannot spoil it. */
static nd_status stream(nd_encoder *encoder, int file, const atomic_bool *cancelled,
                        nd_checksum *checksum)
{
    char *piece = malloc(ND_SNAPSHOT_PIECE);
    nd_status st = piece ? nd_ok() : nd_no_host_memory();
    for (size_t length = ND_SNAPSHOT_PIECE; length == ND_SNAPSHOT_PIECE && !st.code;) {
        st = cancelled && *cancelled ? nd_fail(ND_NOT_FOUND, "it was deleted meanwhile")
                                     : nd_encoder_read(encoder, piece, ND_SNAPSHOT_PIECE, &length);
        if (st.code) break;
        nd_checksum_add(checksum, piece, length);
        if (file != ND_NO_FILE) st = nd_file_append(file, piece, length);
    }
    free(piece);
    return st;
}

nd_status nd_capture_write(const nd_capture *capture, int file, const atomic_bool *cancelled,
                           uint64_t *bytes, nd_digits *digits)
{
    nd_capture_source source = {capture};
    nd_encoder *encoder = NULL;
    nd_checksum checksum;
    nd_status st = nd_checksum_open(&checksum);
    if (!st.code) st = nd_encoder_open((nd_tensor_source){&source, nd_capture_read}, &encoder);
    if (!st.code) st = plan(capture, encoder);
    if (!st.code) st = stream(encoder, file, cancelled, &checksum);
    if (!st.code) *bytes = checksum.length, *digits = nd_checksum_digits(&checksum);
    nd_encoder_close(encoder);
    nd_reader_close(&source.reader);
    nd_checksum_close(&checksum);
    if (st.code || file == ND_NO_FILE) return st;
    return nd_file_overwrite(file, ND_CHECKSUM_OFFSET, digits->text, strlen(digits->text));
}

/* ---- Opening a file ---- */

static nd_status list_header(nd_capture *capture, const nd_safetensors_header *header, uint64_t at,
                             uint64_t size)
{
    for (const cJSON *key = header->metadata ? header->metadata->child : NULL; key; key = key->next)
        nd_capture_note(capture, "", key->string, key->valuestring);
    for (size_t i = 0; i < header->count; i++) {
        const nd_wire_tensor *tensor = &header->tensors[i];
        ND_TRY(nd_capture_add(capture, "", tensor->name, &(nd_tensor){tensor->spec, NULL, at}));
        at += nd_wire_bytes(tensor);
    }
    if (at != size) return nd_fail(ND_BAD_REQUEST, "its length is not what its header says");
    return nd_text_status(&capture->metadata);
}

static nd_status read_header(nd_capture *capture)
{
    uint64_t size, length = UINT64_MAX;
    ND_TRY(nd_file_size(capture->file, &size));
    if (size > sizeof length) ND_TRY(nd_file_read_at(capture->file, 0, &length, sizeof length));
    /* The second bound only keeps a damaged length from filling the host. */
    if (length > size - sizeof length || length > ND_GIB)
        return nd_fail(ND_BAD_REQUEST, "it ends within its header");

    nd_text text = {0};
    nd_safetensors_header header = {0};
    nd_status st = nd_text_reserve(&text, length)
                       ? nd_file_read_at(capture->file, sizeof length, text.data, length)
                       : nd_no_host_memory();
    if (!st.code) {
        text.data[text.length = length] = '\0';
        st = nd_safetensors_read_header(&text, (nd_wire_limits){ND_GIB, .nesting = 4}, &header);
    }
    if (!st.code) st = list_header(capture, &header, sizeof length + length, size);
    nd_safetensors_free(&header);
    nd_text_free(&text);
    return st;
}

nd_status nd_capture_open(int file, nd_capture **out)
{
    nd_status st = make_empty(file, out);
    if (st.code) nd_file_close(file);
    if (!st.code) st = read_header(*out);
    if (!st.code) return st;
    nd_capture_drop(*out);
    *out = NULL;
    return st;
}

nd_status nd_capture_verify(const nd_capture *capture)
{
    const char *stated = nd_capture_value(capture, "checksum");
    char *piece = malloc(ND_SNAPSHOT_PIECE);
    nd_checksum checksum;
    uint64_t size = 0;
    nd_status st = nd_checksum_open(&checksum);
    if (!st.code) st = piece ? nd_file_size(capture->file, &size) : nd_no_host_memory();
    while (!st.code && checksum.length < size) {
        const size_t length = ND_MIN(size - checksum.length, ND_SNAPSHOT_PIECE);
        st = nd_file_read_at(capture->file, checksum.length, piece, length);
        if (!st.code) nd_checksum_add(&checksum, piece, length);
    }
    if (!st.code && (!stated || strcmp(stated, nd_checksum_digits(&checksum).text)))
        st = nd_fail(ND_BAD_REQUEST, "its checksum does not match its contents");
    nd_checksum_close(&checksum);
    free(piece);
    return st;
}
