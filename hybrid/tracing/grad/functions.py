"""`hybrid.vjp` and `hybrid.grad`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from hybrid.errors import CompileError, user_span
from hybrid.tracing.grad.recording import Recording
from hybrid.tracing.jit.jit import Jit


def vjp(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Gives `f(*args, **kwargs)` and its pullback, which may be called any number of times.

    `pullback(dout)` gives one gradient for each positional argument, nested as it is, with None for what is no float.
    """
    recording = Recording(f, args, kwargs, range(len(args)))
    out = recording.results()
    recording.protect()

    def pullback(dout: Any) -> tuple[Any, ...]:
        return recording.gradients(recording.cotangents(dout))

    return out, pullback


@overload
def grad(f: Jit, argnums: int | Sequence[int] = 0) -> Jit: ...
@overload
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]: ...
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The gradient of a function that gives one float: for one argument, or as a tuple for several."""
    if not callable(f):
        raise CompileError(f"grad needs a function, not a {type(f).__name__}", user_span(), "Pass one.")
    gradient = _Gradient(f, checked_positions(argnums))
    return Jit(gradient) if isinstance(f, Jit) else gradient


@dataclass(frozen=True, eq=False)
class _Gradient:
    function: Callable[..., Any]
    argnums: int | tuple[int, ...]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording = Recording(self.function, args, kwargs, positions_among(self.argnums, args))
        recording.require_a_source()
        recording.require_one_number()
        return picked(recording.gradients(recording.ones(), is_last=True), self.argnums)


def checked_positions(argnums: Any) -> int | tuple[int, ...]:
    is_several = isinstance(argnums, tuple | list | range)
    if not all(isinstance(each, int | np.integer) for each in (argnums if is_several else [argnums])):
        raise CompileError(f"{argnums!r} is not an argument's position", user_span(), "Give integers.")
    return tuple(map(int, argnums)) if is_several else int(argnums)


def positions_among(argnums: int | tuple[int, ...], args: Sequence[Any]) -> set[int]:
    positions = argnums if isinstance(argnums, tuple) else (argnums,)
    for position in positions:
        if not -len(args) <= position < len(args):
            problem = f"the gradient of argument {position} is wanted, but {len(args)} are given by position"
            raise CompileError(problem, user_span(), "Pass it by position. The first is 0.")
    return {position % len(args) for position in positions}


def picked(gradients: Sequence[Any], argnums: int | tuple[int, ...]) -> Any:
    return tuple(gradients[position] for position in argnums) if isinstance(argnums, tuple) else gradients[argnums]
