/* Large tensors go through staging areas on the daemon's host, and the caller cannot tell. Each
 * test has a daemon of its own, so that all of that daemon's areas and traffic are the test's. */
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/clients/support.h"

/* This allows for headers, for the table of ops and for the opening of a download. */
#define LITTLE (400 * ND_KIB)

static test_daemon server;
static numd_client *client;

static numd_client *open_another(const char *name)
{
    numd_client *other;
    assert_done(numd_open(server.url, name, NULL, &other));
    return other;
}

static void start(const char *const *flags)
{
    assert_ok(test_daemon_start(&server, flags));
    client = open_another("lab");
}
#define start_with(...) start((const char *[]){__VA_ARGS__, NULL})

static int stop(void **state)
{
    numd_close(client);
    client = NULL;
    unsetenv("NUMD_STAGING");
    assert_ok(test_daemon_stop(&server));
    return leave_scratch_folder(state);
}

static int count_areas(pid_t process)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/maps", (int)process);
    FILE *maps = fopen(line, "re");
    int count = 0;
    while (maps && fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:numd") != NULL;
    return maps && !fclose(maps) ? count : -1;
}

static double last_traffic;

/* Returns what has travelled since the last time that this was asked. */
static double new_traffic(void)
{
    const double before = last_traffic;
    last_traffic = traffic_of(&server);
    return last_traffic - before;
}

static int begin(void **state)
{
    last_traffic = 0;
    return enter_scratch_folder(state);
}

/* Its elements are small integers, so that their products are exact. */
static numd_tensor integers(int64_t count, uint64_t seed)
{
    numd_tensor x = random_tensor((numd_tensor){NUMD_F32, 1, {count}}, seed);
    for (int64_t i = 0; i < count; i++)
        ((float *)x.data)[i] = ((uint8_t *)x.data)[4 * i];
    return x;
}

/* This and the next two assert nothing, so that other threads and processes can use them. */
static numd_status square(numd_client *through, const numd_tensor *x, numd_tensor *out)
{
    numd_call *call;
    *out = (numd_tensor){0};
    numd_status status = numd_call_new(through, "mul", &call);
    numd_call_tensor(call, "a", x);
    numd_call_tensor(call, "b", x);
    if (!status) status = numd_call_run(call);
    if (!status) status = numd_call_take(call, numd_call_output_name(call, 0), out);
    numd_call_free(call);
    return status;
}

static bool is_square_of(const numd_tensor *result, const numd_tensor *x)
{
    const float *found = result->data, *roots = x->data;
    bool is_right = found && numd_tensor_bytes(result) == numd_tensor_bytes(x);
    for (int64_t i = 0; is_right && i < x->shape[0]; i++)
        is_right = found[i] == roots[i] * roots[i];
    return is_right;
}

static bool squares_rightly(numd_client *through, int64_t count, uint64_t seed)
{
    numd_tensor x = integers(count, seed), result;
    const bool is_right = !square(through, &x, &result) && is_square_of(&result, &x);
    numd_tensor_free(&x);
    numd_tensor_free(&result);
    return is_right;
}

/* ---- What is staged ---- */

static void buffers_of_any_size_are_staged_both_ways(void **state)
{
    (void)state;
    start(NULL);
    test_random random = {3};
    for (int round = 0; round < 18; round++) {
        const int64_t least = (int64_t)(256 * ND_KIB) << round % 9;
        const int64_t bytes = least + (int64_t)(round < 9 ? 0 : random_below(&random, least / 8));
        numd_tensor x = random_tensor((numd_tensor){NUMD_U8, 1, {bytes}}, round), found;
        assert_done(numd_set_connections(client, 2 + (int)random_below(&random, 7)));
        assert_done(numd_put(client, "x", &x));
        assert_done(numd_get(client, "x", &found));
        assert_same_tensor(&found, &x);
        memset(found.data, 0, bytes);
        assert_done(numd_get_into(client, "x", &found));
        assert_same_tensor(&found, &x);
        assert_true(new_traffic() < 2 * LITTLE);
        numd_tensor_free(&x);
        numd_tensor_free(&found);
    }
    assert_in_range(count_areas(getpid()), 1, 8);
}

static void a_step_and_a_program_are_staged(void **state)
{
    (void)state;
    start(NULL);
    const char *names[] = {"odd", "tiny", "w"};
    numd_tensor weights[] = {integers(100003, 1), integers(3, 2), integers(1200000, 3)};
    numd_definition *definition;
    numd_optimizer *optimizer;
    numd_step *step;
    assert_done(numd_definition_new("sgd", &definition));
    numd_definition_number(definition, "lr", 0.5);
    for (size_t i = 0; i < ND_COUNT(names); i++) {
        assert_done(numd_put(client, names[i], &weights[i]));
        numd_definition_param(definition, names[i]);
    }
    assert_done(numd_optimizer_define(client, "o", definition, &optimizer));
    assert_done(numd_step_new(optimizer, &step));
    for (size_t i = 0; i < ND_COUNT(names); i++)
        numd_step_tensor(step, names[i], &weights[i]);
    numd_step_return_params(step);
    assert_done(numd_step_run(step, NULL));

    numd_call *call;
    assert_done(numd_program_new(client,
                                 "{\"calls\": [{\"op\": \"mul\", \"a\": \"x\", \"b\": \"x\", "
                                 "\"as\": \"y\"}], \"return\": [\"y\"]}",
                                 &call));
    numd_call_tensor(call, "x", &weights[2]);
    assert_done(numd_call_run(call));
    assert_true(is_square_of(numd_call_output(call, "y"), &weights[2]));
    assert_true(new_traffic() < LITTLE);

    for (size_t i = 0; i < ND_COUNT(names); i++) {
        for (int64_t j = 0; j < weights[i].shape[0]; j++)
            ((float *)weights[i].data)[j] /= 2;
        assert_same_tensor(numd_step_param(step, names[i]), &weights[i]);
        numd_tensor_free(&weights[i]);
    }
    numd_call_free(call);
    numd_step_free(step);
    numd_optimizer_close(optimizer);
    numd_definition_free(definition);
}

/* Returns so many 16x16 matrices, whose diagonals are that power of 1 to 100 in turn. */
static numd_tensor diagonals(int64_t count, int power)
{
    numd_tensor a = {NUMD_F64, 3, {count, 16, 16}};
    assert_done(numd_tensor_alloc(&a));
    memset(a.data, 0, numd_tensor_bytes(&a));
    for (int64_t row = 0; row < count * 16; row++)
        ((double *)a.data)[row * 16 + row % 16] = pow((double)(1 + row / 16 % 100), power);
    return a;
}

static void assert_factors(int64_t count)
{
    numd_tensor a = diagonals(count, 2), wanted = diagonals(count, 1), factor;
    assert_done(numd_cholesky(client, &a, &factor));
    bool is_right = numd_tensor_bytes(&factor) == numd_tensor_bytes(&wanted);
    for (int64_t i = 0; is_right && i < count * 256; i++)
        is_right = fabs(((double *)factor.data)[i] - ((double *)wanted.data)[i]) < 1e-12;
    assert_true(is_right);
    numd_tensor_free(&a);
    numd_tensor_free(&wanted);
    numd_tensor_free(&factor);
}

static void calls_too_large_for_one_area_go_in_staged_pieces(void **state)
{
    (void)state;
    start(NULL);
    assert_factors(33001);
    assert_true(squares_rightly(client, 8400001, 1));
    assert_true(new_traffic() < LITTLE);
}

/* ---- Areas come and go ---- */

static void one_area_serves_all_calls_and_changes_no_result(void **state)
{
    (void)state;
    start(NULL);
    numd_tensor x = integers(300001, 0), first;
    assert_done(square(client, &x, &first));
    for (int round = 1; round <= 12; round++) {
        assert_true(squares_rightly(client, 90001 * round, round));
        assert_int_equal(count_areas(getpid()), 1);
    }
    assert_true(new_traffic() < LITTLE);
    /* The offer of a new area for each call would take the traffic past this bound. */
    assert_true(squares_rightly(client, 200000, 1));
    new_traffic();
    for (int round = 0; round < 50; round++)
        assert_true(squares_rightly(client, 200000, round));
    assert_true(new_traffic() < 50 * 400);

    numd_close(client);
    client = NULL;
    assert_int_equal(count_areas(getpid()), 0);
    assert_true(is_square_of(&first, &x));
    numd_tensor_free(&x);
    numd_tensor_free(&first);
}

static void *square_often(void *own)
{
    bool is_right = true;
    for (int round = 0; round < 12; round++)
        is_right &= squares_rightly(own, 70000 << round % 5, (uintptr_t)own + round);
    return is_right ? own : NULL;
}

static void threads_with_a_client_each_keep_apart(void **state)
{
    (void)state;
    start(NULL);
    pthread_t threads[4];
    numd_client *clients[ND_COUNT(threads)];
    for (size_t i = 0; i < ND_COUNT(threads); i++) {
        clients[i] = open_another("lab");
        assert_int_equal(pthread_create(&threads[i], NULL, square_often, clients[i]), 0);
    }
    for (size_t i = 0; i < ND_COUNT(threads); i++) {
        void *outcome;
        pthread_join(threads[i], &outcome);
        assert_non_null(outcome);
        numd_close(clients[i]);
    }
    assert_true(new_traffic() < LITTLE);
}

static void a_forked_child_shares_neither_areas_nor_results(void **state)
{
    (void)state;
    start(NULL);
    numd_tensor x = integers(300001, 0), result;
    assert_done(square(client, &x, &result));
    const pid_t child = fork();
    if (child == 0) {
        bool is_right = count_areas(getpid()) == 0 && squares_rightly(client, 300001, 1) &&
                        count_areas(getpid()) == 1 && count_areas(server.pid) >= 2 &&
                        is_square_of(&result, &x);
        memset(result.data, 0, numd_tensor_bytes(&result));
        numd_close(client);
        _exit(!is_right);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(is_square_of(&result, &x));
    assert_true(squares_rightly(client, 300001, 2));
    assert_true(new_traffic() < LITTLE);
    numd_tensor_free(&x);
    numd_tensor_free(&result);
}

/* Ends this process's leases, which are its only connections to the socket "map". If that is to go
 * unnoticed, a silent pipe takes the place of each. Returns their number. */
static int end_leases(const int *silent_pipe)
{
    int count = 0;
    for (int descriptor = 3; descriptor < 256; descriptor++) {
        struct sockaddr_un peer = {0};
        socklen_t length = sizeof peer;
        if (getpeername(descriptor, (struct sockaddr *)&peer, &length) ||
            peer.sun_family != AF_UNIX || strcmp(basename(peer.sun_path), "map"))
            continue;
        assert_int_equal(shutdown(descriptor, SHUT_RDWR), 0);
        if (silent_pipe) assert_int_equal(dup2(*silent_pipe, descriptor), descriptor);
        count++;
    }
    return count;
}

static void an_area_may_go_at_any_time(void **state)
{
    (void)state;
    start_with("--map-socket", "map");
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    for (int unnoticed = 0; unnoticed < 2; unnoticed++) {
        assert_true(squares_rightly(client, 300001, 0));
        assert_int_equal(end_leases(unnoticed ? ends : NULL), 1);
        while (count_areas(server.pid) > 0)
            usleep(10000);
        new_traffic();
        assert_true(squares_rightly(client, 300001, 1));
        assert_int_equal(new_traffic() > LITTLE, unnoticed);
    }
    assert_true(squares_rightly(client, 300001, 2));
    assert_int_equal(count_areas(getpid()), 1);
    close(ends[0]);
    close(ends[1]);
}

static void a_restart_changes_no_result_and_brings_new_areas(void **state)
{
    (void)state;
    start(NULL);
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%d", server.port);
    numd_tensor x = integers(300001, 0), before, none;
    assert_done(square(client, &x, &before));
    assert_ok(test_daemon_stop(&server));
    assert_error(square(client, &x, &none), NUMD_CONNECTION, "", "cannot connect");
    assert_int_equal(count_areas(getpid()), 0);
    numd_client *late = open_another("lab");
    assert_error(square(late, &x, &none), NUMD_CONNECTION, "", "cannot connect");

    assert_ok(test_daemon_start(&server, (const char *[]){"--listen", address, NULL}));
    assert_true(squares_rightly(client, 300001, 1) && squares_rightly(late, 300001, 2));
    assert_true(new_traffic() < LITTLE);
    assert_true(is_square_of(&before, &x));
    numd_close(late);
    numd_tensor_free(&x);
    numd_tensor_free(&before);
}

static int cancel(void *context, uint64_t done, uint64_t total)
{
    (void)context, (void)total;
    return done > 0;
}

static void a_cancelled_call_gives_up_its_area(void **state)
{
    (void)state;
    start(NULL);
    numd_tensor x = integers(300001, 0), none;
    numd_set_progress(client, cancel, NULL);
    assert_error(square(client, &x, &none), NUMD_CANCELLED, "", "cancelled");
    assert_int_equal(count_areas(getpid()), 0);
    numd_set_progress(client, NULL, NULL);
    assert_true(squares_rightly(client, 300001, 1));
    numd_tensor_free(&x);
}

/* ---- Sending is the fall-back ---- */

static void assert_sends(int areas_of_daemon)
{
    for (int round = 0; round < 3; round++)
        assert_true(squares_rightly(client, 300001, round));
    assert_true(new_traffic() > 7 * 4 * 300001);
    assert_int_equal(count_areas(getpid()), 0);
    assert_int_equal(count_areas(server.pid), areas_of_daemon);
}

static void a_daemon_whose_socket_is_out_of_reach_is_asked_once(void **state)
{
    (void)state;
    start_with("--map-socket", "map");
    assert_int_equal(unlink("map"), 0);
    assert_sends(1);
}

static void a_daemon_without_room_for_an_area_is_sent_to(void **state)
{
    (void)state;
    start_with("--host-memory", "16MiB");
    assert_sends(0);
}

static void staging_keeps_out_nothing_that_fits_in_slices(void **state)
{
    (void)state;
    start_with("--memory", "32MiB");
    assert_done(numd_set_connections(client, 2));
    assert_factors(20001);
}

static void the_variable_and_the_function_turn_staging_off(void **state)
{
    (void)state;
    setenv("NUMD_STAGING", "0", 1);
    start(NULL);
    assert_sends(0);
    numd_set_staging(client, 1);
    assert_true(squares_rightly(client, 300001, 1));
    assert_int_equal(count_areas(getpid()), 1);
    numd_set_staging(client, 0);
    assert_true(squares_rightly(client, 300001, 2));
    assert_int_equal(count_areas(getpid()), 0);

    numd_client *none;
    setenv("NUMD_STAGING", "never", 1);
    assert_error(numd_open(server.url, NULL, NULL, &none), NUMD_INVALID, "", "NUMD_STAGING");
}

#define staging_test(test) cmocka_unit_test_setup_teardown(test, begin, stop)

int main(void)
{
    unsetenv("NUMD_STAGING");
    const struct CMUnitTest tests[] = {
        staging_test(buffers_of_any_size_are_staged_both_ways),
        staging_test(a_step_and_a_program_are_staged),
        staging_test(calls_too_large_for_one_area_go_in_staged_pieces),
        staging_test(one_area_serves_all_calls_and_changes_no_result),
        staging_test(threads_with_a_client_each_keep_apart),
        staging_test(a_forked_child_shares_neither_areas_nor_results),
        staging_test(an_area_may_go_at_any_time),
        staging_test(a_restart_changes_no_result_and_brings_new_areas),
        staging_test(a_cancelled_call_gives_up_its_area),
        staging_test(a_daemon_whose_socket_is_out_of_reach_is_asked_once),
        staging_test(a_daemon_without_room_for_an_area_is_sent_to),
        staging_test(staging_keeps_out_nothing_that_fits_in_slices),
        staging_test(the_variable_and_the_function_turn_staging_off),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
