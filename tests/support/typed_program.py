"""A user's program, in which a strict type checker must find nothing but the mistakes that are marked."""

import math
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import hybrid
from hybrid import (
    allocate,
    ceil_div,
    const_range,
    exp,
    float32,
    floor,
    grid,
    hypot,
    int32,
    isnan,
    ninf,
    nn,
    ops,
    output_tensor,
    parallel,
    power,
    rsqrt,
    sqrt,
    tanh,
    te,
)

Array = NDArray[np.float32]


def gelu(v: float) -> float:
    return 0.5 * v * (1 + tanh(sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))


@hybrid.kernel
def attention(q: Array, k: Array, v: Array) -> Array:
    y = output_tensor(q.shape, q.dtype)
    weight = allocate((k.shape[0],), float32, "local")
    for i in parallel(q.shape[0]):
        peak = ninf(q.dtype)
        for j in range(k.shape[0]):
            score = 0.0
            for d in range(q.shape[1]):
                score += float32(q[i, d]) * k[j, d]
            weight[j] = score * rsqrt(q.shape[1])
            peak = max(peak, weight[j])
        total = 0.0
        for j in range(k.shape[0]):
            weight[j] = exp(weight[j] - peak)
            total += weight[j]
        for d, j in grid((q.shape[1], k.shape[0])):
            y[i, d] += gelu(weight[j] * v[j, d] / total)
    return y


@hybrid.kernel(strict=True)
def distance_bins(points: tuple[Array, Array], width: float) -> tuple[NDArray[np.int32], int]:
    counts, skipped = output_tensor(ceil_div(len(points[0]), 2), "int32"), 0
    for i in range(len(points[0])):
        distance = hypot(points[0][i], points[1][i])
        for side in const_range(2):
            skipped += isnan(points[side][i])
        if not isnan(distance):
            counts[min(int32(floor(power(distance, 0.5) / width)), len(counts) - 1)] += 1
    return counts, skipped


@hybrid.kernel
def doubled(x: te.Tensor) -> Any:
    return te.compute(x.shape, lambda i, j: 2 * x[i, j], name="doubled")


class Block(hybrid.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.dense = nn.Dense(4, 4)
        self.attend = hybrid.UserDefined(attention)

    def construct(self, x: hybrid.Tensor) -> Any:
        return ops.relu(self.attend(self.dense(x), x, x) * 2.0)


@hybrid.jit
def loss(x: hybrid.Tensor) -> Any:
    return attention(x, x, x).sum()


def main() -> None:
    x = np.ones((3, 4), hybrid.float32)
    with hybrid.profile() as seen:
        print(distance_bins((x[0], x[1]), 0.5), doubled(x), Block()(hybrid.Tensor(x)), hybrid.grad(loss)(x))
    assert_type(attention, hybrid.Kernel)
    assert_type(seen.launches[0].seconds, float)
    assert_type(attention.explain(x, x, x).html, str)
    assert_type(hybrid.grad(loss).explain(x).ir, str)
    assert_type(attention.compile(x, x, x).ir, str)


def mistakes() -> None:
    """Strict checking reports an `ignore` that has nothing to hide."""
    hybrid.output_tensr((3,))  # type: ignore[attr-defined]
    exp(1.0, 2.0)  # type: ignore[call-overload]
    hybrid.set_num_threads("two")  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
