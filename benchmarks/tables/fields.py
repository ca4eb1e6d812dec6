"""Six differentiable operators from other fields than the training table's, as people first write them."""

from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.libraries import functional, torch
from benchmarks.rows import (
    Array,
    normal,
    with_backward,
)
from benchmarks.tables.training import of_the_batch, operator
from hybrid import exp, log, output_tensor, sqrt


def graph_attention(h, source, target, starts, neighbours):
    """Graph networks: each node takes a softmax-weighted mean of its neighbours, which are listed as in CSR."""
    y = output_tensor(h.shape, h.dtype)
    for i in range(h.shape[0]):
        top = -np.inf
        for e in range(starts[i], starts[i + 1]):
            score = target[i] + source[neighbours[e]]
            top = max(top, score if score > 0 else 0.2 * score)
        total = 0.0
        for e in range(starts[i], starts[i + 1]):
            j = neighbours[e]
            score = target[i] + source[j]
            weight = exp((score if score > 0 else 0.2 * score) - top)
            total += weight
            y[i] += weight * h[j]
        y[i] /= total
    return y


def kalman(z, transition, process, sensor, noise):
    """State estimation: the negative log-likelihood of each series under one linear Gaussian model."""
    B, T = z.shape
    n = len(sensor)
    loss = output_tensor((B,), z.dtype)
    for b in range(B):
        x = np.zeros(n, z.dtype)
        P = np.eye(n, dtype=z.dtype)
        for t in range(T):
            x = transition @ x
            P = transition @ P @ transition.T + np.diag(process)
            cross = P @ sensor
            variance = sensor @ cross + noise[0]
            error = z[b, t] - sensor @ x
            x = x + cross * (error / variance)
            P = P - np.outer(cross, cross) / variance
            loss[b] += 0.5 * (log(variance) + error * error / variance)
    return loss


def sinkhorn(cost, rounds):
    """Optimal transport: the entropic distance between uniform weights, by alternating scalings in the log domain."""
    B, N, M = cost.shape
    distance = output_tensor((B,), cost.dtype)
    for b in range(B):
        f = np.zeros(N, cost.dtype)
        g = np.zeros(M, cost.dtype)
        for _ in range(rounds):
            for i in range(N):
                f[i] = -log(np.exp(g - cost[b, i]).sum() * N)
            for j in range(M):
                g[j] = -log(np.exp(f - cost[b, :, j]).sum() * M)
        for i in range(N):
            for j in range(M):
                distance[b] += exp(f[i] + g[j] - cost[b, i, j]) * cost[b, i, j]
    return distance


def chamfer(p, q):
    """Point clouds: the mean squared distance from each point of one to the nearest of the other."""
    B, N, D = p.shape
    distance = output_tensor((B,), p.dtype)
    for b in range(B):
        for i in range(N):
            nearest = np.inf
            for j in range(q.shape[1]):
                d = 0.0
                for k in range(D):
                    d += (p[b, i, k] - q[b, j, k]) ** 2
                nearest = min(nearest, d)
            distance[b] += nearest / N
    return distance


def asian_option(strike, volatility, rate, shocks):
    """Finance: the price of a call on a path's average, for each strike, by Monte Carlo. Gradients are its Greeks."""
    paths, steps = shocks.shape
    price = output_tensor(strike.shape, strike.dtype)
    dt = 1 / steps
    for p in range(paths):
        spot = 1.0
        average = 0.0
        for t in range(steps):
            spot *= exp((rate[t] - 0.5 * volatility[t] ** 2) * dt + volatility[t] * sqrt(dt) * shocks[p, t])
            average += spot / steps
        for k in range(len(strike)):
            price[k] += max(average - strike[k], 0.0) / paths
    return price


def spline_layer(x, knots):
    """Kolmogorov-Arnold networks: a sum of learnt piecewise-linear functions of inputs that lie in [0, 1)."""
    inputs, points, outputs = knots.shape
    y = output_tensor((len(x), outputs), x.dtype)
    for n in range(len(x)):
        for i in range(inputs):
            position = x[n, i] * (points - 1)
            cell = min(int(position), points - 2)
            share = position - np.float32(cell)
            for o in range(outputs):
                y[n, o] += (1 - share) * knots[i, cell, o] + share * knots[i, cell + 1, o]
    return y


def _graph_attention_inputs(rng: Generator, nodes: int, width: int, most_neighbours: int) -> list[Any]:
    starts = np.cumsum([0, *rng.integers(1, most_neighbours + 1, nodes)])
    return [*normal(rng, (nodes, width), (nodes,), (nodes,)), starts, rng.integers(0, nodes, starts[-1])]


def _kalman_inputs(rng: Generator, batch: int, length: int, states: int) -> list[Any]:
    z, mixing, sensor = normal(rng, (batch, length), (states, states), (states,))
    variances = rng.uniform(0.1, 0.5, states + 1).astype("float32")
    return [z, np.float32(0.8 * np.eye(states) + 0.05 * mixing), variances[1:], sensor, variances[:1]]


def _sinkhorn_inputs(rng: Generator, rounds: int, *shape: int) -> list[Any]:
    return [5 * rng.random(shape, "float32"), rounds]


def _chamfer_inputs(rng: Generator, batch: int, points: int, others: int) -> list[Any]:
    return normal(rng, (batch, points, 3), (batch, others, 3))


def _asian_option_inputs(rng: Generator, strikes: int, steps: int, paths: int) -> list[Any]:
    curves = np.linspace(0.8, 1.2, strikes), rng.uniform(0.15, 0.3, steps), rng.uniform(0.01, 0.05, steps)
    return [*map(np.float32, curves), *normal(rng, (paths, steps))]


def _spline_layer_inputs(rng: Generator, rows: int, inputs: int, points: int, outputs: int) -> list[Any]:
    # Away from the knots, where float32 and float64 may choose different slopes.
    position = rng.integers(0, points - 1, (rows, inputs)) + rng.uniform(0.01, 0.99, (rows, inputs))
    return [np.float32(position / (points - 1)), *normal(rng, (inputs, points, outputs))]


def _torch_graph_attention(h: Array, source: Array, target: Array, starts: Array, neighbours: Array) -> Array:
    node = torch.repeat_interleave(starts.diff(), output_size=len(neighbours))
    score = functional.leaky_relu(target[node] + source[neighbours], 0.2)
    top = torch.zeros_like(target).scatter_reduce(0, node, score.detach(), "amax", include_self=False)
    weight = (score - top[node]).exp()
    weight = weight / torch.zeros_like(target).index_add(0, node, weight)[node]
    return functional.embedding_bag(neighbours, h, starts[:-1], mode="sum", per_sample_weights=weight)


def _torch_kalman(z: Array, transition: Array, process: Array, sensor: Array, noise: Array) -> Array:
    """The covariance does not depend on the data, so one serves every series."""
    x, covariance, loss = z.new_zeros(len(z), len(sensor)), z.new_ones(len(sensor)).diag(), 0
    for seen in z.unbind(1):
        x, covariance = x @ transition.T, transition @ covariance @ transition.T + process.diag()
        cross = covariance @ sensor
        variance, error = sensor @ cross + noise, seen - x @ sensor
        x, covariance = x + (error / variance).outer(cross), covariance - cross.outer(cross) / variance
        loss = loss + 0.5 * (variance.log() + error * error / variance)
    return loss


def _torch_sinkhorn(cost: Array, rounds: int) -> Array:
    _, rows, columns = cost.shape
    g = torch.zeros_like(cost[:, :1])
    for _ in range(rounds):
        f = -((g - cost).exp().sum(2, keepdim=True) * rows).log()
        g = -((f - cost).exp().sum(1, keepdim=True) * columns).log()
    return ((f + g - cost).exp() * cost).sum((1, 2))


def _torch_chamfer(p: Array, q: Array) -> Array:
    """The search is a product, and needs no gradient."""
    with torch.no_grad():
        nearest = torch.baddbmm(q.square().sum(2)[:, None], p, q.mT, alpha=-2).argmin(2)
    return (p - q.take_along_dim(nearest[..., None], 1)).square().sum(2).mean(1)


def _torch_asian_option(strike: Array, volatility: Array, rate: Array, shocks: Array) -> Array:
    dt = 1 / shocks.shape[1]
    spots = ((rate - 0.5 * volatility**2) * dt + volatility * dt**0.5 * shocks).cumsum(1).exp()
    return (spots.mean(1, keepdim=True) - strike).relu().mean(0)


def _torch_spline_layer(x: Array, knots: Array) -> Array:
    """Each input's hat functions, of which two are not zero, and then one product."""
    points = knots.shape[1]
    hats = (1 - (x[..., None] * (points - 1) - torch.arange(points, device=x.device)).abs()).relu()
    return hats.flatten(1) @ knots.flatten(0, 1)


_ROWS = [
    operator(
        graph_attention, (20000, 64, 29), (5, 3, 3), _torch_graph_attention, 3, compiles=True,
        make=_graph_attention_inputs, gpu=(300_000, 64, 29),
    ),
    operator(
        kalman, (256, 200, 4), (2, 3, 2), _torch_kalman, 5, make=_kalman_inputs, output=of_the_batch,
        gpu=(32768, 200, 4),
    ),
    operator(
        sinkhorn, (20, 8, 200, 240), (2, 2, 3, 4), _torch_sinkhorn, 1, make=_sinkhorn_inputs, output=of_the_batch,
        gpu=(20, 64, 500, 600),
    ),
    operator(
        chamfer, (4, 2000, 1500), (2, 4, 3), _torch_chamfer, 2, compiles=True, make=_chamfer_inputs,
        output=of_the_batch, gpu=(32, 4000, 3000),
    ),
    operator(
        asian_option, (9, 64, 50000), (3, 4, 5), _torch_asian_option, 3, compiles=True, make=_asian_option_inputs,
        gpu=(9, 64, 1_000_000),
    ),
    operator(
        spline_layer, (2048, 96, 12, 128), (3, 2, 4, 2), _torch_spline_layer, 2, compiles=True,
        make=_spline_layer_inputs, output=lambda x, knots: (len(x), knots.shape[2]), gpu=(32768, 256, 12, 256),
    ),
]  # fmt: skip
FIELDS = with_backward({row.kernel.__name__: row for row in _ROWS})
