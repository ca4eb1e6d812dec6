"""Rows at sizes that fill an H100, with the targets for that card."""

from dataclasses import replace
from typing import Any

from benchmarks.rows import BACKWARD, Row
from benchmarks.tables import TRAINED, gpu_rows

# Each goes by its first route. torch's product with packed weights is for CPUs only.
EVERY = {
    name: replace(row, routes=row.routes[:1], target=None, **{"torch": (), "compiled": ()} if "int4" in name else {})
    for name, row in gpu_rows().items()
}


def _row(name: str, **changes: Any) -> Row:
    """torch.compile gets one formulation, since each takes it several seconds."""
    row = EVERY[name]
    compiled = (row.torch if row.compiled is None else row.compiled)[:1]
    return replace(row, **{"baseline": None, "compiled": compiled} | changes)


def _like_a_copy(name: str, **changes: Any) -> Row:
    return _row(name, is_memory_bound=True, target=0.85, **changes)


_STREAMS = ("transpose", "stencil", "bias_gelu", "gather", "column_sum", "softmax", "layernorm", "running_sum")
_HALVES = {"dtype": "float16", "tolerance": 1e-2}
_BOTH_PASSES = ("layernorm", "selective_scan", "soft_dtw", "graph_attention")
TARGETS = {
    **{name: _like_a_copy(name) for name in _STREAMS},
    "softmax_of_long_rows": _like_a_copy("softmax", shapes=[(1320, 50257)]),
    "running_sum_of_one_row": _like_a_copy("running_sum", shapes=[(1, 1 << 26)]),
    # torch's products are cuBLAS's and cuDNN's, and it does not compile them.
    "matmul": _row("matmul", compiled=(), target=0.85),
    "matmul_f16": _row("matmul_f16", compiled=(), target=0.65),
    "int8_product": _row("int8_product", compiled=()),
    "conv2d_f16": _row("conv2d", compiled=(), **_HALVES),
    "attention_f16": _row("attention", compiled=(), **_HALVES),
    "cholesky": _row("cholesky", compiled=()),
    **{name: _row(name) for name in ("min_plus", "masked_warping", "sparse_product")},
    **{name: _row(name) for name in (*(each + BACKWARD for each in _BOTH_PASSES), *TRAINED)},
}
