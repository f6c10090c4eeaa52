#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "tests/faults/faults.h"

static atomic_bool armed, keeps_failing;
static _Atomic int64_t calls_left;
static const char *_Atomic first;
static _Thread_local bool spared;

void faults_arm(int64_t number, bool lasting)
{
    armed = false;
    first = NULL;
    calls_left = number;
    keeps_failing = lasting;
    armed = number > 0;
}

__attribute__((constructor)) static void arm_from_environment(void)
{
    const char *number = getenv("NUMD_TEST_FAIL_AT");
    if (number) faults_arm(strtoll(number, NULL, 10), false);
}

const char *faults_first(void)
{
    return first;
}

void faults_spare_thread(void)
{
    spared = true;
}

bool faults_strike(const char *function, int error)
{
    if (!armed || spared) return false;
    const int64_t left = --calls_left;
    if (left > 0 || (left < 0 && !keeps_failing)) return false;
    if (left == 0) first = function;
    errno = error;
    return true;
}
