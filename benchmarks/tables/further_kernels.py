"""The kernels of the further set."""

import math

import numpy as np

from hybrid import allocate, exp, output_tensor, rsqrt, sqrt

STEPS = 20
BINS = 1000


def triangular_solve(lower, b):
    x = output_tensor(b.shape, b.dtype)
    for j in range(b.shape[1]):
        for i in range(b.shape[0]):
            rest = b[i, j]
            for k in range(i):
                rest -= lower[i, k] * x[k, j]
            x[i, j] = rest / lower[i, i]
    return x


def cholesky(a):
    lower = output_tensor(a.shape, a.dtype)
    for i in range(a.shape[0]):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = sqrt(rest) if i == j else rest / lower[j, j]
    return lower


def syrk(a):
    c = output_tensor((a.shape[0], a.shape[0]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(i + 1):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * a[j, k]
    return c


def matvec(a, x):
    y = output_tensor((a.shape[0],), a.dtype)
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            y[i] += a[i, k] * x[k]
    return y


def conv_padded(x, w):
    batch, channels, rows, cols = x.shape
    y = output_tensor((batch, w.shape[0], rows, cols), x.dtype)
    for n in range(batch):
        for f in range(w.shape[0]):
            for i in range(rows):
                for j in range(cols):
                    for c in range(channels):
                        for r in range(3):
                            for s in range(3):
                                if 0 <= i + r - 1 < rows and 0 <= j + s - 1 < cols:
                                    y[n, f, i, j] += x[n, c, i + r - 1, j + s - 1] * w[f, c, r, s]
    return y


def conv_strided(x, w):
    rows, cols = (x.shape[2] - 3) // 2 + 1, (x.shape[3] - 3) // 2 + 1
    y = output_tensor((x.shape[0], w.shape[0], rows, cols), x.dtype)
    for n in range(x.shape[0]):
        for f in range(w.shape[0]):
            for i in range(rows):
                for j in range(cols):
                    for c in range(x.shape[1]):
                        for r in range(3):
                            for s in range(3):
                                y[n, f, i, j] += x[n, c, 2 * i + r, 2 * j + s] * w[f, c, r, s]
    return y


def conv_depthwise(x, w):
    y = output_tensor((x.shape[0], x.shape[1], x.shape[2] - 2, x.shape[3] - 2), x.dtype)
    for n in range(y.shape[0]):
        for c in range(y.shape[1]):
            for i in range(y.shape[2]):
                for j in range(y.shape[3]):
                    for r in range(3):
                        for s in range(3):
                            y[n, c, i, j] += x[n, c, i + r, j + s] * w[c, r, s]
    return y


def conv_channels_last(x, w):
    y = output_tensor((x.shape[0], x.shape[1] - 2, x.shape[2] - 2, w.shape[3]), x.dtype)
    for n in range(y.shape[0]):
        for i in range(y.shape[1]):
            for j in range(y.shape[2]):
                for f in range(y.shape[3]):
                    for r in range(3):
                        for s in range(3):
                            for c in range(x.shape[3]):
                                y[n, i, j, f] += x[n, i + r, j + s, c] * w[r, s, c, f]
    return y


def max_pool(x):
    y = output_tensor((x.shape[0], x.shape[1], (x.shape[2] - 1) // 2, (x.shape[3] - 1) // 2), x.dtype)
    for n in range(y.shape[0]):
        for c in range(y.shape[1]):
            for i in range(y.shape[2]):
                for j in range(y.shape[3]):
                    peak = x[n, c, 2 * i, 2 * j]
                    for r in range(3):
                        for s in range(3):
                            peak = max(peak, x[n, c, 2 * i + r, 2 * j + s])
                    y[n, c, i, j] = peak
    return y


def batch_norm(x):
    batch, channels, rows, cols = x.shape
    y = output_tensor(x.shape, x.dtype)
    for c in range(channels):
        mean = 0.0
        for n in range(batch):
            for i in range(rows):
                for j in range(cols):
                    mean += x[n, c, i, j]
        mean /= batch * rows * cols
        spread = 0.0
        for n in range(batch):
            for i in range(rows):
                for j in range(cols):
                    spread += (x[n, c, i, j] - mean) ** 2
        scale = rsqrt(spread / (batch * rows * cols) + 1e-5)
        for n in range(batch):
            for i in range(rows):
                for j in range(cols):
                    y[n, c, i, j] = (x[n, c, i, j] - mean) * scale
    return y


def column_softmax(x):
    y = output_tensor(x.shape, x.dtype)
    for j in range(x.shape[1]):
        peak = x[0, j]
        for i in range(x.shape[0]):
            peak = max(peak, x[i, j])
        total = 0.0
        for i in range(x.shape[0]):
            y[i, j] = exp(x[i, j] - peak)
            total += y[i, j]
        for i in range(x.shape[0]):
            y[i, j] /= total
    return y


def gated_recurrence(gate, x):
    h = output_tensor(x.shape, x.dtype)
    for n in range(x.shape[0]):
        for d in range(x.shape[2]):
            state = 0.0
            for t in range(x.shape[1]):
                state = gate[n, t, d] * state + x[n, t, d]
                h[n, t, d] = state
    return h


def running_sum(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        total = 0.0
        for t in range(x.shape[1]):
            total += x[i, t]
            y[i, t] = total
    return y


def nearest_centre(points, centres):
    labels = output_tensor((points.shape[0],), "int32")
    for i in range(points.shape[0]):
        best = math.inf
        for c in range(centres.shape[0]):
            distance = 0.0
            for d in range(points.shape[1]):
                distance += (points[i, d] - centres[c, d]) ** 2
            if distance < best:
                best = distance
                labels[i] = c
    return labels


def n_body(position, mass):
    pull = output_tensor(position.shape, position.dtype)
    for i in range(position.shape[0]):
        for j in range(position.shape[0]):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            inverse = rsqrt(dx * dx + dy * dy + dz * dz + 0.01)
            weight = mass[j] * inverse * inverse * inverse
            pull[i, 0] += weight * dx
            pull[i, 1] += weight * dy
            pull[i, 2] += weight * dz
    return pull


def histogram(bins):
    counts = output_tensor((BINS,), "int32")
    for i in range(bins.shape[0]):
        counts[bins[i]] += 1
    return counts


def sparse_product(starts, columns, values, dense):
    y = output_tensor((starts.shape[0] - 1, dense.shape[1]), dense.dtype)
    for i in range(y.shape[0]):
        for k in range(starts[i], starts[i + 1]):
            for j in range(dense.shape[1]):
                y[i, j] += values[k] * dense[columns[k], j]
    return y


def heat(x):
    rows, cols = x.shape
    now, after = output_tensor(x.shape, x.dtype), allocate(x.shape, x.dtype)
    for i in range(rows):
        for j in range(cols):
            now[i, j] = x[i, j]
    for _ in range(STEPS):
        for i in range(1, rows - 1):
            for j in range(1, cols - 1):
                after[i, j] = 0.25 * (now[i - 1, j] + now[i + 1, j] + now[i, j - 1] + now[i, j + 1])
        for i in range(1, rows - 1):
            for j in range(1, cols - 1):
                now[i, j] = after[i, j]
    return now


def int8_product(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), "int32")
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += np.int32(a[i, k]) * np.int32(b[k, j])
    return c
