"""What the first call of a kernel costs."""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.rounds import ROOT, worker_environment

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
