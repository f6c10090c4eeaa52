/* Runs a request's work while its caller waits, or makes it a job. */
#pragma once

#include "server/engine/executor.h"
#include "server/http/request.h"

/* Work that can be a job, so its reply is made apart from its request, and perhaps often. */
struct nd_http_work {
    nd_work work;
    nd_status (*answer)(const nd_http_work *self, nd_reply *reply);
    /* Optional: adds to the reply for a failure. */
    void (*explain)(const nd_http_work *self, nd_reply *reply);

    /* What it keeps of its request. */
    nd_client *client; /* outlives it: the request holds the client, or it is one of its jobs */
    bool is_job;
    nd_format format; /* for the tensors in its reply */
    bool packs;       /* the caller prefers triangles */
    uint64_t max_json;
    nd_preconditions preconditions; /* its perform checks them, and its destroy frees them */
};

/* In a route's begin: gives the request its work, whose three functions are set. The work
 * takes over the request's preconditions. */
nd_status nd_begin_work(nd_request *request, nd_http_work *work);
/* Runs the request's work and answers, or makes it a job if the caller prefers. natural is the
 * format to use unless Accept names one. The body is closed first, so work must have all it needs.
 */
nd_status nd_dispatch(nd_request *request, nd_format natural);

/* The same for work that runs a program, whose calls are complete. */
nd_status nd_dispatch_program(nd_request *request, nd_program *program, nd_format natural);

/* For the perform of work that runs a program: checks the preconditions, and submits it. */
nd_status nd_submit_conditionally(nd_http_work *work, nd_program *program);

/* For the answer of such work: how its reply sends or describes a call's output. */
nd_matrix_packing nd_work_packing(const nd_http_work *work, const nd_call *call, int output);

/* Makes the reply of work that has finished, and returns its outcome. */
nd_status nd_answer_work(const nd_work *work, nd_reply *reply);
/* Makes the 202 for the job with that id. */
nd_status nd_answer_pending(const char *id, nd_reply *reply);
