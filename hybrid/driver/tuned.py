"""What tuning found, kept in the disk cache.

The keys leave out where a kernel's source is, so that it stays tuned when lines are added above it.
"""

import ast
import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hybrid.driver import cache
from hybrid.ir.nodes import Program
from hybrid.planning.targets import Answers, Machine
from hybrid.runtime import host, store, threads


def machine_for(program: Program) -> Machine:
    """This one, with the answers that were measured best for the program."""
    stored = store.read(_program_key(program))
    return replace(host.machine(), answers=pickle.loads(stored)) if stored else host.machine()


def keep(program: Program, answers: Answers) -> None:
    store.write(_program_key(program), pickle.dumps(answers))


def has_shapes(function: ast.AST, leaves: Sequence[Any]) -> bool:
    """Whether the function was tuned for these shapes, and so should not share code between them and others."""
    return store.read(_shapes_key(function, leaves)) is not None


def keep_shapes(function: ast.AST, leaves: Sequence[Any]) -> None:
    store.write(_shapes_key(function, leaves), b"")


def _program_key(program: Program) -> str:
    return cache.key_of(repr(("tuned", program, host.machine(), threads.get_num_threads())))


def _shapes_key(function: ast.AST, leaves: Sequence[Any]) -> str:
    return cache.key_of(repr(("tuned", ast.dump(function), [tuple(getattr(leaf, "shape", ())) for leaf in leaves])))
