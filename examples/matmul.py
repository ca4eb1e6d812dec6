"""A matrix product, written as the textbook does, beside NumPy's."""

import timeit

import numpy as np

import hybrid
from hybrid import output_tensor


@hybrid.kernel
def matmul(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def milliseconds(call):
    return 1e3 * min(timeit.repeat(call, number=1, repeat=20))


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), dtype="float32")
    print(matmul.explain(a, b).split("\n\n")[0])
    ours = milliseconds(lambda: matmul(a, b))
    print(f"hybrid {ours:.1f} ms, NumPy {milliseconds(lambda: a @ b):.1f} ms")
    np.testing.assert_allclose(matmul(a, b), a @ b, atol=1e-3)
    print("The results agree.")
