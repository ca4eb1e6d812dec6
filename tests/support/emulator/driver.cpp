// A stand-in for NVIDIA's driver: starting it, the device and its context.
#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

Settings emulator_settings;

namespace {

bool is_started, is_forked;
std::string fault_message;
const CUcontext PRIMARY = CUcontext(&settings);
thread_local std::vector<CUcontext> contexts;

int attribute_of_device(CUdevice_attribute attribute) {
    int reserved = settings.major >= 8 ? 1024 : 0;
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
            return settings.major;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
            return settings.minor;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
            return settings.multiprocessors;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
            return settings.has_pools;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
            return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
            return MOST_THREADS;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
            return settings.threads_per_multiprocessor;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
            return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
            return USUAL_SHARED;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
            return settings.shared_bytes;
        case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK:
            return reserved;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
            return settings.shared_bytes + reserved;
        default:
            throw CUDA_ERROR_NOT_SUPPORTED;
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

CUresult answer(const char *name, Needs needs, const Work &body, CUstream handle) {
    if (settings.on_call) settings.on_call(name, handle);
    if (needs >= DEVICE && (!is_started || is_forked)) return CUDA_ERROR_NOT_INITIALIZED;
    if (needs == CONTEXT && contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    std::lock_guard guard(driver_lock);
    try {
        if (needs == CONTEXT) require(!sticky_error, sticky_error);
        body();
    } catch (CUresult error) {
        return error;
    }
    return needs == CONTEXT ? sticky_error : CUDA_SUCCESS;
}

void record_fault(CUresult error, const std::string &message) {
    sticky_error = error, fault_message = message;
    fprintf(stderr, "GPU emulator: %s\n", message.c_str());
}

// Runs all that is pending, and gives the fault if there was one. The device is then usable again.
extern "C" const char *emulator_finish() {
    static std::string message;
    std::lock_guard guard(driver_lock);
    run_all();
    message = std::move(fault_message), fault_message.clear(), sticky_error = CUDA_SUCCESS;
    return message.c_str();
}

extern "C" int emulator_open_handles() { return open_events + open_captures + contexts.size(); }

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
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
    return answer(__func__, NOTHING, [&] {
        require(!flags);
        require(settings.is_present, CUDA_ERROR_NO_DEVICE);
        require(!is_forked, CUDA_ERROR_NOT_INITIALIZED);
        if (!is_started) pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
        is_started = true;
    });
}

CUresult cuDriverGetVersion(int *version) {
    if (!settings.translate) start_python_half();
    return answer(__func__, NOTHING, [&] { *version = settings.version; });
}

CUresult cuDeviceGetCount(int *count) {
    return answer(__func__, DEVICE, [&] { *count = 1; });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return answer(__func__, DEVICE, [&] {
        require(!ordinal, CUDA_ERROR_INVALID_DEVICE);
        *device = 0;
    });
}

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    return answer(__func__, DEVICE, [&] { snprintf(name, length, "the emulator"); });
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) {
    return answer(__func__, DEVICE, [&] { *bytes = settings.memory_bytes; });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    return answer(__func__, DEVICE, [&] { *value = attribute_of_device(which); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) {
    return answer(__func__, DEVICE, [&] { *context = PRIMARY; });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return answer(__func__, DEVICE, [&] {
        require(context == PRIMARY, CUDA_ERROR_INVALID_CONTEXT);
        contexts.push_back(context);
    });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    return answer(__func__, DEVICE, [&] {
        require(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
        contexts.pop_back();
        if (context) *context = PRIMARY;
    });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    return answer(__func__, DEVICE, [&] { *context = contexts.empty() ? nullptr : contexts.back(); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return answer(__func__, DEVICE, [&] {
        if (!contexts.empty()) contexts.pop_back();
        if (context) contexts.push_back(context);
    });
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return answer(__func__, CONTEXT, [&] { *device = 0; });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    return answer(__func__, DEVICE, [&] {
        require(stream_of(handle) != stream_of(nullptr) || !contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
        *context = PRIMARY;
    });
}
