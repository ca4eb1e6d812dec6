"""The tables. Their kernels are written as a user would write them: textbook loop order, and no hints."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.rows import BACKWARD, Row


@dataclass(frozen=True)
class Table:
    source: str  # module:attribute of its rows, in this package
    caption: str
    measures: Sequence[str] = ("times",)
    rounds: int = 3
    headline: Sequence[str] = ()  # rows that have a mean of their own
    environment: Mapping[str, str] = field(default_factory=dict)  # added to every worker's
    on_gpu: bool = False

    @property
    def suite(self) -> str:
        return f"{__name__}.{self.source}"

    @property
    def rows(self) -> dict[str, Row]:
        return pkgutil.resolve_name(self.suite)


_PLANNED = ["causal_online", "moe_matmul", "bfloat16_linear", "conv3d", "conv_transpose", "conv_transpose_gather"]
_TRAINING = "ctc rnnt causal flash_blocked linear_ce lstm deltanet route embedding splat"
TRAINED = [name + BACKWARD for name in _TRAINING.split()]
_AVX2 = {"OPENBLAS_CORETYPE": "Haswell", "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}

TABLES = {
    "core": Table(
        "core:CORE",
        "The kernels that libraries have tuned",
        headline=("matmul", "min_plus", "softmax", "bias_gelu", "column_sum"),
    ),
    "further": Table("further:FURTHER", "More dense kernels, at sizes that are not powers of two"),
    "gradients": Table("gradients:GRADIENTS", "Both passes of core kernels, by each route"),
    "research": Table("research:RESEARCH", "Operators from research code, through `to_torch`", rounds=2),
    "training": Table("training:TRAINING", "Operators that people train with, through `to_torch`", rounds=2),
    "fields": Table("fields:FIELDS", "Differentiable operators from other fields, through `to_torch`", rounds=2),
    "planning": Table(
        "planning:PLANNING",
        "Operators whose fast plan is far from their loops, through `to_torch`",
        headline=("int4_one_row", "int4_16_rows", *(name + BACKWARD for name in _PLANNED)),
    ),
    "weak_spots": Table("weak_spots:WEAK_SPOTS", "Scatters, scans, narrow types, and loops that depend on data"),
    "scratch": Table("weak_spots:SCRATCH", "Kernels that need little memory as loops", ["memory"]),
    "signals": Table("signals:SIGNALS", "Signals, images, codes and sequences"),
    "sciences": Table("sciences:SCIENCES", "Simulation, geometry, graphs, finance and statistics"),
    "graphs": Table("graphs:GRAPHS", "Traced graphs, fused and unfused"),
    "spellings": Table("products:SPELLINGS", "The 1024³ float32 product, however it is written", rounds=5),
    "frontends": Table("products:FRONTENDS", "The same product from each frontend, and scheduled by hand"),
    "fractal": Table("products:FRACTAL", "The float16 product in fractal layouts", rounds=5),
    "sizes": Table("products:SIZES", "One kernel for the product at several sizes, beside OpenBLAS"),
    "avx2": Table("products:AVX2", "The product for AVX2 alone, beside OpenBLAS's Haswell kernel", environment=_AVX2),
    "growth": Table("core:GROWTH", "Ten times the work, to take at most 12x the time", ["times", "limits", "memory"]),
    "recurrences": Table("gradients:RECURRENCES", "Long recurrences, with both passes in at most 10x the time of one"),
    "calls": Table("calls:CALLS", "A call on 8x8 float32 through each interface, beside that interface's library"),
    "lengths": Table("compiles:LENGTHS", "Compile time as programs grow", ["first_call"]),
    "slow_compiles": Table("compiles:SLOW", "Programs that are to compile in at most 5 s", ["first_call"]),
    "gpu": Table(
        "gpu:TARGETS",
        "On a GPU, with the targets for an H100. That of the training operators' geometric mean is 1.5x",
        headline=TRAINED,
        on_gpu=True,
    ),
    "gpu_all": Table("gpu:EVERY", "Every kernel and backward pass on a GPU, which takes far longer", on_gpu=True),
}
# Each kernel is in one of these, or has its backward pass there. The other tables vary them.
_OF_KERNELS = "core further gradients research training fields planning weak_spots signals sciences"


def kernel_rows() -> dict[str, Row]:
    """Every kernel, and every backward pass."""
    rows: dict[str, Row] = {}
    for table in _OF_KERNELS.split():
        rows |= {name: row for name, row in TABLES[table].rows.items() if name not in rows}
    return rows


def gpu_rows() -> dict[str, Row]:
    """Those, at sizes that fill an H100."""
    return {name: row.on_gpu() for name, row in kernel_rows().items()}
