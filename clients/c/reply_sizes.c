#include "clients/c/reply_sizes.h"

/* This is FNV-1a. */
static uint64_t mix(uint64_t hash, const void *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3;
    return hash;
}

static uint64_t mix_string(uint64_t hash, const char *string)
{
    return mix(hash, string, strlen(string) + 1);
}

/* Covers all of a call but the data of its tensors. */
static uint64_t hash_of(const numd_call *call)
{
    uint64_t hash = mix_string(0xcbf29ce484222325, call->op);
    for (const nd_call_item *item = call->items; item < call->items + call->item_count; item++) {
        const numd_tensor *tensor = &item->tensor;
        hash = mix_string(mix_string(hash, item->key), item->value);
        hash = mix(hash, &tensor->dtype, sizeof tensor->dtype);
        hash = mix(hash, tensor->shape, tensor->rank * sizeof tensor->shape[0]);
    }
    return hash;
}

bool nd_recall_reply_size(const numd_call *call, uint64_t *bytes)
{
    const uint64_t hash = hash_of(call);
    const nd_reply_size *known = &call->client->reply_sizes[hash % ND_REPLY_SIZES];
    *bytes = known->bytes;
    return known->call == hash;
}

void nd_remember_reply_size(const numd_call *call)
{
    nd_reply_size size = {hash_of(call)};
    for (size_t i = 0; i < call->outputs.count; i++)
        size.bytes += nd_area_align(numd_tensor_bytes(&call->outputs.items[i].tensor));
    call->client->reply_sizes[size.call % ND_REPLY_SIZES] = size;
}
