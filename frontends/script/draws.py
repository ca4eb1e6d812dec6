"""Translates the primitive that random numbers come from."""

from collections.abc import Callable

from hybrid.frontends.script.context import Context
from hybrid.frontends.script.values import Value


def handlers(context: Context) -> dict[object, Callable[..., Value]]:
    return {}
