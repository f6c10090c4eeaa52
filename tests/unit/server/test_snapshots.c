/* What no request can arrange: a device that is found faulty after a snapshot's last byte. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/snapshots/snapshots.h"
#include "tests/support/check.h"
#include "tests/support/environment.h"

static bool never_healthy(nd_device *device)
{
    (void)device;
    return false;
}

static void store(nd_client *client, const char *name)
{
    nd_named_tensor entry = {name, {.spec = {ND_U8}}};
    assert_ok(nd_block_new(&client->heap, 1, ND_RESIDENT, &entry.tensor.block));
    assert_ok(nd_block_send(entry.tensor.block, client->stream, 0, "x", 1));
    assert_ok(nd_buffers_store(&client->buffers, &entry, 1, 0));
    nd_block_drop(entry.tensor.block);
}

static void a_faulted_device_neither_replaces_nor_removes_a_snapshot(void **state)
{
    (void)state;
    const nd_limits limits = {.memory = ND_MIB,
                              .host_memory = ND_MIB,
                              .max_buffers = 2,
                              .max_clients = 1,
                              .open_saves = 1};
    char folder[] = "snapshots-XXXXXX", path[64];
    nd_device *device;
    nd_registry *registry;
    nd_access *access;
    nd_snapshots *snapshots;
    nd_client *client;
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/test.snapshot.safetensors", folder);
    assert_ok(nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &device));
    assert_ok(nd_registry_open(device, &limits, &registry));
    assert_ok(nd_access_open(NULL, &access));
    assert_ok(nd_snapshots_open(folder, &snapshots));
    assert_ok(nd_snapshots_start(snapshots, registry, access, 0));
    assert_ok(nd_registry_client(registry, "test", &client));

    nd_contents saved, refused;
    store(client, "sound");
    assert_ok(nd_snapshots_save(snapshots, client, &saved));
    store(client, "doubtful");
    bool (*const healthy)(nd_device *) = device->healthy;
    device->healthy = never_healthy;
    assert_fails(nd_snapshots_save(snapshots, client, &refused), ND_DEVICE_ERROR, "faulted");
    nd_client_empty(client);
    assert_fails(nd_snapshots_finish(snapshots), ND_STORAGE_ERROR, "not every client");
    device->healthy = healthy;

    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    assert_int_equal(facts.st_size, saved.bytes);
    assert_int_equal(unlink(path), 0);
    assert_int_equal(rmdir(folder), 0); /* so no partial file is left */

    nd_client_drop(client);
    nd_snapshots_close(snapshots);
    nd_access_close(access);
    nd_registry_close(registry);
    device->close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_faulted_device_neither_replaces_nor_removes_a_snapshot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
