/* What the tests of libnumd and numctl share. */
#pragma once

#include "clients/cli/files/files.h"
#include "tests/support/check.h"
#include "tests/support/daemon.h"
#include "tests/support/random.h"

/* cmocka fixtures. A test works in an empty folder of its own, which goes when it ends. */
int enter_scratch_folder(void **state);
int leave_scratch_folder(void **state);
#define scratch_test(test)                                                                         \
    cmocka_unit_test_setup_teardown(test, enter_scratch_folder, leave_scratch_folder)

/* The group's daemon, with 160 MiB for each test's tensors. */
extern test_daemon shared_daemon;
int start_shared_daemon(void **state);
int stop_shared_daemon(void **state);

/* *state is a client of that daemon. What it holds is deleted when the test ends. */
int open_client(void **state);
int close_client(void **state);
#define client_test(test) cmocka_unit_test_setup_teardown(test, open_client, close_client)

/* The same with a client that does not stage, as if the daemon were on another host. */
int open_sending_client(void **state);
#define sending_test(test)                                                                         \
    ((struct CMUnitTest){#test " (sent)", test, open_sending_client, close_client})
#define both_ways(test) client_test(test), sending_test(test)

/* In the working folder. */
size_t count_files(void);
size_t count_buffers(numd_client *client, const char *prefix);
/* The bytes of all the bodies that the daemon has received and sent. */
double traffic_of(const test_daemon *daemon);

#define assert_done(call)                                                                          \
    do {                                                                                           \
        if (call) fail_msg("%s: %s", #call, numd_error_message());                                 \
    } while (0)

#define assert_error(call, status, code, words)                                                    \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        assert_string_equal(numd_error_code(), code);                                              \
        assert_holds(numd_error_message(), words);                                                 \
    } while (0)

#define assert_holds(text, words)                                                                  \
    do {                                                                                           \
        if (!strstr(text, words)) fail_msg("\"%s\" lacks \"%s\"", text, words);                    \
    } while (0)

/* description with data of random bits, which the caller frees. */
numd_tensor random_tensor(numd_tensor description, uint64_t seed);
void assert_same_tensor(const numd_tensor *found, const numd_tensor *wanted);

void write_bytes(const char *path, const void *bytes, size_t length);
void write_text(const char *path, const char *text);
/* The file's only tensor, which the caller frees. */
numd_tensor read_tensor(const char *path);

/* A text file and what reading it gives. */
typedef struct {
    const char *text;
    const char *matrix; /* as in "4 2\n2 3\n"; NULL if it is refused */
    const char *words;  /* of the refusal or of a warning; NULL if there is neither */
    nd_read_options options;
} reading_case;

void check_readings(const char *path, const reading_case *cases, size_t count);
/* Reads many random edits of each text. Each must give a matrix, or a refusal with its cause. */
void check_damaged_readings(const char *path, const reading_case *cases, size_t count);
