"""Kernels as functions that JAX can transform."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid.dispatch import trees
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import Call
from hybrid.ir.dtypes import DType
from hybrid.runtime.foreign import Watched
from hybrid.tracing.bridge import Arrays, Bridge, operator_of
from hybrid.tracing.derivations import Converted
from hybrid.tracing.jax import primitive as jax_primitive
from hybrid.tracing.pure_calls import PureCall


class _Jax(Bridge):
    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array)

    def type_of(self, array: Any) -> ArrayType:
        return jax_primitive.type_of(array)

    def constant(self, array: Any) -> Any:
        return jnp.array(np.asarray(array, array.dtype.newbyteorder("=")))

    def is_weak(self, array: Any) -> bool:
        return bool(array.ndim == 0 and jax.typeof(array).weak_type)

    def as_operator(self, call: PureCall, types: Sequence[ArrayType], compiled_in: Sequence[Any]) -> PureCall:
        results = tuple(replace(each, dtype=jax.dtypes.canonicalize_dtype(each.dtype)) for each in call.results)
        if results != call.results:
            narrowed = call.operation.then(Converted, tuple(DType.of(each.dtype) for each in results))
            call = replace(call, operation=narrowed, results=results)
        return replace(call, spelling=repr(call.numbers))

    def apply(self, call: PureCall, arrays: Arrays, written: Sequence[int]) -> Arrays:
        return jax_primitive.bind(call, arrays)

    def assigned(self, argument: Any, new: Any) -> Any:
        return new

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


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    bridge = _Jax()
    # NumPy's arrays are arguments to JAX too, so a kernel may write its copy of one.
    args, kwargs = trees.map_leaves(lambda x: bridge.constant(x) if type(x) is np.ndarray else x, (args, kwargs))
    return bridge.run(function, args, kwargs)


def run(bound: Call) -> Any:
    """A kernel reads JAX's arrays where they lie, unless they are being traced or it writes one."""
    with suppress(Watched):
        return bound.launch()
    return call(lambda *given: bound.on(given).dispatch(), bound.given, {})


def transformable(function: Callable[..., Any]) -> Callable[..., Any]:
    function = operator_of(function)

    @functools.wraps(function, updated=())
    def operator(*args: Any, **kwargs: Any) -> Any:
        return call(function, args, kwargs)

    return operator
