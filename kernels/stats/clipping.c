#include "kernels/optim/first_order/reduce.h"
#include "kernels/stats/stats.h"

nd_clipping nd_clip_by_history(float *history, int64_t step, int percentile, double grad_norm)
{
    const nd_step_entry entry = {
        .tensor = {.step = step, .blank = (step == 1) << ND_HISTORY, .arrays[ND_HISTORY] = history},
        .coefficients.unscale = 1,
        .percentile = percentile,
        .grad_squares = grad_norm * grad_norm};
    const float factor = (float)nd_clip_to_percentile(&entry);
    return (nd_clipping){factor, sqrtf(nd_history_percentile(history, percentile))};
}
