/* numd-faulty is the daemon, linked so that its allocations, file operations and device pass
 * through hooks. A test says which of those calls is to fail. */
#pragma once

#include "kernels/device/device.h"

ND_BEGIN_C

/* Fails the call of that number, counting from 1 and from now; if lasting, all later ones too.
 * With 0 none fails. NUMD_TEST_FAIL_AT does this before main. */
void faults_arm(int64_t number, bool lasting);
/* The function that was the first to fail since then, or NULL. */
const char *faults_first(void);
/* The calling thread's calls neither count nor fail. */
void faults_spare_thread(void);

/* For a hook: counts a call, and says whether it is to fail. If so, errno is set to error. */
bool faults_strike(const char *function, int error);

/* Says whether NUMD_TEST_LACKS, a list with commas, names this feature of the device. */
bool faults_lacks(const char *feature);

/* Allocations of the device that have not been freed, but for the pinned ones, which never are. */
int64_t faults_device_blocks(void);
/* The device's waits are counted from here on. */
void faults_hook_waits(nd_device *device);
/* The calling thread begins or ends a transfer, whose waits do not count. */
void faults_note_transfer(bool begins);
/* While they are held, no wait for a flight ends. */
void faults_hold_flights(bool hold);
typedef struct {
    int64_t waits, flights;
} faults_wait_counts;
faults_wait_counts faults_count_waits(void);

/* Leaves the device as an illegal access does. */
void faults_break_device(void);
/* The real thing, on a card. */
nd_status faults_touch_nowhere(nd_stream *stream);

ND_END_C
