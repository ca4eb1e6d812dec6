"""Time each function of the array library, as a kernel, beside NumPy. The sorts are also timed beside Numba."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.library_rows import Row, Shapes, arguments, rows
from benchmarks.measure import median_seconds, refusal
from benchmarks.rounds import add_rounds_option, in_new_process
from hybrid.dispatch.trees import leaves_of

SMALL, LARGE = 64, 1 << 20  # elements in an array
BUDGET = 0.03  # seconds of calls in a round
TARGET = 0.7  # of NumPy's speed on large inputs. A sort has to match Numba's
_SORTS = re.compile(r"sort\(|partition\(")
_QUICK = 2e-5  # seconds. A call that NumPy makes in less has no large input, or gives a view
_SLOW = 0.01


@dataclass
class Timing:
    """Seconds per call."""

    elements: int
    numpy: float = math.inf
    ours: float = math.inf
    numba: float = math.inf
    problem: str = ""


def inputs(row: Row, elements: int, dtype: str) -> list[Any]:
    generator, side = np.random.default_rng(0), math.isqrt(elements)

    def values(shape: tuple[int, ...], kind: str) -> Any:
        return (
            generator.integers(1, 1000, shape, kind)
            if "int" in kind
            else generator.uniform(0.1, 0.9, shape).astype(kind)
        )

    shapes = Shapes((side, side), elements, elements // 2, (side, side), side // 2, elements)
    kind = "int64" if "integers" in row.flags else dtype
    return arguments(row, shapes, kind, values, generator, other=kind, axis=-1, k=1, n=2)


def on_copies(function: Callable[..., Any], *args: Any) -> Any:
    copies = [np.copy(each) if isinstance(each, np.ndarray) else each for each in args]
    return function(*copies), copies


def large_size(row: Row, dtype: str) -> int:
    """Less than `LARGE` where the work or the result grows faster than the input, as an outer product's does."""
    elements = SMALL
    while elements < LARGE:
        args, start = inputs(row, elements, dtype), perf_counter()
        result = row.function()(*args)
        if perf_counter() - start > _SLOW * 2 or max(map(np.size, leaves_of(result))) > LARGE:
            break
        elements *= 4
    return elements


def agrees(found: Any, wanted: Any) -> bool:
    pairs = zip(leaves_of(found), leaves_of(wanted), strict=True)
    return all(b is None or (np.shape(a) == np.shape(b) and np.allclose(a, b, 1e-3, 1e-3, True)) for a, b in pairs)


def timing(row: Row, elements: int, dtype: str, rounds: int) -> Timing:
    functions = {"numpy": row.function(), "ours": hybrid.kernel(row.source)}
    args, result = inputs(row, elements, dtype), Timing(elements)
    if _SORTS.search(row.text) and elements > SMALL:
        import numba

        with suppress(Exception):  # it lacks most of the sorts' arguments, and says so in many ways
            on_copies(compiled := numba.njit(row.function()), *args)
            functions["numba"] = compiled
    calls = {name: partial(*(on_copies,) * ("writes" in row.flags), f, *args) for name, f in functions.items()}
    if not (agrees(calls["ours"](), calls["numpy"]()) or "random" in row.flags):
        result.problem = "wrong"
    for name, call in [*calls.items()] * rounds:
        setattr(result, name, min(getattr(result, name), median_seconds(call, BUDGET)[0]))
    return result


def chosen(words: Sequence[str]) -> list[Row]:
    items = [item for row in rows() if "untimed" not in row.flags for item in row.items()]
    return [item for item in items if not words or any(word == item.table or word in item.text for word in words)]


def timings(words: Sequence[str], dtype: str, rounds: int) -> list[list[dict[str, Any]]]:
    found = []
    for row in chosen(words):
        print(row.text, file=sys.stderr)
        try:
            with np.errstate(all="ignore"):
                pair = [timing(row, elements, dtype, rounds) for elements in (SMALL, large_size(row, dtype))]
        except (ArithmeticError, IndexError, TypeError, ValueError, hybrid.HybridError) as error:
            pair = [Timing(0, problem=refusal("", error).detail)] * 2
        found.append([asdict(each) for each in pair])
    return found


def verdict(row: Row, small: Timing, large: Timing) -> str:
    """Empty if it meets its target."""
    if _SORTS.search(row.text):
        is_slow = large.ours > large.numba
    else:
        is_slow = large.numpy > _QUICK and large.numpy / large.ours < TARGET
    return small.problem or large.problem or ("slow" if is_slow else "")


def cells(row: Row, small: Timing, large: Timing) -> list[str]:
    if not small.elements:
        return [row.text, *["n/a"] * 6, small.problem]
    is_timed = large.numpy > _QUICK
    return [
        row.text,
        f"{small.ours * 1e6:.1f}",
        report.ratio_text(small.numpy / small.ours),
        str(large.elements),
        report.duration(large.ours),
        report.ratio_text(large.numpy / large.ours if is_timed else None),
        report.ratio_text(large.numba / large.ours) if large.numba < math.inf else "",
        verdict(row, small, large),
    ]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.library", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="a table's name, or part of a call; default: all")
    parser.add_argument("--dtype", default="float64", choices=["float32", "float64"], help="default: %(default)s")
    add_rounds_option(parser, default=3)
    options = parser.parse_args(arguments)
    if not (items := chosen(options.words)):
        parser.error("no call has those words")

    measured = in_new_process(timings, options.words, options.dtype, options.rounds)
    results = [(row, *(Timing(**each) for each in pair)) for row, pair in zip(items, measured, strict=True)]
    header = ["call", "small, µs", "ratio", "elements", "large, ms", "ratio", "to Numba", ""]
    ratios = [large.numpy / large.ours for _, _, large in results if _QUICK < large.numpy < math.inf]
    mean = report.ratio_text(math.exp(np.mean(np.log(ratios))) if ratios else None)
    verdicts = [verdict(*each) for each in results]
    print(
        report.paragraphs(
            "The ratio is NumPy's time over ours. It is n/a where NumPy has no large work to do, as for a view.",
            report.markdown_table(header, [cells(*each) for each in results]),
            f"Geometric mean of {len(ratios)} large calls: {mean}. Under their target: {verdicts.count('slow')}.",
            report.setting([], options.rounds),
        )
    )
    return 1 if set(verdicts) - {"", "slow"} else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
