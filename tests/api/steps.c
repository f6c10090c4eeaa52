/* What a step takes, does and replies. Values are chosen so that f32 holds the results exactly. */
#include "tests/api/harness/api.h"

#define PLAIN "'algorithm': 'sgd', 'lr': 0.5"

static void optimize_pair(const char *settings)
{
    put_buffer("w", TENSOR(F32, "2", 8, 8));
    put_buffer("b", TENSOR(F32, "", 8));
    assert_status(DEFINE("{%s, 'groups': [{'params': ['w']}, {'params': ['b']}]}", settings), 201);
}

static void assert_pair(double w0, double w1, double b)
{
    assert_close(get_buffer("w"), TENSOR(F32, "2", w0, w1), 1e-6);
    assert_close(get_buffer("b"), TENSOR(F32, "", b), 1e-6);
}

static void first_steps_give_the_values_worked_out_by_hand(void)
{
    const struct {
        const char *settings;
        api_tensor w, g, wanted;
    } cases[] = {
        {"'algorithm': 'adamw', 'weight_decay': 0.5", TENSOR(F32, "1", 1), TENSOR(F32, "1", 1),
         TENSOR(F32, "1", 0.85)},
        {"'algorithm': 'lion', 'weight_decay': 0.5", TENSOR(F32, "1", 1), TENSOR(F32, "1", -0.01),
         TENSOR(F32, "1", 1.05)},
        {"'algorithm': 'lamb', 'max_unorm': 0.1", TENSOR(F32, "2", 3, 4), TENSOR(F32, "2", 1, 1),
         TENSOR(F32, "2", 2.9646447, 3.9646447)},
        {"'algorithm': 'adamw', 'skip_zeros': true", TENSOR(F32, "2", 1, 1), TENSOR(F32, "2", 0, 1),
         TENSOR(F32, "2", 1, 0.899)},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        optimize(cases[i].w, text("%s, 'lr': 0.1", cases[i].settings));
        assert_applied(POST(RUN_STEP, npy(cases[i].g)), 1);
        assert_close(get_buffer("w"), cases[i].wanted, 1e-6);
        assert_status(DELETE(RUN), 204);
    }
}

static void gradients_come_in_any_way_and_any_float_dtype(void)
{
    optimize(zeros(F32, "2"), PLAIN);
    int step = 0;
    for (api_dtype dtype = F64; dtype <= BF16; dtype++) {
        const api_tensor g = TENSOR(dtype, "2", 3, -4);
        put_buffer("w.grad", g);
        put_buffer("g", g);
        const api_request ways[] = {
            {RUN_STEP, json("{'grads': {'w': [3, -4]}}")},
            {RUN_STEP, json("{'grads': {'w': %s}}", json_tensor(g))},
            {RUN_STEP, json("{'grads': {'w': {'buffer': 'g'}}}")},
            {RUN_STEP, SAFETENSORS({"w", g})},
            {RUN_STEP, json("[3, -4]")},
            {RUN_STEP, json_body(json_tensor(g))},
            {RUN_STEP, labelled(npy(dtype == BF16 ? converted(g, F32) : g), NULL)},
            {text(RUN_STEP "?%s", raw_query(g)), raw(g)},
            {RUN_STEP, json("{}")},
            {RUN_STEP},
        };
        for (size_t i = 0; i < ND_COUNT(ways); i++) {
            assert_json(assert_applied(http_send("POST", ways[i]), ++step), "{'grad_norm': 5}");
            assert_same(get_buffer("w"), TENSOR(F32, "2", -1.5 * step, 2 * step));
        }
        assert_same(get_buffer("w.grad"), g);
        assert_same(get_buffer("g"), g);
    }
}

static void a_gradient_in_fortran_order_is_read_by_its_indices(void)
{
    optimize(zeros(F32, "2,3"), "'algorithm': 'sgd', 'lr': 1, 'maximize': true");
    const api_tensor g = TENSOR(F32, "2,3", 1, 2, 3, 4, 5, 6);
    assert_applied(POST(RUN_STEP, styled_npy(g, (api_npy_style){.fortran_order = true})), 1);
    assert_same(get_buffer("w"), g);
}

static void grad_buffers_serve_only_when_no_gradient_is_sent(void)
{
    optimize_pair(PLAIN);
    put_buffer("b.grad", TENSOR(F32, "", 2));
    assert_applied(STEP("{'grads': {'w': [2, 4]}}"), 1);
    assert_applied(POST(RUN_STEP, SAFETENSORS({"w", TENSOR(F32, "2", 2, 4)})), 2);
    assert_pair(6, 4, 8);
    assert_refused(STEP("{'grads': {}}"), "bad_argument", "gradient");
    assert_refused(POST(RUN_STEP, safetensors((api_named[]){{0}})), "bad_argument", "gradient");
    assert_applied(POST(RUN_STEP), 3);
    assert_pair(6, 4, 7);
}

/* Adam's first step is lr whatever the gradient, but only under its own bias correction. */
static void a_skipped_parameter_keeps_its_own_count(void)
{
    optimize_pair("'algorithm': 'adamw', 'lr': 0.5, 'weight_decay': 0");
    for (int step = 1; step <= 3; step++)
        assert_applied(STEP("{'grads': {'w': [1, -1]}}"), step);
    assert_same(tensor_in(exported("run"), "b:step"), TENSOR(I64, "", 0));
    assert_applied(STEP("{'grads': {'b': 3}}"), 4);
    assert_pair(6.5, 9.5, 7.5);
    assert_same(tensor_in(exported("run"), "w:step"), TENSOR(I64, "", 3));
    assert_same(tensor_in(exported("run"), "b:step"), TENSOR(I64, "", 1));
}

static void an_empty_parameter_steps_like_any_other(void)
{
    optimize(zeros(BF16, "0,3"), "'algorithm': 'lamb', 'state': 'static8', 'min_8bit_size': 0");
    assert_json(assert_applied(POST(RUN_STEP, npy(zeros(F32, "0,3"))), 1), "{'grad_norm': 0}");
    assert_status(PUT(RUN_STATE, exported("run")), 200);
}

static void overrides_last_one_step_and_groups_win(void)
{
    optimize_pair(PLAIN);
    put_buffer("w.grad", TENSOR(F32, "2", 1, -1));
    put_buffer("b.grad", TENSOR(F32, "", 1));
    assert_applied(STEP("{'lr': 1}"), 1);
    assert_pair(7, 9, 7);
    assert_applied(STEP("{'lr': 1, 'groups': [{}, {'lr': 2}]}"), 2);
    assert_pair(6, 10, 5);
    assert_applied(POST(text(RUN_STEP "?groups=%s", percent_encoded("[{\"lr\":0},{}]"))), 3);
    assert_pair(6, 10, 4.5);
    assert_applied(POST(RUN_STEP "?maximize=true&lr=2"), 4);
    assert_pair(8, 8, 6.5);
    assert_applied(POST(RUN_STEP), 5);
    assert_pair(7.5, 8.5, 6);
    assert_json(GET(RUN), "{'lr': 0.5, 'maximize': false}");
}

static void an_override_brings_in_the_state_that_it_needs(void)
{
    optimize(TENSOR(F32, "1", 8), "'algorithm': 'sgd', 'lr': 1");
    assert_applied(STEP("{'grads': {'w': [1]}}"), 1);
    assert_false(has_tensor(exported("run"), "w:momentum_buffer"));

    /* As in torch, the buffer starts as the gradient, undamped. */
    const char *heavy = "{'grads': {'w': [2]}, 'momentum': 0.5, 'dampening': 0.75}";
    assert_applied(STEP("%s", heavy), 2);
    assert_same(tensor_in(exported("run"), "w:momentum_buffer"), TENSOR(F32, "1", 2));
    assert_applied(STEP("{'grads': {'w': [1]}}"), 3);

    const api_body file = exported("run");
    assert_status(DELETE(RUN), 204);
    assert_status(PUT(RUN_STATE, file), 201);
    assert_applied(STEP("%s", heavy), 4);
    assert_same(get_buffer("w"), TENSOR(F32, "1", 8 - 1 - 2 - 1 - 1.5));
}

static void gradients_are_unscaled_then_measured_then_clipped(void)
{
    optimize_pair("'algorithm': 'sgd', 'lr': 1");
    const char *grads = "'grads': {'w': [12, 0], 'b': 16}";
    assert_json(STEP("{%s, 'grad_scale': 4, 'clip_norm': 2.5}", grads), "{'grad_norm': 5}");
    assert_pair(6.5, 8, 6);
    assert_json(STEP("{%s, 'grad_scale': 8, 'clip_norm': 9, 'check': false}", grads),
                "{'grad_norm': 2.5}");
    assert_pair(5, 8, 4);
    assert_false(has_json(assert_applied(STEP("{%s, 'check': false}", grads), 3), "grad_norm"));
    assert_pair(-7, 8, -12);
}

static void without_the_check_nan_spreads_unless_the_state_has_8_bits(void)
{
    optimize(TENSOR(F32, "2", 1, 1), "'algorithm': 'adam', 'lr': 0.5");
    assert_applied(STEP("{'grads': {'w': [NaN, 1]}, 'check': false}"), 1);
    assert_close(get_buffer("w"), TENSOR(F32, "2", NAN, 0.5), 1e-6);
    assert_status(DELETE(RUN), 204);
    optimize(TENSOR(F32, "2", 1, 1),
             "'algorithm': 'adam', 'lr': 0.5, 'state': 'blockwise8', 'min_8bit_size': 0");
    assert_applied(STEP("{'grads': {'w': [NaN, 1]}, 'check': false}"), 1);
    assert_close(get_buffer("w"), TENSOR(F32, "2", 1, 0.5), 1e-6);
}

static void a_bad_step_is_refused_with_its_cause(void)
{
    optimize_pair("'algorithm': 'adam'");
    put_zeros("whole", I32, "2");
    const api_holdings before = holdings();
    const api_tensor g = TENSOR(F32, "2", 1, 1);
    const api_body good = SAFETENSORS({"w", g});
    const struct {
        const char *query;
        api_body body;
        const char *code, *word;
    } cases[] = {
        {"", {0}, "bad_argument", "gradient"},
        {"", npy(g), "bad_argument", "param"},
        {"", json("{'grads': {'b': 1, 'x': [1, 1]}}"), "bad_argument", "x"},
        {"", SAFETENSORS({"w", g}, {"whole", g}), "bad_argument", "whole"},
        {"", json("{'grads': {'b': 1, 'w': [1]}}"), "bad_argument", "w"},
        {"", json("{'grads': {'w': [[1, 1]]}}"), "bad_argument", "w"},
        {"", json("{'grads': {'w': {'buffer': 'w'}}}"), "bad_argument", "param"},
        {"", json("{'grads': {'w': {'buffer': 'whole'}}}"), "bad_argument", "i32"},
        {"", json("{'grads': {'w': {'buffer': 'ghost'}}}"), "not_found", "ghost"},
        {"", SAFETENSORS({"w", zeros(U8, "2")}), "bad_argument", "u8"},
        {"", json("{'grads': [1, 1]}"), "bad_argument", "grads"},
        {"", json("{'grad': {'w': [1, 1]}}"), "bad_request", "grads"},
        {"?clip_nrom=1", good, "bad_request", "clip_norm"},
        {"?momentum=0.9", good, "bad_request", "momentum"},
        {"?state=static8", good, "bad_request", "state"},
        {"?lr=-1", good, "bad_argument", "lr"},
        {"?betas=[0.9,1]", good, "bad_argument", "betas"},
        {"?grad_scale=0", good, "bad_argument", "grad_scale"},
        {"?clip_norm=-1", good, "bad_argument", "clip_norm"},
        {"?check=perhaps", good, "bad_argument", "check"},
        {"?step=1.5", good, "bad_argument", "step"},
        {"?return=state", good, "bad_argument", "return"},
        {"", json("{'grads': {'b': 1}, 'groups': [{}]}"), "bad_argument", "group"},
        {"", json("{'grads': {'b': 1}, 'groups': [{}, {}, {}]}"), "bad_argument", "group"},
        {"", json("{'grads': {'b': 1}, 'groups': [{}, {'eps': -1}]}"), "bad_argument", "eps"},
        {"", json("{'grads': {'b': 1}, 'groups': [{}, {'check': true}]}"), "bad_request", "check"},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_refused(POST(text(RUN_STEP "%s", cases[i].query), cases[i].body), cases[i].code,
                       cases[i].word);
        assert_unchanged(before);
    }
    assert_applied(POST(RUN_STEP "?step=1", good), 1);
}

static void parameters_come_back_in_json_and_safetensors(void)
{
    optimize_pair(PLAIN);
    const api_reply in_json = STEP("{'grads': {'w': [6, 8]}, 'return': 'params'}");
    assert_same(output(assert_applied(in_json, 1), "params.w"), TENSOR(F32, "2", 5, 4));
    assert_same(output(in_json, "params.b"), TENSOR(F32, "", 8));

    const api_body grads = SAFETENSORS({"b", TENSOR(F32, "", 2)});
    const api_reply in_file = POST(RUN_STEP "?return=params", grads);
    assert_same_tensors(assert_media(in_file, MEDIA_SAFETENSORS).body,
                        SAFETENSORS({"w", TENSOR(F32, "2", 5, 4)}, {"b", TENSOR(F32, "", 7)}));
    assert_json(assert_applied(as_reply(metadata_of(in_file.body, "numd")), 2), "{'grad_norm': 2}");
    assert_applied(POST(RUN_STEP, grads, .accept = MEDIA_SAFETENSORS), 3);
}

static void a_lone_parameter_comes_back_as_one_tensor(void)
{
    optimize(TENSOR(F16, "2", 8, 8), PLAIN);
    int step = 0;
    for (const char *const *type = WORDS(MEDIA_NPY, MEDIA_RAW); *type; type++) {
        const api_reply reply = POST(RUN_STEP "?return=params", json("[2, 4]"), .accept = *type);
        assert_applied(as_reply(header(assert_media(reply, *type), "X-Numd-Step")), ++step);
        assert_same(tensor_of(reply), TENSOR(F16, "2", 8 - step, 8 - 2 * step));
    }
}

static void a_reply_that_cannot_hold_the_parameters_stops_the_step(void)
{
    put_model();
    for (const char *const *params = WORDS("'w', 'h', 'b'", "'h'"); *params; params++) {
        assert_status(DEFINE("{" PLAIN ", 'params': [%s]}", *params), 201);
        const api_holdings before = holdings();
        assert_refused(POST(RUN_STEP "?return=params",
                            SAFETENSORS({"h", tensor_in(model_gradients(1), "h")}),
                            .accept = MEDIA_NPY),
                       "not_acceptable");
        assert_unchanged(before);
        assert_status(DELETE(RUN), 204);
    }
}

static void a_step_changes_the_etag_of_its_parameters(void)
{
    optimize(TENSOR(F32, "1", 8), PLAIN);
    const char *same = text("If-Match: %s", header(GET("/v1/buffers/w"), "ETag"));
    assert_applied(POST(RUN_STEP, json("[1]")), 1);
    assert_refused(GET("/v1/buffers/w", .headers = {same}), "changed");
}

static void steps_as_jobs_run_in_order_and_keep_their_own_results(void)
{
    optimize(TENSOR(F32, "1", 8), PLAIN);
    keep_busy(0);
    const char *first = SUBMIT(RUN_STEP "?step=1&return=params", json("[2]"));
    const char *failed = SUBMIT(RUN_STEP "?step=2", json("[NaN]"));
    const char *second = SUBMIT(RUN_STEP "?step=2", json("[4]"));
    assert_json(POST("/v1/sync"), "{'failed': ['%s']}", failed);
    assert_same(get_buffer("w"), TENSOR(F32, "1", 5));
    assert_refused(job_result(failed), "non_finite_gradient");
    assert_contains(header(assert_applied(job_result(second), 2), "Server-Timing"), "device;dur=");
    assert_status(DELETE(RUN), 204);
    assert_same(output(assert_applied(job_result(first), 1), "params.w"), TENSOR(F32, "1", 7));
}

/* bf16 has nothing between 1 and 1 - 2^-8. */
static void small_updates_add_up_in_the_master_copy(void)
{
    for (int master = 0; master <= 1; master++) {
        optimize(TENSOR(BF16, "1", 1),
                 text("'algorithm': 'sgd', 'master': %s", master ? "true" : "false"));
        for (int step = 1; step <= 100; step++)
            assert_applied(POST(RUN_STEP, json("[1]")), step);
        assert_same(get_buffer("w"), TENSOR(BF16, "1", master ? 0.9 : 1));
        assert_int_equal(has_tensor(exported("run"), "w:master"), master);
        assert_status(DELETE(RUN), 204);
    }
}

static void overwriting_an_element_resets_its_master_alone(void)
{
    optimize(TENSOR(BF16, "2", 1, 1), "'algorithm': 'sgd', 'lr': 0.0009765625");
    assert_applied(POST(RUN_STEP, json("[1, 1]")), 1);
    put_buffer("w", TENSOR(BF16, "2", 1, 4));
    assert_applied(POST(RUN_STEP, json("[1, 1]")), 2);
    assert_same(tensor_in(exported("run"), "w:master"), TENSOR(F32, "2", 1 - 0x2p-10, 4 - 0x1p-10));
}

static void a_parameter_is_no_gradient_for_another(void)
{
    put_zeros("w", F32, "1");
    put_zeros("w.grad", F32, "1");
    assert_status(DEFINE("{" PLAIN ", 'params': ['w', 'w.grad']}"), 201);
    assert_refused(POST(RUN_STEP), "bad_argument", "w.grad");
    assert_refused(STEP("{'grads': {'w.grad': {'buffer': 'w'}}}"), "bad_argument", "param");
}

static void overrides_are_judged_together_with_the_definition(void)
{
    optimize_pair("'algorithm': 'sgd', 'momentum': 0.5, 'nesterov': true");
    assert_refused(STEP("{'grads': {'b': 1}, 'momentum': 0}"), "bad_argument", "nesterov");
    assert_applied(STEP("{'grads': {'b': 1}, 'momentum': 0, 'lr': 1, "
                        "'groups': [{'nesterov': false}, {'momentum': 0.25}]}"),
                   1);
    assert_pair(8, 8, 6.75);
}

static void if_match_keeps_a_step_from_a_new_optimizer_of_the_same_name(void)
{
    optimize(TENSOR(F32, "1", 8), PLAIN);
    const char *first = text("If-Match: %s", header(GET(RUN), "ETag"));
    assert_status(DEFINE("{%s, 'params': ['w']}", PLAIN), 200);
    assert_status(PUT(RUN_STATE, exported("run")), 200);
    assert_applied(POST(RUN_STEP, json("[2]"), .headers = {first}), 1);

    assert_status(DELETE(RUN), 204);
    optimize(TENSOR(F32, "1", 8), PLAIN);
    assert_refused(POST(RUN_STEP, json("[2]"), .headers = {first}), "changed");
    assert_same(get_buffer("w"), TENSOR(F32, "1", 8));
}

static void an_empty_file_is_not_taken_for_resident_gradients(void)
{
    optimize(TENSOR(F32, "1", 8), PLAIN);
    put_buffer("w.grad", TENSOR(F32, "1", 2));
    assert_refused(POST(RUN_STEP, first_bytes(SAFETENSORS({"w", zeros(F32, "1")}), 0)),
                   "bad_request");
}

static void the_initial_accumulator_is_honoured_or_refused(void)
{
    optimize(TENSOR(F32, "1", 8), "'algorithm': 'adagrad', 'lr': 5");
    assert_refused(STEP("{'grads': {'w': [3]}, 'initial_accumulator_value': 16}"), "bad_argument");
    assert_status(DEFINE("{'algorithm': 'adagrad', 'lr': 5, 'params': ['w'], "
                         "'initial_accumulator_value': 16}"),
                  200);
    assert_applied(STEP("[3]"), 1);
    assert_close(get_buffer("w"), TENSOR(F32, "1", 5), 1e-6);
}

int main(void)
{
    const api_case cases[] = {
        CASE(first_steps_give_the_values_worked_out_by_hand),
        CASE(if_match_keeps_a_step_from_a_new_optimizer_of_the_same_name),
        CASE(an_empty_file_is_not_taken_for_resident_gradients),
        CASE(the_initial_accumulator_is_honoured_or_refused),
        CASE(gradients_come_in_any_way_and_any_float_dtype),
        CASE(a_gradient_in_fortran_order_is_read_by_its_indices),
        CASE(grad_buffers_serve_only_when_no_gradient_is_sent),
        CASE(a_skipped_parameter_keeps_its_own_count),
        CASE(an_empty_parameter_steps_like_any_other),
        CASE(overrides_last_one_step_and_groups_win),
        CASE(an_override_brings_in_the_state_that_it_needs),
        CASE(gradients_are_unscaled_then_measured_then_clipped),
        CASE(without_the_check_nan_spreads_unless_the_state_has_8_bits),
        CASE(a_bad_step_is_refused_with_its_cause),
        CASE(parameters_come_back_in_json_and_safetensors),
        CASE(a_lone_parameter_comes_back_as_one_tensor),
        CASE(a_reply_that_cannot_hold_the_parameters_stops_the_step),
        CASE(a_step_changes_the_etag_of_its_parameters),
        CASE(steps_as_jobs_run_in_order_and_keep_their_own_results),
        CASE(small_updates_add_up_in_the_master_copy),
        CASE(overwriting_an_element_resets_its_master_alone),
        CASE(a_parameter_is_no_gradient_for_another),
        CASE(overrides_are_judged_together_with_the_definition),
    };
    return run_cases(cases, NULL);
}
