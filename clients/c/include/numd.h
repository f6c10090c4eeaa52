/* libnumd: the C client of a numd daemon. Link with -lnumd.
 *
 * Use each client, and the calls made from it, from one thread at a time. Separate clients are
 * independent. Unless a comment says otherwise, arguments are borrowed until the function returns
 * and pointers must not be NULL.
 *
 * Later releases add functions and enumerators. They change nothing that is declared here. */
#ifndef NUMD_H
#define NUMD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define NUMD_API __attribute__((visibility("default")))
#else
#define NUMD_API
#endif

/* The library's version, such as "0.1.0". */
NUMD_API const char *numd_version(void);

/* ---- Errors ---- */

typedef enum numd_status {
    NUMD_OK = 0,
    NUMD_REFUSED = 1,    /* the daemon replied with an error and changed nothing */
    NUMD_INVALID = 2,    /* an argument cannot be used */
    NUMD_NO_MEMORY = 3,  /* in this process */
    NUMD_CONNECTION = 4, /* no whole reply came: the request took effect whole or not at all */
    NUMD_BAD_REPLY = 5,  /* what came is not a reply of numd's */
    NUMD_CANCELLED = 6,  /* by the progress callback; whole or not at all, as above */
    NUMD_FILE = 7        /* a file cannot be read or written */
} numd_status;

/* These describe the failure that the calling thread's latest libnumd function returned. The
 * strings are the library's, and last until that thread uses the library again. */

/* After NUMD_REFUSED, the daemon's code, such as "not_found". Otherwise "". */
NUMD_API const char *numd_error_code(void);
NUMD_API const char *numd_error_message(void);
/* A number sent beside the message, such as "minor" or "limit", or fallback if there is none. */
NUMD_API int64_t numd_error_detail(const char *key, int64_t fallback);

/* ---- Tensors ---- */

typedef enum numd_dtype {
    NUMD_F64 = 0,
    NUMD_F32 = 1,
    NUMD_F16 = 2,
    NUMD_BF16 = 3,
    NUMD_I64 = 4,
    NUMD_I32 = 5,
    NUMD_I16 = 6,
    NUMD_I8 = 7,
    NUMD_U8 = 8,
    NUMD_BOOL = 9
} numd_dtype;

#define NUMD_MAX_RANK 8

/* Dense and row-major. The library never writes to the data of an input. */
typedef struct numd_tensor {
    numd_dtype dtype;
    int rank;
    int64_t shape[NUMD_MAX_RANK];
    void *data;
} numd_tensor;

/* "f32" and the like, or NULL if dtype is none of the above. */
NUMD_API const char *numd_dtype_name(numd_dtype dtype);
/* The size of the data, or 0 if the dtype or shape is invalid. */
NUMD_API uint64_t numd_tensor_bytes(const numd_tensor *tensor);
/* Points tensor->data at new, uninitialized memory for its dtype and shape, on huge pages if it
 * is large. The caller ends it with numd_tensor_free. */
NUMD_API numd_status numd_tensor_alloc(numd_tensor *tensor);
/* Frees data that this library allocated, and sets it to NULL. Accepts NULL for either. */
NUMD_API void numd_tensor_free(numd_tensor *tensor);

/* ---- Clients ---- */

typedef struct numd_client numd_client;

/* url is http://HOST:PORT, https://HOST:PORT or unix:PATH. For NULL, the three strings come from
 * NUMD_URL, NUMD_CLIENT and NUMD_TOKEN, and failing that are http://127.0.0.1:7878, the daemon's
 * default client and no token. Nothing connects until the first request.
 * The caller ends *out with numd_close; on failure it is NULL. */
NUMD_API numd_status numd_open(const char *url, const char *name, const char *token,
                               numd_client **out);
/* Accepts NULL. Buffers stay resident. */
NUMD_API void numd_close(numd_client *client);

/* How many connections share a large tensor: 1 to 64, at first 8. */
NUMD_API numd_status numd_set_connections(numd_client *client, int count);

/* Whether large tensors may go through memory that is shared with a daemon on the same host. At
 * first they may, unless NUMD_STAGING is 0. Results are the caller's private memory either way.
 * The client keeps the shared memory for reuse, and lets go of it here and in numd_close. */
NUMD_API void numd_set_staging(numd_client *client, int allowed);

/* For https: trusts the certificates in this PEM file instead of the system's, or with NULL the
 * system's again. At first it is NUMD_CA_FILE. Copies path, and reads the file when it connects. */
NUMD_API numd_status numd_set_ca_file(numd_client *client, const char *path);

/* Is told how many of a transfer's bytes have moved, on the thread that asked for the transfer,
 * and at least once a second while it waits. A call may make several transfers. Returning nonzero
 * cancels. It must not use the client. */
typedef int (*numd_progress)(void *context, uint64_t done, uint64_t total);
/* NULL turns it off. context is borrowed until then. */
NUMD_API void numd_set_progress(numd_client *client, numd_progress progress, void *context);

/* Visits each fact of /v1/info as text: "version", "backend", "memory_used" and so on, nested
 * ones with a dot in their key. The strings last until visit returns. */
typedef void (*numd_fact_visitor)(void *context, const char *key, const char *value);
NUMD_API numd_status numd_server_info(numd_client *client, numd_fact_visitor visit, void *context);
/* Has the daemon save all that this client holds, and returns once that is on its disk. Unless
 * visit is NULL, it gets the facts "buffers", "optimizers", "pruners" and "bytes". */
NUMD_API numd_status numd_snapshot(numd_client *client, numd_fact_visitor visit, void *context);

/* ---- Buffers: named tensors that the daemon owns ---- */

/* Creates or replaces the buffer in one step: nobody ever sees part of the new tensor. */
NUMD_API numd_status numd_put(numd_client *client, const char *name, const numd_tensor *tensor);
/* Reads one version of the buffer, even while others write it. The caller ends *out with
 * numd_tensor_free; on failure its data is NULL. */
NUMD_API numd_status numd_get(numd_client *client, const char *name, numd_tensor *out);
/* The same, into the caller's memory. NUMD_INVALID, with nothing written, unless the buffer has
 * the dtype and shape of into. After other failures the memory may be partly written. */
NUMD_API numd_status numd_get_into(numd_client *client, const char *name, const numd_tensor *into);
/* The buffer's dtype and shape; out->data is NULL. */
NUMD_API numd_status numd_describe(numd_client *client, const char *name, numd_tensor *out);
NUMD_API numd_status numd_delete(numd_client *client, const char *name);

/* Visits the buffers whose names start with prefix (NULL for all). name and description, whose
 * data is NULL, last until visit returns. visit may use the client. */
typedef void (*numd_buffer_visitor)(void *context, const char *name,
                                    const numd_tensor *description);
NUMD_API numd_status numd_list(numd_client *client, const char *prefix, numd_buffer_visitor visit,
                               void *context);

/* ---- Ops ---- */

typedef struct numd_call numd_call;

/* Starts a call of an op, such as "cholesky". The caller ends *out with numd_call_free, before it
 * closes the client; on failure *out is NULL. */
NUMD_API numd_status numd_call_new(numd_client *client, const char *op, numd_call **out);
/* Accepts NULL. */
NUMD_API void numd_call_free(numd_call *call);

/* These five fill in a call, each key once. They copy their strings. If one fails,
 * numd_call_run returns that failure and sends nothing. */

/* An input that travels with the call. Its data is borrowed, and read by each numd_call_run. */
NUMD_API void numd_call_tensor(numd_call *call, const char *key, const numd_tensor *tensor);
/* An input that is a buffer. */
NUMD_API void numd_call_buffer(numd_call *call, const char *key, const char *name);
/* An argument as text: "true", "fast", "[2, 3]". */
NUMD_API void numd_call_text(numd_call *call, const char *key, const char *value);
NUMD_API void numd_call_number(numd_call *call, const char *key, double value);
/* Keeps an output as the buffer name, and so does not return it. */
NUMD_API void numd_call_store(numd_call *call, const char *output, const char *name);

/* Runs the op and waits for it. A call can be run again, which frees its earlier outputs. */
NUMD_API numd_status numd_call_run(numd_call *call);

/* The name of a returned output, from index 0, or NULL past the last. The call owns it. */
NUMD_API const char *numd_call_output_name(const numd_call *call, size_t index);
/* A returned output, or NULL if none has that name. The call owns it. */
NUMD_API const numd_tensor *numd_call_output(const numd_call *call, const char *name);
/* Moves an output out of the call. The caller ends *out with numd_tensor_free. */
NUMD_API numd_status numd_call_take(numd_call *call, const char *name, numd_tensor *out);

/* The lower factor of each matrix of a, which is [..., n, n] and symmetric or zero above the
 * diagonal. To name the triangle to read, call "cholesky" with the argument "upper".
 * The caller ends *factor with numd_tensor_free; on failure its data is NULL. */
NUMD_API numd_status numd_cholesky(numd_client *client, const numd_tensor *a, numd_tensor *factor);
/* Solves a x = b for a positive definite a, given as above, with b [..., n, k] or [..., n]. A
 * matrix that is singular to working precision is refused with the code "singular" and the details
 * "index" and "failed". x is as factor is. */
NUMD_API numd_status numd_solve(numd_client *client, const numd_tensor *a, const numd_tensor *b,
                                numd_tensor *x);

/* ---- Programs: several ops in one request, all or nothing ---- */

/* Starts a call of a whole program. json is the body of POST /v1/programs, in UTF-8, and is copied:
 *
 *   {"calls": [{"op": "cholesky", "a": "k", "as": "l"},
 *              {"op": "cholesky_logdet", "factor": "l", "as": "logdet"}],
 *    "return": ["logdet", "l.info"]}
 *
 * The numd_call functions do the rest, and what they add replaces what json has under that key:
 * - numd_call_tensor and numd_call_buffer give an input, such as "k".
 * - numd_call_text and numd_call_number give the "ttl", or else an input as JSON.
 * - numd_call_store keeps a value, such as "l", which is still returned if "return" names it.
 * The outputs are those of "return", in its order. When one of the calls fails, the detail "call"
 * is its index. The caller ends *out as that of numd_call_new; on failure it is NULL. */
NUMD_API numd_status numd_program_new(numd_client *client, const char *json, numd_call **out);

/* ---- Optimizers: an algorithm and its state, bound to parameter buffers ---- */

typedef struct numd_definition numd_definition;

/* Starts a definition for an algorithm, such as "adamw". The caller ends *out with
 * numd_definition_free; on failure it is NULL. */
NUMD_API numd_status numd_definition_new(const char *algorithm, numd_definition **out);
/* Accepts NULL. */
NUMD_API void numd_definition_free(numd_definition *definition);

/* These four fill in a definition. They copy their strings. If one fails, numd_optimizer_define
 * returns that failure and sends nothing. */

/* Adds the buffer of that name as a parameter. */
NUMD_API void numd_definition_param(numd_definition *definition, const char *name);
/* A setting or hyperparameter as text: "blockwise8", "true", "[0.9, 0.95]". */
NUMD_API void numd_definition_text(numd_definition *definition, const char *key, const char *value);
NUMD_API void numd_definition_number(numd_definition *definition, const char *key, double value);
/* Starts a group, which gets the parameters and hyperparameters that follow. Settings before the
 * first group are the whole optimizer's; parameters before it form a group that comes first. */
NUMD_API void numd_definition_group(numd_definition *definition);

/* A handle counts steps, and belongs to one instance of the daemon: once that has restarted,
 * whatever uses the handle is NUMD_REFUSED with "restarted". */
typedef struct numd_optimizer numd_optimizer;

/* The next three give a handle. The caller ends *out with numd_optimizer_close, before it closes
 * the client; on failure *out is NULL. */

/* Creates the optimizer. If it exists, its state and step stay and its hyperparameters are
 * replaced, unless the state would not fit the definition ("conflict"). */
NUMD_API numd_status numd_optimizer_define(numd_client *client, const char *name,
                                           const numd_definition *definition, numd_optimizer **out);
/* Takes an optimizer that exists, as it is. */
NUMD_API numd_status numd_optimizer_attach(numd_client *client, const char *name,
                                           numd_optimizer **out);

enum { NUMD_IMPORT_PAGED = 1 /* keeps the state in the daemon's host memory */ };
/* Restores all that an exported file holds, or nothing, and creates the optimizer if there is none.
 * The file is streamed. Other handles of that optimizer keep their own count of steps. */
NUMD_API numd_status numd_optimizer_import(numd_client *client, const char *name, const char *path,
                                           unsigned flags, numd_optimizer **out);
/* Accepts NULL. The optimizer stays resident. */
NUMD_API void numd_optimizer_close(numd_optimizer *optimizer);

enum { NUMD_EXPORT_PARAMS = 1 /* adds the parameters of the same step */ };
/* Streams the state into a safetensors file, which is replaced in one step or not at all. */
NUMD_API numd_status numd_optimizer_export(numd_optimizer *optimizer, const char *path,
                                           unsigned flags);
/* The number of the last step that this handle knows of, or 0. It makes no request. */
NUMD_API int64_t numd_optimizer_steps(const numd_optimizer *optimizer);
/* Visits the optimizer's facts as numd_server_info does: "algorithm", "step", "state_bytes",
 * "params.0", "groups.1.lr" and so on. A list of numbers is one fact. */
NUMD_API numd_status numd_optimizer_describe(numd_optimizer *optimizer, numd_fact_visitor visit,
                                             void *context);
/* Frees the state and keeps the parameters. The handle must still be closed. */
NUMD_API numd_status numd_optimizer_delete(numd_optimizer *optimizer);

/* Visits the client's optimizers. The strings last until visit returns, which may use the client.
 */
typedef void (*numd_optimizer_visitor)(void *context, const char *name, const char *algorithm,
                                       int64_t steps);
NUMD_API numd_status numd_optimizer_list(numd_client *client, numd_optimizer_visitor visit,
                                         void *context);

/* ---- Steps ---- */

typedef struct numd_step numd_step;

/* The caller ends *out with numd_step_free, before it closes the optimizer; on failure it is NULL.
 */
NUMD_API numd_status numd_step_new(numd_optimizer *optimizer, numd_step **out);
/* Accepts NULL. */
NUMD_API void numd_step_free(numd_step *step);

/* These five fill in a step as those above do a call. A parameter without a gradient is skipped;
 * if none has one, each parameter P uses the buffer P.grad. */

/* A gradient that travels with the step. Its data is borrowed, and read by each numd_step_run.
 * Beside gradients that are buffers it travels as JSON, which suits only small ones. */
NUMD_API void numd_step_tensor(numd_step *step, const char *param, const numd_tensor *gradient);
/* A gradient that is a buffer. */
NUMD_API void numd_step_buffer(numd_step *step, const char *param, const char *name);
/* An argument, such as "lr", "clip_norm" or "groups". With "worker" W, a run waits for the
 * optimizer's other workers, and the buffers are P.grad.W. */
NUMD_API void numd_step_text(numd_step *step, const char *key, const char *value);
NUMD_API void numd_step_number(numd_step *step, const char *key, double value);
/* Has each run bring back the new parameters. */
NUMD_API void numd_step_return_params(numd_step *step);

typedef struct numd_step_outcome {
    int64_t step;
    int applied;      /* 0 if a step of that number had been applied already */
    double grad_norm; /* NaN if the daemon did not measure it */
} numd_step_outcome;

/* Runs the step after numd_optimizer_steps, or the one that the argument "step" names, and waits
 * for it. The request carries that number, so it never takes effect twice: after NUMD_CONNECTION
 * or NUMD_CANCELLED, run the same step again. After a success, another run is the next step and
 * frees the returned parameters. outcome may be NULL. */
NUMD_API numd_status numd_step_run(numd_step *step, numd_step_outcome *outcome);

/* The returned parameters, as numd_call_output_name and its like give a call's outputs. */
NUMD_API const char *numd_step_param_name(const numd_step *step, size_t index);
NUMD_API const numd_tensor *numd_step_param(const numd_step *step, const char *name);
NUMD_API numd_status numd_step_take(numd_step *step, const char *name, numd_tensor *out);

/* ---- Runs: the checkpoints that the daemon keeps of a training script ---- */

enum { NUMD_NO_RANK = -1, NUMD_NEWEST = -1 };

/* A run, one rank of a run, or an optimizer that belongs to none. */
typedef struct numd_run_info {
    const char *name;
    int is_optimizer;
    int64_t rank;           /* or NUMD_NO_RANK */
    int64_t step;           /* a run's is that of its newest checkpoint, or 0 */
    const char *owner_host; /* NULL if it has no owner */
    int64_t owner_process;
    int owner_silent;    /* the owner has stopped answering, so another may take over */
    double idle_seconds; /* 0 while it has an owner */
    int64_t device_bytes, host_bytes, disk_bytes;
    const char *error; /* why the last copy or write of a checkpoint failed, or NULL */
} numd_run_info;

/* Visits the client's runs. run and its strings last until visit returns, which may use the client.
 */
typedef void (*numd_run_visitor)(void *context, const numd_run_info *run);
NUMD_API numd_status numd_run_list(numd_client *client, numd_run_visitor visit, void *context);
/* Frees the checkpoints of all the ranks that this daemon has, and an optimizer of that name with
 * its parameters. While either has a live owner, it is refused with "in_use". */
NUMD_API numd_status numd_run_delete(numd_client *client, const char *name);
/* Streams a checkpoint into a safetensors file, which is replaced in one step or not at all.
 * - rank may be NUMD_NO_RANK, which stands for the lowest if the run has ranks.
 * - step may be NUMD_NEWEST.
 * - With a part, such as "model", the file has only that part, under the keys of its state_dict.
 *   With NULL it has all, as PART/KEY.
 * After a success visit, unless it is NULL, gets the fact "step"; "omitted" for each key that the
 * run left out, such as a frozen weight's; and "sharded" for each part that is one rank's shard. */
NUMD_API numd_status numd_run_export(numd_client *client, const char *name, int64_t rank,
                                     int64_t step, const char *part, const char *path,
                                     numd_fact_visitor visit, void *context);

#ifdef __cplusplus
}
#endif

#endif
