"""numba on the kernels' own loops, with what its users add: `fastmath`, and `prange` on the outermost loops."""

import ast
import inspect
import math
from typing import Any

import numba
import numpy as np

from benchmarks.peers import Adapter, Formulations
from benchmarks.tables.core import Workload

# Their outermost iterations share cells, so `prange` would race.
SERIAL = {"attention", "cholesky", "heat", "histogram"}
# These add into their output; the others assign every cell and are spared the fill.
NEED_ZEROS = {"conv2d", "column_sum", "pairwise_l1", "attention", "cholesky", "syrk", "matvec", "n_body", "histogram"}
NEED_ZEROS |= {"conv_padded", "conv_strided", "conv_depthwise", "conv_channels_last", "sparse_product", "int8_product"}


@numba.njit(fastmath=True)
def _rsqrt(x: float) -> float:
    return 1 / math.sqrt(x)


def _formulations(row: str, workload: Workload) -> Formulations:
    parallel = row not in SERIAL
    tree = ast.parse(inspect.getsource(workload.kernel))
    for statement in tree.body[0].body:
        if parallel and isinstance(statement, ast.For):
            statement.iter.func.id = "prange"
    new = np.zeros if row in NEED_ZEROS else np.empty
    names: dict[str, Any] = workload.kernel.__globals__ | vars(math)
    names |= {"__name__": __name__, "prange": numba.prange, "rsqrt": _rsqrt}
    names |= {"output_tensor": new, "allocate": new}
    exec(compile(tree, f"<{row}>", "exec"), names)
    return {"njit": numba.njit(names[workload.kernel.__name__], fastmath=True, parallel=parallel)}


ADAPTER = Adapter(_formulations)
