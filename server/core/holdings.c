#include "server/core/holdings.h"

#include <stdlib.h>

nd_status nd_holdings_add(nd_holdings *holdings, nd_block *block)
{
    if (holdings->count == holdings->capacity) {
        const size_t capacity = ND_MAX(2 * holdings->capacity, 8);
        nd_block **grown = reallocarray(holdings->blocks, capacity, sizeof(nd_block *));
        if (!grown) {
            nd_block_drop(block);
            return nd_no_host_memory();
        }
        holdings->blocks = grown;
        holdings->capacity = capacity;
    }
    holdings->blocks[holdings->count++] = block;
    return nd_ok();
}

void nd_holdings_trim(nd_holdings *holdings, size_t count)
{
    while (holdings->count > count)
        nd_block_drop(holdings->blocks[--holdings->count]);
    if (count > 0) return;
    free(holdings->blocks);
    *holdings = (nd_holdings){0};
}
