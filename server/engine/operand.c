#include "server/engine/operand.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/elementwise/elementwise.h"

bool nd_operand_is_given(const nd_operand *operand)
{
    return operand->buffer || operand->tensor.block;
}

nd_status nd_operand_name_buffer(nd_operand *operand, const char *name)
{
    ND_TRY(nd_check_buffer_name(name));
    operand->buffer = strdup(name);
    return operand->buffer ? nd_ok() : nd_no_host_memory();
}

void nd_operand_free(nd_operand *operand)
{
    free(operand->buffer);
    nd_block_drop(operand->tensor.block);
    *operand = (nd_operand){0};
}

nd_status nd_operands_add(nd_operands *list, const char *name, nd_operand **out)
{
    if (list->count == list->capacity) {
        const size_t capacity = ND_MAX(2 * list->capacity, 2);
        nd_named_operand *grown = reallocarray(list->items, capacity, sizeof *grown);
        if (!grown) return nd_no_host_memory();
        list->items = grown;
        list->capacity = capacity;
    }
    nd_named_operand *item = &list->items[list->count];
    *item = (nd_named_operand){.name = name ? strdup(name) : NULL};
    if (name && !item->name) return nd_no_host_memory();
    list->count++;
    *out = &item->operand;
    return nd_ok();
}

nd_status nd_operands_hold(nd_operands *list, const char *name, const nd_tensor *tensor)
{
    nd_operand *operand;
    ND_TRY(nd_operands_add(list, name, &operand));
    operand->tensor = (nd_tensor){tensor->spec, nd_block_hold(tensor->block)};
    return nd_ok();
}

nd_status nd_operands_hold_packed(nd_operands *list, const char *name, const nd_tensor *tensor,
                                  nd_matrix_packing packing)
{
    ND_TRY(nd_operands_hold(list, name, tensor));
    list->items[list->count - 1].operand.packing = packing;
    return nd_ok();
}

void nd_operands_free(nd_operands *list)
{
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].name);
        nd_operand_free(&list->items[i].operand);
    }
    free(list->items);
    *list = (nd_operands){0};
}

nd_status nd_operand_describe(const nd_operand *operand, nd_client *client, nd_value *out)
{
    nd_buffer *buffer = NULL;
    if (operand->buffer) ND_TRY(nd_buffers_use(&client->buffers, operand->buffer, &buffer));
    const nd_tensor *described = buffer && !operand->is_view ? &buffer->tensor : &operand->tensor;
    *out = (nd_value){{described->spec}, true, operand->untyped};
    if (operand->convert) out->tensor.spec.dtype = operand->dtype;
    return nd_ok();
}

static nd_status place_view(nd_tensor *view, const nd_buffer *buffer)
{
    ND_TRY(nd_buffer_check_range(buffer, view->offset, nd_spec_bytes(&view->spec)));
    view->block = buffer->tensor.block;
    return nd_ok();
}

nd_status nd_operand_resolve(const nd_operand *operand, nd_scratch *scratch, nd_value *out)
{
    *out = (nd_value){operand->tensor, true, operand->untyped, .disposable = !operand->buffer};
    if (operand->buffer) {
        nd_buffer *buffer;
        ND_TRY(nd_buffers_use(&scratch->client->buffers, operand->buffer, &buffer));
        if (operand->is_view) return place_view(&out->tensor, buffer);
        out->tensor = buffer->tensor;
        if (!buffer->tensor.block->part && !operand->convert) out->proofs = &buffer->proofs;
    } else if (operand->column_major && operand->tensor.spec.shape.rank > 1) {
        const nd_tensor *given = &operand->tensor;
        ND_TRY(nd_scratch_tensor(scratch, &given->spec, &out->tensor));
        ND_TRY(nd_elementwise_for(scratch->device)
                   ->to_row_major(scratch->stream, &given->spec, nd_tensor_data(&out->tensor),
                                  nd_tensor_data(given)));
    }
    return operand->convert ? nd_value_convert(out, NULL, operand->dtype, scratch) : nd_ok();
}

nd_status nd_value_convert(nd_value *value, const char *name, nd_dtype dtype, nd_scratch *scratch)
{
    const nd_tensor source = value->tensor;
    if (source.spec.dtype == dtype) return nd_ok();
    ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){dtype, source.spec.shape}, &value->tensor));
    value->disposable = true;

    nd_check check = {name, source};
    const bool may_lose = dtype != ND_F64 && (dtype != ND_F32 || source.spec.dtype == ND_F64);
    if (may_lose) {
        snprintf(check.why, sizeof check.why, "which %s cannot hold", nd_dtype_name(dtype));
        ND_TRY(nd_check_begin(scratch, &check));
    }
    const nd_cast_task task = {dtype,
                               source.spec.dtype,
                               nd_shape_count(&source.spec.shape),
                               nd_tensor_data(&value->tensor),
                               nd_tensor_data(&source),
                               check.first_bad};
    ND_TRY(nd_elementwise_for(scratch->device)->cast(scratch->stream, &task));
    return may_lose ? nd_check_end(scratch, &check) : nd_ok();
}

bool nd_value_is_reusable(const nd_value *value, const nd_scratch *scratch)
{
    const nd_placement placement = value->tensor.block->placement;
    return value->disposable && (placement == ND_RESIDENT || placement == scratch->placement);
}

nd_status nd_value_own(nd_value *value, nd_scratch *scratch)
{
    if (nd_value_is_reusable(value, scratch)) return nd_ok();
    const nd_tensor source = value->tensor;
    ND_TRY(nd_scratch_tensor(scratch, &source.spec, &value->tensor));
    value->disposable = true;
    return nd_stream_copy(scratch->stream, nd_tensor_data(&value->tensor), nd_tensor_data(&source),
                          nd_spec_bytes(&source.spec));
}
