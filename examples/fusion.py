"""An Adam step, written as a kernel and a dozen array operations. Under `jit` it is one pass over memory."""

import numpy as np

import hybrid
from hybrid import grid, ops, output_tensor


@hybrid.kernel
def without_outliers(gradient, limit):
    y = output_tensor(gradient.shape, gradient.dtype)
    for at in grid(gradient.shape):
        if abs(gradient[at]) <= limit:
            y[at] = gradient[at]
    return y


def adam_step(weight, gradient, mean, variance, rate):
    gradient = without_outliers(gradient, 3.0)
    mean = 0.9 * mean + 0.1 * gradient
    variance = 0.999 * variance + 0.001 * gradient * gradient
    return weight - rate * mean / (ops.sqrt(variance) + 1e-8), mean, variance


def adam_step_in_numpy(weight, gradient, mean, variance, rate):
    gradient = np.where(abs(gradient) <= 3, gradient, 0)
    mean, variance = mean + 0.1 * (gradient - mean), variance + 0.001 * (gradient**2 - variance)
    return weight - rate * mean / (np.sqrt(variance) + 1e-8), mean, variance


if __name__ == "__main__":
    weight, gradient, mean, root = np.random.default_rng(0).standard_normal((4, 1024, 1024), dtype="float32")
    arguments = weight, gradient, mean, root**2, 1e-3
    fused = hybrid.jit(adam_step)
    with hybrid.profile() as seen:
        results = fused(*arguments)
    print(fused.explain(*arguments))
    assert len(seen.launches) == 1
    np.testing.assert_allclose(results, adam_step_in_numpy(*arguments), rtol=1e-4, atol=1e-6)
    print("The results agree.")
