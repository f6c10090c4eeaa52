#include "kernels/optim/first_order/algorithm.h"

const nd_slot *nd_slots_of(nd_algorithm algorithm)
{
    static const nd_slot sgd[ND_MAX_SLOTS] = {{"momentum_buffer", .from_gradient = true}};
    static const nd_slot adam[] = {{"exp_avg"}, {"exp_avg_sq", true}, {"max_exp_avg_sq", true}};
    static const nd_slot rmsprop[] = {{"square_avg"}, {"grad_avg"}, {"momentum_buffer"}};
    static const nd_slot adagrad[ND_MAX_SLOTS] = {{"sum"}};
    static const nd_slot lion[ND_MAX_SLOTS] = {{"exp_avg"}};
    static const nd_slot ademamix[] = {{"exp_avg"}, {"exp_avg_sq", true}, {"exp_avg_slow"}};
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

static unsigned slots(bool first, bool second, bool third)
{
    return (unsigned)first | (unsigned)second << 1 | (unsigned)third << 2;
}

unsigned nd_slots_in_use(nd_algorithm algorithm, const nd_hyper *hyper)
{
    switch (algorithm) {
    case ND_SGD:
    case ND_LARS: return slots(hyper->momentum > 0, false, false);
    case ND_RMSPROP: return slots(true, hyper->centered, hyper->momentum > 0);
    case ND_ADAGRAD:
    case ND_LION: return slots(true, false, false);
    case ND_ADEMAMIX: return slots(true, true, true);
    default: return slots(true, true, hyper->amsgrad);
    }
}
