/* Writes Prometheus's text format: a metric's heading, and then all of its samples. */
#pragma once

#include "common/text.h"
#include "server/core/usage.h"

#define ND_EXPOSITION_MEDIA_TYPE "text/plain; version=0.0.4; charset=utf-8"

typedef struct {
    nd_text *text;
    char name[64];
} nd_metric;

/* Name, value, ..., NULL. A label with an empty value is left out. */
typedef const char *const nd_labels[];

/* Its name is prefix and name joined. type is "counter", "gauge" or "histogram". */
nd_metric nd_metric_begin(nd_text *text, const char *prefix, const char *name, const char *type,
                          const char *help);
void nd_metric_add(const nd_metric *metric, nd_labels labels, double value);
void nd_metric_add_histogram(const nd_metric *metric, const char *client,
                             const nd_histogram *histogram);
