/* numctl's command line. */
#pragma once

#include "clients/cli/files/files.h"

/* Each command takes some of these groups of options. */
enum {
    ND_TAKES_OUTPUT = 1,
    ND_TAKES_DTYPE = 2,
    ND_TAKES_FILES = 4,
    ND_TAKES_FACTORING = 8,
    ND_TAKES_PREFIX = 16,
    ND_TAKES_PARAMS = 32,
    ND_TAKES_PAGED = 64,
    ND_TAKES_PACKING = 128,
    ND_TAKES_MODEL = 256,
    ND_TAKES_CHECKPOINT = 512
};

/* The values of an option that may be repeated. */
typedef struct {
    const char *items[64];
    int count;
} nd_patterns;

/* Strings are borrowed from the command line, and NULL if they are not given. */
typedef struct {
    const char *url, *client, *token, *ca_file;
    int64_t connections; /* 0 for the library's choice */
    bool help, version;

    const char *output;
    nd_dtype dtype; /* ND_DTYPE_COUNT leaves tensors as they are */
    nd_read_options reading;

    nd_choice upper; /* ND_DETECT leaves the triangle to the daemon */
    bool unchecked;
    const char *jitter, *tries, *precision;

    const char *prefix;
    bool params, paged;

    int64_t step, rank; /* NUMD_NEWEST and NUMD_NO_RANK if they are not given */
    const char *part;

    const char *format; /* never NULL */
    int64_t block_size;
    bool nested;
    nd_patterns only, keep;
    nd_choice conv1d;

    char **words; /* the command, then its operands */
    int word_count;
    uint64_t given; /* a bit for each option that was */
} nd_options;

/* Reorders argv. A failure is bad usage. */
nd_status nd_options_parse(int argc, char **argv, nd_options *out);
/* Refuses an option that is in none of those groups, and is not for every command. */
nd_status nd_options_check(const nd_options *options, const char *command, unsigned groups);
void nd_options_print_help(FILE *out);
