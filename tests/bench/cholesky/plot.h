#pragma once

#include "tests/bench/cholesky/measure.h"

/* Writes an SVG chart with a pair of bars for each shape: how many times as fast as cuSOLVER. */
nd_status plot_ratios(const char *path, const char *card, const char *const *shapes,
                      const comparison *results, size_t count);
