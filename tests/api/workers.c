/* Steps that several workers take together, when all goes well. */
#include "tests/api/harness/workers.h"

/* The documented formula, over the files that have the tensor. */
static api_tensor mean_of(const api_body *files, int workers, const char *name, const char *shape)
{
    const api_tensor mean = zeros(F32, shape);
    float *sum = mean.data;
    for (int worker = 0; worker < workers; worker++) {
        const api_tensor term = has_tensor(files[worker], name)
                                    ? converted(tensor_in(files[worker], name), F32)
                                    : zeros(F32, shape);
        for (size_t i = 0; i < mean.count; i++)
            sum[i] = worker ? sum[i] + ((float *)term.data)[i] : ((float *)term.data)[i];
    }
    for (size_t i = 0; i < mean.count; i++)
        sum[i] /= (float)workers;
    return mean;
}

/* Of three workers, one sends f64 for "w" and one leaves "h" out. */
static void train_both(int step)
{
    const api_tensor wide = random_tensor(F64, "50,90", step);
    const api_body files[] = {model_gradients(10 * step),
                              with_tensor(model_gradients(10 * step + 1), "w", &wide),
                              with_tensor(model_gradients(10 * step + 2), "h", NULL)};
    act_as("alone");
    const api_reply alone =
        POST(RUN_STEP "?clip_norm=9", SAFETENSORS({"w", mean_of(files, 3, "w", "50,90")},
                                                  {"h", mean_of(files, 3, "h", "4099")},
                                                  {"b", mean_of(files, 3, "b", "7")}));
    act_as("main");
    api_wire *wires[3];
    for (int i = 0; i < 3; i++) {
        const int worker = (i + step) % 3;
        const api_request request = {text("%s&clip_norm=9", worker_path(worker, step)),
                                     files[worker]};
        wires[i] = i < 2 ? waiting(worker, request) : wire_unanswered("POST", request);
    }
    for (int i = 0; i < 3; i++) {
        assert_string_equal(assert_applied(wire_reply(wires[i]), step).body.data, alone.body.data);
        wire_close(wires[i]);
    }
}

static void every_family_steps_as_one_trainer_given_the_mean(void)
{
    for (const char *const *settings =
             WORDS("'algorithm': 'adamw', 'state': 'blockwise8'", "'algorithm': 'lamb'",
                   "'algorithm': 'microadam', 'lr': 0.01, 'm': 2", "'algorithm': 'mfac', 'm': 2",
                   "'algorithm': 'sparse_mfac', 'm': 2");
         *settings; settings++) {
        for (int workers = 1; workers <= 3; workers += 2) {
            act_as(workers == 1 ? "alone" : "main");
            DELETE(RUN);
            put_model();
            define_for_model(text("%s, 'workers': %d", *settings, workers));
        }
        for (int step = 1; step <= 3; step++)
            train_both(step);
        const api_body together = exported("run");
        act_as("alone");
        assert_same_tensors(together, exported("run"));
    }
}

static void the_sum_is_in_worker_order(void)
{
    define_workers(4, "");
    const double values[] = {0x1p30, 1, -0x1p30, 4};
    for (int worker = 3; worker >= 0; worker--)
        submit(share((worker + 2) % 4, 1, values[(worker + 2) % 4]));
    assert_weights(-1, -2);
}

static void a_parameter_that_all_leave_out_is_skipped(void)
{
    put_buffer("w", TENSOR(F32, "2", 1, 1));
    put_buffer("idle", TENSOR(F32, "1", 5));
    put_zeros("empty", F32, "0");
    assert_status(DEFINE("{'algorithm': 'sgd', 'lr': 1, 'weight_decay': 1, 'workers': 2, "
                         "'params': ['empty', 'idle', 'w']}"),
                  201);
    SUBMIT(RUN_STEP, json("{'worker': 0, 'step': 1, 'grads': {'empty': []}}"));
    assert_applied(STEP("{'worker': 1, 'step': 1, 'grads': {'w': [2, 4]}}"), 1);
    assert_weights(-1, -2);
    assert_same(get_buffer("idle"), TENSOR(F32, "1", 5));
}

static void workers_shape_the_state_and_the_timeout_does_not(void)
{
    define_workers(2, "");
    assert_json(GET(RUN), "{'workers': 2, 'timeout': 300, 'waiting': []}");
    assert_refused(DEFINE("{'algorithm': 'sgd', 'params': ['w']}"), "conflict", "workers is 2");
    assert_json(DEFINE("{'algorithm': 'sgd', 'params': ['w'], 'workers': 2, 'timeout': 0.5}"),
                "{'timeout': 0.5}");
    for (const char *const *bad =
             WORDS("'workers': 0", "'workers': 1025", "'workers': 1.5", "'timeout': 0");
         *bad; bad++)
        assert_refused(DEFINE("{'algorithm': 'sgd', 'params': ['w'], %s}", *bad), "bad_argument");

    const api_body file = exported("run");
    assert_status(DELETE(RUN), 204);
    assert_json(PUT(RUN_STATE, file), "{'workers': 2, 'timeout': 0.5}");
}

static void each_worker_has_its_own_gradient_buffers(void)
{
    define_workers(2, "");
    put_buffer("w.grad", TENSOR(F32, "2", 100, 100));
    put_buffer("w.grad.0", TENSOR(F32, "2", 1, 2));
    assert_refused(POST(worker_path(1, 1)), "bad_argument", "w.grad.1");
    put_buffer("w.grad.1", TENSOR(BF16, "2", 3, 6));
    SUBMIT(worker_path(0, 1));
    assert_applied(POST(worker_path(1, 1)), 1);
    assert_weights(-2, -4);
    assert_same(get_buffer("w.grad.0"), TENSOR(F32, "2", 1, 2));

    put_zeros("w.grad.2", F32, "2");
    put_zeros("w.grad.01", F32, "2");
    const api_reply checkpoint = GET("/v1/buffers", .accept = MEDIA_SAFETENSORS);
    assert_int_equal(output_count(checkpoint), 3);
    assert_true(has_tensor(checkpoint.body, "w.grad.2") &&
                has_tensor(checkpoint.body, "w.grad.01"));
}

static void a_gradient_buffer_counts_as_it_was_when_its_worker_came(void)
{
    optimize(zeros(F32, "1,1"), "'algorithm': 'sgd', 'lr': 1, 'workers': 2");
    put_zeros("w.grad.1", F32, "1,1");
    int step = 0;
    for (const char *const *query = WORDS("", "?mappable=true"); *query; query++) {
        for (int way = 0; way <= OVERWRITE_WAYS; way++) {
            assert_status(PUT(text("/v1/buffers/w.grad.0%s", *query), npy(TENSOR(F32, "1,1", 2))),
                          201);
            SUBMIT(worker_path(0, ++step));
            if (way < OVERWRITE_WAYS) overwrite(way, "w.grad.0", 49);
            assert_status(DELETE("/v1/buffers/w.grad.0"), 204);
            assert_applied(POST(worker_path(1, step)), step);
            assert_same(get_buffer("w"), TENSOR(F32, "1,1", -step));
        }
    }
}

static void a_waiting_step_holds_up_nothing(void)
{
    use_daemon(ON_CPU, "--max-client-connections", "1", "--max-jobs", "1");
    define_workers(5, "");
    const char *jobs[2];
    for (int worker = 0; worker < 2; worker++) {
        jobs[worker] = submit(share(worker, 1, 1));
        assert_json(POST("/v1/sync"), "{'failed': []}");
        assert_true(job_is_pending(jobs[worker]));
    }
    /* With one request at a time, only the last worker's success can show that these have come. */
    api_wire *wires[5] = {0};
    for (int worker = 2, applied = 0; applied < 3; worker = worker == 4 ? 2 : worker + 1) {
        if (!wires[worker]) wires[worker] = wire_unanswered("POST", share(worker, 1, 1));
        if (!wire_stirs(wires[worker], 20)) continue;
        const api_reply reply = wire_reply(wires[worker]);
        if (reply.status == 429) wires[worker] = NULL;
        if (reply.status != 429) applied += assert_applied(reply, 1).status == 200;
    }
    assert_applied(job_result(jobs[0]), 1);
    assert_applied(job_result(jobs[1]), 1);
    assert_weights(-1, -2);
}

static void a_resend_replaces_and_a_late_one_repeats(void)
{
    define_workers(2, "");
    api_wire *first = waiting(0, share(0, 1, 100));
    api_request again = share(0, 1, 1);
    again.path = text("%s&lr=2", again.path);
    api_wire *second = wire_unanswered("POST", again);
    assert_refused(wire_reply(first), "conflict", "worker 0", "replaces");

    assert_applied(STEP("{'worker': 1, 'step': 1, 'lr': 2, 'grads': {'w': [3, 6]}}"), 1);
    const double norm = number_at(assert_applied(wire_reply(second), 1), "grad_norm");
    api_wire *ahead = waiting(1, share(1, 2, 0));
    const api_reply repeat = http_send("POST", again);
    assert_json(repeat, "{'step': 1, 'applied': false}");
    assert_true(number_at(repeat, "grad_norm") == norm);
    assert_applied(http_send("POST", share(0, 2, 0)), 2);
    assert_applied(wire_reply(ahead), 2);
    assert_weights(-4, -8);
}

static void each_worker_gets_the_parameters_as_it_asks(void)
{
    define_workers(3, "");
    const api_body gradient = npy(TENSOR(F32, "2", 1, 2));
    const char *job =
        SUBMIT(text("%s&return=params", worker_path(0, 1)), gradient, MEDIA_SAFETENSORS);
    api_wire *wire =
        waiting(1, (api_request){text("%s&return=params", worker_path(1, 1)), gradient});
    assert_false(has_json(assert_applied(http_send("POST", share(2, 1, 1)), 1), "params"));
    for (int worker = 0; worker < 3; worker++)
        submit(share(worker, 2, 1));
    assert_weights(-2, -4);
    assert_same(tensor_of(wire_reply(wire)), TENSOR(F32, "2", -1, -2));
    assert_same(output(job_result(job), "w"), TENSOR(F32, "2", -1, -2));
}

static void a_share_counts_after_its_caller_has_left(void)
{
    define_workers(3, "");
    wire_close(waiting(0, share(0, 1, 1)));
    assert_status(DELETE(job_path(submit(share(1, 1, 2)))), 204);
    assert_applied(http_send("POST", share(2, 1, 3)), 1);
    assert_weights(-2, -4);
}

static void a_round_outlasts_a_worker_that_defines_the_optimizer_again(void)
{
    define_workers(2, "");
    api_wire *wire = waiting(0, share(0, 1, 1));
    assert_json(DEFINE("{'algorithm': 'sgd', 'lr': 1, 'params': ['w'], 'workers': 2}"),
                "{'waiting': [0]}");
    assert_applied(STEP("{'worker': 1, 'step': 1, 'lr': 1, 'grads': {'w': [3, 6]}}"), 1);
    assert_applied(wire_reply(wire), 1);
    assert_weights(-2, -4);
}

static void a_worker_can_withdraw(void)
{
    define_workers(3, "");
    const api_holdings before = holdings();
    api_wire *wires[] = {waiting(0, share(0, 1, 100)), waiting(1, share(1, 1, 100))};
    assert_refused(DELETE(RUN "/waiting"), "bad_argument", "worker");
    assert_refused(DELETE(RUN "/waiting?worker=3"), "bad_argument", "worker");
    assert_status(DELETE(RUN "/waiting?worker=2"), 204);
    for (int worker = 0; worker < 2; worker++) {
        assert_status(DELETE(text(RUN "/waiting?worker=%d", worker)), 204);
        assert_refused(wire_reply(wires[worker]), "conflict", "withdrawn");
        assert_waiting(worker ? "[]" : "[1]");
    }
    assert_unchanged(before);
}

static void one_worker_may_give_its_number(void)
{
    define_workers(1, "");
    assert_applied(http_send("POST", share(0, 1, 1)), 1);
    assert_refused(http_send("POST", share(1, 2, 1)), "bad_argument", "worker");
    assert_weights(-1, -2);
}

/* Nothing orders the requests here, so this is the case for ThreadSanitizer. */
static void racing_rounds_of_several_clients_stay_apart(void)
{
    enum { WORKERS = 4, STEPS = 40 };
    const char *const roles[] = {"main", "other"};
    api_wire *wires[2 * WORKERS];
    for (int i = 0; i < 2 * WORKERS; i++) {
        act_as(roles[i % 2]);
        if (i < 2) define_workers(WORKERS, "");
        wires[i] = wire_open();
    }
    for (int step = 1; step <= STEPS; step++) {
        for (int i = 0; i < 2 * WORKERS; i++) {
            act_as(roles[i % 2]);
            api_request request = share(i / 2, step, i);
            request.path = text("%s&return=params", request.path);
            if (i / 2 == step % WORKERS) add_header(&request, "Prefer: respond-async");
            wire_send(wire_begin(wires[i], "POST", request), SIZE_MAX);
        }
        assert_status(DEFINE("{'algorithm': 'sgd', 'lr': 1, 'params': ['w'], 'workers': 4}"), 200);
        exported("run");
        for (int i = 0; i < 2 * WORKERS; i++) {
            act_as(roles[i % 2]);
            api_reply reply = wire_reply(wires[i]);
            if (reply.status == 202) {
                const char *job = string_at(reply, "job");
                reply = job_result(job);
                assert_status(DELETE(job_path(job)), 204);
            }
            const double moved = -step * (3 + i % 2);
            assert_same(tensor_of(reply), TENSOR(F32, "2", moved, 2 * moved));
        }
    }
}

int main(void)
{
    const api_case cases[] = {
        CASE(every_family_steps_as_one_trainer_given_the_mean),
        CASE(the_sum_is_in_worker_order),
        CASE(a_parameter_that_all_leave_out_is_skipped),
        CASE(workers_shape_the_state_and_the_timeout_does_not),
        CASE(each_worker_has_its_own_gradient_buffers),
        CASE(a_gradient_buffer_counts_as_it_was_when_its_worker_came),
        CASE(a_waiting_step_holds_up_nothing),
        CASE(a_resend_replaces_and_a_late_one_repeats),
        CASE(each_worker_gets_the_parameters_as_it_asks),
        CASE(a_share_counts_after_its_caller_has_left),
        CASE(a_round_outlasts_a_worker_that_defines_the_optimizer_again),
        CASE(a_worker_can_withdraw),
        CASE(one_worker_may_give_its_number),
        CASE(racing_rounds_of_several_clients_stay_apart),
    };
    return run_cases(cases, NULL);
}
