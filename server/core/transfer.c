#include "server/core/transfer.h"

#include <string.h>

#include "kernels/device/cpu_memory.h"

static nd_status need_bounce(const nd_block *block, nd_memory **memory, nd_bounce **bounce)
{
    if (*bounce) return nd_ok();
    *memory = block->heap->memory;
    return nd_memory_take_bounce(*memory, bounce);
}

/* Starts copying the current half and turns to the other, once that is free. */
static nd_status flush(nd_writer *writer)
{
    if (writer->pending == 0) return nd_ok();
    nd_device *device = writer->memory->device;
    nd_bounce *bounce = writer->bounce;
    char *dst = (char *)writer->block->data + writer->written - writer->pending;
    const char *src = bounce->bytes + writer->half * ND_BOUNCE_HALF;
    ND_TRY(nd_stream_copy(bounce->stream, dst, src, writer->pending));
    ND_TRY(device->mark(bounce->stream, bounce->copied[writer->half]));
    writer->pending = 0;
    writer->half ^= 1;
    return device->wait_event(device, bounce->copied[writer->half]);
}

nd_status nd_writer_seek(nd_writer *writer, nd_block *block, uint64_t offset)
{
    ND_TRY(flush(writer));
    writer->block = block;
    writer->written = offset;
    return nd_ok();
}

nd_status nd_writer_append(nd_writer *writer, nd_block *block, const void *bytes, size_t length)
{
    if (length == 0) return nd_ok();
    if (block != writer->block) ND_TRY(nd_writer_seek(writer, block, 0));
    if (length > block->bytes - writer->written)
        return nd_fail(ND_INTERNAL, "a body was about to overrun its tensor");
    if (block->on_host) {
        memcpy((char *)block->data + writer->written, bytes, length);
        writer->written += length;
        return nd_ok();
    }

    ND_TRY(need_bounce(block, &writer->memory, &writer->bounce));
    for (const char *next = bytes; length > 0;) {
        const size_t taken = ND_MIN(length, ND_BOUNCE_HALF - writer->pending);
        memcpy(writer->bounce->bytes + writer->half * ND_BOUNCE_HALF + writer->pending, next,
               taken);
        writer->pending += taken;
        writer->written += taken;
        next += taken;
        length -= taken;
        if (writer->pending == ND_BOUNCE_HALF) ND_TRY(flush(writer));
    }
    return nd_ok();
}

/* The other half's copy is the last one started; flush has seen the end of all before it. */
static nd_status wait_for_copies(nd_writer *writer)
{
    if (!writer->bounce) return nd_ok();
    nd_device *device = writer->memory->device;
    return device->wait_event(device, writer->bounce->copied[writer->half ^ 1]);
}

nd_status nd_writer_finish(nd_writer *writer)
{
    nd_status st = flush(writer);
    if (!st.code) st = wait_for_copies(writer);
    nd_writer_close(writer);
    return st;
}

void nd_writer_close(nd_writer *writer)
{
    wait_for_copies(writer);
    nd_memory_give_bounce(writer->memory, writer->bounce);
    *writer = (nd_writer){0};
}

nd_status nd_upload_hosted(nd_block *block, nd_placement placement)
{
    void *bytes;
    ND_TRY(nd_block_unhost(block, placement, &bytes));
    nd_writer writer = {0};
    nd_status st = nd_writer_append(&writer, block, bytes, block->bytes);
    if (!st.code) st = nd_writer_finish(&writer);
    nd_writer_close(&writer);
    nd_cpu_memory_free(bytes);
    return st;
}

nd_status nd_reader_prepare(nd_reader *reader, const nd_block *block)
{
    if (block->bytes == 0 || block->on_host) return nd_ok();
    return need_bounce(block, &reader->memory, &reader->bounce);
}

/* The copy is waited for: the link to the card is some twenty times as fast as a socket. */
static nd_status refill(nd_reader *reader, nd_block *block, uint64_t offset)
{
    ND_TRY(need_bounce(block, &reader->memory, &reader->bounce));
    nd_device *device = reader->memory->device;
    nd_bounce *bounce = reader->bounce;
    const size_t bytes = ND_MIN(2 * ND_BOUNCE_HALF, block->bytes - offset);

    pthread_rwlock_rdlock(&block->moving);
    nd_status st =
        nd_stream_copy(bounce->stream, bounce->bytes, (char *)block->data + offset, bytes);
    if (!st.code) st = device->mark(bounce->stream, bounce->copied[0]);
    if (!st.code) st = device->wait_event(device, bounce->copied[0]);
    pthread_rwlock_unlock(&block->moving);

    reader->block = st.code ? NULL : block;
    reader->start = offset;
    reader->end = offset + bytes;
    return st;
}

nd_status nd_reader_read(void *context, const void *handle, uint64_t offset, void *dst,
                         size_t length)
{
    nd_reader *reader = context;
    nd_block *block = (nd_block *)handle;
    if (length == 0) return nd_ok();
    if (offset > block->bytes || length > block->bytes - offset)
        return nd_fail(ND_INTERNAL, "a reply was about to overrun its tensor");
    if (block->on_host) {
        pthread_rwlock_rdlock(&block->moving);
        memcpy(dst, (char *)block->data + offset, length);
        pthread_rwlock_unlock(&block->moving);
        return nd_ok();
    }

    for (char *next = dst; length > 0;) {
        if (reader->block != block || offset < reader->start || offset >= reader->end)
            ND_TRY(refill(reader, block, offset));
        const size_t taken = ND_MIN(length, reader->end - offset);
        memcpy(next, reader->bounce->bytes + (offset - reader->start), taken);
        next += taken;
        offset += taken;
        length -= taken;
    }
    return nd_ok();
}

void nd_reader_close(nd_reader *reader)
{
    nd_memory_give_bounce(reader->memory, reader->bounce);
    *reader = (nd_reader){0};
}
