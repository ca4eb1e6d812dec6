"""Workloads with their backward passes. Each takes the output's cotangent last, and gives the output and gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.tables.core import CORE, Array, Workload


def joined(arrays: Iterable[Array]) -> np.ndarray:
    """Several results as the one that the harness checks. None of them may be left as a strided view."""
    parts = [np.asarray(array) for array in arrays]
    if not all(part.flags.c_contiguous for part in parts):
        raise ValueError("a result is not contiguous")
    return np.concatenate([part.ravel() for part in parts])


@dataclass(frozen=True)
class WithBackward(Workload):
    pullback: Callable[..., Sequence[np.ndarray]] = field(kw_only=True)  # in NumPy

    def inputs(self, small: bool = False) -> list[np.ndarray]:
        """The first two share no value, since the libraries differ on the gradient at a tie."""
        first, second, *others = super().inputs(small)
        first.view("int32")[...] |= 1
        second.view("int32")[...] &= ~1
        return [first, second, *others]

    def expected(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        gradients = self.pullback(*(x.astype("float64") for x in inputs))
        return joined(map(np.ascontiguousarray, (super().expected(inputs[:-1]), *gradients)))

    def deviation(self, result: np.ndarray, expected: np.ndarray) -> float:
        """Each part is held to its own scale."""
        if result.shape != expected.shape:
            return np.inf
        *inputs, output = self.shapes
        ends = np.cumsum([np.prod(shape) for shape in (output, *inputs)])[:-1]
        return max(map(super().deviation, np.split(result, ends), np.split(expected, ends)))


def _conv2d(x: np.ndarray, w: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    for r, s in np.ndindex(w.shape[2:]):
        window = np.s_[:, :, r : r + dy.shape[2], s : s + dy.shape[3]]
        dx[window] += np.einsum("nfij,fc->ncij", dy, w[:, :, r, s], optimize=True)
        dw[:, :, r, s] = np.einsum("nfij,ncij->fc", dy, x[window], optimize=True)
    return dx, dw


def _softmax(x: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
    y = CORE["softmax"].reference(np, x)
    return (y * (dy - (y * dy).sum(-1, keepdims=True)),)


def _layernorm(x: np.ndarray, gain: np.ndarray, bias: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
    spread = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    z, dz = (x - x.mean(-1, keepdims=True)) / spread, dy * gain
    dx = (dz - dz.mean(-1, keepdims=True) - z * (dz * z).mean(-1, keepdims=True)) / spread
    return dx, (dy * z).sum(0), dy.sum(0)


def _bias_gelu(x: np.ndarray, bias: np.ndarray, residual: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
    v = x + bias
    t = np.tanh(0.7978845608 * (v + 0.044715 * v**3))
    dx = dy * 0.5 * (1 + t + v * (1 - t * t) * 0.7978845608 * (1 + 3 * 0.044715 * v * v))
    return dx, dx.sum(0), dy


def _pairwise_l1(a: np.ndarray, b: np.ndarray, dy: np.ndarray) -> Sequence[np.ndarray]:
    da, db = np.zeros_like(a), np.zeros_like(b)
    for i, row in enumerate(a):
        terms = dy[i, :, None] * np.sign(row - b)
        da[i], db = terms.sum(0), db - terms
    return da, db


def _with_backward(row: str, output: tuple[int, ...], pullback: Callable[..., Sequence[np.ndarray]]) -> WithBackward:
    forward = CORE[row]
    small = [*forward.small, forward.expected(forward.inputs(small=True)).shape]
    shapes = [*forward.shapes, output]
    return WithBackward(forward.kernel, forward.reference, shapes, small, by_rows=forward.by_rows, pullback=pullback)


GRADIENTS = {
    "matmul": _with_backward("matmul", (1024, 1024), lambda a, b, dc: (dc @ b.T, a.T @ dc)),
    "conv2d": _with_backward("conv2d", (8, 64, 54, 54), _conv2d),
    "softmax": _with_backward("softmax", (4096, 1024), _softmax),
    "layernorm": _with_backward("layernorm", (4096, 1024), _layernorm),
    "bias_gelu": _with_backward("bias_gelu", (4096, 1024), _bias_gelu),
    "pairwise_l1": _with_backward("pairwise_l1", (1024, 1024), _pairwise_l1),
}
