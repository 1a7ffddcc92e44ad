// The calls of the driver API that gradmill makes. stand_in.h says what this is.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
enum { MAX_DEVICES = 8, TABLE_BYTES = 4096, GROUP_SIZE = 256 };

#define REQUIRE(condition)                                                                 \
    if (!(condition)) {                                                                    \
        fprintf(stderr, "CUDA stand-in: %s requires %s\n", __func__, #condition); \
        abort();                                                                           \
    }

// ---- Calls take turns ----

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static void end_turn(int *unused) { pthread_mutex_unlock(&turn); }

typedef struct {
    u64 used_bytes;
    u64 retains;
    bool crashed;
} Context;

static Context contexts[MAX_DEVICES];
static _Thread_local Context *current;

// Opens a call that needs a current context. As on a real device, a crash fails all later calls.
#define ENTER()                                                                         \
    __attribute__((cleanup(end_turn))) int held = pthread_mutex_lock(&turn); \
    REQUIRE(current)                                                                    \
    if (current->crashed) return LAUNCH_FAILED

static u64 setting(const char *name, u64 otherwise) {
    return getenv(name) ? strtoull(getenv(name), NULL, 10) : otherwise;
}

static bool has_fault(const char *fault) {
    return getenv("STAND_IN_FAULT") && !strcmp(getenv("STAND_IN_FAULT"), fault);
}

// ---- Devices and contexts ----

int cuDriverGetVersion(int *version) { return *version = has_fault("old") ? 11080 : 12000, SUCCESS; }
int cuInit(unsigned flags) { return setting("STAND_IN_DEVICES", 1) ? SUCCESS : NO_DEVICE; }
int cuDeviceGetCount(int *count) { return *count = setting("STAND_IN_DEVICES", 1), SUCCESS; }
int cuGetErrorString(int error, const char **text) { return *text = "the stand-in says no", SUCCESS; }

int cuDeviceGet(int *device, int index) {
    REQUIRE(index >= 0 && index < setting("STAND_IN_DEVICES", 1) && index < MAX_DEVICES)
    return *device = index, SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device) {
    return snprintf(name, size, "stand-in %d", device), SUCCESS;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    contexts[device].retains++;
    return *context = &contexts[device], SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    REQUIRE(contexts[device].retains > 0)
    if (setting("STAND_IN_TRACE", 0)) fprintf(stderr, "CUDA stand-in: release of device %d\n", device);
    return contexts[device].retains--, SUCCESS;
}

int cuCtxPushCurrent_v2(Context *context) {
    REQUIRE(context && context->retains > 0 && !current)
    return current = context, SUCCESS;
}

int cuCtxPopCurrent_v2(Context **context) {
    REQUIRE(current)
    return *context = current, current = NULL, SUCCESS;
}

// ---- Memory ----

// An address is an allocation's number and an offset. Numbers are never used again, and the host
// crashes if it follows one.
enum { OFFSET_BITS = 36 };

typedef struct {
    Context *context;
    char *bytes;
    size_t size;
} Allocation;

static Allocation *allocations;
static u64 allocation_count;

static Allocation *allocation_at(u64 address) {
    const u64 number = (~address >> OFFSET_BITS) - 1;
    REQUIRE(number < allocation_count && allocations[number].bytes)
    REQUIRE(allocations[number].context == current)
    return &allocations[number];
}

void *stand_in_memory(u64 address, size_t bytes, size_t alignment) {
    const Allocation *allocation = allocation_at(address);
    const u64 offset = address % (1ull << OFFSET_BITS);
    REQUIRE(bytes > 0 && offset + bytes <= allocation->size && offset % alignment == 0)
    return allocation->bytes + offset;
}

int cuMemGetInfo_v2(size_t *left, size_t *all) {
    ENTER();
    *all = setting("STAND_IN_BYTES", 8ull << 30);
    return *left = *all - current->used_bytes, SUCCESS;
}

int cuMemAlloc_v2(u64 *address, size_t size) {
    ENTER();
    REQUIRE(size > 0)
    if (size > setting("STAND_IN_BYTES", 8ull << 30) - current->used_bytes) return OUT_OF_MEMORY;
    current->used_bytes += size;
    allocations = realloc(allocations, (allocation_count + 1) * sizeof(Allocation));
    // Memory that nothing has written reads as NaN.
    allocations[allocation_count++] = (Allocation){current, memset(malloc(size), 0xff, size), size};
    return *address = ~allocation_count << OFFSET_BITS, SUCCESS;
}

int cuMemFree_v2(u64 address) {
    ENTER();
    Allocation *allocation = allocation_at(address);
    REQUIRE(address % (1ull << OFFSET_BITS) == 0)
    current->used_bytes -= allocation->size;
    free(allocation->bytes);
    return allocation->bytes = NULL, SUCCESS;
}

int cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    ENTER();
    const unsigned portable = 1;
    REQUIRE(size > 0 && flags == portable)
    return posix_memalign(pointer, 256, size) ? OUT_OF_MEMORY : SUCCESS;
}

int cuMemFreeHost(void *pointer) {
    ENTER();
    return free(pointer), SUCCESS;
}

// ---- Streams and events ----

typedef void Kernel(const void *table);

typedef struct Stream Stream;

// A stream, and a number of its commands.
typedef struct {
    Stream *stream;
    u64 commands;
} Event;

typedef struct Command {
    enum { UPLOAD, DOWNLOAD, COPY, FILL, LAUNCH, WAIT } kind;
    u64 target, source;
    size_t bytes;
    Kernel *kernel;
    unsigned groups, records;
    void *table;
    Event event;
    struct Command *next;
} Command;

struct Stream {
    Context *context;
    Command *first, *last;
    u64 queued, done;
};

u64 stand_in_group, stand_in_groups, stand_in_record;
static Kernel *crashing_kernel;

static void reach(Event event);

static void run(Command *command) {
    const u64 target = command->target, source = command->source, bytes = command->bytes;
    switch (command->kind) {
        case UPLOAD: memcpy(stand_in_memory(target, bytes, 1), (void *)source, bytes); break;
        case DOWNLOAD: memcpy((void *)target, stand_in_memory(source, bytes, 1), bytes); break;
        case FILL: memset(stand_in_memory(target, bytes, 1), source, bytes); break;
        case WAIT: reach(command->event); break;
        case COPY:
            REQUIRE(target + bytes <= source || source + bytes <= target)
            memcpy(stand_in_memory(target, bytes, 1), stand_in_memory(source, bytes, 1), bytes);
            break;
        case LAUNCH:
            current->crashed |= command->kernel == crashing_kernel;
            // Backwards, as no kernel may count on the order of its groups.
            stand_in_groups = command->groups;
            for (stand_in_record = command->records; stand_in_record--;)
                for (stand_in_group = command->groups; stand_in_group--;)
                    command->kernel(command->table);
    }
}

static void reach(Event event) {
    Stream *stream = event.stream;
    while (stream->done < event.commands) {
        Command *command = stream->first;
        run(command);
        stream->first = command->next, stream->done++;
        free(command->table), free(command);
    }
}

static int enqueue(Stream *stream, Command command) {
    REQUIRE(stream && stream->context == current)
    Command *queued = memcpy(malloc(sizeof command), &command, sizeof command);
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    return stream->last = queued, stream->queued++, SUCCESS;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    ENTER();
    const unsigned non_blocking = 1;
    REQUIRE(flags == non_blocking)
    *stream = calloc(1, sizeof(Stream));
    return (*stream)->context = current, SUCCESS;
}

int cuEventCreate(Event **event, unsigned flags) {
    ENTER();
    return *event = calloc(1, sizeof(Event)), SUCCESS;
}

int cuEventDestroy_v2(Event *event) {
    ENTER();
    return free(event), SUCCESS;
}

int cuEventRecord(Event *event, Stream *stream) {
    ENTER();
    REQUIRE(stream && stream->context == current)
    return *event = (Event){stream, stream->queued}, SUCCESS;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER();
    REQUIRE(event->stream && flags == 0)
    return has_fault("forget-waits") ? SUCCESS : enqueue(stream, (Command){WAIT, .event = *event});
}

int cuEventSynchronize(Event *event) {
    ENTER();
    REQUIRE(event->stream && event->stream->context == current)
    reach(*event);
    return current->crashed ? LAUNCH_FAILED : SUCCESS;
}

int cuStreamSynchronize(Stream *stream) {
    ENTER();
    reach((Event){stream, stream->queued});
    return current->crashed ? LAUNCH_FAILED : SUCCESS;
}

// ---- Copies ----

int cuMemcpyHtoDAsync_v2(u64 target, const void *source, size_t bytes, Stream *stream) {
    ENTER();
    return enqueue(stream, (Command){UPLOAD, target, (u64)source, bytes});
}

int cuMemcpyDtoHAsync_v2(void *target, u64 source, size_t bytes, Stream *stream) {
    ENTER();
    return enqueue(stream, (Command){DOWNLOAD, (u64)target, source, bytes});
}

int cuMemcpyDtoDAsync_v2(u64 target, u64 source, size_t bytes, Stream *stream) {
    ENTER();
    return enqueue(stream, (Command){COPY, target, source, bytes});
}

int cuMemsetD8Async(u64 target, unsigned char value, size_t bytes, Stream *stream) {
    ENTER();
    return enqueue(stream, (Command){FILL, target, value, bytes});
}

// ---- Kernels ----

int cuModuleLoadData(char **module, const char *ptx) {
    ENTER();
    REQUIRE(strstr(ptx, "\n.version 8.0\n") && strstr(ptx, "\n.address_size 64\n"))
    return *module = strdup(ptx), SUCCESS;
}

// The PTX must have the kernel, with one table as its argument. What runs is its twin in C.
int cuModuleGetFunction(Kernel **kernel, const char *module, const char *name) {
    ENTER();
    char *signature;
    REQUIRE(asprintf(&signature, ".entry %s(\n\t.param .align 8 .b8 %s_param_0[%d]\n)\n.maxntid %d, 1, 1",
                     name, name, TABLE_BYTES, GROUP_SIZE) > 0)
    const bool declared = strstr(module, signature);
    free(signature);
    *kernel = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (has_fault(name)) crashing_kernel = *kernel;
    return declared && *kernel ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(Kernel *kernel, unsigned groups, unsigned records, unsigned grid_z,
                   unsigned threads, unsigned group_y, unsigned group_z, unsigned shared_bytes,
                   Stream *stream, void **arguments, void **extra) {
    ENTER();
    REQUIRE(groups > 0 && groups < 1u << 31 && records > 0 && records < 1 << 16 && grid_z == 1)
    REQUIRE(threads == GROUP_SIZE && group_y == 1 && group_z == 1 && shared_bytes == 0)
    REQUIRE(arguments && !extra)
    Dl_info symbol;
    if (setting("STAND_IN_TRACE", 0) && dladdr(kernel, &symbol))
        fprintf(stderr, "CUDA stand-in: launch of %s on %u records\n", symbol.dli_sname, records);
    void *table = memcpy(malloc(TABLE_BYTES), arguments[0], TABLE_BYTES);
    return enqueue(stream, (Command){LAUNCH, .kernel = kernel, groups, records, table});
}
