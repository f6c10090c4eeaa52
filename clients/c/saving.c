#include "clients/c/saving.h"

#include <errno.h>
#include <string.h>

#include "clients/c/draft.h"

typedef struct {
    const char *path;
    nd_draft draft;
    nd_meter meter;
} download;

static numd_status writing(const char *path, nd_status st)
{
    nd_status_locate(&st, "cannot write %s", path);
    return nd_error_adopt(st, NUMD_FILE);
}

static numd_status begin_download(void *context, const nd_reply_head *head)
{
    ((download *)context)->meter.total = head->length;
    return NUMD_OK;
}

static numd_status write_piece(void *context, const void *bytes, size_t length)
{
    download *down = context;
    if (fwrite(bytes, 1, length, down->draft.file) == length) return NUMD_OK;
    return writing(down->path, nd_fail(ND_INTERNAL, "%s", strerror(errno)));
}

numd_status nd_request_save(numd_client *client, nd_request request, const char *path)
{
    download down = {.path = path, .meter.inbound = true};
    numd_status status = writing(path, nd_draft_open(path, &down.draft));
    if (status) {
        nd_text_free(&request.target);
        return status;
    }
    request.accept = ND_FORMAT_SAFETENSORS;
    request.meter = &down.meter;
    request.receiver = (nd_receiver){&down, begin_download, write_piece};
    status = nd_request_send(client, &request);
    if (status) {
        nd_draft_discard(&down.draft);
        return status;
    }
    nd_meter_finish(client, &down.meter);
    return writing(path, nd_draft_commit(&down.draft));
}
