"""Time traced graphs, fused and unfused, beside torch.compile and jax.jit, and how long they take to compile."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.peers import OURS, PEERS, Adapter, Peer
from benchmarks.results import Results
from benchmarks.rounds import ROOT, parse_rounds, run_rounds
from benchmarks.tables.core import CORE, Workload
from hybrid import exp, ops, output_tensor
from hybrid.tracing.jit.jit import Jit

RIVALS = ("torch.compile", "jax.jit")
LENGTHS = (50, 500)


@hybrid.kernel
def swish(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] / (1 + exp(-1.702 * x[i, j]))
    return y


def _chain(xp, x, y):
    return xp.abs(xp.tanh(x * 1.5 + y) - 0.5) * x * 0.25 + 1.0


def residual_layernorm(x, residual, gain, bias):
    total = x + residual
    centred = total - total.mean(-1, keep_dims=True)
    return centred * ops.rsqrt((centred * centred).mean(-1, keep_dims=True) + 1e-5) * gain + bias


def _residual_layernorm(xp, x, residual, gain, bias):
    return CORE["layernorm"].reference(xp, x + residual, gain, bias)


def mlp(x, w1, b1, w2, b2):
    return swish(x @ w1 * 0.03125 + b1) @ w2 + b2


def _mlp(xp, x, w1, b1, w2, b2):
    hidden = x @ w1 * 0.03125 + b1
    return hidden / (1 + xp.exp(-1.702 * hidden)) @ w2 + b2


BATCH, ROW, WEIGHTS = (4096, 1024), (1024,), (1024, 1024)
GRAPHS = {
    "chain_of_8": Workload(lambda x, y: _chain(ops, x, y), _chain, [BATCH] * 2, [(5, 37)] * 2),
    "residual_layernorm": Workload(
        residual_layernorm, _residual_layernorm, [BATCH, BATCH, ROW, ROW], [(5, 37), (5, 37), (37,), (37,)]
    ),
    "mlp": Workload(mlp, _mlp, [BATCH, WEIGHTS, ROW, WEIGHTS, ROW], [(7, 19), (19, 37), (37,), (37, 9), (9,)]),
}
FUSED = Adapter(lambda row, workload: {"jit": hybrid.jit(workload.kernel)})
UNFUSED = Adapter(lambda row, workload: {"jit": Jit(workload.kernel, lambda: False)})
COLUMNS = {
    **{name: PEERS[name] for name in RIVALS},
    "unfused": Peer("hybrid", "benchmarks.tables.graphs:UNFUSED"),
    OURS: Peer("hybrid", "benchmarks.tables.graphs:FUSED"),
}


def speed_table(results: Results) -> str:
    def ratio(row: str, others: tuple[str, ...]) -> str:
        times = results.times(row)
        best = min((times[other] for other in others if other in times), default=None)
        return report.ratio_text(best / times[OURS] if best and OURS in times else None)

    body = [
        [
            row,
            *(report.milliseconds(results.cell(row, column)) for column in COLUMNS),
            ratio(row, ("unfused",)),
            ratio(row, RIVALS),
        ]
        for row in results.rows
    ]
    return report.paragraphs(
        f"Milliseconds per call on 4096x1024 float32. Each ratio is the other's time over {OURS}'s.",
        report.markdown_table(["graph", *COLUMNS, "against unfused", "against the best peer"], body),
        report.failures(results),
    )


def compile_seconds(nodes: int) -> float:
    """For random operators, so that no two groups can share a compile."""
    steps = [
        *(lambda x, y: x + y, lambda x, y: x * y, lambda x, y: x - 0.5, lambda x, y: ops.maximum(x, y)),
        *(lambda x, y: ops.tanh(x), lambda x, y: ops.abs(x), lambda x, y: swish(x), lambda x, y: ops.softmax(x)),
    ]

    def graph(x):
        values = [x, x]
        for choice in np.random.default_rng(0).integers(len(steps), size=nodes):
            values.append(steps[choice](values[-1], values[-2]))
        return values[-1]

    swish(np.ones((2, 2), "float32"))  # imports numba
    start = time.perf_counter()
    hybrid.jit(graph)(np.ones((512, 256), "float32"))
    return time.perf_counter() - start


def compile_table(rounds: int) -> str:
    def afresh(nodes: int) -> float:
        program = f"from benchmarks.tables.graphs import compile_seconds; print(compile_seconds({nodes}))"
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"HYBRID_CACHE_DIR": cache}
            return float(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment))

    short, long = (min(afresh(nodes) for _ in range(rounds)) for nodes in LENGTHS)
    return report.paragraphs(
        "Seconds for a graph's first call, with an empty cache, by the number of nodes.",
        report.markdown_table(
            [*map(str, LENGTHS), "growth"], [[f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}x"]]
        ),
    )


def main(arguments: list[str]) -> int:
    rounds = parse_rounds(arguments, "graphs", __doc__, default=3)
    results = run_rounds("benchmarks.tables.graphs:GRAPHS", list(GRAPHS), COLUMNS, rounds)
    print(report.paragraphs(speed_table(results), compile_table(rounds), report.setting([*RIVALS, OURS], rounds)))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
