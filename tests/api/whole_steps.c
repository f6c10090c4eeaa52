/* A step takes effect once and whole, or not at all; and no reply shows half of one. */
#include "tests/api/harness/api.h"

enum { LIMIT = 200 * 1024 * 1024 };

#define WITH_ALL_STATE "'algorithm': 'adamw', 'state': 'blockwise8', 'percentile_clipping': 50"

static api_holdings after_two_steps(void)
{
    put_model();
    define_for_model(WITH_ALL_STATE);
    train(1, 2);
    return holdings();
}

static void leave_room_for(api_holdings held, uint64_t bytes)
{
    eventually(memory_used() == held.memory_used);
    put_zeros("ballast", U8, text("%ju", (uintmax_t)(LIMIT - held.memory_used - bytes)));
}

static void a_repeat_gets_the_same_reply_and_changes_nothing(void)
{
    after_two_steps();
    const api_reply first = assert_applied(POST(RUN_STEP "?step=3", model_gradients(3)), 3);
    const api_holdings before = holdings();
    for (int gradients = 3; gradients <= 4; gradients++) {
        assert_json(POST(RUN_STEP "?step=3", model_gradients(gradients)),
                    "{'step': 3, 'applied': false, 'grad_norm': %.17g}",
                    number_at(first, "grad_norm"));
        assert_unchanged(before);
    }
    const api_reply with_params = POST(RUN_STEP "?step=3&return=params", model_gradients(3));
    assert_json(as_reply(metadata_of(with_params.body, "numd")), "{'applied': false}");
    assert_same(output(with_params, "h"), get_buffer("h"));
}

static void a_repeat_needs_no_gradient_buffer(void)
{
    optimize(TENSOR(F32, "1", 8), "'algorithm': 'sgd'");
    put_buffer("w.grad", TENSOR(F32, "1", 2));
    assert_applied(STEP("{'step': 1}"), 1);
    assert_status(DELETE("/v1/buffers/w.grad"), 204);
    assert_json(STEP("{'step': 1}"), "{'step': 1, 'applied': false, 'grad_norm': 2}");
}

static void of_two_copies_in_flight_one_is_applied(void)
{
    after_two_steps();
    api_wire *slow = STALLED("POST", RUN_STEP "?step=3", model_gradients(3));
    train(3, 3);
    const api_body state = exported("run");
    assert_json(wire_finish(slow), "{'step': 3, 'applied': false}");
    assert_same_tensors(exported("run"), state);
}

static void any_other_number_is_a_mismatch(void)
{
    const api_holdings before = after_two_steps();
    for (const char *const *number = WORDS("1", "4", "4294967299"); *number; number++) {
        const api_reply reply = POST(text(RUN_STEP "?step=%s", *number), model_gradients(3));
        assert_refused(reply, "step_mismatch", *number);
        assert_json(reply, "{'error': {'step': 2}}");
        assert_unchanged(before);
    }
    assert_applied(POST(RUN_STEP, model_gradients(3)), 3);
}

static void no_step_has_the_number_zero(void)
{
    optimize(TENSOR(F32, "1", 8), "'algorithm': 'sgd'");
    for (int number = -1; number <= 0; number++)
        assert_in_range(STEP("{'grads': {'w': [1]}, 'step': %d}", number).status, 400, 409);
    assert_json(GET(RUN), "{'step': 0}");
}

static void a_step_for_another_run_of_the_daemon_is_refused(void)
{
    const api_holdings before = after_two_steps();
    assert_refused(POST(RUN_STEP, model_gradients(3), .headers = {"X-Numd-Instance: earlier"}),
                   "restarted");
    assert_unchanged(before);
}

static void a_step_or_import_that_is_cut_off_changes_nothing(void)
{
    put_model();
    define_for_model(WITH_ALL_STATE);
    const api_body fresh = exported("run"), grads = model_gradients(2);
    train(1, 1);
    const api_holdings before = holdings();
    wire_close(STALLED("POST", RUN_STEP, grads));
    wire_close(STALLED("PUT", RUN_STATE, fresh));
    assert_refused(POST(RUN_STEP, first_bytes(grads, grads.length - 1)), "bad_request");
    assert_refused(PUT(RUN_STATE, first_bytes(fresh, fresh.length - 1), .chunked = true),
                   "bad_request");
    assert_unchanged(before);
    train(2, 2);
}

static void a_gradient_that_is_not_finite_changes_nothing(void)
{
    const api_holdings before = after_two_steps();
    const struct {
        const char *param, *query;
        api_dtype dtype;
        double value;
    } cases[] = {{"w", "", F32, NAN},
                 {"h", "?return=params", BF16, INFINITY},
                 {"b", "?amsgrad=true", F16, -INFINITY},
                 {"w", "", F64, 1e300},
                 {"h", "?grad_scale=1e-20", F32, 1e30}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        const api_body grads = model_gradients(3);
        const api_tensor spoilt = converted(tensor_in(grads, cases[i].param), cases[i].dtype);
        set_element(spoilt, spoilt.count - 1, cases[i].value);
        assert_refused(
            POST(text(RUN_STEP "%s", cases[i].query), with_tensor(grads, cases[i].param, &spoilt)),
            "non_finite_gradient");
        assert_unchanged(before);
    }
    train(3, 3);
}

static void a_huge_finite_gradient_is_clipped_and_not_refused(void)
{
    optimize(TENSOR(F32, "2", 1, 1), "'algorithm': 'sgd', 'lr': 1");
    const api_reply reply = STEP("{'grads': {'w': [3e30, 4e30]}, 'clip_norm': 1}");
    assert_near(number_at(assert_applied(reply, 1), "grad_norm"), 5e30, 1e25);
    assert_close(get_buffer("w"), TENSOR(F32, "2", 0.4, 0.2), 1e-5);
}

static void what_passes_the_quota_changes_nothing(void)
{
    put_model();
    define_for_model("'algorithm': 'adam'");
    train(1, 1);
    assert_status(POST("/v1/buffers?prefix=g/", model_gradients(2)), 200);
    const api_body file = exported("run");
    const api_holdings before = holdings();
    const char *grads = "'grads': {'w': {'buffer': 'g/w'}, 'h': {'buffer': 'g/h'}}";

    leave_room_for(before, 17000);
    assert_refused(POST(RUN_STEP, model_gradients(2)), "quota_exceeded");
    assert_refused(STEP("{%s, 'amsgrad': true}", grads), "quota_exceeded");
    assert_refused(PUT(RUN_STATE, file), "quota_exceeded");
    assert_refused(PUT(optimizer_path("more"), json("{'algorithm': 'adam', 'params': ['g/w']}")),
                   "quota_exceeded");
    assert_status(DELETE("/v1/buffers/ballast"), 204);
    assert_unchanged(before);
    assert_applied(STEP("{%s, 'amsgrad': true}", grads), 2);
}

static void a_full_client_can_still_export_and_delete(void)
{
    const api_holdings held = after_two_steps();
    const api_body file = exported("run");
    leave_room_for(held, 0);
    assert_same_tensors(exported("run"), file);
    assert_status(DELETE(RUN), 204);
}

/* Each tensor is more than the sockets hold, so a reply that is not read stays under way. */
static api_tensor optimize_more_than_fits_in_flight(void)
{
    this_case_is_large();
    const api_tensor w = random_tensor(F32, "4194304", 1);
    optimize(w, "'algorithm': 'lion'");
    put_buffer("w.grad", w);
    assert_applied(POST(RUN_STEP), 1);
    return get_buffer("w");
}

static void replies_under_way_stay_whole_during_a_step(void)
{
    const api_tensor w = optimize_more_than_fits_in_flight();
    const api_body state = exported("run");
    api_wire *wires[] = {UNANSWERED("GET", "/v1/buffers/w", .accept = MEDIA_RAW),
                         UNANSWERED("POST", RUN_STEP "?step=1&return=params", .accept = MEDIA_NPY),
                         UNANSWERED("GET", RUN_STATE "?return=params")};
    api_reply heads[ND_COUNT(wires)];
    for (size_t i = 0; i < ND_COUNT(wires); i++)
        heads[i] = wire_reply_head(wires[i]);

    assert_applied(POST(RUN_STEP), 2);
    assert_memory_not_equal(get_buffer("w").data, w.data, w.bytes);
    assert_status(DELETE(RUN), 204);
    assert_same(tensor_of(wire_reply_body(wires[0], heads[0])), w);
    assert_same(tensor_of(wire_reply_body(wires[1], heads[1])), w);
    assert_same_tensors(wire_reply_body(wires[2], heads[2]).body, state);
}

static void a_step_with_no_room_to_spare_an_export_is_refused(void)
{
    optimize_more_than_fits_in_flight();
    const api_body state = exported("run");
    leave_room_for(holdings(), 20 * ND_MIB);
    api_wire *export = UNANSWERED("GET", RUN_STATE "?return=params");
    const api_reply head = wire_reply_head(export);
    assert_refused(POST(RUN_STEP), "quota_exceeded");
    assert_same_tensors(exported("run"), state);
    assert_same_tensors(wire_reply_body(export, head).body, state);
    eventually(POST(RUN_STEP "?step=2").status == 200);
}

static void a_step_or_import_past_a_limit_changes_nothing(void)
{
    const api_holdings shared = after_two_steps();
    const api_body file = exported("run");
    assert_refused(DEFINE("{'algorithm': 'sgd', 'groups': [%s{'params': ['w']}]}",
                          repeated("{'params': []},", 16384)),
                   "too_large", "group");
    assert_unchanged(shared);

    use_daemon(ON_CPU, "--max-json", "4KiB", "--max-buffers", "3");
    put_zeros("one too many", U8, "1");
    assert_refused(PUT(RUN_STATE, file), "too_large");
    assert_refused(GET(RUN), "not_found");
    assert_string_equal(buffer_names(), "one too many");
    assert_status(DELETE(buffer_path("one too many")), 204);

    assert_status(PUT(RUN_STATE, file), 201);
    const api_holdings before = holdings();
    assert_refused(POST(RUN_STEP "?return=params", model_gradients(3), .accept = MEDIA_JSON),
                   "too_large");
    assert_unchanged(before);
}

static void a_step_meets_the_optimizer_as_it_is_at_its_turn(void)
{
    optimize(TENSOR(F32, "1", 8), "'algorithm': 'sgd', 'lr': 1");
    api_wire *to_gone = STALLED("POST", RUN_STEP, npy(TENSOR(F32, "1", 1)));
    api_wire *to_other = STALLED("POST", RUN_STEP, npy(TENSOR(F32, "1", 1)));
    assert_status(DELETE(RUN), 204);
    assert_refused(wire_finish(to_gone), "not_found");
    optimize(zeros(F32, "4096"), "'algorithm': 'adam'");
    const api_holdings before = holdings();
    assert_refused(wire_finish(to_other), "bad_argument", "w");
    assert_unchanged(before);
}

int main(void)
{
    const api_case cases[] = {
        CASE(a_repeat_gets_the_same_reply_and_changes_nothing),
        CASE(a_repeat_needs_no_gradient_buffer),
        CASE(of_two_copies_in_flight_one_is_applied),
        CASE(any_other_number_is_a_mismatch),
        CASE(no_step_has_the_number_zero),
        CASE(a_step_for_another_run_of_the_daemon_is_refused),
        CASE(a_step_or_import_that_is_cut_off_changes_nothing),
        CASE(a_gradient_that_is_not_finite_changes_nothing),
        CASE(a_huge_finite_gradient_is_clipped_and_not_refused),
        CASE(what_passes_the_quota_changes_nothing),
        CASE(a_full_client_can_still_export_and_delete),
        CASE(replies_under_way_stay_whole_during_a_step),
        CASE(a_step_with_no_room_to_spare_an_export_is_refused),
        CASE(a_step_or_import_past_a_limit_changes_nothing),
        CASE(a_step_meets_the_optimizer_as_it_is_at_its_turn),
    };
    return run_cases(cases, WORDS("--memory", "200MiB"));
}
