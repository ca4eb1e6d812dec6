// Loading kernels and launching them. A module is its one function.
#include <cstring>

#include "driver.h"

struct CUfunc_st {
    const Kernel *kernel;
    int most_dynamic_shared;
};

namespace {

// A kernel may use only the buffers that its parameters point into.
void run(const Grid &grid) {
    if (sticky_error) return;
    static const CUresult errors[] = {
        CUDA_SUCCESS,      CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_MISALIGNED_ADDRESS, CUDA_ERROR_LAUNCH_FAILED,
        CUDA_ERROR_ASSERT, CUDA_ERROR_LAUNCH_FAILED};
    if (Fault fault = execute(grid, buffers_named_by(grid.parameters)); fault.kind)
        record_fault(errors[fault.kind], fault.message);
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

}  // namespace

// The translator needs the interpreter's lock, so it runs outside ours.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    int error = 0;
    const Kernel *kernel = settings.translate ? settings.translate(image, &error) : nullptr;
    return answer(__func__, CONTEXT, [&] {
        refuse_during_capture();
        require(kernel, CUresult(error));
        *module = CUmodule(new CUfunc_st{kernel, USUAL_SHARED - int(kernel->static_shared_bytes)});
    });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return answer(__func__, CONTEXT, [&] {
        require(!strcmp(CUfunction(module)->kernel->name, name), CUDA_ERROR_NOT_FOUND);
        *function = CUfunction(module);
    });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return answer(__func__, CONTEXT, [&] {
        if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
            return require(value >= -1 && value <= 100);
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
        require(value >= 0 && value + int(function->kernel->static_shared_bytes) <= settings.shared_bytes);
        function->most_dynamic_shared = value;
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned bx, unsigned by, unsigned bz, unsigned tx, unsigned ty,
                        unsigned tz, unsigned shared_bytes, CUstream handle, void **parameters, void **extra) {
    return on_stream(__func__, handle, [&](CUstream stream) {
        require(!extra, CUDA_ERROR_NOT_SUPPORTED);
        launch(function, {nullptr, {bx, by, bz}, {tx, ty, tz}, shared_bytes}, stream, parameters);
    });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    CUstream handle = config->hStream;
    Grid grid{nullptr,
              {config->gridDimX, config->gridDimY, config->gridDimZ},
              {config->blockDimX, config->blockDimY, config->blockDimZ},
              config->sharedMemBytes};
    return on_stream(__func__, handle, [&](CUstream stream) {
        require(!extra && !config->numAttrs, CUDA_ERROR_NOT_SUPPORTED);
        launch(function, grid, stream, parameters);
    });
}
