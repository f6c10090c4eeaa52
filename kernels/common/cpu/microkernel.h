/* The inner loops of packed products, one for each dtype and instruction set.
 *
 * They all work on 32-bit words, which hold one f32, two bf16 or i16, or four i8 that are adjacent
 * along the depth. Sums are f32, or i32 for integers. */
#pragma once

#include "common/dtype.h"

enum {
    ND_PANEL_ROWS = 32,     /* of x. A panel holds their first words, then their second... */
    ND_BLOCK_LINES = 32,    /* of the weight */
    ND_STEP_WORDS = 16,     /* of the depth */
    ND_STRETCH_WORDS = 256, /* the most in one call */
};

/* Part of a line or a row. The extra step spreads neighbours over the sets of the cache. */
typedef struct {
    _Alignas(64) unsigned char bytes[(ND_STRETCH_WORDS + ND_STEP_WORDS) * sizeof(uint32_t)];
} nd_stretch;

/* Adds the product of each line with each row to sums[panel][line][row in the panel]. */
typedef struct {
    const nd_stretch *lines;
    int line_count; /* whole blocks */
    int rows;       /* the rest of their last panel is read too, and its sums may change */
    int words;      /* whole steps */
    const uint32_t *panels;
    int64_t panel_pitch; /* in words */
    uint32_t *sums;      /* aligned to 64 bytes, as the panels are */
} nd_microtask;

typedef struct {
    const char *name;
    nd_dtype dtype;
    bool (*is_supported)(void);
    void (*run)(const nd_microtask *task);
    int fewest_rows; /* with fewer, dot products of the operands as they lie are quicker */
    uint32_t flip;   /* the bits that it wants inverted in each word of a panel */
} nd_microkernel;

/* The quickest come first, and one without a name ends the list. That for f32 runs anywhere. */
extern const nd_microkernel nd_microkernels[];

/* The quickest for that dtype that this processor can run, or NULL. */
const nd_microkernel *nd_best_microkernel(nd_dtype dtype);

/* Makes nd_best_microkernel pass over those before first, so that a test can take the routes of a
 * lesser processor. No product may be running. */
void nd_allow_microkernels_from(const nd_microkernel *first);
