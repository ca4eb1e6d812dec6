"""Random contractions, with triangles, guards, small integers and special values: the planned program keeps the result.

HYBRID_FUZZ_CASES sets the number of cases, and HYBRID_FUZZ_SEED draws different ones.
"""

import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np

from hybrid.ir.printer import show
from hybrid.ir.traversal import loops_in
from hybrid.ir.verifier import verify
from hybrid.planning.cpu.planner import plan
from hybrid.planning.gpu import planner as gpu_planner
from hybrid.planning.schedule import Schedule
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.rewrites import (
    GroupTerms,
    Limit,
    Rectify,
    Skip,
    Speculate,
    Tighten,
    VersionOnNan,
)
from tests.support.scheduling import (
    by_compiler,
    by_interpreter,
    by_simulator,
    outcome,
    prepared,
    with_threads_backwards,
)
from tests.support.stages import TINY, TINY_GPU

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "24"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
COMPILED_EVERY = 8

COLUMNS = (*["m"] * 4, "min(i + 1, m)", "min(i, m)", "i, m", "max(0, i - 2), min(m, i + 5)", "p[0]")
TERMS = (*["d"] * 6, "min(i + 1, d)", "i, d", "min(j + 1, d)", "1, d", "j, min(i, d)", "p[1]", "1, p[2 + i % 2]")
RESULT_TESTS = ("j <= i", "j > i + 1", "2 * j < i + 4", "i != j", "(i + j) % 2 == 0", "i > 1 and j < 6")
# An index of `a`, and the test that keeps it in range.
WINDOWS = (
    ("i + r - 1", "0 <= i + r - 1 < n"),
    ("i - 2 * r", "not i - 2 * r < 0"),
    ("2 * i + r - 2", "not (2 * i + r - 2 < 0 or 2 * i + r - 2 >= n)"),
    ("(i + r) // 2", "(i + r) % 2 == 0 and (i + r) // 2 < n"),
)
FLOAT_FOLDS = (
    "{s} += {a} * {b}",
    "{s} += {a} * {b}",
    "{s} -= abs({a} - {b})",
    "{s} = min({s}, {a} + {b})",
    "{s} = max({s}, {a} - {b})",
    "{s} = max({s}, min({a}, {b}))",
    "{s} = min({s}, {a} * {b})",
    "{s} = max({s}, -abs({a}) - {b})",
    "{s} = min({s}, ({a} - {b}) ** 2)",
    "{s} = min({s}, {a} + ({b} > e[j, i]))",
)
INTEGER_FOLDS = (
    "{s} += np.int32({a}) * np.int32({b})",
    "{s} += int({b}) * int({a})",
    "{s} += (np.int32({a}) - 3) * (np.int32({b}) + np.int32(z[j]))",
    "{s} += (int(z[0]) + int({a})) * int({b})",
    "{s} += np.int16({a}) * np.int16({b})",
    "{s} += np.uint32({a}) * np.uint32({b})",
)
INSTRUCTIONS = (("dot_halves",), ("dot_bytes", "dot_halves"), ("dot_signed_bytes", "dot_unsigned_bytes"))
SMALL = ("int8", "int8", "uint8", "uint8", "int16", "uint16")


def contraction(draw, is_integer, sizes=((7, 9, 12), (8, 11, 13), (4, 6, 8, 15)), folds=FLOAT_FOLDS):
    """Its source and its inputs. Floats are whole numbers or special, so every order of summing gives the same."""
    dtype = draw.choice(["int32", "int32", "int64"] if is_integer else ["float32", "float64"])
    element, row, loops = draw.choice(["c[i, j]", "s", "s"]), "i", [f"for k in range({draw.choice(TERMS)}):"]
    if draw.random() < 0.4:
        row, test = draw.choice(WINDOWS)
        window = ["for r in range(3):", f"if {test}:"]
        loops = draw.choice([loops + window, window + loops])
    term = draw.choice(INTEGER_FOLDS if is_integer else folds)
    work = nested([*loops, term.format(s=element, a=f"a[{row}, k]", b=draw.choice(["b[k, j]", "bt[j, k]"]))])
    if element == "s":
        work = ["s = c[i, j] + 1", *work, "c[i, j] = s", *draw.choice([[], [], ["e[j, i] = s"]])]
    if draw.random() < 0.25:
        work = [f"if {draw.choice(RESULT_TESTS)}:", *indented(work)]
    lines = [
        "(n, d), m = a.shape, b.shape[1]",
        f"c, e = output_tensor((n, m), '{dtype}'), output_tensor((m, n), '{dtype}')",
        "for i in range(n):",
        *indented([f"for j in range({draw.choice(COLUMNS)}):", *indented(work)]),
        "return c, e",
    ]
    n, m, d = map(draw.choice, sizes)
    generator = np.random.default_rng(draw.randrange(2**32))
    a, b = (operand(draw, generator, shape, draw.choice(SMALL) if is_integer else dtype) for shape in [(n, d), (d, m)])
    z = generator.integers(-9, 9, m, "int8")
    lengths = np.array([draw.choice([size, size, size - 3, size + 1, 0, -2]) for size in (m, d, d, d)])
    return "\n".join(["def fuzzed(a, b, bt, z, p):", *indented(lines)]), [a, b, b.T.copy(), z, lengths]


def operand(draw, generator, shape, dtype):
    if dtype in SMALL:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return generator.choice([low, high, low + 1, 0, 1, 77], shape).astype(dtype)
    values = generator.integers(-4, 5, shape).astype(dtype)
    values.flat[draw.randrange(values.size)] = draw.choice([0, 0, np.inf, -np.inf, np.nan])
    return values


def indented(lines):
    return [f"    {line}" for line in lines]


def nested(lines):
    return ["    " * depth + line for depth, line in enumerate(lines)]


def test_planned_contractions_keep_their_results():
    used = Counter()
    for number in range(CASES):
        draw = random.Random(f"{SEED} {number}")
        source, arrays = contraction(draw, is_integer=draw.random() < 0.3)
        machine = replace(TINY, dot_products=draw.choice(INSTRUCTIONS), l2_bytes=draw.choice([256, 1024, 1 << 16]))
        program = prepared(source, arrays, strict=draw.random() < 0.1, symbolic=draw.random() < 0.2)
        expected, schedule = outcome(by_interpreter, program, arrays), plan(program, machine)
        used.update({type(step).__name__ for step in schedule.steps})
        written_out = run_passes(with_threads_backwards(schedule.program), AFTER_SCHEDULING)
        try:
            np.testing.assert_equal(outcome(by_interpreter, written_out, arrays), expected)
            if number % COMPILED_EVERY == 0:
                np.testing.assert_equal(outcome(by_compiler, schedule.program, arrays), expected)
        except Exception as error:
            error.add_note("\n".join([f"case {number}", source, *map(repr, schedule.steps), show(schedule.program)]))
            raise
    print(dict(used))
    assert {"Rectify", "Tighten", "Skip", "Speculate", "Pack"} <= used.keys()


def test_contractions_planned_for_a_gpu_keep_their_results():
    """Many have 16-bit factors. The generated source runs on the simulator."""
    used = Counter()
    for number in range(CASES // 3):
        draw = random.Random(f"{SEED} on a GPU {number}")
        is_integer, sizes = draw.random() < 0.3, ((8, 12, 19, 40), (8, 11, 16), (8, 15, 40))
        source, arrays = contraction(draw, is_integer, sizes, FLOAT_FOLDS[:3])
        if "float32" in source and draw.random() < 0.8:
            arrays[:3] = (array.astype("float16") for array in arrays[:3])
        program = prepared(source, arrays, strict=draw.random() < 0.1, symbolic=draw.random() < 0.2)
        schedule = gpu_planner.plan(program, replace(TINY_GPU, capability=draw.choice([(7, 5), (9, 0), (9, 0)])))
        used.update({type(step).__name__ for step in schedule.steps})
        got, expected = outcome(by_simulator, schedule.program, arrays), outcome(by_interpreter, program, arrays)
        np.testing.assert_equal(got, expected, f"case {number}\n{source}\n{show(schedule.program)}")
    print(dict(used))
    assert {"Pipeline", "PlainSum"} <= used.keys()


def test_steps_for_edges_and_special_values_are_refused_or_keep_the_result():
    accepted = Counter()
    for number in range(2 * CASES):
        draw = random.Random(f"{SEED} steps {number}")
        source, arrays = contraction(draw, is_integer=False, sizes=[(3, 4), (4, 5), (2, 3)])
        schedule = Schedule(prepared(source, arrays, strict=False, symbolic=draw.random() < 0.2))
        expected = outcome(by_interpreter, schedule.program, arrays)
        for kind in draw.sample([Limit, VersionOnNan, Rectify, Tighten, Skip, Speculate], 6):
            loops = [loop.name for loop in loops_in(schedule.program.body)]
            rest = {
                Limit: [schedule.fresh("length")],
                VersionOnNan: [schedule.fresh("careful")],
                Speculate: [("i", "j")],
            }
            steps = (kind(name, *rest.get(kind, [])) for name in draw.sample(loops, len(loops)))
            accepted[kind.__name__] += any(map(schedule.tries, steps))
        verify(schedule.program)
        got = outcome(by_interpreter, schedule.program, arrays)
        np.testing.assert_equal(got, expected, f"case {number}\n{source}\n{show(schedule.program)}")
    print(dict(accepted))
    assert all(accepted.values())


def test_dot_products_are_refused_or_exact():
    accepted = Counter()
    for number in range(2 * CASES):
        draw = random.Random(f"{SEED} {number}")
        source, arrays = contraction(draw, is_integer=True)
        program = prepared(source, arrays, strict=False, symbolic=draw.random() < 0.2)
        schedule, size = Schedule(program), draw.choice([2, 4])
        operators = ("dot_halves", draw.choice(["dot_bytes", "dot_signed_bytes", "dot_unsigned_bytes"]))
        inner = [loop.name for loop in loops_in(schedule.loop("j").body)]
        if any(schedule.tries(GroupTerms("i", first, "k", size, operators)) for first in inner):
            accepted[size] += 1
            verify(schedule.program)
            got, expected = (outcome(by_interpreter, each, arrays) for each in (schedule.program, program))
            np.testing.assert_equal(got, expected, f"case {number}\n{source}\n{show(schedule.program)}")
    print(dict(accepted))
    assert accepted.keys() == {2, 4}
