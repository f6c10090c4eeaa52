/* State files, and state that is paged. */
#include "tests/api/harness/api.h"

static const char *const kinds[] = {
    "'algorithm': 'adamw', 'amsgrad': true",
    "'algorithm': 'ademamix', 'state': 'blockwise8', 't_alpha': 7, 't_beta3': 7",
    "'algorithm': 'rmsprop', 'state': 'static8', 'centered': true, 'momentum': 0.3",
    "'algorithm': 'lars', 'lr': 0.1, 'momentum': 0.9, 'master': false, 'percentile_clipping': 1",
    "'algorithm': 'adagrad', 'state': 'blockwise8', 'initial_accumulator_value': 0.1",
    "'algorithm': 'sgd', 'momentum': 0.9, 'dampening': 0.30000000000000004",
};

/* A file of step 2, and then an optimizer at step 3. */
static api_body file_of_an_earlier_step(void)
{
    put_model();
    define_for_model("'algorithm': 'adam', 'state': 'blockwise8', 'percentile_clipping': 5");
    train(1, 2);
    const api_body file = exported("run");
    train(3, 3);
    return file;
}

static void start_afresh(const char *settings)
{
    DELETE(RUN);
    put_model();
    define_for_model(settings);
}

static void a_file_has_the_documented_tensors_and_metadata(void)
{
    optimize(TENSOR(BF16, "1,2", 1, 2), "'algorithm': 'adam', 'lr': 0, 'betas': [0.5, 0.75], "
                                        "'percentile_clipping': 50");
    assert_applied(STEP("{'grads': {'w': [[3, 4]]}}"), 1);
    const api_tensor history = zeros(F32, "100");
    for (size_t i = 0; i < history.count; i++)
        set_element(history, i, 25);
    const api_body wanted =
        SAFETENSORS({"w:step", TENSOR(I64, "", 1)}, {"w:exp_avg", TENSOR(F32, "1,2", 1.5, 2)},
                    {"w:exp_avg_sq", TENSOR(F32, "1,2", 2.25, 4)},
                    {"w:master", TENSOR(F32, "1,2", 1, 2)}, {"w:grad_norm_history", history});
    const api_body file = assert_status(GET(RUN_STATE), 200).body;
    assert_same_tensors(file, wanted);
    const api_tensor w = get_buffer("w");
    assert_same_tensors(exported("run"), with_tensor(wanted, "w", &w));

    assert_string_equal(metadata_of(file, "format"), "1");
    assert_string_equal(metadata_of(file, "step"), "1");
    assert_string_equal(metadata_of(file, "block_size"), "256");
    assert_string_equal(metadata_of(file, "grad_norm"), "5");
    const char *definition = metadata_of(file, "definition");
    assert_json(as_reply(definition), "{'algorithm': 'adam', 'betas': [0.5, 0.75]}");
    assert_status(PUT(RUN, json_body(definition)), 200);
    assert_refused(GET(RUN_STATE "?return=all"), "bad_argument", "return");
}

static void eight_bit_state_is_codes_and_scales(void)
{
    const api_tensor g = zeros(F32, "300"), codes = zeros(U8, "300");
    set_element(g, 0, 8);
    set_element(g, 299, 8);
    memset(codes.data, 127, codes.bytes);
    set_element(codes, 0, 255);
    set_element(codes, 299, 255);
    for (int blockwise = 0; blockwise <= 1; blockwise++) {
        optimize(g, text("'algorithm': 'lion', 'betas': [0, 0.5], 'min_8bit_size': 300, "
                         "'state': '%s'",
                         blockwise ? "blockwise8" : "static8"));
        assert_applied(POST(RUN_STEP, npy(g)), 1);
        assert_same(tensor_in(exported("run"), "w:exp_avg"), codes);
        assert_same(tensor_in(exported("run"), "w:exp_avg.absmax"),
                    blockwise ? TENSOR(F32, "2", 4, 4) : TENSOR(F32, "1", 4));
        assert_status(DELETE(RUN), 204);
    }
}

static void resuming_on_another_daemon_is_bit_exact(void)
{
    enum { STOPS = 2 };
    api_body stopped[ND_COUNT(kinds)][STOPS], finished[ND_COUNT(kinds)];
    for (size_t i = 0; i < ND_COUNT(kinds); i++) {
        start_afresh(kinds[i]);
        stopped[i][0] = exported("run");
        train(1, 5);
        stopped[i][1] = exported("run");
        train(6, 10);
        finished[i] = exported("run");
    }
    use_daemon_with(NULL);
    for (size_t i = 0; i < ND_COUNT(kinds); i++) {
        for (int stop = 0; stop < STOPS; stop++) {
            assert_json(assert_status(PUT(RUN_STATE, stopped[i][stop]), 201), "{'step': %d}",
                        5 * stop);
            train(5 * stop + 1, 10);
            assert_same_tensors(exported("run"), finished[i]);
            assert_status(DELETE(RUN), 204);
        }
    }
}

static void an_import_rolls_back_state_step_hyperparameters_and_parameters(void)
{
    const api_body file = file_of_an_earlier_step();
    assert_status(DEFINE("{'algorithm': 'adam', 'state': 'blockwise8', 'lr': 9, 'amsgrad': true, "
                         "'params': ['b', 'h', 'w']}"),
                  200);
    train(4, 4);
    assert_json(assert_status(PUT(RUN_STATE, file), 200),
                "{'step': 2, 'lr': 0.001, 'amsgrad': false, 'percentile_clipping': 5}");
    assert_same_tensors(exported("run"), file);
    assert_json(POST(RUN_STEP "?step=2", model_gradients(2)), "{'applied': false, 'grad_norm': %s}",
                metadata_of(file, "grad_norm"));
    assert_refused(DELETE("/v1/buffers/w"), "in_use");
}

static void a_parameter_that_is_not_in_the_file_must_exist_and_stays(void)
{
    const api_body file = with_tensor(file_of_an_earlier_step(), "w", NULL);
    const api_tensor w = get_buffer("w");
    assert_status(PUT(RUN_STATE, file), 200);
    assert_same_tensors(exported("run"), with_tensor(file, "w", &w));

    act_as("empty");
    assert_refused(PUT(RUN_STATE, file), "not_found", "w");
    assert_string_equal(buffer_names(), "");
    put_zeros("w", F32, "90,50");
    const api_holdings before = holdings();
    assert_refused(PUT(RUN_STATE, file), "bad_argument", "w");
    assert_unchanged(before);
}

static void assert_import_fails(api_body file, const char *word, api_holdings before)
{
    const api_reply reply = PUT(RUN_STATE, file);
    if (reply.status != 409) assert_status(reply, 400);
    assert_contains(string_at(reply, "error.message"), word);
    assert_unchanged(before);
}

static void a_missing_misshapen_or_extra_tensor_stops_the_whole_import(void)
{
    const api_body file = file_of_an_earlier_step();
    const api_holdings before = holdings();
    for (const api_named *each = read_safetensors(file); each->name; each++) {
        const api_tensor longer = zeros(each->tensor.dtype, text("%zu", each->tensor.count + 1));
        const api_tensor retyped = zeros(I32, each->tensor.shape);
        const char *param = scratch_copy(each->name, 1);
        assert_import_fails(with_tensor(file, each->name, &longer), param, before);
        assert_import_fails(with_tensor(file, each->name, &retyped), param, before);
        /* A file is whole without a history, since clipping can be turned on at any step. */
        if (strchr(each->name, ':') && !strstr(each->name, "history"))
            assert_import_fails(with_tensor(file, each->name, NULL), each->name, before);
    }
    const api_tensor extra = zeros(F32, "7"), negative = TENSOR(I64, "", -1);
    for (const char *const *name =
             WORDS("stranger", "stranger:exp_avg", "b:sum", "b:exp_avg.absmax", "w:master");
         *name; name++)
        assert_import_fails(with_tensor(file, *name, &extra), *name, before);
    assert_import_fails(with_tensor(file, "b:step", &negative), "b:step", before);
}

static void bad_metadata_stops_the_whole_import(void)
{
    const api_body file = file_of_an_earlier_step();
    const api_holdings before = holdings();
    const struct {
        const char *key, *value;
    } cases[] = {
        {"format", NULL},      {"format", "2"},
        {"format", "one"},     {"step", NULL},
        {"step", "-1"},        {"step", "1.5"},
        {"definition", NULL},  {"definition", "{"},
        {"definition", "[]"},  {"definition", "{'algorithm': 'adam', 'params': ['w'], 'lr': -1}"},
        {"block_size", "2048"}};
    for (size_t i = 0; i < ND_COUNT(cases); i++)
        assert_import_fails(with_metadata(file, cases[i].key, cases[i].value), cases[i].key,
                            before);
    assert_import_fails(model_gradients(1), "format", before);
    assert_import_fails(npy(zeros(F32, "1")), "", before);
    assert_import_fails(json("{}"), "", before);
    assert_import_fails((api_body){0}, "", before);
    assert_status(PUT(RUN_STATE, with_metadata(file, "note", "a user may add this")), 200);
}

static void a_grad_norm_that_is_no_number_stops_the_import(void)
{
    const api_body file = file_of_an_earlier_step();
    assert_import_fails(with_metadata(file, "grad_norm", "large"), "grad_norm", holdings());
}

static void a_file_of_another_optimizer_is_a_conflict(void)
{
    const api_body file = file_of_an_earlier_step();
    start_afresh("'algorithm': 'adamw', 'state': 'blockwise8'");
    const api_holdings before = holdings();
    assert_refused(PUT(RUN_STATE, file), "conflict", "algorithm");
    assert_status(PUT("/v1/optimizers/second/state", file), 409);
    assert_unchanged(before);
}

static void a_parameter_named_like_state_never_makes_an_ambiguous_file(void)
{
    put_zeros("w", F32, "1");
    put_zeros("w:exp_avg", F32, "1");
    assert_refused(DEFINE("{'algorithm': 'adam', 'params': ['w', 'w:exp_avg']}"), "bad_argument",
                   "w:exp_avg");
    assert_status(DEFINE("{'algorithm': 'adam', 'params': ['w:exp_avg']}"), 201);
    assert_status(PUT(RUN_STATE, exported("run")), 200);
}

static void paging_changes_no_result_and_spares_the_quota(void)
{
    put_model();
    const uint64_t weights = holdings().memory_used;
    for (size_t i = 0; i < ND_COUNT(kinds); i++) {
        start_afresh(kinds[i]);
        train(1, 3);
        const api_body resident = exported("run");

        start_afresh(text("%s, 'paged': true", kinds[i]));
        train(1, 2);
        eventually(memory_used() == weights);
        assert_json(DEFINE("{%s, 'params': ['w', 'h', 'b']}", kinds[i]), "{'paged': false}");
        assert_true(memory_used() > weights);
        train(3, 3);
        assert_same_tensors(exported("run"), resident);
    }
}

static void an_import_keeps_paged_as_it_is_unless_asked(void)
{
    const api_body file = file_of_an_earlier_step(), later = exported("run");
    assert_json(PUT(RUN_STATE "?paged=true", file), "{'paged': true}");
    assert_json(PUT(RUN_STATE, file), "{'paged': true}");
    train(3, 3);
    assert_same_tensors(exported("run"), later);
    assert_unchanged(holdings());
}

static void paged_state_counts_against_host_memory_until_it_is_deleted(void)
{
    use_daemon(ON_CPU, "--host-memory", "12MiB");
    put_zeros("w", F32, "1048576");
    put_zeros("v", F32, "1048576");
    const char *paged = "'algorithm': 'adam', 'paged': true";
    const api_body second = json("{%s, 'params': ['v']}", paged);
    assert_status(DEFINE("{%s, 'params': ['w']}", paged), 201);
    assert_refused(PUT(optimizer_path("second"), second), "out_of_memory");
    assert_status(DELETE(RUN), 204);
    eventually(PUT(optimizer_path("second"), second).status == 201);
}

static void a_state_file_comes_back_even_past_max_structure(void)
{
    use_daemon(ON_CPU, "--max-structure", "512");
    put_model();
    define_for_model("'algorithm': 'adam'");
    assert_status(PUT(RUN_STATE, exported("run")), 200);
}

int main(void)
{
    const api_case cases[] = {
        CASE(a_state_file_comes_back_even_past_max_structure),
        CASE(a_file_has_the_documented_tensors_and_metadata),
        CASE(eight_bit_state_is_codes_and_scales),
        CASE(resuming_on_another_daemon_is_bit_exact),
        CASE(an_import_rolls_back_state_step_hyperparameters_and_parameters),
        CASE(a_parameter_that_is_not_in_the_file_must_exist_and_stays),
        CASE(a_missing_misshapen_or_extra_tensor_stops_the_whole_import),
        CASE(bad_metadata_stops_the_whole_import),
        CASE(a_grad_norm_that_is_no_number_stops_the_import),
        CASE(a_file_of_another_optimizer_is_a_conflict),
        CASE(a_parameter_named_like_state_never_makes_an_ambiguous_file),
        CASE(paging_changes_no_result_and_spares_the_quota),
        CASE(an_import_keeps_paged_as_it_is_unless_asked),
        CASE(paged_state_counts_against_host_memory_until_it_is_deleted),
    };
    return run_cases(cases, NULL);
}
