// The part of the CUDA runtime that torch needs for memory, copies, streams and events.
// build.py adds a stub for every other function, which reports its name and fails.

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DEVICES = 2, PAGE = 4096, VERSION = 13000 };
static const size_t ADDRESS_SPACE = (size_t)1 << 38;
static const size_t CARD_BYTES = (size_t)16 << 30;

// `Counts` in __init__.py reads this.
struct {
    int64_t syncs;
    int64_t pinned_bytes;
    int64_t has_context[DEVICES];
} simulated_counts;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int current_device;
static __thread cudaError_t last_error;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static cudaError_t fail(cudaError_t error) { return last_error = error; }
static void need_context(void) { simulated_counts.has_context[current_device] = 1; }

int simulated_gap(const char *name) {
    fprintf(stderr, "The simulated CUDA runtime lacks %s.\n", name);
    // A kernel's launch returns nothing, so torch asks for the last error after it.
    bool is_launch = strstr(name, "CallConfiguration") || strstr(name, "cudaLaunch");
    return is_launch ? fail(cudaErrorNotSupported) : cudaErrorNotSupported;
}

// Devices and errors

cudaError_t cudaGetDeviceCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = !visible || strchr(visible, ',') ? DEVICES : *visible != '\0';
    return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    int count;
    cudaGetDeviceCount(&count);
    if (device < 0 || device >= count) return fail(cudaErrorInvalidDevice);
    current_device = device;
    need_context();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated GPU",
        .major = 9,
        .totalGlobalMem = CARD_BYTES,
        .multiProcessorCount = 1,
        .warpSize = 32,
    };
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
    *can_access = false;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorNotSupported ? "not simulated" : "refused by the simulated runtime";
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Device memory. Its addresses fault, and its bytes lie at the same offset in `contents`.

static char *addresses;
static char *contents;
static size_t allocated;

__attribute__((constructor)) static void reserve_memory(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    addresses = mmap(NULL, ADDRESS_SPACE, PROT_NONE, flags, -1, 0);
    contents = mmap(NULL, ADDRESS_SPACE, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (addresses == MAP_FAILED || contents == MAP_FAILED) {
        perror("The simulated CUDA runtime can't reserve its addresses");
        abort();
    }
    pthread_atfork(lock, unlock, unlock);
}

static bool is_on_device(const void *pointer) {
    return (uintptr_t)pointer - (uintptr_t)addresses < ADDRESS_SPACE;
}

void *simulated_host_view(const void *pointer) {
    return is_on_device(pointer) ? contents + ((char *)pointer - addresses) : (void *)pointer;
}

// The page before a block holds its size. No address is used twice.
static size_t *size_of(void *block) { return simulated_host_view((char *)block - PAGE); }

cudaError_t cudaMalloc(void **block, size_t size) {
    need_context();
    if (size > CARD_BYTES) return fail(cudaErrorMemoryAllocation);
    size = (size + PAGE - 1) / PAGE * PAGE;
    size_t offset = __atomic_fetch_add(&allocated, PAGE + size, __ATOMIC_RELAXED) + PAGE;
    if (offset + size > ADDRESS_SPACE) return fail(cudaErrorMemoryAllocation);
    *block = addresses + offset;
    *size_of(*block) = size;
    return cudaSuccess;
}

cudaError_t cudaFree(void *block) {
    need_context();
    if (block) madvise(simulated_host_view(block), *size_of(block), MADV_DONTNEED);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = CARD_BYTES;
    *total_bytes = CARD_BYTES;
    return cudaSuccess;
}

// Pinned memory

struct pinned {
    char *start;
    size_t size;
    struct pinned *next;
};

static struct pinned *pinned_ranges;

// Return the link to the range that holds `pointer`, or the list's end. The caller has the lock.
static struct pinned **find_pinned(const void *pointer) {
    struct pinned **link = &pinned_ranges;
    while (*link && (uintptr_t)pointer - (uintptr_t)(*link)->start >= (*link)->size) {
        link = &(*link)->next;
    }
    return link;
}

static bool is_pinned(const void *pointer) {
    lock();
    bool is_found = *find_pinned(pointer) != NULL;
    unlock();
    return is_found;
}

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
    need_context();
    if (!size || flags > 2 * cudaHostRegisterReadOnly - 1) return fail(cudaErrorInvalidValue);
    if (is_pinned(start)) return fail(cudaErrorHostMemoryAlreadyRegistered);
    struct pinned *range = malloc(sizeof *range);
    lock();
    *range = (struct pinned){start, size, pinned_ranges};
    pinned_ranges = range;
    simulated_counts.pinned_bytes += size;
    unlock();
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    need_context();
    lock();
    struct pinned **link = find_pinned(start);
    struct pinned *range = *link;
    if (range) {
        *link = range->next;
        simulated_counts.pinned_bytes -= range->size;
    }
    unlock();
    if (!range) return fail(cudaErrorHostMemoryNotRegistered);
    free(range);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
    if (posix_memalign(start, PAGE, size + 1)) return fail(cudaErrorMemoryAllocation);
    return cudaHostRegister(*start, size + 1, 0);
}

cudaError_t cudaFreeHost(void *start) {
    cudaError_t error = cudaHostUnregister(start);
    free(start);
    return error;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (is_pinned(pointer)) found->type = cudaMemoryTypeHost;
    if (is_on_device(pointer)) found->type = cudaMemoryTypeDevice;
    return cudaSuccess;
}

// Copies. One from a device to pinned memory is held back until its stream is waited for.

struct position {  // A place in a stream. An event is one of these.
    int device;
    cudaStream_t stream;
    uint64_t copies_before;
};

struct copy {
    struct position position;
    void *target;
    size_t size;
    struct copy *next;
    char bytes[];
};

static struct copy *pending_copies;
static struct copy **pending_end = &pending_copies;
static uint64_t copy_count;

static struct position end_of(cudaStream_t stream) {
    // A created stream is the address of its device's number.
    bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
    int device = is_default ? current_device : *(int *)stream;
    uint64_t count = __atomic_load_n(&copy_count, __ATOMIC_RELAXED);
    return (struct position){device, is_default ? NULL : stream, count};
}

// Land the copies before `end`: those of its stream, or of all streams on its device.
static void land(struct position end, bool on_all_streams) {
    lock();
    struct copy **link = &pending_copies;
    while (*link) {
        struct copy *copy = *link;
        struct position at = copy->position;
        bool is_covered = at.device == end.device && (on_all_streams || at.stream == end.stream);
        if (is_covered && at.copies_before < end.copies_before) {
            if (*find_pinned(copy->target)) memcpy(copy->target, copy->bytes, copy->size);
            *link = copy->next;
            free(copy);
        } else {
            link = &copy->next;
        }
    }
    pending_end = link;
    unlock();
}

static cudaError_t wait_for(struct position end, bool on_all_streams) {
    __atomic_fetch_add(&simulated_counts.syncs, 1, __ATOMIC_RELAXED);
    land(end, on_all_streams);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(
    void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream
) {
    need_context();
    if (!(is_on_device(source) && is_pinned(target))) {
        memmove(simulated_host_view(target), simulated_host_view(source), size);
        return cudaSuccess;
    }
    struct copy *copy = malloc(sizeof *copy + size);
    memcpy(copy->bytes, simulated_host_view(source), size);
    copy->target = target;
    copy->size = size;
    copy->next = NULL;
    lock();
    copy->position = end_of(stream);
    copy_count++;
    *pending_end = copy;
    pending_end = &copy->next;
    unlock();
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(target, source, size, kind, NULL);
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaDeviceSynchronize(void) {
    need_context();
    return wait_for(end_of(NULL), true);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    need_context();
    int *device = malloc(sizeof *device);
    *device = current_device;
    *stream = (cudaStream_t)device;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(end_of(stream), false); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    land(end_of(stream), false);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof(struct position));
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    *(struct position *)event = end_of(stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return wait_for(*(struct position *)event, false);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    land(*(struct position *)event, false);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return cudaEventQuery(event);  // A later wait for `stream` must find those copies done.
}

// No stream ever captures a graph.

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
    cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
    size_t *count
) {
    return cudaStreamIsCapturing(stream, status);
}

// torch's libraries register their kernels as they load.

void **__cudaRegisterFatBinary(void *binary) { return NULL; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}

// The driver, which torch asks whether a device has a context.

int cuInit(unsigned flags) { return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = simulated_counts.has_context[device];
    return 0;
}

int cuCtxGetCurrent(void **context) {
    *context = simulated_counts.has_context[current_device] ? &simulated_counts : NULL;
    return 0;
}

static int unknown_entry_point(void) { return simulated_gap("a function of the driver"); }

cudaError_t cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags,
    enum cudaDriverEntryPointQueryResult *result
) {
    *function = unknown_entry_point;
    if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = cuDevicePrimaryCtxGetState;
    if (!strcmp(name, "cuCtxGetCurrent")) *function = cuCtxGetCurrent;
    if (strstr(name, "cuLogs")) *function = NULL;  // torch does without the driver's log.
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}
