#include "tests/clients/support.h"

#include <curl/curl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <unistd.h>

test_daemon shared_daemon;

static char scratch[PATH_MAX], home[PATH_MAX];

int enter_scratch_folder(void **state)
{
    (void)state;
    const char *root = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/numd-clients-XXXXXX", root && *root ? root : "/tmp");
    return !getcwd(home, sizeof home) || !mkdtemp(scratch) || chdir(scratch);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *where)
{
    (void)info, (void)kind, (void)where;
    return remove(path);
}

int leave_scratch_folder(void **state)
{
    (void)state;
    return chdir(home) || nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

int start_shared_daemon(void **state)
{
    (void)state;
    unsetenv("NUMD_CLIENT");
    unsetenv("NUMD_TOKEN");
    assert_ok(test_daemon_start(&shared_daemon, (const char *[]){"--memory", "160MiB", NULL}));
    return setenv("NUMD_URL", shared_daemon.url, 1);
}

int stop_shared_daemon(void **state)
{
    (void)state;
    const nd_status st = test_daemon_stop(&shared_daemon);
    if (!st.code) return 0;
    /* cmocka does not count a group's failed teardown. */
    fprintf(stderr, "%s\n", st.message);
    exit(EXIT_FAILURE);
}

int open_client(void **state)
{
    numd_client *client;
    assert_done(numd_open(NULL, NULL, NULL, &client));
    *state = client;
    return 0;
}

int open_sending_client(void **state)
{
    const int failed = open_client(state);
    numd_set_staging(*state, 0);
    return failed;
}

static void delete_buffer(void *client, const char *name, const numd_tensor *description)
{
    (void)description;
    assert_done(numd_delete(client, name));
}

static void delete_optimizer(void *client, const char *name, const char *algorithm, int64_t steps)
{
    (void)algorithm, (void)steps;
    numd_optimizer *optimizer;
    assert_done(numd_optimizer_attach(client, name, &optimizer));
    assert_done(numd_optimizer_delete(optimizer));
    numd_optimizer_close(optimizer);
}

int close_client(void **state)
{
    assert_done(numd_optimizer_list(*state, delete_optimizer, *state));
    assert_done(numd_list(*state, NULL, delete_buffer, *state));
    numd_close(*state);
    return 0;
}

size_t count_files(void)
{
    glob_t found = {0};
    const size_t count = glob("*", 0, NULL, &found) ? 0 : found.gl_pathc;
    globfree(&found);
    return count;
}

static void count_buffer(void *count, const char *name, const numd_tensor *description)
{
    (void)name, (void)description;
    ++*(size_t *)count;
}

size_t count_buffers(numd_client *client, const char *prefix)
{
    size_t count = 0;
    assert_done(numd_list(client, prefix, count_buffer, &count));
    return count;
}

static size_t append(char *bytes, size_t size, size_t count, void *text)
{
    nd_text_append(text, bytes, size * count);
    return size * count;
}

double traffic_of(const test_daemon *daemon)
{
    nd_text page = {0};
    char url[sizeof daemon->url + 16];
    snprintf(url, sizeof url, "%s/metrics", daemon->url);
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &page);
    assert_int_equal(curl_easy_perform(curl), CURLE_OK);
    curl_easy_cleanup(curl);
    double bytes = 0;
    for (char *rest = page.data, *line; (line = strsep(&rest, "\n"));)
        if (strstr(line, "numd_received_bytes") == line || strstr(line, "numd_sent_bytes") == line)
            bytes += strtod(strrchr(line, ' '), NULL);
    nd_text_free(&page);
    return bytes;
}

numd_tensor random_tensor(numd_tensor description, uint64_t seed)
{
    assert_done(numd_tensor_alloc(&description));
    test_random random = {seed};
    const uint64_t bytes = numd_tensor_bytes(&description);
    const uint64_t mask = description.dtype == NUMD_BOOL ? 0x0101010101010101 : UINT64_MAX;
    for (uint64_t at = 0; at < bytes; at += 8) {
        const uint64_t bits = random_bits(&random) & mask;
        memcpy((char *)description.data + at, &bits, ND_MIN(bytes - at, 8));
    }
    return description;
}

void assert_same_tensor(const numd_tensor *found, const numd_tensor *wanted)
{
    assert_non_null(found);
    assert_int_equal(found->dtype, wanted->dtype);
    const nd_spec a = nd_spec_of(found), b = nd_spec_of(wanted);
    assert_string_equal(nd_shape_show(&a.shape).text, nd_shape_show(&b.shape).text);
    const uint64_t bytes = nd_spec_bytes(&b);
    assert_true(bytes == 0 || memcmp(found->data, wanted->data, bytes) == 0);
}

void write_bytes(const char *path, const void *bytes, size_t length)
{
    unlink(path); /* some file systems flush a file that is truncated and rewritten */
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, length, file), length);
    assert_int_equal(fclose(file), 0);
}

void write_text(const char *path, const char *text)
{
    write_bytes(path, text, strlen(text));
}

numd_tensor read_tensor(const char *path)
{
    nd_text warnings = {0};
    nd_tensor_list list = {0};
    assert_ok(nd_file_read(path, &(nd_read_options){.warnings = &warnings}, &list));
    assert_int_equal(list.count, 1);
    const numd_tensor tensor = nd_tensor_list_remove(&list, list.items);
    nd_tensor_list_clear(&list);
    nd_text_free(&warnings);
    return tensor;
}

typedef struct {
    nd_status st;
    char matrix[1024], warnings[1024];
} reading;

static reading read_as_text(const char *path, nd_read_options options)
{
    nd_text warnings = {0};
    nd_tensor_list list = {0};
    options.warnings = &warnings;
    reading result = {nd_file_read(path, &options, &list)};
    snprintf(result.warnings, sizeof result.warnings, "%s", warnings.data ? warnings.data : "");
    if (!result.st.code) {
        FILE *out = fmemopen(result.matrix, sizeof result.matrix - 1, "w");
        assert_non_null(out);
        const nd_encoder_tensor tensor = nd_memory_tensor("", &list.items[0].tensor);
        nd_tensor_print(out, &tensor, ' ', NULL);
        fclose(out);
    }
    nd_tensor_list_clear(&list);
    nd_text_free(&warnings);
    return result;
}

void check_readings(const char *path, const reading_case *cases, size_t count)
{
    size_t wrong = 0;
    for (const reading_case *c = cases; c < cases + count; c++) {
        write_text(path, c->text);
        const reading got = read_as_text(path, c->options);
        const char *said = got.st.code ? got.st.message : got.warnings;
        const bool as_wanted =
            c->matrix ? !got.st.code && !strcmp(got.matrix, c->matrix) : got.st.code;
        if (as_wanted && (c->words ? strstr(said, c->words) != NULL : !*said)) continue;
        print_error("---\n%s\ngave\n%sand said: %s\n", c->text, got.matrix, said);
        wrong++;
    }
    assert_int_equal(wrong, 0);
}

void check_damaged_readings(const char *path, const reading_case *cases, size_t count)
{
    static const char alphabet[] = "012,,;;..\t  \"'\r\n\n-+e#%a\xc2\xa0";
    test_random random = {2};
    for (size_t round = 0; round < 4000; round++) {
        const reading_case *c = &cases[round % count];
        char text[512];
        size_t length = snprintf(text, sizeof text, "%s", c->text);
        for (int edits = 1 + random_below(&random, 4); length && edits--;)
            text[random_below(&random, length)] =
                alphabet[random_below(&random, sizeof alphabet - 1)];
        if (random_below(&random, 4) == 0) length = random_below(&random, length + 1);
        write_bytes(path, text, length);

        const reading got = read_as_text(path, c->options);
        if (got.st.code && strncmp(got.st.message, "line ", 5))
            assert_holds(got.st.message, "the file ");
    }
}
