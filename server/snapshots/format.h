/* A snapshot's file: its name, its checksum, and the writing and reading of its contents.
 * docs/operate/snapshots.md describes the format. Files of every earlier format must keep
 * opening. */
#pragma once

#include "common/text.h"
#include "server/core/client.h"

/* Format 2 adds pruners. A file without any says 1, so that an older numd still opens it. */
#define ND_SNAPSHOT_FORMAT 2

/* What passes to or from the file at once. It stays in the processor's cache while it is hashed. */
#define ND_SNAPSHOT_PIECE (512 * ND_KIB)

/* Before a buffer's name, in the metadata. */
#define ND_TTL_PREFIX "ttl/"
#define ND_MAPPABLE_PREFIX "mappable/"
#define ND_SLAB_PREFIX "slab/"
/* With an optimizer's name and a slash, before each tensor and each key of its state file. No
 * buffer's name starts with a slash, and no optimizer's holds one. */
#define ND_OPTIMIZER_PREFIX "/optimizers/"
/* A pruner's tensors and its one key have this prefix in the same way. */
#define ND_PRUNER_PREFIX "/pruners/"
#define ND_PRUNER_KEY "definition"
/* Only a snapshot that a stop has written has this key. */
#define ND_CLAIMS_KEY "/claims"

/* ---- Names ---- */

#define ND_SNAPSHOT_SUFFIX ".snapshot.safetensors"
#define ND_PARTIAL_SUFFIX ".snapshot.partial"
/* Beside the snapshots, the folder of the runs' checkpoints. */
#define ND_RUNS_FOLDER "runs"

typedef struct {
    char text[2 * ND_MAX_LABEL + sizeof ND_SNAPSHOT_SUFFIX];
} nd_file_name;

/* A capital becomes a plus and its small letter, since some file systems ignore case. */
nd_file_name nd_snapshot_name(const char *client, const char *suffix);
/* Undoes that, up to the first of the characters in stops or the longest label. */
void nd_file_name_decode(const char *name, const char *stops, char label[ND_MAX_LABEL + 1]);
/* Finds the client from a file's name. Returns false if it is no client's name with that suffix. */
bool nd_snapshot_owner(const char *name, const char *suffix, char client[ND_MAX_LABEL + 1]);

/* ---- The checksum: XXH3 of the whole file, with its own digits read as zeros ---- */

#define ND_BLANK_CHECKSUM "0000000000000000"
#define ND_CHECKSUM_OFFSET (8 + sizeof "{\"__metadata__\":{\"checksum\":\"" - 1)

typedef struct {
    char text[sizeof ND_BLANK_CHECKSUM];
} nd_digits;

typedef struct {
    struct XXH3_state_s *state;
    uint64_t length;
} nd_checksum;

/* Call nd_checksum_close whatever the outcome. */
nd_status nd_checksum_open(nd_checksum *checksum);
void nd_checksum_add(nd_checksum *checksum, const char *bytes, size_t length);
nd_digits nd_checksum_digits(const nd_checksum *checksum);
void nd_checksum_close(nd_checksum *checksum);

/* ---- Contents ---- */

typedef struct {
    uint64_t bytes;
    nd_digits checksum;
    size_t buffers, optimizers, pruners;
    bool claims;
    bool mappable; /* some buffer is, so another process can change it unseen */
} nd_contents;

#define ND_NO_FILE (-1)

/* In the client's turn or a pause of its queue. Lists what a snapshot of it holds, and counts that
 * in *contents. What lasts only as long as a claim is listed only for a handover to the next
 * daemon. It is charged nothing: each record's charge allows for it. */
struct nd_capture;
nd_status nd_snapshot_list(nd_client *client, bool handover, struct nd_capture *capture,
                           nd_contents *contents);
/* In the client's turn. Gives a client that holds nothing all that the file holds, or nothing. */
nd_status nd_snapshot_read(nd_client *client, int file, nd_contents *out);

/* The value under ND_CLAIMS_KEY. Reading it needs the client's turn. */
void nd_snapshot_print_claims(nd_client *client, nd_text *out);
nd_status nd_snapshot_read_claims(nd_client *client, const char *text);
