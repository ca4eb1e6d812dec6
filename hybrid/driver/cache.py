"""From a program to something that runs it: the builds, derived programs and tunings that the disk cache holds.

A warm start never loads the pipeline, and the GPU's half is imported only when it is wanted.

A key covers everything that the build depends on: the program, the target, the source of the layers that compile it,
and the versions of what they use. A captured value or a helper function is part of the program, so it is covered too.
"""

from __future__ import annotations

import ast
import importlib
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast

from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import Node, Program
from hybrid.ir.traversal import BLOCK_FIELDS, OPERAND_FIELDS, walk
from hybrid.planning.targets import Answers, Gpu, Machine, Target
from hybrid.runtime import host, interrupts, native, profiling, store, threads
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.builds import Build, DeviceBuild, generated
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.executable import Executable

if TYPE_CHECKING:
    from hybrid.codegen.cuda.abi import Module

T = TypeVar("T")
SOURCES = (*store.SOURCES, "transforms", "planning", "driver")  # all that this package imports; a test holds that
AnyBuild: TypeAlias = Build | DeviceBuild

# A worker process may be sent a new copy of a kernel with every task.
_loaded: BoundedCache[tuple[str, Machine, Path], Executable] = BoundedCache(32)


def find_or_build(program: Program, machine: Machine) -> Build:
    build: Build = _compiled(program, machine, lambda: _pipeline().build(program, machine))
    return build


def find_or_build_for_device(program: Program, gpu: Gpu) -> DeviceBuild:
    """It needs no GPU."""
    with native.COMPILER_LOCK:
        build: DeviceBuild = _compiled(program, gpu, lambda: _pipeline().build_for_device(program, gpu))
    return build


def general_module(build: DeviceBuild) -> Module:
    """The variant that assumes nothing of sizes and alignment. Most programs never need it."""
    with native.compiling():
        key = key_of(f"general {build.capability} {spelled(build.scheduled)}")
        return store.remembered(key, lambda: generated(_pipeline().lowered(build.scheduled), True, build.capability))


def remembered(transformation: str, program: Program, *settings: object) -> Any:
    """What a function of `hybrid.transforms`, such as "autodiff.backward.backward", gives for these arguments.

    It is imported only on a miss. `repr` must spell the settings in full, and the same way in every process.
    """
    module, _, name = f"hybrid.transforms.{transformation}".rpartition(".")

    def transformed() -> Any:
        with native.compiling():
            with interrupts.deferred():
                function = getattr(importlib.import_module(module), name)
            return function(program, *settings)

    return store.remembered(key_of(repr((transformation, settings)) + spelled(program)), transformed)


def _pipeline() -> Any:
    with native.compiling(), interrupts.deferred():
        from hybrid.driver import pipeline
    return pipeline


def spelled(program: Program, with_spans: bool = True) -> str:
    """The whole program, quicker than by `repr`. Spans do not change the code, but errors and warnings quote them.

    Each node gives its kind, its own fields and the lengths of its tuples of children, which follow it.
    """
    known: dict[int, str] = {}  # by identity: many nodes share a buffer, a dtype or a span
    words = [repr((replace(program, body=()), len(program.body), with_spans and program.span))]
    for node in walk(program.body):
        kind, own, children = _layout(cast(Any, type(node)), with_spans)
        words.append(kind)
        for name in own:
            value = getattr(node, name)
            words.append(known.get(id(value)) or known.setdefault(id(value), repr(value)))
        words += [str(len(child)) for name in children if type(child := getattr(node, name)) is tuple]
    return "\n".join(words)


@cache
def _layout(kind: type[Node], with_spans: bool) -> tuple[str, list[str], tuple[str, ...]]:
    children = (*OPERAND_FIELDS.get(kind, ()), *BLOCK_FIELDS.get(kind, ()))
    own = [each.name for each in fields(kind) if each.name not in children and (each.repr or with_spans)]
    return kind.__name__, own, children


def key_of(content: str) -> str:
    return store.key_of(content, SOURCES)


def _compiled(program: Program, target: object, build: Callable[[], T]) -> T:
    def counted() -> T:
        result = build()
        for profile in tuple(profiling.ACTIVE):
            profile.compiles += 1
        return result

    return store.remembered(key_of(spelled(program) + repr(target)), counted)


def tuned_machine(program: Program, device: Device | None) -> Target:
    """The device, with the answers that were measured best for the program on one of its kind."""
    stored = store.read(_program_key(program, device))
    return replace(machine_for(device), answers=pickle.loads(stored) if stored else ())


def keep_answers(program: Program, device: Device | None, answers: Answers) -> None:
    store.write(_program_key(program, device), pickle.dumps(answers))


def is_tuned_for(function: ast.AST, leaves: Sequence[Any]) -> bool:
    """Whether the function was tuned for these shapes, and so should not share code between them and others."""
    return store.read(_shapes_key(function, leaves)) is not None


def keep_shapes(function: ast.AST, leaves: Sequence[Any]) -> None:
    store.write(_shapes_key(function, leaves), b"")


def _program_key(program: Program, device: Device | None) -> str:
    """It leaves out where the source is, so that a kernel stays tuned when lines are added above it."""
    where = machine_for(device), device.name if device else threads.get_num_threads()
    return key_of(repr(("tuned", *where)) + spelled(program, with_spans=False))


def _shapes_key(function: ast.AST, leaves: Sequence[Any]) -> str:
    return key_of(repr(("tuned", ast.dump(function), [tuple(getattr(leaf, "shape", ())) for leaf in leaves])))


class Runnable(Protocol):
    """What both devices' executables offer. Arrays and extents are of the device's own kind."""

    @property
    def build(self) -> AnyBuild: ...

    def extents(self, sizes: Sequence[int] = (), scalars: Mapping[str, Number] | None = None) -> Any: ...

    def new_outputs(self, extents: Any) -> list[Any]: ...

    def run(self, arrays: Sequence[Any], scalars: Sequence[Number], extents: Any) -> None: ...


def load(program: Program, device: Device | None, machine: Target | None = None) -> Runnable:
    """A device of None is the CPU. `machine` is the one to plan for, if it is of the device's kind."""
    if machine is None or isinstance(machine, Gpu) != bool(device):
        machine = tuned_machine(program, device)
    if isinstance(machine, Machine):
        key = spelled(program), machine, store.folder()  # memory stands in for one cache on disk
        return _loaded.get(key) or _loaded.setdefault(key, Executable(find_or_build(program, machine)))
    from hybrid.runtime.cuda.executable import DeviceExecutable

    build = find_or_build_for_device(program, machine)
    return DeviceExecutable(build, cast(Device, device), partial(general_module, build))


def machine_for(device: Device | None) -> Target:
    """What the planners are told about the device."""
    return host.machine() if device is None else _described(device)


def _described(device: Device) -> Gpu:
    return Gpu.of(device.capability, device.multiprocessors)


def warn_about(build: AnyBuild) -> None:
    for message, span in build.warnings:
        warnings.warn_explicit(message, RuntimeWarning, span.file, span.line)
