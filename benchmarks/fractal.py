"""Time the float16 product in fractal layouts against the plain one. Run nothing else meanwhile."""

import sys
from dataclasses import replace
from functools import partial

import hybrid
from benchmarks import report
from benchmarks.peers import OURS, Adapter
from benchmarks.results import Results
from benchmarks.rounds import parse_rounds, run_in_one_process
from benchmarks.tables.core import CORE, Array, Workload
from hybrid.library import fractal_matmul

SUITE = "benchmarks.fractal:PRODUCTS"
ADAPTER = Adapter(lambda row, workload: {"kernel": workload.kernel})
PLAIN = CORE["matmul_f16"]

# A layout's axes: capitals count blocks of rows and of columns, small letters the rows and columns in a block.
AXES = {"zZ": "RCrc", "zN": "CRrc", "nZ": "RCcr", "nN": "CRcr"}
LAYOUTS = ("zZ nZ zN", "zZ nZ zZ", "zN nZ zN", "zZ zZ zN", "zZ zN zN", "nN nZ zN", "nZ nN nN")


def fractal(left: str, right: str, result: str) -> Workload:
    def reference(xp, x: Array, y: Array) -> Array:
        in_x, in_y = AXES[left].translate(str.maketrans("Cc", "Kk")), AXES[right].translate(str.maketrans("Rr", "Kk"))
        return xp.einsum(f"{in_x},{in_y}->{AXES[result]}", x, y, optimize=True)

    kernel = partial(fractal_matmul, left_format=left, right_format=right, out_format=result)
    return Workload(kernel, reference, [(64, 64, 16, 16)] * 2, [(2, 2, 16, 16)] * 2, "float16")


PRODUCTS = {
    "plain": replace(PLAIN, kernel=hybrid.kernel(PLAIN.kernel)),
    **{"{} x {} -> {}".format(*names.split()): fractal(*names.split()) for names in LAYOUTS},
}


def table(results: Results) -> str:
    cells = {row: results.cell(row, OURS) for row in results.rows}
    plain = cells["plain"].seconds
    body = [
        [row, report.milliseconds(m), report.ratio_text(plain / m.seconds if plain and m.seconds else None)]
        for row, m in cells.items()
    ]
    return report.paragraphs(
        "The float16 product, 1024x1024x1024. Speed is relative to the plain product's.",
        report.markdown_table(["layouts", "ms", "speed"], body),
        report.failures(results),
    )


def main(arguments: list[str]) -> int:
    rounds = parse_rounds(arguments, "fractal", __doc__, default=5)
    results = run_in_one_process(SUITE, list(PRODUCTS), "benchmarks.fractal:ADAPTER", rounds)
    print(report.paragraphs(table(results), report.setting([OURS], rounds)))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
