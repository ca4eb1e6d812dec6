"""How long compiling takes, as kernels grow."""

import os
import tempfile
import time
from collections.abc import Callable

import numpy as np

import hybrid
from benchmarks import report

ROUNDS = 3
LENGTHS = (20, 200)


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


def main() -> None:
    compile_seconds(stores, 1)  # imports numba
    rows = []
    for label, body in (("scalar statements in a nest", scalar_chain), ("stores in a loop", stores), ("nests", nests)):
        short, long = (min(compile_seconds(body, length) for _ in range(ROUNDS)) for length in LENGTHS)
        rows.append([label, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}x"])
    print(
        report.paragraphs(
            "Seconds to compile, by the number of statements.",
            report.markdown_table(["kernel", *map(str, LENGTHS), "growth"], rows),
            f"Each time is the best of {ROUNDS}.\nHardware: {report.hardware()}.",
        )
    )


if __name__ == "__main__":
    main()
