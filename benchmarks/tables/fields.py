"""Six differentiable operators from other fields than the training set's, as people first write them."""

import numpy as np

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
