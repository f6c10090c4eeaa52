/* Defining optimizers, and what being bound to one means for a buffer. */
#include "tests/api/harness/api.h"

#define ADAM "'algorithm': 'adam', "
#define W "'params': ['w'], "
#define DECOUPLED ", 'decoupled_weight_decay': "
#define EIGHT_BIT "'state': 'blockwise8'"

static void a_definition_comes_back_with_its_defaults(void)
{
    put_model();
    const api_reply created = DEFINE("{'algorithm': 'adamw', 'params': ['w', 'b'], 'lr': 0.25}");
    assert_json(assert_status(created, 201),
                "{'algorithm': 'adamw', 'params': ['w', 'b'], 'step': 0, 'state': 'fp32', "
                "'master': true, 'paged': false, 'min_8bit_size': 4096, 'lr': 0.25, "
                "'betas': [0.9, 0.999], 'eps': 1e-8, 'weight_decay': 0.01}");
    assert_string_equal(GET(RUN).body.data, created.body.data);
    assert_json(GET("/v1/optimizers"), "{'optimizers': [{'name': 'run', 'algorithm': 'adamw'}]}");
}

static void deleting_keeps_the_parameters_and_frees_them_for_another(void)
{
    optimize(TENSOR(F32, "1", 1), "'algorithm': 'sgd', 'lr': 0.5, 'momentum': 0.5");
    assert_applied(STEP("{'grads': {'w': [1]}}"), 1);
    assert_status(DELETE(RUN), 204);
    assert_same(get_buffer("w"), TENSOR(F32, "1", 0.5));
    assert_refused(GET(RUN), "not_found", "run");
    assert_refused(DELETE(RUN), "not_found");
    assert_refused(GET(RUN_STATE), "not_found");
    assert_refused(STEP("{'grads': {'w': [1]}}"), "not_found");
    assert_json(assert_status(DEFINE("{'algorithm': 'lion', 'params': ['w']}"), 201),
                "{'step': 0}");
}

static void every_algorithm_is_listed_and_can_step(void)
{
    const api_reply listing = GET("/v1/optimizers");
    put_model();
    for (const char *const *name = WORDS("sgd", "adam", "adamw", "rmsprop", "adagrad", "lion",
                                         "lamb", "lars", "ademamix");
         *name; name++) {
        assert_contains(listing.body.data, text("\"%s\"", *name));
        const api_tensor before = get_buffer("w");
        define_for_model(text("'algorithm': '%s', 'lr': 0.01%s", *name,
                              strcmp(*name, "lars") ? "" : ", 'momentum': 0.9"));
        train(1, 1);
        assert_close(get_buffer("w"), before, 0.05);
        assert_memory_not_equal(get_buffer("w").data, before.data, before.bytes);
        assert_status(DELETE(RUN), 204);
    }
}

static void redefining_keeps_the_state_and_replaces_the_hyperparameters(void)
{
    optimize(TENSOR(F32, "1", 8), "'algorithm': 'sgd', 'lr': 1, 'momentum': 0.5, 'maximize': true");
    assert_applied(STEP("{'grads': {'w': [-2]}}"), 1);
    const api_reply again =
        DEFINE("{'algorithm': 'sgd', 'params': ['w'], 'lr': 2, 'momentum': 0.5}");
    assert_json(assert_status(again, 200), "{'step': 1, 'lr': 2, 'maximize': false}");
    assert_applied(STEP("{'grads': {'w': [1]}}"), 2);
    assert_same(get_buffer("w"), TENSOR(F32, "1", 8 - 2 - 2 * (0.5 * 2 + 1)));
}

/* With a gradient of 0, decoupled decay gives 1 - lr * weight_decay. L2 decay is then the whole
 * gradient, and Adam's first step is lr long. */
static void adams_decay_is_decoupled_as_the_definition_the_group_or_the_step_says(void)
{
    const struct {
        const char *algorithm, *definition, *group, *step;
        double expected;
    } cases[] = {
        {"adam", "", "", "", 0.9},
        {"adam", DECOUPLED "true", "", "", 0.99},
        {"adam", "", DECOUPLED "true", "", 0.99},
        {"adam", "", "", DECOUPLED "true", 0.99},
        {"adam", DECOUPLED "true", DECOUPLED "false", "", 0.9},
        {"adamw", "", "", "", 0.99},
        {"adamw", "", DECOUPLED "false", "", 0.9},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        put_buffer("w", TENSOR(F32, "1", 1));
        assert_status(DEFINE("{'algorithm': '%s', 'lr': 0.1, 'weight_decay': 0.1%s, "
                             "'groups': [{'params': ['w']%s}]}",
                             cases[i].algorithm, cases[i].definition, cases[i].group),
                      201);
        assert_applied(STEP("{'grads': {'w': [0]}%s}", cases[i].step), 1);
        assert_close(get_buffer("w"), TENSOR(F32, "1", cases[i].expected), 1e-6);
        assert_status(DELETE(RUN), 204);
    }
    assert_refused(DEFINE("{'algorithm': 'sgd', 'params': ['w']" DECOUPLED "true}"), "bad_request",
                   "decoupled_weight_decay");
}

static void regrouping_keeps_each_parameters_state(void)
{
    put_model();
    define_for_model("'algorithm': 'adam', 'state': 'blockwise8'");
    train(1, 2);
    const api_body before = exported("run");
    assert_status(DEFINE("{'algorithm': 'adam', 'state': 'blockwise8', 'groups': "
                         "[{'params': ['b', 'w']}, {'params': ['h'], 'lr': 1}]}"),
                  200);
    assert_same_tensors(exported("run"), before);
}

static void a_definition_that_the_state_would_not_fit_is_a_conflict(void)
{
    put_model();
    put_zeros("other", F32, "1");
    define_for_model(ADAM EIGHT_BIT);
    train(1, 1);
    const api_holdings before = holdings();
    const struct {
        const char *settings, *params, *word;
    } cases[] = {{"'algorithm': 'adamw', " EIGHT_BIT, "'w', 'h', 'b'", "algorithm"},
                 {ADAM "'state': 'static8'", "'w', 'h', 'b'", "state"},
                 {ADAM "'master': false, " EIGHT_BIT, "'w', 'h', 'b'", "master"},
                 {ADAM "'min_8bit_size': 1, " EIGHT_BIT, "'w', 'h', 'b'", "min_8bit_size"},
                 {ADAM EIGHT_BIT, "'w', 'h'", "param"},
                 {ADAM EIGHT_BIT, "'w', 'h', 'other'", "param"},
                 {ADAM EIGHT_BIT, "'w', 'h', 'b', 'other'", "param"}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_refused(DEFINE("{%s, 'params': [%s]}", cases[i].settings, cases[i].params),
                       "conflict", cases[i].word);
        assert_unchanged(before);
    }
    assert_status(DELETE("/v1/buffers/other"), 204);
}

static void a_parameter_belongs_to_one_optimizer(void)
{
    optimize(zeros(F32, "1"), "'algorithm': 'sgd'");
    put_zeros("free", F32, "1");
    const api_reply second =
        PUT(optimizer_path("second"), json("{'algorithm': 'sgd', 'params': ['free', 'w']}"));
    assert_contains(string_at(assert_status(second, 409), "error.message"), "run");
    assert_refused(GET(optimizer_path("second")), "not_found");
    assert_status(DELETE("/v1/buffers/free"), 204);
}

static void a_group_has_its_own_hyperparameters_and_else_the_optimizers(void)
{
    put_buffer("w", TENSOR(F32, "1", 8));
    put_buffer("b", TENSOR(F32, "1", 8));
    const api_reply created =
        DEFINE("{'algorithm': 'sgd', 'lr': 0.5, 'weight_decay': 0.25, "
               "'groups': [{'params': ['w']}, {'params': ['b'], 'weight_decay': 0}]}");
    assert_json(assert_status(created, 201),
                "{'params': ['w', 'b'], "
                "'groups': [{'params': ['w']}, {'params': ['b'], 'weight_decay': 0}]}");
    assert_applied(STEP("{'grads': {'w': [2], 'b': [2]}}"), 1);
    assert_same(get_buffer("w"), TENSOR(F32, "1", 6));
    assert_same(get_buffer("b"), TENSOR(F32, "1", 7));
}

static void a_bad_definition_is_refused_with_its_cause(void)
{
    put_zeros("w", F32, "2");
    put_zeros("wide", F64, "2");
    put_zeros("whole", I32, "2");
    const api_holdings before = holdings();
    const struct {
        const char *members, *code, *word;
    } cases[] = {
        {W "'algorithm': 'adamm'", "bad_argument", "adamm"},
        {W "'algorithm': 3", "bad_argument", "algorithm"},
        {W ADAM "'weight_dekay': 0", "bad_request", "weight_decay"},
        {W ADAM "'momentum': 0.9", "bad_request", "momentum"},
        {W ADAM "'lr': -1", "bad_argument", "lr"},
        {W ADAM "'lr': NaN", "bad_argument", "lr"},
        {W ADAM "'lr': 'fast'", "bad_argument", "lr"},
        {W ADAM "'eps': -1e-8", "bad_argument", "eps"},
        {W ADAM "'weight_decay': -0.1", "bad_argument", "weight_decay"},
        {W ADAM "'max_unorm': -1", "bad_argument", "max_unorm"},
        {W ADAM "'betas': [0.9, 1]", "bad_argument", "betas"},
        {W ADAM "'betas': [-0.1, 0.9]", "bad_argument", "betas"},
        {W ADAM "'betas': [0.9]", "bad_argument", "betas"},
        {W ADAM "'betas': [0.9, 0.9, 0.9]", "bad_argument", "betas"},
        {W ADAM "'betas': 0.9", "bad_argument", "betas"},
        {W ADAM "'amsgrad': 'maybe'", "bad_argument", "amsgrad"},
        {W ADAM "'percentile_clipping': 101", "bad_argument", "percentile_clipping"},
        {W ADAM "'percentile_clipping': 2.5", "bad_argument", "percentile_clipping"},
        {W ADAM "'state': 'fp16'", "bad_argument", "state"},
        {W ADAM "'min_8bit_size': -1", "bad_argument", "min_8bit_size"},
        {W ADAM "'paged': [1]", "bad_argument", "paged"},
        {W "'algorithm': 'sgd', 'nesterov': true", "bad_argument", "nesterov"},
        {W "'algorithm': 'sgd', 'nesterov': true, 'momentum': 0.9, 'dampening': 0.1",
         "bad_argument", "nesterov"},
        {W "'algorithm': 'lars', 'lr': 0.1", "bad_argument", "momentum"},
        {W "'algorithm': 'lars', 'momentum': 0.9", "bad_argument", "lr"},
        {W "'algorithm': 'ademamix', 'betas': [0.9, 0.99, 0.5], 't_beta3': 9", "bad_argument",
         "beta"},
        {ADAM "'params': ['w', 'ghost']", "not_found", "ghost"},
        {ADAM "'params': ['w', 'w']", "bad_argument", "w"},
        {ADAM "'params': ['wide']", "bad_argument", "f64"},
        {ADAM "'params': ['whole']", "bad_argument", "i32"},
        {ADAM "'params': []", "bad_argument", "param"},
        {ADAM "'params': 'w'", "bad_argument", "params"},
        {ADAM "'params': [1]", "bad_argument", "params"},
        {ADAM "'groups': []", "bad_argument", "group"},
        {ADAM "'groups': ['w']", "bad_argument", "group"},
        {ADAM "'groups': [{'params': ['w']}, {'params': ['w']}]", "bad_argument", "w"},
        {ADAM "'groups': [{'params': ['w'], 'lr': -1}]", "bad_argument", "lr"},
        {ADAM "'groups': [{'params': ['w'], 'state': 'static8'}]", "bad_request", "state"},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++)
        assert_refused(DEFINE("{%s}", cases[i].members), cases[i].code, cases[i].word);
    for (const char *const *body = WORDS("", "[]", "{", "{}", "{'params': ['w']}",
                                         "{" ADAM "'lr': 1}", "{" ADAM "'groups': [{'lr': 1}]}");
         *body; body++)
        assert_status(PUT(RUN, json_body(*body)), 400);
    assert_unchanged(before);
}

static void names_and_methods_are_checked(void)
{
    optimize(zeros(F32, "1"), "'algorithm': 'sgd'");
    put_zeros("v", F32, "1");
    const api_body definition = json("{'algorithm': 'sgd', 'params': ['v']}");
    for (const char *const *name = WORDS("a.b", "a%20b", repeated("x", 65)); *name; name++)
        assert_refused(PUT(optimizer_path(*name), definition), "bad_argument", "name");
    assert_status(PUT(optimizer_path(repeated("A-z_", 16)), definition), 201);
    assert_refused(GET(RUN_STEP), "method_not_allowed");
    assert_refused(DELETE(RUN_STATE), "method_not_allowed");
    assert_refused(POST(RUN), "method_not_allowed");
    assert_refused(GET(RUN "/other"), "not_found");
    assert_refused(GET(RUN "?verbose=true"), "bad_request", "verbose");
}

static void a_bound_buffer_keeps_its_name_dtype_and_shape(void)
{
    optimize(TENSOR(F32, "2,2", 4, 0, 0, 4), "'algorithm': 'adam'");
    put_zeros("other", F32, "4");
    const api_holdings before = holdings();
    const struct {
        const char *method;
        api_request request;
    } changes[] = {
        {"DELETE", {"/v1/buffers/w"}},
        {"PUT", {"/v1/buffers/w", npy(zeros(F32, "4"))}},
        {"PUT", {"/v1/buffers/w", npy(zeros(F16, "2,2"))}},
        {"PUT", {"/v1/buffers/w?zeros=true&dtype=i32&shape=2,2"}},
        {"PUT", {"/v1/buffers/w?move=true", json("{'buffer': 'other'}")}},
        {"PUT", {"/v1/buffers/away?move=true", json("{'buffer': 'w'}")}},
        {"POST", {"/v1/buffers", SAFETENSORS({"new", zeros(U8, "1")}, {"w", zeros(F32, "4")})}},
        {"POST", {"/v1/ops/cholesky?a=@w&store.factor=other&store.info=w"}},
    };
    for (size_t i = 0; i < ND_COUNT(changes); i++) {
        assert_refused(http_send(changes[i].method, changes[i].request), "in_use", "w");
        assert_unchanged(before);
    }
}

static void a_step_starts_from_whatever_was_written_last(void)
{
    optimize(zeros(F32, "1,1"), "'algorithm': 'sgd', 'lr': 1");
    for (int way = 0; way < OVERWRITE_WAYS; way++) {
        overwrite(way, "w", 10 + way);
        assert_applied(STEP("{'grads': {'w': [[1]]}}"), way + 1);
        assert_same(get_buffer("w"), TENSOR(F32, "1,1", 9 + way));
        assert_refused(DELETE("/v1/buffers/w"), "in_use");
    }
}

static void a_bound_buffer_never_expires(void)
{
    assert_status(PUT("/v1/buffers/w?dtype=f32&ttl=0.5", json("[1]")), 201);
    assert_status(DEFINE("{'algorithm': 'sgd', 'params': ['w']}"), 201);
    outlast_ttl(0.5);
    assert_refused(PUT("/v1/buffers/w?dtype=f32&ttl=0.05", json("[2]")), "bad_argument", "ttl");
    assert_same(get_buffer("w"), TENSOR(F32, "1", 1));
}

static void a_checkpoint_leaves_out_the_gradients_of_bound_parameters(void)
{
    for (const char *const *name = WORDS("m/w", "m/w.grad", "m/free", "m/free.grad"); *name; name++)
        put_zeros(*name, F32, "1");
    assert_status(DEFINE("{'algorithm': 'sgd', 'params': ['m/w']}"), 201);
    const api_reply checkpoint = GET("/v1/buffers?prefix=m/", .accept = MEDIA_SAFETENSORS);
    assert_int_equal(output_count(checkpoint), 3);
    assert_false(has_tensor(checkpoint.body, "w.grad"));
    assert_contains(buffer_names(), "m/w.grad");
    assert_status(DELETE(RUN), 204);
    assert_int_equal(output_count(GET("/v1/buffers?prefix=m/", .accept = MEDIA_SAFETENSORS)), 4);
}

static void state_bytes_are_those_of_the_state_and_are_charged(void)
{
    enum { COUNT = 65536, SCALES = 4 * COUNT / 256 };
    const struct {
        api_dtype dtype;
        const char *settings;
        int bytes;
    } cases[] = {
        {F32, "'algorithm': 'sgd'", 0},
        {F32, "'algorithm': 'adam'", 8 * COUNT},
        {F32, "'algorithm': 'adam', 'amsgrad': true", 12 * COUNT},
        {BF16, "'algorithm': 'lion'", 8 * COUNT},
        {BF16, "'algorithm': 'lion', 'master': false", 4 * COUNT},
        {F32, "'algorithm': 'adam', 'state': 'blockwise8'", 2 * (COUNT + SCALES)},
        {F32, "'algorithm': 'adam', 'state': 'static8'", 2 * (COUNT + 4)},
        {F32, "'algorithm': 'adam', 'state': 'static8', 'min_8bit_size': 65537", 8 * COUNT}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        const api_tensor w = random_tensor(cases[i].dtype, "65536", i);
        optimize(w, cases[i].settings);
        assert_applied(POST(RUN_STEP "?dtype=f32", npy(zeros(F32, "65536"))), 1);
        const uint64_t bytes = (uint64_t)number_at(GET(RUN), "state_bytes");
        assert_in_range(bytes, cases[i].bytes, cases[i].bytes + 1024);
        eventually(memory_used() == w.bytes + bytes);
        assert_status(DELETE(RUN), 204);
        eventually(memory_used() == w.bytes);
    }
}

static void clients_do_not_see_each_others_optimizers(void)
{
    optimize(TENSOR(F32, "1", 1), "'algorithm': 'adam'");
    put_buffer("g", TENSOR(F32, "1", 1));
    const api_holdings before = holdings();

    act_as("other");
    assert_json(GET("/v1/optimizers"), "{'optimizers': []}");
    assert_refused(GET(RUN_STATE), "not_found");
    assert_refused(STEP("{'grads': {'w': [1]}}"), "not_found");
    assert_refused(DELETE(RUN), "not_found");
    assert_refused(DEFINE("{'algorithm': 'adam', 'params': ['w']}"), "not_found", "w");
    optimize(TENSOR(F32, "1", 5), "'algorithm': 'sgd'");
    assert_refused(STEP("{'grads': {'w': {'buffer': 'g'}}}"), "not_found", "g");
    assert_applied(STEP("{'grads': {'w': [1]}}"), 1);

    act_as("main");
    assert_unchanged(before);
}

int main(void)
{
    const api_case cases[] = {
        CASE(a_definition_comes_back_with_its_defaults),
        CASE(deleting_keeps_the_parameters_and_frees_them_for_another),
        CASE(every_algorithm_is_listed_and_can_step),
        CASE(redefining_keeps_the_state_and_replaces_the_hyperparameters),
        CASE(adams_decay_is_decoupled_as_the_definition_the_group_or_the_step_says),
        CASE(regrouping_keeps_each_parameters_state),
        CASE(a_definition_that_the_state_would_not_fit_is_a_conflict),
        CASE(a_parameter_belongs_to_one_optimizer),
        CASE(a_group_has_its_own_hyperparameters_and_else_the_optimizers),
        CASE(a_bad_definition_is_refused_with_its_cause),
        CASE(names_and_methods_are_checked),
        CASE(a_bound_buffer_keeps_its_name_dtype_and_shape),
        CASE(a_step_starts_from_whatever_was_written_last),
        CASE(a_bound_buffer_never_expires),
        CASE(a_checkpoint_leaves_out_the_gradients_of_bound_parameters),
        CASE(state_bytes_are_those_of_the_state_and_are_charged),
        CASE(clients_do_not_see_each_others_optimizers),
    };
    return run_cases(cases, NULL);
}
