"""What a call costs beyond its arithmetic: every time, and the first time."""

import compileall
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.rounds import ROOT, worker_environment

CALLS, REPEATS = 2000, 10
FIRST_CALL = """
import time
start = time.perf_counter()
import numpy as np
import {library}

@{decorator}
def matmul(a, b):
    c = {zeros}((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c

a = np.ones((256, 256), "float32")
assert (matmul(a, a) == 256).all()
print(time.perf_counter() - start)
"""
OURS = FIRST_CALL.format(library="hybrid", decorator="hybrid.kernel", zeros="output_tensor")
NUMBA = FIRST_CALL.format(library="numba", decorator="numba.njit", zeros="np.zeros")


def add(a, b):
    c = hybrid.output_tensor(a.shape, a.dtype)
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            c[i, j] = a[i, j] + b[i, j]
    return c


def small_call(rounds: int) -> str:
    a, b = np.random.default_rng(0).random((2, 4, 4), "float32")
    functions = np.add, hybrid.kernel(add)
    if not np.array_equal(*(f(a, b) for f in functions)):
        sys.exit("the 4x4 add is wrong")
    timers = [timeit.Timer("f(a, b)", globals={"f": f, "a": a, "b": b}) for f in functions]
    theirs, ours = np.min([[timer.timeit(CALLS) for timer in timers] for _ in range(rounds * REPEATS)], 0) / CALLS
    return (
        f"A 4x4 add, output included, takes {ours * 1e6:.2f} µs, which is {ours / theirs:.1f}x "
        f"`np.add`'s {theirs * 1e6:.2f} µs. The target is 8x."
    )


def first_call(rounds: int) -> str:
    for folder in ("hybrid", "frontends", "runtime"):  # as installing does, and as it has done for numba
        compileall.compile_dir(ROOT / folder, quiet=2)
    numba, cold, warm = np.min([_first_calls() for _ in range(rounds)], axis=0)
    body = [
        ["plain numba", f"{numba:.2f}", "", ""],
        ["hybrid, empty cache", f"{cold:.2f}", report.ratio_text(cold / numba), "3x"],
        ["hybrid, warm cache", f"{warm:.2f}", report.ratio_text(warm / numba), "0.8x"],
    ]
    return report.paragraphs(
        "The first call of a product in a new process, imports included. At 256³ the time is the compiler's.",
        report.markdown_table(["first call", "seconds", "time", "target"], body),
    )


def _first_calls() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"HYBRID_CACHE_DIR": folder, "PYTHONPATH": str(ROOT)}
        script, seconds = Path(folder, "first_call.py"), []
        for program in (NUMBA, OURS, OURS):
            script.write_text(program)
            output = subprocess.check_output([sys.executable, script], env=worker_environment(os.environ) | settings)
            seconds.append(float(output))
        return seconds
