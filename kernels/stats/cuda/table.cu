#include "kernels/stats/cuda/stats.cuh"

const nd_stats_kernels nd_stats_cuda = {nd::stats::quantiles, nd::stats::count_bins,
                                        nd::stats::histogram};
