"""The textbook product beside OpenBLAS, at several sizes."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import replace

from benchmarks import report
from benchmarks.peers import OURS, PEERS, Peer
from benchmarks.results import Results
from benchmarks.rounds import run_rounds
from benchmarks.tables.core import CORE

BLAS = "OpenBLAS"
SIZES = {"256": (256,) * 3, "1024": (1024,) * 3, "4096": (4096,) * 3, "1000x777x515": (1000, 777, 515)}
ROWS = {name: replace(CORE["matmul"], shapes=[(m, k), (k, n)]) for name, (m, k, n) in SIZES.items()}


def native(rounds: int) -> str:
    results = _run(list(ROWS), {BLAS: PEERS["numpy"], OURS: PEERS[OURS]}, rounds)
    return report.paragraphs("The float32 product, in milliseconds. The target is 0.95x.", table(results))


def avx2(rounds: int) -> str:
    if platform.machine() != "x86_64":
        return "This processor has no AVX2."
    peers = {
        BLAS: replace(PEERS["numpy"], environment={"OPENBLAS_CORETYPE": "Haswell"}),
        OURS: replace(PEERS[OURS], environment={"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}),
    }
    results = _run(["256", "1024", "1000x777x515"], peers, rounds)
    caption = "Compiled for AVX2 alone, beside OpenBLAS's Haswell kernel, in milliseconds. The target is 0.8x."
    return report.paragraphs(caption, table(results))


def _run(rows: list[str], peers: Mapping[str, Peer], rounds: int) -> Results:
    results = run_rounds(f"{__name__}:ROWS", rows, peers, rounds)
    if report.failures(results):
        sys.exit(report.failures(results))
    return results


def table(results: Results) -> str:
    body = []
    for row in results.rows:
        m, k, n = SIZES[row]
        times = [report.milliseconds(results.cell(row, peer)) for peer in (BLAS, OURS)]
        rate = 2 * m * k * n / results.times(row)[OURS]
        body.append([row, *times, f"{rate / 1e9:.0f}", report.ratio_text(results.ratio(row))])
    return report.markdown_table(["size", BLAS, OURS, "GFLOP/s", "ratio"], body)
