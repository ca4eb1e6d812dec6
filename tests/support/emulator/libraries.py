"""Stand-ins for torch's and CuPy's arrays, in the emulator's memory."""

import ctypes
import math
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings.driver import CUstreamCaptureMode

from hybrid.runtime import foreign
from tests.support.emulator.device import call, recorded

_NON_BLOCKING = 1
_WORK = []  # what the driver may yet call


def side_stream():
    """One that does not wait for the default stream, as torch's do not."""
    return int(call("cuStreamCreate", _NON_BLOCKING))


def give(stream, work):
    """Calls `work` in its turn on the stream."""
    _WORK.append(function := ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: work()))
    call("cuLaunchHostFunc", stream, ctypes.cast(function, ctypes.c_void_p).value, 0)


def cells_at(address, shape, dtype):
    """The device's memory as it is now, whatever is pending."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class FakeLibrary:
    """Makes and reads another library's arrays, by way of that library's current stream."""

    stream = 0

    def cells(self, shape, dtype):
        """As from a caching allocator, which a capture does not disturb and which seldom calls the driver."""
        with recorded():  # so not in the test's own record
            mode = call("cuThreadExchangeStreamCaptureMode", CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            start = call("cuMemAlloc", max(math.prod(shape) * np.dtype(dtype).itemsize, 1))
            call("cuThreadExchangeStreamCaptureMode", mode)
        return cells_at(int(start), shape, dtype)

    def array(self, values):
        array = self.empty(values.shape, values.dtype)
        give(self.stream, lambda: np.copyto(array.cells, values))
        return array

    def read(self, array):
        call("cuStreamSynchronize", self.stream)
        return array.cells


class FakeTorch(FakeLibrary):
    """The real torch, with tensors that claim to be on the GPU."""

    def __init__(self, monkeypatch):
        self._torch = torch = pytest.importorskip("torch")
        self._kind = type("OnGpu", (torch.Tensor,), {"is_cuda": True, "get_device": lambda _: 0})
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: self.stream, raising=False)
        monkeypatch.setattr(torch, "empty", lambda shape, *, dtype, device: self.empty(shape, str(dtype)[6:]))
        monkeypatch.setattr(foreign, "torch_library", lambda: foreign.Torch(torch))

    def empty(self, shape, dtype):
        array = self._torch.from_numpy(cells := self.cells(shape, dtype)).as_subclass(self._kind)
        array.cells = cells
        return array


class FakeCuPy(FakeLibrary):
    from_dlpack = None

    def __init__(self, monkeypatch):
        self.ndarray = type("ndarray", (SimpleNamespace,), {"device": SimpleNamespace(id=0)})
        self.cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda _: SimpleNamespace(ptr=self.stream))
        monkeypatch.setitem(sys.modules, "cupy", self)

    def empty(self, shape, dtype):
        cells = self.cells(shape, dtype)
        data = SimpleNamespace(ptr=cells.ctypes.data)
        return self.ndarray(cells=cells, shape=cells.shape, strides=cells.strides, dtype=cells.dtype, data=data)
