"""hybrid, on the kernels as written."""

from collections.abc import Callable
from functools import cache

import hybrid
from benchmarks.peers import Adapter
from benchmarks.pullbacks import joined
from benchmarks.tables.core import Array, Workload

_kernel = cache(hybrid.kernel)

ADAPTER = Adapter(lambda row, workload: {"kernel": _kernel(workload.kernel)})


def _with_backward(workload: Workload) -> Callable[..., tuple[Array, ...]]:
    kernel = _kernel(workload.kernel)

    def both_passes(*arguments: Array) -> tuple[Array, ...]:
        out, pullback = hybrid.vjp(kernel, *arguments[:-1])
        return out, *pullback(arguments[-1])

    return both_passes


VJP = Adapter(lambda row, workload: {"vjp": _with_backward(workload)}, to_numpy=joined)
VJP_IN_A_GRAPH = Adapter(lambda row, workload: {"jit": hybrid.jit(_with_backward(workload))}, to_numpy=joined)
