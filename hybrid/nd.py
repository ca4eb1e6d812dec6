"""Arrays and devices for built modules, with the spellings of `tvm.nd`."""

from hybrid.compat.ndarray import Device, NDArray, array, cpu, cuda, device, empty, from_dlpack

gpu, context = cuda, device

__all__ = ["Device", "NDArray", "array", "context", "cpu", "cuda", "device", "empty", "from_dlpack", "gpu"]
