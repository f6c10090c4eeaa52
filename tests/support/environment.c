#include "tests/support/environment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *test_backend(void)
{
    const char *backend = getenv("NUMD_TEST_BACKEND");
    return backend && *backend ? backend : "cpu";
}

bool test_on_cuda(void)
{
    return !strcmp(test_backend(), "cuda");
}

bool test_small(void)
{
    return getenv("NUMD_TEST_SMALL") != NULL;
}

bool test_data_path(const char *relative, test_path *out)
{
    const char *root = getenv("NUMD_TEST_DATA");
    if (!root || !*root) {
        printf("skipped: NUMD_TEST_DATA is unset, so %s is not at hand\n", relative);
        return false;
    }
    snprintf(out->text, sizeof out->text, "%s/%s", root, relative);
    return true;
}

test_path test_program_path(const char *name)
{
    test_path path = {{0}};
    if (readlink("/proc/self/exe", path.text, sizeof path.text / 2) < 0) return path;
    for (char *slash; (slash = strrchr(path.text, '/')); *slash = '\0') {
        snprintf(slash, sizeof path.text / 2, "/%s", name);
        if (access(path.text, X_OK) == 0) break;
    }
    return path;
}
