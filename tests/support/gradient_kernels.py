"""Kernels that are hard to differentiate, each with small arguments."""

import numpy as np

from hybrid import allocate, exp, log, output_tensor, sqrt, tanh


def product(x):
    y = output_tensor((1,), x.dtype)
    y[0] = 1
    for i in range(x.shape[0]):
        y[0] *= x[i]
    return y


def rnn(x, w):
    y = output_tensor(x.shape, x.dtype)
    state, following = allocate((w.shape[0],), x.dtype), allocate((w.shape[0],), x.dtype)
    for t in range(x.shape[0]):
        for i in range(w.shape[0]):
            total = x[t, i]
            for j in range(w.shape[0]):
                total += w[i, j] * state[j]
            following[i] = tanh(total)
        for i in range(w.shape[0]):
            state[i] = following[i]
            y[t, i] = state[i]
    return y


def newton(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        square = 2 + x[i] * x[i]
        root = square
        while abs(root * root - square) > 1e-3:
            root = (root + square / root) / 2
        y[i] = root
    return y


def nested_whiles(x):
    y = output_tensor((1,), x.dtype)
    value, i = x[0], 0
    while i < x.shape[0]:
        j = 0
        while j <= i:
            value = tanh(value * x[j] + x[i])
            j += 1
        i += 1
    y[0] = value
    return y


def compositing(colour, density):
    y = output_tensor((colour.shape[0],), colour.dtype)
    for ray in range(colour.shape[0]):
        clear = 1.0
        for i in range(colour.shape[1]):
            if density[ray, i] < -1:
                continue
            alpha = 1 - exp(-abs(density[ray, i]))
            y[ray] += clear * alpha * colour[ray, i]
            clear *= 1 - alpha
            if clear < 0.3:
                break
    return y


def ragged_product(x, starts):
    y = output_tensor((starts.shape[0] - 1,), x.dtype)
    for row in range(y.shape[0]):
        running = 1.0
        for p in range(starts[row], starts[row + 1]):
            running *= x[p]
        y[row] = running
    return y


def sparse_product(values, columns, starts, x):
    y = output_tensor((starts.shape[0] - 1,), x.dtype)
    for row in range(y.shape[0]):
        for p in range(starts[row], starts[row + 1]):
            y[row] += values[p] * x[columns[p]]
    return y


def scatter_max(x, where):
    y = output_tensor((3,), x.dtype)
    for i in range(x.shape[0]):
        y[where[i]] = max(y[where[i]], x[i])
    return y


def scatter_over(x, where):
    y = output_tensor((3,), x.dtype)
    for i in range(x.shape[0]):
        y[where[i]] = x[i] * x[i]
    return y


def nearest(a, b):
    distance, index = output_tensor((a.shape[0],), a.dtype), output_tensor((a.shape[0],), "int64")
    closest = output_tensor(distance.shape, a.dtype)
    for i in range(a.shape[0]):
        best = 1e30
        for j in range(b.shape[0]):
            total = 0.0
            for k in range(a.shape[1]):
                total += (a[i, k] - b[j, k]) ** 2
            best = min(best, total)
            if total == best:
                index[i] = j
                closest[i] = b[j, 0]
        distance[i] = sqrt(best)
    return distance, index, closest


def best_stretch(x):
    y = output_tensor((1,), x.dtype)
    for first in range(x.shape[0]):
        total = 0.0
        for last in range(first, x.shape[0]):
            total += x[last]
            y[0] = max(y[0], total)
    return y


def max_pool(x):
    y = output_tensor((x.shape[0] // 2, x.shape[1] // 2), x.dtype)
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            y[i, j] = x[2 * i, 2 * j]
            for r in range(2):
                for s in range(2):
                    y[i, j] = max(y[i, j], x[2 * i + r, 2 * j + s])
    return y


def cholesky_in_place(a):
    for j in range(a.shape[0]):
        for k in range(j):
            for i in range(j, a.shape[0]):
                a[i, j] -= a[i, k] * a[j, k]
        a[j, j] = sqrt(a[j, j])
        for i in range(j + 1, a.shape[0]):
            a[i, j] /= a[j, j]


def diffusion(u, rate, steps):
    new = allocate(u.shape, u.dtype)
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            new[i] = u[i] + rate * u[i] * (u[i - 1] - 2 * u[i] + u[i + 1])
        for i in range(1, u.shape[0] - 1):
            u[i] = new[i]


def softmax_loss(x, labels):
    loss = output_tensor((), x.dtype)
    for i in range(x.shape[0]):
        peak, total = -1e30, 0.0
        for j in range(x.shape[1]):
            higher = max(peak, x[i, j])
            total = total * exp(peak - higher) + exp(x[i, j] - higher)
            peak = higher
        loss[()] += log(total) + peak - x[i, labels[i]]
    return loss


def sorted_in_place(x):
    for i in range(1, x.shape[0]):
        j = i
        while j > 0 and x[j - 1] > x[j]:
            x[j - 1], x[j] = x[j], x[j - 1]
            j -= 1


def padded_convolution(x, w, stride):
    y = output_tensor((w.shape[0], x.shape[1] // stride), x.dtype)
    for f in range(w.shape[0]):
        for i in range(y.shape[1]):
            for c in range(w.shape[1]):
                for r in range(w.shape[2]):
                    if 0 <= i * stride + r - 1 < x.shape[1]:
                        y[f, i] += x[c, i * stride + r - 1] * w[f, c, r]
    return y


def dense_relu(x, w, bias):
    y = output_tensor((x.shape[0], w.shape[1]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(w.shape[1]):
            for k in range(w.shape[0]):
                y[i, j] += x[i, k] * w[k, j]
            y[i, j] = max(y[i, j] + bias[j], 0)
    return y


def _normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


_STARTS, _WHERE = np.array([0, 2, 2, 7], "int32"), np.array([2, 0, -1, 1, 0, 2, 2])
CASES = {
    function.__name__: (function, *args)
    for function, *args in [
        (product, _normal(5)),
        (rnn, _normal(4, 3), _normal(3, 3)),
        (newton, _normal(3)),
        (nested_whiles, _normal(4)),
        (compositing, _normal(5, 6), _normal(6, 5).T.copy()),
        (ragged_product, _normal(7), _STARTS),
        (sparse_product, _normal(7), _WHERE, _STARTS, _normal(3)),
        (scatter_max, _normal(7), _WHERE),
        (scatter_over, _normal(7), _WHERE),
        (nearest, _normal(3, 2), _normal(4, 2)),
        (best_stretch, np.array([-1, 2, -0.5, 3, -4])),
        (max_pool, _normal(4, 6)),
        (cholesky_in_place, _normal(4, 4) + 9 * np.eye(4)),
        (diffusion, _normal(6), 0.1, 3),
        (softmax_loss, _normal(3, 4), _WHERE[:3]),
        (sorted_in_place, _normal(6)),
        (padded_convolution, _normal(2, 6), _normal(3, 2, 3), 2),
        (dense_relu, _normal(3, 4), _normal(4, 5), _normal(5)),
    ]
}
