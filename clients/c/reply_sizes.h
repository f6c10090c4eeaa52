/* Only the daemon knows how large a call's outputs will be. A client therefore remembers that of
 * its recent calls, and plans the next call like them by it. A wrong size costs only time. */
#pragma once

#include "clients/c/call.h"

/* Returns false if the client remembers no call like this one. */
bool nd_recall_reply_size(const numd_call *call, uint64_t *bytes);
/* Takes the size from the call's outputs. */
void nd_remember_reply_size(const numd_call *call);
