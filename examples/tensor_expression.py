"""Bilinear resizing as a tensor expression: once as a kernel that the planner schedules, and once scheduled by hand."""

import numpy as np

import hybrid
from hybrid import te


def doubled(x):
    """Twice the height and width. Each axis is a stage of its own."""
    channels, height, width = x.shape

    def between(sample, position, extent):
        return (sample(position // 2) + sample(te.min((position + 1) // 2, extent - 1))) / 2

    tall = te.compute((channels, 2 * height, width), lambda c, i, j: between(lambda at: x[c, at, j], i, height), "tall")
    return te.compute((*tall.shape[:2], 2 * width), lambda c, i, j: between(lambda at: tall[c, i, at], j, width), "y")


def by_hand(shape):
    x = te.placeholder(shape, name="x")
    y = doubled(x)
    [tall] = y.op.input_tensors
    s = te.create_schedule(y.op)
    rows = s[y].fuse(*y.op.axis[:2])
    s[y].parallel(rows)
    s[tall].compute_at(s[y], rows)
    s[tall].vectorize(tall.op.axis[2])
    return hybrid.build(s, [x, y])


def doubled_in_numpy(x):
    for axis in (1, 2):
        positions = np.arange(2 * x.shape[axis])
        x = (x.take(positions // 2, axis) + x.take((positions + 1) // 2, axis, mode="clip")) / 2
    return x


if __name__ == "__main__":
    image = np.random.default_rng(0).random((3, 240, 320), dtype="float32")
    expected = doubled_in_numpy(image)
    np.testing.assert_allclose(hybrid.kernel(doubled)(image), expected, rtol=1e-6)

    out = np.empty_like(expected)
    by_hand(image.shape)(image, out)
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    print("The results agree.")
