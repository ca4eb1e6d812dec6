"""From a program to something that runs it, on either device. The GPU's half is imported only when it is wanted."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from hybrid.driver import cache
from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import Program
from hybrid.planning.targets import Gpu, Machine, Target
from hybrid.runtime import host, store
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.builds import Build, DeviceBuild
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.executable import Executable

AnyBuild: TypeAlias = Build | DeviceBuild

# A worker process may be sent a new copy of a kernel with every task.
_loaded: BoundedCache[tuple[str, Machine, Path], Executable] = BoundedCache(32)


class Runnable(Protocol):
    """What both devices' executables offer. Arrays and extents are of the device's own kind."""

    @property
    def build(self) -> AnyBuild: ...

    def extents(self, sizes: Sequence[int] = (), scalars: Mapping[str, Number] | None = None) -> Any: ...

    def new_outputs(self, extents: Any) -> list[Any]: ...

    def run(self, arrays: Sequence[Any], scalars: Sequence[Number], extents: Any) -> None: ...


def load(program: Program, device: Device | None, machine: Target | None = None) -> Runnable:
    """A device of None is the CPU. `machine` is then the one to plan for, if it is not this one."""
    if device is None:
        machine = machine if isinstance(machine, Machine) else cache.tuned_machine(program)
        key = cache.spelled(program), machine, store.folder()  # memory stands in for one cache on disk
        return _loaded.get(key) or _loaded.setdefault(key, Executable(cache.find_or_build(program, machine)))
    from hybrid.runtime.cuda.executable import DeviceExecutable

    build = build_for_gpu(program, device)
    return DeviceExecutable(build, device, partial(cache.general_module, build))


def build_for_gpu(program: Program, device: Device | None = None) -> DeviceBuild:
    """It needs no GPU. Without one it is for an H100."""
    return cache.find_or_build_for_device(program, _described(device), device.capability if device else (9, 0))


def machine_for(device: Device | None) -> Target:
    """What fusion is told about the device."""
    return host.machine() if device is None else _described(device)


def _described(device: Device | None) -> Gpu:
    return Gpu() if device is None else Gpu(multiprocessors=device.multiprocessors)


def warn_about(build: AnyBuild) -> None:
    for message, span in build.warnings:
        warnings.warn_explicit(message, RuntimeWarning, span.file, span.line)
