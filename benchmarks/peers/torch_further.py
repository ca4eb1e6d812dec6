"""The second set of rows in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers import Formulations
from benchmarks.tables.further import BINS, STEPS


def _doubling_scan(gate: Tensor, x: Tensor) -> Tensor:
    for power in range((x.shape[1] - 1).bit_length()):
        step = 2**power
        x = torch.cat([x[:, :step], x[:, step:] + gate[:, step:] * x[:, :-step]], 1)
        gate = torch.cat([gate[:, :step], gate[:, step:] * gate[:, :-step]], 1)
    return x


def _stepping_scan(gate: Tensor, x: Tensor) -> Tensor:
    h = x.clone()
    rows = h.unbind(1)
    for before, row, factor in zip(rows, rows[1:], gate.unbind(1)[1:], strict=False):
        row.addcmul_(factor, before)
    return h


def _n_body(position: Tensor, mass: Tensor) -> Tensor:
    apart = [axis - axis[:, None] for axis in position.T.contiguous()]
    weight = mass * torch.rsqrt(sum(each * each for each in apart) + 0.01) ** 3
    return torch.stack([(weight * each).sum(1) for each in apart], 1)


def _heat(x: Tensor) -> Tensor:
    now = x.clone()
    for _ in range(STEPS):
        now[1:-1, 1:-1] = 0.25 * (now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:])
    return now


def _channels_last(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)).permute(0, 2, 3, 1).contiguous()


def _bags(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    return functional.embedding_bag(columns, dense, starts[:-1], mode="sum", per_sample_weights=values)


FURTHER: dict[str, Formulations] = {
    "triangular_solve": {"solve": lambda lower, b: torch.linalg.solve_triangular(lower, b, upper=False).contiguous()},
    "cholesky": {"cholesky": lambda a: torch.linalg.cholesky(a, upper=True).T.contiguous()},
    "syrk": {"tril": lambda a: (a @ a.T).tril_()},
    "matvec": {"mv": torch.mv, "sum": lambda a, x: (a * x).sum(1)},
    "conv_padded": {"conv2d": lambda x, w: functional.conv2d(x, w, padding=1).contiguous()},
    "conv_strided": {"conv2d": lambda x, w: functional.conv2d(x, w, stride=2).contiguous()},
    "conv_depthwise": {"conv2d": lambda x, w: functional.conv2d(x, w[:, None], groups=len(w)).contiguous()},
    "conv_channels_last": {"conv2d": _channels_last},
    "max_pool": {"max_pool2d": lambda x: functional.max_pool2d(x, 3, 2)},
    "batch_norm": {"batch_norm": lambda x: functional.batch_norm(x, None, None, training=True)},
    "column_softmax": {"softmax": lambda x: x.softmax(0)},
    "gated_recurrence": {"doubling": _doubling_scan},
    "running_sum": {"cumsum": lambda x: x.cumsum(1)},
    "nearest_centre": {"addmm": lambda p, c: torch.addmm((c * c).sum(1), p, c.T, alpha=-2).argmin(1).int()},
    "n_body": {"broadcast": _n_body},
    "histogram": {"index_add": lambda bins: bins.new_zeros(BINS).index_add_(0, bins, torch.ones_like(bins))},
    "sparse_product": {"embedding_bag": _bags},
    "heat": {"slices": _heat},
    "int8_product": {"_int_mm": torch._int_mm, "in float32": lambda a, b: (a.float() @ b.float()).int()},
}

# The compiler would unroll the first, and cannot know the length of the second.
FURTHER_EAGER: dict[str, Formulations] = {
    "gated_recurrence": {"stepping": _stepping_scan},
    "histogram": {"bincount": lambda bins: torch.bincount(bins, minlength=BINS).int()},
}
