#include "tests/api/harness/workers.h"

#include <unistd.h>

#include "common/clock.h"

void define_workers(int workers, const char *settings)
{
    optimize(zeros(F32, "2"), text("'algorithm': 'sgd', 'lr': 1, 'workers': %d%s%s", workers,
                                   *settings ? ", " : "", settings));
}

void assert_weights(double first, double second)
{
    assert_close(get_buffer("w"), TENSOR(F32, "2", first, second), 0);
}

const char *worker_path(int worker, int step)
{
    return text(RUN_STEP "?worker=%d&step=%d", worker, step);
}

api_request share(int worker, int step, double value)
{
    return (api_request){worker_path(worker, step), npy(TENSOR(F32, "2", value, 2 * value))};
}

static bool is_waiting(int worker)
{
    for (const cJSON *each = json_at(GET(RUN), "waiting")->child; each; each = each->next)
        if (each->valueint == worker) return true;
    return false;
}

api_wire *waiting(int worker, api_request request)
{
    api_wire *wire = wire_unanswered("POST", request);
    for (const double end = nd_now() + 20; !is_waiting(worker); usleep(1000)) {
        if (wire_stirs(wire, 0)) give_up("it did not wait: %s", wire_reply(wire).story);
        if (nd_now() > end) give_up("worker %d never arrived", worker);
    }
    return wire;
}

void assert_waiting(const char *list)
{
    assert_json(GET(RUN), "{'waiting': %s}", list);
}
