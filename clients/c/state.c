/* An optimizer's state, streamed to and from a file. */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clients/c/optimizer.h"
#include "clients/c/saving.h"

typedef struct {
    const char *path;
    int descriptor;
} state_file;

static numd_status check_flags(unsigned flags, unsigned known)
{
    return flags & ~known ? nd_error_raise(NUMD_INVALID, "unknown flags %#x", flags & ~known)
                          : NUMD_OK;
}

numd_status numd_optimizer_export(numd_optimizer *optimizer, const char *path, unsigned flags)
{
    ND_REQUIRE(optimizer);
    ND_REQUIRE(path);
    ND_CLIENT_TRY(check_flags(flags, NUMD_EXPORT_PARAMS));
    const char *suffix = flags & NUMD_EXPORT_PARAMS ? "/state?return=params" : "/state";
    return nd_request_save(optimizer->client, nd_pinned_request(optimizer, "GET", suffix), path);
}

static nd_status unreadable(const state_file *file, const char *cause)
{
    return nd_fail(ND_INTERNAL, "cannot read %s: %s", file->path, cause);
}

static nd_status read_piece(void *context, const void *handle, uint64_t offset, void *dst,
                            size_t length)
{
    (void)context;
    const state_file *file = handle;
    for (size_t done = 0; done < length;) {
        const ssize_t got =
            pread(file->descriptor, (char *)dst + done, length - done, (off_t)(offset + done));
        if (got == 0) return unreadable(file, "it has become shorter");
        if (got < 0 && errno != EINTR) return unreadable(file, strerror(errno));
        if (got > 0) done += got;
    }
    return nd_ok();
}

/* The caller closes *out and the descriptor whatever the outcome. */
static nd_status plan_upload(state_file *file, nd_encoder **out)
{
    struct stat info;
    /* Opening a pipe would otherwise wait for its writer. */
    file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->descriptor < 0 || fstat(file->descriptor, &info))
        return unreadable(file, strerror(errno));
    if (!S_ISREG(info.st_mode)) return unreadable(file, "this is not a regular file");
    ND_TRY(nd_encoder_open((nd_tensor_source){.read = read_piece}, out));
    nd_encoder_add_bytes(*out, file, 0, info.st_size);
    return nd_encoder_status(*out);
}

numd_status numd_optimizer_import(numd_client *client, const char *name, const char *path,
                                  unsigned flags, numd_optimizer **out)
{
    ND_CLIENT_TRY(nd_optimizer_check(client, name, out));
    ND_REQUIRE(path);
    ND_CLIENT_TRY(check_flags(flags, NUMD_IMPORT_PAGED));
    state_file file = {.path = path};
    nd_encoder *body = NULL;
    numd_status status = nd_error_adopt(plan_upload(&file, &body), NUMD_FILE);
    if (!status) {
        nd_request request = nd_optimizer_request(
            "PUT", name, flags & NUMD_IMPORT_PAGED ? "/state?paged=true" : "/state");
        nd_meter meter = {.total = nd_encoder_bounds(body).most};
        request.content_type = ND_FORMAT_SAFETENSORS;
        request.encoder = body;
        request.length = meter.total;
        request.from_file = true;
        request.meter = &meter;
        status = nd_optimizer_open(client, name, request, out);
        if (!status) nd_meter_finish(client, &meter);
    }
    nd_encoder_close(body);
    if (file.descriptor >= 0) close(file.descriptor);
    return status;
}
