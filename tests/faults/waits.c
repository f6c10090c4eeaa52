/* Counts the host's waits for a client's stream, and can hold up those for a flight. The CPU is
 * made to pass for a device whose work outlasts its calls, so that it has flights too. */
#include <stdatomic.h>
#include <unistd.h>

#include "tests/faults/faults.h"

static nd_device real;
static _Atomic int64_t waits, flights;
static atomic_bool held;
/* A thread's transfers wait for copies on other streams, and never while it has a flight. */
static _Thread_local bool transferring;

static nd_status hooked_wait(nd_stream *stream)
{
    waits++;
    return real.wait(stream);
}

static nd_status hooked_mark(nd_stream *stream, nd_event *event)
{
    flights += !transferring;
    return real.mark(stream, event);
}

static nd_status hooked_wait_event(nd_device *device, nd_event *event)
{
    waits += !transferring;
    while (held && !transferring)
        usleep(200);
    return real.wait_event(device, event);
}

void faults_hook_waits(nd_device *device)
{
    real = *device;
    device->asynchronous = true;
    device->wait = hooked_wait;
    device->mark = hooked_mark;
    device->wait_event = hooked_wait_event;
}

void faults_note_transfer(bool begins)
{
    transferring = begins;
}

void faults_hold_flights(bool hold)
{
    held = hold;
}

faults_wait_counts faults_count_waits(void)
{
    return (faults_wait_counts){waits, flights};
}
