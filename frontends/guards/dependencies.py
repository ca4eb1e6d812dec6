"""What one run of a Python function depended on: the search, before and after it, and a watch on it as it runs."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from hybrid.errors import HybridError
from hybrid.frontends.guards.reach import Reach
from hybrid.frontends.guards.spelling import Execution, with_inner
from hybrid.runtime import generators
from hybrid.runtime.arrays import Operand

T = TypeVar("T")

_GIVE_MEMORY = ("asnumpy", "numpy", "asarray", "from_dlpack")  # of a Tensor, for NumPy to write


def run_guarded(
    roots: Sequence[object], run: Callable[[], T], read: Callable[[T], Iterable[Operand]] | None = None
) -> tuple[T, Callable[[], bool] | None, str]:
    """The result of `run`, which starts from the roots; the check of whether that is still good; and why there is none.

    `read` gives the Tensors whose values Python saw. Without it the run builds a kernel, which compiles in every
    Tensor and every other kernel that it reaches.
    """
    execution, into_kernels = Execution(), read is None
    before = Reach(roots, execution, into_kernels=into_kernels)
    with suppress(HybridError):
        _watch(before, before.tensors if before.attributes.keys() & _GIVE_MEMORY else ())
    expected = {id(code) for function in before.functions for code in with_inner(function.__code__)}
    drawn = _random_state(before)
    with execution.watch(expected):
        result = run()
    after = Reach(roots, execution, into_kernels=into_kernels)
    if (reason := after.unguardable) and not after.has_kernels:
        reason = Reach(roots, execution, only_executed=True, into_kernels=into_kernels).unguardable
    try:
        _watch(after, read(result) if read else after.tensors)
    except HybridError:
        reason = "it uses a tensor that is being traced"
    # Such a function may do something else on its next call, whatever the arguments.
    if after.differs_from(before):
        reason = reason or "it changes something that it also reads"
    if _random_state(before) != drawn or {*map(id, after.generators)} - {*map(id, before.generators)}:
        reason = reason or "it draws random numbers"  # as a layer does that is made in the function
    for code in (function.__code__ for function in after.functions):
        if id(code) not in expected and execution.ran(code):
            reason = reason or f"it runs {code.co_qualname}, which could not be found beforehand"
    return result, None if reason else after.guards.compiled(), reason


def _random_state(reach: Reach) -> bytes:
    return pickle.dumps([*map(generators.state_of, (np.random, *reach.generators))])


def _watch(reach: Reach, tensors: Iterable[Operand]) -> None:
    for tensor in tensors:
        reach.guards.watch("{0}.storage()", tensor, is_array=True)
