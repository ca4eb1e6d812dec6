"""What a Python expression can stand for while a function is translated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hybrid.frontends.script.promotion import Scalar
from hybrid.ir import build, linear
from hybrid.ir.nodes import Buffer, Expr


class Refusal(Exception):
    """A CompileError without its span: the translator adds the place that it was working on."""

    def __init__(self, problem: str, remedy: str) -> None:
        self.problem, self.remedy = problem, remedy


@dataclass(frozen=True)
class Stretch:
    """`extent` positions along an axis, `step` apart."""

    start: Expr
    step: int
    extent: Expr

    def at(self, position: Expr) -> Expr:
        return (
            position
            if self.start == build.ZERO and self.step == 1
            else linear.add(self.start, linear.mul(position, self.step))
        )


@dataclass(frozen=True)
class View:
    """A tensor or part of one. Each of the buffer's axes is either fixed at an index or free along a stretch."""

    buffer: Buffer
    axes: tuple[Expr | Stretch, ...]

    @staticmethod
    def whole(buffer: Buffer) -> View:
        return View(buffer, tuple(Stretch(build.ZERO, 1, extent) for extent in buffer.shape))

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(axis.extent for axis in self.axes if isinstance(axis, Stretch))

    def cell(self, positions: tuple[Expr, ...]) -> tuple[Expr, ...]:
        remaining = iter(positions)
        return tuple(axis.at(next(remaining)) if isinstance(axis, Stretch) else axis for axis in self.axes)


@dataclass(frozen=True)
class Elementwise:
    """Arithmetic on views, which is not evaluated until a slice assignment asks for each element."""

    shape: tuple[Expr, ...]
    at: Callable[[tuple[Expr, ...]], Scalar]


@dataclass(frozen=True)
class Counted:
    """Something to loop over: a counter's bounds, and the item for each of its values."""

    start: Expr
    stop: Expr
    item: Callable[[Expr], Value]
    hint: str = ""


@dataclass(frozen=True)
class Grid:
    shape: tuple[Expr, ...]


@dataclass(frozen=True)
class Static:
    """A Python object that exists only while compiling: a string, dtype, module, function or None."""

    value: object


Value = Scalar | View | Elementwise | Counted | Grid | Static | tuple["Value", ...]


def describe(value: Value) -> str:
    match value:
        case Scalar():
            return f"a {value.dtype} scalar"
        case View() | Elementwise():
            return f"a tensor of rank {len(value.shape)}"
        case Counted() | Grid():
            return "a range"
        case Static(inner):
            return repr(inner) if inner is None or isinstance(inner, str) else f"a {type(inner).__name__}"
    return "a tuple"
