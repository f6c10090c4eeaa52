/* libnumd's optimizers and steps, against the real daemon. */
#include <sys/stat.h>
#include <unistd.h>

#include "tests/clients/support.h"

#define PAIR(a, b) (&(numd_tensor){NUMD_F32, 1, {2}, (float[]){a, b}})

/* A name that JSON and URLs must escape, and one that is also an argument's. */
#define W "net/\"w\" &?"
#define B "lr"

typedef struct {
    numd_client *client;
    numd_optimizer *optimizer;
    numd_step *step;
} trainer;

static numd_status define(numd_client *client, numd_definition *definition, numd_optimizer **out)
{
    const numd_status status = numd_optimizer_define(client, "run", definition, out);
    numd_definition_free(definition);
    return status;
}

static void renew_step(trainer *t)
{
    numd_step_free(t->step);
    assert_done(numd_step_new(t->optimizer, &t->step));
}

/* SGD with momentum 0.5 from [8, 8], at a rate of 1 for W and of 2 for B. */
static void set_up(trainer *t)
{
    numd_definition *definition;
    assert_done(numd_put(t->client, W, PAIR(8, 8)) || numd_put(t->client, B, PAIR(8, 8)));
    assert_done(numd_definition_new("sgd", &definition));
    numd_definition_number(definition, "lr", 1);
    numd_definition_text(definition, "momentum", ".5");
    numd_definition_param(definition, W);
    numd_definition_group(definition);
    numd_definition_param(definition, B);
    numd_definition_number(definition, "lr", 2);
    assert_done(define(t->client, definition, &t->optimizer));
    renew_step(t);
}

static int start_trainer(void **state)
{
    static trainer t;
    if (enter_scratch_folder(state) || open_client(state)) return 1;
    t = (trainer){*state};
    *state = &t;
    set_up(&t);
    return 0;
}

static int stop_trainer(void **state)
{
    trainer *t = *state;
    numd_step_free(t->step);
    numd_optimizer_close(t->optimizer);
    return close_client(&(void *){t->client}) || leave_scratch_folder(state);
}

#define trainer_test(test) cmocka_unit_test_setup_teardown(test, start_trainer, stop_trainer)

static void assert_buffer(numd_client *client, const char *name, const numd_tensor *wanted)
{
    numd_tensor found;
    assert_done(numd_get(client, name, &found));
    assert_same_tensor(&found, wanted);
    numd_tensor_free(&found);
}

static void assert_run(const trainer *t, int64_t step, int applied, double grad_norm)
{
    numd_step_outcome outcome;
    assert_done(numd_step_run(t->step, &outcome));
    assert_int_equal(outcome.step, step);
    assert_int_equal(outcome.applied, applied);
    assert_near(outcome.grad_norm, grad_norm, 1e-6);
    assert_int_equal(numd_optimizer_steps(t->optimizer), step);
}

static void gradients_are_tensors_buffers_both_or_grad_buffers(void **state)
{
    trainer *t = *state;
    const numd_tensor *g = PAIR(3, 4);
    numd_step_tensor(t->step, W, g);
    assert_run(t, 1, true, 5);
    assert_run(t, 2, true, 5);
    assert_buffer(t->client, W, PAIR(0.5, -2));

    renew_step(t);
    assert_done(numd_put(t->client, B ".grad", PAIR(0, 12)));
    numd_step_buffer(t->step, B, B ".grad");
    numd_step_tensor(t->step, W, g);
    numd_step_number(t->step, "lr", 0.25);
    assert_run(t, 3, true, 13);
    assert_buffer(t->client, B, PAIR(8, 5));

    renew_step(t);
    numd_step_text(t->step, "groups", "[{}, {\"lr\": 0.5}]");
    assert_run(t, 4, true, 12);
    assert_buffer(t->client, B, PAIR(8, -4));
}

static void a_step_can_bring_back_the_parameters(void **state)
{
    trainer *t = *state;
    numd_step_tensor(t->step, B, PAIR(3, 4));
    numd_step_return_params(t->step);
    assert_run(t, 1, true, 5);
    assert_same_tensor(numd_step_param(t->step, W), PAIR(8, 8));
    assert_non_null(numd_step_param_name(t->step, 1));
    assert_null(numd_step_param_name(t->step, 2));
    numd_tensor taken;
    assert_done(numd_step_take(t->step, B, &taken));
    assert_run(t, 2, true, 5);
    assert_same_tensor(&taken, PAIR(2, 0));
    assert_same_tensor(numd_step_param(t->step, B), PAIR(-7, -12));
    numd_tensor_free(&taken);
}

static void a_refused_step_uses_no_number_and_a_stale_one_does_nothing(void **state)
{
    trainer *t = *state, rival = {t->client};
    float values[] = {3, NAN};
    const numd_tensor g = {NUMD_F32, 1, {2}, values};
    numd_step_tensor(t->step, W, &g);
    assert_error(numd_step_run(t->step, NULL), NUMD_REFUSED, "non_finite_gradient", "");
    values[1] = 4;
    assert_run(t, 1, true, 5);

    assert_done(numd_optimizer_attach(t->client, "run", &rival.optimizer));
    renew_step(&rival);
    numd_step_tensor(rival.step, B, &g);
    assert_run(t, 2, true, 5);
    assert_run(&rival, 2, false, 5);
    assert_run(t, 3, true, 5);
    assert_run(t, 4, true, 5);
    assert_error(numd_step_run(rival.step, NULL), NUMD_REFUSED, "step_mismatch", "");
    assert_int_equal(numd_error_detail("step", -1), 4);
    assert_buffer(t->client, B, PAIR(8, 8));
    numd_step_free(rival.step);
    numd_optimizer_close(rival.optimizer);
}

static void print_fact(void *facts, const char *key, const char *value)
{
    nd_text_print(facts, "<%s=%s>", key, value);
}

static void settings_of_every_kind_come_back_as_facts(void **state)
{
    trainer *t = *state;
    numd_definition *definition;
    assert_done(numd_optimizer_delete(t->optimizer));
    numd_optimizer_close(t->optimizer);
    assert_done(numd_definition_new("adam", &definition));
    numd_definition_text(definition, "state", "static8");
    numd_definition_number(definition, "min_8bit_size", 1e6);
    numd_definition_group(definition);
    numd_definition_param(definition, B);
    numd_definition_param(definition, W);
    numd_definition_text(definition, "betas", "[0.5,0.30000000000000004]");
    numd_definition_text(definition, "amsgrad", "true");
    assert_done(define(t->client, definition, &t->optimizer));

    nd_text facts = {0};
    assert_done(numd_optimizer_describe(t->optimizer, print_fact, &facts));
    assert_non_null(facts.data);
    assert_holds(facts.data, "<state=static8>");
    assert_holds(facts.data, "<min_8bit_size=1000000>");
    assert_holds(facts.data, "<params.1=" W ">");
    assert_holds(facts.data, "<groups.0.betas=[0.5, 0.30000000000000004]>");
    assert_holds(facts.data, "<groups.0.amsgrad=true>");
    nd_text_free(&facts);
}

static void bad_arguments_are_failures(void **state)
{
    trainer *t = *state;
    numd_optimizer *none;
    assert_error(numd_optimizer_attach(t->client, "ghost", &none), NUMD_REFUSED, "not_found",
                 "ghost");
    assert_error(numd_optimizer_attach(t->client, "run/state", &none), NUMD_INVALID, "", "slash");
    assert_error(numd_optimizer_import(t->client, "run", "absent", 0, &none), NUMD_FILE, "",
                 "absent: No such file");
    assert_error(numd_optimizer_import(t->client, "run", ".", 0, &none), NUMD_FILE, "",
                 "not a regular file");
    write_text("empty", "");
    assert_int_equal(numd_optimizer_import(t->client, "run", "empty", 0, &none), NUMD_REFUSED);
    assert_error(numd_optimizer_export(t->optimizer, "absent/s", 0), NUMD_FILE, "",
                 "cannot write absent/s");
    assert_error(numd_optimizer_export(t->optimizer, "s", 2), NUMD_INVALID, "", "flags");

    numd_definition *definition;
    assert_done(numd_definition_new("sgd", &definition));
    numd_definition_param(definition, NULL);
    numd_definition_text(definition, "lr", NULL);
    assert_error(define(t->client, definition, &none), NUMD_INVALID, "", "name is NULL");
    assert_null(none);

    numd_step_buffer(t->step, W, "g");
    numd_step_tensor(t->step, W, PAIR(1, 1));
    assert_error(numd_step_run(t->step, NULL), NUMD_INVALID, "", "given twice");
}

static int cancel(void *context, uint64_t done, uint64_t total)
{
    (void)context, (void)total;
    return done > 0;
}

static void a_large_state_goes_to_a_file_and_resumes_from_it(void **state)
{
    trainer *t = *state;
    numd_definition *definition;
    numd_tensor w = {NUMD_F32, 1, {1 << 20}}, wanted;
    assert_done(numd_tensor_alloc(&w));
    for (int64_t i = 0; i < w.shape[0]; i++)
        ((float *)w.data)[i] = (float)(i % 1001) - 500;
    assert_done(numd_put(t->client, "big", &w) || numd_optimizer_delete(t->optimizer));
    numd_optimizer_close(t->optimizer);
    assert_done(numd_definition_new("adamw", &definition));
    numd_definition_param(definition, "big");
    assert_done(define(t->client, definition, &t->optimizer));
    renew_step(t);
    numd_step_tensor(t->step, "big", &w);
    assert_done(numd_step_run(t->step, NULL));

    struct stat info;
    write_text("state", "older");
    assert_int_equal(chmod("state", 0600), 0);
    assert_done(numd_optimizer_export(t->optimizer, "state", NUMD_EXPORT_PARAMS));
    assert_true(!stat("state", &info) && (info.st_mode & 0777) == 0600);
    assert_done(numd_step_run(t->step, NULL) || numd_get(t->client, "big", &wanted));
    numd_set_progress(t->client, cancel, NULL);
    assert_error(numd_optimizer_export(t->optimizer, "state", 0), NUMD_CANCELLED, "", "cancelled");
    numd_set_progress(t->client, NULL, NULL);
    assert_int_equal(count_files(), 1);

    assert_done(numd_optimizer_delete(t->optimizer) || numd_delete(t->client, "big"));
    numd_optimizer_close(t->optimizer);
    assert_done(numd_optimizer_import(t->client, "resumed", "state", 0, &t->optimizer));
    assert_int_equal(numd_optimizer_steps(t->optimizer), 1);
    renew_step(t);
    numd_step_tensor(t->step, "big", &w);
    assert_done(numd_step_run(t->step, NULL));
    assert_buffer(t->client, "big", &wanted);
    numd_tensor_free(&w);
    numd_tensor_free(&wanted);
}

static void a_handle_does_not_outlive_a_restart(void **state)
{
    (void)state;
    const char *const flags[] = {"--backend", "cpu", "--listen", "unix:numd.sock", NULL};
    test_daemon daemon;
    trainer old = {0}, fresh = {0};
    assert_done(numd_open("unix:numd.sock", NULL, NULL, &old.client));
    fresh.client = old.client;
    assert_ok(test_daemon_start(&daemon, flags));
    set_up(&old);
    assert_ok(test_daemon_stop(&daemon));
    assert_ok(test_daemon_start(&daemon, flags));
    set_up(&fresh);

    numd_step_tensor(old.step, W, PAIR(1, 1));
    assert_error(numd_step_run(old.step, NULL), NUMD_REFUSED, "restarted", "restart");
    assert_error(numd_optimizer_export(old.optimizer, "s", 0), NUMD_REFUSED, "restarted", "");
    assert_error(numd_optimizer_delete(old.optimizer), NUMD_REFUSED, "restarted", "");
    assert_buffer(old.client, W, PAIR(8, 8));
    numd_step_free(old.step);
    numd_step_free(fresh.step);
    numd_optimizer_close(old.optimizer);
    numd_optimizer_close(fresh.optimizer);
    numd_close(old.client);
    assert_ok(test_daemon_stop(&daemon));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        trainer_test(gradients_are_tensors_buffers_both_or_grad_buffers),
        trainer_test(a_step_can_bring_back_the_parameters),
        trainer_test(a_refused_step_uses_no_number_and_a_stale_one_does_nothing),
        trainer_test(settings_of_every_kind_come_back_as_facts),
        trainer_test(bad_arguments_are_failures),
        trainer_test(a_large_state_goes_to_a_file_and_resumes_from_it),
        scratch_test(a_handle_does_not_outlive_a_restart),
    };
    return cmocka_run_group_tests(tests, start_shared_daemon, stop_shared_daemon);
}
