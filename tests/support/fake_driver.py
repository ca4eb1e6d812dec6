"""A stand-in for NVIDIA's driver, and for torch and CuPy on top of it.

Work runs only when something waits for it, so a missing wait gives a wrong answer. Each call first goes to the real
binding, which converts its arguments before it finds that there is no driver: so their number and types are checked.
"""

import ctypes
import sys
import threading
from collections import defaultdict, deque
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as real

from hybrid.ir.nodes import Buffer
from hybrid.runtime import foreign
from hybrid.runtime.cuda.simulator.device import SimulatedDevice

_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtx")


class Failure(Exception):
    pass


class FakeDriver:
    """It has the names of `cuda.bindings.driver`."""

    def __init__(self, capability=(9, 0)):
        self.memory, self.capability = SimulatedDevice(0), capability
        self.version, self.has_pools = 13000, 1
        self.calls, self.launch_streams, self.kernels = [], [], []
        self.queues, self.events, self._done = defaultdict(deque), {}, defaultdict(int)
        self._thread = threading.local()

    def __getattr__(self, name):
        binding = getattr(real, name)
        if not name.startswith("cu") or isinstance(binding, type):
            return binding
        behaviour = object.__getattribute__(self, f"_{name}")

        def function(*args):
            with suppress(RuntimeError):
                binding(*args)
            assert name.startswith(_NEED_NO_CONTEXT) or self.contexts, f"{name} needs a current context"
            self.calls.append(name)
            gives_value = binding.__doc__.partition("Returns\n")[2].count(" : ")
            try:
                value = behaviour(*args)
            except Failure as failure:
                return getattr(real.CUresult, str(failure)), *[None] * gives_value
            return real.CUresult.CUDA_SUCCESS, *[value] * gives_value

        function.__name__ = name
        return function

    @property
    def contexts(self):
        return vars(self._thread).setdefault("stack", [])

    def binary(self, kernel, capability):
        """In place of the assembler's: the number under which the simulator will find the kernel."""
        self.kernels.append(kernel)
        return SimpleNamespace(cubin=b"%d" % len(self.kernels), entry="entry")

    def give(self, stream, work):
        self.queues[stream].append(work)

    def drain(self, stream, mark=None):
        while self.queues[stream] and (mark is None or self._done[stream] < mark):
            self._done[stream] += 1
            self.queues[stream].popleft()()

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGet(self, ordinal):
        if ordinal:
            raise Failure("CUDA_ERROR_INVALID_DEVICE")
        return real.CUdevice(0)

    def _cuDeviceGetAttribute(self, attribute, device):
        values = {"MAJOR": self.capability[0], "MINOR": self.capability[1], "COUNT": 108, "SUPPORTED": self.has_pools}
        return values[attribute.name.split("_")[-1]]

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetName(self, length, device):
        return b"a fake\0".ljust(length)

    def _cuDeviceTotalMem(self, device):
        return 1 << 30

    def _cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(8)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuMemPoolCreate(self, properties):
        assert properties.location.type == real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        return real.CUmemoryPool(8)

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        assert 0 < int(value) <= self._cuDeviceTotalMem(0)

    def _cuMemAllocFromPoolAsync(self, size, pool, stream):
        if size > self._cuDeviceTotalMem(0):
            raise Failure("CUDA_ERROR_OUT_OF_MEMORY")
        return real.CUdeviceptr(self.memory.allocate(size, stream))

    def _cuMemFreeAsync(self, address, stream):
        self.give(stream, lambda: self.memory.free(address, stream))

    def _cuPointerGetAttribute(self, attribute, address):
        if not self.memory.holds(address):
            raise Failure("CUDA_ERROR_INVALID_VALUE")
        return 0

    def _cuMemsetD8Async(self, address, byte, size, stream):
        self.give(stream, lambda: ctypes.memset(address, byte, size))

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, (True, True))

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, (True, False))

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, (False, True))

    def _copy(self, target, source, size, stream, on_device):
        assert (self.memory.holds(target), self.memory.holds(source)) == on_device
        self.give(stream, lambda: ctypes.memmove(target, source, size))

    def _cuModuleLoadData(self, image):
        return real.CUmodule(int(image))

    def _cuModuleGetFunction(self, module, name):
        return real.CUfunction(int(module))

    def _cuLaunchKernel(self, function, blocks, by, bz, threads, ty, tz, shared, stream, parameters, extra):
        kernel = self.kernels[int(function) - 1]
        assert (by, bz, threads, ty, tz, shared, extra) == (1, 1, kernel.threads, 1, 1, 0, 0)
        dtypes = [np.dtype("int64") if isinstance(each, Buffer) else each.dtype.numpy for each in kernel.parameters]
        pointers = (ctypes.c_void_p * len(dtypes)).from_address(parameters)
        values = [
            np.frombuffer(ctypes.string_at(at, d.itemsize), d).item() for at, d in zip(pointers, dtypes, strict=True)
        ]
        self.launch_streams.append(stream)
        self.give(stream, lambda: self.memory.load(kernel)(blocks, values, stream))

    def _cuEventCreate(self, flags):
        self.events[number := max(self.events, default=0) + 1] = None
        return real.CUevent(number)

    def _cuEventRecord(self, event, stream):
        self.events[int(event)] = stream, self._done[stream] + len(self.queues[stream])

    def _cuStreamWaitEvent(self, stream, event, flags):
        self.give(stream, lambda place=self.events[int(event)]: self.drain(*place))

    def _cuEventSynchronize(self, event):
        self.drain(*self.events[int(event)])

    def _cuEventElapsedTime(self, start, stop):
        stream, mark = self.events[int(stop)]
        assert self._done[stream] >= mark
        return 2.0

    def _cuEventDestroy(self, event):
        del self.events[int(event)]

    def _cuCtxSynchronize(self):
        assert self.contexts
        for stream in list(self.queues):
            self.drain(stream)

    def _cuStreamSynchronize(self, stream):
        self.drain(stream)


class FakeLibrary:
    """Makes and reads another library's arrays in the fake's memory, by way of that library's current stream."""

    def __init__(self, driver):
        self.driver, self.stream = driver, 0

    def cells(self, shape, dtype):
        start = self.driver.memory.allocate(np.dtype(dtype).itemsize * int(np.prod(shape)), 0)
        return self.driver.memory.blocks[start].view(dtype).reshape(shape)

    def array(self, values):
        array = self.empty(values.shape, values.dtype)
        self.driver.give(self.stream or 1, lambda: np.copyto(array.cells, values))
        return array

    def read(self, array):
        self.driver.drain(self.stream or 1)
        return array.cells


class FakeTorch(FakeLibrary):
    """The real torch, with tensors that claim to be on the GPU."""

    def __init__(self, driver, monkeypatch):
        super().__init__(driver)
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

    def __init__(self, driver, monkeypatch):
        super().__init__(driver)
        self.ndarray = type("ndarray", (SimpleNamespace,), {"device": SimpleNamespace(id=0)})
        self.cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda _: SimpleNamespace(ptr=self.stream))
        monkeypatch.setitem(sys.modules, "cupy", self)

    def empty(self, shape, dtype):
        cells = self.cells(shape, dtype)
        data = SimpleNamespace(ptr=cells.ctypes.data)
        return self.ndarray(cells=cells, shape=cells.shape, strides=cells.strides, dtype=cells.dtype, data=data)
