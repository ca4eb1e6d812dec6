"""Random tensor expressions at awkward sizes, each with its answer in plain Python, and random schedules for them.

The values are integers, so every order of evaluation gives the same answer.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np

import hybrid
from hybrid import te
from hybrid.frontends.tir.functor import substitute
from hybrid.frontends.tir.simplify import simplify

_SIZES = (1, 2, 3, 5, 7, 8, 11, 13, 17)
_MODULUS = 1009


@dataclass(eq=False)
class Value:
    tensor: object
    array: np.ndarray


class Pipeline:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.sizes = {}  # the value of each symbolic extent
        self.symbolic = rng.random() < 0.3
        self.inputs, self.values = [], []
        self._input([self._extent() for _ in range(rng.choice((1, 2, 2, 2, 3)))])
        kinds = (self._map, self._stencil, self._shifted, self._reduction, self._product, self._permuted, self._gather)
        kinds += (self._map, self._stencil, self._argmax, self._scan, self._resampled, self._loops, self._normalised)
        for _ in range(rng.randint(1, 4)):
            rng.choice(kinds)(self.values[-1] if rng.random() < 0.8 else rng.choice(self.values))
        self.outputs = [self.values[-1]]
        if len(self.values) > 3 and rng.random() < 0.15 and self.values[-2] not in self.inputs:
            self.outputs.insert(0, self.values[-2])

    def _extent(self):
        size = self.rng.choice(_SIZES)
        if not self.symbolic or self.rng.random() < 0.3:
            return size
        var = te.size_var(f"n{len(self.sizes)}")
        self.sizes[var] = size
        return var

    def _input(self, shape):
        concrete = [self.size(extent) for extent in shape]
        array = np.random.default_rng(self.rng.randrange(2**32)).integers(-9, 10, concrete)
        self.inputs.append(value := Value(te.placeholder(shape, "int64", f"x{len(self.inputs)}"), array))
        self.values.insert(0, value)
        return value

    def size(self, extent):
        return int(simplify(substitute(hybrid.tir.convert(extent), self.sizes)))

    def _add(self, shape, symbolic, plain):
        tensor = te.compute(shape, symbolic, name=f"t{len(self.values)}")
        array = np.zeros([self.size(extent) for extent in shape], "int64")
        for at in np.ndindex(array.shape):
            array[at] = plain(*at)
        self.values.append(Value(tensor, array))

    def _both(self, shape, formula, *operands):
        """For a formula that means the same on tensors and on arrays."""
        self._add(
            shape,
            lambda *at: formula(*(each.tensor for each in operands), at),
            lambda *at: formula(*(each.array for each in operands), at),
        )

    def _map(self, x):
        alike = [v for v in self.values if v.tensor.ndim == x.tensor.ndim and v.tensor.shape == x.tensor.shape]
        other, scale = self.rng.choice(alike), self.rng.randint(2, 5)
        self._both(x.tensor.shape, lambda a, b, at: (a[at] * scale - b[at] + sum(at)) % _MODULUS, x, other)

    def _axis(self, x):
        return self.rng.randrange(x.array.ndim) if x.array.ndim else None

    def _stencil(self, x):
        if (axis := self._axis(x)) is None:
            return self._map(x)
        n, size, clamps = x.tensor.shape[axis], x.array.shape[axis], self.rng.random() < 0.5
        taps = self.rng.sample(range(-2, 3), self.rng.randint(1, 3))

        def symbolic(*at):
            def tap(i):
                if clamps:
                    return x.tensor[_with(at, axis, te.max(0, te.min(i, n - 1)))]
                return te.if_then_else(te.all(i >= 0, i < n), x.tensor[_with(at, axis, i)], 1)

            return sum(tap(at[axis] + d) * (d + 3) for d in taps)

        def plain(*at):
            def tap(i):
                return x.array[_with(at, axis, max(0, min(i, size - 1)))] if clamps or 0 <= i < size else 1

            return sum(tap(at[axis] + d) * (d + 3) for d in taps)

        self._add(x.tensor.shape, symbolic, plain)

    def _shifted(self, x):
        axis = self._axis(x)
        if axis is None or x.array.shape[axis] < 3:
            return self._map(x)
        shape = _with(x.tensor.shape, axis, x.tensor.shape[axis] - 2)
        self._both(shape, lambda a, at: a[_with(at, axis, at[axis] + 2)] - 2 * a[at], x)

    def _resampled(self, x):
        if (axis := self._axis(x)) is None:
            return self._map(x)
        n, size = x.tensor.shape[axis], x.array.shape[axis]
        length, index = self.rng.choice(
            [
                (2 * n, lambda i, n: i // 2),
                ((n + 1) // 2, lambda i, n: 2 * i),
                (n, lambda i, n: n - 1 - i),
                (n + 3, lambda i, n: i % n),
            ]
        )
        self._add(
            _with(x.tensor.shape, axis, length),
            lambda *at: x.tensor[_with(at, axis, index(at[axis], n))],
            lambda *at: x.array[_with(at, axis, index(at[axis], size))],
        )

    def _permuted(self, x):
        order = self.rng.sample(range(x.array.ndim), x.array.ndim)
        shape = [x.tensor.shape[axis] for axis in order]
        self._both(shape, lambda a, at: a[tuple(at[order.index(axis)] for axis in range(len(order)))] + 1, x)

    def _gather(self, x):
        if (axis := self._axis(x)) is None:
            return self._map(x)
        rows, n, size = self._input([self._extent()]), x.tensor.shape[axis], x.array.shape[axis]
        self._add(
            _with(x.tensor.shape, axis, rows.tensor.shape[0]),
            lambda *at: x.tensor[_with(at, axis, rows.tensor[at[axis]] % n)],
            lambda *at: x.array[_with(at, axis, rows.array[at[axis]] % size)],
        )

    def _reduction(self, x):
        if not x.array.ndim:
            return self._map(x)
        count = self.rng.randint(1, min(2, x.array.ndim))
        axes = [
            te.reduce_axis((0, n), f"r{len(self.values)}{number}") for number, n in enumerate(x.tensor.shape[-count:])
        ]
        reducer, plain = self.rng.choice([(te.sum, sum), (te.sum, sum), (te.max, max)])
        skips, first = self.rng.random() < 0.3, self.rng.randint(-3, 3)
        terms = [k for k in np.ndindex(x.array.shape[-count:]) if not skips or k[0] % 3 != 1]
        self._add(
            x.tensor.shape[:-count],
            lambda *at: reducer(x.tensor[(*at, *axes)], axes, axes[0] % 3 != 1 if skips else None, first),
            lambda *at: plain([first, *(x.array[at + k] for k in terms)]),
        )

    def _product(self, x):
        if x.array.ndim != 2:
            return self._reduction(x)
        w = self._input([x.tensor.shape[1], self._extent()])
        k = te.reduce_axis((0, x.tensor.shape[1]), f"k{len(self.values)}")
        self._add(
            (x.tensor.shape[0], w.tensor.shape[1]),
            lambda i, j: te.sum(x.tensor[i, k] * w.tensor[k, j], axis=k),
            lambda i, j: x.array[i] @ w.array[:, j],
        )

    def _normalised(self, x):
        """A reduction inside a larger expression."""
        if not x.array.ndim:
            return self._map(x)
        k = te.reduce_axis((0, x.tensor.shape[-1]), f"k{len(self.values)}")
        self._add(
            x.tensor.shape,
            lambda *at: x.tensor[at] - te.max(x.tensor[(*at[:-1], k)], axis=k),
            lambda *at: x.array[at] - x.array[at[:-1]].max(),
        )

    def _argmax(self, x):
        """Ties go to the later position, so the reducer is commutative."""
        if not x.array.ndim:
            return self._map(x)

        def better(a, b):
            keeps = te.any(a[1] > b[1], te.all(a[1] == b[1], a[0] > b[0]))
            return tuple(hybrid.tir.Select(keeps, mine, other) for mine, other in zip(a, b, strict=True))

        argmax = te.comm_reducer(better, lambda position, score: (te.const(-1, position), te.min_value(score)))
        k = te.reduce_axis((0, x.tensor.shape[-1]), f"k{len(self.values)}")
        name = f"t{len(self.values)}"
        pair = te.compute(x.tensor.shape[:-1], lambda *at: argmax((k.astype("int64"), x.tensor[(*at, k)]), k), name)
        last = x.array.shape[-1] - 1 - x.array[..., ::-1].argmax(-1)
        where, best = Value(pair[0], np.asarray(last)), Value(pair[1], np.asarray(x.array.max(-1)))
        self.values.append(where)
        self._both(pair[0].shape, lambda a, b, at: a[at] * 7 + b[at], where, best)

    def _scan(self, x):
        if not x.array.ndim:
            return self._map(x)
        shape, name = x.tensor.shape, f"t{len(self.values)}"
        state = te.placeholder(shape, "int64", f"{name}_state")
        first = te.compute((1, *shape[1:]), lambda *at: x.tensor[at], f"{name}_init")
        cell = te.compute(shape, lambda t, *at: state[(t - 1, *at)] * 3, f"{name}_cell")
        update = te.compute(shape, lambda *at: (cell[at] + x.tensor[at]) % _MODULUS, f"{name}_update")
        rows = itertools.accumulate(x.array, lambda before, row: (before * 3 + row) % _MODULUS)
        self.values.append(Value(te.scan(first, update, state, name=name), np.array(list(rows))))

    def _loops(self, x):
        """A hybrid function whose outer loop carries a dependence."""
        if x.array.ndim != 2:
            return self._stencil(x)
        self.values.append(Value(_diagonal_sums(x.tensor), _diagonal_sums.interpret(x.array)))

    @property
    def arguments(self):
        return [value.tensor for value in self.inputs + self.outputs]

    def schedule(self):
        """Steps that are refused at once are skipped. Gives the schedule, and a note of each step that it took."""
        rng, s, notes = self.rng, te.create_schedule([value.tensor.op for value in self.outputs]), []
        for make in [_cache_read, _cache_write, _rfactor] + [_split, _split, _tile, _fuse, _reorder, _reorder] * 2:
            self._take(make, s, notes, 0.3)
        for make in (_inline, _attach, _attach, _attach, _split, _mark, _mark, _mark, _mark):
            self._take(make, s, notes, 0.6)
        return s, notes

    def _take(self, make, s, notes, chance):
        stages = [stage for stage in s.stages if not isinstance(stage.op, te.PlaceholderOp)]
        if self.rng.random() < chance:
            stage = self.rng.choice(stages)
            try:
                if (note := make(self.rng, s, stage)) is not None:
                    notes.append(f"{make.__name__[1:]} {stage.op.name} {note}")
            except hybrid.ScheduleError:
                pass


@hybrid.kernel
def _diagonal_sums(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] + (y[i - 1, j + 1] if i > 0 and j + 1 < x.shape[1] else 0)
    return y


def _with(items, axis, item):
    return (*items[:axis], item, *items[axis + 1 :])


def _names(*axes):
    return " ".join(axis.var.name for axis in axes)


def _readers(s, stage):
    return [other for other in s.stages if stage in s.producers(other)]


def _split(rng, s, stage):
    if stage.leaf_iter_vars:
        axis, amount = rng.choice(stage.leaf_iter_vars), {rng.choice(("factor", "factor", "nparts")): rng.randint(1, 8)}
        stage.split(axis, **amount)
        return f"{_names(axis)} {amount}"


def _tile(rng, s, stage):
    if len(stage.leaf_iter_vars) > 1:
        axes, factors = rng.sample(stage.leaf_iter_vars, 2), (rng.randint(2, 4), rng.choice((3, 4, 8)))
        stage.tile(*axes, *factors)
        return f"{_names(*axes)} {factors}"


def _fuse(rng, s, stage):
    start = rng.randrange(len(stage.leaf_iter_vars) or 1)
    axes = stage.leaf_iter_vars[start : start + rng.choice((2, 2, 2, 3, 0))]
    stage.fuse(*axes)
    return _names(*axes)


def _reorder(rng, s, stage):
    axes = rng.sample(stage.leaf_iter_vars, rng.randint(0, len(stage.leaf_iter_vars)))
    stage.reorder(*axes)
    return _names(*axes)


def _mark(rng, s, stage):
    if leaves := stage.leaf_iter_vars:
        how = rng.choice(("parallel", "vectorize", "vectorize", "unroll", "bind"))
        axis = rng.choice(leaves) if rng.random() < 0.4 else leaves[0 if how in ("parallel", "bind") else -1]
        getattr(stage, how)(axis, *([te.thread_axis(rng.choice(("blockIdx.x", "threadIdx.x")))] * (how == "bind")))
        return f"{how} {_names(axis)}"


def _inline(rng, s, stage):
    if not stage.is_output and isinstance(stage.op, te.ComputeOp) and not stage.op.reduce_axis:
        stage.compute_inline()
        return ""


def _attach(rng, s, stage):
    readers = _readers(s, stage)
    if not readers:
        return None
    parent = rng.choice(readers)
    while parent.attach_type == 2 or (rng.random() < 0.2 and _readers(s, parent)):
        parent = rng.choice(_readers(s, parent))
    if parent.leaf_iter_vars:
        stage.compute_at(parent, axis := rng.choice(parent.leaf_iter_vars))
        return f"{parent.op.name} {_names(axis)}"


def _cache_read(rng, s, stage):
    if stage.op.input_tensors:
        s.cache_read(tensor := rng.choice(stage.op.input_tensors), rng.choice(("local", "shared")), [stage.op])
        return tensor.name


def _cache_write(rng, s, stage):
    note = _split(rng, s, stage) if rng.random() < 0.3 else ""
    s.cache_write(stage.op.output(0), "local")
    return note or ""


def _rfactor(rng, s, stage):
    if reducing := [axis for axis in stage.leaf_iter_vars if axis.iter_type == axis.CommReduce]:
        axis = rng.choice(reducing)
        if rng.random() < 0.7:
            axis = rng.choice(stage.split(axis, rng.randint(2, 5)))
        s.rfactor(stage.op.output(0), axis, rng.choice((0, -1)))
        return _names(axis)
