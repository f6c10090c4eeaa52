#include "clients/cli/checkpoint/checkpoint.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

static nd_status system_failure(void)
{
    return nd_fail(ND_INTERNAL, "%s", strerror(errno));
}

void nd_checkpoint_close(nd_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->count; i++)
        free(checkpoint->tensors[i].name);
    free(checkpoint->tensors);
    nd_safetensors_free(&checkpoint->header);
    if (checkpoint->file) fclose(checkpoint->file);
    if (checkpoint->draft.file) nd_draft_discard(&checkpoint->draft);
}

/* ---- The list of tensors ---- */

nd_status nd_checkpoint_declare(nd_checkpoint *out, nd_key key, nd_spec spec)
{
    if ((out->count & (out->count - 1)) == 0) { /* the room doubles */
        nd_stored *grown = reallocarray(out->tensors, ND_MAX(2 * out->count, 1), sizeof *grown);
        if (!grown) return nd_no_host_memory();
        out->tensors = grown;
    }
    char *name;
    if (asprintf(&name, "%.*s%s", (int)key.length, key.stem, key.ending) < 0)
        return nd_no_host_memory();
    out->tensors[out->count++] = (nd_stored){name, spec};
    return nd_ok();
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const nd_stored *)left)->name, ((const nd_stored *)right)->name);
}

/* With wider elements first, every tensor is aligned. */
static int by_width(const void *left, const void *right)
{
    const nd_stored *a = left, *b = right;
    const int wider = (int)nd_dtype_size(b->spec.dtype) - (int)nd_dtype_size(a->spec.dtype);
    return wider ? wider : by_name(a, b);
}

static void sort(nd_checkpoint *checkpoint, int (*order)(const void *, const void *))
{
    if (checkpoint->count) qsort(checkpoint->tensors, checkpoint->count, sizeof(nd_stored), order);
}

/* Gives the tensors their offsets in their present order, then sorts them. Returns their end. */
static uint64_t place_from(nd_checkpoint *checkpoint, uint64_t offset)
{
    for (size_t i = 0; i < checkpoint->count; i++) {
        checkpoint->tensors[i].offset = offset;
        offset += nd_spec_bytes(&checkpoint->tensors[i].spec);
    }
    sort(checkpoint, by_name);
    return offset;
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

nd_status nd_checkpoint_read(const nd_checkpoint *in, uint64_t offset, void *dst, size_t bytes)
{
    if (fseeko(in->file, (off_t)offset, SEEK_SET)) return system_failure();
    if (bytes == 0 || fread(dst, 1, bytes, in->file) == bytes) return nd_ok();
    return ferror(in->file) ? system_failure()
                            : nd_fail(ND_BAD_REQUEST, "the file has become shorter");
}

nd_status nd_checkpoint_load(const nd_checkpoint *in, const nd_stored *tensor, numd_tensor *out)
{
    *out = nd_tensor_of(&tensor->spec);
    if (numd_tensor_alloc(out)) return nd_no_host_memory();
    return nd_checkpoint_read(in, tensor->offset, out->data, nd_spec_bytes(&tensor->spec));
}

static nd_status open_regular(const char *path, nd_checkpoint *out)
{
    /* Before opening it, which for a pipe would wait for its writer. */
    if (stat(path, &out->identity)) return system_failure();
    if (!S_ISREG(out->identity.st_mode))
        return nd_fail(ND_BAD_ARGUMENT, "this is not a regular file");
    out->file = fopen(path, "rbe");
    return out->file ? nd_ok() : system_failure();
}

static nd_status read_header_length(const nd_checkpoint *in, uint64_t *out)
{
    const uint64_t size = in->identity.st_size;
    char head[ND_SNIFF_BYTES] = {0};
    ND_TRY(nd_checkpoint_read(in, 0, head, ND_MIN(size, sizeof head)));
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

static nd_status read_header(nd_checkpoint *in, uint64_t length)
{
    nd_text text = {0};
    nd_status st = nd_text_reserve(&text, length) ? nd_ok() : nd_no_host_memory();
    if (!st.code) st = nd_checkpoint_read(in, ND_SAFETENSORS_LENGTH_BYTES, text.data, length);
    if (!st.code) {
        text.data[text.length = length] = '\0';
        st = nd_safetensors_read_header(&text, ND_DEFAULT_WIRE_LIMITS, &in->header);
    }
    nd_text_free(&text);
    return st;
}

nd_status nd_checkpoint_open(const char *path, nd_checkpoint *out)
{
    uint64_t length;
    ND_TRY(open_regular(path, out));
    ND_TRY(read_header_length(out, &length));
    ND_TRY(read_header(out, length));
    for (size_t i = 0; i < out->header.count; i++) {
        const nd_wire_tensor *tensor = &out->header.tensors[i];
        ND_TRY(nd_checkpoint_declare(out, nd_key_of(tensor->name, ""), tensor->spec));
    }
    const uint64_t size = out->identity.st_size;
    const uint64_t end = place_from(out, ND_SAFETENSORS_LENGTH_BYTES + length);
    if (size == end) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "the file %s: its header describes %" PRIu64 " bytes, but it has %" PRIu64,
                   size < end ? "is truncated" : "has trailing bytes", end, size);
}

/* ---- Writing ---- */

static nd_status print_header(const nd_checkpoint *checkpoint, const cJSON *metadata, nd_text *out)
{
    const size_t count = checkpoint->count;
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
            const nd_stored *tensor = &checkpoint->tensors[i];
            tensors[i] = (nd_encoder_tensor){tensor->name, tensor->spec};
            order[i] = &tensors[i];
        }
        st = nd_safetensors_write_header(out, order, count, metadata ? pairs : NULL);
    }
    free(tensors);
    free(order);
    free(pairs);
    return st;
}

static nd_status refuse_repeats(const nd_checkpoint *out)
{
    for (size_t i = 1; i < out->count; i++)
        if (!by_name(&out->tensors[i - 1], &out->tensors[i]))
            return nd_fail(ND_BAD_ARGUMENT, "two tensors would be named \"%.200s\"",
                           out->tensors[i].name);
    return nd_ok();
}

nd_status nd_checkpoint_begin(nd_checkpoint *out, const char *path, const cJSON *metadata)
{
    nd_text header = {0};
    sort(out, by_width);
    nd_status st = print_header(out, metadata, &header);
    place_from(out, header.length);
    if (!st.code) st = refuse_repeats(out);
    if (!st.code) st = nd_draft_open(path, &out->draft);
    if (!st.code) st = nd_checkpoint_write(out, 0, header.data, header.length);
    nd_text_free(&header);
    return st;
}

nd_status nd_checkpoint_write(nd_checkpoint *out, uint64_t offset, const void *src, size_t bytes)
{
    FILE *file = out->draft.file;
    if (fseeko(file, (off_t)offset, SEEK_SET)) return system_failure();
    return bytes == 0 || fwrite(src, 1, bytes, file) == bytes ? nd_ok() : system_failure();
}

nd_status nd_checkpoint_commit(nd_checkpoint *out)
{
    const nd_status st = nd_draft_commit(&out->draft);
    out->draft.file = NULL;
    return st;
}
