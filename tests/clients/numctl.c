/* The numctl program, against the real daemon. */
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/clients/support.h"
#include "tests/support/environment.h"

/* What the latest run printed, as far as it fits. */
static char out[4096], err[4096];

static void read_start(const char *path, char *text, size_t capacity)
{
    FILE *file = fopen(path, "r");
    assert_non_null(file);
    text[fread(text, 1, capacity - 1, file)] = '\0';
    fclose(file);
}

/* Its standard input is the file "input". */
static void run_numctl(int wanted_status, const char *const *words)
{
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, 0, "input", O_RDONLY | O_CREAT, 0600);
    posix_spawn_file_actions_addopen(&files, 1, "out", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawn_file_actions_addopen(&files, 2, "err", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t pid;
    int status = 0;
    const test_path program = test_program_path("numctl");
    assert_int_equal(posix_spawn(&pid, program.text, &files, NULL, (char *const *)words, environ),
                     0);
    posix_spawn_file_actions_destroy(&files);
    waitpid(pid, &status, 0);
    read_start("out", out, sizeof out);
    read_start("err", err, sizeof err);
    if (!WIFEXITED(status) || WEXITSTATUS(status) != wanted_status)
        fail_msg("numctl %s ended with %#x: %s", words[1], status, err);
}

#define numctl(status, ...) run_numctl(status, (const char *[]){"numctl", __VA_ARGS__, NULL})

static void cholesky_prints_or_writes_the_factor(void **state)
{
    (void)state;
    write_text("input", "Stiffness\r\n;x;y\r\nx;4,0;2\r\ny;2;5\r\n");
    numctl(0, "cholesky", "-");
    assert_string_equal(out, "2 0\n1 2\n");
    assert_string_equal(err, "log det 2.77258872224\n");

    numctl(0, "cholesky", "input", "--upper", "--dtype", "f32", "-o", "u.npy");
    assert_holds(out, "log det 2.77258");
    assert_string_equal(err, "");
    numd_tensor found = read_tensor("u.npy");
    assert_same_tensor(&found, &(numd_tensor){NUMD_F32, 2, {2, 2}, (float[]){2, 1, 0, 2}});
    numd_tensor_free(&found);
}

static void cholesky_tells_of_trouble(void **state)
{
    (void)state;
    write_text("a.csv", "4,9\n2,5\n");
    numctl(1, "cholesky", "a.csv");
    assert_holds(err, "element [0, 1] is 9, but element [1, 0] is 2");
    assert_holds(err, "--upper or --lower");
    numctl(0, "cholesky", "a.csv", "--lower");
    assert_string_equal(out, "2 0\n1 2\n");
    assert_string_equal(err, "log det 2.77258872224\n");

    write_text("a.csv", "4,0\n2,5\n");
    numctl(0, "cholesky", "a.csv");
    assert_holds(err, "element [0, 1] is 0, but was read as its mirror image, 2;");
    write_text("a.csv", "4,2.01\n2,5\n");
    numctl(0, "cholesky", "a.csv");
    assert_holds(err, "element [0, 1] is 2.01, but was read as its mirror image, 2;");

    write_text("a.json", "[[[4]], [[-1]]]");
    numctl(1, "cholesky", "a.json", "-o", "l.npy");
    assert_holds(err, "(not_positive_definite)");
    assert_holds(err, "--jitter may help");
    assert_holds(err, "--no-check gives NaN");
    assert_int_equal(access("l.npy", F_OK), -1);
    numctl(0, "cholesky", "a.json", "--no-check");
    assert_string_equal(out, "2\n\nNaN\n");
    assert_holds(err, "1 matrix is not positive definite");
    numctl(0, "cholesky", "a.json", "--jitter", "0.5", "--tries", "2");
    assert_string_equal(out, "2\n\n2\n");
    assert_holds(err, "added up to 5 to the diagonal of 1 matrix");

    write_text("a.csv", "4,2\n2,oops\n");
    numctl(1, "cholesky", "a.csv");
    assert_holds(err, "a.csv: line 2: field 2, \"oops\", is not a number");
    numctl(1, "cholesky", "absent.csv");
    assert_holds(err, "absent.csv: No such file");
}

static void solve_takes_b_in_any_form(void **state)
{
    (void)state;
    write_text("a.csv", "4,2\n2,5\n");
    write_text("column.txt", "8\n12\n");
    write_text("row.csv", "8.0,12.0\n");
    write_text("both.json", "{\"b\": [8, 12], \"a\": [[4, 2], [2, 5]]}");
    for (const char **b = (const char *[]){"column.txt", "row.csv", "both.json", NULL}; *b; b++) {
        numctl(0, "solve", "a.csv", *b);
        assert_string_equal(out, "1\n2\n");
        assert_string_equal(err, "");
    }
}

static void buffers_go_up_and_come_back(void **state)
{
    (void)state;
    write_text("model.json", "{\"w\": [[1, 2]], \"v\": {\"dtype\": \"i8\", \"data\": [3]}}");
    numctl(0, "--client", "lab", "put", "net", "model.json");
    numctl(0, "--client", "lab", "ls");
    assert_holds(out, "net/v  i8    [1]     1 bytes\n");
    numctl(0, "--client", "lab", "get", "net/", "-o", "model.safetensors");
    numctl(0, "--client", "lab", "rm", "net/v", "net/w");
    numctl(1, "--client", "lab", "get", "net/w");
    assert_holds(err, "(not_found)");

    numctl(0, "put", "w", "model.safetensors:w");
    numctl(0, "get", "w");
    assert_string_equal(out, "1 2\n");
    numctl(1, "cholesky", "model.safetensors");
    assert_holds(err, "no tensor is named \"a\"; pick one as FILE:NAME");
    numctl(0, "status");
    assert_holds(out, test_backend());
}

static void call_mixes_files_buffers_and_scalars(void **state)
{
    (void)state;
    write_text("a.csv", "4,2\n2,5\n");
    write_text("b.csv", "8\n12\n");
    numctl(0, "call", "cholesky", "a=a.csv");
    assert_string_equal(out, "# factor: f64 [2, 2]\n2 0\n1 2\n\n# info: i32 []\n0\n");
    numctl(0, "call", "cholesky", "a=a.csv", "upper=true", "store.factor=U");
    numctl(0, "call", "cholesky_solve", "factor=@U", "b=b.csv", "upper=true");
    assert_string_equal(out, "1\n2\n");
    numctl(1, "call", "cholesky", "a=a.csv", "uper=true");
    assert_holds(err, "\"upper\"");
}

static void step_takes_gradients_in_any_form(void **state)
{
    (void)state;
    write_text("w.json", "[8, 8]");
    write_text("g.json", "[3, 4]");
    write_text("column.csv", "3\n4\n");
    write_text("named.json", "{\"w\": [3, 4]}");
    numctl(0, "--client", "one", "put", "w", "w.json", "--dtype", "f32");
    numctl(0, "--client", "one", "optimizer", "define", "run", "sgd", "w", "lr=.5");
    assert_string_equal(out, "run is at step 0\n");
    numctl(1, "--client", "one", "step", "run");
    assert_holds(err, "(bad_argument)");

    numctl(0, "--client", "one", "put", "w.grad", "g.json");
    int step = 0;
    for (const char **word = (const char *[]){"g.json", "column.csv", "named.json", "w=column.csv",
                                              "w=@w.grad", "check=true", NULL};
         *word; word++) {
        char wanted[40];
        snprintf(wanted, sizeof wanted, "step %d, grad_norm 5\n", ++step);
        numctl(0, "--client", "one", "step", "run", *word);
        assert_string_equal(out, wanted);
    }
    numctl(0, "--client", "one", "step", "run", "g.json", "step=6", "return=params");
    assert_string_equal(err, "step 6 was applied already, grad_norm 5\n");
    assert_string_equal(out, "-1\n-4\n");
    numctl(1, "--client", "one", "step", "run", "step=9");
    assert_holds(err, "(step_mismatch)");
}

static void a_model_trains_and_resumes_from_the_shell(void **state)
{
    (void)state;
    write_text("net.json", "{\"w\": [8], \"b\": [8]}");
    write_text("grads.json", "{\"w\": [2], \"b\": [2]}");
    setenv("NUMD_CLIENT", "shell", 1);
    numctl(0, "put", "net", "net.json", "--dtype", "f32");
    numctl(0, "optimizer", "define", "run", "sgd", "net/", "momentum=0.5");
    numctl(0, "optimizer", "define", "run", "sgd", "lr=1", "momentum=0.5", "net/w", "+", "@net/b",
           "lr=2");
    numctl(0, "step", "run", "grads.json", "--prefix", "net/");
    numctl(0, "optimizer", "export", "run", "run.safetensors", "--params");
    numctl(0, "optimizer", "rm", "run");
    numctl(0, "rm", "net/w", "net/b");

    numctl(0, "optimizer", "import", "again", "run.safetensors", "--paged");
    assert_string_equal(out, "again is at step 1\n");
    numctl(0, "optimizer", "ls");
    assert_string_equal(out, "again                     sgd          step 1\n");
    numctl(0, "optimizer", "show", "again");
    assert_holds(out, "paged                            true\n");
    numctl(1, "step", "again", "grads.json:w");
    assert_holds(err, "as in net/w=FILE");
    numctl(0, "step", "again", "grads.json", "--prefix", "net/", "-o", "net.safetensors");
    numctl(0, "put", "copy", "net.safetensors:b");
    numctl(0, "get", "copy");
    assert_string_equal(out, "-2\n");

    numctl(1, "optimizer", "define", "other", "sgd", "none/");
    assert_holds(err, "starts with \"none/\"");
    numctl(2, "optimizer", "improt", "run", "run.safetensors");
    assert_holds(err, "optimizer import");
    numctl(2, "optimizer", "show", "run", "--paged");
    assert_holds(err, "optimizer show does not take --paged");
    numctl(2, "step", "run", "grads.json", "lr");
    assert_holds(err, "is not KEY=VALUE");
    numctl(2, "optimizer");
    unsetenv("NUMD_CLIENT");
}

static void bad_usage_exits_with_2(void **state)
{
    (void)state;
    const char *const cases[][4] = {
        {"nearest valid one is \"cholesky\"", "cholseky"},
        {"usage: numctl solve A B", "solve", "a.csv"},
        {"nearest valid one is \"jitter\"", "--jiter=1", "ls"},
        {"--url needs a value", "ls", "--url"},
        {"ls does not take --upper", "ls", "--upper"},
        {"does not end in .npy", "get", "t", "-ot.xlsx"},
        {"does not end in .npy", "get", "t", "-ot.npz"},
        {"does not end in .npy", "get", "t", "-ot.csv.gz"},
        {"is not KEY=VALUE", "call", "cholesky", "a.csv"},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        numctl(2, cases[i][1], cases[i][2], cases[i][3]);
        assert_holds(err, cases[i][0]);
    }
    numctl(0, "--help");
    assert_holds(out, "--decimal");
    assert_holds(out, " quantize FOLDER -o FOLDER");
    assert_holds(out, " dequantize FOLDER -o FOLDER");
    numctl(1, "--url", "unix:none", "ls");
    assert_holds(err, "is it running?");
}

static void loopback_ignores_a_proxy(void **state)
{
    (void)state;
    /* libcurl fails on this scheme before it connects to anything. */
    setenv("http_proxy", "unsupported://127.0.0.1", 1);
    numctl(0, "status");
    unsetenv("http_proxy");
}

static void real_matrices_have_their_log_det(void **state)
{
    (void)state;
    const struct {
        const char *file;
        double log_det;
    } cases[] = {{"matrices/494_bus.mtx", 1628.4060326072}, {"matrices/LFAT5.mtx", 73.5327761433}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        test_path path;
        if (!test_data_path(cases[i].file, &path)) skip();
        numctl(0, "cholesky", path.text, "-o", "l.npy");
        assert_string_equal(err, "");
        assert_near(strtod(out + strlen("log det "), NULL), cases[i].log_det, 1e-7);
    }
}

int main(void)
{
    /* The tests leave the folder that a relative path starts from. */
    const char *given = getenv("NUMD_TEST_DATA");
    char *data = given ? realpath(given, NULL) : NULL;
    if (data) setenv("NUMD_TEST_DATA", data, 1);
    free(data);

    const struct CMUnitTest tests[] = {
        scratch_test(cholesky_prints_or_writes_the_factor),
        scratch_test(cholesky_tells_of_trouble),
        scratch_test(solve_takes_b_in_any_form),
        scratch_test(buffers_go_up_and_come_back),
        scratch_test(call_mixes_files_buffers_and_scalars),
        scratch_test(step_takes_gradients_in_any_form),
        scratch_test(a_model_trains_and_resumes_from_the_shell),
        scratch_test(bad_usage_exits_with_2),
        scratch_test(loopback_ignores_a_proxy),
        scratch_test(real_matrices_have_their_log_det),
    };
    return cmocka_run_group_tests(tests, start_shared_daemon, stop_shared_daemon);
}
