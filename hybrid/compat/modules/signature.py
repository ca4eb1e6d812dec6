"""What a built function takes, and how its sizes follow from the arguments of a call."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.array.tensor import Tensor
from hybrid.compat.modules.ndarray import NDArray
from hybrid.dispatch import placement
from hybrid.errors import CompileError, DeviceError, ShapeError
from hybrid.frontends.tir.translate import narrowed_sizes
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT32, Number
from hybrid.ir.interpreter import evaluate
from hybrid.ir.printer import show
from hybrid.ir.traversal import substitute, variables
from hybrid.runtime import foreign
from hybrid.runtime.cuda import device as gpus
from hybrid.runtime.cuda.array import Storage, device_of
from hybrid.runtime.cuda.device import Device


@dataclass(frozen=True)
class _Source:
    """An axis of an argument whose extent is `slope * size + rest`, where those two are known by then."""

    size: ir.Var
    position: int
    axis: int
    slope: ir.Expr
    rest: ir.Expr


class Signature:
    def __init__(
        self, name: str, program: ir.Program, parameters: Sequence[ir.Buffer | ir.Var], on_gpu: bool = False
    ) -> None:
        self.on_gpu = on_gpu
        self.name, self.program, self.parameters = name, program, tuple(parameters)
        self.buffers = {at: each for at, each in enumerate(parameters) if isinstance(each, ir.Buffer)}
        self._scalars = {at: each for at, each in enumerate(parameters) if isinstance(each, ir.Var)}
        self._sources = self._find_sources()
        self._narrowed = narrowed_sizes(program)

    def _find_sources(self) -> list[_Source]:
        known, sources = set(self._scalars.values()), []
        while options := list(self._solvable(known)):
            sources.append(min(options, key=lambda option: not isinstance(option.slope, ir.Const)))
            known.add(sources[-1].size)
        strides = [stride for buffer in self.buffers.values() for stride in buffer.strides or ()]
        known |= {var for var in map(_bare_variable, strides) if var and var in self.program.scalars}
        for var in (*(size for size, _ in self.program.sizes), *self.program.scalars):
            if var not in known:
                problem = f"the value of `{var.name}` does not follow from the arguments of {self.name}"
                remedy = f"Add `{var.name}` to the list of arguments. If it is an axis, use it only in its reduction."
                raise CompileError(problem, self.program.span, remedy)
        return sources

    def _solvable(self, known: set[ir.Var]) -> Iterator[_Source]:
        for position, buffer in self.buffers.items():
            for axis, extent in enumerate(buffer.shape):
                match list(variables(extent) - known):
                    case [size] if (slope := linear.slope(extent, size)) and slope != build.ZERO:
                        yield _Source(size, position, axis, slope, substitute(extent, {size: build.ZERO}))

    def accept(self, args: Sequence[Any]) -> list[Any]:
        """The arguments as their memory, and as Python numbers."""
        if len(args) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            problem = f"{self.name} takes {len(self.parameters)} arguments ({names}), but was given {len(args)}"
            raise ShapeError(problem, remedy="Pass the outputs too: they are written in place.")
        values = list(args)
        for at, buffer in self.buffers.items():
            if type(args[at]) is not np.ndarray:
                values[at] = self._array(args[at], buffer)
        for at, var in self._scalars.items():
            values[at] = self._number(args[at], var)
        return values

    def _array(self, arg: Any, buffer: ir.Buffer) -> Storage:
        if isinstance(arg, NDArray):
            return arg.storage()
        if isinstance(arg, Tensor):
            if self.on_gpu:
                placement.follow_target(arg)
            return arg.storage()
        if isinstance(arg, np.ndarray | np.generic) and not isinstance(arg, np.ma.MaskedArray):
            return np.asarray(arg) if isinstance(arg, np.ndarray) else np.broadcast_to(arg, ())  # a scalar is read-only
        if library := foreign.library_of(arg):
            try:
                return library.borrow(arg)
            except ShapeError as error:
                raise self._mismatch(buffer, f"is unusable: {error}") from None
        raise self._mismatch(buffer, f"is a {type(arg).__name__}, not an array", "Pass a NumPy array or an nd.array.")

    def _number(self, arg: Any, var: ir.Var) -> Number:
        value = getattr(arg, "value", arg)  # of a TVM constant
        if isinstance(value, np.generic | np.ndarray) and not value.shape:
            value = value.item()
        if var.dtype.is_float and isinstance(value, numbers.Real):
            return float(value)
        if not var.dtype.is_float and isinstance(value, numbers.Integral) and var.dtype.holds(operator.index(value)):
            return operator.index(value)
        wanted = "a number" if var.dtype.is_float else "a bool" if var.dtype is BOOL else f"an integer of {var.dtype}"
        raise self._mismatch(var, f"must be {wanted}, not {arg!r}")

    def device_for(self, values: Sequence[Any]) -> Device | None:
        """The one that holds every array of a call, which must be of the kind that the function was built for."""
        devices = {at: device_of(values[at]) for at in self.buffers}
        wanted = next(filter(None, devices.values()), None) if self.on_gpu else None
        for at, device in devices.items():
            if device is not wanted or (self.on_gpu and device is None):
                place = wanted or ("a GPU" if self.on_gpu else "the CPU")
                problem = f"{self.name} runs on {place}, but `{self.buffers[at].name}` is on {device or 'the CPU'}"
                remedy = "Make every array with `nd.array(values, device)`, for one device of the build's target."
                raise DeviceError(problem, remedy=remedy)
        return wanted or (gpus.find() if self.on_gpu else None)

    def bind_shapes(self, values: Sequence[Any]) -> dict[str, Number]:
        """The sizes and scalars of a call, once every array's shape and dtype have been checked."""
        known: dict[str, Number] = {var.name: values[at] for at, var in self._scalars.items()}
        for size, _ in self.program.sizes:
            if not 0 <= known.get(size.name, 0) <= LARGEST_SIZE:
                raise self._mismatch(size, f"is a size, and cannot be {known[size.name]}")
        for at, buffer in self.buffers.items():
            array = values[at]
            if array.dtype.newbyteorder("=") != buffer.dtype.numpy:
                remedy = "Convert it with astype."
                if buffer in self.program.outputs:
                    remedy = f'Pass an array of {buffer.dtype}, or end the `compute` with `.astype("{array.dtype}")`.'
                raise self._mismatch(buffer, f"has dtype {array.dtype}, not {buffer.dtype}", remedy)
            if array.ndim != len(buffer.shape):
                raise self._mismatch(buffer, f"has the shape {array.shape}, but its rank must be {len(buffer.shape)}")
        for source in self._sources:
            slope, excess = evaluate(source.slope, known), values[source.position].shape[source.axis]
            excess -= evaluate(source.rest, known)
            size_value = excess // slope if slope else 0
            if not 0 <= size_value <= LARGEST_SIZE or size_value * slope != excess:
                buffer, shape = self.buffers[source.position], values[source.position].shape
                problem = f"has the shape {shape}, which is {_spelled(buffer.shape)} for no `{source.size.name}`"
                raise self._mismatch(buffer, problem)
            if source.size in self._narrowed and not INT32.holds(size_value):
                problem = f"makes `{source.size.name}` {size_value}, but that or an index up to it is used as an int32"
                remedy = 'Declare the size with dtype="int64", and keep its indices int64.'
                raise self._mismatch(self.buffers[source.position], problem, remedy)
            known[source.size.name] = size_value
        for at, buffer in self.buffers.items():
            if (wanted := tuple(evaluate(extent, known) for extent in buffer.shape)) != values[at].shape:
                problem = f"has the shape {values[at].shape}, not {wanted}"
                raise self._mismatch(buffer, problem, self._origins(buffer.shape, known))
        return known

    def bind_strides(self, values: Sequence[Any], known: dict[str, Number]) -> None:
        """Adds the stride variables to what is known, and checks the strides that were declared."""
        axes = [
            (values[at].size > 0 and extent > 1, buffer, stride, step // values[at].itemsize)
            for at, buffer in self.buffers.items()
            for extent, stride, step in zip(values[at].shape, buffer.strides or (), values[at].strides, strict=False)
        ]
        # An axis with only one position may have any stride, so a variable takes it only if no other axis has one.
        for _, _, stride, step in sorted(axes, key=lambda axis: not axis[0]):
            if var := _bare_variable(stride):
                known.setdefault(var.name, step if var.dtype.holds(step) else 0)
        for matters, buffer, stride, step in axes:
            if matters and evaluate(stride, known) != step:
                wanted = tuple(evaluate(each, known) for each in buffer.strides or ())
                raise self._mismatch(buffer, f"does not have the strides {wanted} that it was declared with")

    def _origins(self, shape: tuple[ir.Expr, ...], known: dict[str, Number]) -> str:
        used = variables(shape)
        facts = [f"{var.name} is {known[var.name]}" for var in self._scalars.values() if var in used]
        facts += [
            f"{source.size.name} is {known[source.size.name]}, from `{self.buffers[source.position].name}`"
            for source in self._sources
            if source.size in used
        ]
        return f"It was declared as {_spelled(shape)}, and {'; '.join(facts)}." if facts else ""

    def _mismatch(self, parameter: ir.Buffer | ir.Var, problem: str, remedy: str = "") -> ShapeError:
        position = self.parameters.index(parameter) + 1
        return ShapeError(f"argument {position} of {self.name}, `{parameter.name}`, {problem}", remedy=remedy)


def _spelled(shape: tuple[ir.Expr, ...]) -> str:
    return f"({', '.join(map(show, shape))}{',' * (len(shape) == 1)})"


def _bare_variable(stride: ir.Expr) -> ir.Var | None:
    inner = stride.value if isinstance(stride, ir.Cast) else stride
    return inner if isinstance(inner, ir.Var) else None
