#include "clients/c/slices.h"

#include <pthread.h>
#include <stdlib.h>

#include "clients/c/call_request.h"
#include "clients/c/op_table.h"
#include "clients/c/parallel.h"
#include "clients/c/staging.h"
#include "clients/c/stripes.h"

#define SMALLEST_BATCH (4 * ND_MIB)
/* A full slice has this many units, and the first slices have one, two, three and so on. Equal
 * slices would keep the connections in step, all sending and then all receiving. */
#define FULL_UNITS 8
/* Even one unit is far too large for the daemon to compute on its host, with other bits. */
#define SMALLEST_UNIT (256 * ND_KIB)
#define LARGEST_UNIT ND_MIB
#define SLICES_PER_CONNECTION 3

typedef struct {
    numd_call *call;
    const cJSON *row;
    nd_shape batch;
    uint64_t count;
    nd_meter meter;
    pthread_mutex_t lock; /* guards the list of the call's outputs, but not their data */
    uint64_t reply_bytes;
} slicing;

/* A range of the flattened batch. */
typedef struct {
    slicing *all;
    int64_t first, length;
} slice;

/* Returns NULL unless the op's first input is a tensor of the call. */
static const numd_tensor *matrices_of(const numd_call *call, const cJSON *row)
{
    const char *key = nd_op_first_input(row);
    const nd_call_item *item = key ? nd_call_find(call, ND_ITEM_TENSOR, key) : NULL;
    return item ? &item->tensor : NULL;
}

static nd_shape leading_dimensions(const numd_tensor *tensor, int rank)
{
    const nd_spec spec = nd_spec_of(tensor);
    return nd_shape_prefix(&spec.shape, rank);
}

static bool has_batch(const numd_tensor *tensor, const nd_shape *batch)
{
    if (tensor->rank < batch->rank) return false;
    const nd_shape own = leading_dimensions(tensor, batch->rank);
    return nd_shape_equal(&own, batch);
}

bool nd_can_slice(const numd_call *call, const cJSON *row)
{
    const numd_tensor *matrices = matrices_of(call, row);
    const int connections = call->client->connections;
    if (!matrices || connections == 1 || numd_tensor_bytes(matrices) < SMALLEST_BATCH) return false;
    const nd_spec spec = nd_spec_of(matrices);
    const int64_t n = nd_matrix_order(&spec.shape);
    if (n < 0 || n > nd_op_max_sliced_order(row)) return false;

    const nd_shape batch = leading_dimensions(matrices, matrices->rank - 2);
    for (const nd_call_item *item = call->items; item < call->items + call->item_count; item++)
        if (item->kind != ND_ITEM_ARGUMENT &&
            (item->kind != ND_ITEM_TENSOR || !has_batch(&item->tensor, &batch)))
            return false;
    /* A few large matrices would leave connections idle that stripes can use. */
    const int64_t count = nd_shape_count(&batch);
    return count >= connections ||
           (count > 1 && !nd_worth_striping(call->client, nd_spec_bytes(&spec)));
}

/* ---- Cutting ---- */

static uint64_t units_before(uint64_t index)
{
    const uint64_t growing = ND_MIN(index, FULL_UNITS);
    return growing * (growing + 1) / 2 + (index - growing) * FULL_UNITS;
}

static uint64_t count_slices(uint64_t bytes, int connections)
{
    const uint64_t even = bytes / connections / SLICES_PER_CONNECTION / FULL_UNITS;
    const uint64_t units = bytes / ND_MIN(ND_MAX(even, SMALLEST_UNIT), LARGEST_UNIT);
    uint64_t count = 1;
    while (units_before(count + 1) <= units)
        count++;
    return count;
}

static int64_t start_of(const slicing *all, uint64_t index)
{
    const double share = (double)units_before(index) / (double)units_before(all->count);
    return (int64_t)(share * (double)nd_shape_count(&all->batch));
}

/* The slice's part of a tensor that has the batch's dimensions first. */
static numd_tensor part_of(const numd_tensor *whole, const slice *part)
{
    const nd_shape *batch = &part->all->batch;
    const uint64_t each = numd_tensor_bytes(whole) / nd_shape_count(batch);
    numd_tensor tensor = {whole->dtype,
                          whole->rank - batch->rank + 1,
                          {part->length},
                          each ? (char *)whole->data + part->first * each : whole->data};
    memcpy(tensor.shape + 1, whole->shape + batch->rank, (tensor.rank - 1) * sizeof(int64_t));
    return tensor;
}

/* ---- Outputs ---- */

/* Adds the whole of an output, given one slice's. */
static nd_status add_output(slicing *all, const char *name, const numd_tensor *piece)
{
    nd_spec spec = {(nd_dtype)piece->dtype, all->batch};
    for (int i = 1; i < piece->rank; i++)
        ND_TRY(nd_shape_append(&spec.shape, piece->shape[i]));
    ND_TRY(nd_shape_check(&spec.shape));
    numd_tensor whole = nd_tensor_of(&spec);
    if (numd_tensor_alloc(&whole)) return nd_no_host_memory();
    return nd_tensor_list_add(&all->call->outputs, name, whole);
}

static nd_status place_output(const slice *part, const char *name, numd_tensor *piece)
{
    const nd_tensor_list *outputs = &part->all->call->outputs;
    if (!nd_tensor_list_find(outputs, name)) ND_TRY(add_output(part->all, name, piece));
    const numd_tensor place = part_of(&nd_tensor_list_find(outputs, name)->tensor, part);
    const nd_spec wanted = nd_spec_of(&place), found = nd_spec_of(piece);
    if (!nd_spec_equal(&wanted, &found))
        return nd_fail(ND_BAD_REQUEST, "the output \"%.100s\" does not fit its batch", name);
    piece->data = place.data;
    return nd_ok();
}

static nd_status lend_output(void *context, const char *name, numd_tensor *piece)
{
    const slice *part = context;
    pthread_mutex_lock(&part->all->lock);
    const nd_status st = place_output(part, name, piece);
    pthread_mutex_unlock(&part->all->lock);
    return st;
}

/* ---- Running ---- */

static numd_status run_slice(void *context, int connection, uint64_t index)
{
    slicing *all = context;
    const numd_call *whole = all->call;
    slice part = {all, start_of(all, index), start_of(all, index + 1) - start_of(all, index)};
    if (part.length == 0) return NUMD_OK;

    /* It borrows the strings of the whole call. */
    numd_call call = {whole->client, whole->op,
                      .items = calloc(whole->item_count, sizeof *call.items), whole->item_count,
                      .outputs = {.lend = lend_output, &part}};
    if (!call.items) return nd_error_no_memory();
    for (size_t i = 0; i < call.item_count; i++) {
        nd_call_item *item = &call.items[i];
        *item = whole->items[i];
        if (item->kind == ND_ITEM_TENSOR) item->tensor = part_of(&item->tensor, &part);
    }
    nd_call_choose_packing(&call, all->row, 1);
    const numd_status status = nd_call_send(
        &call, (nd_request){connection, .meter = &all->meter, .reply_bytes = all->reply_bytes},
        NULL);
    all->meter.done += numd_tensor_bytes(matrices_of(&call, all->row));
    nd_tensor_list_clear(&call.outputs);
    free(call.items);
    return status;
}

numd_status nd_run_in_slices(numd_call *call, const cJSON *row, int at_once)
{
    const numd_client *client = call->client;
    const numd_tensor *matrices = matrices_of(call, row);
    const uint64_t bytes = numd_tensor_bytes(matrices);
    slicing all = {call,
                   row,
                   leading_dimensions(matrices, matrices->rank - 2),
                   count_slices(bytes, client->connections),
                   {.total = bytes, .is_manual = true},
                   PTHREAD_MUTEX_INITIALIZER};
    /* With room for the longest slice, a staging area is made only once. */
    const int64_t batch = nd_shape_count(&all.batch);
    const uint64_t longest = batch * ND_MIN(all.count, FULL_UNITS) / units_before(all.count) + 1;
    all.reply_bytes = nd_room_beside(longest * (bytes / batch));
    ND_CLIENT_TRY(
        nd_parallel_run(at_once, all.count, run_slice, &all, &(nd_reporter){client, &all.meter}));
    return nd_meter_conclude(client, &all.meter);
}
