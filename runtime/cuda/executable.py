"""Runs a compiled program on device arrays: on which stream, and with which of its two variants."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hybrid.codegen.cuda.abi import Module
from hybrid.ir.dtypes import Number
from hybrid.runtime import profiling
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.buffers import Array
from hybrid.runtime.builds import DeviceBuild
from hybrid.runtime.cuda.array import DeviceArray, Home, Layout, home_of, layout_of, refuse_default_stream, run_ordered
from hybrid.runtime.cuda.interface import Device, Stream
from hybrid.runtime.cuda.scripts import Frames, LoadedModule, Script
from hybrid.runtime.entry import entry
from hybrid.runtime.executable import checked_shapes

_UNSEEN: Any = object()
_BYTE = np.dtype(np.uint8)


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
        self.frames = Frames(self.program)
        self._fast = LoadedModule(build.module, self.frames, device)

    @cached_property
    def _general(self) -> LoadedModule:
        return LoadedModule(self._general_module(), self.frames, self.device)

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

        def run(frame: Array, stream: Stream) -> None:
            def workspace(layout: Layout) -> DeviceArray:
                """It is let go at once, so it must be this stream's. A library's may be on another by now."""
                made: DeviceArray = home_of(arrays, self.device, stream).empty(layout)
                return made if made.stream == stream else DeviceArray.empty(layout, self.device, stream)

            self._run_frame(frame, extents, Home(stream, workspace))

        run_ordered(run, self.frames.filled((*[array.address for array in arrays], *scalars)), arrays)

    def bound(
        self,
        extents: DeviceExtents,
        positions: Sequence[int],
        reaches: Mapping[int, tuple[int, int]],
        written: Collection[int],
        addresses: Collection[int],
        home: Home,
    ) -> Callable[[tuple[Any, ...]], bool]:
        """As the CPU's, for arrays that all have this home. They are hybrid's own unless some are `addresses`."""
        new_frame, fill, slots = self.frames.blank.copy, entry().fill, self.frames.slots(positions, reaches, written)
        arrays = positions[: len(self.program.inputs + self.program.outputs)]
        made, address_of, device = [at for at in arrays if at not in addresses], home.address_of, self.device
        usual = None if self._fast.deciding else self._script(self._fast, new_frame(), extents)

        def launch(values: tuple[Any, ...]) -> bool:
            if not addresses:
                if device.current_streams:
                    refuse_default_stream(device)
            elif made:
                words = [*values]
                for at in made:
                    words[at] = address_of(words[at])
                values = tuple(words)
            if not fill(frame := new_frame(), slots, values):
                return False
            if usual is None or usual.workspace_bytes or profiling.ACTIVE or not usual.run(frame, home.stream):
                self._run_frame(frame, extents, home)
            return True

        return launch

    def script(self, frame: Array, extents: DeviceExtents) -> Script:
        """For the frame's scalars, and for aligned arrays."""
        return self._script(self._fast, frame, extents) or self._general_script(frame, extents)

    def _general_script(self, frame: Array, extents: DeviceExtents) -> Script:
        script = self._script(self._general, frame, extents)
        assert script is not None
        return script

    def _script(self, module: LoadedModule, frame: Array, extents: DeviceExtents) -> Script | None:
        key = (module, *map(frame.item, module.deciding)) if module.deciding else module
        if (script := extents.scripts.get(key, _UNSEEN)) is _UNSEEN:
            script = extents.scripts[key] = module.script(extents.values | self.frames.scalars(frame))
        return script

    def _run_frame(self, frame: Array, extents: DeviceExtents, home: Home) -> None:
        run = self._profiled if profiling.ACTIVE else _run_script
        if not run(self.script(frame, extents), frame, home):
            run(self._general_script(frame, extents), frame, home)

    def _profiled(self, script: Script, frame: Array, home: Home) -> bool:
        self.device.refuse_capture("`profile` waits for each launch", "Profile the call outside the graph.")
        seconds, ran = 0.0, [True]
        try:
            seconds = self.device.seconds(lambda: ran.append(_run_script(script, frame, home)), home.stream)
        finally:
            if ran[-1]:
                profiling.record(profiling.Launch(self.program.name, "cuda", seconds))
        return ran[-1]


def _run_script(script: Script, frame: Array, home: Home) -> bool:
    if script.workspace_bytes:  # its next user comes after these launches on the stream
        workspace = home.empty(layout_of(_BYTE, (script.workspace_bytes,), None, True))
        frame[script.frames.workspace // frame.itemsize] = home.address_of(workspace)
    return script.run(frame, home.stream)
