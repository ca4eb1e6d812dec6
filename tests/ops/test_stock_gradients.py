"""The value and the first two derivatives of every stock operator are PyTorch's, at 0, at ties and at the extremes."""

import os

import numpy as np
import pytest

import hybrid
from hybrid import library, nn, ops
from hybrid.ir.operators import OPERATORS
from hybrid.ops.catalogue import STOCK
from hybrid.transforms.passes import pipeline
from tests.support.differences import applied
from tests.support.interpreting import interpreting

torch = pytest.importorskip("torch")
from tests.support import stock_operators as table  # noqa: E402

TABLES = {"ops": table.OPS, "nn": table.LAYERS, "library": table.LIBRARY, "np": table.NUMPY}
ROWS = {f"{module}.{name}": row for module, rows in TABLES.items() for name, row in rows.items()}
# The operators are made of the table's rows, so a quick run takes each in one dtype. A fuzzing run takes both.
IS_THOROUGH = "HYBRID_FUZZ_CASES" in os.environ
ORDERS = "value", "first derivative", "second derivative"


def several(results):
    return results if isinstance(results, tuple) else (results,)


def cotangents(arrays):
    """Exact in any dtype, and never zero."""
    return tuple(np.resize(np.roll([1, 0.5, 2, 0.75], at), tuple(each.shape)) for at, each in enumerate(arrays))


def by_hybrid(function, args):
    values = []

    def slopes_of(*args):
        results, pullback = hybrid.vjp(lambda *args: several(function(*args)), *args)
        values.extend(results)
        return pullback(cotangents(results))

    slopes, pullback = hybrid.vjp(slopes_of, *args)
    return values, slopes, pullback(cotangents(slopes))


def by_torch(function, args, dtype):
    args = [torch.tensor(each, dtype=dtype, requires_grad=True) for each in args]

    def pulled(results):
        seeded = [(y, torch.tensor(dy, dtype=y.dtype)) for y, dy in zip(results, cotangents(results), strict=True)]
        if not (seeded := [pair for pair in seeded if pair[0].requires_grad]):
            return [torch.zeros_like(each) for each in args]
        results, seeds = zip(*seeded, strict=True)
        return torch.autograd.grad(results, args, seeds, create_graph=True, materialize_grads=True)

    values = several(function(*args))
    slopes = pulled(values)
    return [[each.numpy(force=True) for each in order] for order in (values, slopes, pulled(slopes))]


def assert_agree(found, function, args):
    """An answer is right if PyTorch gives it in float64, or gives it in the same dtype and it is finite."""
    dtype = args[0].dtype
    exact, alike = (by_torch(function, args, kind) for kind in (torch.float64, getattr(torch, dtype.name)))
    tolerance, problems = 64 * np.finfo(dtype).eps, []
    for order, arrays in enumerate(zip(found, exact, alike, strict=True)):
        for number, (ours, wide, narrow) in enumerate(zip(*arrays, strict=True)):
            ours = np.asarray(ours)
            assert (ours.shape, ours.dtype) == (narrow.shape, narrow.dtype)
            with np.errstate(over="ignore"):
                right = [np.isclose(ours, each, tolerance, tolerance, True) for each in (wide.astype(dtype), narrow)]
            is_right = right[0] | (right[1] & np.isfinite(narrow)) | is_undefined(order, wide, narrow, alike)
            for at in map(tuple, np.argwhere(~is_right)):
                point = [each[at].item() for each in args if each.shape == ours.shape]
                problems.append(f"{ORDERS[order]} {number} at {point or at} is {ours[at]}, not {wide[at]}")
    assert not problems, "\n".join(problems)


def is_undefined(order, wide, narrow, orders):
    """Where PyTorch's own results show that there is no derivative, or none that the dtype can reach."""

    def anywhere(test, arrays):
        return np.any([test(each) for each in arrays if each.shape == wide.shape], axis=0)

    if order == 2:
        return anywhere(lambda each: ~np.isfinite(each), [narrow, *orders[1]]) | anywhere(np.isnan, orders[0])
    return order == 1 and np.isnan(wide) | anywhere(np.isnan, orders[0]) | (
        np.isinf(wide) & anywhere(np.isinf, orders[0])
    )


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    """Verifying each pass is a third of the time here, and the interpreter trusts nothing anyway."""
    monkeypatch.setattr(pipeline, "verify", lambda program: None)


def arguments(points, dtype):
    return [np.asarray(each, dtype) for each in points(*table.EXTREMES[dtype])]


@pytest.mark.parametrize("dtype", table.EXTREMES if IS_THOROUGH else ["float32"])
@pytest.mark.parametrize("name", ROWS)
def test_operators(name, dtype):
    row = ROWS[name]
    args = arguments(row.points, dtype)
    with interpreting():
        found = by_hybrid(row.ours, args)
    assert_agree(found, row.theirs, args)


@pytest.mark.parametrize("dtype", table.EXTREMES if IS_THOROUGH else ["float64"])
@pytest.mark.parametrize("name", [name for name, row in OPERATORS.items() if row.derivative])
def test_the_operator_table(name, dtype):
    args = arguments(
        table.cells if OPERATORS[name].arity == 1 else table.modest_pairs if name == "mod" else table.pairs, dtype
    )
    call = applied(name, *args, dtype=dtype)
    [seed] = (each.astype(dtype) for each in cotangents(args[:1]))
    reverse = call.backward({call.results[0]: seed}, reuse=False)
    second = reverse.gradients(*cotangents(args))[: len(args)]
    assert_agree((call.outputs(), reverse.outputs(), second), table.IR_OPERATORS[name], args)


def test_every_operator_has_a_row():
    def operators(rows):
        return {name.split()[0] for name in rows}

    def functions(names):
        return {getattr(getattr(ops, name), "function", getattr(ops, name)) for name in names}

    assert not functions(STOCK) - functions([*operators(table.OPS), *table.WITHOUT_GRADIENTS])
    assert set(nn.__all__) - operators(table.LAYERS) == {"Cell", "CellList", "SequentialCell"}
    assert set(library.__all__) - operators(table.LIBRARY) == {"BLOCK"}
