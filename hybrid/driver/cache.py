"""Builds, found in the disk cache or made, and what tuning found. A warm start never loads the pipeline.

A key covers everything that the build depends on: the program, the target, the source of the layers that compile it,
and the versions of what they use. A captured value or a helper function is part of the program, so it is covered too.
"""

from __future__ import annotations

import ast
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from hybrid.ir.nodes import Program
from hybrid.ir.traversal import walk
from hybrid.planning.targets import Answers, Gpu, Machine
from hybrid.runtime import host, interrupts, native, profiling, store, threads
from hybrid.runtime.builds import Build, DeviceBuild, generated

if TYPE_CHECKING:
    from hybrid.codegen.cuda.abi import Module

T = TypeVar("T")
SOURCES = (*store.SOURCES, "transforms", "planning", "driver")  # all that this package imports; a test holds that


def find_or_build(program: Program, machine: Machine) -> Build:
    build: Build = _compiled(program, machine, lambda: _pipeline().build(program, machine))
    return build


def find_or_build_for_device(program: Program, gpu: Gpu, capability: tuple[int, int]) -> DeviceBuild:
    target = gpu, capability
    with native.COMPILER_LOCK:
        build: DeviceBuild = _compiled(program, target, lambda: _pipeline().build_for_device(program, *target))
    return build


def general_module(build: DeviceBuild) -> Module:
    """The variant that assumes nothing of sizes and alignment. Most programs never need it."""
    with native.compiling():
        key = key_of("general " + spelled(build.scheduled))
        return store.remembered(key, lambda: generated(_pipeline().lowered(build.scheduled), general=True))


def _pipeline() -> Any:
    with native.compiling(), interrupts.deferred():
        from hybrid.driver import pipeline
    return pipeline


def spelled(program: Program) -> str:
    """Spans do not change the code, but errors and warnings quote them."""
    return repr((program, program.span, [node.span for node in walk(program.body)]))


def key_of(content: str) -> str:
    return store.key_of(content, SOURCES)


def _compiled(program: Program, target: object, build: Callable[[], T]) -> T:
    def counted() -> T:
        result = build()
        for profile in tuple(profiling.ACTIVE):
            profile.compiles += 1
        return result

    return store.remembered(key_of(spelled(program) + repr(target)), counted)


def tuned_machine(program: Program) -> Machine:
    """This one, with the answers that were measured best for the program."""
    stored = store.read(_program_key(program))
    return replace(host.machine(), answers=pickle.loads(stored)) if stored else host.machine()


def keep_answers(program: Program, answers: Answers) -> None:
    store.write(_program_key(program), pickle.dumps(answers))


def is_tuned_for(function: ast.AST, leaves: Sequence[Any]) -> bool:
    """Whether the function was tuned for these shapes, and so should not share code between them and others."""
    return store.read(_shapes_key(function, leaves)) is not None


def keep_shapes(function: ast.AST, leaves: Sequence[Any]) -> None:
    store.write(_shapes_key(function, leaves), b"")


def _program_key(program: Program) -> str:
    """It leaves out where the source is, so that a kernel stays tuned when lines are added above it."""
    return key_of(repr(("tuned", program, host.machine(), threads.get_num_threads())))


def _shapes_key(function: ast.AST, leaves: Sequence[Any]) -> str:
    return key_of(repr(("tuned", ast.dump(function), [tuple(getattr(leaf, "shape", ())) for leaf in leaves])))
