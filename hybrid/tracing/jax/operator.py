"""Kernels as functions that JAX can transform."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid.errors import CompileError, user_span
from hybrid.ir.dtypes import DType
from hybrid.tracing.frameworks.bridge import Bridge, operator_of
from hybrid.tracing.frameworks.calls import ArrayType, Call
from hybrid.tracing.frameworks.framework import Arrays, Framework
from hybrid.tracing.jax import primitive as jax_primitive
from hybrid.tracing.jit import trees


class _Jax(Framework):
    def owns(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array)

    def type_of(self, array: Any) -> ArrayType:
        return jax_primitive.type_of(array)

    def constant(self, array: Any) -> Any:
        return jnp.array(np.asarray(array, array.dtype.newbyteorder("=")))

    def is_weak(self, array: Any) -> bool:
        return bool(array.ndim == 0 and jax.typeof(array).weak_type)

    def result_dtype(self, dtype: DType) -> DType:
        return DType.of(jax.dtypes.canonicalize_dtype(dtype.numpy))

    def apply(self, call: Call, arrays: Arrays, written: Sequence[int]) -> Arrays:
        return jax_primitive.bind(replace(call, spelling=repr(call.numbers)), arrays)

    def stopped(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array)

    def with_gradient(
        self, forward: Callable[[Arrays], Arrays], backward: Callable[[Arrays, Arrays, Arrays], Arrays], arrays: Arrays
    ) -> Arrays:
        function = jax.custom_vjp(lambda *given: list(forward(given)))

        def remembering(*given: Any) -> Any:
            return (results := function(*given)), (given, results)

        def pullback(kept: tuple[Arrays, Arrays], cotangents: Arrays) -> Any:
            given, results = kept
            pairs = zip(results, cotangents, strict=True)
            douts = [jnp.zeros_like(result) if each.dtype == jax.dtypes.float0 else each for result, each in pairs]
            pairs = zip(given, backward(given, results, douts), strict=True)
            return tuple(None if gradient is None else gradient.astype(array.dtype) for array, gradient in pairs)

        function.defvjp(remembering, pullback)
        return function(*arrays)


_JAX = _Jax()


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    bridge = Bridge(_JAX)
    # NumPy's arrays are arguments to JAX too, so a kernel may write its copy of one.
    args, kwargs = trees.map_leaves(
        lambda leaf: _JAX.constant(leaf) if type(leaf) is np.ndarray else leaf, (args, kwargs)
    )
    returned = bridge.run(function, args, kwargs)
    if returned is None and bridge.has_written:
        remedy = "Return the arguments that it writes, and use those."
        raise CompileError("JAX's arrays never change, so this call would have no effect", user_span(), remedy)
    return returned


def transformable(function: Callable[..., Any]) -> Callable[..., Any]:
    function = operator_of(function)

    @functools.wraps(function, updated=())
    def operator(*args: Any, **kwargs: Any) -> Any:
        return call(function, args, kwargs)

    return operator
