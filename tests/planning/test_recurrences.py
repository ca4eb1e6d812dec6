"""Nests whose iterations wait for one another are still tiled, vectorised and shared, and keep their answers.

HYBRID_FUZZ_CASES sets the number of random nests, and HYBRID_FUZZ_SEED draws different ones.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.tables.further_kernels import cholesky, triangular_solve
from hybrid.ir.nodes import LoopKind
from hybrid.ir.printer import show
from hybrid.ir.traversal import loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from tests.fuzz.recurrence_generator import CHAINS, ELIMINATIONS, arguments, random_nest, source
from tests.planning.test_fusion import largest_temporary
from tests.planning.test_planner import AVX512, register_tiles
from tests.support.scheduling import by_compiler, by_interpreter, outcome, prepared, with_threads_backwards
from tests.support.stages import TINY, canonical, run_planned, translated

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "2"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
NARROW = replace(TINY, vector_bytes=8)


@pytest.mark.parametrize(
    "name", ["substitution by columns", "back substitution", "ldl", "lu", "lu in slices", "substitution in slices"]
)
def test_an_elimination_gets_register_tiles_in_any_loop_order(name):
    assert register_tiles(source(ELIMINATIONS[name]), *arguments(300, 200))


def test_a_row_of_scratch_does_not_become_a_cube():
    nest = """
for k in range(n):
    for i in range(k + 1, n):
        row = allocate((n,), a.dtype)
        row[k] = f = a[i, k] ^ a[k, k]
        for j in range(k + 1, n):
            a[i, j] -= (f + row[j - 1]) * a[k, j]"""
    program = plan(canonical(source(nest), *arguments(300, 200)), AVX512).program
    assert largest_temporary(program) <= 300 * 300


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("filter", "i_lane"),
        ("time outside", "i_lane"),
        ("a table for each row", "r_lane"),
        ("shortest paths", "j"),
        ("orthogonalisation", "i"),
    ],
)
def test_a_chain_leaves_another_loop_for_the_lanes(name, axis):
    program = plan(canonical(source(CHAINS[name]), *arguments(300, 200)), AVX512).program
    assert axis in [loop.name for loop in loops_in(program.body) if loop.kind is LoopKind.VECTOR]


@pytest.mark.parametrize("name", ["table", "table in one row"])
def test_a_table_goes_by_diagonals(name):
    program = plan(canonical(source(CHAINS[name]), *arguments(300, 200)), AVX512).program
    assert any(loop.name.startswith("j_wave") for loop in loops_in(program.body))


@pytest.mark.parametrize("name", ["recurrent layer", "recurrent layer with a state"])
def test_the_rows_of_a_recurrent_layer_share_a_register_tile(name):
    assert register_tiles(source(CHAINS[name]), *arguments(300, 200))


def test_a_blocked_factorisation_and_substitution_solve_a_system():
    root, b = (array.astype(np.float32) for array in arguments(15, 11))
    a = root @ root.T + 99 * np.eye(15, dtype=np.float32)
    lower, _ = run_planned(translated(cholesky, a), NARROW, a)
    x, *_ = run_planned(translated(triangular_solve, lower, b), NARROW, lower, b)
    np.testing.assert_allclose(x, np.linalg.solve(np.linalg.cholesky(a.astype(np.float64)), b), atol=1e-5)


@pytest.mark.parametrize("number", range(SEED * CASES, (SEED + 1) * CASES))
def test_fuzzed_recurrences_keep_their_answers(number):
    text, arrays = random_nest(number)
    program = prepared(text, arrays, strict=False, symbolic=number % 3 == 2)
    expected, planned = outcome(by_interpreter, program, arrays), plan(program, NARROW).program
    backwards = run_passes(with_threads_backwards(planned), AFTER_SCHEDULING)
    for run, changed in ((by_interpreter, backwards), (by_compiler, planned)):
        np.testing.assert_equal(outcome(run, changed, arrays), expected, f"{text}\n{show(planned)}")
