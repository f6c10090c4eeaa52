#include "clients/cli/checkpoint/checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>

#include "clients/cli/checkpoint/foreign.h"

void nd_checkpoint_close(nd_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->count; i++)
        free(checkpoint->tensors[i].name);
    free(checkpoint->tensors);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        nd_shard *shard = &checkpoint->shards[i];
        nd_safetensors_free(&shard->header);
        cJSON_Delete(shard->foreign);
        if (shard->file) fclose(shard->file);
    }
    free(checkpoint->shards);
    if (checkpoint->draft.file) nd_draft_discard(&checkpoint->draft);
}

/* ---- The list of tensors ---- */

nd_status nd_checkpoint_declare(nd_checkpoint *out, const nd_stored *from, const char *ending,
                                nd_spec spec)
{
    if ((out->count & (out->count - 1)) == 0) { /* the room doubles */
        nd_stored *grown = reallocarray(out->tensors, ND_MAX(2 * out->count, 1), sizeof *grown);
        if (!grown) return nd_no_host_memory();
        out->tensors = grown;
    }
    char *name;
    if (asprintf(&name, "%s%s", from->name, ending) < 0) return nd_no_host_memory();
    out->tensors[out->count++] = (nd_stored){name, spec, from->shard};
    return nd_ok();
}

nd_status nd_checkpoint_declare_copy(nd_checkpoint *out, const nd_stored *from)
{
    ND_TRY(nd_checkpoint_declare(out, from, "", from->spec));
    out->tensors[out->count - 1].offset = from->offset;
    out->tensors[out->count - 1].foreign = from->foreign;
    return nd_ok();
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const nd_stored *)left)->name, ((const nd_stored *)right)->name);
}

uint64_t nd_checkpoint_bytes(const nd_checkpoint *checkpoint)
{
    uint64_t total = 0;
    for (size_t i = 0; i < checkpoint->count; i++)
        total += nd_spec_bytes(&checkpoint->tensors[i].spec);
    return total;
}

nd_status nd_checkpoint_sort(nd_checkpoint *checkpoint)
{
    nd_stored *tensors = checkpoint->tensors;
    if (checkpoint->count) qsort(tensors, checkpoint->count, sizeof *tensors, by_name);
    for (size_t i = 1; i < checkpoint->count; i++)
        if (!by_name(&tensors[i - 1], &tensors[i]))
            return nd_fail(ND_BAD_ARGUMENT, "two tensors would be named \"%.200s\"",
                           tensors[i].name);
    return nd_ok();
}

static int compare_key(const void *wanted, const void *tensor)
{
    const nd_key *key = wanted;
    const char *name = ((const nd_stored *)tensor)->name;
    const int order = strncmp(key->stem, name, key->length);
    return order ? order : strcmp(key->ending, name + key->length);
}

const nd_stored *nd_checkpoint_find(const nd_checkpoint *checkpoint, nd_key key)
{
    if (checkpoint->count == 0) return NULL;
    return bsearch(&key, checkpoint->tensors, checkpoint->count, sizeof(nd_stored), compare_key);
}

/* ---- Reading ---- */

static nd_status read_at(const nd_shard *in, uint64_t offset, void *dst, size_t bytes)
{
    if (fseeko(in->file, (off_t)offset, SEEK_SET)) return nd_system_failure();
    if (bytes == 0 || fread(dst, 1, bytes, in->file) == bytes) return nd_ok();
    return ferror(in->file) ? nd_system_failure()
                            : nd_fail(ND_BAD_REQUEST, "the file has become shorter");
}

nd_status nd_checkpoint_read(const nd_checkpoint *in, const nd_stored *tensor, uint64_t offset,
                             void *dst, size_t bytes)
{
    return read_at(&in->shards[tensor->shard], tensor->offset + offset, dst, bytes);
}

nd_status nd_checkpoint_load(const nd_checkpoint *in, const nd_stored *tensor, numd_tensor *out)
{
    *out = nd_tensor_of(&tensor->spec);
    if (numd_tensor_alloc(out)) return nd_no_host_memory();
    return nd_checkpoint_read(in, tensor, 0, out->data, nd_spec_bytes(&tensor->spec));
}

static nd_status open_regular(const char *path, nd_shard *out)
{
    struct stat about;
    /* Before opening it, which for a pipe would wait for its writer. */
    if (stat(path, &about)) return nd_system_failure();
    if (!S_ISREG(about.st_mode)) return nd_fail(ND_BAD_ARGUMENT, "this is not a regular file");
    out->size = about.st_size;
    out->file = fopen(path, "rbe");
    return out->file ? nd_ok() : nd_system_failure();
}

static nd_status read_header_length(const nd_shard *in, uint64_t *out)
{
    const uint64_t size = in->size;
    char head[ND_SNIFF_BYTES] = {0};
    ND_TRY(read_at(in, 0, head, ND_MIN(size, sizeof head)));
    memcpy(out, head, sizeof *out);
    if (size <= sizeof *out)
        return nd_fail(ND_BAD_REQUEST, "the file is truncated: it has only %" PRIu64 " bytes",
                       size);
    if (nd_format_sniff(head, ND_MIN(size, sizeof head)) != ND_FORMAT_SAFETENSORS ||
        *out > ND_DEFAULT_WIRE_LIMITS.structure)
        return nd_fail(ND_BAD_REQUEST, "this is not a safetensors file");
    if (*out <= size - sizeof *out) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "the file is truncated: it ends inside its header, after %" PRIu64 " bytes",
                   size);
}

static nd_status read_header(nd_shard *in, uint64_t length)
{
    nd_text text = {0};
    nd_status st = nd_text_reserve(&text, length) ? nd_ok() : nd_no_host_memory();
    if (!st.code) st = read_at(in, ND_SAFETENSORS_LENGTH_BYTES, text.data, length);
    if (!st.code) {
        text.data[text.length = length] = '\0';
        st = nd_foreign_disguise(&text, &in->foreign);
    }
    if (!st.code) st = nd_safetensors_read_header(&text, ND_DEFAULT_WIRE_LIMITS, &in->header);
    nd_text_free(&text);
    return st;
}

nd_status nd_checkpoint_open(const char *path, nd_checkpoint *out)
{
    nd_shard *shards = reallocarray(out->shards, out->shard_count + 1, sizeof *shards);
    if (!shards) return nd_no_host_memory();
    out->shards = shards;
    const size_t number = out->shard_count++;
    nd_shard *shard = &shards[number];
    *shard = (nd_shard){0};

    uint64_t length;
    ND_TRY(open_regular(path, shard));
    ND_TRY(read_header_length(shard, &length));
    ND_TRY(read_header(shard, length));
    uint64_t end = ND_SAFETENSORS_LENGTH_BYTES + length;
    for (size_t i = 0; i < shard->header.count; i++) {
        const nd_wire_tensor *tensor = &shard->header.tensors[i];
        const nd_stored stored = {(char *)tensor->name, tensor->spec, number, end,
                                  nd_member(shard->foreign, tensor->name)};
        ND_TRY(nd_checkpoint_declare_copy(out, &stored));
        end += nd_spec_bytes(&tensor->spec);
    }
    const uint64_t size = shard->size;
    if (size == end) return nd_checkpoint_sort(out);
    return nd_fail(ND_BAD_REQUEST,
                   "the file %s: its header describes %" PRIu64 " bytes, but it has %" PRIu64,
                   size < end ? "is truncated" : "has trailing bytes", end, size);
}

/* ---- Writing ---- */

static nd_status print_header(nd_stored *const *stored, size_t count, const cJSON *metadata,
                              nd_text *out)
{
    nd_encoder_tensor *tensors = calloc(count + 1, sizeof *tensors);
    const nd_encoder_tensor **order = calloc(count + 1, sizeof(const nd_encoder_tensor *));
    const char **pairs = calloc(2 * (size_t)cJSON_GetArraySize(metadata) + 1, sizeof *pairs);
    nd_status st = nd_no_host_memory();
    if (tensors && order && pairs) {
        const char **next = pairs;
        for (const cJSON *item = metadata ? metadata->child : NULL; item; item = item->next) {
            *next++ = item->string;
            *next++ = item->valuestring;
        }
        for (size_t i = 0; i < count; i++) {
            tensors[i] = (nd_encoder_tensor){stored[i]->name, stored[i]->spec};
            order[i] = &tensors[i];
        }
        st = nd_safetensors_write_header(out, order, count, metadata ? pairs : NULL);
    }
    free(tensors);
    free(order);
    free(pairs);
    return st.code ? st : nd_foreign_restore(out, stored, count);
}

/* With wider elements first, every tensor is aligned. */
static int by_width(const void *left, const void *right)
{
    const nd_stored *a = *(nd_stored *const *)left, *b = *(nd_stored *const *)right;
    const int wider = (int)nd_dtype_size(b->spec.dtype) - (int)nd_dtype_size(a->spec.dtype);
    return wider ? wider : by_name(a, b);
}

/* Prints a shard's header, and gives its tensors their offsets. */
static nd_status lay_out(nd_checkpoint *out, size_t shard, const cJSON *metadata, nd_text *header)
{
    nd_stored **order = calloc(out->count + 1, sizeof(nd_stored *));
    if (!order) return nd_no_host_memory();
    size_t count = 0;
    for (size_t i = 0; i < out->count; i++)
        if (out->tensors[i].shard == shard) order[count++] = &out->tensors[i];
    qsort(order, count, sizeof(nd_stored *), by_width);
    const nd_status st = print_header(order, count, metadata, header);
    uint64_t offset = header->length;
    for (size_t i = 0; i < count; i++) {
        order[i]->offset = offset;
        offset += nd_spec_bytes(&order[i]->spec);
    }
    free(order);
    return st;
}

nd_status nd_checkpoint_begin(nd_checkpoint *out, size_t shard, const char *path,
                              const cJSON *metadata)
{
    nd_text header = {0};
    nd_status st = lay_out(out, shard, metadata, &header);
    if (!st.code) st = nd_draft_open(path, &out->draft);
    if (!st.code) st = nd_checkpoint_write(out, 0, header.data, header.length);
    nd_text_free(&header);
    return st;
}

nd_status nd_checkpoint_write(nd_checkpoint *out, uint64_t offset, const void *src, size_t bytes)
{
    FILE *file = out->draft.file;
    if (fseeko(file, (off_t)offset, SEEK_SET)) return nd_system_failure();
    return bytes == 0 || fwrite(src, 1, bytes, file) == bytes ? nd_ok() : nd_system_failure();
}

nd_status nd_checkpoint_commit(nd_checkpoint *out)
{
    const nd_status st = nd_draft_commit(&out->draft);
    out->draft.file = NULL;
    return st;
}
