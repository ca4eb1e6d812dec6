"""What to keep in the disk cache, and under which key.

A key covers everything that the result depends on: the program, the processor, this package's own source, and the
versions of what compiles it. A captured value or a helper function is part of the program, so it is covered too.
"""

import hashlib
import importlib.metadata
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from hybrid.codegen.function import Function
from hybrid.ir.nodes import Program
from hybrid.ir.traversal import walk
from hybrid.planning.targets import Machine
from hybrid.runtime import host, interrupts, native, profiling, store
from hybrid.runtime.builds import Build

T = TypeVar("T")


def find_or_build(program: Program, machine: Machine) -> Build:
    def build() -> Build:
        with native.compiling(), interrupts.deferred():
            from hybrid.runtime import compiler  # a warm start never loads the planner
        return compiler.build(program, machine)

    return compiled(program, machine, build)


def compiled(program: Program, target: object, build: Callable[[], T]) -> T:
    """What `build` makes of the program, for the target that this describes."""

    def counted() -> T:
        result = build()
        for profile in tuple(profiling.ACTIVE):
            profile.compiles += 1
        return result

    return remembered(spelled(program) + repr(target), counted)


def spelled(program: Program) -> str:
    """Spans do not change the code, but errors and warnings quote them."""
    return repr((program, program.span, [node.span for node in walk(program.body)]))


def object_code(functions: Sequence[Function]) -> bytes:
    return remembered(repr(functions), lambda: native.object_code(functions))


def key_of(content: str) -> str:
    return hashlib.sha256(_toolchain() + content.encode(errors="backslashreplace")).hexdigest()


def remembered(content: str, make: Callable[[], T]) -> T:
    key = key_of(content)
    stored = store.read(key)
    value: T = make() if stored is None else pickle.loads(stored)
    if stored is None:
        store.write(key, pickle.dumps(value))
    return value


@cache
def _toolchain() -> bytes:
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite", "islpy", "numpy")]
    digest = hashlib.sha256(repr((versions, sys.version, host.target())).encode())
    package = Path(sys.modules["hybrid"].__path__[0])
    for folder in (package / name for name in ("ir", "analysis", "transforms", "planning", "codegen", "runtime")):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.digest()
