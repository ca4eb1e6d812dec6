"""The least time that this machine could take over each row, by its arithmetic or by its memory.

Operations are those that the loops spell, with `exp` or a division as one, so a row that is heavy with them cannot
come near its limit. Bytes are those of each input that is needed and of the output, once each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from operator import attrgetter

import numpy as np

import hybrid
from benchmarks import limits, report
from benchmarks.measure import median_seconds
from benchmarks.rounds import BUDGET
from benchmarks.tables.core import Workload
from benchmarks.tables.further import STEPS


def _product(cells: int, a: np.ndarray, *_: np.ndarray) -> int:
    return 2 * cells * a.shape[-1]


def _convolution(cells: int, x: np.ndarray, w: np.ndarray) -> int:
    return 2 * cells * w[0].size


def _each_cell(count: int) -> Callable[..., int]:
    return lambda cells, *_: count * cells


# Of the number of cells in the output, and the inputs.
OPERATIONS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["matmul", "batched_matmul", "matmul_f16", "min_plus", "matvec", "int8_product"], _product),
    **dict.fromkeys(["conv2d", "conv_padded", "conv_strided", "conv_depthwise"], _convolution),
    "conv_channels_last": lambda cells, x, w: 2 * cells * w[..., 0].size,
    "pairwise_l1": lambda cells, a, b: 3 * cells * a.shape[1],
    "attention": lambda cells, q, k, v: cells * k.shape[1] * (4 * q.shape[2] + 5) // q.shape[2],
    "triangular_solve": lambda cells, lower, b: cells * len(lower),
    "cholesky": lambda cells, a: len(a) ** 3 // 3,
    "syrk": lambda cells, a: (len(a) + 1) * a.size,
    "nearest_centre": lambda cells, points, centres: cells * (3 * centres.size + len(centres)),
    "n_body": lambda cells, position, mass: 19 * len(mass) ** 2,
    "sparse_product": lambda cells, starts, columns, values, dense: 2 * values.size * dense.shape[1],
    **dict.fromkeys(["column_sum", "histogram"], lambda cells, x: x.size),
    **dict.fromkeys(["transpose", "gather"], _each_cell(0)),
    **dict.fromkeys(["softmax", "column_softmax", "stencil"], _each_cell(5)),
    **dict.fromkeys(["blur", "batch_norm"], _each_cell(6)),
    "layernorm": _each_cell(8),
    "bias_gelu": _each_cell(11),
    "max_pool": _each_cell(8),
    "gated_recurrence": _each_cell(2),
    "running_sum": _each_cell(1),
    "heat": _each_cell(4 * STEPS),
}
# The rows that need only part of their inputs.
BYTES_READ: dict[str, Callable[..., int]] = {
    "gather": lambda table, rows: len(np.unique(rows)) * table[0].nbytes + rows.nbytes,
    "triangular_solve": lambda lower, b: lower.nbytes // 2 + b.nbytes,
    "cholesky": lambda a: a.nbytes // 2,
}


@dataclass(frozen=True)
class Work:
    operations: int
    read: int  # bytes
    written: int
    is_int8: bool = False


@dataclass(frozen=True)
class Limit:
    work: Work
    arithmetic: float  # seconds
    memory: float

    @property
    def seconds(self) -> float:
        return max(self.arithmetic, self.memory)

    @property
    def bound(self) -> str:
        return "memory" if self.memory > self.arithmetic else "arithmetic"


def work_of(row: str, workload: Workload) -> Work:
    inputs = workload.inputs()
    cells = prod(workload.result_shape(inputs))
    read = BYTES_READ[row](*inputs) if row in BYTES_READ else sum(x.nbytes for x in inputs)
    written = cells * np.dtype(workload.dtype).itemsize
    return Work(OPERATIONS[row](cells, *inputs), read, written, inputs[0].dtype == "int8")


def memory_seconds(work: Work) -> float:
    """A copy of what is written, and a read of the rest, at the rates for a footprint of both."""
    footprint = work.read + work.written
    copied = min(footprint, 2 * work.written)
    parts = {True: copied, False: footprint - copied}
    return sum(size / limits.bandwidth(footprint, copy) for copy, size in parts.items() if size)


def measure_limits(workloads: Mapping[str, Workload], rounds: int) -> dict[str, Limit]:
    """The best of the rounds, as for the rows' own times."""
    works = {row: work_of(row, workload) for row, workload in workloads.items()}
    # The processor's clock drifts, so the arithmetic rates are sampled all the way through.
    samples = [
        [(memory_seconds(work), limits.float_rate(), limits.int8_rate()) for work in works.values()]
        for _ in range(rounds)
    ]
    memory, (floats, int8) = np.min(samples, axis=0)[:, 0], np.max(samples, axis=(0, 1))[1:]
    return {
        row: Limit(work, work.operations / (int8 if work.is_int8 else floats), float(seconds))
        for (row, work), seconds in zip(works.items(), memory, strict=True)
    }


def measure_shares(workloads: Mapping[str, Workload], rounds: int) -> dict[str, tuple[Limit, float]]:
    """Each row's limit, and hybrid's seconds. They are measured in turns, since the share of the last cache that a
    virtual machine gets can halve from one minute to the next.
    """
    found = {}
    for row, workload in workloads.items():
        call = partial(hybrid.kernel(workload.kernel), *workload.inputs())
        call()
        turns = [(measure_limits({row: workload}, 1)[row], median_seconds(call, BUDGET / 2)[0]) for _ in range(rounds)]
        found[row] = min((limit for limit, _ in turns), key=attrgetter("seconds")), min(ours for _, ours in turns)
    return found


def table(found: Mapping[str, tuple[Limit, float]]) -> str:
    body = []
    for row, (limit, ours) in found.items():
        amounts = f"{limit.work.operations / 1e6:,.0f}", f"{(limit.work.read + limit.work.written) / limits.MIB:.1f}"
        body.append(
            [row, *amounts, limit.bound, *map(report.duration, (limit.seconds, ours)), f"{limit.seconds / ours:.0%}"]
        )
    return report.paragraphs(
        "Each row's limit is the longer of its operations at the peak rate and its bytes at the bandwidth for so many.",
        report.markdown_table(["workload", "M operations", "MiB", "bound by", "limit, ms", "ms", "share"], body),
    )
