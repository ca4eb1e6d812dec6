"""Time one float32 matrix product in many spellings. Run nothing else meanwhile."""

import sys
from dataclasses import replace

from benchmarks import report
from benchmarks.peers import OURS, PEERS
from benchmarks.results import Results
from benchmarks.rounds import parse_rounds, run_in_one_process
from benchmarks.tables.core import CORE, Transposed, Workload
from hybrid import output_tensor


def ijk(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def ikj(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def jik(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for j in range(b.shape[1]):
        for i in range(a.shape[0]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def jki(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for j in range(b.shape[1]):
        for k in range(a.shape[1]):
            for i in range(a.shape[0]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def kij(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for k in range(a.shape[1]):
        for i in range(a.shape[0]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def kji(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for k in range(a.shape[1]):
        for j in range(b.shape[1]):
            for i in range(a.shape[0]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def left_transposed(a, b):
    c = output_tensor((a.shape[1], b.shape[1]), a.dtype)
    for i in range(a.shape[1]):
        for j in range(b.shape[1]):
            for k in range(a.shape[0]):
                c[i, j] += a[k, i] * b[k, j]
    return c


def right_transposed(a, b):
    c = output_tensor((a.shape[0], b.shape[0]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[0]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[j, k]
    return c


SUITE = "benchmarks.products:PRODUCTS"
TEXTBOOK = CORE["matmul"]
SQUARE = (1024, 1024)
OPERATIONS = 2 * 1024**3

PRODUCTS = {
    "textbook": TEXTBOOK,
    **{f"order {kernel.__name__}": replace(TEXTBOOK, kernel=kernel) for kernel in (ijk, ikj, jik, jki, kij, kji)},
    "a[k, i]": Workload(left_transposed, lambda xp, a, b: a.T @ b, [SQUARE] * 2, [(19, 7), (19, 37)]),
    "b[j, k]": Workload(right_transposed, lambda xp, a, b: a @ b.T, [SQUARE] * 2, [(7, 19), (37, 19)]),
    "view a.T": replace(TEXTBOOK, shapes=[Transposed(SQUARE), SQUARE], small=[Transposed((7, 19)), (19, 37)]),
    "view b.T": replace(TEXTBOOK, shapes=[SQUARE, Transposed(SQUARE)], small=[(7, 19), Transposed((19, 37))]),
}


def table(results: Results) -> str:
    cells = {row: results.cell(row, OURS) for row in results.rows}
    textbook = cells["textbook"].seconds
    body = [
        [
            row,
            report.milliseconds(m),
            f"{OPERATIONS / m.seconds / 1e9:.0f}" if m.seconds else "n/a",
            report.ratio_text(m.seconds / textbook if m.seconds and textbook else None),
        ]
        for row, m in cells.items()
    ]
    return report.paragraphs(
        "The 1024³ float32 product. Time is relative to the textbook kernel's.",
        report.markdown_table(["product", "ms", "GFLOP/s", "time"], body),
        report.failures(results),
    )


def main(arguments: list[str]) -> int:
    rounds = parse_rounds(arguments, "products", __doc__, default=5)
    results = run_in_one_process(SUITE, list(PRODUCTS), PEERS[OURS].adapter, rounds)
    print(report.paragraphs(table(results), report.setting([OURS], rounds)))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
