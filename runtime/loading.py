"""From a program to something that runs it, on either device. The GPU's half is imported only when it is wanted."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import Program
from hybrid.planning.targets import Machine, Target
from hybrid.runtime import cache, host, store, tuned
from hybrid.runtime.builds import Build
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.executable import Executable

if TYPE_CHECKING:
    from hybrid.runtime.cuda.compiler import DeviceBuild

AnyBuild: TypeAlias = "Build | DeviceBuild"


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
        machine = machine if isinstance(machine, Machine) else tuned.machine_for(program)
        return _recently_loaded(_Request(cache.spelled(program), machine, store.folder(), program))
    from hybrid.runtime.cuda.executable import DeviceExecutable

    return DeviceExecutable(build_for_gpu(program, device), device)


@dataclass(frozen=True)
class _Request:
    spelling: str
    machine: Machine
    folder: Path  # what is kept in memory stands in for one cache on disk
    program: Program = field(compare=False)


@lru_cache(maxsize=32)
def _recently_loaded(request: _Request) -> Executable:
    """A worker process may be sent a new copy of a kernel with every task."""
    return Executable(cache.find_or_build(request.program, request.machine))


def build_for_gpu(program: Program, device: Device | None = None) -> DeviceBuild:
    """It needs no GPU."""
    from hybrid.runtime.cuda.compiler import find_or_build

    return find_or_build(program, device)


def machine_for(device: Device | None) -> Target:
    """What fusion is told about the device."""
    if device is None:
        return host.machine()
    from hybrid.runtime.cuda.compiler import description

    return description(device)


def warn_about(build: AnyBuild) -> None:
    for message, span in build.warnings:
        warnings.warn_explicit(message, RuntimeWarning, span.file, span.line)
