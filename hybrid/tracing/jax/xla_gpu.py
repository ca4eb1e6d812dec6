"""A compiled program as a custom call of XLA's on a GPU. Its temporaries are one more result, which nothing reads."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from hybrid.driver import cache as builds
from hybrid.errors import DeviceError
from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import Program
from hybrid.runtime import native
from hybrid.runtime.cuda import launch_entry, launch_program
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.cuda.executable import DeviceExecutable, DeviceExtents
from hybrid.runtime.cuda.scripts import Script
from hybrid.runtime.foreign import real_device
from hybrid.tracing.jax import xla

_loaded: dict[tuple[str, Device], tuple[DeviceExecutable, DeviceExtents]] = {}
_messages: dict[Script, list[int]] = {}  # it also keeps each script for as long as XLA may follow it


def custom_call(program: Program, scalars: Sequence[Number], inputs: Sequence[Any]) -> Sequence[Any]:
    """The program has exact shapes and dense inputs, and writes none of them.

    XLA chooses among JAX's GPUs when it runs, so there is a script for each.
    """
    scripts, cards = list[Script](), list[int]()
    with native.COMPILER_LOCK:
        messages = [xla.message("DeviceError: XLA runs a kernel on a GPU that hybrid has not loaded it on")]
        for device in _devices():
            executable, extents = _load(program, device)
            frame = executable.frames.filled((*[0] * len(program.inputs + program.outputs), *scalars))
            scripts.append(script := executable.script(frame, extents))
            cards += script.address, launch_entry.addresses().perform, len(messages)
            messages += _messages.get(script) or _messages.setdefault(script, _messages_of(script))
    types = [*map(jax.ShapeDtypeStruct, extents.output_shapes, (output.dtype.numpy for output in program.outputs))]
    if size := max(script.workspace_bytes for script in scripts):
        types.append(jax.ShapeDtypeStruct((size,), np.uint8))
    frame[launch_program.SCRIPT // frame.itemsize] = xla.keep_words([*cards, 0])
    plan = xla.Plan(xla.handler().on_gpu, xla.keep_words(messages), frame.tolist(), launch_program.ARGUMENTS)
    return xla.called("CUDA", plan, inputs, types)[: len(program.outputs)]


def _devices() -> list[Device]:
    try:
        ordinals = {each.local_hardware_id for each in jax.local_devices(backend="cuda")}
    except RuntimeError:
        remedy = "Lower it in the process that will run it, with JAX's CUDA plugin installed."
        raise DeviceError("a kernel is lowered for CUDA, but JAX has no such GPU", remedy=remedy) from None
    return [*map(real_device, sorted(ordinals))]


def _load(program: Program, device: Device) -> tuple[DeviceExecutable, DeviceExtents]:
    if (key := (builds.spelled(program), device)) not in _loaded:
        executable = cast(DeviceExecutable, builds.load(program, device))
        builds.warn_about(executable.build)
        _loaded[key] = executable, executable.extents()
    return _loaded[key]


def _messages_of(script: Script) -> list[int]:
    """For each outcome of `launch_program`, in order."""
    return [
        xla.message("DeviceError: the GPU's driver reports error {0} from a kernel's launch"),
        xla.message("DeviceError: XLA gives a kernel an array that is not aligned to 16 bytes"),
        xla.message(f"{type(script.host_fault).__name__}: ", str(script.host_fault)),
        *xla.fault_messages(script.module.faults),
    ]
