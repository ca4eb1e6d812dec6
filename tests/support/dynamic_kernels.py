"""Kernels with lengths that depend on data, with captured arrays, and with random numbers."""

from types import SimpleNamespace

import numpy as np

import hybrid


def values(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size)


def positive(x):
    y, n = np.zeros(len(x)), 0
    for value in x:
        if value > 0:
            y[n] = value * value
            n += 1
    return y[:n], (None, n)


def repeated(x, counts):
    y = np.empty((counts[0], 2))
    for i in range(counts[0]):
        y[i, 0], y[i, 1] = x[i % len(x)] ** 2, i
    return y


def through_a_temporary(x, counts):
    t, total = np.zeros(counts[0]), 0.0
    for i in range(counts[0]):
        t[i] = np.sin(x[i % len(x)])
    for i in range(counts[0]):
        total += t[i] * t[counts[0] - 1 - i]
    return total


POSITIVE, REPEATED, TEMPORARY = map(hybrid.kernel, (positive, repeated, through_a_temporary))


def scaling():
    held = SimpleNamespace(weights=np.array([2.0, 3.0, 4.0]))
    return held, hybrid.kernel(lambda x: (x * held.weights).sum())


@hybrid.kernel
def noisy(x, rng):
    return x * rng.random(x.shape)


@hybrid.kernel
def globally_noisy(x):
    return x * np.random.random(x.shape)
