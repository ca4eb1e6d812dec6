// The device's memory, which is the host's, and copies.
#include <cstring>
#include <map>
#include <memory>

#include "driver.h"

namespace {

constexpr int ALIGNMENT = 256, RED_ZONE = 4096;
constexpr U64 MOST_POISONED = 1 << 28;

struct Allocation {
    U8 *start;
    U64 size;
    bool is_live;           // at the point that the device has reached
    void *owned;            // null for the host's memory
    bool is_freed = false;  // at the point that the host has reached

    ~Allocation() { free(owned); }
};

std::map<U64, std::shared_ptr<Allocation>> allocations;
U64 bytes_in_use;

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
    count_if_captured(stream, 1);
    return CUdeviceptr(allocation->start);
}

// A graph keeps the addresses of what it allocates, for each time that it runs.
void free_async(U64 address, CUstream stream) {
    auto allocation = to_free(address);
    if (!count_if_captured(stream, -1)) return give(stream, [allocation] { release(*allocation); });
    give(stream, [allocation] { allocation->is_live = false; });
}

// Gives work that uses these ranges of the device's memory, which must be live when it runs.
void transfer(CUstream stream, std::initializer_list<U64> addresses, U64 size, Work work) {
    if (!size) return;
    std::vector<std::shared_ptr<Allocation>> used;
    for (U64 address : addresses) used.push_back(allocation_at(address, size)), require(bool(used.back()));
    give(stream, [used, work] {
        for (auto &allocation : used)
            if (!allocation->is_live && !sticky_error)
                record_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a stray copy: its memory is not live");
        if (!sticky_error) work();
    });
}

void copy(CUstream stream, std::initializer_list<U64> on_device, U64 target, U64 source, U64 size) {
    transfer(stream, on_device, size, [=] { memmove((void *)target, (void *)source, size); });
}

}  // namespace

std::vector<Span> buffers_named_by(const std::vector<U8> &parameters) {
    std::vector<Span> memory;
    for (U64 at = 0, word; at + 8 <= parameters.size(); at += 8) {
        memcpy(&word, &parameters[at], 8);
        if (auto found = allocation_at(word, 0); found && found->is_live) memory.push_back({found->start, found->size});
    }
    return memory;
}

extern "C" int emulator_is_live(U64 address) {
    std::lock_guard guard(driver_lock);
    auto found = allocation_at(address);
    return found && found->is_live;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    return answer(__func__, CONTEXT, [&] {
        require(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
        require(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties->location.id == 0);
        *pool = CUmemoryPool(&allocations);
    });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute, void *value) {
    return answer(__func__, CONTEXT, [&] { require(pool && value); });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t) {
    return answer(__func__, CONTEXT, [&] { require(pool); });
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    return answer(__func__, CONTEXT, [&] {
        *total = settings.memory_bytes;
        *free = *total - bytes_in_use;
    });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        require(pool);
        *address = allocate_async(size, stream);
    });
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) { *address = allocate_async(size, stream); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) { free_async(address, stream); });
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    return answer(__func__, CONTEXT, [&] {
        refuse_during_capture();
        auto made = allocate(size);
        bring_to_life(*made);
        *address = CUdeviceptr(made->start);
    });
}

CUresult cuMemFree(CUdeviceptr address) {
    return answer(__func__, CONTEXT, [&] {
        refuse_during_capture();
        run_all();
        release(*to_free(address));
    });
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned) {
    return answer(__func__, CONTEXT, [&] {
        require(size);
        require(!allocation_at(U64(start)), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        allocations[U64(start)].reset(new Allocation{(U8 *)start, size, true, nullptr});
    });
}

CUresult cuMemHostUnregister(void *start) {
    return answer(__func__, DEVICE, [&] {
        run_all();
        release(*to_free(U64(start)));
    });
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    return answer(__func__, CONTEXT, [&] {
        require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUDA_ERROR_NOT_SUPPORTED);
        require(bool(allocation_at(address)));
        *(int *)value = 0;
    });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        transfer(stream, {address}, size, [=] { memset((void *)address, byte, size); });
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) { copy(stream, {target, source}, target, source, size); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) { copy(stream, {target}, target, U64(source), size); });
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream handle) {
    return on_stream(__func__, handle, [&](CUstream stream) { copy(stream, {source}, U64(target), source, size); });
}
