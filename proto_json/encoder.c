/* All of a body's text is one string, and each tensor is an insert at some offset in it. */
#include "proto_json/encoder.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/json_writer.h"
#include "proto_json/npy.h"
#include "proto_json/safetensors.h"

#define JSON_OPENING "{\"dtype\": \"%s\", \"shape\": %s, \"data\": "
#define JSON_CLOSING "}"

typedef struct {
    size_t text_offset;
    const void *handle;
    bool as_json;
    nd_spec spec;              /* as JSON, or packed */
    uint64_t offset, length;   /* as bytes */
    nd_matrix_packing packing; /* of those bytes */
} insert;

struct nd_encoder {
    nd_tensor_source source;
    nd_status status;
    nd_text text;
    nd_text inserts; /* an array of them */

    size_t text_sent, current;
    uint64_t insert_sent; /* of the current insert */
    nd_json_writer writer;
};

static size_t insert_count(const nd_encoder *encoder)
{
    return encoder->inserts.length / sizeof(insert);
}

static const insert *insert_at(const nd_encoder *encoder, size_t i)
{
    return (const insert *)encoder->inserts.data + i;
}

static void add_insert(nd_encoder *encoder, insert next)
{
    next.text_offset = encoder->text.length;
    nd_text_append(&encoder->inserts, &next, sizeof next);
}

static void remember(nd_encoder *encoder, nd_status st)
{
    if (!encoder->status.code) encoder->status = st;
}

nd_status nd_encoder_open(nd_tensor_source source, nd_encoder **out)
{
    *out = calloc(1, sizeof **out);
    if (!*out) return nd_no_host_memory();
    (*out)->source = source;
    return nd_ok();
}

void nd_encoder_close(nd_encoder *encoder)
{
    if (!encoder) return;
    nd_text_free(&encoder->text);
    nd_text_free(&encoder->inserts);
    nd_json_writer_free(&encoder->writer);
    free(encoder);
}

void nd_encoder_print(nd_encoder *encoder, const char *format, ...)
{
    char *printed;
    va_list values;
    va_start(values, format);
    const int length = vasprintf(&printed, format, values);
    va_end(values);
    if (length < 0) {
        remember(encoder, nd_no_host_memory());
        return;
    }
    nd_text_append(&encoder->text, printed, (size_t)length);
    free(printed);
}

void nd_encoder_quote(nd_encoder *encoder, const char *string)
{
    nd_text_quote(&encoder->text, string);
}

void nd_encoder_add_bytes(nd_encoder *encoder, const void *handle, uint64_t offset, uint64_t length)
{
    nd_encoder_add_range(encoder, &(nd_encoder_tensor){.handle = handle}, offset, length);
}

void nd_encoder_add_range(nd_encoder *encoder, const nd_encoder_tensor *tensor, uint64_t offset,
                          uint64_t length)
{
    if (length)
        add_insert(
            encoder,
            (insert){
                .handle = tensor->handle, .spec = tensor->spec, offset, length, tensor->packing});
}

void nd_encoder_add_tensor(nd_encoder *encoder, nd_format format, const nd_encoder_tensor *tensor)
{
    const nd_spec *spec = &tensor->spec;
    if (format == ND_FORMAT_JSON) {
        nd_text_print(&encoder->text, JSON_OPENING, nd_dtype_name(spec->dtype),
                      nd_shape_show(&spec->shape).text);
        add_insert(encoder, (insert){.handle = tensor->handle, .as_json = true, .spec = *spec});
        nd_text_append(&encoder->text, JSON_CLOSING, strlen(JSON_CLOSING));
        return;
    }
    if (format == ND_FORMAT_NPY)
        remember(encoder, nd_npy_write_header(&encoder->text, spec));
    else if (format != ND_FORMAT_RAW)
        remember(encoder, nd_fail(ND_INTERNAL, "one tensor is written as JSON, .npy or raw bytes"));
    nd_encoder_add_range(encoder, tensor, 0, nd_triangles_of(spec, tensor->packing).bytes);
}

void nd_encoder_add_list(nd_encoder *encoder, const nd_encoder_tensor *tensor)
{
    const nd_spec flat = {tensor->spec.dtype, {1, {nd_shape_count(&tensor->spec.shape)}}};
    add_insert(encoder, (insert){.handle = tensor->handle, .as_json = true, .spec = flat});
}

void nd_encoder_add_safetensors(nd_encoder *encoder, const nd_encoder_tensor *tensors, size_t count,
                                const char *const *metadata)
{
    const nd_encoder_tensor **order = calloc(count + 1, sizeof(void *));
    if (!order) {
        remember(encoder, nd_no_host_memory());
        return;
    }
    /* With the widest first, every tensor is aligned. */
    size_t placed = 0;
    for (size_t size = sizeof(double); size; size /= 2) {
        for (size_t i = 0; i < count; i++) {
            if (nd_dtype_size(tensors[i].spec.dtype) == size) order[placed++] = &tensors[i];
        }
    }
    remember(encoder, nd_safetensors_write_header(&encoder->text, order, placed, metadata));
    for (size_t i = 0; i < placed; i++)
        nd_encoder_add_tensor(encoder, ND_FORMAT_RAW, order[i]);
    free(order);
}

nd_status nd_encoder_status(const nd_encoder *encoder)
{
    if (!encoder->status.code && (encoder->text.failed || encoder->inserts.failed))
        return nd_no_host_memory();
    return encoder->status;
}

size_t nd_encoder_footprint(const nd_encoder *encoder)
{
    return encoder->text.capacity + encoder->inserts.capacity;
}

bool nd_encoder_has_only_ranges(const nd_encoder *encoder)
{
    for (size_t i = 0; i < insert_count(encoder); i++)
        if (insert_at(encoder, i)->as_json || insert_at(encoder, i)->packing) return false;
    return insert_count(encoder) > 0;
}

bool nd_encoder_get_range(const nd_encoder *encoder, size_t index, nd_encoder_range *out)
{
    if (index >= insert_count(encoder)) return false;
    const insert *part = insert_at(encoder, index);
    *out = (nd_encoder_range){part->handle, part->offset, part->length};
    return true;
}

const nd_text *nd_encoder_text(const nd_encoder *encoder)
{
    return &encoder->text;
}

void nd_encoder_drop_ranges(nd_encoder *encoder)
{
    nd_text_free(&encoder->inserts);
}

static uint64_t saturating_sum(uint64_t a, uint64_t b)
{
    return a > UINT64_MAX - b ? UINT64_MAX : a + b;
}

static nd_length_bounds insert_bounds(const insert *part)
{
    if (part->as_json) return nd_json_data_bounds(&part->spec);
    return (nd_length_bounds){part->length, part->length};
}

nd_length_bounds nd_encoder_bounds(const nd_encoder *encoder)
{
    nd_length_bounds total = {encoder->text.length, encoder->text.length};
    for (size_t i = 0; i < insert_count(encoder); i++) {
        const nd_length_bounds part = insert_bounds(insert_at(encoder, i));
        total.least = saturating_sum(total.least, part.least);
        total.most = saturating_sum(total.most, part.most);
    }
    return total;
}

nd_length_bounds nd_json_tensor_bounds(const nd_spec *spec)
{
    const nd_length_bounds data = nd_json_data_bounds(spec);
    const int frame = snprintf(NULL, 0, JSON_OPENING JSON_CLOSING, nd_dtype_name(spec->dtype),
                               nd_shape_show(&spec->shape).text);
    return (nd_length_bounds){data.least + (uint64_t)frame, data.most + (uint64_t)frame};
}

/* capacity is not 0. *length is below it only at the insert's end. */
static nd_status read_insert(nd_encoder *encoder, const insert *part, char *dst, size_t capacity,
                             size_t *length)
{
    if (part->as_json) {
        if (!encoder->insert_sent)
            nd_json_writer_start(&encoder->writer, encoder->source, part->handle, &part->spec);
        return nd_json_writer_read(&encoder->writer, dst, capacity, length);
    }
    *length = ND_MIN(capacity, part->length - encoder->insert_sent);
    if (!*length) return nd_ok();
    const nd_triangles triangles = nd_triangles_of(&part->spec, part->packing);
    return nd_pack(&triangles, encoder->source, part->handle, part->offset + encoder->insert_sent,
                   dst, *length);
}

/* Copies the text that comes before the current insert, or after the last. */
static size_t read_text(nd_encoder *encoder, const insert *next, char *dst, size_t capacity)
{
    const size_t end = next ? next->text_offset : encoder->text.length;
    const size_t length = ND_MIN(capacity, end - encoder->text_sent);
    if (length) memcpy(dst, encoder->text.data + encoder->text_sent, length);
    encoder->text_sent += length;
    return length;
}

nd_status nd_encoder_read(nd_encoder *encoder, void *dst, size_t capacity, size_t *length)
{
    char *out = dst;
    *length = 0;
    ND_TRY(nd_encoder_status(encoder));
    while (*length < capacity) {
        const bool more = encoder->current < insert_count(encoder);
        const insert *part = more ? insert_at(encoder, encoder->current) : NULL;
        *length += read_text(encoder, part, out + *length, capacity - *length);
        if (!part || *length == capacity) break;

        size_t got = 0;
        ND_TRY(read_insert(encoder, part, out + *length, capacity - *length, &got));
        *length += got;
        encoder->insert_sent += got;
        if (*length == capacity) break;
        encoder->current++;
        encoder->insert_sent = 0;
    }
    return nd_ok();
}

/* Adds an insert's length to *total, unless that passes give_up first. */
static nd_status measure_insert(nd_encoder *encoder, const insert *part, uint64_t give_up,
                                uint64_t *total)
{
    const nd_length_bounds bounds = insert_bounds(part);
    if (bounds.least == bounds.most) {
        *total = saturating_sum(*total, bounds.least);
        return nd_ok();
    }
    char scratch[8192];
    nd_json_writer_start(&encoder->writer, encoder->source, part->handle, &part->spec);
    for (size_t got = sizeof scratch; got == sizeof scratch && *total <= give_up;) {
        ND_TRY(nd_json_writer_read(&encoder->writer, scratch, sizeof scratch, &got));
        *total = saturating_sum(*total, got);
    }
    return nd_ok();
}

nd_status nd_encoder_measure(nd_encoder *encoder, uint64_t give_up, uint64_t *length)
{
    ND_TRY(nd_encoder_status(encoder));
    encoder->text_sent = encoder->current = encoder->insert_sent = 0;
    *length = nd_encoder_bounds(encoder).least;
    if (*length > give_up) return nd_ok();

    *length = encoder->text.length;
    for (size_t i = 0; i < insert_count(encoder); i++)
        ND_TRY(measure_insert(encoder, insert_at(encoder, i), give_up, length));
    return nd_ok();
}
