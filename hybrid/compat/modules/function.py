"""A built function: it takes every argument, outputs included, and writes in place."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybrid.compat.modules.signature import Signature
from hybrid.driver.loading import Runnable, build_for_gpu, load, warn_about
from hybrid.errors import ShapeError
from hybrid.ir.dtypes import Number
from hybrid.ir.traversal import allocated, loops_in, variables, written
from hybrid.planning.targets import Machine
from hybrid.runtime import arrays, native
from hybrid.runtime.bands import typical_size
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.cuda.array import DeviceArray
from hybrid.runtime.cuda.device import Device

_LARGE = 2048  # a smaller size runs the code that `build` compiled


@dataclass(frozen=True)
class _Binding:
    """What holds for every call with the same shapes, strides and sizes."""

    executable: Runnable
    extents: Any
    known: dict[str, Number]


_Copies = frozenset[int]  # the positions of arrays that compiled code cannot use as they lie


class Function:
    def __init__(self, signature: Signature, machine: Machine | None = None) -> None:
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
        self._variants: dict[Hashable, Runnable] = {}
        typical = tuple(typical for _, typical in program.sizes)
        self.build = build_for_gpu(program) if signature.on_gpu else self._compiled(typical, None).build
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
        if (typical, device) not in self._variants:
            program = self.signature.program
            sizes = tuple((size, value) for (size, _), value in zip(program.sizes, typical, strict=True))
            with native.COMPILER_LOCK:
                self._variants[typical, device] = load(replace(program, sizes=sizes), device, self._machine)
        return self._variants[typical, device]


def _with_copies(values: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [arrays.plain_copy(value) if at in positions else value for at, value in enumerate(values)]
