"""Kernels of many kinds, as users write them, for the tests of the GPU planner."""

from hybrid import allocate, exp, float32, log, output_tensor, rsqrt


def total(x):
    y = output_tensor((1,), x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[0] += x[i, j]
    return y


def standardise(x):
    y = output_tensor(x.shape, x.dtype)
    mean = 0.0
    for i in range(x.shape[0]):
        mean += x[i] / x.shape[0]
    spread = 0.0
    for i in range(x.shape[0]):
        spread += (x[i] - mean) ** 2
    for i in range(x.shape[0]):
        y[i] = (x[i] - mean) * rsqrt(spread / x.shape[0])
    return y


def row_sums(x):
    y = output_tensor((x.shape[0],), x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i] += x[i, j]
    return y


def column_sums_by_rows(x):
    y = output_tensor((x.shape[1],), x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[j] += x[i, j]
    return y


def row_argmax(x):
    y = output_tensor((x.shape[0],), "int32")
    for i in range(x.shape[0]):
        best = x[i, 0]
        for j in range(x.shape[1]):
            if x[i, j] > best:
                best = x[i, j]
                y[i] = j
    return y


def argmax(x):
    y = output_tensor((2,), "int32")
    best = x[0, 0]
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if x[i, j] > best:
                best = x[i, j]
                y[0] = i
                y[1] = j
    return y


def scatter_add(x, rows):
    y = output_tensor((9, x.shape[1]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[rows[i], j] += x[i, j]
    return y


def histogram(values):
    counts = output_tensor((9,), "int32")
    for i in range(values.shape[0]):
        counts[values[i]] += 1
    return counts


def recurrence(x):
    y = output_tensor(x.shape, x.dtype)
    for t in range(1, x.shape[0]):
        for j in range(x.shape[1]):
            y[t, j] = 0.5 * y[t - 1, j] + x[t, j]
    return y


def diffusion(x):
    y = output_tensor(x.shape, x.dtype)
    for t in range(1, x.shape[0]):
        for j in range(1, x.shape[1] - 1):
            y[t, j] = 0.5 * (y[t - 1, j - 1] + y[t - 1, j + 1]) + x[t, j]
    return y


def sorted_rows(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        row = allocate((x.shape[1],), x.dtype)
        for j in range(x.shape[1]):
            at = j
            while at > 0 and row[at - 1] > x[i, j]:
                row[at] = row[at - 1]
                at -= 1
            row[at] = x[i, j]
        for j in range(x.shape[1]):
            y[i, j] = row[j]
    return y


def batch_norm(x):
    y = output_tensor(x.shape, x.dtype)
    count = x.shape[0] * x.shape[2] * x.shape[3]
    for c in range(x.shape[1]):
        mean = 0.0
        squares = 0.0
        for n in range(x.shape[0]):
            for i in range(x.shape[2]):
                for j in range(x.shape[3]):
                    mean += x[n, c, i, j] / count
                    squares += x[n, c, i, j] ** 2 / count
        for n in range(x.shape[0]):
            for i in range(x.shape[2]):
                for j in range(x.shape[3]):
                    y[n, c, i, j] = (x[n, c, i, j] - mean) * rsqrt(squares - mean * mean + 1e-5)
    return y


def column_softmax(x):
    y = output_tensor(x.shape, x.dtype)
    for j in range(x.shape[1]):
        whole = 0.0
        for i in range(x.shape[0]):
            whole += exp(x[i, j])
        for i in range(x.shape[0]):
            y[i, j] = exp(x[i, j]) / whole
    return y


def norm_gradient(x, dy):
    dx = output_tensor(x.shape, x.dtype)
    dgain = output_tensor((x.shape[1],), x.dtype)
    for i in range(x.shape[0]):
        dot = 0.0
        for j in range(x.shape[1]):
            dot += x[i, j] * dy[i, j]
        for j in range(x.shape[1]):
            dx[i, j] = dy[i, j] - x[i, j] * dot
            dgain[j] += dy[i, j] * dot
    return dx, dgain


def max_pool(x):
    y = output_tensor((x.shape[0], x.shape[1] // 2, x.shape[2] // 2), x.dtype)
    for c in range(y.shape[0]):
        for i in range(y.shape[1]):
            for j in range(y.shape[2]):
                y[c, i, j] = x[c, 2 * i, 2 * j]
                for r in range(2):
                    for s in range(2):
                        y[c, i, j] = max(y[c, i, j], x[c, 2 * i + r, 2 * j + s])
    return y


def channels_last(x):
    y = output_tensor((x.shape[0], x.shape[2], x.shape[3], x.shape[1]), x.dtype)
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            for i in range(x.shape[2]):
                for j in range(x.shape[3]):
                    y[n, i, j, c] = x[n, c, i, j]
    return y


def dense_layer(x, w, bias):
    y = output_tensor((x.shape[0], w.shape[0]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(w.shape[0]):
            value = float32(bias[j])
            for k in range(x.shape[1]):
                value += float32(x[i, k]) * float32(w[j, k])
            y[i, j] = max(value, 0.0)
    return y


def add_product(a, b, c):
    for k in range(a.shape[0]):
        for i in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[k, i] * b[k, j]
    return c


def gated_product(x, u, v):
    y = output_tensor((x.shape[0], u.shape[1]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(u.shape[1]):
            gate = 0.0
            for k in range(x.shape[1]):
                gate += x[i, k] * u[k, j]
            value = 0.0
            for k in range(x.shape[1]):
                value += x[i, k] * v[k, j]
            y[i, j] = max(gate, 0.0) * value
    return y


def padded_convolution(x, w):
    y = output_tensor((w.shape[0], x.shape[1], x.shape[2]), x.dtype)
    for f in range(w.shape[0]):
        for i in range(x.shape[1]):
            for j in range(x.shape[2]):
                for c in range(x.shape[0]):
                    for r in range(3):
                        for s in range(3):
                            if 0 <= i + r - 1 < x.shape[1] and 0 <= j + s - 1 < x.shape[2]:
                                y[f, i, j] += x[c, i + r - 1, j + s - 1] * w[f, c, r, s]
    return y


def convolution_gradient(dy, w):
    dx = output_tensor((w.shape[1], dy.shape[1] + 2), dy.dtype)
    for f in range(w.shape[0]):
        for i in range(dy.shape[1]):
            for c in range(w.shape[1]):
                for r in range(3):
                    dx[c, i + r] += dy[f, i] * w[f, c, r]
    return dx


def triangular_product(a, x):
    y = output_tensor((a.shape[0],), a.dtype)
    for i in range(a.shape[0]):
        for j in range(i + 1):
            y[i] += a[i, j] * x[j]
    return y


def scale_first(x, counts):
    for i in range(counts[0]):
        x[i] *= 2
    return x


def scale_if(x, flags):
    if flags[0] > 0:
        for i in range(x.shape[0]):
            x[i] *= 2
    return x


def cross_entropy(x, labels):
    loss = output_tensor((1,), x.dtype)
    for i in range(x.shape[0]):
        whole = 0.0
        for j in range(x.shape[1]):
            whole += exp(x[i, j])
        loss[0] += log(whole) - x[i, labels[i]]
    return loss


def extremes(x):
    y = output_tensor((2,), x.dtype)
    for i in range(x.shape[0]):
        y[0] = min(y[0], x[i])
        y[1] = max(y[1], x[i])
    return y


def forces(points):
    y = output_tensor(points.shape, points.dtype)
    for i in range(points.shape[0]):
        for j in range(points.shape[0]):
            distance = 1.0
            for k in range(3):
                distance += (points[i, k] - points[j, k]) ** 2
            for k in range(3):
                y[i, k] += (points[j, k] - points[i, k]) / distance
    return y


def sequence_convolution(x, w):
    y = output_tensor((x.shape[0], w.shape[2]), x.dtype)
    for i in range(x.shape[0]):
        for f in range(w.shape[2]):
            for r in range(3):
                if 0 <= i + r - 1 < x.shape[0]:
                    for c in range(x.shape[1]):
                        y[i, f] += x[i + r - 1, c] * w[r, c, f]
    return y


def two_layers(x, u, v):
    y = output_tensor((x.shape[0], v.shape[1]), x.dtype)
    for i in range(x.shape[0]):
        hidden = allocate((u.shape[1],), x.dtype)
        for j in range(u.shape[1]):
            for k in range(x.shape[1]):
                hidden[j] += x[i, k] * u[k, j]
        for j in range(u.shape[1]):
            for k in range(v.shape[1]):
                y[i, k] += max(hidden[j], 0) * v[j, k]
    return y
