#include "server/http/exposition.h"

#include <stdio.h>
#include <string.h>

nd_metric nd_metric_begin(nd_text *text, const char *prefix, const char *name, const char *type,
                          const char *help)
{
    nd_metric metric = {text};
    snprintf(metric.name, sizeof metric.name, "%s%s", prefix, name);
    nd_text_print(text, "# HELP %s %s\n# TYPE %s %s\n", metric.name, help, metric.name, type);
    return metric;
}

static void print_escaped(nd_text *text, const char *value)
{
    for (;; value++) {
        const size_t plain = strcspn(value, "\\\"\n");
        nd_text_append(text, value, plain);
        value += plain;
        if (!*value) return;
        nd_text_print(text, "\\%c", *value == '\n' ? 'n' : *value);
    }
}

static void print_sample(const nd_metric *metric, const char *suffix, nd_labels labels,
                         double value)
{
    nd_text *text = metric->text;
    nd_text_print(text, "%s%s", metric->name, suffix);
    bool labelled = false;
    for (const char *const *label = labels; *label; label += 2) {
        if (!label[1][0]) continue;
        nd_text_print(text, "%s%s=\"", labelled ? "\"," : "{", label[0]);
        print_escaped(text, label[1]);
        labelled = true;
    }
    nd_text_print(text, "%s %.15g\n", labelled ? "\"}" : "", value);
}

void nd_metric_add(const nd_metric *metric, nd_labels labels, double value)
{
    print_sample(metric, "", labels, value);
}

void nd_metric_add_histogram(const nd_metric *metric, const char *client,
                             const nd_histogram *histogram)
{
    uint64_t count = 0;
    for (size_t i = 0; i < ND_BUCKETS; i++) {
        char bound[16] = "+Inf";
        if (i < ND_BUCKETS - 1) snprintf(bound, sizeof bound, "%g", nd_bucket_bounds[i]);
        count += histogram->counts[i];
        print_sample(metric, "_bucket", (nd_labels){"client", client, "le", bound, NULL},
                     (double)count);
    }
    nd_labels labels = {"client", client, NULL};
    print_sample(metric, "_sum", labels, (double)histogram->microseconds / 1e6);
    print_sample(metric, "_count", labels, (double)count);
}
