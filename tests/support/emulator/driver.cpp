// A stand-in for NVIDIA's driver. It is declared by NVIDIA's own header, so the compiler checks each signature.
//
// Work runs only when something waits for it, so a missing wait gives a wrong answer or a stray access.
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "machine.h"

// Python reads and sets these through ctypes.
struct Settings {
    int is_present, major, minor, version, multiprocessors, threads_per_multiprocessor, shared_bytes, has_pools;
    int is_idle;  // if so, launches are checked and then dropped
    U64 memory_bytes;
    const Kernel *(*translate)(const void *image, int *error);
    void (*on_call)(const char *name, CUstream);
} emulator_settings;

using Work = std::function<void()>;

struct Allocation {
    U8 *start;
    U64 size;
    bool is_live;     // at the point that the device has reached
    void *owned;      // null for the host's memory
    bool is_freed = false;  // at the point that the host has reached
    ~Allocation() { free(owned); }
};

struct CUgraph_st {
    std::vector<Work> nodes;  // in the order of capture, which respects their dependences
    CUstream origin;
    CUstreamCaptureMode mode;
    pthread_t thread;
    U64 id;
    bool is_invalid = false;
    int unfreed = 0;
};

struct CUgraphExec_st {
    CUgraph_st graph;
    bool frees_on_launch, has_run = false;
};

struct CUstream_st {
    bool is_blocking;
    std::deque<Work> queue;
    U64 given = 0, done = 0;
    CUgraph capture = nullptr;
    bool is_joined = true;  // whether the capture's origin has waited for all that it captured
};

struct CUevent_st {
    bool is_timed;
    CUstream stream = nullptr;
    U64 mark = 0, capture_id = 0;
    std::shared_ptr<U64> time;
};

struct CUfunc_st {
    const Kernel *kernel;
    int most_dynamic_shared;
};

namespace {

constexpr int USUAL_SHARED = 48 * 1024, MOST_THREADS = 1024, ALIGNMENT = 256, RED_ZONE = 4096;
constexpr U64 MOST_POISONED = 1 << 28;

Settings &settings = emulator_settings;
std::recursive_mutex lock;
CUstream_st legacy{true};
std::vector<CUstream> &streams = *new std::vector<CUstream>{&legacy};
std::map<U64, std::shared_ptr<Allocation>> allocations;
U64 bytes_in_use, launches_run, captures_begun;
int open_captures, open_events;
bool is_started, is_forked;
CUresult sticky_error;
std::string fault_message;
const CUcontext PRIMARY = CUcontext(&settings);
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) throw otherwise;
}

enum Needs { NOTHING, DEVICE, CONTEXT };

template <class Body> CUresult call(const char *name, Needs needs, CUstream stream, Body body) {
    if (settings.on_call) settings.on_call(name, stream);
    if (needs >= DEVICE && (!is_started || is_forked)) return CUDA_ERROR_NOT_INITIALIZED;
    if (needs == CONTEXT && contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    std::lock_guard guard(lock);
    try {
        if (needs == CONTEXT) require(!sticky_error, sticky_error);
        body();
    } catch (CUresult error) {
        return error;
    }
    return needs == CONTEXT ? sticky_error : CUDA_SUCCESS;
}

#define NEEDING(needs, ...) { return call(__func__, needs, nullptr, [&] { __VA_ARGS__; }); }
#define IN_CONTEXT(...) NEEDING(CONTEXT, __VA_ARGS__)
#define ON_STREAM(...) { return call(__func__, CONTEXT, handle, [&] { CUstream stream = stream_of(handle); __VA_ARGS__; }); }

void record_fault(CUresult error, const std::string &message) {
    sticky_error = error, fault_message = message;
    fprintf(stderr, "GPU emulator: %s\n", message.c_str());
}

// Streams

CUstream stream_of(CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) return &legacy;
    for (CUstream stream : streams)
        if (stream == handle) return stream;
    throw CUDA_ERROR_INVALID_HANDLE;
}

void run_until(CUstream stream, U64 mark) {
    while (stream->done < mark) {
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front(), stream->done++;
        work();
    }
}

void run_all() {
    for (U64 n = 0; n < streams.size(); n++) run_until(streams[n], streams[n]->given);
}

[[noreturn]] void invalidate(CUgraph capture, CUresult error) {
    capture->is_invalid = true;
    throw error;
}

// The legacy stream and the blocking streams wait for each other.
void follow_implicitly(CUstream stream) {
    for (CUstream other : streams) {
        if (other == stream || !other->is_blocking || !stream->is_blocking || (stream != &legacy && other != &legacy)) continue;
        if (other->capture) invalidate(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        if (other->done < other->given) stream->queue.push_back([other, mark = other->given] { run_until(other, mark); }), stream->given++;
    }
}

void give(CUstream stream, Work work) {
    if (CUgraph capture = stream->capture) {
        require(!capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        capture->nodes.push_back(std::move(work));
        stream->is_joined = stream == capture->origin;
        return;
    }
    follow_implicitly(stream);
    stream->queue.push_back(std::move(work)), stream->given++;
    if (settings.is_idle) run_until(stream, stream->given);
}

// For calls that wait, or that allocate outside any stream. A capture's mode says in which threads they are refused.
void refuse_during_capture() {
    for (CUstream stream : streams) {
        CUgraph capture = stream->capture;
        if (!capture || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
        bool both_global = capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == capture_mode;
        if (both_global || pthread_equal(capture->thread, pthread_self())) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
}

void prepare_to_wait(CUstream stream) {
    if (stream->capture) invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    follow_implicitly(stream);
    refuse_during_capture();
}

void synchronize(CUstream stream) {
    prepare_to_wait(stream);
    run_until(stream, stream->given);
}

CUgraph capture_of(CUevent event) {
    CUgraph capture = event->capture_id ? event->stream->capture : nullptr;
    return capture && capture->id == event->capture_id ? capture : nullptr;
}

void prepare_to_wait(CUevent event) {
    if (CUgraph capture = capture_of(event)) invalidate(capture, CUDA_ERROR_CAPTURED_EVENT);
    require(!event->capture_id);
    refuse_during_capture();
}

bool has_happened(CUevent event) { return !event->stream || event->stream->done >= event->mark; }

void wait_for(CUstream stream, CUevent event) {
    CUgraph capture = capture_of(event);
    if (!capture) {
        require(!event->capture_id);
        if (!event->stream) return;
        if (stream->capture) invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        return give(stream, [other = event->stream, mark = event->mark] { run_until(other, mark); });
    }
    if (stream == &legacy) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != capture) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    stream->capture = capture;
    if (stream == capture->origin) event->stream->is_joined = true;
}

void end_capture(CUstream origin, CUgraph *graph) {
    CUgraph capture = origin->capture;
    require(capture, CUDA_ERROR_ILLEGAL_STATE);
    require(capture->origin == origin, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    bool all_joined = true;
    for (CUstream stream : streams)
        if (stream->capture == capture) all_joined &= stream->is_joined, stream->capture = nullptr, stream->is_joined = true;
    open_captures--, *graph = nullptr;
    std::unique_ptr<CUgraph_st> owner(capture);
    require(!capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(all_joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    *graph = owner.release();
}

// Memory

std::shared_ptr<Allocation> allocation_at(U64 address, U64 size = 1) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    auto &found = std::prev(after)->second;
    return address + size <= U64(found->start) + found->size ? found : nullptr;
}

std::shared_ptr<Allocation> allocate(U64 size) {
    require(size);
    if (bytes_in_use + size > settings.memory_bytes && !open_captures) run_all();  // which may free some
    require(bytes_in_use + size <= settings.memory_bytes, CUDA_ERROR_OUT_OF_MEMORY);
    void *owned = malloc(size + RED_ZONE);
    require(owned, CUDA_ERROR_OUT_OF_MEMORY);
    U8 *start = (U8 *)((U64(owned) + RED_ZONE / 2) / ALIGNMENT * ALIGNMENT);
    bytes_in_use += size;
    return allocations[U64(start)] = std::shared_ptr<Allocation>(new Allocation{start, size, false, owned});
}

// It starts as NaN in every float, so that reading what was never written shows.
void bring_to_life(Allocation &allocation) {
    allocation.is_live = true;
    if (!settings.is_idle && allocation.size <= MOST_POISONED) memset(allocation.start, 0xFF, allocation.size);
}

std::shared_ptr<Allocation> to_free(U64 address) {
    auto allocation = allocation_at(address);
    require(allocation && U64(allocation->start) == address && !allocation->is_freed);
    allocation->is_freed = true;
    return allocation;
}

void release(Allocation &allocation) {
    allocation.is_live = false;
    if (allocation.owned) bytes_in_use -= allocation.size;
    allocations.erase(U64(allocation.start));
}

CUdeviceptr allocate_async(U64 size, CUstream stream) {
    auto allocation = allocate(size);
    give(stream, [allocation] { bring_to_life(*allocation); });
    if (stream->capture) stream->capture->unfreed++;
    return CUdeviceptr(allocation->start);
}

// A graph keeps the addresses of what it allocates, for each time that it runs.
void free_async(U64 address, CUstream stream) {
    auto allocation = to_free(address);
    if (!stream->capture) return give(stream, [allocation] { release(*allocation); });
    give(stream, [allocation] { allocation->is_live = false; });
    stream->capture->unfreed--;
}

// Gives work that uses these ranges of the device's memory, which must be live when it runs.
void transfer(CUstream stream, std::initializer_list<U64> addresses, U64 size, Work work) {
    if (!size) return;
    std::vector<std::shared_ptr<Allocation>> used;
    for (U64 address : addresses) used.push_back(allocation_at(address, size)), require(bool(used.back()));
    give(stream, [used, work] {
        for (auto &allocation : used)
            if (!allocation->is_live && !sticky_error) record_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a stray copy: its memory is not live");
        if (!sticky_error) work();
    });
}

void copy(CUstream stream, std::initializer_list<U64> on_device, U64 target, U64 source, U64 size) {
    transfer(stream, on_device, size, [=] { memmove((void *)target, (void *)source, size); });
}

// Launches

// A kernel may use only the buffers that its parameters point into.
void run(const Grid &grid) {
    if (sticky_error) return;
    std::vector<Span> memory;
    for (U64 at = 0, word; at + 8 <= grid.parameters.size(); at += 8) {
        memcpy(&word, &grid.parameters[at], 8);
        if (auto found = allocation_at(word, 0); found && found->is_live) memory.push_back({found->start, found->size});
    }
    static const CUresult errors[] = {
        CUDA_SUCCESS, CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_MISALIGNED_ADDRESS, CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_ASSERT,
        CUDA_ERROR_LAUNCH_FAILED};
    if (Fault fault = execute(grid, memory); fault.kind) record_fault(errors[fault.kind], fault.message);
    launches_run++;
}

void launch(CUfunction function, Grid grid, CUstream stream, void **parameters) {
    require(function, CUDA_ERROR_INVALID_HANDLE);
    const Kernel &kernel = *(grid.kernel = function->kernel);
    auto &[x, y, z] = grid.threads;
    U64 threads = U64(x) * y * z;
    require(threads && threads <= MOST_THREADS && z <= 64 && (!kernel.most_threads || threads <= kernel.most_threads));
    require(grid.blocks[0] - 1 < 0x7FFFFFFF && grid.blocks[1] - 1 < 0xFFFF && grid.blocks[2] - 1 < 0xFFFF);
    require(grid.dynamic_shared_bytes <= U32(function->most_dynamic_shared));
    require(parameters || !kernel.parameter_count);
    if (settings.is_idle) return;
    for (U32 n = 0; n < kernel.parameter_count; n++) {
        auto [offset, size] = kernel.parameters[n];
        grid.parameters.resize(offset + size);
        memcpy(&grid.parameters[offset], parameters[n], size);
    }
    give(stream, [grid = std::move(grid)] { run(grid); });
}

int attribute_of_device(CUdevice_attribute attribute) {
    int reserved = settings.major >= 8 ? 1024 : 0;
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return settings.major;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return settings.minor;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return settings.multiprocessors;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return settings.has_pools;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return MOST_THREADS;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return settings.threads_per_multiprocessor;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return USUAL_SHARED;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return settings.shared_bytes;
        case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return reserved;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return settings.shared_bytes + reserved;
        default: throw CUDA_ERROR_NOT_SUPPORTED;
    }
}

// A process that found this library on its search path has yet to run the half that is in Python.
void start_python_half() {
    auto take = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    auto run = (int (*)(const char *, void *))dlsym(RTLD_DEFAULT, "PyRun_SimpleStringFlags");
    auto let_go = (void (*)(int))dlsym(RTLD_DEFAULT, "PyGILState_Release");
    int state = take();
    run("__import__('tests.support.emulator.device', fromlist=['start']).start()", nullptr);
    let_go(state);
}

}  // namespace

extern "C" {

// Runs all that is pending, and gives the fault if there was one. The device is then usable again.
const char *emulator_finish() {
    static std::string message;
    std::lock_guard guard(lock);
    run_all();
    message = std::move(fault_message), fault_message.clear(), sticky_error = CUDA_SUCCESS;
    return message.c_str();
}

int emulator_open_handles() { return open_events + open_captures + contexts.size(); }
int emulator_is_live(U64 address) {
    std::lock_guard guard(lock);
    auto found = allocation_at(address);
    return found && found->is_live;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t, CUdriverProcAddressQueryResult *status) {
    static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!settings.translate) start_python_half();
    *function = nullptr;
    for (const char *suffix : {"_v3", "_v2", ""})
        if (!*function && version <= settings.version) *function = dlsym(self, (std::string(name) + suffix).c_str());
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return version <= settings.version ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
    if (!settings.translate) start_python_half();
    NEEDING(NOTHING, require(!flags); require(settings.is_present, CUDA_ERROR_NO_DEVICE); require(!is_forked, CUDA_ERROR_NOT_INITIALIZED);
            if (!is_started) pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
            is_started = true)
}

CUresult cuDriverGetVersion(int *version) {
    if (!settings.translate) start_python_half();
    NEEDING(NOTHING, *version = settings.version)
}

CUresult cuDeviceGetCount(int *count) NEEDING(DEVICE, *count = 1)
CUresult cuDeviceGet(CUdevice *device, int ordinal) NEEDING(DEVICE, require(!ordinal, CUDA_ERROR_INVALID_DEVICE); *device = 0)
CUresult cuDeviceGetName(char *name, int length, CUdevice) NEEDING(DEVICE, snprintf(name, length, "the emulator"))
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) NEEDING(DEVICE, *bytes = settings.memory_bytes)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) NEEDING(DEVICE, *value = attribute_of_device(which))

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) NEEDING(DEVICE, *context = PRIMARY)
CUresult cuCtxPushCurrent(CUcontext context) NEEDING(DEVICE, require(context == PRIMARY, CUDA_ERROR_INVALID_CONTEXT); contexts.push_back(context))
CUresult cuCtxPopCurrent(CUcontext *context)
    NEEDING(DEVICE, require(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT); contexts.pop_back(); if (context) *context = PRIMARY)
CUresult cuCtxGetCurrent(CUcontext *context) NEEDING(DEVICE, *context = contexts.empty() ? nullptr : contexts.back())
CUresult cuCtxSetCurrent(CUcontext context) NEEDING(DEVICE, if (!contexts.empty()) contexts.pop_back(); if (context) contexts.push_back(context))
CUresult cuCtxGetDevice(CUdevice *device) IN_CONTEXT(*device = 0)
CUresult cuCtxSynchronize() IN_CONTEXT(
    for (CUstream stream : streams)
        if (stream->capture) invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    run_all())

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) IN_CONTEXT(
    require(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    require(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties->location.id == 0);
    *pool = CUmemoryPool(&allocations))
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute, void *value) IN_CONTEXT(require(pool && value))
CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t) IN_CONTEXT(require(pool))
CUresult cuMemGetInfo(size_t *free, size_t *total) IN_CONTEXT(*total = settings.memory_bytes; *free = *total - bytes_in_use)
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream handle)
    ON_STREAM(require(pool); *address = allocate_async(size, stream))
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream handle) ON_STREAM(*address = allocate_async(size, stream))
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) ON_STREAM(free_async(address, stream))
CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
    IN_CONTEXT(refuse_during_capture(); auto made = allocate(size); bring_to_life(*made); *address = CUdeviceptr(made->start))
CUresult cuMemFree(CUdeviceptr address) IN_CONTEXT(refuse_during_capture(); run_all(); release(*to_free(address)))
CUresult cuMemHostRegister(void *start, size_t size, unsigned) IN_CONTEXT(
    require(size); require(!allocation_at(U64(start)), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    allocations[U64(start)].reset(new Allocation{(U8 *)start, size, true, nullptr}))
CUresult cuMemHostUnregister(void *start) NEEDING(DEVICE, run_all(); release(*to_free(U64(start))))
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) IN_CONTEXT(
    require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUDA_ERROR_NOT_SUPPORTED);
    require(bool(allocation_at(address))); *(int *)value = 0)

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream handle)
    ON_STREAM(transfer(stream, {address}, size, [=] { memset((void *)address, byte, size); }))
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream handle)
    ON_STREAM(copy(stream, {target, source}, target, source, size))
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream handle)
    ON_STREAM(copy(stream, {target}, target, U64(source), size))
CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream handle)
    ON_STREAM(copy(stream, {source}, U64(target), source, size))

// The translator needs the interpreter's lock, so it runs outside ours.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    int error = 0;
    const Kernel *kernel = settings.translate ? settings.translate(image, &error) : nullptr;
    IN_CONTEXT(refuse_during_capture(); require(kernel, CUresult(error));
               *module = CUmodule(new CUfunc_st{kernel, USUAL_SHARED - int(kernel->static_shared_bytes)}))
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
    IN_CONTEXT(require(!strcmp(CUfunction(module)->kernel->name, name), CUDA_ERROR_NOT_FOUND); *function = CUfunction(module))
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) IN_CONTEXT(
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return require(value >= -1 && value <= 100);
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    require(value >= 0 && value + int(function->kernel->static_shared_bytes) <= settings.shared_bytes);
    function->most_dynamic_shared = value)
CUresult cuLaunchKernel(CUfunction function, unsigned bx, unsigned by, unsigned bz, unsigned tx, unsigned ty, unsigned tz,
                        unsigned shared_bytes, CUstream handle, void **parameters, void **extra) ON_STREAM(
    require(!extra, CUDA_ERROR_NOT_SUPPORTED);
    launch(function, {nullptr, {bx, by, bz}, {tx, ty, tz}, shared_bytes}, stream, parameters))
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    CUstream handle = config->hStream;
    Grid grid{nullptr, {config->gridDimX, config->gridDimY, config->gridDimZ}, {config->blockDimX, config->blockDimY, config->blockDimZ},
              config->sharedMemBytes};
    ON_STREAM(require(!extra && !config->numAttrs, CUDA_ERROR_NOT_SUPPORTED); launch(function, grid, stream, parameters))
}
CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *data) ON_STREAM(give(stream, [=] { function(data); }))

CUresult cuStreamCreate(CUstream *stream, unsigned flags) IN_CONTEXT(streams.push_back(*stream = new CUstream_st{!(flags & CU_STREAM_NON_BLOCKING)}))
CUresult cuStreamGetCtx(CUstream handle, CUcontext *context)
    NEEDING(DEVICE, require(stream_of(handle) != &legacy || !contexts.empty(), CUDA_ERROR_INVALID_CONTEXT); *context = PRIMARY)
CUresult cuStreamSynchronize(CUstream handle) ON_STREAM(synchronize(stream))
CUresult cuStreamQuery(CUstream handle) ON_STREAM(prepare_to_wait(stream); require(stream->done == stream->given, CUDA_ERROR_NOT_READY))
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) ON_STREAM(wait_for(stream, event))

// The device's clock counts a millisecond for each launch.
CUresult cuEventCreate(CUevent *event, unsigned flags) IN_CONTEXT(*event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING)}; open_events++)
CUresult cuEventDestroy(CUevent event) NEEDING(DEVICE, delete event; open_events--)
CUresult cuEventRecord(CUevent event, CUstream handle) ON_STREAM(
    event->stream = stream, event->capture_id = stream->capture ? stream->capture->id : 0;
    if (!stream->capture) give(stream, [time = event->time = std::make_shared<U64>()] { *time = launches_run; });
    event->mark = stream->given)
CUresult cuEventSynchronize(CUevent event) IN_CONTEXT(prepare_to_wait(event); if (event->stream) run_until(event->stream, event->mark))
CUresult cuEventQuery(CUevent event) IN_CONTEXT(prepare_to_wait(event); require(has_happened(event), CUDA_ERROR_NOT_READY))
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent stop) IN_CONTEXT(
    for (CUevent event : {start, stop})
        require(event->is_timed && event->time, CUDA_ERROR_INVALID_HANDLE), require(has_happened(event), CUDA_ERROR_NOT_READY);
    *milliseconds = *stop->time - *start->time)

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) ON_STREAM(
    require(stream != &legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture = new CUgraph_st{{}, stream, mode, pthread_self(), ++captures_begun}; open_captures++)
CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) ON_STREAM(end_capture(stream, graph))
CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) ON_STREAM(
    for (CUstream other : streams) require(stream != &legacy || !other->capture || !other->is_blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = !stream->capture ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->is_invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) NEEDING(DEVICE, std::swap(*mode, capture_mode))
CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, unsigned long long flags)
    IN_CONTEXT(require(graph); *made = new CUgraphExec_st{*graph, bool(flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)})
CUresult cuGraphLaunch(CUgraphExec made, CUstream handle) ON_STREAM(
    require(!made->has_run || made->graph.unfreed <= 0 || made->frees_on_launch);
    made->has_run = true;
    for (const Work &node : made->graph.nodes) give(stream, node))
CUresult cuGraphDestroy(CUgraph graph) NEEDING(DEVICE, delete graph)
CUresult cuGraphExecDestroy(CUgraphExec made) NEEDING(DEVICE, delete made)

}  // extern "C"
