// What the parts of the stand-in driver share. It is declared by NVIDIA's own header, so the compiler checks each
// signature.
#pragma once
#include <cuda.h>

#include <functional>
#include <mutex>
#include <string>

#include "machine.h"

// Python reads and sets these through ctypes.
struct Settings {
    int is_present, major, minor, version, multiprocessors, threads_per_multiprocessor, shared_bytes, has_pools;
    int is_idle;  // if so, launches are checked and then dropped
    U64 memory_bytes;
    const Kernel *(*translate)(const void *image, int *error);
    void (*on_call)(const char *name, CUstream);
};

extern "C" Settings emulator_settings;
inline Settings &settings = emulator_settings;

constexpr int USUAL_SHARED = 48 * 1024, MOST_THREADS = 1024;
inline std::recursive_mutex driver_lock;
inline U64 launches_run;
inline int open_captures, open_events;
inline CUresult sticky_error;

using Work = std::function<void()>;

enum Needs { NOTHING, DEVICE, CONTEXT };

// Runs the body of a call, under the one lock. The body fails by throwing a CUresult.
CUresult answer(const char *name, Needs, const Work &body, CUstream handle = nullptr);

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) throw otherwise;
}

void record_fault(CUresult, const std::string &message);

// streams.cpp
CUstream stream_of(CUstream handle);
void give(CUstream, Work);
void run_all();
void refuse_during_capture();
bool count_if_captured(CUstream, int allocations);

template <class Body> CUresult on_stream(const char *name, CUstream handle, Body body) {
    return answer(name, CONTEXT, [&] { body(stream_of(handle)); }, handle);
}

// memory.cpp
std::vector<Span> buffers_named_by(const std::vector<U8> &parameters);
