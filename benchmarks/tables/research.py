"""Ten operators from research code, written as their authors would, with nothing bent to suit the compiler."""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.libraries import functional, torch
from benchmarks.rows import (
    Array,
    Function,
    InPart,
    Row,
    normal,
    with_backward,
)
from hybrid import output_tensor


def interpolate(image, y, x):
    """A bilinear sample that repeats the image's border for one cell, and is zero beyond that."""
    height, width = image.shape
    if y < -1.0 or y > height or x < -1.0 or x > width:
        return 0.0
    y, x = min(max(y, 0.0), height - 1), min(max(x, 0.0), width - 1)
    top, left = int(y), int(x)
    bottom, right = min(top + 1, height - 1), min(left + 1, width - 1)
    dy, dx = y - top, x - left
    return (
        (1 - dy) * (1 - dx) * image[top, left]
        + (1 - dy) * dx * image[top, right]
        + dy * (1 - dx) * image[bottom, left]
        + dy * dx * image[bottom, right]
    )


def roi_align(features, rois, size=7, scale=0.25, samples=2):
    """Each row of `rois` is an image's number and a box."""
    pooled = output_tensor((len(rois), features.shape[1], size, size), features.dtype)
    for r, roi in enumerate(rois):
        image = int(roi[0])
        x1, y1, x2, y2 = roi[1:] * scale - 0.5
        bin_height, bin_width = (y2 - y1) / size, (x2 - x1) / size
        for c in range(features.shape[1]):
            for i in range(size):
                for j in range(size):
                    total = 0.0
                    for p in range(samples):
                        for q in range(samples):
                            y = y1 + (i + (p + 0.5) / samples) * bin_height
                            x = x1 + (j + (q + 0.5) / samples) * bin_width
                            total += interpolate(features[image, c], y, x)
                    pooled[r, c, i, j] = total / samples**2
    return pooled


def overlap(a, b):
    width = max(0.0, min(a[2], b[2]) - max(a[0], b[0]))
    height = max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    shared = width * height
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def nms(boxes, threshold=0.5):
    """Which boxes to keep, of those sorted by falling score."""
    keep = np.ones(len(boxes), dtype=bool)
    for i in range(len(boxes)):
        if not keep[i]:
            continue
        for j in range(i + 1, len(boxes)):
            if keep[j] and overlap(boxes[i], boxes[j]) > threshold:
                keep[j] = False
    return keep


def selective_scan(u, delta, a, b, c, skip):
    """Mamba's recurrence."""
    batch, length, channels = u.shape
    y = np.zeros_like(u)
    for n in range(batch):
        for d in range(channels):
            state = np.zeros(a.shape[1], dtype=u.dtype)
            for t in range(length):
                step = np.log1p(np.exp(delta[n, t, d]))
                state = np.exp(step * a[d]) * state + step * b[n, t] * u[n, t, d]
                y[n, t, d] = np.dot(state, c[n, t]) + skip[d] * u[n, t, d]
    return y


def rotary(x, base=10000.0):
    batch, heads, length, width = x.shape
    y = np.empty_like(x)
    for n in range(batch):
        for h in range(heads):
            for t in range(length):
                for k in range(0, width, 2):
                    angle = t * base ** (-k / width)
                    cos, sin = math.cos(angle), math.sin(angle)
                    y[n, h, t, k] = x[n, h, t, k] * cos - x[n, h, t, k + 1] * sin
                    y[n, h, t, k + 1] = x[n, h, t, k] * sin + x[n, h, t, k + 1] * cos
    return y


def bilinear(image, y, x):
    """A bilinear sample of an image that is padded with zeros."""
    top, left = math.floor(y), math.floor(x)
    value = 0.0
    for row, row_weight in ((top, top + 1 - y), (top + 1, y - top)):
        for col, col_weight in ((left, left + 1 - x), (left + 1, x - left)):
            if 0 <= row < image.shape[0] and 0 <= col < image.shape[1]:
                value += row_weight * col_weight * image[row, col]
    return value


def deformable_conv(x, offset, weight):
    batch, channels, height, width = x.shape
    filters, _, size, _ = weight.shape
    y = output_tensor((batch, filters, height, width), x.dtype)
    for n in range(batch):
        for i in range(height):
            for j in range(width):
                for r in range(size):
                    for s in range(size):
                        tap = r * size + s
                        row = i + r - size // 2 + offset[n, 2 * tap, i, j]
                        col = j + s - size // 2 + offset[n, 2 * tap + 1, i, j]
                        for c in range(channels):
                            value = bilinear(x[n, c], row, col)
                            for f in range(filters):
                                y[n, f, i, j] += weight[f, c, r, s] * value
    return y


def softmin(values, gamma):
    least = min(values)
    return least - gamma * math.log(sum(math.exp((least - v) / gamma) for v in values))


def soft_dtw(x, y, gamma=1.0):
    batch, n, m = x.shape[0], x.shape[1], y.shape[1]
    table = np.full((batch, n + 1, m + 1), np.inf, dtype=x.dtype)
    table[:, 0, 0] = 0
    for b in range(batch):
        for i in range(1, n + 1):
            for j in range(1, m + 1):
                cost = ((x[b, i - 1] - y[b, j - 1]) ** 2).sum()
                before = table[b, i - 1, j - 1], table[b, i - 1, j], table[b, i, j - 1]
                table[b, i, j] = cost + softmin(before, gamma)
    return table[:, -1, -1]


def adam_step(weight, gradient, mean, variance, step=10, rate=1e-3, betas=(0.9, 0.999), eps=1e-8):
    beta1, beta2 = betas
    for at in np.ndindex(weight.shape):
        mean[at] = beta1 * mean[at] + (1 - beta1) * gradient[at]
        variance[at] = beta2 * variance[at] + (1 - beta2) * gradient[at] ** 2
        unbiased_mean = mean[at] / (1 - beta1**step)
        unbiased_variance = variance[at] / (1 - beta2**step)
        weight[at] -= rate * unbiased_mean / (math.sqrt(unbiased_variance) + eps)
    return weight


def segment_softmax(scores, segment, count):
    """A graph attention layer's weights: each head's softmax over the edges that enter a node."""
    edges, heads = scores.shape
    peak = np.full((count, heads), -np.inf, dtype=scores.dtype)
    total = np.zeros((count, heads), dtype=scores.dtype)
    y = np.empty_like(scores)
    for e in range(edges):
        peak[segment[e]] = np.maximum(peak[segment[e]], scores[e])
    for e in range(edges):
        y[e] = np.exp(scores[e] - peak[segment[e]])
        total[segment[e]] += y[e]
    for e in range(edges):
        y[e] /= total[segment[e]]
    return y


def lu(a):
    """Both factors in one matrix, without pivoting."""
    a = a.copy()
    n = len(a)
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return a


def grid_sample(x, grid):
    batch, channels, height, width = x.shape
    y = output_tensor((batch, channels, *grid.shape[1:3]), x.dtype)
    for n in range(batch):
        for c in range(channels):
            for i in range(grid.shape[1]):
                for j in range(grid.shape[2]):
                    across, down = grid[n, i, j]
                    y[n, c, i, j] = bilinear(x[n, c], ((down + 1) * height - 1) / 2, ((across + 1) * width - 1) / 2)
    return y


def _between_cells(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Shifts of a few cells. None is nearly whole: the slope jumps there, and rounding would pick its side."""
    return np.float32(np.floor(1.5 * rng.standard_normal(shape)) + rng.uniform(0.01, 0.99, shape))


def _boxes(rng: Generator, count: int, height: int, width: int) -> np.ndarray:
    centres, sides = rng.uniform(0, (width, height), (count, 2)), rng.uniform(0.05, 0.3, (count, 2)) * (width, height)
    return np.float32(np.hstack([centres - sides / 2, centres + sides / 2]))


def _roi_align_inputs(rng: Generator, count: int, *shape: int) -> list[Any]:
    images = rng.integers(0, shape[0], (count, 1))
    return [*normal(rng, shape), np.float32(np.hstack([images, _boxes(rng, count, 4 * shape[2], 4 * shape[3])]))]


def _selective_scan_inputs(rng: Generator, batch: int, length: int, channels: int, states: int) -> list[Any]:
    wide, narrow = (batch, length, channels), (batch, length, states)
    u, delta, a, b, c, skip = normal(rng, wide, wide, (channels, states), narrow, narrow, (channels,))
    return [u, delta - 2, -np.exp(a), b, c, skip]


def _deformable_conv_inputs(rng: Generator, batch: int, channels: int, height: int, width: int) -> list[Any]:
    x, weight = normal(rng, (batch, channels, height, width), (channels, channels, 3, 3))
    return [x, _between_cells(rng, (batch, 18, height, width)), weight]


def _soft_dtw_inputs(rng: Generator, batch: int, n: int, m: int, features: int) -> list[Any]:
    return [each / 8 for each in normal(rng, (batch, n, features), (batch, m, features))]


def _adam_step_inputs(rng: Generator, *shape: int) -> list[Any]:
    weight, gradient, mean, root = normal(rng, shape, shape, shape, shape)
    return [weight / 1000, gradient, mean, root**2]


def _segment_softmax_inputs(rng: Generator, edges: int, heads: int, nodes: int) -> list[Any]:
    return [*normal(rng, (edges, heads)), rng.integers(0, nodes, edges), nodes]


def _lu_inputs(rng: Generator, n: int) -> list[Any]:
    return [np.float32(rng.uniform(-1, 1, (n, n)) / n + np.eye(n))]


def _grid_sample_inputs(rng: Generator, batch: int, channels: int, height: int, width: int) -> list[Any]:
    cells = np.stack(np.meshgrid(range(width), range(height)), -1) + _between_cells(rng, (batch, height, width, 2))
    return [*normal(rng, (batch, channels, height, width)), np.float32((2 * cells + 1) / (width, height) - 1)]


def _roi_positions(rois: Array, axis: int, extent: int) -> tuple[Array, Array]:
    """The 14 positions that each box samples along an axis, and which of them count."""
    start, stop = (rois[:, column, None] * 0.25 - 0.5 for column in (1 + axis, 3 + axis))
    positions = start + (torch.arange(14, dtype=rois.dtype, device=rois.device) + 0.5) / 14 * (stop - start)
    return positions.clamp(0, extent - 1), (positions >= -1) & (positions <= extent)


def _roi_align_by_products(features: Array, rois: Array) -> Array:
    def weights(axis: int, extent: int) -> Array:
        positions, counts = _roi_positions(rois, axis, extent)
        distances = (positions[..., None] - torch.arange(extent, device=rois.device)).abs()
        tents = (1 - distances).clamp(min=0) * counts[..., None]
        return tents.unflatten(1, (7, 2)).mean(2)

    down, across = weights(1, features.shape[2]), weights(0, features.shape[3])
    pooled = features.new_empty(len(rois), features.shape[1], 7, 7)
    for number, image in enumerate(features):
        own = rois[:, 0] == number
        pooled[own] = torch.einsum("rjw,ricw->rcij", across[own], torch.einsum("rih,chw->ricw", down[own], image))
    return pooled


def _roi_align_by_gathers(features: Array, rois: Array) -> Array:
    def taps(axis: int, extent: int) -> list[tuple[Array, Array]]:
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


def _suppresses(boxes: Array) -> Array:
    left, top, right, bottom = boxes.T.contiguous()
    width = (torch.minimum(right[:, None], right) - torch.maximum(left[:, None], left)).clamp(min=0)
    height = (torch.minimum(bottom[:, None], bottom) - torch.maximum(top[:, None], top)).clamp(min=0)
    shared, area = width * height, (right - left) * (bottom - top)
    return (shared / (area[:, None] + area - shared) > 0.5).triu(1)


def _nms(boxes: Array, suppresses: Callable[[Array], Array] = _suppresses) -> Array:
    """Cluster NMS: a fixed point of whole-matrix steps, which is the greedy answer."""
    matrix, keep = suppresses(boxes).view(torch.uint8), boxes.new_ones(len(boxes), dtype=torch.bool)
    while not torch.equal(keep, following := matrix[keep].amax(0) == 0):
        keep = following
    return keep


def _scan_step(state: Array, u: Array, step: Array, a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    state = (step[..., None] * a).exp() * state + (step * u)[..., None] * b[:, None]
    return state, (state * c[:, None]).sum(-1)


def _selective_scan(
    u: Array, delta: Array, a: Array, b: Array, c: Array, skip: Array, advance: Callable = _scan_step
) -> Array:
    state, ys = u.new_zeros(len(u), *a.shape), []
    for u_t, step, b_t, c_t in zip(*(each.unbind(1) for each in (u, functional.softplus(delta), b, c)), strict=True):
        state, y = advance(state, u_t, step, a, b_t, c_t)
        ys.append(y)
    return torch.stack(ys, 1) + skip * u


def _angles(x: Array) -> Array:
    length, width = x.shape[-2:]
    pairs = torch.arange(0, width, 2, dtype=torch.float64, device=x.device)
    return torch.arange(length, device=x.device)[:, None] * 10000.0 ** (-pairs / width)


def _rotary(x: Array) -> Array:
    cos, sin, even, odd = _angles(x).cos().to(x.dtype), _angles(x).sin().to(x.dtype), x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def _rotary_complex(x: Array) -> Array:
    angles = _angles(x)
    turns = torch.complex(angles.cos().to(x.dtype), angles.sin().to(x.dtype))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def _deformable_conv(x: Array, offset: Array, weight: Array) -> Array:
    (batch, _, height, width), size = x.shape, weight.shape[-1]
    taps = torch.arange(size * size, device=x.device)[:, None, None]
    rows = offset[:, ::2] + (torch.arange(height, device=x.device)[:, None] + taps // size - size // 2)
    cols = offset[:, 1::2] + (torch.arange(width, device=x.device) + taps % size - size // 2)
    grid = torch.stack([(2 * cols + 1) / width - 1, (2 * rows + 1) / height - 1], -1).flatten(1, 2)
    columns = functional.grid_sample(x, grid, align_corners=False).reshape(batch, -1, height * width)
    return (weight.flatten(1) @ columns).unflatten(-1, (height, width)).contiguous()


def _dtw_step(before_last: Array, last: Array, cost: Array) -> Array:
    options = torch.stack([before_last[:, :-1], last[:, :-1], last[:, 1:]])
    return functional.pad(cost - (-options).logsumexp(0), (1, 0), value=1e9)


def _soft_dtw(x: Array, y: Array, advance: Callable = _dtw_step) -> Array:
    """One antidiagonal at a time. A huge cost stands for infinity, whose gradient would be NaN."""
    batch, n, m = len(x), x.shape[1], y.shape[1]
    cost = x.square().sum(-1)[:, :, None] + y.square().sum(-1)[:, None] - 2 * x @ y.mT
    skewed = functional.pad(cost, (0, n), value=1e9).flatten(1)[:, :-n].unflatten(1, (n, n + m - 1))
    last = x.new_full((batch, n + 1), 1e9)
    before_last = functional.pad(last[:, 1:], (1, 0))
    for diagonal in skewed.permute(2, 0, 1).contiguous():
        before_last, last = last, advance(before_last, last, diagonal)
    return last[:, -1].contiguous()


def _adam_step(weight: Array, gradient: Array, mean: Array, variance: Array) -> Array:
    mean.lerp_(gradient, 0.1)
    variance.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    return weight.addcdiv_(mean, variance.sqrt().div_(math.sqrt(1 - 0.999**10)).add_(1e-8), value=-1e-3 / (1 - 0.9**10))


def _fused_adam_step(weight: Array, gradient: Array, mean: Array, variance: Array) -> Array:
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0, "eps": 1e-8}
    state = [weight], [gradient], [mean], [variance], [], [weight.new_full((), 9)]
    import_module("torch.optim.adam").adam(*state, fused=True, amsgrad=False, maximize=False, **settings)
    return weight


def _segment_softmax(scores: Array, segment: Array, count: int) -> Array:
    places, zeros = segment[:, None].expand_as(scores), scores.new_zeros(count, scores.shape[1])
    peak = zeros.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
    y = (scores - peak.index_select(0, segment)).exp()
    return y / zeros.scatter_add(0, places, y).index_select(0, segment)


def _lu(a: Array) -> Array:
    """LAPACK always pivots, but it exchanges no rows of a diagonally dominant matrix."""
    return torch.linalg.lu_factor(a).LU.contiguous()


def _grid_sample(x: Array, grid: Array) -> Array:
    return functional.grid_sample(x, grid, align_corners=False)


def _torchvision(formulation: Function) -> list[Function]:
    """Its operators in C++ join where it is installed. The formulation takes their module first."""
    return [lambda *inputs: formulation(import_module("torchvision.ops"), *inputs)] * bool(find_spec("torchvision"))


def _torchvision_nms(ops: ModuleType, boxes: Array) -> Array:
    kept = ops.nms(boxes, -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device), 0.5)
    return boxes.new_zeros(len(boxes), dtype=torch.bool).index_fill_(0, kept, True)


_row = partial(Row, routes=["to_torch"])
_ROWS = [
    _row(
        roi_align, (256, 2, 256, 50, 68), (2, 2, 1, 9, 11), make=_roi_align_inputs,
        torch=[
            _roi_align_by_products,
            _roi_align_by_gathers,
            *_torchvision(lambda ops, features, rois: ops.roi_align(features, rois, 7, 0.25, 2, aligned=True)),
        ],
        compiled=[_roi_align_by_gathers], wanted=(0,), output=lambda x, rois: (len(rois), x.shape[1], 7, 7),
        gpu=(1024, 8, 256, 100, 136),
    ),
    _row(
        nms, (4000,), (45,), make=lambda rng, count: [_boxes(rng, count, 800, 1200).round()], dtype="bool",
        torch=[_nms, *_torchvision(_torchvision_nms)], compiled=[InPart(_nms, _suppresses)], gpu=(8192,),
    ),
    _row(
        selective_scan, (2, 512, 768, 16), (2, 7, 3, 4), make=_selective_scan_inputs, torch=[_selective_scan],
        compiled=[InPart(_selective_scan, _scan_step)], wanted=(0, 1, 2, 3, 4, 5), gpu=(16, 1024, 1536, 16),
    ),
    _row(
        rotary, [(4, 16, 1024, 64)], [(2, 2, 5, 6)], torch=[_rotary, _rotary_complex], compiled=[_rotary], wanted=(0,),
        gpu=[(8, 32, 2048, 128)],
    ),
    _row(
        deformable_conv, (2, 64, 48, 48), (2, 3, 4, 5), make=_deformable_conv_inputs,
        torch=[_deformable_conv, *_torchvision(lambda ops, *given: ops.deform_conv2d(*given, padding=1).contiguous())],
        compiled=[_deformable_conv], wanted=(0, 1, 2), gpu=(16, 128, 64, 64),
    ),
    _row(
        soft_dtw, (32, 150, 120, 16), (2, 5, 4, 3), make=_soft_dtw_inputs, torch=[_soft_dtw],
        compiled=[InPart(_soft_dtw, _dtw_step)], wanted=(0, 1), output=lambda x, y: x.shape[:1],
        gpu=(256, 300, 240, 16),
    ),
    _row(
        adam_step, (3072, 768), (5, 7), make=_adam_step_inputs, torch=[_adam_step, _fused_adam_step],
        compiled=[_adam_step], in_place=True, gpu=(8192, 4096),
    ),
    _row(
        segment_softmax, (400_000, 8, 40_000), (20, 3, 6), make=_segment_softmax_inputs, torch=[_segment_softmax],
        wanted=(0,), gpu=(8_000_000, 8, 800_000),
    ),
    _row(lu, (500,), (6,), make=_lu_inputs, torch=[_lu], wanted=(0,), gpu=(4096,)),
    _row(
        grid_sample, (8, 32, 96, 120), (2, 3, 5, 6), make=_grid_sample_inputs, torch=[_grid_sample], wanted=(0, 1),
        gpu=(32, 32, 192, 240),
    ),
]  # fmt: skip
RESEARCH = with_backward({row.kernel.__name__: row for row in _ROWS})
