"""Mixed dtypes, `math` calls and long sums give what the undecorated function gives under NumPy, or raise.

HYBRID_FUZZ_CASES sets how many cases each test tries, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
"""

import math
import os
import random

import numpy as np
import pytest

import hybrid
from hybrid.driver.pipeline import prepared
from hybrid.frontends.script.arithmetic import Arithmetic
from hybrid.ir.interpreter import interpret
from tests.fuzz.number_generator import draw
from tests.support.agreement import function_text, translation_of
from tests.support.undecorated import Undefined, undecorated

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
# Where the language raises although Python goes on.
REFUSALS = ("outgrows 64 bits", "that starts from a Python int", "not fit in int64", "too large for int64")
REFUSALS += ("integer division or modulo by zero", "cannot be returned exactly", "Return a float")


def seeds(usual):
    return pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", usual))))


def on_the_interpreter(kernel, sample):
    translation = translation_of(kernel, *sample)
    program = prepared(translation.program)

    def run(*args):
        scalars = {var.name: args[at] for var, at in zip(program.scalars, translation.scalar_positions, strict=True)}
        outputs = interpret(program, list(args[:3]), scalars)
        return [outputs[result.index] for result in translation.returns]

    return run


def assert_same_number(found, wanted, context):
    """A Python float that is returned where other paths return float32 is rounded to that."""
    if isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(found, wanted, context, strict=True)
        return
    found = np.asarray(found)
    with np.errstate(over="ignore"):
        is_rounded = type(wanted) is float and found.dtype.kind == "f"
        wanted = found.dtype.type(wanted).item() if is_rounded else np.asarray(wanted).item()
    assert found.item() == wanted or (wanted != wanted and np.isnan(found)), f"{found!r} for {wanted!r} in {context}"


def compare(run, case, args):
    """Gives whether both gave an answer."""
    context = f"\n{case.source}strict={case.strict} with {args}"
    try:
        wanted = undecorated(case.source)(*args)
    except (Undefined, ZeroDivisionError, TypeError):
        return False
    except (OverflowError, ValueError) as error:
        if "out of bounds" not in str(error) and "convert float" not in str(error):
            return False  # floats follow IEEE 754 where Python's raise
        wanted = error
    try:
        found = run(*args)
    except (OverflowError, ZeroDivisionError) as error:
        is_refusal = any(words in str(error) for words in REFUSALS)
        assert is_refusal or isinstance(wanted, Exception), f"{error!r} in {context}"
        return False
    if isinstance(wanted, Exception):
        assert case.may_sum, f"{found} in place of {wanted!r} in {context}"
        return False
    for pair in zip(found, wanted, strict=True):
        assert_same_number(*pair, context)
    return True


@seeds(150)
def test_scalar_code_gives_numpys_answer(seed, monkeypatch):
    """Every tenth case is compiled too. A rule that only changes the rounding is left out, so bits can be compared."""
    monkeypatch.setattr(Arithmetic, "_is_fraction", lambda *_: False)
    case = draw(seed)
    kernel, calls = hybrid.kernel(case.source, strict=case.strict), [*case.calls(12)]
    try:
        runs = [on_the_interpreter(kernel, calls[0]), *([kernel] if seed % 10 == 0 else [])]
    except hybrid.CompileError as error:
        assert "needs integers" in str(error) or "on bools" in str(error), case.source
        return
    for run in runs:
        for args in calls:
            compare(run, case, args)


def test_most_scalar_cases_get_an_answer():
    def is_answered(case):
        kernel, calls = hybrid.kernel(case.source, strict=case.strict), [*case.calls(6)]
        try:
            run = on_the_interpreter(kernel, calls[0])
        except hybrid.CompileError:
            return False
        return any(compare(run, case, args) for args in calls)

    assert sum(is_answered(draw(seed)) for seed in range(30)) >= 20


# Each adds up `x`, of two axes, into `y`. The other operands are ones.
SUMS = {
    "x.sum()": ["return x.sum()", "t = 0.0 ;; for i, j in grid(x.shape): t += x[i, j] ;; return t"],
    "x.sum(0)": [
        "return x.sum(0)",
        "return x.mean(0) * len(x)",
        "return np.ones(len(x), x.dtype) @ x",
        "return (np.ones((7, len(x)), x.dtype) @ x)[3]",
        "y = np.zeros(x.shape[1], x.dtype) ;; for row in x: y += row ;; return y",
        "y = np.zeros(x.shape[1], x.dtype) ;; for i, j in grid(x.shape): ;; "
        "> if x[i, j] > 0: y[j] += x[i, j] ;; return y",
        "y = np.zeros((3, x.shape[1]), x.dtype) ;; for i in range(len(x)): y[int(x[i, 0] > 0)] += x[i] ;; return y[1]",
    ],
    "x.sum(1)": [
        "return x.sum(1)",
        "y = np.zeros(len(x), x.dtype) ;; for j, i in grid(x.shape[::-1]): y[i] += x[i, j] ;; return y",
        "y = np.zeros(len(x), x.dtype) ;; for i in range(len(x)): ;; > j = 0 ;; > while j < x.shape[1]: ;; "
        ">> y[i] += x[i, j] ;; >> j += 1 ;; return y",
        "y = np.zeros(len(x), x.dtype) ;; for i in range(len(x)): ;; > for v in x[i]: ;; >> if v < 0: break ;; "
        ">> y[i] += v ;; return y",
    ],
}


@seeds(12)
def test_long_sums_are_as_accurate_as_pairwise_ones(seed):
    """Equal terms are the worst case, as each addition rounds the same way. Every third has run-time sizes."""
    choices = random.Random(seed)
    meaning = choices.choice(list(SUMS))
    body, dtype = choices.choice(SUMS[meaning]), np.dtype(choices.choice(["float32", "float32", "float64"]))
    long, short = int(10 ** choices.uniform(2.5, 5.5)), choices.choice([1, 2, 3, 8, 21, 64])
    shape = (short, long) if meaning == "x.sum(1)" or (meaning == "x.sum()" and seed % 2) else (long, short)
    kernel, layout = hybrid.kernel(function_text(body)), choices.choice(["rows", "columns", "spaced"])
    for rows, columns in [(5, 6), (7, 9), (10, 11)] * (seed % 3 == 0) + [shape]:
        room = (rows, 2 * columns) if layout == "spaced" else (rows, columns)
        values = np.random.default_rng(seed).random(room) + 1 if seed % 4 == 0 else np.full(room, choices.random())
        x = np.asarray(values, dtype, "F" if layout == "columns" else "C")[:, :: room[1] // columns]
        terms = {"x.sum()": [x.ravel()], "x.sum(0)": x.T, "x.sum(1)": x}[meaning]
        exact = [math.fsum(each.tolist()) for each in terms]
        np.testing.assert_allclose(np.ravel(kernel(x)), exact, 48 * np.finfo(dtype).eps, err_msg=f"{body} {x.shape}")
