"""`hybrid.to_torch` and `hybrid.to_jax`. The names exist without the frameworks, which are imported by a call."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

from hybrid.errors import HybridError
from hybrid.runtime import LOADERS

if TYPE_CHECKING:
    from hybrid.tracing.torch.operator import Operator


class MissingExtra(HybridError, ImportError):
    pass


def to_torch(function: Callable[..., Any]) -> Operator:
    """A kernel, a primitive, a Cell or a `jit` function, as an operator of PyTorch."""
    return cast("Operator", _interceptor("torch").Operator(function))


def to_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel, a primitive, a Cell or a `jit` function, as a function that JAX can transform."""
    return cast("Callable[..., Any]", _interceptor("jax").transformable(function))


def _interceptor(framework: str) -> Any:
    if find_spec(framework) is None:
        remedy = f"Install hybrid with its `{framework}` extra."
        raise MissingExtra(f"`to_{framework}` needs {framework}, which is not installed", remedy=remedy)
    return LOADERS[framework]()
