"""The rows as Halide algorithms, without schedules. Halide lists the axes from the innermost outwards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import halide as hl
from halide import Expr, Func, RDom

from benchmarks.tables.further_kernels import BINS, STEPS

i, j, c, n = map(hl.Var, "ijcn")

PIPELINES: dict[str, Callable[..., Func]] = {}


@dataclass(frozen=True)
class Input:
    parameter: hl.ImageParam
    extents: tuple[int, ...]

    def __getitem__(self, indices: object) -> Expr:
        return self.parameter[indices]


def _row(pipeline: Callable[..., Func]) -> Callable[..., Func]:
    PIPELINES[pipeline.__name__] = pipeline
    return pipeline


def _over(*extents: int) -> RDom:
    return RDom([(0, extent) for extent in extents])


def _func(axes: list[hl.Var], value: Expr) -> Func:
    f = Func()
    f[axes] = value
    return f


def _sum(axes: list[hl.Var], term: Expr) -> Func:
    """A stage of its own, which unlike `hl.sum` can be tiled."""
    f = _func(axes, hl.cast((term + 0).type(), 0))
    f[axes] += term
    return f


def _fold(axes: list[hl.Var], operator: Callable[[Expr, Expr], Expr], start: float, term: Expr) -> Func:
    f = _func(axes, hl.f32(start))
    f[axes] = operator(f[axes], term)
    return f


def _result(axes: list[hl.Var], f: Func) -> Func:
    """A last stage without updates, inside whose tiles a reduction can stay in registers."""
    return _func(axes, f[axes])


@_row
def matmul(a, b):
    k = _over(a.extents[0]).x
    return _result([j, i], _sum([j, i], a[k, i] * b[j, k]))


@_row
def matmul_f16(a, b):
    k, left, right = _over(a.extents[0]).x, _func([j, i], hl.f32(a[j, i])), _func([j, i], hl.f32(b[j, i]))
    return _func([j, i], hl.cast(hl.Float(16), _sum([j, i], left[k, i] * right[j, k])[j, i]))


@_row
def batched_matmul(a, b):
    k = _over(a.extents[0]).x
    return _result([j, i, n], _sum([j, i, n], a[k, i, n] * b[j, k, n]))


@_row
def conv2d(x, w, step=1):
    r = _over(3, 3, w.extents[2])
    return _result([j, i, c, n], _sum([j, i, c, n], x[step * j + r.x, step * i + r.y, r.z, n] * w[r.x, r.y, r.z, c]))


def _softmax(x: Func | Input, axes: list[hl.Var], along: hl.Var, extent: int) -> Expr:
    r, others = _over(extent).x, [axis for axis in axes if axis is not along]
    terms = [r if axis is along else axis for axis in axes]
    e = _func(axes, hl.exp(x[axes] - _fold(others, hl.max, -3e38, x[terms])[others]))
    return e[axes] * _func(others, 1 / _sum(others, e[terms])[others])[others]


@_row
def softmax(x):
    return _func([j, i], _softmax(x, [j, i], j, x.extents[0]))


@_row
def layernorm(x, gain, bias):
    r, count = _over(x.extents[0]).x, x.extents[0]
    mean = _func([i], _sum([i], x[r, i])[i] / count)
    scale = _func([i], 1 / hl.sqrt(_sum([i], (x[r, i] - mean[i]) ** 2)[i] / count + hl.f32(1e-5)))
    return _func([j, i], (x[j, i] - mean[i]) * scale[i] * gain[j] + bias[j])


@_row
def bias_gelu(x, bias, residual):
    v = x[j, i] + bias[j]
    # Halide's tanh is a scalar call, and its exp is not.
    gate = 1 + hl.exp(hl.f32(-2 * 0.7978845608) * (v + hl.f32(0.044715) * v * v * v))
    return _func([j, i], v / gate + residual[j, i])


@_row
def column_sum(x):
    return _result([j], _sum([j], x[j, _over(x.extents[1]).x]))


@_row
def transpose(x):
    return _func([j, i], x[i, j])


@_row
def stencil(x):
    return _func(
        [j, i], hl.f32(0.2) * (x[j + 1, i + 1] + x[j + 1, i] + x[j + 1, i + 2] + x[j, i + 1] + x[j + 2, i + 1])
    )


@_row
def blur(x):
    across = _func([j, i], (x[j, i] + x[j + 1, i] + x[j + 2, i]) / 3)
    return _func([j, i], (across[j, i] + across[j, i + 1] + across[j, i + 2]) / 3)


@_row
def gather(table, rows):
    return _func([j, i], table[j, hl.clamp(rows[i], 0, table.extents[1] - 1)])


@_row
def pairwise_l1(a, b):
    k, turned = _over(a.extents[0]).x, transpose(b)
    return _result([j, i], _sum([j, i], hl.abs(a[k, i] - turned[j, k])))


@_row
def min_plus(a, b):
    k = _over(a.extents[0]).x
    return _result([j, i], _fold([j, i], hl.min, 3e38, a[k, i] + b[j, k]))


@_row
def attention(q, k, v):
    d, r, keys = _over(q.extents[0]).x, _over(k.extents[1]).x, _func([j, i, n], k[i, j, n])
    scores = _func([j, i, n], _sum([j, i, n], q[d, i, n] * keys[j, d, n])[j, i, n] * 0.125)
    weight = _func([j, i, n], _softmax(scores, [j, i, n], j, k.extents[1]))
    return _result([j, i, n], _sum([j, i, n], weight[r, i, n] * v[j, r, n]))


@_row
def triangular_solve(lower, b):
    x, r = _func([j, i], b[j, i]), _over(lower.extents[0], lower.extents[0])
    r.where(r.x <= r.y)
    x[j, r.y] = hl.select(r.x < r.y, x[j, r.y] - lower[r.x, r.y] * x[j, r.x], x[j, r.y] / lower[r.y, r.y])
    return _result([j, i], x)


@_row
def cholesky(a):
    lower, r = _func([j, i], hl.select(j <= i, a[j, i], 0)), _over(*[a.extents[0]] * 3)
    r.where(r.x <= r.y)
    r.where(r.y <= r.z)
    rest = lower[r.y, r.z]
    last = hl.select(r.y == r.z, hl.sqrt(rest), rest / lower[r.y, r.y])
    lower[r.y, r.z] = hl.select(r.x < r.y, rest - lower[r.x, r.z] * lower[r.x, r.y], last)
    return _result([j, i], lower)


@_row
def syrk(a):
    k, turned = _over(a.extents[0]).x, transpose(a)
    return _func([j, i], hl.select(j <= i, _sum([j, i], a[k, i] * turned[j, k])[j, i], 0))


@_row
def matvec(a, x):
    k = _over(a.extents[0]).x
    return _result([i], _sum([i], a[k, i] * x[k]))


@_row
def conv_padded(x, w):
    padded = hl.BoundaryConditions.constant_exterior(x.parameter, 0, [(0, x.extents[0]), (0, x.extents[1])])
    return conv2d(_func([j, i, c, n], padded[j - 1, i - 1, c, n]), w)


@_row
def conv_strided(x, w):
    return conv2d(x, w, step=2)


@_row
def conv_depthwise(x, w):
    return _func([j, i, c, n], sum(x[j + s, i + r, c, n] * w[s, r, c] for r in range(3) for s in range(3)))


@_row
def conv_channels_last(x, w):
    r = _over(x.extents[0], 3, 3)
    return _result([c, j, i, n], _sum([c, j, i, n], x[r.x, j + r.y, i + r.z, n] * w[c, r.x, r.y, r.z]))


@_row
def max_pool(x):
    return _func([j, i, c, n], reduce(hl.max, (x[2 * j + s, 2 * i + r, c, n] for r in range(3) for s in range(3))))


@_row
def batch_norm(x):
    r, column, count = (
        _over(x.extents[1], x.extents[3]),
        _over(x.extents[0]).x,
        x.extents[0] * x.extents[1] * x.extents[3],
    )

    def average(term: Expr) -> Expr:
        """By columns first, which gives the sum an axis to vectorise."""
        return _func([c], _sum([c], _sum([j, c], term)[column, c])[c] / count)[c]

    mean = average(x[j, r.x, c, r.y])
    scale = _func([c], 1 / hl.sqrt(average((x[j, r.x, c, r.y] - mean) ** 2) + hl.f32(1e-5)))
    return _func([j, i, c, n], (x[j, i, c, n] - mean) * scale[c])


@_row
def column_softmax(x):
    return _func([j, i], _softmax(x, [j, i], i, x.extents[1]))


@_row
def gated_recurrence(gate, x):
    h, t = _func([j, i, n], x[j, i, n]), _over(x.extents[1] - 1).x + 1
    h[j, t, n] += gate[j, t, n] * h[j, t - 1, n]
    return _result([j, i, n], h)


@_row
def running_sum(x):
    y, t = _func([j, i], x[j, i]), _over(x.extents[0] - 1).x + 1
    y[t, i] += y[t - 1, i]
    return _result([j, i], y)


@_row
def nearest_centre(points, centres):
    d, r, turned = _over(points.extents[0]).x, _over(centres.extents[1]), transpose(points)
    distance = _sum([i, c], (turned[i, d] - centres[d, c]) ** 2)
    return _func([i], hl.argmin(r, distance[i, r.x])[0])


@_row
def n_body(position, mass):
    r, turned = _over(mass.extents[0]).x, transpose(position)
    apart = [position[axis, r] - turned[i, axis] for axis in range(3)]
    weight = mass[r] * (1 / hl.sqrt(sum(each * each for each in apart) + hl.f32(0.01))) ** 3
    pull = Func()
    pull[i] = (hl.f32(0),) * 3
    pull[i] = tuple(pull[i][axis] + weight * apart[axis] for axis in range(3))
    return _func([j, i], hl.mux(j, [pull[i][axis] for axis in range(3)]))


@_row
def histogram(bins):
    counts = _func([j], hl.i32(0))
    counts[hl.clamp(bins[_over(bins.extents[0]).x], 0, BINS - 1)] += 1
    return _result([j], counts)


@_row
def heat(x):
    inside = (j > 0) & (j < x.extents[0] - 1) & (i > 0) & (i < x.extents[1] - 1)
    left, right = hl.max(j - 1, 0), hl.min(j + 1, x.extents[0] - 1)
    up, down = hl.max(i - 1, 0), hl.min(i + 1, x.extents[1] - 1)
    for _ in range(STEPS):
        x = _func([j, i], hl.select(inside, 0.25 * (x[j, up] + x[j, down] + x[left, i] + x[right, i]), x[j, i]))
    return x


@_row
def int8_product(a, b):
    k = _over(a.extents[0]).x
    return _result([j, i], _sum([j, i], hl.i32(a[k, i]) * hl.i32(b[j, k])))
