"""Averages time series that are out of step, by descending the gradient of a dynamic programme: soft time warping."""

import math

import numpy as np

import hybrid


def softmin(values, gamma):
    least = min(values)
    return least - gamma * math.log(sum(math.exp((least - v) / gamma) for v in values))


@hybrid.kernel
def soft_dtw(x, series, gamma=0.1):
    """The sum of the distances from `x` to each series. Only this forward pass is written."""
    total = 0.0
    for y in series:
        table = np.full((len(x) + 1, len(y) + 1), np.inf)
        table[0, 0] = 0
        for i in range(len(x)):
            for j in range(len(y)):
                before = table[i, j], table[i, j + 1], table[i + 1, j]
                table[i + 1, j + 1] = (x[i] - y[j]) ** 2 + softmin(before, gamma)
        total += table[-1, -1]
    return total


if __name__ == "__main__":
    times = np.linspace(0, 1, 60)
    series = np.exp(-(((times - np.linspace(0.25, 0.75, 8)[:, None]) / 0.08) ** 2))  # one bump, at different times
    average, slope = series.mean(0), hybrid.grad(soft_dtw)
    print(f"The bumps are 1.00 high, and their mean is {average.max():.2f}.")
    for _ in range(200):
        average -= 0.01 * slope(average, series)
    print(f"Their average under time warping is {average.max():.2f}.")
    assert average.max() > 0.8

    nudge = 1e-6 * np.random.default_rng(0).standard_normal(60)
    difference = (soft_dtw(times + nudge, series) - soft_dtw(times - nudge, series)) / 2
    np.testing.assert_allclose(slope(times, series) @ nudge, difference, rtol=1e-5)
    print("The gradient and the differences agree.")
