/* Moves the tensors of a body out of a staging area, and those of a reply into it. They lie there
 * in the order in which they would have travelled, each at the next aligned offset. */
#pragma once

#include "proto_json/encoder.h"
#include "server/core/areas.h"

/* The part of an area that holds a body's data, and how much of that has been taken. */
typedef struct {
    nd_area *area; /* borrowed; NULL if the data is sent */
    uint64_t bytes, taken;
} nd_staged_data;

/* Gives a block that is the next bytes themselves. *out is NULL, and nothing is taken, if kernels
 * cannot use the area. */
nd_status nd_staged_borrow(nd_staged_data *data, nd_heap *heap, uint64_t bytes, nd_block **out);
/* Starts to fill the block with the next bytes. It must last until nd_area_wait. */
nd_status nd_staged_copy(nd_staged_data *data, nd_block *block);
/* Waits for the copies, and refuses data that goes on after the last tensor. */
nd_status nd_staged_finish(nd_staged_data *data);

/* What the data leaves of the area, if kernels can write there. */
nd_room nd_staged_room(const nd_staged_data *data, const nd_area *area);

#define ND_NOT_STAGED UINT64_MAX

/* Takes the bytes of the encoder's tensors, whose handles are blocks, out of its body and puts them
 * into the area from *offset on. If that is ND_NOT_STAGED, the encoder is as it was. */
nd_status nd_stage_reply(nd_area *area, nd_encoder *encoder, uint64_t *offset);
