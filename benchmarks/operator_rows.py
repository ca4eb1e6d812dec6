"""The ten operators' inputs, at the sizes of real models, and the adapters that time them on torch's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

import hybrid
from benchmarks.peers import Adapter, Formulations, torch_operators
from benchmarks.pullbacks import joined
from benchmarks.tables import research as kernels
from benchmarks.tables.core import Array, Workload

Generator = np.random.Generator
BACKWARD = "+backward"


def normal(rng: Generator, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def _between_cells(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Shifts of a few cells. None is nearly whole: the slope jumps there, and rounding would pick its side."""
    return np.float32(np.floor(1.5 * rng.standard_normal(shape)) + rng.uniform(0.01, 0.99, shape))


def _boxes(rng: Generator, count: int, height: int, width: int) -> np.ndarray:
    centres, sides = rng.uniform(0, (width, height), (count, 2)), rng.uniform(0.05, 0.3, (count, 2)) * (width, height)
    return np.float32(np.hstack([centres - sides / 2, centres + sides / 2]))


def _roi_align(rng: Generator, count: int, *shape: int) -> list[Any]:
    images = rng.integers(0, shape[0], (count, 1))
    return [*normal(rng, shape), np.float32(np.hstack([images, _boxes(rng, count, 4 * shape[2], 4 * shape[3])]))]


def _nms(rng: Generator, count: int) -> list[Any]:
    return [_boxes(rng, count, 800, 1200).round()]


def _selective_scan(rng: Generator, batch: int, length: int, channels: int, states: int) -> list[Any]:
    wide, narrow = (batch, length, channels), (batch, length, states)
    u, delta, a, b, c, skip = normal(rng, wide, wide, (channels, states), narrow, narrow, (channels,))
    return [u, delta - 2, -np.exp(a), b, c, skip]


def _rotary(rng: Generator, *shape: int) -> list[Any]:
    return normal(rng, shape)


def _deformable_conv(rng: Generator, batch: int, channels: int, height: int, width: int) -> list[Any]:
    x, weight = normal(rng, (batch, channels, height, width), (channels, channels, 3, 3))
    return [x, _between_cells(rng, (batch, 18, height, width)), weight]


def _soft_dtw(rng: Generator, batch: int, n: int, m: int, features: int) -> list[Any]:
    return [each / 8 for each in normal(rng, (batch, n, features), (batch, m, features))]


def _adam_step(rng: Generator, *shape: int) -> list[Any]:
    weight, gradient, mean, root = normal(rng, shape, shape, shape, shape)
    return [weight / 1000, gradient, mean, root**2]


def _segment_softmax(rng: Generator, edges: int, heads: int, nodes: int) -> list[Any]:
    return [*normal(rng, (edges, heads)), rng.integers(0, nodes, edges), nodes]


def _lu(rng: Generator, n: int) -> list[Any]:
    return [np.float32(rng.uniform(-1, 1, (n, n)) / n + np.eye(n))]


def _grid_sample(rng: Generator, batch: int, channels: int, height: int, width: int) -> list[Any]:
    cells = np.stack(np.meshgrid(range(width), range(height)), -1) + _between_cells(rng, (batch, height, width, 2))
    return [*normal(rng, (batch, channels, height, width)), np.float32((2 * cells + 1) / (width, height) - 1)]


def to_torch(argument: Any) -> Any:
    return torch.tensor(argument) if isinstance(argument, np.ndarray) else argument


def both_passes(function: Callable[..., Array], wanted: Sequence[int], *arguments: Any) -> tuple[Array, ...]:
    """The result, and the gradients of the wanted arguments for the cotangent that comes last."""
    *inputs, cotangent = (x.detach().requires_grad_() if at in wanted else x for at, x in enumerate(arguments))
    out = function(*inputs)
    return out.detach(), *(g.contiguous() for g in torch.autograd.grad(out, [inputs[at] for at in wanted], cotangent))


@dataclass(frozen=True, kw_only=True)
class Operator(Workload):
    """`shapes` and `small` are what `make` takes."""

    make: Callable[..., list[Any]]
    differentiable: tuple[int, ...]  # the positions of arguments
    output: Callable[..., tuple[int, ...]] = lambda first, *others: first.shape
    in_place: bool = False
    with_backward: bool = False

    def inputs(self, small: bool = False) -> list[Any]:
        rng = np.random.default_rng(0)
        inputs = self.make(rng, *(self.small if small else self.shapes))
        return inputs + normal(rng, self.output(*inputs)) if self.with_backward else inputs

    def passes(self, function: Callable[..., Array]) -> Callable[..., Any]:
        return partial(both_passes, function, self.differentiable) if self.with_backward else function

    def expected(self, inputs: Sequence[Any]) -> np.ndarray:
        wide = [x.astype("float64") if getattr(x, "dtype", None) == "float32" else x for x in inputs]
        return to_numpy(self.passes(self.reference)(*map(to_torch, wide)))

    def deviation(self, result: np.ndarray, expected: np.ndarray) -> float:
        """The output and each gradient are held to their own scales."""
        if not self.with_backward or result.shape != expected.shape:
            return super().deviation(result, expected)
        inputs = self.inputs()
        ends = np.cumsum([inputs[at].size for at in (-1, *self.differentiable)])[:-1]
        return max(map(super().deviation, np.split(result, ends), np.split(expected, ends)))


def _operator(
    make: Callable[..., list[Any]], shapes: Any, small: Any, differentiable: tuple[int, ...], **more: Any
) -> tuple[str, Operator]:
    name = make.__name__.lstrip("_")
    kernel, reference = getattr(kernels, name), next(iter(torch_operators.EAGER[name].values()))
    return name, Operator(kernel, reference, shapes, small, make=make, differentiable=differentiable, **more)


OPERATORS = dict(
    [
        _operator(
            _roi_align, (256, 2, 256, 50, 68), (2, 2, 1, 9, 11), (0,), output=lambda x, r: (len(r), x.shape[1], 7, 7)
        ),
        _operator(_nms, (4000,), (45,), (), dtype="bool"),
        _operator(_selective_scan, (2, 512, 768, 16), (2, 7, 3, 4), (0, 1, 2, 3, 4, 5)),
        _operator(_rotary, (4, 16, 1024, 64), (2, 2, 5, 6), (0,)),
        _operator(_deformable_conv, (2, 64, 48, 48), (2, 3, 4, 5), (0, 1, 2)),
        _operator(_soft_dtw, (32, 150, 120, 16), (2, 5, 4, 3), (0, 1), output=lambda x, y: x.shape[:1]),
        _operator(_adam_step, (3072, 768), (5, 7), (), in_place=True),
        _operator(_segment_softmax, (400_000, 8, 40_000), (20, 3, 6), (0,)),
        _operator(_lu, (500,), (6,), (0,)),
        _operator(_grid_sample, (8, 32, 96, 120), (2, 3, 5, 6), (0, 1)),
    ]
)
ROWS = OPERATORS | {
    name + BACKWARD: replace(each, with_backward=True) for name, each in OPERATORS.items() if each.differentiable
}


def _on_copies(function: Callable[..., Array]) -> Callable[..., Callable[[], Array]]:
    """Each call of an operator that works in place gives another answer, so the one to check is made afresh."""
    working: list[Array] = []

    def call(*arguments: Array) -> Callable[[], Array]:
        working[:] = working or [each.clone() for each in arguments]
        function(*working)
        return lambda: function(*(each.clone() for each in arguments))

    return call


def to_numpy(result: Any) -> np.ndarray:
    return joined(result) if isinstance(result, tuple) else (result() if callable(result) else result).numpy()


def _adapter(forward: Callable[[str], Formulations]) -> Adapter:
    def formulations(row: str, operator: Operator) -> Formulations:
        wrap = _on_copies if operator.in_place else operator.passes
        return {label: wrap(function) for label, function in forward(row.removesuffix(BACKWARD)).items()}

    return Adapter(formulations, to_torch, to_numpy)


EAGER = _adapter(lambda name: torch_operators.EAGER[name] | torch_operators.torchvision(name))
COMPILED = _adapter(torch_operators.compiled)
HYBRID = _adapter(lambda name: {"to_torch": hybrid.to_torch(OPERATORS[name].kernel)})
