#include "server/prune/pruner.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "server/core/registry.h"
#include "server/ops/sparse/rows.h"

/* The charge for a pruner's record covers its three tensors and its text in a listing or a save. */
#define PRUNER_RECORD_BYTES (8 * ND_KIB)

void nd_pruner_touch(nd_pruner *pruner)
{
    const double ttl = pruner->settings.ttl;
    pruner->resource.expires_at = ttl > 0 ? nd_now() + ttl : 0;
}

nd_status nd_pruner_find(nd_client *client, const char *name, nd_pruner **out)
{
    *out = (nd_pruner *)nd_resources_peek(&client->resources, ND_PRUNERS, name);
    if (!*out) return nd_fail(ND_NOT_FOUND, "this client has no pruner named \"%s\"", name);
    nd_pruner_touch(*out);
    return nd_ok();
}

static void destroy(nd_resource *resource)
{
    nd_pruner *pruner = (nd_pruner *)resource;
    nd_block_drop(pruner->values);
    nd_block_drop(pruner->indices);
    nd_block_drop(pruner->mask);
    nd_charge_refund(&pruner->record);
    free(pruner);
}

static const nd_resource_kind kind = {ND_PRUNERS, destroy, .saved = true};

nd_status nd_pruner_attach(nd_client *client, const char *name, const nd_pruner *draft)
{
    ND_TRY(nd_registry_seat(client));
    nd_pruner *pruner = malloc(sizeof *pruner);
    if (!pruner) return nd_no_host_memory();
    *pruner = *draft;
    snprintf(pruner->resource.name, sizeof pruner->resource.name, "%s", name);
    pruner->resource.kind = &kind;
    nd_block_hold(pruner->values);
    if (pruner->indices) nd_block_hold(pruner->indices);
    if (pruner->mask) nd_block_hold(pruner->mask);
    pruner->record = (nd_charge){&client->heap.records};
    const nd_status st = nd_charge_add(&pruner->record, PRUNER_RECORD_BYTES);
    if (st.code) {
        destroy(&pruner->resource);
        return st;
    }
    nd_pruner_touch(pruner);
    nd_resources_add(&client->resources, &pruner->resource);
    return nd_ok();
}

static const char *truth(bool value)
{
    return value ? "true" : "false";
}

void nd_pruner_print(const nd_pruner *pruner, nd_text *out)
{
    const nd_pruner_settings *s = &pruner->settings;
    nd_text_item(out,
                 "{\"name\": \"%s\", \"size\": %" PRId64 ", \"m\": %" PRId64 ", \"block\": %" PRId64
                 ", \"damp\": ",
                 pruner->resource.name, s->size, s->m, s->block);
    nd_argument_print(&(nd_argument){ND_DAMP_ROW}, &(nd_scalar){.real = s->damp}, out);
    if (s->ttl > 0) {
        nd_text_item(out, "\"ttl\": ");
        nd_argument_print(&(nd_argument){ND_PRUNER_TTL_ROW}, &(nd_scalar){.real = s->ttl}, out);
    }
    nd_text_item(out,
                 "\"grad_topk\": %" PRId64 ", \"compensated\": %s, \"paged\": %s"
                 ", \"workspace\": %" PRId64 ", \"masked\": %s, \"gradients\": %" PRId64
                 ", \"window_bytes\": %" PRIu64 "}",
                 s->grad_topk, truth(s->compensated), truth(s->paged), s->workspace,
                 truth(pruner->mask), pruner->gradients,
                 pruner->values->bytes + (pruner->indices ? pruner->indices->bytes : 0));
}

nd_status nd_pruner_list_tensors(const nd_pruner *pruner, nd_operands *out)
{
    /* The rows after these hold an earlier owner's bytes. */
    const nd_shape filled = {2, {pruner->gradients, nd_gradient_width(&pruner->window)}};
    const nd_spec mask = {ND_BOOL, {1, {pruner->window.size}}};
    ND_TRY(nd_operands_hold(out, "values", &(nd_tensor){{ND_F32, filled}, pruner->values}));
    if (pruner->indices)
        ND_TRY(nd_operands_hold(out, "indices", &(nd_tensor){{ND_I16, filled}, pruner->indices}));
    return pruner->mask ? nd_operands_hold(out, "mask", &(nd_tensor){mask, pruner->mask}) : nd_ok();
}

nd_status nd_pruner_validate(nd_client *client, const nd_pruner *pruner)
{
    if (!pruner->indices || pruner->gradients == 0) return nd_ok();
    nd_heap validation = nd_heap_unlimited(client->heap.memory);
    nd_scratch scratch = nd_scratch_begin(client);
    scratch.heap = &validation;
    const nd_sparse_task rows = {pruner->window.pattern, pruner->gradients,
                                 .indices = pruner->window.indices};
    int64_t bad = -1;
    ND_TRY(nd_scratch_end(&scratch, nd_find_bad_entry(&scratch, &rows, false, &bad)));
    if (bad < 0) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "index %" PRId64 " is repeated, or outside its block", bad);
}

nd_status nd_pruner_enter(nd_frame *frame, nd_pruner **out)
{
    /* A small input says nothing of the window's size, and atomics are not for pinned memory. */
    frame->scratch->placement = ND_RESIDENT;
    return nd_pruner_find(frame->scratch->client, frame->subject, out);
}

nd_status nd_pruner_check_floats(const char *name, const nd_spec *spec)
{
    if (nd_dtype_is_float(spec->dtype)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s must have a float dtype, not %s", name,
                   nd_dtype_name(spec->dtype));
}

nd_status nd_pruner_check_size(const char *name, const nd_spec *spec, int64_t size)
{
    if (nd_shape_count(&spec->shape) == size) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s has the shape %s, but the pruner's size is %" PRId64, name,
                   nd_shape_show(&spec->shape).text, size);
}
