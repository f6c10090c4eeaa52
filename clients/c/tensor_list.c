#include "clients/c/tensor_list.h"

#include <stdlib.h>

nd_status nd_tensor_list_add(nd_tensor_list *list, const char *name, numd_tensor tensor)
{
    nd_named_tensor *items = realloc(list->items, (list->count + 1) * sizeof *items);
    if (items) list->items = items;
    char *copy = items ? strdup(name) : NULL;
    if (!copy) {
        if (!list->lend) numd_tensor_free(&tensor);
        return nd_no_host_memory();
    }
    items[list->count++] = (nd_named_tensor){copy, tensor};
    return nd_ok();
}

nd_named_tensor *nd_tensor_list_find(const nd_tensor_list *list, const char *name)
{
    for (size_t i = 0; i < list->count; i++)
        if (!strcmp(list->items[i].name, name)) return &list->items[i];
    return NULL;
}

numd_tensor nd_tensor_list_remove(nd_tensor_list *list, nd_named_tensor *item)
{
    const numd_tensor tensor = item->tensor;
    free(item->name);
    const size_t after = --list->count - (size_t)(item - list->items);
    memmove(item, item + 1, after * sizeof *item);
    return tensor;
}

void nd_tensor_list_clear(nd_tensor_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].name);
        if (!list->lend) numd_tensor_free(&list->items[i].tensor);
    }
    free(list->items);
    *list = (nd_tensor_list){0};
}

static nd_status declare_tensors(void *context, const nd_wire_tensor *tensors, size_t count,
                                 const struct cJSON *metadata)
{
    nd_list_filler *filler = context;
    nd_tensor_list *list = filler->list;
    filler->metadata = metadata;
    for (size_t i = 0; i < count; i++) {
        numd_tensor tensor = nd_tensor_of(&tensors[i].spec);
        const char *name = tensors[i].name ? tensors[i].name : "";
        if (list->lend)
            ND_TRY(list->lend(list->lender, name, &tensor));
        else if (numd_tensor_alloc(&tensor))
            return nd_no_host_memory();
        ND_TRY(nd_tensor_list_add(list, name, tensor));
        list->items[i].packing = tensors[i].packing;
        list->items[i].column_major = tensors[i].column_major;
    }
    return nd_ok();
}

static nd_status fill_tensor(void *context, size_t index, const void *bytes, size_t length)
{
    nd_list_filler *filler = context;
    if (index != filler->current) filler->filled = 0;
    filler->current = index;
    memcpy((char *)filler->list->items[index].tensor.data + filler->filled, bytes, length);
    filler->filled += length;
    return nd_ok();
}

nd_tensor_sink nd_list_filler_sink(nd_list_filler *filler)
{
    return (nd_tensor_sink){filler, declare_tensors, fill_tensor};
}

static nd_status read_memory(void *context, const void *handle, uint64_t offset, void *dst,
                             size_t length)
{
    (void)context;
    if (length) memcpy(dst, (const char *)handle + offset, length);
    return nd_ok();
}

nd_tensor_source nd_memory_source(void)
{
    return (nd_tensor_source){.read = read_memory};
}
