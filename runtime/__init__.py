"""Runs builds, and never plans them: loading, threads, memory and devices."""

from collections.abc import Callable
from typing import Any

# What is built on top of kernels, but needed by a call that has another library's array. `hybrid` itself says how to
# load each: "tensor" is that class, and "torch", "jax" and "dynamo" are the modules that take a call over.
LOADERS: dict[str, Callable[[], Any]] = {}
