"""No kernel of the benchmarks leaves an H100 idle, unless its dependences force that, and then `explain` says so."""

import numpy as np
import pytest

import hybrid
from benchmarks.rows import BACKWARD
from benchmarks.tables import weak_spots
from hybrid.driver.pipeline import prepared
from hybrid.planning.gpu.planner import plan
from hybrid.planning.gpu.widths import FEWEST_THREADS, narrow, widths
from hybrid.transforms.passes.simplify import simplify
from tests.support import row_programs
from tests.support.gpu_planning import H100

# For a row's arguments, the most iterations that its dependences allow to run at once.
FORCED = {
    "crc16": lambda data: 1,  # each bit of the remainder decides a branch for the next
    "growing_index": lambda *_: 1,  # each turn of the `while` loops finds out whether there is another
    # Any rating may change the rows that the next one reads, so only a row's elements are independent.
    "factorise_ratings": lambda users, items, ratings, tastes, traits: tastes.shape[1],
    # Only the elements of a diagonal are independent. This is its mean length.
    "masked_warping": lambda x, y, ok: ok.size // sum(ok.shape),
    "distance_transform": lambda mask: mask.size // sum(mask.shape),
    "equaliser": lambda x, sections: len(x),  # a channel's two states feed one another
    "nms": lambda boxes, *_: len(boxes) * 7 // 16,  # about half of the boxes come after the one that is kept
}
_BOTH_PASSES = ("selective_scan", "segment_softmax", "lu", "chamfer", "asian_option")
SAMPLE = ("crc16", "factorise_ratings", "masked_warping", "nms", *(name + BACKWARD for name in _BOTH_PASSES))


@pytest.mark.parametrize("name", row_programs.names(*SAMPLE))
def test_a_kernel_is_as_wide_as_its_dependences_allow(name):
    for program in row_programs.programs_of(name):
        few = narrow(widths(simplify(plan(prepared(program), H100).program)))
        if name in FORCED:
            bound = FORCED[name](*row_programs.ROWS[name].layouts())
            assert few and bound <= few[0].threads < FEWEST_THREADS, "it falls short of its bound, or is no exception"
        else:
            assert [(each.launch.name, each.threads) for each in few] == []


def test_explain_names_the_loop_that_makes_a_kernel_slow():
    def report(length):
        return hybrid.kernel(weak_spots.crc16).explain(np.zeros(length, "uint8"), target="cuda")

    line = weak_spots.crc16.__code__.co_firstlineno + 2
    assert "will be slow: 100% of its work runs on at most 1 thread," in report(200_000)
    assert f"line {line}: `for v in data` runs in order: different iterations write and use c" in report(200_000)
    assert "slow" not in report(20)
