/* libnumd against bad arguments, and against a scripted server that does what numd does not. */
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/clients/support.h"

#define NUMD_HEAD(status) "HTTP/1.1 " status "\r\nX-Numd-Instance: 1\r\n"
#define NO_CONTENT NUMD_HEAD("204 No Content") "\r\n"
#define RAW_PAIR NUMD_HEAD("200 OK") "X-Numd-Dtype: u8\r\nX-Numd-Shape: 2\r\n"
#define JSON_REPLY(length, body) NUMD_HEAD("200 OK") "Content-Length: " #length "\r\n\r\n" body
#define AT_STEP_6 JSON_REPLY(10, "{\"step\":6}")
#define HANG_UP ""

/* Answers each request, which comes in one piece, with the next of replies. */
typedef struct {
    const char *const *replies; /* ends with NULL */
    int listener;
    size_t requests;
    char last_request[1024];
    pthread_t thread;
    numd_client *client;
} script;

static void *serve(void *argument)
{
    script *s = argument;
    for (int peer; (peer = accept(s->listener, NULL, NULL)) >= 0; close(peer)) {
        while (s->replies[s->requests] &&
               recv(peer, s->last_request, sizeof s->last_request - 1, 0) > 0) {
            const char *reply = s->replies[s->requests++];
            if (send(peer, reply, strlen(reply), MSG_NOSIGNAL) <= 0) break;
        }
    }
    return NULL;
}

static void start_script(script *s, const char *const *replies)
{
    const struct sockaddr_un address = {AF_UNIX, "script.sock"};
    *s = (script){replies, socket(AF_UNIX, SOCK_STREAM, 0)};
    assert_true(s->listener >= 0);
    assert_int_equal(bind(s->listener, (const struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(s->listener, 4) || pthread_create(&s->thread, NULL, serve, s), 0);
    assert_done(numd_open("unix:script.sock", "lab", "secret", &s->client));
}

static void stop_script(script *s)
{
    numd_close(s->client);
    shutdown(s->listener, SHUT_RDWR);
    pthread_join(s->thread, NULL);
    close(s->listener);
    unlink("script.sock");
}

static void only_harmless_requests_are_repeated(void **state)
{
    (void)state;
    script s;
    numd_tensor out;
    const char *pair = RAW_PAIR "Content-Length: 2\r\n\r\nab";
    start_script(&s, (const char *[]){NO_CONTENT, HANG_UP, pair, HANG_UP, NO_CONTENT, NULL});
    assert_done(numd_delete(s.client, "t"));
    assert_done(numd_get(s.client, "t", &out));
    assert_same_tensor(&out, &(numd_tensor){NUMD_U8, 1, {2}, "ab"});
    numd_tensor_free(&out);
    assert_error(numd_delete(s.client, "t"), NUMD_CONNECTION, "", "may have taken effect");
    stop_script(&s);
    assert_int_equal(s.requests, 4);
    assert_holds(s.last_request, "Authorization: Bearer secret\r\n");
}

static void a_step_is_repeated_under_the_same_number(void **state)
{
    (void)state;
    script s;
    const char *repeat = JSON_REPLY(26, "{\"step\":7,\"applied\":false}");
    start_script(&s, (const char *[]){AT_STEP_6, HANG_UP, repeat, NULL});
    numd_optimizer *optimizer;
    numd_step *step;
    numd_step_outcome outcome;
    assert_done(numd_optimizer_attach(s.client, "run", &optimizer));
    assert_done(numd_step_new(optimizer, &step));
    assert_done(numd_step_run(step, &outcome));
    assert_true(outcome.step == 7 && !outcome.applied && isnan(outcome.grad_norm));
    numd_step_free(step);
    numd_optimizer_close(optimizer);
    stop_script(&s);
    assert_holds(s.last_request, "POST /v1/optimizers/run/step?step=7 ");
    assert_holds(s.last_request, "X-Numd-Instance: 1\r\n");
}

static void an_export_that_breaks_off_leaves_the_old_file(void **state)
{
    (void)state;
    script s;
    numd_optimizer *optimizer;
    write_text("state.txt", "4\n");
    start_script(&s, (const char *[]){AT_STEP_6, JSON_REPLY(100, "half"), NULL});
    assert_done(numd_optimizer_attach(s.client, "run", &optimizer));
    assert_error(numd_optimizer_export(optimizer, "state.txt", 0), NUMD_CONNECTION, "", "lost");
    numd_optimizer_close(optimizer);
    stop_script(&s);

    assert_int_equal(count_files(), 1);
    numd_tensor old = read_tensor("state.txt");
    assert_same_tensor(&old, &(numd_tensor){NUMD_F64, 2, {1, 1}, (double[]){4}});
    numd_tensor_free(&old);
}

static void bad_replies_are_failures(void **state)
{
    (void)state;
    const struct {
        const char *reply;
        numd_status status;
        const char *code, *words;
    } cases[] = {
        {RAW_PAIR "Content-Length: 3\r\n\r\nabc", NUMD_BAD_REPLY, "", "more bytes"},
        {RAW_PAIR "Content-Length: 1\r\n\r\na", NUMD_BAD_REPLY, "", "fewer bytes"},
        {RAW_PAIR "Content-Length: 2\r\n\r\na", NUMD_CONNECTION, "", "lost the connection"},
        {"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi", NUMD_BAD_REPLY, "", "is not numd"},
        {"HTTP/1.1 502 Bad Gateway\r\n\r\n<html>", NUMD_BAD_REPLY, "", "HTTP status 502"},
        {NUMD_HEAD("409 Conflict") "\r\n{\"error\": {\"code\": \"newer\", \"message\": \"why\"}}",
         NUMD_REFUSED, "newer", "why"},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        script s;
        numd_tensor out;
        start_script(&s, (const char *[]){cases[i].reply, NULL});
        assert_error(numd_get(s.client, "t", &out), cases[i].status, cases[i].code, cases[i].words);
        assert_null(out.data);
        stop_script(&s);
    }
}

static void bad_arguments_are_refused_before_any_request(void **state)
{
    (void)state;
    numd_client *client;
    for (const char **url = (const char *[]){"file:///m", "http://", "http://h:x", "h?q", NULL};
         *url; url++)
        assert_error(numd_open(*url, NULL, NULL, &client), NUMD_INVALID, "", "is not a URL");
    assert_error(numd_open("unix:none", "a\r\nb", NULL, &client), NUMD_INVALID, "", "control");
    assert_null(client);

    assert_done(numd_open("unix:none", NULL, NULL, &client));
    assert_error(numd_set_connections(client, 0), NUMD_INVALID, "", "1 to 64");
    const struct {
        numd_tensor tensor;
        const char *words;
    } cases[] = {{{(numd_dtype)99}, "not a numd_dtype"},
                 {{NUMD_F32, 9}, "rank"},
                 {{NUMD_F32, 1, {-1}}, "negative"},
                 {{NUMD_F32, 2, {INT64_MAX, 2}}, "too large"},
                 {{NUMD_F32, 1, {1}}, "data is NULL"}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        numd_tensor out;
        assert_error(numd_put(client, "t", &cases[i].tensor), NUMD_INVALID, "", cases[i].words);
        assert_error(numd_cholesky(client, &cases[i].tensor, &out), NUMD_INVALID, "",
                     cases[i].words);
    }
    assert_error(numd_delete(client, NULL), NUMD_INVALID, "", "name is NULL");
    assert_error(numd_delete(client, "t"), NUMD_CONNECTION, "",
                 "numd at unix:none; is it running?");
    numd_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(only_harmless_requests_are_repeated),
        scratch_test(a_step_is_repeated_under_the_same_number),
        scratch_test(an_export_that_breaks_off_leaves_the_old_file),
        scratch_test(bad_replies_are_failures),
        scratch_test(bad_arguments_are_refused_before_any_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
