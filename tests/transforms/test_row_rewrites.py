"""The rewrites of passes over a row give what the function gives, infinities and NaN included, or are refused."""

import random

import numpy as np
import pytest

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import locate
from hybrid.errors import ScheduleError
from hybrid.ir.traversal import allocated, loops_in
from hybrid.ir.verifier import verify
from hybrid.transforms.rewrites import Rectify
from hybrid.transforms.rewrites.if_conversion import Unguard
from hybrid.transforms.rewrites.rematerialisation import Rematerialise
from hybrid.transforms.rewrites.search import LocateEach
from hybrid.transforms.rewrites.softmax import NormaliseInBlocks
from tests.fuzz import row_proposers as rows
from tests.fuzz.scan_generator import indented
from tests.support.scheduling import by_interpreter, outcome, prepared
from tests.support.undecorated import undecorated

REMATERIALISE, NORMALISE = Rematerialise("j", "s"), NormaliseInBlocks("j_2", "j", 2, "blocks")
SUM, OVERWRITE = rows.READERS[:2]


def rewritten(row, *steps, seed=0, bounds="n", strict=False):
    """Checks the result against the function itself."""
    sample = rows.over_rows(random.Random(seed), row, bounds, start="np.ones(n, x.dtype)")
    program = prepared(sample.source, sample.arrays, strict, symbolic=seed % 2)
    for step in steps:
        program = step.apply(program)
    verify(program)
    with np.errstate(all="ignore"):
        expected = undecorated(sample.source)(*(array.copy() for array in sample.arrays))
    np.testing.assert_equal(outcome(by_interpreter, program, sample.arrays)[:2], list(expected), sample.source)
    return program


def loop(body):
    return f"for j in range(B): ;; {indented(body)}"


def assert_refused(row, *steps, **settings):
    """Also where it stands in a branch."""
    for text in (row, f"if at[i] < 9: ;; {indented(row)}"):
        with pytest.raises(ScheduleError, match=r"^cannot .*: (?!there is no loop)"):
            rewritten(text, *steps, **settings)


@pytest.mark.parametrize(("maker", "reader"), [*zip(rows.MAKERS * 2, rows.READERS[:5] + (SUM,) * 3, strict=True)])
def test_a_row_is_computed_again_where_it_is_read(maker, reader):
    program = rewritten(f"{loop(maker)} ;; {reader} ;; {SUM}", REMATERIALISE)
    assert ("s" in {buffer.name for buffer in allocated(program.body)}) == (reader == OVERWRITE)


@pytest.mark.parametrize("reason", rows.NOT_MAKERS)
def test_an_element_that_would_come_out_otherwise_is_kept(reason):
    assert_refused(f"{loop(rows.NOT_MAKERS[reason])} ;; {SUM}", REMATERIALISE)


@pytest.mark.parametrize("reader", ["l += s[at[i]]", "l += s[4]", "for j in range(n): l += s[j]", "x[i, 0] = 2"])
def test_a_row_is_kept_for_a_reader_of_other_elements_or_after_a_change(reader):
    assert_refused(f"{loop(rows.MAKERS[0])} ;; {reader} ;; {SUM}", REMATERIALISE, bounds="i + 1")


@pytest.mark.parametrize("row", rows.NORMALISERS)
def test_blocks_of_scores_are_summed_against_their_own_maxima(row):
    for seed in (0, 2, 4, 7):
        rewritten(row, NORMALISE, seed=seed, bounds="i + 1" if seed > 5 else "n")
    assert_refused(row, NORMALISE, strict=True)


@pytest.mark.parametrize("reason", rows.NOT_NORMALISERS)
def test_a_sum_that_only_looks_like_a_softmaxs_is_refused(reason):
    assert_refused(rows.NOT_NORMALISERS[reason], NORMALISE)


@pytest.mark.parametrize("body", rows.CONTESTS)
def test_the_best_of_each_key_is_found_by_reductions(body):
    for seed in range(3):
        program = rewritten(loop(body), LocateEach("j"), seed=seed)
    for each in (each for each in loops_in(program.body) if each.name.startswith("j")):
        assert all(dependence.reducer for dependence in carried(locate(program, each.name)[1], each))


@pytest.mark.parametrize("reason", rows.NOT_CONTESTS)
def test_a_search_whose_every_improvement_matters_is_refused(reason):
    assert_refused(loop(rows.NOT_CONTESTS[reason]), LocateEach("j"))


def test_scalars_are_computed_beyond_an_edge_only_where_that_is_safe():
    steps = Rectify("i"), Unguard("j")
    rewritten(loop("t = np.float32(1) ;; for d in range(3): t += v[j, d] ;; l += t"), *steps, bounds="i + 1")
    assert_refused(loop("t = v[i - j, 0] * 3; l += t * t; m = max(m, t)"), *steps, bounds="i + 1")
