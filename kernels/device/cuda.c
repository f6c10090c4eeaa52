/* A CUDA card as a device. A process opens at most one, so a fault stays on one card. */
#include "kernels/device/cuda.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "kernels/device/backends.h"
#include "kernels/device/cuda_memory.h"
#include "kernels/device/cuda_shared.h"

/* Waking a blocked thread can take hundreds of microseconds, so a wait first spins. It spins for
 * longer if it is urgent, or if few other threads are doing so. */
#define SPIN_SECONDS 1e-3
#define LONG_SPIN_SECONDS 20e-3
#define CORES_PER_SPINNER 4

/* Work that can be cancelled has from one to two times so many launches queued. */
enum { LAUNCHES_PER_CHECKPOINT = 16 };

typedef struct cuda_stream {
    nd_stream base;
    /* A priority is fixed when a stream is made, so there is one for each that has been wanted. */
    cudaStream_t by_priority[ND_PRIORITY_COUNT];
    cudaStream_t native; /* the one in use */
    cudaEvent_t drained;
    nd_event *checkpoints[2]; /* for pacing; they take turns */
    int64_t launches;         /* that were paced, since the last wait or mark */
    cublasHandle_t blas;
    struct cuda_stream *next_spare;
} cuda_stream;

typedef struct {
    nd_device base;
    int ordinal;
    nd_cuda_memory memory;
    atomic_int spare_spinners;
    /* Closed streams wait here for reuse: destroying a cuBLAS handle stops the whole device. */
    pthread_mutex_t spare_lock;
    cuda_stream *spares;
} cuda_device;

static atomic_bool poisoned;

static bool is_sticky(cudaError_t error)
{
    static const int codes[] = {214, 226, 700, 702, 710, 714, 715,
                                716, 717, 718, 719, 721, 810, 911};
    for (size_t i = 0; i < ND_COUNT(codes); i++)
        if ((int)error == codes[i]) return true;
    return false;
}

nd_status nd_cuda_check(cudaError_t error, const char *doing)
{
    if (error == cudaSuccess) return nd_ok();
    cudaGetLastError(); /* or this thread's next launch would report it again */
    if (is_sticky(error)) atomic_store(&poisoned, true);
    return nd_fail(error == cudaErrorMemoryAllocation ? ND_OUT_OF_MEMORY : ND_DEVICE_ERROR,
                   "%s: %s", doing, cudaGetErrorString(error));
}

nd_status nd_cublas_check(cublasStatus_t error, const char *doing)
{
    if (error == CUBLAS_STATUS_SUCCESS) return nd_ok();
    ND_TRY(nd_cuda_check(cudaGetLastError(), doing));
    return nd_fail(error == CUBLAS_STATUS_ALLOC_FAILED ? ND_OUT_OF_MEMORY : ND_DEVICE_ERROR,
                   "%s: %s", doing, cublasGetStatusString(error));
}

/* CUDA's current card is per thread, and every connection brings a new thread. */
static cuda_device *enter(nd_device *base)
{
    static _Thread_local bool entered;
    cuda_device *device = (cuda_device *)base;
    if (!entered) entered = cudaSetDevice(device->ordinal) == cudaSuccess;
    return device;
}

cudaStream_t nd_cuda_stream(nd_stream *stream)
{
    enter(stream->device);
    return ((cuda_stream *)stream)->native;
}

nd_status nd_cuda_blas(nd_stream *stream, void *workspace, size_t bytes, cublasHandle_t *out)
{
    cublasHandle_t *own = &((cuda_stream *)stream)->blas;
    cudaStream_t native = nd_cuda_stream(stream);
    if (!*own) {
        cublasHandle_t created;
        ND_TRY(nd_cublas_check(cublasCreate(&created), "starting cuBLAS"));
        *own = created;
    }
    *out = *own;
    /* In this order: setting the stream drops the workspace. */
    ND_TRY(nd_cublas_check(cublasSetStream(*out, native), "giving cuBLAS its stream"));
    return nd_cublas_check(cublasSetWorkspace(*out, workspace, bytes), "giving cuBLAS memory");
}

static nd_status cuda_alloc(nd_device *device, size_t bytes, void **out)
{
    return nd_cuda_memory_alloc(&enter(device)->memory, bytes, out);
}

static nd_status cuda_alloc_paged(nd_device *device, size_t bytes, void **out)
{
    return nd_cuda_memory_alloc_paged(&enter(device)->memory, bytes, out);
}

static void cuda_free(nd_device *device, void *memory)
{
    nd_cuda_memory_free(&enter(device)->memory, memory);
}

static void cuda_tidy(nd_device *device)
{
    nd_cuda_memory_tidy(&enter(device)->memory, device->memory);
}

static nd_status cuda_alloc_shared(nd_stream *stream, size_t bytes, nd_shared *out)
{
    cuda_device *device = enter(stream->device);
    nd_status st = nd_cuda_shared_alloc(bytes, out);
    if (st.code == ND_OUT_OF_MEMORY) {
        nd_cuda_memory_release(&device->memory);
        st = nd_cuda_shared_alloc(bytes, out);
    }
    if (st.code) return st;
    st = nd_stream_fill(stream, out->data, 0, bytes);
    if (!st.code) st = nd_stream_wait(stream);
    if (st.code) nd_cuda_shared_free(out);
    return st;
}

static void cuda_free_shared(nd_device *device, const nd_shared *shared)
{
    enter(device);
    nd_cuda_shared_free(shared);
}

static nd_status cuda_export_shared(nd_device *device, const nd_shared *shared, int *descriptor)
{
    enter(device);
    return nd_cuda_shared_export(shared, descriptor);
}

static nd_status cuda_alloc_pinned(nd_device *device, size_t bytes, void **out)
{
    enter(device);
    return nd_cuda_check(cudaHostAlloc(out, bytes, cudaHostAllocMapped), "pinning host memory");
}

static void cuda_free_pinned(nd_device *device, void *memory)
{
    enter(device);
    cudaFreeHost(memory);
}

static bool cuda_pin(nd_device *device, void *memory, size_t bytes)
{
    enter(device);
    return !nd_cuda_check(cudaHostRegister(memory, bytes, cudaHostRegisterDefault), "pinning").code;
}

static void cuda_unpin(nd_device *device, void *memory)
{
    enter(device);
    nd_cuda_check(cudaHostUnregister(memory), "unpinning");
}

static nd_status cuda_open_event(nd_device *device, nd_event **out)
{
    enter(device);
    cudaEvent_t event = NULL;
    const unsigned flags = cudaEventBlockingSync | cudaEventDisableTiming;
    const nd_status st = nd_cuda_check(cudaEventCreateWithFlags(&event, flags), "making an event");
    *out = (nd_event *)event;
    return st;
}

static void cuda_close_event(nd_device *device, nd_event *event)
{
    enter(device);
    if (event) cudaEventDestroy((cudaEvent_t)event);
}

static nd_status record(nd_stream *stream, nd_event *event)
{
    return nd_cuda_check(cudaEventRecord((cudaEvent_t)event, nd_cuda_stream(stream)),
                         "marking a stream");
}

static nd_status cuda_mark(nd_stream *stream, nd_event *event)
{
    ((cuda_stream *)stream)->launches = 0;
    return record(stream, event);
}

static cudaError_t spin(nd_event *event, double seconds)
{
    const double give_up = nd_now() + seconds;
    cudaError_t state;
    do
        state = cudaEventQuery((cudaEvent_t)event);
    while (state == cudaErrorNotReady && nd_now() < give_up);
    return state;
}

static nd_status cuda_wait_event(nd_device *base, nd_event *event)
{
    cuda_device *device = enter(base);
    cudaError_t state = spin(event, SPIN_SECONDS);
    if (state == cudaErrorNotReady) {
        if (device->spare_spinners-- > 0) state = spin(event, LONG_SPIN_SECONDS);
        device->spare_spinners++;
    }
    if (state == cudaErrorNotReady) state = cudaEventSynchronize((cudaEvent_t)event);
    return nd_cuda_check(state, "waiting for the GPU");
}

nd_status nd_cuda_pace(nd_stream *stream)
{
    cuda_stream *own = (cuda_stream *)stream;
    if (stream->cancelled && ++own->launches % LAUNCHES_PER_CHECKPOINT == 0) {
        const int64_t turn = own->launches / LAUNCHES_PER_CHECKPOINT;
        ND_TRY(record(stream, own->checkpoints[turn % 2]));
        /* The card has launches left to run meanwhile, so this need not spin for long. */
        nd_event *behind = own->checkpoints[(turn - 1) % 2];
        if (turn > 1 && spin(behind, SPIN_SECONDS) != cudaSuccess)
            ND_TRY(nd_cuda_check(cudaEventSynchronize((cudaEvent_t)behind), "waiting for the GPU"));
    }
    return nd_stream_check_cancelled(stream);
}

static nd_status cuda_wait(nd_stream *stream)
{
    ((cuda_stream *)stream)->launches = 0;
    nd_event *drained = (nd_event *)((cuda_stream *)stream)->drained;
    const double give_up = stream->urgent ? nd_now() + LONG_SPIN_SECONDS : 0;
    cudaError_t state;
    do
        state = cudaStreamQuery(nd_cuda_stream(stream));
    while (state == cudaErrorNotReady && nd_now() < give_up);
    if (state != cudaErrorNotReady) return nd_cuda_check(state, "waiting for the GPU");
    ND_TRY(cuda_mark(stream, drained));
    return cuda_wait_event(stream->device, drained);
}

static void destroy_stream(cuda_stream *stream)
{
    if (stream->blas) cublasDestroy(stream->blas);
    if (stream->drained) cudaEventDestroy(stream->drained);
    for (size_t i = 0; i < ND_COUNT(stream->checkpoints); i++)
        cuda_close_event(stream->base.device, stream->checkpoints[i]);
    for (size_t i = 0; i < ND_PRIORITY_COUNT; i++)
        if (stream->by_priority[i]) cudaStreamDestroy(stream->by_priority[i]);
    free(stream);
}

static nd_status cuda_set_priority(nd_stream *base, nd_priority priority)
{
    enter(base->device);
    cuda_stream *stream = (cuda_stream *)base;
    if (!stream->by_priority[priority]) {
        int least = 0, greatest = 0;
        cudaStream_t made = NULL;
        cudaError_t error = cudaDeviceGetStreamPriorityRange(&least, &greatest);
        const int level = least + (greatest - least) * (int)priority / ND_HIGH;
        if (error == cudaSuccess)
            error = cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, level);
        ND_TRY(nd_cuda_check(error, "making a stream"));
        stream->by_priority[priority] = made;
    }
    stream->native = stream->by_priority[priority];
    return nd_ok();
}

static nd_status cuda_open_stream(nd_device *base, nd_stream **out)
{
    cuda_device *device = enter(base);
    pthread_mutex_lock(&device->spare_lock);
    cuda_stream *stream = device->spares;
    if (stream) device->spares = stream->next_spare;
    pthread_mutex_unlock(&device->spare_lock);

    if (!stream) {
        stream = calloc(1, sizeof *stream);
        if (!stream) return nd_no_host_memory();
        stream->base.device = base;
        nd_event *drained = NULL;
        nd_status st = cuda_open_event(base, &drained);
        stream->drained = (cudaEvent_t)drained;
        for (size_t i = 0; i < ND_COUNT(stream->checkpoints) && !st.code; i++)
            st = cuda_open_event(base, &stream->checkpoints[i]);
        if (!st.code) st = cuda_set_priority(&stream->base, ND_NORMAL);
        if (st.code) {
            destroy_stream(stream);
            return st;
        }
    }
    *out = &stream->base;
    return nd_ok();
}

static void cuda_close_stream(nd_stream *base)
{
    cuda_device *device = (cuda_device *)base->device;
    cuda_stream *stream = (cuda_stream *)base;
    stream->native = stream->by_priority[ND_NORMAL];
    pthread_mutex_lock(&device->spare_lock);
    stream->next_spare = device->spares;
    device->spares = stream;
    pthread_mutex_unlock(&device->spare_lock);
}

static nd_status cuda_copy(nd_stream *stream, void *dst, const void *src, size_t bytes)
{
    return nd_cuda_check(
        cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, nd_cuda_stream(stream)), "copying");
}

static nd_status cuda_fill(nd_stream *stream, void *dst, uint8_t byte, size_t bytes)
{
    return nd_cuda_check(cudaMemsetAsync(dst, byte, bytes, nd_cuda_stream(stream)), "filling");
}

static bool cuda_healthy(nd_device *device)
{
    (void)device;
    return !atomic_load(&poisoned);
}

static void cuda_close(nd_device *base)
{
    cuda_device *device = enter(base);
    while (device->spares) {
        cuda_stream *stream = device->spares;
        device->spares = stream->next_spare;
        destroy_stream(stream);
    }
    nd_cuda_memory_close(&device->memory);
    pthread_mutex_destroy(&device->spare_lock);
    free(device);
}

static nd_status describe_card(cuda_device *device)
{
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaErrorInsufficientDriver)
        return nd_fail(ND_UNAVAILABLE, "no NVIDIA driver for CUDA %d.%d or later is installed",
                       CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    ND_TRY(nd_cuda_check(error, "looking for a GPU"));
    if (device->ordinal >= count)
        return nd_fail(ND_UNAVAILABLE, "there is no GPU %d; the last one is %d", device->ordinal,
                       count - 1);

    struct cudaDeviceProp card;
    ND_TRY(nd_cuda_check(cudaGetDeviceProperties(&card, device->ordinal), "describing the GPU"));
    if (card.major < 8)
        return nd_fail(ND_UNAVAILABLE, "%s has compute capability %d.%d; numd needs 8.0 or later",
                       card.name, card.major, card.minor);
    nd_device *base = &enter(&device->base)->base;
    snprintf(base->name, sizeof base->name, "%.127s", card.name);
    char *uuid = base->uuid + sprintf(base->uuid, "GPU");
    for (int i = 0; i < 16; i++) {
        const bool new_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        uuid += sprintf(uuid, new_group ? "-%02x" : "%02x", (unsigned char)card.uuid.bytes[i]);
    }
    int ratio = 2;
    cudaDeviceGetAttribute(&ratio, cudaDevAttrSingleToDoublePrecisionPerfRatio, device->ordinal);
    base->f64_slowness = ND_MAX(ratio / 2, 1);
    base->processors = card.multiProcessorCount;
    base->capability = 10 * card.major + card.minor;
    base->shared_per_block = card.sharedMemPerBlockOptin;
    /* The rest is for the context, the kernels and cuBLAS. */
    base->memory = card.totalGlobalMem - ND_MIN(ND_GIB, card.totalGlobalMem / 8);
    int integrated = 0;
    cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, device->ordinal);
    /* An integrated GPU's memory is the host's, which also has the host's budget to meet. */
    if (integrated) base->memory = ND_MIN(base->memory, nd_host_memory_for_device());
    return nd_ok();
}

/* The driver reports a lack of hardware queues as one of memory, even on a card that is empty. */
static nd_status card_is_taken(int ordinal, const nd_status *cause)
{
    return nd_fail(ND_OUT_OF_MEMORY,
                   "GPU %d has no memory or no hardware queues left (%s). If it has memory free, "
                   "run fewer daemons on it, or run them with CUDA_DEVICE_MAX_CONNECTIONS=8",
                   ordinal, cause->message);
}

nd_status nd_cuda_open(int ordinal, nd_device **out)
{
    /* With the default of 8 hardware queues, the ninth stream would wait behind the first. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

    cuda_device *device = malloc(sizeof *device);
    if (!device) return nd_no_host_memory();
    *device = (cuda_device){
        .base = {.backend = ND_BACKEND_CUDA,
                 .asynchronous = true,
                 .alloc = cuda_alloc,
                 .alloc_paged = cuda_alloc_paged,
                 .free = cuda_free,
                 .alloc_pinned = cuda_alloc_pinned,
                 .free_pinned = cuda_free_pinned,
                 .pin = cuda_pin,
                 .unpin = cuda_unpin,
                 .alloc_shared = cuda_alloc_shared,
                 .free_shared = cuda_free_shared,
                 .export_shared = cuda_export_shared,
                 .open_stream = cuda_open_stream,
                 .close_stream = cuda_close_stream,
                 .set_priority = cuda_set_priority,
                 .copy = cuda_copy,
                 .fill = cuda_fill,
                 .wait = cuda_wait,
                 .open_event = cuda_open_event,
                 .close_event = cuda_close_event,
                 .mark = cuda_mark,
                 .wait_event = cuda_wait_event,
                 .tidy = cuda_tidy,
                 .healthy = cuda_healthy,
                 .close = cuda_close},
        .ordinal = ordinal,
        .spare_spinners = nd_host_cores() / CORES_PER_SPINNER,
        .spare_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    nd_status st = describe_card(device);
    if (!st.code) st = nd_cuda_memory_open(&device->memory, ordinal);
    if (!st.code) device->base.shared_granule = nd_cuda_shared_open(ordinal);
    if (device->base.shared_granule) device->base.shared_kind = "cuda_vmm";
    if (!st.code) st = nd_cuda_load_kernels(&device->base);
    if (st.code) {
        cuda_close(&device->base);
        return st.code == ND_OUT_OF_MEMORY ? card_is_taken(ordinal, &st) : st;
    }
    *out = &device->base;
    return nd_ok();
}
