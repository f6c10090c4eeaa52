/* Where the CPU's blocks come from. Touching fresh memory costs more than most kernels do, so some
 * freed memory is kept for reuse. glibc would keep it for each thread apart, and so could keep many
 * times what was ever in use; here, what is kept is bounded for the whole process. Thread-safe. */
#pragma once

#include "common/status.h"

#define ND_HUGE_PAGE (2 * ND_MIB)

/* Before any thread starts. Has glibc map large allocations one by one and keep little of the rest,
 * whichever the back end. */
void nd_malloc_configure(void);

/* Not cleared; aligned to 256 bytes. */
nd_status nd_cpu_memory_alloc(size_t bytes, void **out);
/* Accepts NULL. */
void nd_cpu_memory_free(void *block);
/* Gives back the blocks that have been kept for longer than this. */
void nd_cpu_memory_release(double seconds);
