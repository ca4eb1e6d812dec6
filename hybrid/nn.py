"""The building blocks of models, under MindSpore's module name."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from hybrid import ops
from hybrid.array.tensor import Tensor
from hybrid.errors import CompileError, ShapeError
from hybrid.model.cell import Cell, CellList, Parameter, SequentialCell

__all__ = [
    "ELU",
    "GELU",
    "Cell",
    "CellList",
    "Dense",
    "FastGelu",
    "Flatten",
    "HSigmoid",
    "HSwish",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "LogSoftmax",
    "ReLU",
    "ReLU6",
    "SequentialCell",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]


class _Function(Cell):
    """A cell that calls an operator on its input and its own settings."""

    function: ClassVar[Callable[..., Any]]
    settings: tuple[Any, ...] = ()

    def construct(self, x: Any) -> Any:
        return type(self).function(x, *self.settings)


class Identity(Cell):
    def construct(self, x: Any) -> Any:
        return x


class Flatten(_Function):
    function = ops.flatten


class ReLU(_Function):
    function = ops.relu


class ReLU6(_Function):
    function = ops.relu6


class Sigmoid(_Function):
    function = ops.sigmoid


class Tanh(_Function):
    function = ops.tanh


class SiLU(_Function):
    function = ops.silu


class FastGelu(_Function):
    function = ops.fast_gelu


class HSigmoid(_Function):
    function = ops.hardsigmoid


class HSwish(_Function):
    function = ops.hardswish


class GELU(_Function):
    function = ops.gelu

    def __init__(self, approximate: bool = True) -> None:
        self.settings = ("tanh" if approximate else "none",)


class ELU(_Function):
    function = ops.elu

    def __init__(self, alpha: float = 1.0) -> None:
        self.settings = (alpha,)


class LeakyReLU(_Function):
    function = ops.leaky_relu

    def __init__(self, alpha: float = 0.2) -> None:
        self.settings = (alpha,)


class Softmax(_Function):
    function = ops.softmax

    def __init__(self, axis: Any = -1) -> None:
        self.settings = (axis,)


class LogSoftmax(Softmax):
    function = ops.log_softmax


class Dense(Cell):
    """`activation(x @ weight.T + bias)`, over the last axis of an input of any rank."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = None,
        bias_init: Any = None,
        has_bias: bool = True,
        activation: Any = None,
        dtype: Any = None,
    ) -> None:
        if not all(isinstance(count, int | np.integer) and count > 0 for count in (in_channels, out_channels)):
            problem = f"Dense cannot map {in_channels!r} channels to {out_channels!r}"
            raise ShapeError(problem, remedy="Give positive integers.")
        self.in_channels, self.out_channels, self.has_bias = in_channels, out_channels, has_bias
        self.weight = _parameter("weight", weight_init, (out_channels, in_channels), in_channels, dtype)
        self.bias = _parameter("bias", bias_init, (out_channels,), in_channels, self.weight.dtype) if has_bias else None
        self.activation = _activation(activation)

    def construct(self, x: Any) -> Any:
        y = ops.matmul(x, self.weight, transpose_b=True)
        if self.bias is not None:
            y = y + self.bias
        return y if self.activation is None else self.activation(y)


class LayerNorm(Cell):
    def __init__(
        self,
        normalized_shape: tuple[int, ...],
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
        dtype: Any = None,
    ) -> None:
        shape = tuple(np.atleast_1d(normalized_shape).tolist())
        self.gamma = _parameter("gamma", gamma_init, shape, math.prod(shape), dtype)
        self.beta = _parameter("beta", beta_init, shape, math.prod(shape), dtype)
        self.layer_norm = ops.LayerNorm(begin_norm_axis, begin_params_axis, epsilon)

    def construct(self, x: Any) -> Any:
        return self.layer_norm(x, self.gamma, self.beta)[0]


# Each is given the shape and the number of inputs. `np.random.seed` makes them repeatable.
_INITIALISERS: dict[str | None, Callable[[tuple[int, ...], int], Any]] = {
    None: lambda shape, inputs: np.random.uniform(-1, 1, shape) / math.sqrt(inputs),
    "zeros": lambda shape, inputs: np.zeros(shape),
    "ones": lambda shape, inputs: np.ones(shape),
    "normal": lambda shape, inputs: np.random.normal(0, 0.01, shape),
    "uniform": lambda shape, inputs: np.random.uniform(-0.07, 0.07, shape),
    "he_normal": lambda shape, inputs: np.random.normal(0, math.sqrt(2 / inputs), shape),
    "he_uniform": lambda shape, inputs: np.random.uniform(-1, 1, shape) * math.sqrt(6 / inputs),
    "xavier_uniform": lambda shape, inputs: np.random.uniform(-1, 1, shape) * math.sqrt(6 / (inputs + shape[0])),
}


def _parameter(name: str, initial: Any, shape: tuple[int, ...], inputs: int, dtype: Any) -> Parameter:
    return Parameter(initial_values(name, initial, shape, inputs, dtype), name)


def initial_values(name: str, initial: Any, shape: tuple[int, ...], inputs: int, dtype: Any) -> Tensor:
    """From an initialiser's name, a number, or the values themselves, which keep their dtype unless one is given."""
    if initial is None or isinstance(initial, str):
        if initial not in _INITIALISERS:
            remedy = f"Give a tensor, a number, or one of {', '.join(filter(None, _INITIALISERS))}."
            raise CompileError(f"there is no initialiser {initial!r}", remedy=remedy)
        values = Tensor(_INITIALISERS[initial](shape, inputs), dtype or "float32")
    elif isinstance(initial, int | float):
        values = Tensor(np.full(shape, Tensor(initial, dtype or "float32").asnumpy()))
    else:
        values = Tensor(initial, dtype)
    if values.shape != shape:
        raise ShapeError(f"the initial {name} has the shape {values.shape}", remedy=f"Give the shape {shape}.")
    return values


def _activation(activation: Any) -> Any:
    by_name = {kind.__name__.lower(): kind for kind in (*_Function.__subclasses__(), LogSoftmax) if kind is not Flatten}
    if isinstance(activation, str) and (kind := by_name.get(activation.lower().replace("_", ""))):
        return kind()
    if activation is not None and (not callable(activation) or isinstance(activation, type)):
        remedy = f"Give a cell, an operator, or one of {', '.join(by_name)}."
        raise CompileError(f"there is no activation {activation!r}", remedy=remedy)
    return activation
