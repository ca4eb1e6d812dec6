"""The operators from other fields, as one would write them in PyTorch. In float64, each is also the reference."""

import torch
from torch import Tensor
from torch.nn import functional


def graph_attention(h: Tensor, source: Tensor, target: Tensor, starts: Tensor, neighbours: Tensor) -> Tensor:
    node = torch.repeat_interleave(starts.diff(), output_size=len(neighbours))
    score = functional.leaky_relu(target[node] + source[neighbours], 0.2)
    top = torch.zeros_like(target).scatter_reduce(0, node, score.detach(), "amax", include_self=False)
    weight = (score - top[node]).exp()
    weight = weight / torch.zeros_like(target).index_add(0, node, weight)[node]
    return functional.embedding_bag(neighbours, h, starts[:-1], mode="sum", per_sample_weights=weight)


def kalman(z: Tensor, transition: Tensor, process: Tensor, sensor: Tensor, noise: Tensor) -> Tensor:
    """The covariance does not depend on the data, so one serves every series."""
    x, covariance, loss = z.new_zeros(len(z), len(sensor)), torch.eye(len(sensor), dtype=z.dtype), 0
    for seen in z.unbind(1):
        x, covariance = x @ transition.T, transition @ covariance @ transition.T + process.diag()
        cross = covariance @ sensor
        variance, error = sensor @ cross + noise, seen - x @ sensor
        x, covariance = x + (error / variance).outer(cross), covariance - cross.outer(cross) / variance
        loss = loss + 0.5 * (variance.log() + error * error / variance)
    return loss


def sinkhorn(cost: Tensor, rounds: int) -> Tensor:
    _, rows, columns = cost.shape
    g = torch.zeros_like(cost[:, :1])
    for _ in range(rounds):
        f = -((g - cost).exp().sum(2, keepdim=True) * rows).log()
        g = -((f - cost).exp().sum(1, keepdim=True) * columns).log()
    return ((f + g - cost).exp() * cost).sum((1, 2))


def chamfer(p: Tensor, q: Tensor) -> Tensor:
    """The search is a product, and needs no gradient."""
    with torch.no_grad():
        nearest = torch.baddbmm(q.square().sum(2)[:, None], p, q.mT, alpha=-2).argmin(2)
    return (p - q.take_along_dim(nearest[..., None], 1)).square().sum(2).mean(1)


def asian_option(strike: Tensor, volatility: Tensor, rate: Tensor, shocks: Tensor) -> Tensor:
    dt = 1 / shocks.shape[1]
    spots = ((rate - 0.5 * volatility**2) * dt + volatility * dt**0.5 * shocks).cumsum(1).exp()
    return (spots.mean(1, keepdim=True) - strike).relu().mean(0)


def spline_layer(x: Tensor, knots: Tensor) -> Tensor:
    """Each input's hat functions, of which two are not zero, and then one product."""
    points = knots.shape[1]
    hats = (1 - (x[..., None] * (points - 1) - torch.arange(points)).abs()).relu()
    return hats.flatten(1) @ knots.flatten(0, 1)
