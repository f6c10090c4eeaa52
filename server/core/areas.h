/* A staging area is memory that a caller on the daemon's host has mapped, and through which the
 * tensors of its requests and their replies pass. It belongs to one client and serves one request
 * at a time.
 *
 * An area holds nothing between requests that the daemon needs, so an idle one can go at any
 * moment: when its lease has ended, when it has not been used for a while, or when a charge needs
 * its room. The caller's mapping stays valid, so it can still finish reading a reply. The caller
 * may write to an area at any moment too, so nothing in one is trusted. Thread-safe. */
#pragma once

#include "server/core/block.h"

typedef struct nd_area nd_area;

/* The most bytes that a client's areas in the device's memory, or in the host's, have together. */
uint64_t nd_areas_limit(const nd_heap *heap, bool on_device);

/* Makes an idle area of zeros, and a ticket for it. Its id is that of its slab. */
nd_status nd_area_offer(nd_heap *heap, bool on_device, uint64_t bytes, nd_mapping *out);

/* Takes an idle area for one request. Whoever has it holds its client until giving it back. */
nd_status nd_area_take(nd_heap *heap, const char *id, nd_area **out);
/* No kernel may be using it, nor any copy but its own. Accepts NULL. */
void nd_area_give_back(nd_area *area);

/* These are for whoever has taken the area. */
uint64_t nd_area_bytes(const nd_area *area);
/* Gives NULL unless the area is in the device's memory, where kernels can use it in place. */
char *nd_area_device_data(const nd_area *area);
/* These start a copy to the whole of a block, and from a part of one. The block must last, and its
 * memory must stay where it is, until nd_area_wait. */
nd_status nd_area_read(nd_area *area, uint64_t at, nd_block *block);
nd_status nd_area_write(nd_area *area, uint64_t at, const nd_block *block, uint64_t offset,
                        uint64_t bytes);
nd_status nd_area_wait(nd_area *area);

/* Frees the idle areas that nobody wants any more. One thread calls this now and then. */
void nd_areas_tidy(nd_memory *memory);
/* Frees all of a client's areas that are idle. */
void nd_areas_clear(nd_heap *heap);
/* Has the form of an nd_reclaimer's function, whose context is the memory. */
bool nd_areas_reclaim(void *memory, const nd_account *account);
