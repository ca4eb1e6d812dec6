"""Both passes of core kernels, and of long recurrences whose number of steps no shape bounds."""

from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.random import Generator

import hybrid
from benchmarks.libraries import torch
from benchmarks.rows import (
    BACKWARD,
    Array,
    Function,
    Row,
    in_torch,
    normal,
    with_backward,
)
from benchmarks.tables.core import CORE


def _without_ties(rng: Generator, *shapes: tuple[int, ...]) -> list[Array]:
    """The two share no value, since the libraries differ on the gradient at a tie."""
    first, second = normal(rng, *shapes)
    first.view("int32")[...] |= 1
    second.view("int32")[...] &= ~1
    return [first, second]


def _both_passes(name: str, **more: Any) -> Row:
    row = CORE[name]
    wanted, routes = (*range(len(row.shapes)),), ["to_torch", "call", "jit"]
    more |= {"kernel": hybrid.kernel(row.kernel), "reference": partial(in_torch, row.torch[0], wanted)}
    return row.against("torch", "torch.compile", "jax.jit", wanted=wanted, backward=True, routes=routes, **more)


def _of_a_convolution(x: Array, w: Array) -> tuple[int, ...]:
    return len(x), len(w), x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1


_CHANGES = {
    "matmul": {"output": lambda a, b: (len(a), b.shape[1])},
    "conv2d": {"output": _of_a_convolution},
    **{name: {} for name in ("softmax", "layernorm", "bias_gelu")},
    "pairwise_l1": {"output": lambda a, b: (len(a), len(b)), "make": _without_ties},
}
GRADIENTS = {name + BACKWARD: _both_passes(name, **changes) for name, changes in _CHANGES.items()}


def pendulum(x, duration, steps):
    angle, speed, dt = x[0], x[1], duration / steps
    for _ in range(steps):
        speed -= dt * (angle - angle * angle * angle / 6)
        angle += dt * speed
    y = np.empty_like(x)
    y[0], y[1] = angle, speed
    return y


def pendulum_while(x, duration, steps):
    angle, speed, dt, time = x[0], x[1], duration / steps, 0.0
    while time < duration - dt / 2:
        speed -= dt * (angle - angle * angle * angle / 6)
        angle += dt * speed
        time += dt
    y = np.empty_like(x)
    y[0], y[1] = angle, speed
    return y


def competition(x, duration, steps):
    y, dt = x.copy(), duration / steps
    for _ in range(steps):
        y += dt * y * (1 - y - y.mean())
    return y


def competition_while(x, duration, steps):
    y, dt, time = x.copy(), duration / steps, 0.0
    while time < duration - dt / 2:
        y += dt * y * (1 - y - y.mean())
        time += dt
    return y


def _swing(x: Array, dt: float) -> Array:
    speed = x[1] - dt * (x[0] - x[0] ** 3 / 6)
    return torch.stack([x[0] + dt * speed, speed])


def _compete(y: Array, dt: float) -> Array:
    return y + dt * y * (1 - y - y.mean())


def _extrapolated(step: Function, x: Array, duration: float, steps: int) -> Array:
    """A million steps would take torch minutes. Their error is linear in their length, so two short runs give it."""
    coarse, fine = (reduce(step, [duration / count] * count, x) for count in (500, 1000))
    return fine + (coarse - fine) * (1000 / steps - 1)


def _recurrence(kernel: Function, step: Function, size: int, steps: int) -> Row:
    def inputs(rng: Generator, steps: int) -> list[Any]:
        return [np.linspace(0.2, 0.7, size), 2.0, steps]

    def reference(*given: Any) -> Any:
        return in_torch(partial(_extrapolated, step), (0,) * (len(given) > 3), *given)

    return Row(kernel, [steps], [500], make=inputs, dtype="float64", reference=reference, wanted=(0,))


_SYSTEMS = {
    pendulum: (_swing, 2),
    pendulum_while: (_swing, 2),
    competition: (_compete, 256),
    competition_while: (_compete, 256),
}
RECURRENCES = with_backward(
    {
        f"{kernel.__name__}_1e{power}": _recurrence(kernel, *system, 10**power)
        for kernel, system in _SYSTEMS.items()
        for power in (4, 5, 6)
    }
)
