/* Blocks that are held together and dropped together. Start it at {0}. */
#pragma once

#include "server/core/block.h"

typedef struct {
    nd_block **blocks;
    size_t count, capacity;
} nd_holdings;

/* Takes over the caller's hold on block, even if it fails. */
nd_status nd_holdings_add(nd_holdings *holdings, nd_block *block);
/* Drops all but the first count. With 0 it is as new, and owns nothing. */
void nd_holdings_trim(nd_holdings *holdings, size_t count);
