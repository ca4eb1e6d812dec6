"""Checks on the arguments that decide which code a function is, such as a mode, a flag or a dtype."""

from typing import Any

from hybrid.errors import ShapeError
from hybrid.frontends.arrays.primitives import compile_time


@compile_time
def known(setting: Any) -> Any:
    """Itself. If it is an argument of the kernel, each of its values is compiled apart."""
    return setting


@compile_time
def require_one_of(name: str, setting: Any, *choices: Any) -> None:
    if setting not in choices:
        raise ShapeError(f"the {name} is {setting!r}", remedy=f"Use one of {', '.join(map(repr, choices))}.")


@compile_time
def unrolled(count: int) -> tuple[int, ...]:
    """`range(count)`, for a loop that is unrolled while compiling."""
    return tuple(range(count))


@compile_time
def is_inexact(dtype: Any) -> bool:
    return dtype.kind not in "biu"
