"""Handing a call over to PyTorch or JAX, when one of them is recording or tracing what is done with its arguments."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

from hybrid.array.tensor import Tensor
from hybrid.dispatch.placement import PLAIN
from hybrid.runtime.foreign import library_of

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]  # takes the function, and then its arguments


def compiling_handler() -> Handler | None:
    """Not None while `torch.compile` is reading the calling code, and not running it."""
    if "torch._dynamo" not in sys.modules or not sys.modules["torch"].compiler.is_dynamo_compiling():
        return None
    from hybrid.tracing.torch.dynamo import call_in_graph

    return call_in_graph


def handler_of(framework: str) -> Handler:
    handler: Handler = import_module(f"hybrid.tracing.frameworks.{framework}").call
    return handler


def handler_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Handler | None:
    """None if the call is ours to run."""
    if handler := compiling_handler():
        return handler
    framework = _watcher(args) or (kwargs and _watcher(kwargs.values()))
    return handler_of(framework) if framework else None


def _watcher(values: Iterable[Any]) -> str:
    for value in values:
        if type(value) in PLAIN or isinstance(value, Tensor):
            continue
        if isinstance(value, tuple | list | dict):
            if framework := _watcher(value.values() if isinstance(value, dict) else value):
                return framework
        elif (library := library_of(value)) and not library.is_plain(value):
            return library.framework
    return ""
