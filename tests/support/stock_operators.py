"""Every stock operator beside its PyTorch twin, with the points at which derivatives tend to go wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from scipy import special
from torch.nn import functional

import hybrid
from hybrid import library, nn, ops

EXTREMES = {"float32": (1e-30, 1e30), "float64": (1e-200, 1e200)}


@dataclass(frozen=True)
class Row:
    ours: Callable
    theirs: Callable
    points: Callable  # from a tiny and a huge number, to the arguments


def cells(tiny, huge):
    sizes = np.array([tiny, 0.5, 1, 3, 6, 25, 800, huge, np.inf])
    return [np.concatenate([[0], sizes, -sizes])]


def pairs(tiny, huge):
    return list(np.array([*product([0, tiny, 1, 2, -1.5, huge, -huge, np.inf, -np.inf], repeat=2)]).T)


def modest_pairs(tiny, huge):
    """For a polynomial or a remainder, whose twin would overflow between two extremes."""
    return pairs(0.25, 1000)


def triples(tiny, huge):
    return list(np.array([*product([0, 1, -huge], repeat=3)]).T)


def rows(tiny, huge):
    constant = [[each] * 3 for each in (0, 1, 1000.1, -huge)]
    ties, masked = [[2, 2, -1], [0, 3, 0], [1, 0, -2]], [[-np.inf, 1, 2], [np.inf, 1, 2]]
    return [np.array([*constant, *ties, *masked, [tiny, 2 * tiny, -tiny], [-800, 0.5, 800]])]


def finite_rows(tiny, huge):
    """For an operator whose rows share a gradient, which one NaN would hide."""
    return [np.array([[0, 0, 0], [1000.5] * 3, [2, 2, -1], [tiny, 0, -3]])]


def shaped(*shapes):
    def points(tiny, huge):
        values = [0, 1, 1, -2, tiny, 0.5, math.sqrt(huge), 0, 3]
        return [np.resize(np.roll(values, at), shape) for at, shape in enumerate(shapes)]

    return points


def with_vectors(count):
    return lambda *extremes: [np.vstack([*finite_rows(*extremes), [1000.1] * 3]), *[np.array([0, 1, -2.0])] * count]


def kernel(expression, names="x"):
    return hybrid.kernel(f"import numpy as np\ndef f({names}):\n    return {expression}\n")


def by_scipy(function, slope=None):
    """For a function that PyTorch lacks, or has to only ten digits."""

    class Twin(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return torch.tensor(function(x.numpy(force=True)), dtype=x.dtype)

        @staticmethod
        def backward(context, cotangent):
            return cotangent * slope(*context.saved_tensors)

    return Twin.apply


digamma = by_scipy(special.digamma, by_scipy(lambda x: special.polygamma(1, x)))
gamma = by_scipy(special.gamma, lambda x: gamma(x) * digamma(x))
log_gamma = by_scipy(lambda x: torch.lgamma(torch.tensor(x)).numpy(), digamma)
cube_root = by_scipy(special.cbrt, lambda x: cube_root(x) / (3 * x))


# Where docs/gradients.md promises another subgradient than PyTorch's, which shares a tie out.
def maximum(a, b):
    return torch.where(b > a, b, a)


def minimum(a, b):
    return torch.where(b < a, b, a)


def amax(x):
    return x.max(1).values


def amin(x):
    return x.min(1).values


def hypot(a, b):
    at_origin = (a == 0) & (b == 0)
    return torch.where(at_origin, 0, torch.hypot(torch.where(at_origin, 1, a), b))


def flat(function):
    """PyTorch has no derivative for it, and it is constant between its jumps."""
    return lambda *args: function(*(each.detach() for each in args))


def slope(function, x):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


def fast_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def atan2(a, b):
    """PyTorch's derivative squares its operands, which at the extremes overflows even float64."""
    size = torch.maximum(a.abs(), b.abs()).detach()
    size = torch.where((size > 0) & size.isfinite(), size, 1)
    return torch.atan2(a / size, b / size)


def power(base, exponent):
    """PyTorch's own loses the mixed second derivative, `1 / base`, at an exponent of 0."""
    is_lost = (exponent == 0) & (base > 0) & base.isfinite()
    by_logarithm = (torch.where(is_lost, exponent, 0) * torch.where(is_lost, base, 1).log()).exp()
    return torch.where(is_lost, by_logarithm, torch.where(is_lost, 1, base) ** exponent)


def selu(x):
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def elu(x, alpha=1.0):
    return functional.elu(x, alpha)


def hardsigmoid(x):
    """PyTorch's own has a slope of a float32 sixth, and no second derivative."""
    return functional.hardtanh(x, -3, 3) / 6 + 0.5


def softplus(x):
    return functional.softplus(x, threshold=40)


def layer_norm(x, gamma, beta, epsilon=0.01):
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    return (x - mean) / torch.sqrt(variance + epsilon) * gamma + beta, mean, variance


def layer_norm_grad(x, dy, variance, mean, gamma):
    scale = torch.rsqrt(variance + 1e-7)
    normal, pulled = (x - mean) * scale, dy * gamma
    dx = (pulled - pulled.mean(1, True) - normal * (pulled * normal).mean(1, True)) * scale
    return dx, (dy * normal).sum(0), dy.sum(0)


def updated(update):
    def function(x, value):
        update(y := x * 1, value)
        return y

    return function


def with_weights(cell, *names):
    def function(x, *weights):
        vars(cell).update(zip(names, weights, strict=True))
        return cell(x)

    return function


def blocks(x):
    return functional.pad(x, (0, 1, 0, 1)).reshape(2, 2, 2, 2).transpose(1, 2)


def matrix(x):
    return x.transpose(1, 2).flatten(2).flatten(0, 1)


_MATH = """abs sign neg square floor ceil trunc round sqrt rsqrt exp expm1 log log1p erf erfc sigmoid
sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh""".split()
_UNARY = {name: getattr(torch, name) for name in _MATH}
_BINARY = {name: getattr(torch, name) for name in ("add", "sub", "mul", "div")} | {"pow": power, "atan2": atan2}
_ACTIVATIONS = {name: getattr(functional, name) for name in "relu relu6 silu softsign mish hardswish gelu".split()}
_ACTIVATIONS |= {each.__name__: each for each in (fast_gelu, selu, elu, hardsigmoid, softplus)}
_ACTIVATIONS["leaky_relu"] = lambda x: functional.leaky_relu(x, 0.2)
_PICKED = np.array([2, 0, 2])

# The rows of the IR's table that can give a float.
IR_OPERATORS = _UNARY | _BINARY | {name: getattr(torch, name) for name in ("exp2", "log2", "log10")}
IR_OPERATORS["copysign"] = lambda a, b: a.abs() * torch.ones_like(b).copysign(b.detach())
IR_OPERATORS |= {"min": minimum, "lesser": minimum, "max": maximum, "greater": maximum, "hypot": hypot}
IR_OPERATORS |= {"floordiv": flat(torch.floor_divide), "mod": torch.remainder, "cube": lambda x: x**3}
IR_OPERATORS |= {"logaddexp": torch.logaddexp, "lgamma": log_gamma, "stop_gradient": flat(torch.clone)}
IR_OPERATORS |= {"cbrt": cube_root, "tgamma": gamma}
IR_OPERATORS["pow_half"] = lambda x: torch.where(x == -math.inf, math.inf, x.sqrt())


def _plain(points, **twins):
    return {name: Row(getattr(ops, name), theirs, points) for name, theirs in twins.items()}


# A name is that of the operator, and after a space what tells its rows apart.
OPS = {
    **_plain(cells, **_UNARY, **_ACTIVATIONS, reciprocal=torch.reciprocal, identity=torch.clone),
    **_plain(cells, zeros_like=torch.zeros_like, ones_like=torch.ones_like, stop_gradient=torch.detach),
    **_plain(
        pairs,
        **_BINARY,
        div_no_nan=lambda x, y: torch.where(y == 0, 0, x / torch.where(y == 0, 1, y)),
        floor_div=flat(torch.floor_divide),
        maximum=maximum,
        minimum=minimum,
        squared_difference=lambda x, y: (x - y) ** 2,
    ),
    **_plain(
        modest_pairs,
        floor_mod=torch.remainder,
        fmod=torch.fmod,
        sqrt_grad=lambda y, dy: dy / (2 * y),
        rsqrt_grad=lambda y, dy: -0.5 * dy * y * y * y,
        reciprocal_grad=lambda y, dy: -dy * y * y,
        tanh_grad=lambda y, dy: torch.ops.aten.tanh_backward(dy, y),
        sigmoid_grad=lambda y, dy: torch.ops.aten.sigmoid_backward(dy, y),
        relu_grad=lambda dy, y: torch.ops.aten.threshold_backward(dy, y, 0),
        abs_grad=lambda x, dy: dy * x.sign(),
        depend=lambda value, after: value,
    ),
    **{
        f"pow {n}": Row(lambda x, n=n: x**n, lambda x, n=n: x ** x.new_full(x.shape, n), cells)
        for n in (0, 1, 2, 3, 4, -0.5, -1, 2.5, 5)
    },
    "pow of a number": Row(lambda x: 2.0**x, lambda x: 2.0**x, cells),
    "gelu tanh": Row(ops.GeLU(), tanh_gelu, cells),
    "elu alpha": Row(lambda x: ops.elu(x, 0.5), lambda x: elu(x, 0.5), cells),
    "gelu_grad": Row(lambda x: ops.gelu_grad(2.0, x, 0.0), lambda x: 2 * slope(tanh_gelu, x.clamp(-1e9, 1e9)), cells),
    "fast_gelu_grad": Row(lambda x: ops.fast_gelu_grad(2.0, x), lambda x: 2 * slope(fast_gelu, x), cells),
    "clip": Row(lambda x: ops.clip(x, 0, 1), lambda x: x.clamp(0, 1), cells),
    "clip below": Row(lambda x: ops.clip(x, min=0), lambda x: x.clamp(min=0), cells),
    "clip above": Row(lambda x: ops.clip(x, max=0), lambda x: x.clamp(max=0), cells),
    "clip tensors": Row(lambda x, y: ops.clip(x, -1 - abs(y), y * y), lambda x, y: x.clamp(-1 - abs(y), y * y), pairs),
    "select": Row(lambda x, y: ops.select(x > 0, x, y), lambda x, y: torch.where(x > 0, x, y), pairs),
    "addn": Row(lambda *all_: ops.addn(all_), lambda x, y, z: x + y + z, triples),
    "cast": Row(lambda x: ops.cast(x, "float64"), torch.Tensor.double, cells),
    "reduce_sum": Row(lambda x: ops.sum(x, 1), lambda x: x.sum(1), rows),
    "reduce_mean": Row(lambda x: ops.mean(x, 1), lambda x: x.mean(1), rows),
    "reduce_prod": Row(lambda x: ops.prod(x, 1), lambda x: x[:, 0] * x[:, 1] * x[:, 2], rows),
    "reduce_max": Row(lambda x: ops.amax(x, 1), amax, rows),
    "reduce_min": Row(lambda x: ops.amin(x, 1), amin, rows),
    "ArgMaxWithValue": Row(lambda x: ops.ArgMaxWithValue(1)(x)[1], amax, rows),
    "ArgMinWithValue": Row(lambda x: ops.ArgMinWithValue(1)(x)[1], amin, rows),
    **_plain(rows, softmax=lambda x: x.softmax(1), log_softmax=lambda x: x.log_softmax(1)),
    "softmax columns": Row(lambda x: ops.softmax(x.T, 0), lambda x: x.T.softmax(0), rows),
    "LayerNorm": Row(ops.LayerNorm(epsilon=0.01), layer_norm, with_vectors(2)),
    **_plain(shaped((2, 3), (3, 2)), matmul=torch.matmul),
    **_plain(with_vectors(1), bias_add=torch.add),
    **_plain(shaped((2, 1, 3)), flatten=lambda x: x.flatten(1), squeeze=torch.squeeze),
    "reshape": Row(lambda x: ops.reshape(x, (3, -1)), lambda x: x.reshape(3, -1), rows),
    "expand_dims": Row(lambda x: ops.expand_dims(x, 1), lambda x: x[:, None], rows),
    "transpose": Row(ops.transpose, torch.t, rows),
    "swapaxes": Row(lambda x: ops.swapaxes(x, 0, 1), torch.t, rows),
    "broadcast_to": Row(lambda x: ops.broadcast_to(x, (2, -1)), lambda x: x.expand(2, -1), cells),
    "tile": Row(lambda x: ops.tile(x, 2), lambda x: x.tile(2), cells),
    "concat": Row(lambda x: ops.concat([x, x]), lambda x: torch.cat([x, x]), cells),
    "stack": Row(lambda x: ops.stack([x, x]), lambda x: torch.stack([x, x]), cells),
    "Split": Row(ops.Split(1, 3), lambda x: x.split(1, 1), rows),
    "gather": Row(lambda x: ops.gather(x, _PICKED, 1), lambda x: x[:, _PICKED], rows),
    "slice": Row(lambda x: ops.slice(x, (0, 1), (-1, 2)), lambda x: x[:, 1:], rows),
    "strided_slice": Row(lambda x: ops.strided_slice(x, 0, 19, 2), lambda x: x[::2], cells),
    "getitem": Row(lambda x: x[:, _PICKED], lambda x: x[:, _PICKED], rows),
    "setitem": Row(*[updated(lambda x, value: x.__setitem__(1, value))] * 2, with_vectors(1)),
    "assign": Row(updated(ops.assign), updated(torch.Tensor.copy_), with_vectors(1)),
    "assign_add": Row(updated(ops.assign_add), torch.add, with_vectors(1)),
    "assign_sub": Row(updated(ops.assign_sub), torch.sub, with_vectors(1)),
    "full": Row(lambda x: ops.full((2,), x), lambda x: x.expand(2), shaped(())),
    "Fill": Row(lambda x: ops.Fill()(x.dtype, (2,), x), lambda x: x.expand(2), shaped(())),
    "one_hot": Row(
        lambda on, off: ops.one_hot(_PICKED, 3, on, off),
        lambda on, off: torch.where(functional.one_hot(torch.tensor(_PICKED)) > 0, on, off),
        shaped((), ()),
    ),
    "MaximumGrad": Row(ops.MaximumGrad(), lambda x, y, d: (d * (x >= y), d * (x < y)), triples),
    "MinimumGrad": Row(ops.MinimumGrad(), lambda x, y, d: (d * (x <= y), d * (x > y)), triples),
    "BiasAddGrad": Row(ops.BiasAddGrad(), lambda x: x.sum(0), finite_rows),
    "DropoutGrad": Row(lambda x: ops.DropoutGrad(0.25)(x, x >= 0), lambda x: x * (x >= 0) * 4, cells),
    "LogSoftmaxGrad": Row(
        lambda x: ops.LogSoftmaxGrad()(-abs(x), x), lambda x: x - (-abs(x)).exp() * x.sum(1, True), finite_rows
    ),
    "LayerNormGrad": Row(
        ops.LayerNormGrad(),
        layer_norm_grad,
        lambda *_: map(np.array, ([[1.0, 1, 1]], [[0, 1, -2.0]], [[0.25]], [[1.0]], [0, 2, 1.0])),
    ),
}
# These give no float that depends on a float, or are not operators of tensors.
WITHOUT_GRADIENTS = """equal not_equal less less_equal greater greater_equal isnan isinf isfinite logical_and logical_or
logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert reduce_all reduce_any argmax argmin zeros ones shape
Rank Size DType EqualCount FloatStatus""".split()

_LAYERS = {"ReLU": "relu", "ReLU6": "relu6", "SiLU": "silu", "FastGelu": "fast_gelu", "ELU": "elu"}
_LAYERS |= {"HSigmoid": "hardsigmoid", "HSwish": "hardswish", "LeakyReLU": "leaky_relu", "GELU": "gelu tanh"}
_LAYERS |= {"Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax", "LogSoftmax": "log_softmax"}
_LAYERS |= {"Flatten": "flatten", "Identity": "identity"}
LAYERS = {name: Row(getattr(nn, name)(), OPS[same].theirs, OPS[same].points) for name, same in _LAYERS.items()}
LAYERS["Dense"] = Row(with_weights(nn.Dense(3, 2), "weight", "bias"), functional.linear, shaped((2, 3), (2, 3), 2))
LAYERS["LayerNorm"] = Row(
    with_weights(nn.LayerNorm((3,), epsilon=0.01), "gamma", "beta"), lambda *args: layer_norm(*args)[0], with_vectors(2)
)

LIBRARY = {
    "gather": Row(lambda x: library.gather(x, _PICKED, 1), lambda x: x[:, _PICKED], rows),
    "to_fractal": Row(lambda x: library.to_fractal(x, block=2), blocks, shaped((3, 3))),
    "from_fractal": Row(
        lambda x: library.from_fractal(x, shape=(3, 3)), lambda x: matrix(x)[:3, :3], shaped((2, 2, 2, 2))
    ),
    "fractal_matmul": Row(
        lambda x, y, b: library.fractal_matmul(x, y, b, right_format="zZ", out_format="zZ"),
        lambda x, y, b: (matrix(x) @ matrix(y) + b)[None, None],
        shaped((1, 2, 2, 2), (2, 1, 2, 2), 2),
    ),
}

# NumPy's functions, as a kernel calls them.
NUMPY = {
    "sum": Row(kernel("np.sum(x, 1)"), lambda x: x.sum(1), rows),
    "prod": Row(kernel("np.prod(x, 1)"), OPS["reduce_prod"].theirs, rows),
    "mean": Row(kernel("np.mean(x, 1)"), lambda x: x.mean(1), rows),
    "var": Row(kernel("np.var(x, 1)"), lambda x: x.var(1, correction=0), finite_rows),
    "std": Row(kernel("np.std(x, 1, ddof=1)"), lambda x: x.std(1), finite_rows),
    "max": Row(kernel("np.max(x, 1)"), amax, rows),
    "min": Row(kernel("np.min(x, 1)"), amin, rows),
    "norm": Row(kernel("np.linalg.norm(x, axis=1)"), lambda x: x.norm(dim=1), finite_rows),
    "clip": Row(kernel("np.clip(x, 0, 1)"), lambda x: x.clamp(0, 1), cells),
    "clip below": Row(kernel("x.clip(0)"), lambda x: x.clamp(min=0), cells),
    "clip above": Row(kernel("x.clip(max=0)"), lambda x: x.clamp(max=0), cells),
    "where": Row(kernel("np.where(x > 0, x, y)", "x, y"), OPS["select"].theirs, pairs),
    "logaddexp": Row(kernel("np.logaddexp(x, y)", "x, y"), torch.logaddexp, pairs),
    "matmul": Row(kernel("np.matmul(x, y)", "x, y"), torch.matmul, shaped((2, 3), (3, 2))),
    "dot": Row(kernel("np.dot(x, y)", "x, y"), torch.dot, shaped(9, 9)),
    "outer": Row(kernel("np.outer(x, y)", "x, y"), torch.outer, shaped(3, 4)),
    "diag": Row(kernel("np.diag(x)"), torch.diag, shaped(3)),
    "copy": Row(kernel("np.copy(x)"), torch.clone, cells),
    "array": Row(kernel("np.array(x)"), torch.clone, cells),
    "full": Row(kernel("np.full(2, x[1])"), lambda x: x[1].expand(2), shaped(2)),
    "full_like": Row(kernel("np.full_like(x, x[1])"), lambda x: x[1].expand(2), shaped(2)),
    "astype": Row(kernel("np.astype(x, 'float64')"), torch.Tensor.double, cells),
    "fabs": Row(kernel("np.fabs(x)"), torch.abs, cells),
    "reciprocal": Row(kernel("np.reciprocal(x)"), torch.reciprocal, cells),
    "fmod": Row(kernel("np.fmod(x, y)", "x, y"), torch.fmod, modest_pairs),
    "divmod": Row(kernel("np.divmod(x, y)[1]", "x, y"), torch.remainder, modest_pairs),
    "reduce": Row(hybrid.kernel(lambda x, total=np.add.reduce: total(x)), lambda x: x.sum(0), finite_rows),
    "copyto": Row(updated(kernel("np.copyto(x, y)", "x, y")), updated(torch.Tensor.copy_), with_vectors(1)),
    "take": Row(kernel("np.take(x, [2, 0, 2], 1)"), lambda x: x[:, [2, 0, 2]], rows),
    "reshape": Row(kernel("np.reshape(x, (3, -1))"), lambda x: x.reshape(3, -1), rows),
    "ravel": Row(kernel("np.ravel(x.T)"), lambda x: x.T.ravel(), rows),
    "transpose": Row(kernel("np.transpose(x)"), torch.t, rows),
    "swapaxes": Row(kernel("np.swapaxes(x, 0, 1)"), torch.t, rows),
    "moveaxis": Row(kernel("np.moveaxis(x, 0, 1)"), torch.t, rows),
    "expand_dims": Row(kernel("np.expand_dims(x, 1)"), lambda x: x[:, None], rows),
    "squeeze": Row(kernel("np.squeeze(x)"), torch.squeeze, shaped((2, 1, 3))),
    "broadcast_to": Row(kernel("np.broadcast_to(x, (2, 3))"), lambda x: x.expand(2, 3), shaped(3)),
    "tile": Row(kernel("np.tile(x, 2)"), lambda x: x.tile(2), cells),
    "concatenate": Row(kernel("np.concatenate([x, x])"), lambda x: torch.cat([x, x]), cells),
    "stack": Row(kernel("np.stack([x, x], 1)"), lambda x: torch.stack([x, x], 1), cells),
}
