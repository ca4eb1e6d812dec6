"""Kernels as functions that JAX can transform. Every call is one primitive, whose rules each bind it again."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hybrid.dispatch import keys, trees
from hybrid.dispatch.arguments import ArrayType, as_number
from hybrid.dispatch.call import Call
from hybrid.dispatch.operation import Derived
from hybrid.errors import CompileError, DeviceError, ShapeError, user_span
from hybrid.frontends.signature import PADDED_FORM
from hybrid.ir.dtypes import DType
from hybrid.runtime.foreign import Watched
from hybrid.tracing.bridge import Arrays, Bridge, PureCall, operator_of
from hybrid.tracing.derivations import Converted
from hybrid.tracing.jax import xla, xla_gpu

# With `tangent_of`, the call is the forward-mode derivative of that one with respect to those of its arrays.
_TangentOf = tuple[PureCall, tuple[int, ...]] | None

_primitive = Primitive("hybrid")
_primitive.multiple_results = True


def bind(call: PureCall, arrays: Sequence[Any], tangent_of: _TangentOf = None) -> list[Any]:
    # Under `shard_map`, an array that every device has alike is marked as varying, so that its gradient is summed.
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    arrays = [jax.lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(arrays, missing, strict=True)]
    return list(_primitive.bind(*arrays, call=call, tangent_of=tangent_of)) if call.results else []


def type_of(array: Any) -> ArrayType:
    array = array.aval if ad.is_undefined_primal(array) else jax.typeof(array)
    try:
        return ArrayType(tuple(map(int, array.shape)), DType.of(np.dtype(array.dtype)).numpy)
    except (TypeError, ValueError):
        problem = f"kernels do not support an array of dtype {array.dtype} and shape {array.shape}"
        remedy = f"Give it constant extents, and one of the dtypes {', '.join(map(str, DType))}."
        raise ShapeError(problem, user_span(), remedy) from None


_compiled = jax.jit(_primitive.bind, static_argnames=("call", "tangent_of"))


def _run(*arrays: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, **parameters)


def _result_types(*types: Any, call: PureCall, tangent_of: _TangentOf) -> list[Any]:
    if not types:
        return [jax.core.ShapedArray(each.shape, each.dtype) for each in call.results]
    whole = jax.sharding.NamedSharding(types[0].sharding.mesh, jax.sharding.PartitionSpec())
    return [types[0].update(shape=r.shape, dtype=r.dtype, weak_type=False, sharding=whole) for r in call.results]


def _lowered(backend: ModuleType, *arrays: Any, call: PureCall, tangent_of: _TangentOf) -> Sequence[Any]:
    call.require_current("JAX has kept a trace from before the change. Call `jax.clear_caches()`.")
    translation, read = call.translate(list(map(type_of, arrays)), call.numbers)
    leaves = call.on(arrays).leaves
    scalars = [*(as_number(leaves[position]) for position in translation.scalar_positions), *translation.constants]
    results: Sequence[Any] = backend.custom_call(translation.program, scalars, [arrays[index] for index in read])
    return results


def _elsewhere(*_: Any, call: PureCall, tangent_of: _TangentOf) -> NoReturn:
    remedy = "Put its arrays on `jax.devices('cpu')[0]`, or call the kernel itself outside any JAX transformation."
    raise DeviceError(
        f"as an operator of JAX, {call.operation.name} runs only on the CPU and NVIDIA's GPUs", remedy=remedy
    )


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: PureCall, tangent_of: _TangentOf) -> Any:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    moved = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    return bind(call.batched(int(size), [axis is not None for axis in axes]), moved), [0] * len(call.results)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: PureCall, tangent_of: _TangentOf) -> Any:
    results, types = bind(call, arrays, tangent_of), list(map(type_of, arrays))
    varying = tuple(n for n, tangent in enumerate(tangents) if types[n].is_float and not _is_zero(tangent))
    changes = {}
    if varying and call.float_results:
        operands = [*arrays, *results, *(_zeros(call.results[n]) for n in call.float_results)]
        made = bind(call.tangent(types, varying, True), [*operands, *(tangents[n] for n in varying)], (call, varying))
        changes = dict(zip(call.float_results, made, strict=True))
    return results, [changes.get(n, ad.Zero(jax.typeof(each).to_tangent_aval())) for n, each in enumerate(results)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: PureCall, tangent_of: _TangentOf) -> list[Any]:
    """The call is linear in the unknown arrays, so its transpose is its backward pass, at any value of them."""
    unknown = [n for n, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    types = list(map(type_of, arrays))
    seeded = [n for n, each in enumerate(cotangents) if call.results[n].is_float and not _is_zero(each)]
    given = [cotangents[n] for n in seeded]
    if not seeded:
        return [None] * len(arrays)
    if tangent_of and unknown[0] >= (first := len(arrays) - len(tangent_of[1])):
        # Reverse mode comes this way, and needs only the backward pass of the call that was differentiated.
        (forward, varying), known = tangent_of, arrays[: first - len(call.results)]
        wanted = [varying[n - first] for n in unknown]
        made = bind(forward.backward(types, wanted, [forward.float_results[n] for n in seeded], True), [*known, *given])
    else:
        values = [_zeros(types[n]) if n in unknown else array for n, array in enumerate(arrays)]
        made = bind(call.backward(types, unknown, seeded, False), [*values, *given])
    gradients = dict(zip(unknown, made, strict=True))
    return [gradients.get(n) for n in range(len(arrays))]


def _is_zero(value: Any) -> bool:
    return isinstance(value, ad.Zero)


def _zeros(kind: ArrayType) -> Any:
    return jnp.zeros(kind.shape, kind.dtype)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, _elsewhere)
mlir.register_lowering(_primitive, mlir.lower_fun(functools.partial(_lowered, xla)), platform="cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(functools.partial(_lowered, xla_gpu)), platform="cuda")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose


class _Jax(Bridge):
    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array) and not keys.is_generator(leaf)

    def key(self, generator: Any) -> Any:
        return draw_key(generator)

    def type_of(self, array: Any) -> ArrayType:
        return type_of(array)

    def constant(self, array: Any) -> Any:
        return jnp.array(np.asarray(array, array.dtype.newbyteorder("=")))

    def require_shapes(self, translation: Derived, arrays: Arrays) -> None:
        super().require_shapes(translation, arrays)
        if translation.capacities:  # XLA could not run it again with more room
            problem = f"a length in {translation.program.name} depends on data, but JAX must know shapes ahead"
            raise CompileError(problem, translation.program.span, PADDED_FORM)

    def is_weak(self, array: Any) -> bool:
        return bool(array.ndim == 0 and jax.typeof(array).weak_type)

    def as_operator(self, call: PureCall, types: Sequence[ArrayType], compiled_in: Sequence[Any]) -> PureCall:
        results = tuple(replace(each, dtype=jax.dtypes.canonicalize_dtype(each.dtype)) for each in call.results)
        if results != call.results:
            narrowed = call.operation.then(Converted, tuple(DType.of(each.dtype) for each in results))
            call = replace(call, operation=narrowed, results=results)
        return replace(call, spelling=repr(call.numbers))

    def apply(self, call: PureCall, arrays: Arrays, written: Sequence[int]) -> Arrays:
        return bind(call, arrays)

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


def draw_key(generator: Any, leaves: Sequence[Any] = ()) -> Any:
    """JAX replays what it has traced, so a key from any other generator would be the same in every call."""
    if not isinstance(generator, jax.Array):
        what = "the global generator" if keys.is_global(generator) else f"a {type(generator).__name__}"
        remedy = (
            "Give the kernel a parameter `rng`, draw with `rng.random()` and the like, and pass `jax.random.key(0)`."
        )
        raise CompileError(f"under JAX, a kernel cannot draw random numbers from {what}", user_span(), remedy)
    return keys.words_of(generator)


def transformable(function: Callable[..., Any]) -> Callable[..., Any]:
    function = operator_of(function)

    @functools.wraps(function, updated=())
    def operator(*args: Any, **kwargs: Any) -> Any:
        return call(function, args, kwargs)

    return operator
