/* Runs a program: a list of calls, in which a call may take the outputs of earlier ones. A plain
 * call is a program of one.
 *
 * nd_submit plans every call and then queues them all, as though no check would find anything.
 * After one wait, nd_retire reads the verdict, and either stores all that is to be stored or
 * nothing. Later calls reuse the memory of values that are no longer needed. So where a closer look
 * would need such a value, or memory runs short, the program starts again and waits after each
 * call.
 */
#pragma once

#include "server/engine/call.h"

typedef struct nd_stage nd_stage;

/* Whoever runs it sets the members down to ttl, and keeps the rest at 0. */
typedef struct {
    nd_client *client;
    nd_work *work; /* that it is a part of */
    nd_call *calls;
    size_t count;
    bool is_plain;     /* the one call keeps all its outputs */
    bool results_pass; /* they are gone by the end of the request, so pinned cells may hold them */
    nd_room room;      /* for one of them, in the staging area of the request */
    double ttl;

    size_t current; /* after a failure, the call at fault; or count if none is */
    nd_stage *stages;
    nd_stream host_stream; /* for a host call */
    nd_scratch scratch;
    nd_verdict verdict;
    size_t queued, judged;
    size_t first_intact; /* the calls before this one may have had their memory reused */
    uint64_t bytes;      /* of the tensors of the calls queued so far */
    bool room_is_taken;
    bool stepwise;
    bool overwrites_inputs; /* so it cannot start again */
} nd_program;

/* Once the calls are complete: tells the work what the program stores, and charges it for the host
 * memory of running. Refuses two stores under one name. */
nd_status nd_program_prepare(nd_program *program);
/* Closes the calls too. */
void nd_program_close(nd_program *program);

/* Plans the calls for device, and gives whether their tensors come to at most so many bytes. It is
 * false too if a plan fails, or depends on data. A program that names buffers needs the turn. */
bool nd_program_weighs_at_most(nd_program *program, nd_device *device, uint64_t most);

/* From the work's perform. After a success, the outputs that are kept have their specs. */
nd_status nd_submit(nd_program *program);
/* From the work's retire, with the outcome so far, and whether or not nd_submit was called. */
nd_status nd_retire(nd_program *program, nd_status outcome);
