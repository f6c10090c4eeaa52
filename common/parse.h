/* Scalars as they are typed in flags, variables and queries. Each parser takes the whole text or
 * fails with bad_argument, and then leaves *out alone. */
#pragma once

#include "common/status.h"

ND_BEGIN_C

/* true, false, 1, 0, yes, no, on or off, in any case. */
nd_status nd_parse_bool(const char *text, bool *out);
nd_status nd_parse_integer(const char *text, int64_t *out);
/* Finite values only. */
nd_status nd_parse_real(const char *text, double *out);
/* "4096", "512MiB", "1.5 GB". K, M, G and T alone are powers of 1024. */
nd_status nd_parse_size(const char *text, uint64_t *out);

/* "1.5 GiB". Returned by value: use nd_size_show(n).text as an argument. */
typedef struct {
    char text[24];
} nd_size_text;
nd_size_text nd_size_show(uint64_t bytes);

ND_END_C
