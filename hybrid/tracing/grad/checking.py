"""`hybrid.gradcheck`: a function's gradients against its central differences."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch import trees
from hybrid.dispatch.complex_numbers import Splitter, is_complex
from hybrid.errors import HybridError, ShapeError, user_span
from hybrid.runtime.buffers import Array
from hybrid.tracing.grad.functions import Recording
from hybrid.tracing.grad.steps import is_array, is_float, native
from hybrid.tracing.grad.tape import BpropStep

_STEPS = (1e-6, 1e-4, 3e-3, 5e-2)  # a function that rounds to a narrow float somewhere needs a long one
_MOST_CELLS = 200  # of one argument that are moved singly
_DIRECTIONS = 4  # in which a larger argument is also moved as a whole
_MOST_NOISE = 0.05  # relative to the gradient, beyond which differences show nothing

_Probe = tuple[int, ...] | int  # a cell, or the seed of a direction


class GradientError(HybridError, AssertionError):
    """A gradient disagrees with the function's differences."""


def gradcheck(f: Callable[..., Any], /, *args: Any, rtol: float = 1e-5, atol: float = 1e-7) -> bool:
    """Gives True, or raises an AssertionError that names the argument and the cell.

    It runs in float64 if the function accepts that. The tolerance grows by the noise that is measured.
    """
    args = Splitter().split(args, is_complex)  # each part of a complex number is moved by itself
    try:
        check = _Check(f, trees.map_leaves(_widened, args))
    except ShapeError:  # such as an operator that is registered only for float32
        check = _Check(f, args)
    if all(gradient is None for gradient in check.gradients):
        raise ShapeError("gradcheck is given no float argument", user_span(), "Pass the arguments after the function.")
    for position, name in enumerate(name for n, arg in enumerate(args) for name in _names(arg, f"argument {n}")):
        if check.gradients[position] is not None:
            check.compare(position, name, rtol, atol)
    return True


class _Check:
    """The results are summed with random weights, so that one pullback covers them all."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function, (self._leaves, self._treedef) = function, trees.flatten(args)
        recording, random = self._record(self._leaves), np.random.default_rng(0)
        self._bprops = [step.rule for step in recording.steps if isinstance(step, BpropStep)]
        out = Splitter().split(recording.results(), is_complex)
        if not _floats(out):
            raise ShapeError("gradcheck needs a function that gives floats", user_span(), "Return what it computes.")

        def weight(result: Any) -> Array | None:
            return random.uniform(0.5, 2, np.shape(result)).astype(_host(result).dtype) if _floats(result) else None

        weights = trees.map_leaves(weight, out)
        self._weights = _floats(weights)
        self.gradients = trees.leaves_of(
            Splitter().split(recording.gradients(recording.cotangents(Splitter().joined(weights))), is_complex)
        )

    def compare(self, position: int, name: str, rtol: float, atol: float) -> None:
        (gradient,) = _floats(self.gradients[position])
        probes = _probes(gradient)
        scale = np.abs(gradient[np.isfinite(gradient)]).max(initial=0)
        least = {8: 0, 4: 2, 2: 3}[_host(self._leaves[position]).itemsize]
        trials = []
        for step in _STEPS[least:]:
            expected, found = self._slopes(position, gradient, probes, step)
            excess = np.abs(found - expected) - atol - rtol * np.maximum(np.abs(found), scale / 10)
            if (excess <= 0).all():
                return
            expected_again, found_again = self._slopes(position, gradient, probes, step * 1.37)
            noise = np.abs(found - expected - (found_again - expected_again)).max()
            is_telling = found.any() and noise <= _MOST_NOISE * max(scale, np.abs(found).max())
            trials.append((noise if is_telling else math.inf, excess, expected, found))
        noise, excess, expected, found = min(trials, key=lambda trial: trial[0])
        if noise < math.inf and (excess <= 4 * noise).all():
            return
        worst = int(np.argmax(np.nan_to_num(excess, nan=math.inf)))
        probe, names = probes[worst], ", ".join(dict.fromkeys(step.name for step in self._bprops))
        where = "along a random direction" if isinstance(probe, int) else f"at {list(probe)}" if probe else "there"
        problem = f"the gradient of {name} is {expected[worst]:.8g} {where}, but differences give {found[worst]:.8g}"
        remedy = "Differences also disagree at a tie or a jump, and past `stop_gradient`: check at a smooth point."
        span = self._bprops[0].span if len(self._bprops) == 1 else user_span()
        raise GradientError(problem, span, f"Correct the bprop of {names}. {remedy}" if names else remedy)

    def _slopes(self, position: int, gradient: Array, probes: list[_Probe], step: float) -> tuple[Array, Array]:
        """Along each probe: by the gradient, and by differences."""
        start, slopes = _host(self._leaves[position]), []
        reach = step * np.maximum(np.abs(np.nan_to_num(start.astype("float64"), posinf=0, neginf=0)), 1)
        for probe in probes:
            move = reach * _direction(probe, start.shape)
            ahead, behind = (np.asarray(start + sign * move).astype(start.dtype) for sign in (1, -1))
            pairs = zip(self._moved(position, ahead), self._moved(position, behind), self._weights, strict=True)
            change = sum((_difference(high, low) * weight).sum() for high, low, weight in pairs)
            expected = (np.where(move == 0, 0, gradient) * _difference(*_floats((ahead, behind)))).sum()
            slopes.append(np.array([expected, change]) / (2 * np.linalg.norm(move)))
        expected, found = np.reshape(slopes, (-1, 2)).T
        return expected, found

    def _moved(self, position: int, values: Array) -> list[Array]:
        leaves = list(self._leaves)
        leaves[position] = _like(leaves[position], values)
        return _floats(Splitter().split(self._record(leaves).results(), is_complex))

    def _record(self, leaves: list[Any]) -> Recording:
        args = Splitter().joined(trees.unflatten(self._treedef, leaves))
        return Recording(self._function, args, {}, range(len(args)))


def _probes(gradient: Array) -> list[_Probe]:
    if gradient.size <= _MOST_CELLS:
        return [*np.ndindex(gradient.shape)]
    cells = np.random.default_rng(1).choice(gradient.size, _MOST_CELLS // 4, replace=False)
    return [*(tuple(map(int, np.unravel_index(cell, gradient.shape))) for cell in cells), *range(_DIRECTIONS)]


def _direction(probe: _Probe, shape: tuple[int, ...]) -> Array:
    if isinstance(probe, int):
        return np.random.default_rng(probe).choice([-1.0, 1.0], shape)
    direction = np.zeros(shape)
    direction[probe] = 1
    return direction


def _difference(high: Array, low: Array) -> Array:
    """An infinity that stays where it is has not moved."""
    return np.subtract(high, low, out=np.zeros(high.shape), where=high != low)


def _host(leaf: Any) -> Array:
    return np.asarray(native(leaf))


def _floats(tree: Any) -> list[Array]:
    arrays = [_host(leaf) for leaf in trees.leaves_of(tree) if is_array(leaf) or isinstance(leaf, float | np.generic)]
    return [array.astype("float64") for array in arrays if is_float(array)]


def _like(leaf: Any, values: Array) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return values
    return float(values) if isinstance(leaf, float) else Tensor(values).to(native(leaf).device)


def _widened(leaf: Any) -> Any:
    return next((_like(leaf, values) for values in _floats(leaf)), leaf)


def _names(tree: Any, name: str) -> Iterator[str]:
    if isinstance(tree, tuple | list | dict):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _names(item, f"{name}[{key!r}]")
    else:
        yield name
