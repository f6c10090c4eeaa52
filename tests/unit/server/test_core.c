/* Accounts, the queue, blocks and transfers, on either back end. */
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "server/core/registry.h"
#include "server/core/transfer.h"
#include "tests/support/check.h"
#include "tests/support/environment.h"
#include "tests/support/random.h"

static nd_device *device;
static nd_registry *registry;
static nd_client *client;
static atomic_bool never;

static int open_client(void **state)
{
    (void)state;
    const nd_limits limits = {.memory = 64 * ND_MIB, .host_memory = 64 * ND_MIB, .max_clients = 2};
    return nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &device).code ||
           nd_registry_open(device, &limits, &registry).code ||
           nd_registry_client(registry, "test", &client).code;
}

static int close_client(void **state)
{
    (void)state;
    nd_client_drop(client);
    nd_registry_close(registry);
    device->close(device);
    return 0;
}

static void a_refused_charge_leaves_every_account_as_it_was(void **state)
{
    (void)state;
    nd_account total = {.limit = 100, .refusal = ND_OUT_OF_MEMORY, .name = "all", .remedy = ""};
    nd_account one = {.limit = 80, .parent = &total, ND_QUOTA_EXCEEDED, "one", ""}, other = one;
    assert_ok(nd_account_charge(&one, 60));
    assert_fails(nd_account_charge(&one, 21), ND_QUOTA_EXCEEDED, "one");
    assert_fails(nd_account_charge(&one, UINT64_MAX), ND_QUOTA_EXCEEDED, "one");
    assert_fails(nd_account_charge(&other, 41), ND_OUT_OF_MEMORY, "all");
    assert_int_equal(other.used, 0);
    assert_ok(nd_account_charge(&other, 40));
    nd_account_refund(&one, 60);
    assert_int_equal(total.used, 40);
}

typedef struct {
    nd_task task;
    int *turns, seen;
} counting_task;

static void count_turn(nd_task *task)
{
    counting_task *counting = (counting_task *)task;
    counting->seen = (*counting->turns)++;
}

static void posted_and_waiting_work_share_one_order(void **state)
{
    (void)state;
    static counting_task tasks[500];
    int turns = 0;
    for (int i = 0; i < (int)ND_COUNT(tasks); i++) {
        tasks[i] = (counting_task){{count_turn}, &turns, -1};
        nd_place place, given_up;
        nd_place_take(&place, &client->queue);
        nd_place_take(&given_up, &client->queue);
        if (i % 5 == 4) {
            nd_place_await_turn(&place);
            count_turn(&tasks[i].task);
            nd_place_leave(&place);
        } else {
            assert_ok(nd_place_hand_over(&place, &tasks[i].task));
        }
        nd_place_leave(&given_up);
    }
    for (int i = 0; i < (int)ND_COUNT(tasks); i++)
        assert_int_equal(tasks[i].seen, i);
}

static void a_place_is_kept_while_its_work_is_prepared(void **state)
{
    (void)state;
    int turns = 0;
    counting_task early = {{count_turn}, &turns, -1}, late = early;
    nd_place place;
    nd_place_take(&place, &client->queue);
    assert_ok(nd_queue_post(&client->queue, &late.task));
    assert_ok(nd_place_hand_over(&place, &early.task));
    assert_true(nd_registry_drain(registry, &never));
    assert_int_equal(early.seen, 0);
    assert_int_equal(late.seen, 1);
}

/* A turn changes these one after the other, so they differ only in the middle of a change. */
static int changes_begun, changes_ended;

static void change(void)
{
    changes_begun++;
    sched_yield();
    changes_ended++;
}

static void *take_random_turns(void *seed)
{
    test_random random = {*(uint64_t *)seed};
    for (int turn = 0; turn < 500; turn++) {
        nd_place place;
        nd_place_take(&place, &client->queue);
        if (nd_place_await_turn_for(&place, random_below(&random, 8) ? 10 : 0)) {
            if (random_below(&random, 2)) change();
            if (random_below(&random, 2)) nd_queue_begin_reading(&client->queue);
            sched_yield();
            nd_queue_end_reading(&client->queue);
            if (random_below(&random, 2)) change();
        }
        nd_place_leave(&place);
    }
    return NULL;
}

static void a_pause_never_sees_a_change_under_way(void **state)
{
    (void)state;
    uint64_t seeds[] = {1, 2, 3};
    pthread_t threads[ND_COUNT(seeds)];
    for (size_t i = 0; i < ND_COUNT(seeds); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, take_random_turns, &seeds[i]), 0);
    int torn = 0;
    for (int pause = 0; pause < 500; pause++) {
        nd_queue_pause(&client->queue);
        const int ended = changes_ended;
        sched_yield();
        torn += changes_begun != ended;
        nd_queue_resume(&client->queue);
        sched_yield();
    }
    for (size_t i = 0; i < ND_COUNT(seeds); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(torn, 0);
    assert_true(changes_ended > 0);
}

static void a_request_that_came_in_time_keeps_its_buffer(void **state)
{
    (void)state;
    nd_named_tensor brief = {"brief", {{ND_U8}}}, lasting = {"lasting", {{ND_U8}}};
    assert_ok(nd_block_new(&client->heap, 1, ND_RESIDENT, &brief.tensor.block));
    assert_ok(nd_block_new(&client->heap, 1, ND_RESIDENT, &lasting.tensor.block));
    nd_place busy, in_time;
    nd_place_take(&busy, &client->queue);
    nd_place_await_turn(&busy);
    assert_ok(nd_buffers_store(&client->buffers, &brief, 1, 1e-9));
    while (!client->expiry_posted)
        usleep(1000);
    usleep(50000);
    assert_ok(nd_buffers_store(&client->buffers, &lasting, 1, 0.02));
    nd_place_take(&in_time, &client->queue);
    usleep(50000);
    nd_place_leave(&busy);

    nd_place_await_turn(&in_time);
    assert_null(nd_buffers_peek(&client->buffers, "brief"));
    nd_buffer *kept = nd_buffers_peek(&client->buffers, "lasting");
    assert_non_null(kept);
    nd_buffers_remove(&client->buffers, kept);
    nd_place_leave(&in_time);
    nd_block_drop(brief.tensor.block);
    nd_block_drop(lasting.tensor.block);
}

static void bytes_cross_lanes_in_pieces_of_any_size(void **state)
{
    (void)state;
    static unsigned char sent[5 * ND_BOUNCE_HALF + 123], got[sizeof sent];
    test_random random = {3};
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = (unsigned char)random_bits(&random);
    nd_block *block;
    assert_ok(nd_block_new(&client->heap, sizeof sent, ND_RESIDENT, &block));

    nd_writer writer = {0};
    for (size_t at = 0, length; at < sizeof sent; at += length) {
        length = 1 + random_below(&random, ND_MIN(2 * ND_BOUNCE_HALF, sizeof sent - at));
        assert_ok(nd_writer_append(&writer, block, sent + at, length));
    }
    assert_fails(nd_writer_append(&writer, block, sent, 1), ND_INTERNAL, "overrun");
    assert_ok(nd_writer_finish(&writer));

    nd_reader reader = {0};
    for (size_t at = 0, length; at < sizeof got; at += length) {
        length = 1 + random_below(&random, ND_MIN(3 * ND_BOUNCE_HALF, sizeof got - at));
        assert_ok(nd_reader_read(&reader, block, at, got + at, length));
    }
    nd_reader_close(&reader);
    nd_block_drop(block);
    assert_memory_equal(got, sent, sizeof sent);
    assert_int_equal(client->heap.account.used, 0);
}

static void a_writer_keeps_the_address_and_a_reader_the_bytes(void **state)
{
    (void)state;
    nd_block *written;
    assert_ok(nd_block_new(&client->heap, 4, ND_RESIDENT, &written));
    assert_ok(nd_block_send(written, client->stream, 0, "old", 4));
    nd_block *read = nd_block_hold(written);
    const void *address = written->data;

    assert_ok(nd_block_unshare(&written, client->stream));
    assert_ptr_equal(written->data, address);
    assert_int_equal(client->heap.account.used, 8);
    assert_ok(nd_block_send(written, client->stream, 0, "new", 4));

    char text[4];
    assert_ok(nd_block_fetch(read, client->stream, 0, text, 4));
    assert_string_equal(text, "old");
    nd_block_drop(read);
    nd_block_drop(written);
    assert_int_equal(client->heap.account.used, 0);
}

static void only_a_vacant_client_gives_up_its_seat(void **state)
{
    (void)state;
    nd_client *second, *third;
    assert_ok(nd_registry_client(registry, "second", &second));
    assert_ok(nd_registry_client(registry, "third", &third));
    assert_ok(nd_registry_seat(client));
    assert_ok(nd_registry_seat(second));
    assert_fails(nd_registry_seat(third), ND_BUSY, "--max-clients");
    nd_client_drop(second);
    assert_ok(nd_registry_seat(third));
    nd_client_drop(third);
}

typedef struct {
    nd_resource resource;
    bool held;
} test_resource;

static void release_resource(nd_resource *resource)
{
    test_resource *item = (test_resource *)resource;
    assert_true(item->held);
    item->held = false;
}

/* The items are in order of name, and are those of one namespace. Returns how many are held. */
static size_t check_namespace(const nd_resources *all, nd_namespace space,
                              const test_resource *items, size_t count, double now)
{
    const nd_resource *next = nd_index_from(&all->names[space], "");
    size_t held = 0;
    for (const test_resource *item = items; item < items + count; item++) {
        assert_ptr_equal(nd_resources_peek(all, space, item->resource.name),
                         item->held ? item : NULL);
        if (!item->held) continue;
        assert_ptr_equal(next, item);
        const double expiry = item->resource.expires_at;
        assert_true(expiry == 0 || (expiry > now && expiry >= all->next_expiry));
        next = nd_index_next(&next->node);
        held++;
    }
    assert_null(next);
    assert_int_equal(all->counts[space], held);
    return held;
}

static void resources_stay_in_order_as_they_come_and_go(void **state)
{
    (void)state;
    enum { NAMES = 200 };
    static const nd_resource_kind kinds[] = {{ND_OPTIMIZERS, release_resource, .saved = true},
                                             {ND_PRUNERS, release_resource}};
    static test_resource items[2][NAMES];
    nd_resources all;
    nd_resources_open(&all);
    for (size_t round = 1; round <= 2000; round++) {
        const size_t chosen = (round * round + round / 3) * 7919 % 1009 % NAMES;
        const double now = (double)round;
        nd_resource *resource = &items[round % 2][chosen].resource;
        const uint64_t edits = all.edits;
        if (items[round % 2][chosen].held) {
            nd_resources_remove(&all, resource);
        } else {
            *resource = (nd_resource){.kind = &kinds[round % 2],
                                      .expires_at = round % 3 ? 0 : now + (double)chosen + 1};
            snprintf(resource->name, sizeof resource->name, "%03zu", chosen);
            items[round % 2][chosen].held = true;
            nd_resources_add(&all, resource);
        }
        assert_true(all.edits > edits);
        if (all.next_expiry <= now) nd_resources_expire(&all, now);

        const size_t saved = check_namespace(&all, ND_OPTIMIZERS, items[0], NAMES, now);
        assert_int_equal(all.saved, saved);
        assert_int_equal(all.total,
                         saved + check_namespace(&all, ND_PRUNERS, items[1], NAMES, now));
    }
    assert_true(all.total > 0);
    nd_resources_clear(&all);
    for (nd_namespace space = 0; space < ND_NAMESPACE_COUNT; space++)
        assert_int_equal(check_namespace(&all, space, items[space], NAMES, 0), 0);
}

static atomic_int priority_set;

static nd_status note_priority(nd_stream *stream, nd_priority priority)
{
    priority_set = stream == client->stream ? (int)priority : -1;
    return nd_ok();
}

static void a_new_priority_reaches_the_stream_between_turns(void **state)
{
    (void)state;
    const nd_device real = *device;
    assert_ok(device->set_priority(client->stream, ND_HIGH));
    assert_ok(nd_stream_wait(client->stream));
    device->set_priority = note_priority;
    priority_set = ND_HIGH;

    nd_place busy;
    nd_place_take(&busy, &client->queue);
    nd_place_await_turn(&busy);
    nd_client_set_terms(client, &(nd_terms){UINT64_MAX, UINT64_MAX, ND_LOW});
    assert_int_equal(priority_set, ND_HIGH);
    nd_place_leave(&busy);
    assert_true(nd_registry_drain(registry, &never));
    assert_int_equal(priority_set, ND_LOW);
    device->set_priority = real.set_priority;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refused_charge_leaves_every_account_as_it_was),
        cmocka_unit_test(posted_and_waiting_work_share_one_order),
        cmocka_unit_test(a_place_is_kept_while_its_work_is_prepared),
        cmocka_unit_test(a_pause_never_sees_a_change_under_way),
        cmocka_unit_test(a_request_that_came_in_time_keeps_its_buffer),
        cmocka_unit_test(bytes_cross_lanes_in_pieces_of_any_size),
        cmocka_unit_test(a_writer_keeps_the_address_and_a_reader_the_bytes),
        cmocka_unit_test(resources_stay_in_order_as_they_come_and_go),
        cmocka_unit_test(a_new_priority_reaches_the_stream_between_turns),
        cmocka_unit_test(only_a_vacant_client_gives_up_its_seat),
    };
    return cmocka_run_group_tests(tests, open_client, close_client);
}
