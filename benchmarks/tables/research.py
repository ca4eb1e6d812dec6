"""Ten operators from research code, written as their authors would, with nothing bent to suit the compiler."""

import math

import numpy as np

from hybrid import output_tensor


def interpolate(image, y, x):
    """A bilinear sample that repeats the image's border for one cell, and is zero beyond that."""
    height, width = image.shape
    if y < -1.0 or y > height or x < -1.0 or x > width:
        return 0.0
    y, x = min(max(y, 0.0), height - 1), min(max(x, 0.0), width - 1)
    top, left = int(y), int(x)
    bottom, right = min(top + 1, height - 1), min(left + 1, width - 1)
    dy, dx = y - top, x - left
    return (
        (1 - dy) * (1 - dx) * image[top, left]
        + (1 - dy) * dx * image[top, right]
        + dy * (1 - dx) * image[bottom, left]
        + dy * dx * image[bottom, right]
    )


def roi_align(features, rois, size=7, scale=0.25, samples=2):
    """Each row of `rois` is an image's number and a box."""
    pooled = output_tensor((len(rois), features.shape[1], size, size), features.dtype)
    for r, roi in enumerate(rois):
        image = int(roi[0])
        x1, y1, x2, y2 = roi[1:] * scale - 0.5
        bin_height, bin_width = (y2 - y1) / size, (x2 - x1) / size
        for c in range(features.shape[1]):
            for i in range(size):
                for j in range(size):
                    total = 0.0
                    for p in range(samples):
                        for q in range(samples):
                            y = y1 + (i + (p + 0.5) / samples) * bin_height
                            x = x1 + (j + (q + 0.5) / samples) * bin_width
                            total += interpolate(features[image, c], y, x)
                    pooled[r, c, i, j] = total / samples**2
    return pooled


def overlap(a, b):
    width = max(0.0, min(a[2], b[2]) - max(a[0], b[0]))
    height = max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    shared = width * height
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def nms(boxes, threshold=0.5):
    """Which boxes to keep, of those sorted by falling score."""
    keep = np.ones(len(boxes), dtype=bool)
    for i in range(len(boxes)):
        if not keep[i]:
            continue
        for j in range(i + 1, len(boxes)):
            if keep[j] and overlap(boxes[i], boxes[j]) > threshold:
                keep[j] = False
    return keep


def selective_scan(u, delta, a, b, c, skip):
    """Mamba's recurrence."""
    batch, length, channels = u.shape
    y = np.zeros_like(u)
    for n in range(batch):
        for d in range(channels):
            state = np.zeros(a.shape[1], dtype=u.dtype)
            for t in range(length):
                step = np.log1p(np.exp(delta[n, t, d]))
                state = np.exp(step * a[d]) * state + step * b[n, t] * u[n, t, d]
                y[n, t, d] = np.dot(state, c[n, t]) + skip[d] * u[n, t, d]
    return y


def rotary(x, base=10000.0):
    batch, heads, length, width = x.shape
    y = np.empty_like(x)
    for n in range(batch):
        for h in range(heads):
            for t in range(length):
                for k in range(0, width, 2):
                    angle = t * base ** (-k / width)
                    cos, sin = math.cos(angle), math.sin(angle)
                    y[n, h, t, k] = x[n, h, t, k] * cos - x[n, h, t, k + 1] * sin
                    y[n, h, t, k + 1] = x[n, h, t, k] * sin + x[n, h, t, k + 1] * cos
    return y


def bilinear(image, y, x):
    """A bilinear sample of an image that is padded with zeros."""
    top, left = math.floor(y), math.floor(x)
    value = 0.0
    for row, row_weight in ((top, top + 1 - y), (top + 1, y - top)):
        for col, col_weight in ((left, left + 1 - x), (left + 1, x - left)):
            if 0 <= row < image.shape[0] and 0 <= col < image.shape[1]:
                value += row_weight * col_weight * image[row, col]
    return value


def deformable_conv(x, offset, weight):
    batch, channels, height, width = x.shape
    filters, _, size, _ = weight.shape
    y = output_tensor((batch, filters, height, width), x.dtype)
    for n in range(batch):
        for i in range(height):
            for j in range(width):
                for r in range(size):
                    for s in range(size):
                        tap = r * size + s
                        row = i + r - size // 2 + offset[n, 2 * tap, i, j]
                        col = j + s - size // 2 + offset[n, 2 * tap + 1, i, j]
                        for c in range(channels):
                            value = bilinear(x[n, c], row, col)
                            for f in range(filters):
                                y[n, f, i, j] += weight[f, c, r, s] * value
    return y


def softmin(values, gamma):
    least = min(values)
    return least - gamma * math.log(sum(math.exp((least - v) / gamma) for v in values))


def soft_dtw(x, y, gamma=1.0):
    batch, n, m = x.shape[0], x.shape[1], y.shape[1]
    table = np.full((batch, n + 1, m + 1), np.inf, dtype=x.dtype)
    table[:, 0, 0] = 0
    for b in range(batch):
        for i in range(1, n + 1):
            for j in range(1, m + 1):
                cost = ((x[b, i - 1] - y[b, j - 1]) ** 2).sum()
                before = table[b, i - 1, j - 1], table[b, i - 1, j], table[b, i, j - 1]
                table[b, i, j] = cost + softmin(before, gamma)
    return table[:, -1, -1]


def adam_step(weight, gradient, mean, variance, step=10, rate=1e-3, betas=(0.9, 0.999), eps=1e-8):
    beta1, beta2 = betas
    for at in np.ndindex(weight.shape):
        mean[at] = beta1 * mean[at] + (1 - beta1) * gradient[at]
        variance[at] = beta2 * variance[at] + (1 - beta2) * gradient[at] ** 2
        unbiased_mean = mean[at] / (1 - beta1**step)
        unbiased_variance = variance[at] / (1 - beta2**step)
        weight[at] -= rate * unbiased_mean / (math.sqrt(unbiased_variance) + eps)
    return weight


def segment_softmax(scores, segment, count):
    """A graph attention layer's weights: each head's softmax over the edges that enter a node."""
    edges, heads = scores.shape
    peak = np.full((count, heads), -np.inf, dtype=scores.dtype)
    total = np.zeros((count, heads), dtype=scores.dtype)
    y = np.empty_like(scores)
    for e in range(edges):
        peak[segment[e]] = np.maximum(peak[segment[e]], scores[e])
    for e in range(edges):
        y[e] = np.exp(scores[e] - peak[segment[e]])
        total[segment[e]] += y[e]
    for e in range(edges):
        y[e] /= total[segment[e]]
    return y


def lu(a):
    """Both factors in one matrix, without pivoting."""
    a = a.copy()
    n = len(a)
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return a


def grid_sample(x, grid):
    batch, channels, height, width = x.shape
    y = output_tensor((batch, channels, *grid.shape[1:3]), x.dtype)
    for n in range(batch):
        for c in range(channels):
            for i in range(grid.shape[1]):
                for j in range(grid.shape[2]):
                    across, down = grid[n, i, j]
                    y[n, c, i, j] = bilinear(x[n, c], ((down + 1) * height - 1) / 2, ((across + 1) * width - 1) / 2)
    return y
