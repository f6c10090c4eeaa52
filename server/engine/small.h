/* What a small program is spared.
 *
 * A host call is a program that names no buffer, and whose tensors come to at most --max-host-call.
 * It would spend longer on its way to the card than it takes to compute, so the CPU back end runs
 * it on the caller's thread. Only sizes decide that, so load never changes the bits.
 *
 * A small program that does need the device can share the wait of the work before it: see work.h.
 */
#pragma once

#include "server/engine/executor.h"

/* Call this after nd_program_prepare, and without the turn. It sets the work's on_host, or else
 * moves the inputs that were hosted to the device and gives the work its gauge. */
nd_status nd_program_choose_device(nd_program *program, const nd_limits *limits);
