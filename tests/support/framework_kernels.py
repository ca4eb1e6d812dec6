"""Kernels for the tests of PyTorch, JAX and Dask."""

import hybrid
from hybrid import ops, te


@hybrid.kernel
def softmax(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        top = x[i, 0]
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        total = 0.0
        for j in range(x.shape[1]):
            total += exp(x[i, j] - top)
        for j in range(x.shape[1]):
            y[i, j] = exp(x[i, j] - top) / total
    return y


@hybrid.kernel
def matmul(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


@hybrid.kernel
def wave(x, scale=2.0, shift=0):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        y[i] = sin(x[i] * scale) * x[i] + shift
    return y


@hybrid.kernel
def gather(x, index):
    y = output_tensor(index.shape, x.dtype)
    for i in range(index.shape[0]):
        y[i] = x[index[i]]
    return y


@hybrid.kernel
def summary(x):
    """The squares, their sum, and how many of the numbers are positive."""
    squares = output_tensor(x.shape, x.dtype)
    total, positive = 0.0, 0
    for i in range(x.shape[0]):
        squares[i] = x[i] * x[i]
        total += squares[i]
        if x[i] > 0:
            positive += 1
    return squares, total, positive


@hybrid.kernel
def scale_in_place(y, x):
    for i in range(x.shape[0]):
        y[i] = y[i] * x[i]
    return y


@hybrid.kernel
def pair_sums(x):
    y = output_tensor((x.shape[0] // 2,), x.dtype)
    for i in range(x.shape[0] // 2):
        y[i] = x[2 * i] + x[2 * i + 1]
    return y


@hybrid.kernel
def head(x, count):
    y = output_tensor((count,), x.dtype)
    for i in range(count):
        y[i] = x[i]
    return y


@hybrid.kernel
def product_by_compute(x, y, gain=1.0):
    return te.compute(x.shape, lambda i: x[i] * y[i] * gain)


@hybrid.kernel
def product_by_builder(inputs, attrs):
    def body(ins, outs):
        ib = hybrid.ir_builder.create()
        x, y, z = map(ib.buffer_ptr, (*ins, *outs))
        with ib.for_range(0, inputs[0].shape[0]) as i:
            z[i] = x[i] * y[i] * attrs["gain"]
        return ib.get()

    return te.extern(inputs[0].shape, inputs, body, dtype=inputs[0].dtype)


def times(factor):
    """A kernel that always has the same name, and what changes the value that it captures."""

    def change(value):
        nonlocal factor
        factor = value

    @hybrid.kernel
    def repeated(x):
        y = output_tensor((int(factor), x.shape[0]), x.dtype)
        for i in range(int(factor)):
            for j in range(x.shape[0]):
                y[i, j] = x[j] * factor
        return y

    return repeated, change


# Its rule is not its derivative, so that a test can tell which was used.
straight_through = hybrid.UserDefined(wave, bprop=lambda x, out, dout: (dout * x * 3,))


@hybrid.jit
def layer(x, w):
    return ops.ReduceSum()(ops.Tanh()(matmul(x, w)) * 2 + ops.stop_gradient(matmul(x, w)), 1)
