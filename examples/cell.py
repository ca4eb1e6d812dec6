"""A Cell that mixes stock layers with a kernel for rotary position embeddings, run eagerly and then as a graph."""

import math

import numpy as np

import hybrid
from hybrid import Tensor, context, nn, ops


@hybrid.kernel
def rotary(x, base=10000.0):
    y = np.empty_like(x)
    for n in range(x.shape[0]):
        for t in range(x.shape[1]):
            for k in range(0, x.shape[2], 2):
                angle = t * base ** (-k / x.shape[2])
                y[n, t, k] = x[n, t, k] * math.cos(angle) - x[n, t, k + 1] * math.sin(angle)
                y[n, t, k + 1] = x[n, t, k] * math.sin(angle) + x[n, t, k + 1] * math.cos(angle)
    return y


class Scores(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Dense(width, width, has_bias=False)

    def construct(self, x):
        turned = rotary(self.project(x))
        return turned @ ops.swapaxes(turned, 1, 2)


def scores_in_numpy(x, weight):
    length, width = x.shape[1:]
    turns = np.exp(1j * np.arange(length)[:, None] * 10000.0 ** (-np.arange(0, width, 2) / width))
    turned = (x @ weight.T).view("complex64") * turns
    return (turned @ turned.conj().swapaxes(1, 2)).real


if __name__ == "__main__":
    np.random.seed(0)
    cell, x = Scores(32), np.random.randn(4, 48, 32).astype("float32")
    expected = scores_in_numpy(x, cell.project.weight.asnumpy())
    for name, mode in [("Eagerly", context.PYNATIVE_MODE), ("As a graph", context.GRAPH_MODE)]:
        context.set_context(mode=mode)
        with hybrid.profile() as seen:
            np.testing.assert_allclose(cell(Tensor(x)), expected, atol=1e-3)
        print(f"{name}: {len(seen.launches)} launches")
    print("The results agree.")
