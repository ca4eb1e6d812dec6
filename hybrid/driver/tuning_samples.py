"""The data that a program is timed on, and a way to make some up that the program accepts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hybrid.driver.cache import Runnable
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType, Number
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import find, walk, written
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.cuda.array import DeviceArray, Storage, empty_on, layout_of, on_host
from hybrid.runtime.cuda.device import Device

_CACHE_LINE = 64
_JUNK = 77  # in the outputs before a run, so that an element which is not written shows


@dataclass(frozen=True)
class Sample:
    """Values for a program's inputs, scalars and sizes, each in the program's order. The arrays are never written."""

    inputs: Sequence[Storage]
    scalars: Sequence[Number] = ()
    sizes: Sequence[int] = ()


class Rig:
    """Memory in the layout that a program declares, on which any build of it can run a sample again and again."""

    def __init__(self, program: ir.Program, sample: Sample, device: Device | None = None) -> None:
        self.device, self._sample, self._values = device, sample, _values(program, sample)
        pairs, changed = zip(program.inputs, sample.inputs, strict=True), written(program.body)
        inputs = [
            (buffer, _array_for(buffer, self._values, device, _offset_of(start)), start) for buffer, start in pairs
        ]
        self._outputs = [_array_for(buffer, self._values, device) for buffer in program.outputs]
        self._arrays = [*(array for _, array, _ in inputs), *self._outputs]
        self._restored = [(array, start) for buffer, array, start in inputs if buffer in changed]
        for _, array, start in inputs:
            array[...] = start

    def restore(self) -> None:
        for array, start in self._restored:
            array[...] = start

    def launcher(self, executable: Runnable) -> Callable[[], None]:
        extents = executable.extents(self._sample.sizes, self._values)
        return partial(executable.run, self._arrays, self._sample.scalars, extents)

    def results(self, executable: Runnable) -> list[Array]:
        """Copies of everything that a run from the start writes."""
        self.restore()
        for output in self._outputs:
            output[...] = np.broadcast_to(np.array(_JUNK).astype(output.dtype), output.shape)
        self.launcher(executable)()
        return [np.array(on_host(array)) for array in (*self._outputs, *(array for array, _ in self._restored))]


def agree(results: Sequence[Array], expected: Sequence[Array], strict: bool) -> bool:
    return all(_agree(*pair, strict) for pair in zip(results, expected, strict=True))


def _agree(result: Array, expected: Array, strict: bool) -> bool:
    """A reordered sum is allowed half of its digits, counted from the largest result."""
    if not DType.of(expected.dtype).is_float:
        return bool(np.array_equal(result, expected))
    precision = float(np.spacing(expected.dtype.type(1)))
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return bool(np.allclose(result, expected, 0, 0 if strict else math.sqrt(precision) * largest, equal_nan=True))


def invented(program: ir.Program, default: Runnable) -> Sample | None:
    """Random data on which the program does not fault, if any is found.

    An integer input may hold indices, so it ranges up to the largest of the tensors' extents that causes no fault.
    """
    if find(program.body, ir.While):
        return None  # it might never end
    rng = np.random.default_rng(0)
    sample = Sample((), [var.dtype.convert(1).item() for var in program.scalars], [n for _, n in program.sizes])
    values = _values(program, sample)
    shapes = [_evaluated(buffer.shape, values) for buffer in (*program.inputs, *program.outputs)]
    faults = tuple({node.fault.error for node in walk(program.body) if isinstance(node, ir.Check | ir.Assert)})

    def runs(inputs: list[Array]) -> bool:
        try:
            Rig(program, replace(sample, inputs=inputs)).launcher(default)()
        except faults:
            return False
        return True

    def drawn(number: int, low: int, high: int) -> Array:
        dtype, shape = program.inputs[number].dtype, shapes[number]
        if dtype.is_float:
            return np.asarray(rng.uniform(0.5, 1, shape) if low else rng.standard_normal(shape), dtype.numpy)
        return np.asarray(rng.integers(low, min(high, int(dtype.limits[1]) + 1), shape), dtype.numpy)

    for low in (0, 1):  # a divisor cannot be 0
        inputs = [drawn(number, low, low + 1) for number in range(len(program.inputs))]
        if not runs(inputs):
            continue
        limits = sorted({extent for shape in shapes for extent in shape if extent > low + 1}, reverse=True)
        for number in (number for number, buffer in enumerate(program.inputs) if not buffer.dtype.is_float):
            wider = ([*inputs[:number], drawn(number, low, high), *inputs[number + 1 :]] for high in limits)
            inputs = next(filter(runs, wider), inputs)
        return replace(sample, inputs=inputs)
    return None


def _values(program: ir.Program, sample: Sample) -> dict[str, Number]:
    names = [var.name for var in (*program.scalars, *(size for size, _ in program.sizes))]
    return dict(zip(names, (*sample.scalars, *sample.sizes), strict=True))


def _evaluated(extents: Sequence[ir.Expr], values: Mapping[str, Number]) -> tuple[int, ...]:
    return tuple(int(evaluate(extent, values)) for extent in extents)


def _offset_of(array: Storage) -> int:
    """In elements, from the start of a cache line. Which schedule is fastest can depend on it."""
    return (array.address if isinstance(array, DeviceArray) else address(array)) % _CACHE_LINE // array.itemsize


def _array_for(buffer: ir.Buffer, values: Mapping[str, Number], device: Device | None, offset: int = 0) -> Storage:
    shape, dtype = _evaluated(buffer.shape, values), buffer.dtype.numpy
    strides, first, count = None, offset, math.prod(shape)
    if buffer.strides and count:
        steps = _evaluated(buffer.strides, values)
        reaches = [step * (extent - 1) for step, extent in zip(steps, shape, strict=True)]
        strides, count = tuple(step * dtype.itemsize for step in steps), sum(map(abs, reaches)) + 1
        first -= sum(min(reach, 0) for reach in reaches)
    memory, start = empty_on(device, (offset + count,), dtype), first * dtype.itemsize
    if isinstance(memory, DeviceArray):
        layout = layout_of(dtype, shape, strides, True)
        return DeviceArray(layout, memory.address + start, memory.device, memory.stream, memory)
    return np.ndarray(shape, dtype, memory.view(np.uint8), start, strides)
