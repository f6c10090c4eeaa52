/* The order of the flow's jobs, on the host. If a job came before one that it needs, blocks could
 * wait for each other for ever, but only on a card too busy to run them all at once. */
#include <vector>

#include "kernels/cholesky/cuda/tiled/order.cuh"
extern "C" {
#include "tests/support/check.h"
#include "tests/support/random.h"
}

namespace
{

using namespace nd::cholesky;

/* Follows the jobs as one block would that ran them all. */
struct progress {
    const attempt &task;
    std::vector<int> finished; /* tiles, for each row of each matrix */

    int &of(int matrix, int row)
    {
        assert_true(matrix < task.batch && row < task.tiles);
        return finished[matrix * task.tiles + row];
    }

    void finish(int matrix, int row, int column)
    {
        assert_true(column < task.panel_end && column <= row);
        assert_int_equal(of(matrix, row), column);
        if (column < row) assert_int_equal(of(matrix, column), column + 1);
        of(matrix, row)++;
    }
};

template <typename Format>
void follow_a_batch(test_random *random)
{
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random_below(random, most)); };
    attempt task{};
    task.batch = up_to(9);
    task.tiles = up_to(24);
    progress done{task, std::vector<int>(task.batch * task.tiles)};
    for (int begin = 0; begin < task.tiles;) {
        if (begin == task.panel_end) {
            task.panel_begin = begin;
            task.panel_end = begin + up_to(task.tiles - begin);
        }
        const piece columns{begin, begin + up_to(task.panel_end - begin), up_to(task.batch)};
        flow::job_order<Format> order(task, columns);
        int ticket = 0;
        for (flow::job job; (job = order.find(ticket)).matrix >= 0; ticket++) {
            if (job.solves) done.finish(job.matrix, job.row, job.column);
            if (job.factors) done.finish(job.matrix, job.row, job.row);
        }
        assert_int_equal(flow::job_order<Format>(task, columns).count(), ticket);
        begin = columns.end;
    }
    for (int i = 0; i < task.batch * task.tiles; i++)
        assert_int_equal(done.finished[i], i % task.tiles + 1);
}

void each_tile_comes_once_and_after_those_that_it_needs(void **)
{
    test_random random{1};
    for (int round = 0; round < 500; round++) {
        follow_a_batch<floats>(&random);
        follow_a_batch<doubles>(&random);
    }
}

} // namespace

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(each_tile_comes_once_and_after_those_that_it_needs)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
