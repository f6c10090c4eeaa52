/* What the routes of runs and of their checkpoints share. */
#pragma once

#include "server/http/request.h"

extern const nd_argument nd_rank_argument;

/* Reads the run's name from the path, and its rank from the query. */
nd_status nd_request_run_key(const nd_request *request, nd_key *out);
/* Replies with the run's description. settled is as for nd_runs_visit. */
nd_status nd_answer_run(nd_request *request, const nd_key *key, bool settled);
