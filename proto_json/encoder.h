/* Writes a body piece by piece. A body is planned as a list of parts, each some text or a tensor,
 * and tensors are fetched from their source only as the body is read.
 *
 * Planning cannot fail halfway: the first failure is remembered for nd_encoder_status. */
#pragma once

#include "common/text.h"
#include "proto_json/triangles.h"

typedef struct nd_encoder nd_encoder;

nd_status nd_encoder_open(nd_tensor_source source, nd_encoder **out);
/* Accepts NULL. */
void nd_encoder_close(nd_encoder *encoder);

void nd_encoder_print(nd_encoder *encoder, const char *format, ...) ND_PRINTF(2);
/* Adds a JSON string, with its quotes. */
void nd_encoder_quote(nd_encoder *encoder, const char *string);
/* Adds a range of a tensor's bytes. */
void nd_encoder_add_bytes(nd_encoder *encoder, const void *handle, uint64_t offset,
                          uint64_t length);
/* Adds a range of the bytes that travel of a tensor, which may be packed. */
void nd_encoder_add_range(nd_encoder *encoder, const nd_encoder_tensor *tensor, uint64_t offset,
                          uint64_t length);
/* Adds one tensor as JSON ({"dtype", "shape", "data"}, nested), NPY or RAW. bf16 as NPY is
 * not_acceptable. */
void nd_encoder_add_tensor(nd_encoder *encoder, nd_format format, const nd_encoder_tensor *tensor);
/* Adds a tensor's values alone, as a flat JSON list. */
void nd_encoder_add_list(nd_encoder *encoder, const nd_encoder_tensor *tensor);
/* Adds a whole safetensors file. metadata is key, value, key, value, ..., NULL; or NULL for none.
 */
void nd_encoder_add_safetensors(nd_encoder *encoder, const nd_encoder_tensor *tensors, size_t count,
                                const char *const *metadata);
nd_status nd_encoder_status(const nd_encoder *encoder);
/* The bytes of memory that the plan takes. */
size_t nd_encoder_footprint(const nd_encoder *encoder);

/* A range of a tensor's bytes that the body holds as they are. It is never empty. */
typedef struct {
    const void *handle;
    uint64_t offset, length;
} nd_encoder_range;

/* Whether the body has tensors' bytes, none of which are packed or written as JSON. The next three
 * are for such a body, whose ranges are to travel some other way than its text. */
bool nd_encoder_has_only_ranges(const nd_encoder *encoder);
/* Gives false after the last. */
bool nd_encoder_get_range(const nd_encoder *encoder, size_t index, nd_encoder_range *out);
/* Gives the body without its ranges, and leaves the encoder as it is. */
const nd_text *nd_encoder_text(const nd_encoder *encoder);
void nd_encoder_drop_ranges(nd_encoder *encoder);

nd_length_bounds nd_encoder_bounds(const nd_encoder *encoder);
/* Bounds the length of one tensor as JSON. An empty one of shape [10^9, 0] is still long. */
nd_length_bounds nd_json_tensor_bounds(const nd_spec *spec);

/* Finds the exact length by writing the body and keeping nothing, then rewinds. Stops early, with
 * some length above give_up, once it is past that. */
nd_status nd_encoder_measure(nd_encoder *encoder, uint64_t give_up, uint64_t *length);

/* Fills dst, unless the body ends first: *length is below capacity only at the end. */
nd_status nd_encoder_read(nd_encoder *encoder, void *dst, size_t capacity, size_t *length);
