"""What is said about a dependence is true: a collision that is named happens, and a doubt is called a doubt."""

import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid.analysis import solver
from hybrid.analysis.dependence import carried
from hybrid.analysis.places import locate
from hybrid.planning.races import race_warnings
from tests.support.scheduling import prepared

ARRAYS = [np.zeros(24), np.zeros((24, 24)), np.arange(24), np.array(3, np.int32)]
DOUBT = "it could not be proved that different iterations never share an element of y"


def program_of(*lines, symbolic=False):
    source = "\n ".join(["def f(y, table, p, number):", "n, step = len(y), int(number[()])", *lines])
    return prepared(source, ARRAYS, strict=False, symbolic=symbolic)


def reasons(*lines, symbolic=False):
    return [message.partition("dropped: ")[2] for message, _ in race_warnings(program_of(*lines, symbolic=symbolic))]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("bounds", "written", "read"),
    [
        ("1, n", "i", "i - 1"),
        ("10, n, 3", "i", "i - 6"),
        ("20, 4, -2", "i", "i - 4"),
        ("n", "i // 2", "0"),
        ("12, n", "i", "p[i] * 0 + 13"),
    ],
)
def test_the_iterations_that_are_named_are_the_users_and_collide(bounds, written, read, symbolic):
    (reason,) = reasons(f"for i in parallel({bounds}): y[{written}] = y[{read}] * 2 + y[i - 1]", symbolic=symbolic)
    pair = re.fullmatch(r"iterations (\d+) and (\d+) write and use the same element of y", reason).groups()
    known = {"n": 24, "p": ARRAYS[2]}
    first, second = (eval(f"[{written}, {read}, i - 1]", {**known, "i": int(i)}) for i in pair)
    assert len(set(map(int, pair)) & set(eval(f"range({bounds})", known))) == 2
    assert first[0] in second or second[0] in first


def test_a_loop_that_is_reversed_or_enumerated_has_the_users_numbers():
    body = "y[i] = y[i] * 2 + y[5]"
    assert reasons(f"for i in reversed(parallel(4, 6)): {body}")[0].startswith("iterations 5 and 4 ")
    assert reasons(f"for k, i in enumerate(parallel(4, 6), 10): {body}")[0].startswith("iterations 10 and 11 ")


def test_a_collision_has_no_numbers_where_they_depend_on_the_call():
    found = reasons("for i in parallel(n - 1, 1, -2): y[i] = y[i - 2] * 2", symbolic=True)
    assert found == ["different iterations write and use the same element of y"]


def test_a_collision_may_be_in_one_iteration_of_an_outer_loop():
    (reason,) = reasons("for k in range(3):", " for i in parallel(2, 4): y[i] = y[i + k] * 2")
    assert reason.startswith("iterations 2 and 3 ")


@pytest.mark.parametrize(
    "lines",
    [
        ["for i in parallel(n): y[p[i]] = i"],
        ["for i in parallel(4): y[i * i] = i"],
        ["for i in parallel(-4, n, step): y[i] = i"],
        ["for i in parallel(1, n, step): y[i] = y[i - 1] * 2"],
        ["for i in parallel(n): y[i] = y[i + step] * 2"],
        ["for i in parallel(n):", " if p[i] == 3: y[0] = i"],
        ["for i in parallel(n):", " if p[i] != 3: continue", " y[0] = i"],
        ["for i in parallel(n):", " for j in range(p[i]): y[j] = i"],
        ["for i in parallel(2): y[n + i] = y[n] * 2"],
        ["for k in range(3):", " if p[k] == 0:", "  for i in parallel(9): y[i] = y[i + k] * 2"],
        ["for k in range(3):", " if k * k == 0:", "  for i in parallel(9): y[i] = y[i + k] * 2"],
    ],
    ids=" ".join,
)
def test_a_doubt_is_not_called_a_collision(lines):
    assert reasons(*lines) == [DOUBT]


def test_iterations_that_collide_only_at_one_size_are_not_named():
    line = "for i in parallel(n): y[i] = y[n - 1 - i] * 2"
    first, second = map(int, re.findall(r"\d+", reasons(line)[0]))
    assert first + second == 23 and reasons(line, symbolic=True) == [DOUBT]


def test_running_out_of_work_is_a_doubt(monkeypatch):
    program = program_of("for i in parallel(12): y[2 * i] = y[2 * i + 1]")
    monkeypatch.setattr(solver, "WORK_LIMIT", 10)
    assert [message.endswith(DOUBT) for message, _ in race_warnings(program)] == [True]


def test_a_collision_is_reported_before_a_doubt():
    (reason,) = reasons("for i in parallel(1, n): table[p[i], 0] = i; y[p[i]] = i; y[i] = y[i - 1] * 2")
    assert re.fullmatch(r"iterations \d+ and \d+ write and use the same element of y", reason)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("bounds", ["0, n, step", "2, n - 1, step", "n - 1, -1, step", "n - 1, 0, -step"])
def test_a_run_time_step_keeps_iterations_apart(bounds, symbolic):
    loop, place = locate(program_of(f"for i in range({bounds}): y[i] = y[i] * 2 + 1", symbolic=symbolic), "i")
    assert not carried(place, loop)


def test_a_hint_with_a_run_time_step_is_kept():
    def mark(y, step):
        for i in parallel(len(y) - 1, -1, step):
            y[i] = y[i] * 2 + i

    kernel = hybrid.kernel(mark)
    for step in (-1, -3, -200_000, 2):
        y, expected = np.ones(100_000), np.ones(100_000)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            kernel(y, step)
        expected[range(99_999, -1, step)] = [2 + i for i in range(99_999, -1, step)]
        assert_array_equal(y, expected)
    with pytest.raises(ValueError, match="step of a range is zero"):
        kernel(y, 0)


def test_explain_is_as_careful_as_the_warning():
    def f(y, z):
        for i in range(40):
            y[i * i] = y[i * i] * 2 + 1
        for j in range(1000, 2000, 5):
            z[j] = z[j - 5] * 2

    report = hybrid.kernel(f).explain(np.zeros(2000), np.zeros(2000))
    first, second = map(
        int, re.search(r"iterations (\d+) and (\d+) write and use the same element of z", report).groups()
    )
    assert DOUBT in report and first in range(1000, 2000, 5) and second == first + 5
