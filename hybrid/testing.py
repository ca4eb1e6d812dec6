"""Builds an operator, launches it and compares its results, with the spellings of AKG's tests."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from hybrid.compat.function import Signature
from hybrid.compat.modules import Module, build, measure
from hybrid.compat.ndarray import Device, NDArray, array, cuda, opened
from hybrid.driver.tuning import Clock, Tuning, tune
from hybrid.driver.tuning_samples import Sample
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.ir.dtypes import DType
from hybrid.runtime.buffers import Array
from hybrid.te import Tensor, create_schedule, placeholder

__all__ = ["TunedModule", "compare_tensor", "get_rtol_atol", "mod_launch", "op_build_test", "random_gaussian"]

_TIMED_LAUNCHES = 5
_MOST_TRIALS = 10

_LOG = logging.getLogger("hybrid.testing")


class TunedModule(Module):
    """A module that runs the fastest of the schedules that were timed. `print(module.tuning)` lists them."""

    def __init__(self, signature: Signature, tuning: Tuning) -> None:
        super().__init__([signature], tuning.best.machine)
        self.tuning = tuning


def op_build_test(
    op_func: Callable[..., Any],
    input_shapes: Sequence[Any],
    input_types: Sequence[Any],
    op_attrs: Sequence[Any] | None = None,
    kernel_name: str | bool | None = "",
    attrs: Mapping[str, Any] | None = None,
    log_cce: bool = False,
    dump_ir: bool = True,
    dump_cce: bool = True,
    polyhedral: bool = True,
    tuning: bool = False,
    *,
    sample: Sequence[Any] | None = None,
    clock: Clock = time.perf_counter,
) -> Module:
    """Builds `op_func(*placeholders, *op_attrs)` as a module that takes the inputs and then the outputs.

    With `tuning`, schedules are timed on `sample`, which is the arguments of a launch, or else on random data. Of
    `attrs`, only "binds" has an effect, and the four flags of AKG that follow it have none.
    """
    inputs = _placeholders(input_shapes, input_types)
    name = kernel_name if kernel_name and isinstance(kernel_name, str) else getattr(op_func, "__name__", "operator")
    returned = _items(op_func(*inputs, *(op_attrs or ())))
    outputs = [item for item in returned if isinstance(item, Tensor)]
    defaults = [item for item in returned if isinstance(item, Mapping)]
    schedulers = [item for item in returned if callable(item) and not isinstance(item, Tensor)]
    if not outputs or len(outputs) + len(defaults) + len(schedulers) < len(returned):
        problem = f"{name} returns {', '.join(type(item).__name__ for item in returned) or 'nothing'}"
        remedy = "Return te tensors, with a dict of attributes or a function of the schedule if you need them."
        raise CompileError(problem, user_span(), remedy)

    schedule = create_schedule([output.op for output in outputs])
    for scheduler in schedulers:
        scheduler(schedule)
    binds = next((each["binds"] for each in (attrs or {}, *defaults) if each.get("binds")), None)
    module = build(schedule, [*_items(inputs), *outputs], name=name, binds=binds)
    return _tuned(module.entry_func.signature, sample, clock) if tuning else module


def _items(value: Any) -> list[Any]:
    return [each for item in value for each in _items(item)] if isinstance(value, tuple | list) else [value]


def mod_launch(
    mod: Callable[..., None],
    args: Sequence[Any],
    outputs: int | Sequence[int] = (-1,),
    tuning: bool = False,
    device_id: int = 0,
    expect: Any = None,
) -> Any:
    """Runs a module on copies of the arguments, and gives the one at `outputs`, or a tuple of those.

    With `tuning` it gives that and `{"run_time": seconds}`. `expect` is never looked at.
    """
    positions = [outputs] if isinstance(outputs, int) else list(outputs)
    if not all(-len(args) <= position < len(args) for position in positions):
        remedy = "Give the positions of the outputs among the arguments."
        raise ShapeError(f"mod_launch has {len(args)} arguments, but outputs={outputs}", user_span(), remedy)
    gpu = cuda(device_id) if getattr(mod, "imported_modules", None) else None
    copies = _copies(args, gpu)
    mod(*copies)
    copies = [each.numpy() if isinstance(each, NDArray) else each for each in copies]
    result = copies[positions[0]] if len(positions) == 1 else tuple(copies[position] for position in positions)
    if not tuning:
        return result
    spares = _copies(args, gpu)
    return result, {"run_time": measure(lambda: mod(*spares), 1, _TIMED_LAUNCHES, 0, opened(gpu)).min}


def _copies(args: Sequence[Any], gpu: Device | None) -> list[Any]:
    def copy(arg: Any) -> Any:
        return array(arg, gpu) if gpu else np.asanyarray(arg).copy()

    is_array = [hasattr(arg, "__array__") and not isinstance(arg, np.generic) for arg in args]
    return [copy(arg) if copied else arg for arg, copied in zip(args, is_array, strict=True)]


def _placeholders(shapes: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """A list of shapes in the place of one gives a list of placeholders."""
    if isinstance(dtypes, str) or len(shapes) != len(dtypes):
        problem = f"op_build_test has {len(shapes)} input shapes, but the dtypes {dtypes!r}"
        raise ShapeError(problem, user_span(), "Give a list with one dtype for each shape.")
    numbers = count(1)

    def made(shape: Any, dtype: Any) -> Any:
        if isinstance(shape, list | tuple) and any(isinstance(item, list | tuple) for item in shape):
            dtypes = dtype if isinstance(dtype, list | tuple) else [dtype] * len(shape)
            return [made(*pair) for pair in zip(shape, dtypes, strict=True)]
        return placeholder(shape, dtype, f"input_{next(numbers)}")

    return list(map(made, shapes, dtypes))


def _tuned(signature: Signature, args: Sequence[Any] | None, clock: Clock) -> TunedModule:
    program, sample = signature.program, None
    if args is not None:
        values = signature.accept(args)
        known, given = signature.bind_shapes(values), dict(zip(signature.parameters, values, strict=True))
        signature.bind_strides(values, known)
        scalars, sizes = [known[var.name] for var in program.scalars], [int(known[n.name]) for n, _ in program.sizes]
        sample = Sample([given[buffer] for buffer in program.inputs], scalars, sizes)
    tuning = tune(program, sample, most_trials=_MOST_TRIALS, clock=clock)
    if tuning.best.seconds is None:
        warnings.warn(f"{signature.name} keeps its default schedule, {tuning.best.remark}", RuntimeWarning, 3)
    return TunedModule(signature, tuning)


def random_gaussian(
    size: int | Sequence[int], miu: float = 0, sigma: float = 8, seed: int | None = None, *, epsilon: float = 0
) -> Array:
    """Normal samples in float64, none of them nearer to zero than `epsilon`. Without a seed, `np.random.seed` rules."""
    if not sigma >= 0:
        raise ShapeError(f"a normal distribution cannot have sigma={sigma}", remedy="Give one from 0 up.")
    generator = np.random if seed is None else np.random.RandomState(seed)
    samples = np.asarray(generator.normal(miu, sigma, size))
    return np.where(np.abs(samples) < epsilon, np.copysign(epsilon, samples), samples) if epsilon else samples


def get_rtol_atol(op_name: str, dtype: Any, rtol: float = 5e-3, atol: float = 5e-3) -> tuple[float, float]:
    """The tolerances that are given, unless AKG's RUNTIME_MODE asks for its tighter ones. The name plays no part."""
    if os.environ.get("RUNTIME_MODE") not in ("rpc_cloud", "air_cloud"):
        return rtol, atol
    return (1e-3, 1e-3) if DType.of(dtype) is DType.FLOAT16 else (1e-4, 1e-4)


def compare_tensor(
    acu_output: Any, exp_output: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """NumPy's `allclose`, but the expected values must broadcast to the actual ones. A mismatch is logged."""
    actual, expected = _widened(acu_output), _widened(exp_output)
    try:
        expected = np.broadcast_to(expected, np.broadcast_shapes(actual.shape, (1,) * expected.ndim))
    except ValueError:
        _LOG.error("the result has the shape %s, but %s was expected", actual.shape, expected.shape)
        return False
    actual = actual.reshape(expected.shape)
    close = np.isclose(actual, expected, rtol, atol, equal_nan)
    if not close.all():
        first = tuple(np.argwhere(~close)[0].tolist())
        message = "%d of %d values differ (rtol=%g, atol=%g). The first is at %s: %s, but %s was expected"
        _LOG.error(message, np.sum(~close), close.size, rtol, atol, first, actual[first], expected[first])
    return bool(close.all())


def _widened(values: Any) -> Array:
    """In 16 bits, the default tolerances would round to nothing."""
    array = np.asarray(values)
    return array.astype(np.float64) if "float" in array.dtype.name else array
