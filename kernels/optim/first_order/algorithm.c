#include "kernels/optim/first_order/algorithm.h"

const nd_state_array *nd_state_arrays_of(nd_algorithm algorithm)
{
    static const nd_state_array sgd[ND_MAX_STATE_ARRAYS] = {
        {"momentum_buffer", .from_gradient = true}};
    static const nd_state_array adam[] = {
        {"exp_avg"}, {"exp_avg_sq", true}, {"max_exp_avg_sq", true}};
    static const nd_state_array rmsprop[] = {{"square_avg"}, {"grad_avg"}, {"momentum_buffer"}};
    static const nd_state_array adagrad[ND_MAX_STATE_ARRAYS] = {{"sum"}};
    static const nd_state_array lion[ND_MAX_STATE_ARRAYS] = {{"exp_avg"}};
    static const nd_state_array ademamix[] = {{"exp_avg"}, {"exp_avg_sq", true}, {"exp_avg_slow"}};
    switch (algorithm) {
    case ND_SGD:
    case ND_LARS: return sgd;
    case ND_RMSPROP: return rmsprop;
    case ND_ADAGRAD: return adagrad;
    case ND_LION: return lion;
    case ND_ADEMAMIX: return ademamix;
    default: return adam;
    }
}

static unsigned arrays(bool first, bool second, bool third)
{
    return (unsigned)first | (unsigned)second << 1 | (unsigned)third << 2;
}

unsigned nd_state_arrays_in_use(nd_algorithm algorithm, const nd_first_order_hyper *hyper)
{
    switch (algorithm) {
    case ND_SGD:
    case ND_LARS: return arrays(hyper->momentum > 0, false, false);
    case ND_RMSPROP: return arrays(true, hyper->centered, hyper->momentum > 0);
    case ND_ADAGRAD:
    case ND_LION: return arrays(true, false, false);
    case ND_ADEMAMIX: return arrays(true, true, true);
    default: return arrays(true, true, hyper->amsgrad);
    }
}
