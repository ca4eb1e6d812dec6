"""Guards: a trace is never replayed when it is stale, and ordinary code is still replayed."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import Tensor
from tests.support.graph_kernels import bump, scaled

X = np.float32([1, 2, 3])
FACTOR = 2.0


class Slotted:
    __slots__ = ("factor",)


def test_whatever_python_read_is_watched(monkeypatch):
    number, items, table, array, tensor = 1.0, [1.0], {"k": [1.0]}, np.ones(2), Tensor([1.0])
    settings, slotted = SimpleNamespace(layer0=1.0), Slotted()
    slotted.factor = 1.0

    def helper():
        return FACTOR * items[-1] * table["k"][0] * getattr(settings, f"layer{0}") * slotted.factor

    def function(x):
        return scaled(x, number * helper() * float(array.sum()) * tensor.item())

    def rebind():
        nonlocal number
        number = 3.0

    traced = hybrid.jit(function)
    traced(X)
    with hybrid.profile() as seen:
        for change in [
            rebind,
            lambda: monkeypatch.setitem(globals(), "FACTOR", 5.0),
            lambda: items.append(2.0),
            lambda: table["k"].insert(0, 0.5),
            lambda: setattr(settings, "layer0", 7.0),
            lambda: setattr(slotted, "factor", 0.25),
            lambda: array.fill(4),
            lambda: tensor.asnumpy().fill(-1),
        ]:
            before = traced(X)
            change()
            assert_array_equal(traced(X), function(X))
            assert traced(X)[0] != before[0]
    assert seen.compiles == 0


def test_another_librarys_captured_array_is_watched():
    weight = pytest.importorskip("torch").ones(3)
    traced = hybrid.jit(lambda x: x * (weight * 2))
    for change in (lambda: None, lambda: weight.fill_(5), lambda: setattr(weight, "data", weight + 1)):
        change()
        assert_array_equal(traced(X), X * 2 * weight.numpy())


def test_a_function_that_changes_what_it_reads_is_traced_again():
    model, table, log, array, count = SimpleNamespace(step=0), {"n": 0}, [], np.zeros(1, "float32"), 0
    numbers = itertools.count(1)

    def by_attribute(x):
        model.step += 1
        return x * model.step

    def by_item(x):
        table["n"] += 1
        return x * table["n"]

    def by_cell(x):
        nonlocal count
        count += 1
        return x * count

    def by_contents(x):
        array[0] += 1
        return x * array

    others = (lambda x: log.append(0) or x * len(log), lambda x: x * next(numbers))
    for traced in map(hybrid.jit, (by_attribute, by_item, by_cell, by_contents, *others)):
        with hybrid.profile() as seen:
            assert_array_equal([traced(X) for _ in range(6)], np.outer(range(1, 7), X))
        assert seen.compiles <= 3


def test_counts_that_nothing_reads_leave_one_trace():
    model, table, count = SimpleNamespace(calls=0, log=[]), {"n": 0}, 0
    custom = hybrid.ops.Custom(bump)

    @hybrid.jit
    def counted(x):
        nonlocal count
        count += 1
        model.calls += 1
        table["n"] += 1
        model.log.append(x.shape)
        return custom(x)

    for _ in range(3):
        assert_array_equal(counted(X), X + 1)
    assert (count, model.calls, table["n"], len(model.log)) == (1, 1, 1, 1)


def test_a_trace_that_changes_a_setting_ends_the_others():
    model = SimpleNamespace(scale=1.0)

    @hybrid.jit
    def apply(x, sets):
        if sets:
            model.scale = 5.0
        return x * model.scale

    assert [apply(X, sets)[0] for sets in (False, True, False)] == [1, 5, 5]


def test_random_numbers_are_drawn_again():
    rng = np.random.default_rng(0)
    for draw in (lambda: rng.random(), lambda: np.random.rand()):
        traced = hybrid.jit(lambda x, draw=draw: scaled(x, draw()))
        assert traced(X)[0] != traced(X)[0]
