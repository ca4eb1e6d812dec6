"""The training operators' inputs, and the adapters that time them on torch's tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

import hybrid
from benchmarks.operator_rows import BACKWARD, Generator, Operator, normal, to_numpy, to_torch
from benchmarks.peers import Adapter, Formulations, torch_fields, torch_training
from benchmarks.tables import fields as field_kernels
from benchmarks.tables import training as training_kernels
from benchmarks.tables.core import Array

_TOLERANCE = 2e-3  # float32 and float64 may put a term on different sides of a threshold
# The others are single operators, or loops that take minutes to compile.
_COMPILED_TOO = ("linear_ce", "splat", "graph_attention", "chamfer", "asian_option", "spline_layer")


def _lengths(rng: Generator, batch: int, longest: int, least_share: float) -> np.ndarray:
    return rng.integers(int(longest * least_share), longest + 1, batch)


def _ctc(rng: Generator, length: int, batch: int, classes: int, labels: int) -> list[Any]:
    lengths = _lengths(rng, batch, length, 0.75), _lengths(rng, batch, labels, 0.5)
    return [*normal(rng, (length, batch, classes)), rng.integers(1, classes, (batch, labels)), *lengths]


def _rnnt(rng: Generator, batch: int, length: int, labels: int, classes: int) -> list[Any]:
    lengths = _lengths(rng, batch, length, 0.9), _lengths(rng, batch, labels, 0.9)
    return [*normal(rng, (batch, length, labels + 1, classes)), rng.integers(1, classes, (batch, labels)), *lengths]


def _causal(rng: Generator, *shape: int) -> list[Any]:
    return normal(rng, shape, shape, shape)


def _flash_blocked(rng: Generator, window: int, *shape: int) -> list[Any]:
    return [*_causal(rng, *shape), np.float32(0.5 ** np.arange(1, shape[1] + 1)), window]


def _linear_ce(rng: Generator, rows: int, width: int, classes: int) -> list[Any]:
    x, w = normal(rng, (rows, width), (classes, width))
    return [x, w * 0.06, rng.integers(0, classes, rows)]


def _lstm(rng: Generator, length: int, batch: int, width: int) -> list[Any]:
    x, w_ih, w_hh, bias = normal(rng, (length, batch, width), (4 * width, width), (4 * width, width), (4 * width,))
    return [x, w_ih * 0.05, w_hh * 0.05, bias * 0.1]


def _deltanet(rng: Generator, *shape: int) -> list[Any]:
    q, k, v = _causal(rng, *shape)
    return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, rng.random(shape[:-1], "float32")]


def _route(rng: Generator, tokens: int, experts: int, k: int) -> list[Any]:
    return [*normal(rng, (tokens, experts)), k]


def _embedding(rng: Generator, words: int, width: int, tokens: int) -> list[Any]:
    return [*normal(rng, (words, width)), rng.integers(0, words, tokens)]


def _splat(rng: Generator, count: int, size: int) -> list[Any]:
    mean, conic = rng.uniform(0, size, (count, 2)), rng.uniform((0.02, 0, 0.02), (0.07, 0.01, 0.07), (count, 3))
    return [*map(np.float32, (mean, conic, rng.random(count), rng.random((count, 3)))), size, size]


def _graph_attention(rng: Generator, nodes: int, width: int, most_neighbours: int) -> list[Any]:
    starts = np.cumsum([0, *rng.integers(1, most_neighbours + 1, nodes)])
    return [*normal(rng, (nodes, width), (nodes,), (nodes,)), starts, rng.integers(0, nodes, starts[-1])]


def _kalman(rng: Generator, batch: int, length: int, states: int) -> list[Any]:
    z, mixing, sensor = normal(rng, (batch, length), (states, states), (states,))
    variances = rng.uniform(0.1, 0.5, states + 1).astype("float32")
    return [z, np.float32(0.8 * np.eye(states) + 0.05 * mixing), variances[1:], sensor, variances[:1]]


def _sinkhorn(rng: Generator, rounds: int, *shape: int) -> list[Any]:
    return [5 * rng.random(shape, "float32"), rounds]


def _chamfer(rng: Generator, batch: int, points: int, others: int) -> list[Any]:
    return normal(rng, (batch, points, 3), (batch, others, 3))


def _asian_option(rng: Generator, strikes: int, steps: int, paths: int) -> list[Any]:
    curves = np.linspace(0.8, 1.2, strikes), rng.uniform(0.15, 0.3, steps), rng.uniform(0.01, 0.05, steps)
    return [*map(np.float32, curves), *normal(rng, (paths, steps))]


def _spline_layer(rng: Generator, rows: int, inputs: int, points: int, outputs: int) -> list[Any]:
    # Away from the knots, where float32 and float64 may choose different slopes.
    position = rng.integers(0, points - 1, (rows, inputs)) + rng.uniform(0.01, 0.99, (rows, inputs))
    return [np.float32(position / (points - 1)), *normal(rng, (inputs, points, outputs))]


def _operator(
    make: Callable[..., list[Any]], shapes: Any, small: Any, wanted: int, **more: Any
) -> tuple[str, Operator]:
    """The first `wanted` arguments are differentiated."""
    name = make.__name__.lstrip("_")
    more |= {"make": make, "differentiable": (*range(wanted),), "tolerance": _TOLERANCE}
    modules = (field_kernels, torch_fields) if hasattr(field_kernels, name) else (training_kernels, torch_training)
    kernel, peer = (getattr(module, name) for module in modules)
    return name, Operator(kernel, peer, shapes, small, **more)


TRAINING = dict(
    [
        _operator(_ctc, (200, 16, 64, 40), (7, 2, 4, 2), 1, output=lambda x, *_: x.shape[1:2]),
        _operator(_rnnt, (8, 100, 30, 256), (2, 3, 2, 4), 1, output=lambda x, *_: x.shape[:1]),
        _operator(_causal, (1, 8, 512, 64), (1, 2, 4, 3), 3),
        _operator(_flash_blocked, (256, 1, 8, 1024, 64), (64, 1, 1, 192, 2), 3),
        _operator(_linear_ce, (512, 256, 16384), (3, 4, 5), 2, output=lambda x, *_: x.shape[:1]),
        _operator(_lstm, (64, 16, 256), (3, 2, 2), 4),
        _operator(_deltanet, (2, 4, 512, 64), (1, 1, 64, 2), 4),
        _operator(_route, (8192, 64, 4), (3, 5, 2), 1, output=lambda x, k: (len(x), k)),
        _operator(_embedding, (30000, 256, 16384), (4, 3, 6), 1, output=lambda table, ids: (len(ids), table.shape[1])),
        _operator(_splat, (512, 96), (5, 4), 4, output=lambda *given: (*given[-2:], 3)),
    ]
)
FIELDS = dict(
    [
        _operator(_graph_attention, (20000, 64, 29), (5, 3, 3), 3),
        _operator(_kalman, (256, 200, 4), (2, 3, 2), 5, output=lambda z, *_: z.shape[:1]),
        _operator(_sinkhorn, (20, 8, 200, 240), (2, 2, 3, 4), 1, output=lambda cost, _: cost.shape[:1]),
        _operator(_chamfer, (4, 2000, 1500), (2, 4, 3), 2, output=lambda p, _: p.shape[:1]),
        _operator(_asian_option, (9, 64, 50000), (3, 4, 5), 3),
        _operator(_spline_layer, (2048, 96, 12, 128), (3, 2, 4, 2), 2, output=lambda x, w: (len(x), w.shape[2])),
    ]
)
OPERATORS = TRAINING | FIELDS
ROWS = OPERATORS | {name + BACKWARD: replace(each, with_backward=True) for name, each in OPERATORS.items()}


def as_called(name: str, kernel: Callable[..., Any]) -> Callable[..., Array]:
    """With what a model does around the kernel."""
    if name == "ctc":
        return lambda logits, *others: kernel(logits.log_softmax(-1), *others)
    return (lambda *arguments: kernel(*arguments)[0]) if name == "route" else kernel


def _adapter(forward: Callable[[str], Formulations]) -> Adapter:
    def formulations(row: str, operator: Operator) -> Formulations:
        wrap = operator.passes if operator.with_backward else torch.no_grad()
        return {label: wrap(function) for label, function in forward(row.removesuffix(BACKWARD)).items()}

    return Adapter(formulations, to_torch, to_numpy)


def _compiled(name: str) -> Formulations:
    if name not in _COMPILED_TOO:
        return {}
    torch.compiler.reset()  # past a limit of recompilations, torch would run a function eagerly
    return {"compiled": torch.compile(OPERATORS[name].reference, dynamic=False, fullgraph=True)}


EAGER = _adapter(lambda name: {"eager": OPERATORS[name].reference})
COMPILED = _adapter(_compiled)
# One operator serves both of its rows, as it would in a model.
HYBRID = _adapter(cache(lambda name: {"to_torch": as_called(name, hybrid.to_torch(OPERATORS[name].kernel))}))
