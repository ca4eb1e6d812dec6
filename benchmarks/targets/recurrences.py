"""Both passes of a long recurrence beside its forward pass, where no shape bounds the number of steps."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.measure import median_seconds
from benchmarks.rounds import BUDGET
from benchmarks.tables.core import Array

STEPS = (10**4, 10**5, 10**6)
_SHIFT = 1e-6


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


# Each with the number of elements in its state.
KERNELS = {pendulum: 2, pendulum_while: 2, competition: 256, competition_while: 256}


def long_recurrences(rounds: int) -> str:
    body = []
    for function, size in KERNELS.items():
        kernel, x, cells = hybrid.kernel(function), np.linspace(0.2, 0.7, size), []
        for steps in STEPS:
            forward = partial(kernel, duration=2.0, steps=steps)
            slope = (forward(x + _SHIFT) - forward(x - _SHIFT)).sum() / (2 * _SHIFT)
            if not np.isclose(_gradient(forward, x).sum(), slope, rtol=1e-4):
                sys.exit(f"the gradient of {function.__name__} is wrong at {steps} steps")
            calls = partial(forward, x), partial(_gradient, forward, x)
            alone, both = (min(median_seconds(call, BUDGET)[0] for _ in range(rounds)) for call in calls)
            cells += f"{alone * 1e3:.2f}", f"{both / alone:.1f}x"
        body.append([function.__name__, str(size), *cells])
    header = [title for steps in STEPS for title in (f"{steps:,} steps, ms", "both")]
    return report.paragraphs(
        "The forward pass of a recurrence, and both passes as a multiple of it. The target is 10x.",
        report.markdown_table(["kernel", "state", *header], body),
    )


def _gradient(forward: Callable[[Array], Any], x: Array) -> Any:
    y, pullback = hybrid.vjp(forward, x)
    return pullback(np.ones_like(y))[0]
