"""Runs single kernels on NumPy arrays, through the driver but without our runtime."""

import re

import numpy as np
from cuda.bindings.driver import CUfunction_attribute
from numpy.lib.array_utils import byte_bounds

from hybrid.ir.nodes import Buffer
from hybrid.runtime.cuda import toolchain
from tests.support.emulator.device import Pose, call, posing


def launch(ptx, blocks, threads, *arguments, dynamic_bytes=0, capability=(9, 0)):
    """Each argument is an array, which the kernel uses where it lies, or a NumPy scalar."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    values = [np.array(each.ctypes.data if isinstance(each, np.ndarray) else each) for each in arguments]
    pointers = np.array([value.ctypes.data for value in values], np.uint64)
    with posing(Pose(capability)):
        module = call("cuModuleLoadData", ptx.encode())
        function = call("cuModuleGetFunction", module, re.search(r"\.entry ([\w$]+)", ptx)[1].encode())
        if dynamic_bytes:
            limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, limit, dynamic_bytes)
        for start, end in (ranges := _ranges(arrays)):
            call("cuMemHostRegister", start, end - start, 0)
        try:
            call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, dynamic_bytes, 0, pointers.ctypes.data, 0)
        finally:
            for start, _ in ranges:
                call("cuMemHostUnregister", start)


def _ranges(arrays):
    ranges = []
    for start, end in sorted(byte_bounds(array) for array in arrays if array.size):
        if ranges and start < ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], end)
        else:
            ranges.append([start, end])
    return ranges


class Emulated:
    """A `machine` for `simulate`. `ptx` may take the place of the kernel's own."""

    def __init__(self, kernel, capability=(9, 0), ptx=None):
        self._kernel, self._capability, self._ptx = kernel, capability, ptx or toolchain.ptx(kernel, capability)

    def launch(self, blocks, arguments):
        kernel = self._kernel
        pairs = zip(kernel.parameters, arguments, strict=True)
        typed = [value if isinstance(each, Buffer) else each.dtype.numpy.type(value) for each, value in pairs]
        launch(
            self._ptx, blocks, kernel.threads, *typed, dynamic_bytes=kernel.dynamic_bytes, capability=self._capability
        )
