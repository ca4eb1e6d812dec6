"""Runs a compiled program on device arrays: on which stream, and with which of its two variants."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from hybrid.codegen.cuda.abi import ALIGNMENT, Module
from hybrid.ir.dtypes import Number
from hybrid.runtime import profiling
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.builds import DeviceBuild
from hybrid.runtime.cuda.array import DeviceArray, Layout, layout_of, run_ordered
from hybrid.runtime.cuda.interface import Device, Stream
from hybrid.runtime.cuda.scripts import LoadedModule, Script
from hybrid.runtime.executable import checked_shapes

_UNSEEN: Any = object()


@dataclass(frozen=True)
class DeviceExtents:
    """What follows from the values of a program's sizes."""

    sizes: tuple[int, ...]
    values: dict[str, Number]
    output_shapes: tuple[tuple[int, ...], ...]
    output_layouts: tuple[Layout, ...]
    # By variant, and by the scalars that decide.
    scripts: BoundedCache[object, Script | None] = field(default_factory=lambda: BoundedCache(64))


class DeviceExecutable:
    def __init__(self, build: DeviceBuild, device: Device, general: Callable[[], Module]) -> None:
        """`general` gives the variant that assumes nothing of sizes and alignment, if a call ever needs it."""
        self.build, self.program, self.device, self._general_module = build, build.scheduled, device, general
        self._fast = LoadedModule(build.module, self.program, device)
        arguments = self.program.inputs + self.program.outputs
        self._aligned = [number for number, buffer in enumerate(arguments) if buffer in build.module.aligned]

    @cached_property
    def _general(self) -> LoadedModule:
        return LoadedModule(self._general_module(), self.program, self.device)

    def extents(self, sizes: Sequence[int] = (), scalars: Mapping[str, Number] | None = None) -> DeviceExtents:
        """`scalars` are needed only where one of them decides the shape of a temporary."""
        values = dict(scalars or {}) | {var.name: n for (var, _), n in zip(self.program.sizes, sizes, strict=True)}
        shapes = checked_shapes(self.program, values)
        pairs = zip(self.program.outputs, shapes, strict=True)
        layouts = tuple(layout_of(buffer.dtype.numpy, shape, None, True) for buffer, shape in pairs)
        return DeviceExtents(tuple(sizes), values, shapes, layouts)

    def new_outputs(self, extents: DeviceExtents) -> list[DeviceArray]:
        return [DeviceArray.empty(layout, self.device) for layout in extents.output_layouts]

    def run(self, arrays: Sequence[DeviceArray], scalars: Sequence[Number], extents: DeviceExtents) -> None:
        """`arrays` are the inputs and then the outputs, with the dtypes, shapes and strides that were compiled for."""
        words: list[Any] = [array.address for array in arrays]
        low_bits = 0
        for number in self._aligned:
            low_bits |= words[number]
        script = None if low_bits % ALIGNMENT else self._script(self._fast, scalars, extents)
        script = script or self._script(self._general, scalars, extents)
        assert script is not None
        words += scalars
        run_ordered(partial(self._profiled, script) if profiling.ACTIVE else script.run, words, arrays)

    def _script(self, module: LoadedModule, scalars: Sequence[Number], extents: DeviceExtents) -> Script | None:
        key = (module, *[repr(scalars[number]) for number in module.deciding]) if module.deciding else module
        if (script := extents.scripts.get(key, _UNSEEN)) is _UNSEEN:
            named = {var.name: value for var, value in zip(self.program.scalars, scalars, strict=True)}
            script = extents.scripts[key] = module.script(extents.values | named)
        return script

    def _profiled(self, script: Script, words: list[Any], stream: Stream) -> None:
        seconds = 0.0
        try:
            seconds = self.device.seconds(partial(script.run, words, stream), stream)
        finally:
            profiling.record(profiling.Launch(self.program.name, "cuda", seconds))
