/* The API calls that cases make on the way to what they test. Each must succeed. */
#pragma once

#include "tests/api/harness/http.h"

const char *buffer_path(const char *name);
void put_buffer(const char *name, api_tensor tensor);
void put_zeros(const char *name, api_dtype dtype, const char *shape);
api_tensor get_buffer(const char *name);
/* The client's buffer names in order, with a space between them. */
const char *buffer_names(void);
uint64_t memory_used(void);

/* All that a client holds, to show that a refused request changed nothing and leaked nothing. */
typedef struct {
    uint64_t memory_used;
    api_body checkpoint; /* its buffers, then each optimizer's state */
} api_holdings;

api_holdings holdings(void);
void assert_unchanged(api_holdings before);

/* Posts with Prefer: respond-async, and gives the job's id. */
#define SUBMIT(...) submit((api_request){__VA_ARGS__})
const char *submit(api_request request);
const char *job_path(const char *id);
bool job_is_pending(const char *id);
api_reply job_result(const char *id);

/* Queues one long factorization, whose length doubles with each step of effort from 0. It uses the
 * buffer "load". */
const char *keep_busy(int effort);
/* For a case that must see something happen while a job runs, on a machine of any speed: repeats
 * attempt with more and more effort until it returns true. */
void with_growing_effort(bool (*attempt)(int effort));

/* Writes value over a 1x1 f32 buffer in one of all the ways that there are. */
enum { OVERWRITE_WAYS = 6 };
void overwrite(int way, const char *name, double value);
/* Waits until a buffer that is stored now with that ttl has expired. */
void outlast_ttl(double seconds);
