/* What a test run is told from outside, and where it finds the programs under test. */
#pragma once

#include "common/base.h"

ND_BEGIN_C

/* NUMD_TEST_BACKEND: "cpu" (the default) or "cuda". */
const char *test_backend(void);
bool test_on_cuda(void);

/* NUMD_TEST_SMALL is set: leave out the large cases, as compute-sanitizer needs. */
bool test_small(void);

typedef struct {
    char text[4096];
} test_path;

/* A file below NUMD_TEST_DATA. False, having printed why, if that is unset: the caller skips. */
bool test_data_path(const char *relative, test_path *out);

/* "numd" or "numctl" of this build. Found from the running program, so a build can be moved. */
test_path test_program_path(const char *name);

ND_END_C
