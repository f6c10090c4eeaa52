/* Named tensors and metadata as they were at one moment: the contents of a snapshot or a
 * checkpoint. The tensors' bytes lie in the blocks that they were listed from, in an image that
 * they have been copied to, or in a file. Once it is no longer being added to or copied, any number
 * of threads may read a capture. */
#pragma once

#include "proto_json/encoder.h"
#include "server/core/image.h"
#include "server/core/transfer.h"
#include "server/snapshots/format.h"

typedef struct {
    char *name;
    nd_spec spec;
    nd_block *block; /* held still; NULL once the bytes lie elsewhere */
    uint64_t offset; /* in the block, the image or the file */
} nd_captured;

typedef struct nd_capture {
    nd_captured *tensors;
    size_t count, capacity;
    const nd_captured **by_name; /* NULL until it is indexed */
    nd_text metadata;            /* key, NUL, value, NUL, ... */
    uint64_t bytes;              /* that an image of it takes */
    /* So many of the first bytes are likely to be written again, in so many seconds. */
    uint64_t urgent_bytes;
    double next_write;
    nd_image *image;  /* owned; or NULL */
    int file;         /* owned; or ND_NO_FILE */
    nd_charge record; /* for whoever keeps it long to charge */
    atomic_uint holders;
} nd_capture;

/* It starts with a place for its checksum. The caller ends *out with nd_capture_drop. */
nd_status nd_capture_new(nd_capture **out);
nd_capture *nd_capture_hold(nd_capture *capture);
/* Accepts NULL. */
void nd_capture_drop(nd_capture *capture);

/* Adds a tensor under prefix and name joined. Whoever would change its block waits until it has
 * been copied, or the capture has been dropped. Needs the client's turn or a pause. */
nd_status nd_capture_add(nd_capture *capture, const char *prefix, const char *name,
                         const nd_tensor *tensor);
/* A failure shows in the status of the metadata's text. */
void nd_capture_note(nd_capture *capture, const char *prefix, const char *key, const char *value);

/* Walks the metadata: gives the key after previous, or with NULL the first; NULL at the end. */
const char *nd_capture_next_key(const nd_capture *capture, const char *previous);
static inline const char *nd_capture_value_at(const char *key)
{
    return key + strlen(key) + 1;
}
/* Returns NULL if there is none. */
const char *nd_capture_value(const nd_capture *capture, const char *key);

/* Gives key, value, ..., NULL, as an encoder takes them, for the caller to free; or NULL. */
const char **nd_capture_list_metadata(const nd_capture *capture);

/* Call this after the last tensor has been added. It refuses a name that two of them have. */
nd_status nd_capture_index(nd_capture *capture);
/* Returns NULL if an indexed capture has no tensor of that name. */
const nd_captured *nd_capture_find(const nd_capture *capture, const char *name);

/* About how much host memory it takes besides its tensors, and how long its file would be. */
uint64_t nd_capture_footprint(const nd_capture *capture);
uint64_t nd_capture_bound(const nd_capture *capture);

/* Takes over an image of at least the capture's bytes, and copies the tensors there in the order in
 * which they were added, letting go of their blocks as it goes. After a failure the capture can
 * only be dropped. */
nd_status nd_capture_copy(nd_capture *capture, nd_image *image);

/* Fills an empty file with it, as safetensors with a checksum; or with ND_NO_FILE only says what
 * one would hold. It gives up once *cancelled, which may be NULL, is set. */
nd_status nd_capture_write(const nd_capture *capture, int file, const atomic_bool *cancelled,
                           uint64_t *bytes, nd_digits *digits);
/* Takes over a file that was written so, whatever the outcome, and reads its header. */
nd_status nd_capture_open(int file, nd_capture **out);
/* Reads all of the capture's file, and fails with bad_request unless it has its checksum. */
nd_status nd_capture_verify(const nd_capture *capture);

/* An encoder's source of tensors, whose handles are those of the capture. Start it at {capture},
 * and close its reader. */
typedef struct {
    const nd_capture *capture;
    nd_reader reader;
} nd_capture_source;
nd_status nd_capture_read(void *context, const void *handle, uint64_t offset, void *dst,
                          size_t length);

/* Copies a tensor that lies in an image or a file into a block, from offset. The copy is done once
 * the stream has been waited for and the writer has been finished. */
nd_status nd_capture_load(const nd_capture *capture, const nd_captured *tensor, nd_stream *stream,
                          nd_writer *writer, nd_block *block, uint64_t offset);
