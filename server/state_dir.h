/* Chooses where a daemon keeps its state. */
#pragma once

#include "server/http/listener.h"
#include "server/settings.h"
#include "server/snapshots/snapshots.h"

/* Opens the directory that the settings name, or else the one that belongs to this host and the
 * listener's address, and logs which. *out stays NULL if no state is kept. */
nd_status nd_state_dir_open(const nd_settings *settings, const nd_listener *listener,
                            nd_snapshots **out);
