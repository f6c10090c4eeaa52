#include "tests/api/harness/calls.h"

#include <stdlib.h>
#include <string.h>

#include "tests/api/harness/optimizers.h"
#include "tests/api/harness/suite.h"
#include "tests/support/environment.h"

enum { MAX_EFFORT = 6 };

const char *buffer_path(const char *name)
{
    return text("/v1/buffers/%s", percent_encoded(name));
}

static void assert_stored(api_reply reply)
{
    if (reply.status != 200) assert_status(reply, 201);
}

void put_buffer(const char *name, api_tensor tensor)
{
    assert_stored(PUT(text("%s?%s", buffer_path(name), raw_query(tensor)), raw(tensor)));
}

void put_zeros(const char *name, api_dtype dtype, const char *shape)
{
    assert_stored(
        PUT(text("%s?zeros=true&dtype=%s&shape=%s", buffer_path(name), dtypes[dtype].name, shape)));
}

api_tensor get_buffer(const char *name)
{
    return tensor_of(GET(buffer_path(name), .accept = MEDIA_RAW));
}

static int alphabetically(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

const char *buffer_names(void)
{
    const api_reply listing = assert_status(GET("/v1/buffers"), 200);
    const int count = cJSON_GetArraySize(json_at(listing, "buffers"));
    const char **names = scratch(count * sizeof *names), *all = "";
    for (int i = 0; i < count; i++)
        names[i] = string_at(listing, text("buffers.%d.name", i));
    qsort(names, count, sizeof *names, alphabetically);
    for (int i = 0; i < count; i++)
        all = text("%s%s%s", all, i ? " " : "", names[i]);
    return all;
}

uint64_t memory_used(void)
{
    return (uint64_t)number_at(GET("/v1/info"), "memory_used");
}

/* Counts the tensors' bytes: memory_used itself may still include a reply that was just sent. */
api_holdings holdings(void)
{
    const api_reply reply = assert_status(GET("/v1/buffers", .accept = MEDIA_SAFETENSORS), 200);
    api_holdings held = {.checkpoint = reply.body};
    const cJSON *buffers = json_at(GET("/v1/buffers"), "buffers");
    for (const cJSON *info = buffers->child; info; info = info->next)
        held.memory_used += (uint64_t)cJSON_GetNumberValue(cJSON_GetObjectItem(info, "bytes"));
    for (const char *const *name = optimizer_names(); *name; name++) {
        const api_reply described = GET(optimizer_path(*name));
        if (!cJSON_IsTrue(json_at(described, "paged")))
            held.memory_used += (uint64_t)number_at(described, "state_bytes");
        held.checkpoint = joined(held.checkpoint, exported(*name));
    }
    return held;
}

void assert_unchanged(api_holdings before)
{
    eventually(memory_used() == before.memory_used);
    const api_body now = holdings().checkpoint, then = before.checkpoint;
    if (now.length != then.length || memcmp(now.data, then.data, now.length))
        give_up("the client's buffers or optimizers have changed; its buffers are now: %s",
                buffer_names());
}

const char *submit(api_request request)
{
    add_header(&request, "Prefer: respond-async");
    const char *id = string_at(assert_status(http_send("POST", request), 202), "job");
    remember_job(id);
    return id;
}

const char *job_path(const char *id)
{
    return text("/v1/jobs/%s", id);
}

bool job_is_pending(const char *id)
{
    return GET(job_path(id)).status == 202;
}

api_reply job_result(const char *id)
{
    return GET(text("%s?wait=%d", job_path(id), patience()));
}

/* Zeros need no upload, and jitter turns them into matrices that can be factored. */
const char *keep_busy(int effort)
{
    const bool on_gpu = !strcmp(string_at(GET("/v1/info"), "backend"), "cuda");
    const int order = on_gpu && !test_small() ? 4096 : 1024;
    put_zeros("load", F64, text("%d,%d,%d", 1 << effort, order, order));
    return SUBMIT("/v1/ops/cholesky?a=@load&jitter=1&store.factor=load");
}

void with_growing_effort(bool (*attempt)(int effort))
{
    for (int effort = 0; effort <= MAX_EFFORT; effort++)
        if (attempt(effort)) return;
    give_up("even the longest job ended first");
}

void overwrite(int way, const char *name, double value)
{
    const api_tensor x = TENSOR(F32, "1,1", value);
    const char *path = buffer_path(name);
    const struct {
        const char *method;
        api_request request;
    } ways[OVERWRITE_WAYS] = {
        {"PUT", {path, npy(x)}},
        {"POST", {"/v1/buffers", SAFETENSORS({name, x})}},
        {"POST",
         {text("/v1/ops/cholesky?store.factor=%s", name), npy(TENSOR(F32, "1,1", value * value))}},
        {"PATCH", {text("%s?offset=0", path), raw(x)}},
        {"PUT", {path, json("{'buffer': 'source'}")}},
        {"PUT", {text("%s?move=true", path), json("{'buffer': 'source'}")}},
    };
    put_buffer("source", x);
    assert_stored(http_send(ways[way].method, ways[way].request));
    DELETE("/v1/buffers/source");
}

void outlast_ttl(double seconds)
{
    assert_status(PUT(text("/v1/buffers/hourglass?ttl=%g", seconds), json("[]")), 201);
    eventually(!strstr(buffer_names(), "hourglass"));
}
