"""Handing a call over to PyTorch or JAX, which may be recording or tracing what is done with its arguments."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hybrid.dispatch.placement import PLAIN, foreign_library
from hybrid.dispatch.trees import CONTAINERS
from hybrid.runtime import LOADERS
from hybrid.runtime.operand import Operand

# It takes the function, and then its arguments. A framework's module has one named `call`, and `run` for a Call.
Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def compiling_handler() -> Handler | None:
    """Not None while `torch.compile` is reading the calling code, and not running it."""
    if "torch._dynamo" not in sys.modules or not sys.modules["torch"].compiler.is_dynamo_compiling():
        return None
    handler: Handler = LOADERS["dynamo"]().call
    return handler


def handler_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Handler | None:
    """For a function that is made of kernels. None if the call is ours to run."""
    if "torch._dynamo" in sys.modules and (handler := compiling_handler()):
        return handler
    framework = _watcher((*args, *kwargs.values()) if kwargs else args)
    return LOADERS[framework]().call if framework else None


def _watcher(values: Iterable[Any]) -> str:
    for value in values:
        if isinstance(value, Operand) or type(value) in PLAIN:
            continue
        if isinstance(value, CONTAINERS):
            if framework := _watcher(value.values() if isinstance(value, dict) else value):
                return framework
        elif (library := foreign_library(value)) and not library.is_plain(value):
            return library.framework
    return ""
