"""How `torch.compile` meets a kernel: its first stage leaves the call whole, and its second traces into it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid.dispatch.kernel import Kernel
from hybrid.runtime import LOADERS
from hybrid.tracing.torch import replays

_functions: dict[tuple[int, int], Callable[..., Any]] = {}


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A graph cannot hold the function, so it has its id, on which Dynamo guards.

    A kernel that is read as a method is a new object each time, so it is known by the two that it is made of.
    """
    if isinstance(function, Kernel) and "hybrid_unbound" in function.__dict__:
        function, owner = function.__dict__["hybrid_unbound"], function.hybrid_owner
        _remember(function, owner)
        return _call(id(function), id(owner), args, kwargs, replays.EPOCH)
    _remember(function, None)
    return _call(id(function), 0, args, kwargs, replays.EPOCH)


def _remember(function: Any, owner: object) -> bool:
    key = id(function), 0 if owner is None else id(owner)
    _functions[key] = function if owner is None else function.__get__(owner)
    return True


def _call(function: int, owner: int, args: Sequence[Any], kwargs: dict[str, Any], _epoch: str) -> Any:
    return LOADERS["torch"]().call(_functions[function, owner], args, kwargs)


torch.compiler.assume_constant_result(_remember)  # so it is run while tracing
torch.compiler.allow_in_graph(_call)
