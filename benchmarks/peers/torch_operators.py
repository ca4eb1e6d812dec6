"""The ten operators in PyTorch alone. The first formulation of each, in float64, is also its reference."""

import math
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from benchmarks.peers import Formulations


def _roi_positions(rois: Tensor, axis: int, extent: int) -> tuple[Tensor, Tensor]:
    """The 14 positions that each box samples along an axis, and which of them count."""
    start, stop = (rois[:, column, None] * 0.25 - 0.5 for column in (1 + axis, 3 + axis))
    positions = start + (torch.arange(14, dtype=rois.dtype) + 0.5) / 14 * (stop - start)
    return positions.clamp(0, extent - 1), (positions >= -1) & (positions <= extent)


def _roi_align_by_products(features: Tensor, rois: Tensor) -> Tensor:
    def weights(axis: int, extent: int) -> Tensor:
        positions, counts = _roi_positions(rois, axis, extent)
        tents = (1 - (positions[..., None] - torch.arange(extent)).abs()).clamp(min=0) * counts[..., None]
        return tents.unflatten(1, (7, 2)).mean(2)

    down, across = weights(1, features.shape[2]), weights(0, features.shape[3])
    pooled = features.new_empty(len(rois), features.shape[1], 7, 7)
    for number, image in enumerate(features):
        own = rois[:, 0] == number
        pooled[own] = torch.einsum("rjw,ricw->rcij", across[own], torch.einsum("rih,chw->ricw", down[own], image))
    return pooled


def _roi_align_by_gathers(features: Tensor, rois: Tensor) -> Tensor:
    def taps(axis: int, extent: int) -> list[tuple[Tensor, Tensor]]:
        positions, counts = _roi_positions(rois, axis, extent)
        low, share = positions.long(), positions.frac()
        return [(low, (1 - share) * counts), ((low + 1).clamp(max=extent - 1), share * counts)]

    pixels, image = features.permute(0, 2, 3, 1).contiguous(), rois[:, 0, None, None].long()
    samples = sum(
        pixels[image, row[:, :, None], col[:, None]] * (row_weight[:, :, None] * col_weight[:, None])[..., None]
        for row, row_weight in taps(1, features.shape[2])
        for col, col_weight in taps(0, features.shape[3])
    )
    return samples.reshape(len(rois), 7, 2, 7, 2, -1).mean((2, 4)).permute(0, 3, 1, 2).contiguous()


def _suppresses(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.T.contiguous()
    width = (torch.minimum(right[:, None], right) - torch.maximum(left[:, None], left)).clamp(min=0)
    height = (torch.minimum(bottom[:, None], bottom) - torch.maximum(top[:, None], top)).clamp(min=0)
    shared, area = width * height, (right - left) * (bottom - top)
    return (shared / (area[:, None] + area - shared) > 0.5).triu(1)


def _nms(boxes: Tensor, suppresses: Callable[[Tensor], Tensor] = _suppresses) -> Tensor:
    """Cluster NMS: a fixed point of whole-matrix steps, which is the greedy answer."""
    matrix, keep = suppresses(boxes).view(torch.uint8), torch.ones(len(boxes), dtype=torch.bool)
    while not torch.equal(keep, following := matrix[keep].amax(0) == 0):
        keep = following
    return keep


def _scan_step(state: Tensor, u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    state = (step[..., None] * a).exp() * state + (step * u)[..., None] * b[:, None]
    return state, (state * c[:, None]).sum(-1)


def _selective_scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor, advance: Callable = _scan_step
) -> Tensor:
    state, ys = u.new_zeros(len(u), *a.shape), []
    for u_t, step, b_t, c_t in zip(*(each.unbind(1) for each in (u, functional.softplus(delta), b, c)), strict=True):
        state, y = advance(state, u_t, step, a, b_t, c_t)
        ys.append(y)
    return torch.stack(ys, 1) + skip * u


def _angles(x: Tensor) -> Tensor:
    length, width = x.shape[-2:]
    return torch.arange(length)[:, None] * 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)


def _rotary(x: Tensor) -> Tensor:
    cos, sin, even, odd = _angles(x).cos().to(x.dtype), _angles(x).sin().to(x.dtype), x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def _rotary_complex(x: Tensor) -> Tensor:
    angles = _angles(x)
    turns = torch.complex(angles.cos().to(x.dtype), angles.sin().to(x.dtype))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def _deformable_conv(x: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    (batch, _, height, width), size = x.shape, weight.shape[-1]
    taps = torch.arange(size * size)[:, None, None]
    rows = offset[:, ::2] + (torch.arange(height)[:, None] + taps // size - size // 2)
    cols = offset[:, 1::2] + (torch.arange(width) + taps % size - size // 2)
    grid = torch.stack([(2 * cols + 1) / width - 1, (2 * rows + 1) / height - 1], -1).flatten(1, 2)
    columns = functional.grid_sample(x, grid, align_corners=False).reshape(batch, -1, height * width)
    return (weight.flatten(1) @ columns).unflatten(-1, (height, width)).contiguous()


def _dtw_step(before_last: Tensor, last: Tensor, cost: Tensor) -> Tensor:
    options = torch.stack([before_last[:, :-1], last[:, :-1], last[:, 1:]])
    return functional.pad(cost - (-options).logsumexp(0), (1, 0), value=1e9)


def _soft_dtw(x: Tensor, y: Tensor, advance: Callable = _dtw_step) -> Tensor:
    """One antidiagonal at a time. A huge cost stands for infinity, whose gradient would be NaN."""
    batch, n, m = len(x), x.shape[1], y.shape[1]
    cost = x.square().sum(-1)[:, :, None] + y.square().sum(-1)[:, None] - 2 * x @ y.mT
    skewed = functional.pad(cost, (0, n), value=1e9).flatten(1)[:, :-n].unflatten(1, (n, n + m - 1))
    last = x.new_full((batch, n + 1), 1e9)
    before_last = functional.pad(last[:, 1:], (1, 0))
    for diagonal in skewed.permute(2, 0, 1).contiguous():
        before_last, last = last, advance(before_last, last, diagonal)
    return last[:, -1].contiguous()


def _adam_step(weight: Tensor, gradient: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    mean.lerp_(gradient, 0.1)
    variance.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    return weight.addcdiv_(mean, variance.sqrt().div_(math.sqrt(1 - 0.999**10)).add_(1e-8), value=-1e-3 / (1 - 0.9**10))


def _fused_adam_step(weight: Tensor, gradient: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0, "eps": 1e-8}
    state = [weight], [gradient], [mean], [variance], [], [torch.tensor(9.0)]
    adam(*state, fused=True, amsgrad=False, maximize=False, **settings)
    return weight


def _segment_softmax(scores: Tensor, segment: Tensor, count: int) -> Tensor:
    places, zeros = segment[:, None].expand_as(scores), scores.new_zeros(count, scores.shape[1])
    peak = zeros.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
    y = (scores - peak.index_select(0, segment)).exp()
    return y / zeros.scatter_add(0, places, y).index_select(0, segment)


def _lu(a: Tensor) -> Tensor:
    """LAPACK always pivots, but it exchanges no rows of a diagonally dominant matrix."""
    return torch.linalg.lu_factor(a).LU.contiguous()


def _grid_sample(x: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(x, grid, align_corners=False)


EAGER: dict[str, Formulations] = {
    "roi_align": {"products": _roi_align_by_products, "gathers": _roi_align_by_gathers},
    "nms": {"cluster": _nms},
    "selective_scan": {"steps": _selective_scan},
    "rotary": {"real": _rotary, "complex": _rotary_complex},
    "deformable_conv": {"grid_sample": _deformable_conv},
    "soft_dtw": {"antidiagonals": _soft_dtw},
    "adam_step": {"in place": _adam_step, "fused": _fused_adam_step},
    "segment_softmax": {"scatter": _segment_softmax},
    "lu": {"lu_factor": _lu},
    "grid_sample": {"grid_sample": _grid_sample},
}

# Unrolled, these loops would take minutes to compile, so only their steps are compiled.
_STEPS = {"nms": _suppresses, "selective_scan": _scan_step, "soft_dtw": _dtw_step}


def compiled(name: str) -> Formulations:
    torch.compiler.reset()  # past a limit of recompilations, torch would run a function eagerly
    label, function = ("gathers", _roi_align_by_gathers) if name == "roi_align" else next(iter(EAGER[name].items()))
    part = torch.compile(_STEPS.get(name, function), dynamic=False, fullgraph=True)
    return {label: (lambda *arguments: function(*arguments, part)) if name in _STEPS else part}


def torchvision(name: str) -> Formulations:
    """Its operators in C++, where it is installed."""
    if not find_spec("torchvision"):
        return {}
    from torchvision import ops

    def nms(boxes: Tensor) -> Tensor:
        kept = ops.nms(boxes, -torch.arange(len(boxes), dtype=boxes.dtype), 0.5)
        return torch.zeros(len(boxes), dtype=torch.bool).index_fill_(0, kept, True)

    found = {
        "roi_align": lambda features, rois: ops.roi_align(features, rois, 7, 0.25, 2, aligned=True),
        "nms": nms,
        "deformable_conv": lambda x, offset, weight: ops.deform_conv2d(x, offset, weight, padding=1).contiguous(),
    }
    return {"torchvision": found[name]} if name in found else {}
