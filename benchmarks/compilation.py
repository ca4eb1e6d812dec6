"""How long compiling takes: for growing kernels, and for a first call in a new process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import hybrid
from benchmarks import report

ROUNDS = 3
LENGTHS = (20, 200)
FIRST_CALL = """
import time
start = time.perf_counter()
import numpy as np, hybrid
from benchmarks.workloads import matmul
a = np.ones((1024, 1024), "float32")
assert hybrid.kernel(matmul)(a, a)[5, 7] == 1024
print(time.perf_counter() - start)
"""


def scalar_chain(length: int) -> list[str]:
    steps = [f"  v = v * x[i, (j + {n}) % 64] + {n}.5" for n in range(length)]
    return ["for i in range(len(x)):", " for j in range(64):", "  v = 1.0", *steps, "  y[i, j] = v"]


def stores(length: int) -> list[str]:
    return ["for i in range(len(x)):", *(f" y[i, {n}] = x[i, {n}] * y[i, {n + 1}] + {n}" for n in range(length))]


def nests(length: int) -> list[str]:
    nest = ["for i in range(1, len(x)):", " for j in range(x.shape[1]):"]
    return [line for n in range(length) for line in (*nest, f"  y[i, j] = y[i - 1, j] * {n}.5 + x[i, j]")]


def compile_seconds(body: Callable[[int], list[str]], length: int) -> float:
    lines = ["def f(x):", *(f" {line}" for line in ["y = output_tensor(x.shape, x.dtype)", *body(length), "return y"])]
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["HYBRID_CACHE_DIR"] = empty_cache
        start = time.perf_counter()
        hybrid.kernel("\n".join(lines)).compile(np.ones((512, 256), "float32"))
        return time.perf_counter() - start


def first_calls() -> list[float]:
    """With an empty cache, and then with what that left."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"HYBRID_CACHE_DIR": cache}
        return [float(subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)) for _ in range(2)]


def main() -> None:
    compile_seconds(stores, 1)  # imports numba
    rows = []
    for label, body in (("scalar statements in a nest", scalar_chain), ("stores in a loop", stores), ("nests", nests)):
        short, long = (min(compile_seconds(body, length) for _ in range(ROUNDS)) for length in LENGTHS)
        rows.append([label, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}x"])
    cold, warm = np.min([first_calls() for _ in range(ROUNDS)], axis=0)
    print(
        report.paragraphs(
            "Seconds to compile, by the number of statements.",
            report.markdown_table(["kernel", *map(str, LENGTHS), "growth"], rows),
            f"First call of matmul in a new process, imports included: {cold:.2f} s cold, {warm:.2f} s from the cache.",
            f"Each time is the best of {ROUNDS}.\nHardware: {report.hardware()}.",
        )
    )


if __name__ == "__main__":
    main()
