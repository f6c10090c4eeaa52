/* The bytes of a file, which is unpacked if it is gzipped, or of the members of a zip archive. */
#pragma once

#include "common/text.h"

typedef struct {
    nd_text bytes;   /* what has been read; the caller may set its length to 0 to drop it */
    uint64_t length; /* of all the bytes, or ND_UNKNOWN_LENGTH */
    struct gzFile_s *file;
    struct archive *zip;
} nd_source;

/* After either, the caller ends *out with nd_source_close whatever the outcome. */

/* "-" is standard input. */
nd_status nd_source_open(const char *path, nd_source *out);
/* Borrows zip until the source is closed. */
nd_status nd_source_open_zip(const nd_text *zip, nd_source *out);

/* Moves to an archive's next member. *path lasts until the next move, and is NULL at the end. */
nd_status nd_source_next(nd_source *source, const char **path);

/* Appends a chunk to source->bytes, or nothing at the end. Checksums come last, so the bytes can be
 * trusted only once that end has been read. */
nd_status nd_source_read(nd_source *source);
nd_status nd_source_read_rest(nd_source *source);

void nd_source_close(nd_source *source);
