"""Every function of the array library against NumPy: in a kernel, as plain Python, on Tensors, and for its gradient.

The calls are the lines of the files in `rows`, whose form benchmarks/library_rows.py describes. HYBRID_FUZZ_CASES sets
how often each is tried; without it the slower checks take a sample of the rows. HYBRID_FUZZ_SEED changes the draws.
"""

import ast
import cmath
import copy
import os
import re
import warnings
import zlib
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from benchmarks.library_rows import Shapes, arguments, rows
from hybrid import Tensor
from hybrid.array import arithmetic
from hybrid.dispatch.trees import leaves_of
from hybrid.frontends.arrays.catalogue import DEFINITIONS, METHODS
from hybrid.frontends.script.intrinsics import OPERATOR_OF
from tests.support.interpreting import interpreting

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "1"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
STEP = 1e-6
ROWS = rows()

FLOATS = ["float64", "float32", "float32", "float16"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "uint32", "uint64"]
TOLERANCES = {"e": 2e-2, "f": 2e-5, "F": 2e-5, "d": 1e-11, "D": 1e-11}
ERRORS = (ArithmeticError, IndexError, TypeError, ValueError)


def dtypes_for(row):
    real = (
        FLOATS if "floats" in row.flags else INTEGERS if "integers" in row.flags else [*FLOATS * 2, *INTEGERS, "bool"]
    )
    return real + ["complex64", "complex128"] * ("complex" in row.flags)


def drawn_values(generator, has_specials, shape, dtype):
    kind = np.dtype(dtype).kind
    if kind == "c":
        real, imaginary = (drawn_values(generator, False, shape, "float64") for _ in range(2))
        return (real + 1j * imaginary).astype(dtype)
    if kind != "f":
        return generator.integers(-9 if kind == "i" else 0, 2 if kind == "b" else 10, shape).astype(dtype)
    values = generator.normal(0, 2, shape)
    values = np.where(generator.random(shape) < 0.3, np.round(values) + 0.0, values)  # so that some are equal
    specials = generator.choice([np.nan, np.nan, np.inf, -np.inf], shape)
    return np.where(generator.random(shape) < 0.2 * has_specials, specials, values).astype(dtype)


def smooth_values(generator, shape, dtype):
    return generator.uniform(0.1, 0.9, shape).astype(dtype)


def drawn_arguments(row, generator, is_smooth=False, growth=0):
    may_be_empty = not is_smooth and "filled" not in row.flags and generator.random() < 0.25
    choices = [0, 0, 1, 2, 3] if may_be_empty else [2, 3, 4] if is_smooth else [1, 2, 3, 4, 5]

    def extents(count):
        return tuple(int(extent + growth * (extent > 1)) for extent in generator.choice(choices, count))

    array = extents(generator.integers(1, 4))
    shapes = Shapes(array, *extents(2), extents(2), *extents(2))
    dtype, other = ("float64", "float64") if is_smooth else map(str, generator.choice(dtypes_for(row), 2))
    has_specials = "finite" not in row.flags and generator.random() < 0.4
    values = partial(smooth_values, generator) if is_smooth else partial(drawn_values, generator, has_specials)
    axis, k, n = map(int, generator.integers([-len(array), -3, 0], [len(array), 4, 5]))
    return arguments(row, shapes, dtype, values, generator, other=other, axis=axis, k=k, n=n)


def numpys(row, args):
    """What it returns and what it leaves in its arguments, or None if it raises."""
    args = copy.deepcopy(args)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), suppress(*ERRORS):
        return leaves_of((row.function()(*args), args))
    return None


def assert_agrees(row, run, args, wanted):
    if wanted is None:
        with pytest.raises((*ERRORS, hybrid.CompileError)):
            run(*args)
        return
    chars = [each.dtype.char for each in wanted if isinstance(each, np.ndarray | np.generic)]
    tolerance = 0 if "exact" in row.flags else max([TOLERANCES.get(char, 0) for char in chars], default=1e-11)
    with np.errstate(all="ignore"):
        found = leaves_of((run(*args), args))
    for number, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (number, ours.shape, ours.dtype) == (number, theirs.shape, theirs.dtype)
        if "random" in row.flags:
            continue
        if theirs.dtype.kind in "fc" and tolerance:
            assert_allclose(ours, theirs, tolerance, tolerance * 4, err_msg=f"in item {number}")
        else:
            assert_array_equal(ours, theirs, err_msg=f"in item {number}")


def kernel_for(row, wanted):
    """Only a strict kernel's expressions keep the dtype of 16-bit floats."""
    is_half = any(np.asarray(each).dtype == "float16" for each in wanted or ())
    return hybrid.kernel(row.source, strict=is_half)


def check_on_tensors(row, args, wanted, monkeypatch):
    def in_numpy(function, args, kwargs, fallback=arithmetic._in_numpy):
        assert wanted is None or "numpy" in row.flags or function in arithmetic._NEED_NO_VALUES, "it was left to NumPy"
        return fallback(function, args, kwargs)

    tensors = [Tensor(each.copy()) if isinstance(each, np.ndarray) else each for each in args]
    with monkeypatch.context() as patch, interpreting(), warnings.catch_warnings(action="ignore"):
        patch.setattr(arithmetic, "_in_numpy", in_numpy)
        assert_agrees(row, row.function(), tensors, wanted)
        if "view" in row.flags and wanted is not None:
            assert sharing(row.function()(*tensors), tensors) == sharing(row.function()(*args), args)


def sharing(results, args):
    return [[np.shares_memory(np.asarray(each), np.asarray(arg)) for arg in args] for each in leaves_of(results)]


def float_results(function, args, *floats):
    """What the function gives and leaves in its arguments, with other values for those that are float64."""
    given = iter(floats)
    args = [next(given).copy() if is_double(each) else copy.copy(each) for each in args]
    return tuple(each for each in leaves_of((function(*args), args)) if is_double(each) or type(each) is float)


def is_double(value):
    return getattr(value, "dtype", None) == "float64"


def check_gradient(row, generator):
    """Against differences of NumPy's function in a random direction, where it is smooth."""
    args = drawn_arguments(row, generator, is_smooth=True)
    if not (floats := [*filter(is_double, args)]) or numpys(row, args) is None:
        return
    directions = [generator.normal(size=each.shape) for each in floats]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        points = ([x + side * STEP * dx for x, dx in zip(floats, directions, strict=True)] for side in (-1, 0, 1))
        behind, middle, ahead = (float_results(row.function(), args, *point) for point in points)
        if not [*map(np.shape, behind)] == [*map(np.shape, middle)] == [*map(np.shape, ahead)]:
            return
        cotangents = tuple(generator.normal(size=np.shape(each)) for each in middle)
        left, right = (
            inner(cotangents, map(np.subtract, *pair)) / STEP for pair in ((middle, behind), (ahead, middle))
        )
    if np.isclose(left, right, 1e-3, 1e-3):
        with noting(row, args), interpreting():
            _, pullback = hybrid.vjp(partial(float_results, hybrid.kernel(row.source), args), *floats)
            assert_allclose(inner(directions, pullback(cotangents)), (left + right) / 2, 1e-5, 1e-5)


def inner(these, those):
    return sum(np.sum(one * np.asarray(other)) for one, other in zip(these, those, strict=True))


def generator_for(row, case):
    return np.random.default_rng([SEED, case, zlib.crc32(row.text.encode())])


@contextmanager
def noting(row, args):
    try:
        yield
    except BaseException as error:
        error.add_note(f"in {row.text}, with {dict(zip(row.parameters, args, strict=True))}")
        raise


def named(row):
    return f"{row.table}: {row.text[:60]}"


def sample(rows, every):
    """All of them if the number of cases is given. A row keeps its turn when others are added."""
    is_thorough = "HYBRID_FUZZ_CASES" in os.environ
    chosen = [row for row in rows if is_thorough or zlib.crc32(row.text.encode()) % every == SEED % every]
    return pytest.mark.parametrize("row", chosen, ids=named)


def cases(row):
    """Arguments, and what NumPy makes of them. It accepts the first."""
    for case in range(CASES):
        generator = generator_for(row, case)
        for _ in range(1 if case else 20):
            args = drawn_arguments(row, generator)
            if (wanted := numpys(row, args)) is not None:
                break
        assert case or wanted is not None
        yield args, wanted


@sample(ROWS, 1)
def test_in_a_kernel(row):
    for args, wanted in cases(row):
        with noting(row, args), interpreting():
            assert_agrees(row, kernel_for(row, wanted), copy.deepcopy(args), wanted)


@sample(ROWS, 12)
def test_as_plain_python(row):
    for args, wanted in cases(row):
        with noting(row, args):
            assert_agrees(row, kernel_for(row, wanted).interpret, copy.deepcopy(args), wanted)


@sample(ROWS, 7)
def test_on_tensors(row, monkeypatch):
    for args, wanted in cases(row):
        with noting(row, args):
            check_on_tensors(row, args, wanted, monkeypatch)


@sample(ROWS, 100)
def test_compiled_for_exact_and_for_run_time_sizes(row):
    for case in range(1 + CASES // 16):
        kernel = None
        for growth in (0, 6, 13):  # a kernel's third shapes are left to run time
            args = drawn_arguments(row, generator_for(row, case), growth=growth)
            if (wanted := numpys(row, args)) is not None:
                with noting(row, args):
                    assert_agrees(row, kernel := kernel or kernel_for(row, wanted), copy.deepcopy(args), wanted)


@sample([row for row in ROWS if not row.flags & {"integers", "nograd", "random"}], 9)
def test_gradients(row):
    for case in range(1 + CASES // 8):
        check_gradient(row, generator_for(row, case))


def test_every_function_has_a_row():
    """A method of the ufuncs, such as `outer`, has one definition for all of them, so it needs one row."""
    functions, methods, scope = set(), set(), ROWS[0].function().__globals__
    for node in (node for row in ROWS for node in ast.walk(ast.parse(row.text)) if isinstance(node, ast.Attribute)):
        if re.fullmatch(r"(np|math|cmath|hybrid)[\w.]+", text := ast.unparse(node)):
            functions |= {found := eval(text, scope), (found, "getitem"), ufunc_method(found)}
        else:
            methods.add(node.attr)
    assert not [each for each in DEFINITIONS if (ufunc_method(each) or each) not in functions]
    assert not METHODS.keys() - methods


def ufunc_method(function):
    return function.__name__ if isinstance(getattr(function, "__self__", None), np.ufunc) else None


def test_the_manual_lists_the_library():
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
    table = re.search(r"## Array functions.*?\n(\|.*?)\n\n", page, re.S)[1]
    names = {name for name in re.findall(r"`([\w.]+)`", table) if not name.startswith(".")}
    methods = {name.removeprefix("ndarray.") for name in names}
    listed = [attrgetter(name)(np) for name in names if not name.startswith("ndarray.")]
    assert all(each in DEFINITIONS or (each, "getitem") in DEFINITIONS for each in listed)
    assert METHODS.keys() - methods == {"conj", "conjugate"}  # which are ufuncs
    for key in DEFINITIONS:
        function = key[0] if isinstance(key, tuple) else key
        is_elsewhere = isinstance(function, np.ufunc) or ufunc_method(function) or function in vars(cmath).values()
        assert is_elsewhere or function in listed, function
    for ufunc in (each for each in vars(np).values() if isinstance(each, np.ufunc)):
        assert ufunc in DEFINITIONS or ufunc in OPERATOR_OF or ufunc is np.isnat, ufunc
