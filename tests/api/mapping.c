/* Mappable buffers. The cases that map memory themselves need the CPU back end. */
#include <stdio.h>
#include <unistd.h>

#include "tests/api/harness/api.h"

#define SLAB_UNIT (2 * ND_MIB)

/* Its slab and offset. */
static const char *address_of(const char *name)
{
    const api_reply view = map_view(name);
    char *slab = cJSON_PrintUnformatted(json_at(view, "slab"));
    at_case_end(cJSON_free, slab);
    return text("%s %.0f", slab, number_at(view, "offset"));
}

static bool share_a_slab(api_reply one, api_reply other)
{
    return cJSON_Compare(json_at(one, "slab"), json_at(other, "slab"), true);
}

static void assert_turned_away(api_answer answer)
{
    assert_int_equal(answer.descriptor, -1);
    assert_int_equal(strncmp(answer.line, "error: ", 7), 0);
    assert_contains(answer.line, "\n");
}

static void the_view_says_where_the_buffer_lies(void)
{
    const api_tensor x = random_tensor(F16, "3,5", 1);
    put_mappable("x", x);
    const api_reply view = map_view("x");
    assert_json(view, "{'name': 'x', 'dtype': 'f16', 'shape': [3, 5], 'bytes': 30, 'kind': '%s'}",
                test_on_cuda() ? "cuda_vmm" : "memfd");
    assert_int_equal(string_at(view, "socket")[0], '@');
    assert_int_equal(strlen(string_at(view, "device_uuid")), test_on_cuda() ? 40 : 0);
    assert_int_equal((uint64_t)number_at(view, "slab_bytes") % SLAB_UNIT, 0);
    assert_at_most(number_at(view, "offset") + 30, number_at(view, "slab_bytes"));
    assert_same(get_buffer("x"), x);
    redeem(view);
}

static void a_plain_buffer_has_no_view_until_it_is_made_mappable(void)
{
    const api_tensor x = TENSOR(F32, "2", 8, 6);
    optimize(x, "'algorithm': 'sgd', 'lr': 1");
    assert_refused(GET("/v1/buffers/w?view=map"), "conflict", "mappable");
    assert_refused(GET("/v1/buffers/ghost?view=map"), "not_found");
    assert_refused(PUT("/v1/buffers/y?mappable=very", npy(x)), "bad_argument", "mappable");
    assert_status(PUT("/v1/buffers/w?mappable=true", json("{'buffer': 'w'}")), 200);
    const char *address = address_of("w");
    assert_status(PUT("/v1/buffers/w?mappable=true", json("{'buffer': 'w'}")), 200);
    assert_applied(POST(RUN_STEP, json("[1, 2]")), 1);
    assert_same(get_buffer("w"), TENSOR(F32, "2", 7, 4));
    assert_string_equal(address_of("w"), address);
}

static void a_mappable_buffer_keeps_its_address_when_it_is_overwritten(void)
{
    put_mappable("x", zeros(F32, "1,1"));
    const char *address = address_of("x");
    const api_tensor seen = test_on_cuda() ? (api_tensor){0} : mapped("x");
    for (int way = 0; way < OVERWRITE_WAYS; way++) {
        overwrite(way, "x", 10 + way);
        assert_string_equal(address_of("x"), address);
        assert_same(seen.data ? seen : get_buffer("x"), TENSOR(F32, "1,1", 10 + way));
    }
    assert_status(PUT("/v1/buffers/x?zeros=true&dtype=f32&shape=1,1"), 200);
    assert_refused(PUT("/v1/buffers/x", npy(TENSOR(F32, "1", 1))), "in_use", "x");
    assert_refused(PUT("/v1/buffers/x?mappable=true", npy(TENSOR(I32, "1,1", 1))), "in_use", "x");
    assert_string_equal(address_of("x"), address);
    assert_same(seen.data ? seen : get_buffer("x"), zeros(F32, "1,1"));
}

static void small_buffers_share_a_slab_that_counts_until_the_last_is_deleted(void)
{
    const api_body file =
        SAFETENSORS({"a", noise(1000, 1)}, {"b", noise(3, 2)}, {"c", noise(0, 3)});
    assert_status(POST("/v1/buffers?mappable=true", file), 200);
    const api_reply a = map_view("a"), b = map_view("b");
    assert_true(share_a_slab(a, b));
    const double gap = number_at(b, "offset") - number_at(a, "offset");
    assert_true(gap >= 1000 || gap <= -3);
    assert_same_tensors(GET("/v1/buffers", .accept = MEDIA_SAFETENSORS).body, file);

    const uint64_t slab_bytes = (uint64_t)number_at(a, "slab_bytes");
    assert_status(DELETE("/v1/buffers/a"), 204);
    assert_status(DELETE("/v1/buffers/c"), 204);
    eventually(memory_used() == slab_bytes);
    assert_status(DELETE("/v1/buffers/b"), 204);
    eventually(memory_used() == 0);
}

static void a_large_buffer_or_another_clients_has_another_slab(void)
{
    put_mappable("small", noise(8, 1));
    assert_status(PUT("/v1/buffers/large?mappable=true&zeros=true&dtype=u8&shape=8388609"), 201);
    const api_reply small = map_view("small"), large = map_view("large");
    assert_json(large, "{'offset': 0, 'slab_bytes': %d}", (int)(5 * SLAB_UNIT));
    assert_false(share_a_slab(small, large));

    act_as("other");
    assert_refused(GET("/v1/buffers/small?view=map"), "not_found");
    put_mappable("small", noise(8, 2));
    assert_false(share_a_slab(small, map_view("small")));
}

static void a_slab_that_passes_the_quota_is_refused(void)
{
    use_daemon(ON_CPU, "--memory", "1MiB");
    put_buffer("x", noise(8, 1));
    const api_holdings before = holdings();
    assert_refused(PUT("/v1/buffers/y?mappable=true", npy(noise(8, 1))), "quota_exceeded");
    assert_refused(PUT("/v1/buffers/x?mappable=true", json("{'buffer': 'x'}")), "quota_exceeded");
    assert_unchanged(before);
}

static void a_ticket_is_good_once_and_only_as_it_is(void)
{
    put_mappable("x", noise(8, 1));
    const api_reply view = map_view("x"), later = map_view("x");
    const char *ticket = string_at(view, "ticket");
    char *altered = text("%s", ticket);
    altered[0] = altered[0] == '0' ? '1' : '0';
    for (const char *const *wrong =
             WORDS("", altered, ticket + 1, scratch_copy(ticket, strlen(ticket) - 1),
                   repeated("x", 4000));
         *wrong; wrong++)
        assert_turned_away(present(view, *wrong));
    redeem(view);
    assert_turned_away(present(view, ticket));
    redeem(later);
}

static void an_unused_ticket_holds_no_memory(void)
{
    put_mappable("x", noise(8, 1));
    const api_reply view = map_view("x");
    assert_status(DELETE("/v1/buffers/x"), 204);
    eventually(memory_used() == 0);
    assert_turned_away(present(view, string_at(view, "ticket")));
}

static void silent_and_slow_guests_hold_up_nobody(void)
{
    put_mappable("x", noise(8, 1));
    const api_reply view = map_view("x");
    const char *ticket = string_at(view, "ticket");
    for (int i = 0; i < 8; i++)
        guest_connect(view);
    const int slow = guest_connect(view);
    guest_send(slow, scratch_copy(ticket, 3));
    redeem(map_view("x"));
    guest_send(slow, text("%s\n", ticket + 3));
    assert_string_equal(guest_answer(slow).line, "ok\n");
}

static void a_slab_is_zeros_but_for_its_buffers(void)
{
    put_buffer("litter", noise(SLAB_UNIT, 1));
    assert_status(DELETE("/v1/buffers/litter"), 204);
    assert_status(PUT("/v1/buffers/x?mappable=true&zeros=true&dtype=f32&shape=1000"), 201);
    const api_tensor slab = mapped_slab(map_view("x"));
    assert_same(slab, zeros(U8, slab.shape));
}

static void zeros_are_zeros_even_after_a_guest_wrote_past_its_buffer(void)
{
    put_mappable("x", noise(8, 1));
    const api_tensor slab = mapped_slab(map_view("x"));
    memset(slab.data, 0xff, slab.bytes);
    assert_status(PUT("/v1/buffers/y?mappable=true&zeros=true&dtype=f32&shape=1000"), 201);
    assert_same(get_buffer("y"), zeros(F32, "1000"));
}

static void writes_are_seen_both_ways(void)
{
    put_mappable("before", noise(100, 1));
    put_mappable("x", TENSOR(F32, "2", 1, 2));
    const api_tensor x = mapped("x");
    const char *etag = header(GET("/v1/buffers/x"), "ETag");
    set_element(x, 0, 5);
    assert_same(get_buffer("x"), TENSOR(F32, "2", 5, 2));
    assert_header(GET("/v1/buffers/x"), "ETag", etag);
    assert_status(PATCH("/v1/buffers/x?offset=4", raw(TENSOR(F32, "1", 6))), 200);
    assert_same(x, TENSOR(F32, "2", 5, 6));
    assert_same(get_buffer("before"), noise(100, 1));
}

static void a_trainer_steps_and_resumes_through_its_mappings(void)
{
    put_mappable("w", TENSOR(BF16, "2", 8, 8));
    put_mappable("w.grad", zeros(F32, "2"));
    assert_status(DEFINE("{'algorithm': 'sgd', 'lr': 1, 'params': ['w']}"), 201);
    const api_tensor w = mapped("w"), grad = mapped("w.grad");
    const api_body start = exported("run");
    set_element(grad, 0, 2);
    assert_applied(STEP("{'step': 1}"), 1);
    assert_same(w, TENSOR(BF16, "2", 6, 8));
    set_element(w, 0, 20);
    assert_applied(STEP("{'step': 2}"), 2);
    assert_same(w, TENSOR(BF16, "2", 18, 8));
    assert_status(PUT(RUN_STATE, start), 200);
    assert_same(w, TENSOR(BF16, "2", 8, 8));
}

static void a_step_during_a_download_leaves_the_buffer_at_its_address(void)
{
    this_case_is_large();
    const api_tensor w = random_tensor(F32, "4194304", 1);
    put_mappable("w", w);
    put_buffer("w.grad", w);
    assert_status(DEFINE("{'algorithm': 'sgd', 'lr': 1, 'params': ['w']}"), 201);
    const char *address = address_of("w");
    api_wire *download = UNANSWERED("GET", "/v1/buffers/w", .accept = MEDIA_RAW);
    const api_reply head = wire_reply_head(download);
    assert_applied(POST(RUN_STEP), 1);
    assert_string_equal(address_of("w"), address);
    assert_same(test_on_cuda() ? get_buffer("w") : mapped("w"), zeros(F32, w.shape));
    assert_same(tensor_of(wire_reply_body(download, head)), w);
}

static void memory_that_was_mapped_without_a_lease_is_not_reused(void)
{
    put_mappable("keeps the slab", noise(8, 1));
    put_mappable("x", noise(4096, 2));
    const api_tensor stale = mapped("x");
    assert_status(DELETE("/v1/buffers/x"), 204);
    put_mappable("x", noise(4096, 3));
    assert_same(stale, noise(4096, 2));

    assert_status(DELETE("/v1/buffers/x"), 204);
    assert_status(DELETE(buffer_path("keeps the slab")), 204);
    act_as("other");
    put_mappable("first", noise(8, 4));
    put_mappable("x", noise(4096, 5));
    assert_same(stale, noise(4096, 2));
    memset(stale.data, 0, stale.bytes);
    assert_same(get_buffer("x"), noise(4096, 5));
}

/* The daemon would die of SIGBUS at its next access. */
static void a_guest_cannot_shrink_a_slab(void)
{
    if (test_on_cuda()) skip();
    put_mappable("x", noise(8, 1));
    assert_int_equal(ftruncate(redeem(map_view("x")), 0), -1);
    assert_same(get_buffer("x"), noise(8, 1));
}

static void remove_path(void *path)
{
    (void)remove(path);
}

static void the_socket_can_be_a_path_and_a_mapping_outlives_the_daemon(void)
{
    char *folder = mkdtemp(text("/tmp/numd-map-XXXXXX"));
    assert_non_null(folder);
    at_case_end(remove_path, folder);
    char *path = text("%s/map.sock", folder);
    at_case_end(remove_path, path);
    use_daemon(ON_CPU, "--map-socket", path);
    put_mappable("x", TENSOR(F32, "2", 1, 2));
    assert_string_equal(string_at(map_view("x"), "socket"), path);
    const api_tensor x = mapped("x");
    guest_connect(map_view("x"));

    assert_ok(test_daemon_stop(current_daemon()));
    assert_int_equal(access(path, F_OK), -1);
    set_element(x, 1, 3);
    assert_same(x, TENSOR(F32, "2", 1, 3));
}

int main(void)
{
    const api_case cases[] = {
        CASE(the_view_says_where_the_buffer_lies),
        CASE(a_plain_buffer_has_no_view_until_it_is_made_mappable),
        CASE(a_mappable_buffer_keeps_its_address_when_it_is_overwritten),
        CASE(small_buffers_share_a_slab_that_counts_until_the_last_is_deleted),
        CASE(a_large_buffer_or_another_clients_has_another_slab),
        CASE(a_slab_that_passes_the_quota_is_refused),
        CASE(a_ticket_is_good_once_and_only_as_it_is),
        CASE(an_unused_ticket_holds_no_memory),
        CASE(silent_and_slow_guests_hold_up_nobody),
        CASE(a_slab_is_zeros_but_for_its_buffers),
        CASE(zeros_are_zeros_even_after_a_guest_wrote_past_its_buffer),
        CASE(writes_are_seen_both_ways),
        CASE(a_trainer_steps_and_resumes_through_its_mappings),
        CASE(a_step_during_a_download_leaves_the_buffer_at_its_address),
        CASE(memory_that_was_mapped_without_a_lease_is_not_reused),
        CASE(a_guest_cannot_shrink_a_slab),
        CASE(the_socket_can_be_a_path_and_a_mapping_outlives_the_daemon),
    };
    return run_cases(cases, NULL);
}
