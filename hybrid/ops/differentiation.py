"""Gradients under MindSpore's names. Unlike `hybrid.grad`, these sum a result that is more than one number."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.array.tensor import Tensor
from hybrid.errors import CompileError, user_span
from hybrid.tracing.grad.functions import Recording, checked_positions, picked, positions_among
from hybrid.tracing.rules import stop_gradient


class StopGradient:
    def __call__(self, value: Any) -> Any:
        return stop_gradient(value)


class GradOperation:
    """`GradOperation(...)(net, weights)(*inputs)` gives the gradient of the first input, unless it is told otherwise.

    `get_all` gives every input's, `get_by_list` the weights', and the two together a pair of those tuples.
    With `sens_param` the result's cotangent follows the inputs.
    """

    def __init__(self, get_all: bool = False, get_by_list: bool = False, sens_param: bool = False) -> None:
        for name, value in (("get_all", get_all), ("get_by_list", get_by_list), ("sens_param", sens_param)):
            if not isinstance(value, bool):
                raise CompileError(f"`{name}` of GradOperation is {value!r}", user_span(), "Give True or False.")
        self.get_all, self.get_by_list, self.sens_param = get_all, get_by_list, sens_param

    def __call__(self, fn: Callable[..., Any], weights: Any = None) -> Callable[..., Any]:
        return _Operation(self, fn, _checked_weights(weights) if self.get_by_list else ())


@dataclass(frozen=True, eq=False)
class _Operation:
    settings: GradOperation
    function: Callable[..., Any]
    weights: Tensor | tuple[Tensor, ...]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        settings, sens = self.settings, None
        if settings.sens_param and "sens" in kwargs:
            sens = kwargs.pop("sens")
        elif settings.sens_param and args:
            args, sens = args[:-1], args[-1]
        tensors = [position for position, arg in enumerate(args) if not isinstance(arg, int | float | str | None)]
        if not (tensors or settings.get_by_list):
            remedy = "Pass the inputs as tensors" + ", and the result's cotangent after them" * settings.sens_param
            raise CompileError("GradOperation is given no input that has a gradient", user_span(), f"{remedy}.")
        wanted = tensors if settings.get_all else [] if settings.get_by_list else tensors[:1]
        recording = Recording(self.function, args, kwargs, wanted, _each(self.weights))
        gradients = recording.gradients(recording.cotangents(sens) if settings.sens_param else recording.ones(), True)
        of_inputs, of_weights = picked(gradients, (*wanted,)), _for_weights(self.weights, gradients[len(args) :])
        if settings.get_by_list:
            return (of_inputs, of_weights) if settings.get_all else of_weights
        return of_inputs if settings.get_all else of_inputs[0]


def value_and_grad(
    fn: Callable[..., Any], grad_position: Any = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `fn`'s result and gradients: the inputs', the weights', or a pair of the two.

    With `has_aux`, only the first of `fn`'s results is differentiated.
    """
    if grad_position is None and weights is None:
        raise CompileError("no gradient is asked for", user_span(), "Give `grad_position`, `weights` or both.")
    positions = None if grad_position is None else checked_positions(grad_position)
    return _ValueAndGradient(fn, positions, None if weights is None else _checked_weights(weights), has_aux)


def grad(fn: Callable[..., Any], grad_position: Any = 0, weights: Any = None, has_aux: bool = False) -> Any:
    """`value_and_grad` without the value. With `has_aux`, the other results follow the gradients."""
    both = value_and_grad(fn, grad_position, weights, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1:]) if has_aux else gradients

    return gradient


@dataclass(frozen=True, eq=False)
class _ValueAndGradient:
    function: Callable[..., Any]
    positions: int | tuple[int, ...] | None
    weights: Tensor | tuple[Tensor, ...] | None
    has_aux: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        positions, weights = self.positions, self.weights
        wanted = () if positions is None else positions_among(positions, args)
        recording = Recording(self._stopped, args, kwargs, wanted, () if weights is None else _each(weights))
        gradients = recording.gradients(recording.ones(), is_last=True)
        parts = [] if positions is None else [picked(gradients[: len(args)], positions)]
        parts += [] if weights is None else [_for_weights(weights, gradients[len(args) :])]
        return recording.results(), tuple(parts) if len(parts) > 1 else parts[0]

    def _stopped(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.function(*args, **kwargs)
        if not self.has_aux:
            return results
        if not isinstance(results, tuple | list) or len(results) < 2:
            raise CompileError("`has_aux` is set, but there is one result", user_span(), "Return (loss, others).")
        return results[0], *stop_gradient(results[1:])


def _checked_weights(weights: Any) -> Tensor | tuple[Tensor, ...]:
    if isinstance(weights, Tensor):
        return weights
    items = tuple(weights) if isinstance(weights, Iterable) else (weights,)
    if others := [type(item).__name__ for item in items if not isinstance(item, Tensor)]:
        remedy = "Give Parameters, as `net.trainable_params()` does."
        raise CompileError(f"one of the weights is a {others[0]}", user_span(), remedy)
    return items


def _each(weights: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return weights if isinstance(weights, tuple) else (weights,)


def _for_weights(weights: Tensor | tuple[Tensor, ...], gradients: Sequence[Any]) -> Any:
    return tuple(gradients) if isinstance(weights, tuple) else gradients[0]
