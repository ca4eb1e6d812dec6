"""Stand-ins for torch's and CuPy's arrays, in the emulator's memory."""

import ctypes
import math
import sys
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings.driver import CUstreamCaptureMode

from hybrid.runtime import foreign
from hybrid.runtime.cuda import device as devices
from tests.support.emulator.device import call, recorded, start

_NON_BLOCKING = 1
_WORK = []  # what the driver may yet call


def side_stream():
    """One that does not wait for the default stream, as torch's do not."""
    return int(call("cuStreamCreate", _NON_BLOCKING))


def give(stream, work):
    """Calls `work` in its turn on the stream."""
    _WORK.append(function := ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: work()))
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", 0))
    # Some releases of the bindings wrap the function in one that can run only once, and a graph runs it again.
    status = start().cuLaunchHostFunc(ctypes.c_void_p(stream), function, None)
    call("cuCtxPopCurrent")
    assert not status


def cells_at(address, shape, dtype):
    """The device's memory as it is now, whatever is pending."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class FakeLibrary:
    """Makes and reads another library's arrays, by way of that library's current stream."""

    stream = 0

    def __init__(self, monkeypatch):
        self.sizes = []  # of its allocations
        monkeypatch.setattr(devices.find(), "current_streams", [])

    def cells(self, shape, dtype):
        """As from a caching allocator, which a capture does not disturb and which seldom calls the driver."""
        self.sizes.append(size := math.prod(shape) * np.dtype(dtype).itemsize)
        with recorded():  # so not in the test's own record
            mode = call("cuThreadExchangeStreamCaptureMode", CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            start = call("cuMemAlloc", max(size, 1))
            call("cuThreadExchangeStreamCaptureMode", mode)
        return cells_at(int(start), shape, dtype)

    def array(self, values):
        self.write(array := self.empty(values.shape, values.dtype), values)
        return array

    def write(self, array, values):
        give(self.stream, partial(np.copyto, self.cells_of(array), np.array(values)))

    def read(self, array):
        call("cuStreamSynchronize", self.stream)
        return self.cells_of(array).copy()

    @contextmanager
    def graph(self):
        """As `torch.cuda.graph` does, it captures a side stream in the strictest mode. It gives what replays that."""
        call("cuCtxSynchronize")
        usual, self.stream, made = self.stream, side_stream(), []
        call("cuStreamBeginCapture", self.stream, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            yield lambda: call("cuGraphLaunch", made[0], self.stream)
        finally:
            side, self.stream = self.stream, usual
            made.append(call("cuGraphInstantiate", call("cuStreamEndCapture", side), 0))


class FakeTorch(FakeLibrary):
    """The real torch, in which a tensor whose memory is the emulator's says that it is on the GPU.

    Its own operators still run on the CPU, and at once.
    """

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self._torch = torch = pytest.importorskip("torch")
        library, is_live = foreign.torch_library(), start().emulator_is_live

        def is_cuda(tensor):
            has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch._is_functional_tensor(tensor)
            return has_memory and bool(is_live(ctypes.c_uint64(tensor.untyped_storage().data_ptr())))

        def empty(*args, device=None, real=torch.empty, **options):
            return (
                self.empty(*args or [options["size"]], str(options["dtype"])[6:])
                if device == 0
                else real(*args, device=device, **options)
            )

        monkeypatch.setattr(torch.Tensor, "is_cuda", property(is_cuda))
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: not is_cuda(tensor)))
        monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: is_cuda(tensor) - 1)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: self.stream, raising=False)
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(library, "_device", cache(library._device.__wrapped__))
        library._device(0)  # as the first tensor would, had no earlier test left a shortcut

    def empty(self, shape, dtype):
        return self._torch.from_numpy(self.cells(shape, dtype))

    def cells_of(self, array):
        return array.detach().numpy()


class FakeCuPy(FakeLibrary):
    from_dlpack = None

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.ndarray = type("ndarray", (SimpleNamespace,), {"device": SimpleNamespace(id=0)})
        self.cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda _: SimpleNamespace(ptr=self.stream))
        monkeypatch.setitem(sys.modules, "cupy", self)

    def empty(self, shape, dtype):
        cells = self.cells(shape, dtype)
        data = SimpleNamespace(ptr=cells.ctypes.data)
        return self.ndarray(cells=cells, shape=cells.shape, strides=cells.strides, dtype=cells.dtype, data=data)

    def cells_of(self, array):
        return array.cells
