/* Flags, variables, addresses and the ready line. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/api/harness/api.h"

enum { MAX_WORDS = 16, MAX_OUTPUT = 16384, BAD_USAGE = 2 };

typedef struct {
    int exit_status;
    char *out, *err;
} outcome;

static pid_t spawn(const char *const *flags, int out, int err)
{
    const test_path program = test_program_path("numd");
    const char *words[MAX_WORDS] = {program.text, "--listen",    "127.0.0.1:0",
                                    ON_CPU,       "--state-dir", "none"};
    for (size_t count = 7; *flags && count + 1 < MAX_WORDS;)
        words[count++] = *flags++;
    const pid_t pid = fork();
    if (pid < 0) give_up("cannot fork");
    if (pid > 0) return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    execv(words[0], (char *const *)words);
    _exit(127);
}

/* Runs numd to its end, which this brings about as soon as it says that it is listening. */
#define run_numd(...) run_to_its_end(WORDS(__VA_ARGS__))
static outcome run_to_its_end(const char *const *flags)
{
    outcome result = {.out = scratch(MAX_OUTPUT), .err = scratch(MAX_OUTPUT)};
    int out[2];
    FILE *err = tmpfile();
    if (!err || pipe2(out, O_CLOEXEC)) give_up("cannot capture numd's output");
    const pid_t pid = spawn(flags, out[1], fileno(err));
    close(out[1]);
    size_t length = 0;
    for (char next; length < MAX_OUTPUT && read(out[0], &next, 1) == 1;) {
        result.out[length++] = next;
        if (!strcmp(result.out, "numd listening")) kill(pid, SIGTERM);
    }
    close(out[0]);

    int status = 0;
    waitpid(pid, &status, 0);
    result.exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    if (pread(fileno(err), result.err, MAX_OUTPUT, 0) < 0) give_up("cannot read numd's log");
    fclose(err);
    set_context(text("numd %s, which printed: %s%s", flags[0], result.out, result.err));
    return result;
}

static void assert_does_not_start(outcome result, int exit_status, const char *words)
{
    if (result.exit_status != exit_status)
        give_up("numd exited with %d, not %d", result.exit_status, exit_status);
    assert_string_equal(result.out, "");
    assert_contains(result.err, words);
}

static void unset_variable(void *name)
{
    unsetenv(name);
}

static void set_variable(const char *name, const char *value)
{
    setenv(name, value, true);
    at_case_end(unset_variable, (void *)name);
}

static void remove_path(void *path)
{
    remove(path);
}

static const char *temporary_path(void)
{
    char *folder = text("/tmp/numd-test-XXXXXX");
    if (!mkdtemp(folder)) give_up("cannot make a temporary folder");
    at_case_end(remove_path, folder);
    char *path = text("%s/numd.sock", folder);
    at_case_end(remove_path, path);
    return path;
}

static void the_ready_line_is_all_that_goes_to_stdout(void)
{
    const outcome result = run_numd(ON_CPU);
    char port[6] = "";
    int end = 0;
    sscanf(result.out, "numd listening on http://127.0.0.1:%5[0-9] (cpu: %*[^\n]%n", port, &end);
    assert_in_range(strtol(port, NULL, 10), 1, 65535);
    assert_true(end > 0);
    assert_string_equal(result.out + end - 1, ")\n");
    assert_int_equal(result.exit_status, 0);
}

static void help_and_version_print_and_exit(void)
{
    const outcome version = run_numd("--version"), help = run_numd("--help");
    assert_int_equal(version.exit_status, 0);
    assert_contains(version.out, ND_VERSION);
    assert_int_equal(help.exit_status, 0);
    const char *const *flags = WORDS("--listen", "--backend", "--device", "--memory", "--max-body",
                                     "--max-json", "--job-ttl", "--insecure");
    for (; *flags; flags++)
        assert_contains(help.out, *flags);
}

static void a_bad_value_is_bad_usage(void)
{
    const char *const mistakes[][2] = {
        {"--backend", "tpu"},  {"--device", "-1"},      {"--device", "first"},
        {"--memory", "lots"},  {"--memory", "-1"},      {"--memory", "8XB"},
        {"--memory", ""},      {"--max-json", "1MiB!"}, {"--max-body", "99999999999999GiB"},
        {"--max-jobs", "1.5"}, {"--max-clients", "0"},  {"--job-ttl", "soon"},

    };
    for (size_t i = 0; i < ND_COUNT(mistakes); i++)
        assert_does_not_start(run_numd(mistakes[i][0], mistakes[i][1]), BAD_USAGE, mistakes[i][0]);
    for (const char *const *address = WORDS("127.0.0.1:-1", "127.0.0.1:65536"); *address; address++)
        assert_does_not_start(run_numd("--listen", *address), BAD_USAGE, *address);
    assert_does_not_start(run_numd("--listen", "unix:"), BAD_USAGE, "path");
    assert_does_not_start(run_numd("--memory"), BAD_USAGE, "--memory");
    assert_does_not_start(run_numd("--memroy", "1GB"), BAD_USAGE, "memroy");
    assert_does_not_start(run_numd("stray"), BAD_USAGE, "stray");
}

static void a_bad_variable_is_named(void)
{
    set_variable("NUMD_MAX_BODY", "lots");
    assert_does_not_start(run_numd(ON_CPU), BAD_USAGE, "NUMD_MAX_BODY");
}

static void sizes_take_binary_and_decimal_units(void)
{
    use_daemon(ON_CPU, "--memory", "512MiB", "--max-body=8GB", "--max-json", "4096");
    assert_json(GET("/v1/info"), "{'memory_limit': 536870912,"
                                 " 'limits': {'max_body': 8000000000, 'max_json': 4096}}");
}

static void variables_are_settings_and_flags_win(void)
{
    set_variable("NUMD_MEMORY", "3MB");
    set_variable("NUMD_MAX_CLIENT_CONNECTIONS", "7");
    set_variable("NUMD_MAX_JOBS", "5");
    set_variable("NUMD_BACKEND", "cuda");
    use_daemon(ON_CPU, "--max-jobs", "6");
    assert_json(GET("/v1/info"), "{'backend': 'cpu', 'memory_limit': 3000000,"
                                 " 'limits': {'max_client_connections': 7, 'max_jobs': 6}}");
}

static void a_non_loopback_address_needs_insecure(void)
{
    assert_does_not_start(run_numd("--listen", "0.0.0.0:0"), BAD_USAGE, "--insecure");
    assert_does_not_start(run_numd("--listen", "[::]:0"), BAD_USAGE, "--insecure");
    set_variable("NUMD_INSECURE", "false");
    assert_does_not_start(run_numd("--listen", "0.0.0.0:0"), BAD_USAGE, "--insecure");
}

static void a_port_in_use_is_named(void)
{
    const char *address = text("127.0.0.1:%d", current_daemon()->port);
    assert_does_not_start(run_numd("--listen", address), EXIT_FAILURE, address);
}

static void without_a_gpu_auto_falls_back_and_cuda_does_not(void)
{
    set_variable("CUDA_VISIBLE_DEVICES", "");
    const outcome fallen_back = run_numd("--backend", "auto");
    assert_contains(fallen_back.out, "(cpu");
    assert_contains(fallen_back.err, "CUDA");
    assert_does_not_start(run_numd("--backend", "cuda"), EXIT_FAILURE, "CUDA");
}

static void a_unix_socket_serves_and_is_removed_afterwards(void)
{
    const char *path = temporary_path(), *address = text("unix:%s", path);
    use_daemon(ON_CPU, "--listen", address);
    assert_string_equal(current_daemon()->url, address);
    assert_does_not_start(run_numd("--listen", address), EXIT_FAILURE, path);

    const api_tensor x = noise(3000000, 1);
    put_buffer("x", x);
    assert_same(get_buffer("x"), x);
    assert_ok(test_daemon_stop(current_daemon()));
    assert_int_not_equal(access(path, F_OK), 0);
}

static void the_socket_of_a_killed_daemon_is_taken_over(void)
{
    if (getenv("NUMD_TEST_WRAPPER")) skip(); /* the signal would hit the wrapper */
    const char *address = text("unix:%s", temporary_path());
    test_daemon killed;
    assert_ok(test_daemon_start(&killed, WORDS(ON_CPU, "--listen", address)));
    kill(killed.pid, SIGKILL);
    waitpid(killed.pid, NULL, 0);
    use_daemon(ON_CPU, "--listen", address);
    assert_status(GET("/healthz"), 200);
}

static void a_file_in_the_sockets_place_is_left_alone(void)
{
    const char *path = temporary_path();
    close(creat(path, 0600));
    assert_does_not_start(run_numd("--listen", text("unix:%s", path)), EXIT_FAILURE, path);
    assert_int_equal(access(path, F_OK), 0);
}

int main(void)
{
    const api_case cases[] = {
        CASE(the_ready_line_is_all_that_goes_to_stdout),
        CASE(help_and_version_print_and_exit),
        CASE(a_bad_value_is_bad_usage),
        CASE(a_bad_variable_is_named),
        CASE(sizes_take_binary_and_decimal_units),
        CASE(variables_are_settings_and_flags_win),
        CASE(a_non_loopback_address_needs_insecure),
        CASE(a_port_in_use_is_named),
        CASE(without_a_gpu_auto_falls_back_and_cuda_does_not),
        CASE(a_unix_socket_serves_and_is_removed_afterwards),
        CASE(the_socket_of_a_killed_daemon_is_taken_over),
        CASE(a_file_in_the_sockets_place_is_left_alone),
    };
    return run_cases(cases, WORDS(ON_CPU));
}
