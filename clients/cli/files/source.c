/* libarchive reads zip archives. Gzip is left to zlib, since libarchive's gzip filter does not
 * compare the checksum, and would pass off a damaged file's numbers as sound. */
#include "clients/cli/files/source.h"

#include <archive.h>
#include <archive_entry.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "proto_json/decoder.h"

#define CHUNK_BYTES (256 * ND_KIB)

nd_status nd_source_open(const char *path, nd_source *out)
{
    *out = (nd_source){.length = ND_UNKNOWN_LENGTH};
    const bool named = strcmp(path, "-");
    const int descriptor = named ? open(path, O_RDONLY | O_CLOEXEC) : dup(STDIN_FILENO);
    if (descriptor < 0) return nd_fail(ND_NOT_FOUND, "%s", strerror(errno));
    if (!(out->file = gzdopen(descriptor, "rb"))) {
        close(descriptor);
        return nd_no_host_memory();
    }
    struct stat info;
    if (named && !fstat(descriptor, &info) && S_ISREG(info.st_mode) && gzdirect(out->file))
        out->length = (uint64_t)info.st_size;
    return nd_ok();
}

static nd_status refuse_zip(const nd_source *source)
{
    const char *reason = archive_error_string(source->zip);
    if (!reason) reason = "no reason is given";
    return nd_fail(ND_BAD_REQUEST, "the zip archive is truncated or corrupt (%.*s)",
                   (int)strcspn(reason, "\n"), reason);
}

nd_status nd_source_open_zip(const nd_text *zip, nd_source *out)
{
    *out = (nd_source){.length = ND_UNKNOWN_LENGTH, .zip = archive_read_new()};
    if (!out->zip) return nd_no_host_memory();
    /* This reader starts from the directory at the end, and so notices that members are missing. */
    archive_read_support_format_zip_seekable(out->zip);
    return archive_read_open_memory(out->zip, zip->data, zip->length) ? refuse_zip(out) : nd_ok();
}

nd_status nd_source_next(nd_source *source, const char **path)
{
    struct archive_entry *entry;
    const int result = archive_read_next_header(source->zip, &entry);
    *path = NULL;
    source->bytes.length = 0;
    if (result == ARCHIVE_EOF) return nd_ok();
    if (result != ARCHIVE_OK || !(*path = archive_entry_pathname(entry))) return refuse_zip(source);
    source->length =
        archive_entry_size_is_set(entry) ? (uint64_t)archive_entry_size(entry) : ND_UNKNOWN_LENGTH;
    return nd_ok();
}

static nd_status check_gzip(const nd_source *source)
{
    int code;
    gzerror(source->file, &code);
    if (code == Z_OK) return nd_ok();
    if (code == Z_MEM_ERROR) return nd_no_host_memory();
    if (code == Z_ERRNO) return nd_fail(ND_BAD_REQUEST, "%s", strerror(errno));
    return nd_fail(ND_BAD_REQUEST, "the gzip data is %s",
                   code == Z_BUF_ERROR ? "truncated" : "corrupt");
}

nd_status nd_source_read(nd_source *source)
{
    nd_text *bytes = &source->bytes;
    if (!nd_text_reserve(bytes, CHUNK_BYTES)) return nd_no_host_memory();
    char *end = bytes->data + bytes->length;
    const ssize_t count = source->zip ? archive_read_data(source->zip, end, CHUNK_BYTES)
                                      : gzread(source->file, end, CHUNK_BYTES);
    bytes->length += ND_MAX(count, 0);
    bytes->data[bytes->length] = '\0';
    if (!source->zip) return check_gzip(source);
    return count < 0 ? refuse_zip(source) : nd_ok();
}

nd_status nd_source_read_rest(nd_source *source)
{
    for (size_t before = SIZE_MAX; before != source->bytes.length;) {
        before = source->bytes.length;
        ND_TRY(nd_source_read(source));
    }
    return nd_ok();
}

void nd_source_close(nd_source *source)
{
    if (source->file) gzclose(source->file);
    archive_read_free(source->zip);
    nd_text_free(&source->bytes);
}
