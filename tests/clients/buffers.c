/* libnumd's buffers, against the real daemon. */
#include "tests/clients/support.h"

static numd_tensor random_bytes(int64_t count, uint64_t seed)
{
    return random_tensor((numd_tensor){NUMD_U8, 1, {count}}, seed);
}

static void assert_buffer_is(numd_client *client, const char *name, const numd_tensor *wanted)
{
    numd_tensor found;
    assert_done(numd_get(client, name, &found));
    assert_same_tensor(&found, wanted);
    numd_tensor_free(&found);
}

/* Frees tensor. */
static void assert_round_trip(numd_client *client, const char *name, numd_tensor tensor)
{
    assert_done(numd_put(client, name, &tensor));
    assert_buffer_is(client, name, &tensor);
    numd_tensor_free(&tensor);
}

static void every_dtype_and_rank_comes_back(void **state)
{
    for (int dtype = NUMD_F64; dtype <= NUMD_BOOL; dtype++) {
        const numd_tensor description = {dtype, dtype % 9, {2, 1, 3, 1, 2, 1, 1, 5}};
        assert_round_trip(*state, "t", random_tensor(description, dtype));
    }
    assert_round_trip(*state, "empty", (numd_tensor){NUMD_F32, 2, {0, 3}});
}

static void odd_sizes_survive_striping(void **state)
{
    const struct {
        int connections;
        int64_t bytes;
    } cases[] = {{8, 4 * ND_MIB},      {8, 4 * ND_MIB + 1},      {1, 16 * ND_MIB + 1},
                 {3, 16 * ND_MIB + 1}, {64, 21 * ND_MIB + 4099}, {2, 65 * ND_MIB - 7}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_done(numd_set_connections(*state, cases[i].connections));
        assert_round_trip(*state, "t", random_bytes(cases[i].bytes, i));
        assert_int_equal(count_buffers(*state, NULL), 1);
    }
}

static void note_name(void *text, const char *name, const numd_tensor *description)
{
    assert_int_equal(description->shape[0], 3);
    nd_text_print(text, "%s", name);
}

static void names_are_escaped(void **state)
{
    const char *names[] = {"a b+c", "50%25", "?x=1&y#z", "layer/0.w", "@\"q\"\\", "\u03b1\u6f22"};
    for (size_t i = 0; i < ND_COUNT(names); i++) {
        assert_round_trip(*state, names[i], random_bytes(3, i));
        nd_text listed = {0};
        assert_done(numd_list(*state, names[i], note_name, &listed));
        assert_string_equal(listed.data, names[i]);
        nd_text_free(&listed);
    }
    numd_tensor out;
    assert_int_equal(numd_get(*state, "..", &out), NUMD_REFUSED);
    assert_holds(numd_error_code(), "bad_");
    assert_error(numd_get(*state, "", &out), NUMD_INVALID, "", "cannot be empty");
}

static void get_into_wants_the_same_dtype_and_shape(void **state)
{
    float values[] = {1, 2, 3, 4}, copy[4] = {0};
    const numd_tensor tensor = {NUMD_F32, 2, {2, 2}, values};
    numd_tensor into;
    assert_done(numd_put(*state, "t", &tensor));
    assert_error(numd_get_into(*state, "t", &(numd_tensor){NUMD_F32, 1, {4}, copy}), NUMD_INVALID,
                 "", "is f32 [2, 2], but the destination is f32 [4]");
    assert_true(copy[0] == 0);

    assert_done(numd_describe(*state, "t", &into));
    into.data = copy;
    assert_done(numd_get_into(*state, "t", &into));
    assert_same_tensor(&into, &tensor);
    assert_done(numd_delete(*state, "t"));
    assert_error(numd_get(*state, "t", &into), NUMD_REFUSED, "not_found", "\"t\"");
    assert_null(into.data);
}

static void clients_are_apart(void **state)
{
    numd_client *other;
    assert_round_trip(*state, "t", random_bytes(3, 0));
    assert_done(numd_open(shared_daemon.url, "other", NULL, &other));
    assert_int_equal(count_buffers(other, NULL), 0);
    numd_close(other);
}

static int cancel_midway(void *context, uint64_t done, uint64_t total)
{
    (void)context, (void)total;
    return done > 0;
}

static void a_cancelled_put_leaves_the_old_buffer(void **state)
{
    numd_tensor old = random_bytes(5, 1), large = random_bytes(24 * ND_MIB, 2);
    assert_done(numd_put(*state, "t", &old));
    numd_set_progress(*state, cancel_midway, NULL);
    assert_error(numd_put(*state, "t", &large), NUMD_CANCELLED, "", "cancelled");
    numd_set_progress(*state, NULL, NULL);
    assert_buffer_is(*state, "t", &old);
    assert_int_equal(count_buffers(*state, NULL), 1);
    numd_tensor_free(&old);
    numd_tensor_free(&large);
}

static void a_put_needs_no_more_room_than_one_request(void **state)
{
    assert_round_trip(*state, "t", random_bytes(150 * ND_MIB, 1));
    numd_tensor more = random_bytes(16 * ND_MIB, 2), found;
    assert_int_equal(numd_put(*state, "t", &more), NUMD_REFUSED);
    assert_int_equal(numd_error_detail("limit", -1), 160 * ND_MIB);
    assert_int_equal(numd_error_detail("no such detail", -1), -1);
    assert_done(numd_describe(*state, "t", &found));
    assert_int_equal(found.shape[0], 150 * ND_MIB);
    assert_int_equal(count_buffers(*state, NULL), 1);
    numd_tensor_free(&more);
}

typedef struct {
    numd_client *writer;
    numd_tensor versions[2];
    int writes_left;
    uint64_t last_done;
} rival;

/* Replaces the buffer as each attempt to download it gets under way. */
static int overwrite(void *context, uint64_t done, uint64_t total)
{
    rival *r = context;
    const bool starting = done > 0 && (r->last_done == 0 || done < r->last_done);
    r->last_done = done;
    assert_true(done <= total);
    if (!starting || r->writes_left == 0) return 0;
    return numd_put(r->writer, "t", &r->versions[--r->writes_left % 2]);
}

static void a_get_never_mixes_versions(void **state)
{
    rival r = {.versions = {random_bytes(9 * ND_MIB, 1), random_bytes(9 * ND_MIB + 1, 2)}};
    assert_done(numd_open(NULL, NULL, NULL, &r.writer));
    for (int writes = 1; writes <= 5; writes += 4) {
        assert_done(numd_put(r.writer, "t", &r.versions[1]));
        r.writes_left = writes;
        r.last_done = 0;
        numd_tensor found;
        numd_set_progress(*state, overwrite, &r);
        assert_done(numd_get(*state, "t", &found));
        assert_true(r.writes_left < writes);
        assert_same_tensor(&found, &r.versions[found.shape[0] % 2]);
        assert_int_equal(r.last_done, found.shape[0]);
        numd_tensor_free(&found);
    }
    numd_close(r.writer);
    numd_tensor_free(&r.versions[0]);
    numd_tensor_free(&r.versions[1]);
}

static void note_fact(void *text, const char *key, const char *value)
{
    nd_text_print(text, "%s=%s\n", key, value);
}

static void a_unix_socket_serves_too(void **state)
{
    (void)state;
    test_daemon daemon;
    numd_client *client;
    nd_text facts = {0};
    assert_ok(test_daemon_start(
        &daemon, (const char *[]){"--listen", "unix:numd.sock", "--memory", "64MiB", NULL}));
    assert_done(numd_open("unix:numd.sock", "lab", NULL, &client));
    assert_round_trip(client, "t", random_bytes(17 * ND_MIB, 1));
    assert_done(numd_server_info(client, note_fact, &facts));
    assert_holds(facts.data, "client=lab\n");
    assert_holds(facts.data, "memory_limit=67108864\n");
    assert_holds(facts.data, "\nlimits.");
    nd_text_free(&facts);
    numd_close(client);
    assert_ok(test_daemon_stop(&daemon));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(every_dtype_and_rank_comes_back),
        both_ways(odd_sizes_survive_striping),
        client_test(names_are_escaped),
        client_test(get_into_wants_the_same_dtype_and_shape),
        client_test(clients_are_apart),
        both_ways(a_put_needs_no_more_room_than_one_request),
        both_ways(a_cancelled_put_leaves_the_old_buffer),
        both_ways(a_get_never_mixes_versions),
        scratch_test(a_unix_socket_serves_too),
    };
    return cmocka_run_group_tests(tests, start_shared_daemon, stop_shared_daemon);
}
