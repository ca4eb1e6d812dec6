"""How fast the workloads run when their first extent is a run-time size, beside code for the exact shapes."""

import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.measure import median_seconds
from benchmarks.tables.core import CORE

ROUNDS, BUDGET = 5, 0.1
# The arguments that share the batch axis, where that is not the first alone.
BATCHED = {"batched_matmul": (0, 1), "bias_gelu": (0, 2), "gather": (1,), "attention": (0, 1, 2)}


def first_rows(name: str, inputs: Sequence[np.ndarray], rows: int) -> list[np.ndarray]:
    return [x[:rows] if number in BATCHED.get(name, (0,)) else x for number, x in enumerate(inputs)]


def ratio(name: str, inputs: Sequence[np.ndarray]) -> float:
    """The exact variant's time over the general one's."""
    work = CORE[name]
    exact, general = hybrid.kernel(work.kernel), hybrid.kernel(work.kernel)
    rows = len(inputs[BATCHED.get(name, (0,))[0]])
    for fewer in (1, 2):
        general.compile(*first_rows(name, inputs, rows - fewer))
    if "size" not in general.compile(*inputs).ir.splitlines()[0] or work.error(general(*inputs), inputs) > 1:
        sys.exit(f"{name} did not get a right variant with run-time sizes")
    exact.compile(*inputs)
    rounds = [[median_seconds(partial(k, *inputs), BUDGET)[0] for k in (exact, general)] for _ in range(ROUNDS)]
    fastest = np.min(rounds, axis=0)
    return float(fastest[0] / fastest[1])


def main(names: Sequence[str]) -> None:
    body = []
    for name in names or CORE:
        inputs = CORE[name].inputs()
        rows = len(inputs[BATCHED.get(name, (0,))[0]])
        smaller = first_rows(name, inputs, max(5, rows // 10))
        body.append([name, report.ratio_text(ratio(name, inputs)), report.ratio_text(ratio(name, smaller))])
    table = report.markdown_table(["workload", "full batch", "a tenth, or 5"], body)
    print(report.paragraphs(__doc__, table, report.setting([], ROUNDS)))


if __name__ == "__main__":
    main(sys.argv[1:])
