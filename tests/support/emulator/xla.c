// Stands where XLA's GPU runtime would, between its CPU runtime and a handler for GPUs. The call frames are XLA's own,
// but with copies of the buffers in the emulator's memory, and with a stream to give.

#include <cuda.h>
#include <xla/ffi/api/c_api.h>

XLA_FFI_Handler *handler;
CUstream stream;
size_t last_result_bytes;

static XLA_FFI_ExecutionContext *context;

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) {
    int is_right = args->struct_size >= XLA_FFI_Stream_Get_Args_STRUCT_SIZE && !args->extension_start && args->ctx == context;
    args->stream = is_right ? stream : 0;
    return 0;
}

static size_t bytes_of(XLA_FFI_Buffer *buffer) {
    size_t bytes = buffer->dtype == XLA_FFI_DataType_U8 ? 1 : 4;  // the tests have no other widths
    for (int axis = 0; axis < buffer->rank; axis++) bytes *= buffer->dims[axis];
    return bytes;
}

XLA_FFI_Error *on_emulator(XLA_FFI_CallFrame *given) {
    if (given->extension_start) return handler(given);
    XLA_FFI_Api api = *given->api;
    XLA_FFI_CallFrame frame = *given;
    api.XLA_FFI_Stream_Get = get_stream, frame.api = &api, context = given->ctx;
    int inputs = given->args.size, count = inputs + given->rets.size;
    XLA_FFI_Buffer *theirs[count], ours[count];
    void *pointers[count];
    frame.args.args = pointers, frame.rets.rets = pointers + inputs;

    CUcontext primary;
    cuDevicePrimaryCtxRetain(&primary, 0);
    cuCtxPushCurrent(primary);
    for (int at = 0; at < count; at++) {
        theirs[at] = at < inputs ? given->args.args[at] : given->rets.rets[at - inputs];
        ours[at] = *theirs[at], pointers[at] = &ours[at], ours[at].data = 0;
        size_t bytes = last_result_bytes = bytes_of(theirs[at]);
        if (bytes) cuMemAlloc((CUdeviceptr *)&ours[at].data, bytes);
        if (bytes && at < inputs) cuMemcpyHtoDAsync((CUdeviceptr)ours[at].data, theirs[at]->data, bytes, stream);
    }
    XLA_FFI_Error *error = handler(&frame);
    for (int at = inputs; at < count; at++)
        if (ours[at].data) cuMemcpyDtoHAsync(theirs[at]->data, (CUdeviceptr)ours[at].data, bytes_of(theirs[at]), stream);
    cuStreamSynchronize(stream);
    for (int at = 0; at < count; at++)
        if (ours[at].data) cuMemFree((CUdeviceptr)ours[at].data);
    cuCtxPopCurrent(&primary);
    return error;
}
