"""Arrays and devices for built modules, with the spellings of `tvm.nd`."""

from hybrid.compat.modules.devices import Device, cpu, cuda, device
from hybrid.compat.modules.ndarray import NDArray, array, empty, from_dlpack

gpu, context = cuda, device

__all__ = ["Device", "NDArray", "array", "context", "cpu", "cuda", "device", "empty", "from_dlpack", "gpu"]
