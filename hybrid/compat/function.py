"""A built function: it takes every argument, outputs included, finds its sizes from them, and writes in place."""

import numbers
import operator
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.array.tensor import Tensor
from hybrid.compat.ndarray import NDArray
from hybrid.dispatch import placement
from hybrid.driver.cache import Runnable, find_or_build_for_device, load, warn_about
from hybrid.errors import CompileError, DeviceError, ShapeError
from hybrid.frontends.signature import size_sources
from hybrid.frontends.tir.translate import narrowed_sizes
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT32, Number
from hybrid.ir.interpreter import evaluate
from hybrid.ir.printer import show
from hybrid.ir.traversal import allocated, loops_in, variables, written
from hybrid.planning.targets import Gpu, Target
from hybrid.runtime import arrays, foreign, native
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.builds import typical_size
from hybrid.runtime.cuda import device as gpus
from hybrid.runtime.cuda.array import DeviceArray, Storage, device_of
from hybrid.runtime.cuda.device import Device

_LARGE = 2048  # a smaller size runs the code that `build` compiled


class Signature:
    def __init__(
        self, name: str, program: ir.Program, parameters: Sequence[ir.Buffer | ir.Var], on_gpu: bool = False
    ) -> None:
        self.on_gpu = on_gpu
        self.name, self.program, self.parameters = name, program, tuple(parameters)
        self.buffers = {at: each for at, each in enumerate(parameters) if isinstance(each, ir.Buffer)}
        self._scalars = {at: each for at, each in enumerate(parameters) if isinstance(each, ir.Var)}
        self._sources = size_sources(list(self.buffers.values()), set(self._scalars.values()))
        self._narrowed = narrowed_sizes(program)
        known = {*self._scalars.values(), *(source.size for source in self._sources)}
        strides = [stride for buffer in self.buffers.values() for stride in buffer.strides or ()]
        known |= {var for var in map(_bare_variable, strides) if var and var in self.program.scalars}
        for var in (*(size for size, _ in self.program.sizes), *self.program.scalars):
            if var not in known:
                problem = f"the value of `{var.name}` does not follow from the arguments of {self.name}"
                remedy = f"Add `{var.name}` to the list of arguments. If it is an axis, use it only in its reduction."
                raise CompileError(problem, self.program.span, remedy)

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
        for size, buffer, axis, slope, rest in self._sources:
            shape, step = values[self.parameters.index(buffer)].shape, evaluate(slope, known)
            excess = shape[axis] - evaluate(rest, known)
            known[size.name] = value = excess // step if step else 0
            if not 0 <= value <= LARGEST_SIZE or value * step != excess:
                problem = f"has the shape {shape}, which is {_spelled(buffer.shape)} for no `{size.name}`"
                raise self._mismatch(buffer, problem)
            if size in self._narrowed and not INT32.holds(value):
                problem = f"makes `{size.name}` {value}, but that or an index up to it is used as an int32"
                remedy = 'Declare the size with dtype="int64", and keep its indices int64.'
                raise self._mismatch(buffer, problem, remedy)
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
        sources = ((size.name, buffer.name) for size, buffer, *_ in self._sources if size in used)
        facts += [f"{size} is {known[size]}, from `{buffer}`" for size, buffer in sources]
        return f"It was declared as {_spelled(shape)}, and {'; '.join(facts)}." if facts else ""

    def _mismatch(self, parameter: ir.Buffer | ir.Var, problem: str, remedy: str = "") -> ShapeError:
        position = self.parameters.index(parameter) + 1
        return ShapeError(f"argument {position} of {self.name}, `{parameter.name}`, {problem}", remedy=remedy)


def _spelled(shape: tuple[ir.Expr, ...]) -> str:
    return f"({', '.join(map(show, shape))}{',' * (len(shape) == 1)})"


def _bare_variable(stride: ir.Expr) -> ir.Var | None:
    inner = stride.value if isinstance(stride, ir.Cast) else stride
    return inner if isinstance(inner, ir.Var) else None


@dataclass(frozen=True)
class _Binding:
    """What holds for every call with the same shapes, strides and sizes."""

    executable: Runnable
    extents: Any
    known: dict[str, Number]


_Copies = frozenset[int]  # the positions of arrays that compiled code cannot use as they lie


class Function:
    def __init__(self, signature: Signature, machine: Target | None = None) -> None:
        """`machine` is the one to plan for, if it is not this one."""
        self._machine = machine
        self.signature, program = signature, signature.program
        position = {parameter: at for at, parameter in enumerate(signature.parameters)}
        self._arrays = [position[buffer] for buffer in program.inputs + program.outputs]
        self._scalars = [(var.name, position.get(var)) for var in program.scalars]
        outputs = [position[buffer] for buffer in program.outputs]
        self._written = {*outputs, *(position[buffer] for buffer in written(program.body) if buffer in position)}
        # An output that overlaps an input is computed elsewhere. Any other overlap with a written array is an error.
        self._resolvable = [(at, other) for at in outputs for other in self._arrays if other not in self._written]
        self._forbidden = {
            at: [other for other in self._arrays if other != at and (at, other) not in self._resolvable]
            for at in sorted(self._written)
        }
        buffers = (*signature.buffers.values(), *allocated(program.body))
        deciding = variables([each for buffer in buffers for each in (*buffer.shape, *(buffer.strides or ()))])
        self._deciding = [position[var] for var in deciding | dict(program.sizes).keys() if var in position]

        self._bindings: BoundedCache[Hashable, _Binding | _Copies] = BoundedCache(4096)
        self._variants: BoundedCache[Hashable, Runnable] = BoundedCache(64)
        typical = tuple(typical for _, typical in program.sizes)
        self.build = (
            find_or_build_for_device(program, Gpu()) if signature.on_gpu else self._compiled(typical, None).build
        )
        self._is_planned = not all(loop.fixed for loop in loops_in(self.build.unscheduled.body))
        warn_about(self.build)

    def __call__(self, *args: Any) -> None:
        values, buffers = self.signature.accept(args), self.signature.buffers
        binding = self._binding(values)  # first, since it checks that the arrays are on one device
        for at, rivals in self._forbidden.items():
            others = [(buffers[other].name, values[other]) for other in rivals]
            arrays.require_writable(buffers[at].name, values[at], others, self.signature.program.span)
        passed = values
        if overlapping := [at for at, other in self._resolvable if arrays.overlap(values[at], values[other])]:
            binding = self._binding(passed := _with_copies(values, overlapping))
        while not isinstance(binding, _Binding):
            binding = self._binding(passed := _with_copies(passed, binding))
        scalars = [binding.known[name] if at is None else values[at] for name, at in self._scalars]
        binding.executable.run([passed[at] for at in self._arrays], scalars, binding.extents)
        for at in self._written:
            if passed[at] is not values[at]:
                values[at][...] = passed[at]

    def _binding(self, values: Sequence[Any]) -> _Binding | _Copies:
        layouts = [
            (a.flags, a.device) if isinstance(a, DeviceArray) else (a.dtype, a.shape, a.strides, a.flags.aligned)
            for a in map(values.__getitem__, self._arrays)
        ]
        key = (*layouts, *map(values.__getitem__, self._deciding))
        if (binding := self._bindings.get(key)) is None:
            binding = self._bindings[key] = self._bind(values)
        return binding

    def _bind(self, values: Sequence[Any]) -> _Binding | _Copies:
        signature, program = self.signature, self.signature.program
        device, known = signature.device_for(values), signature.bind_shapes(values)
        strided = frozenset(at for at in self._arrays if not values[at].flags.c_contiguous)
        unfit = frozenset(at for at in self._arrays if arrays.needs_copy(values[at]))
        if unfit := unfit | {at for at in strided if not signature.buffers[at].strides}:
            return unfit
        try:
            signature.bind_strides(values, known)
        except ShapeError:
            if strided:
                return strided  # dense copies may have the strides that were declared
            raise
        sizes = [int(known[size.name]) for size, _ in program.sizes]
        typical = [
            typical_size(size) if size >= _LARGE and self._is_planned else usual
            for size, (_, usual) in zip(sizes, program.sizes, strict=True)
        ]
        executable = self._compiled(tuple(typical), device)
        return _Binding(executable, executable.extents(sizes, known), known)

    def _compiled(self, typical: tuple[int, ...], device: Device | None) -> Runnable:
        if (variant := self._variants.get((typical, device))) is None:
            program = self.signature.program
            sizes = tuple((size, value) for (size, _), value in zip(program.sizes, typical, strict=True))
            with native.COMPILER_LOCK:
                variant = self._variants[typical, device] = load(replace(program, sizes=sizes), device, self._machine)
        return variant


def _with_copies(values: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [arrays.plain_copy(value) if at in positions else value for at, value in enumerate(values)]
