/* Runs a call on a batch of matrices as many calls on slices of it, over all of a client's
 * connections. One slice then travels up while another is computed and a third travels down. */
#pragma once

#include "clients/c/call.h"

/* Whether that is worth while, and gives the same bits as one call. row is the op's, or NULL. */
bool nd_can_slice(const numd_call *call, const cJSON *row);
/* Fills the call's outputs, with at_once slices under way at a time. A refusal describes only the
 * slice that met it. */
numd_status nd_run_in_slices(numd_call *call, const cJSON *row, int at_once);
