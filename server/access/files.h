/* The small files that an operator names: the config, and the certificate with its key. */
#pragma once

#include "common/text.h"

/* Appends the whole file. The caller frees *out whatever the outcome. */
nd_status nd_read_small_file(const char *path, nd_text *out);

/* PEM. Both are empty for a daemon without TLS. */
typedef struct {
    nd_text certificate, key;
} nd_tls;

/* Both paths are given, or both are NULL. The caller frees *out whatever the outcome. */
nd_status nd_tls_read(const char *certificate, const char *key, nd_tls *out);
void nd_tls_free(nd_tls *tls);
