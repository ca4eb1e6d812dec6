"""Time one float32 matrix product from each frontend, and scheduled by hand, beside NumPy. Run nothing else."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

import hybrid
from benchmarks import report
from benchmarks.peers import OURS, PEERS, Adapter, Formulations, Peer
from benchmarks.rounds import parse_rounds, run_rounds
from benchmarks.tables.core import CORE, Array, Workload
from hybrid import te

TILE_ROWS, TILE_COLUMNS = 4, 64


def expression(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "c")


def built(inputs, attrs):
    (rows, terms), columns = inputs[0].shape, inputs[1].shape[1]

    def body(ins, outs):
        ib = hybrid.ir_builder.create()
        a, b, c = map(ib.buffer_ptr, (*ins, *outs))
        with ib.for_range(0, rows) as i, ib.for_range(0, columns) as j, ib.for_range(0, terms) as k:
            c[i * columns + j] += a[i * terms + k] * b[k * columns + j]
        return ib.get()

    return te.extern((rows, columns), list(inputs), body)


@cache
def _scheduled(rows: int, terms: int, columns: int) -> Callable[..., None]:
    a, b = te.placeholder((rows, terms), name="a"), te.placeholder((terms, columns), name="b")
    panels = (columns // TILE_COLUMNS, terms, TILE_COLUMNS)
    packed = te.compute(panels, lambda panel, k, lane: b[k, panel * TILE_COLUMNS + lane], "packed")
    k = te.reduce_axis((0, terms), "k")
    c = te.compute(
        (rows, columns), lambda i, j: te.sum(a[i, k] * packed[j // TILE_COLUMNS, k, j % TILE_COLUMNS], axis=k), "c"
    )

    s = te.create_schedule(c.op)
    tile = s.cache_write(c, "local")
    down, across, row, lane = s[c].tile(*c.op.axis, TILE_ROWS, TILE_COLUMNS)
    s[c].reorder(across, down)
    s[c].parallel(across)
    s[c].unroll(row)
    s[c].vectorize(lane)

    s[tile].compute_at(s[c], down)
    row, lane = s[tile].op.axis
    pair, term = s[tile].split(k, 2)
    s[tile].reorder(pair, term, row, lane)
    s[tile].unroll(term)
    s[tile].unroll(row)
    s[tile].vectorize(lane)

    s[packed].compute_at(s[c], across)
    s[packed].vectorize(packed.op.axis[2])
    return hybrid.build(s, [a, b, c])


def by_hand(a: Array, b: Array) -> Array:
    c = np.empty((a.shape[0], b.shape[1]), a.dtype)
    _scheduled(*a.shape, b.shape[1])(a, b, c)
    return c


TEXTBOOK = replace(CORE["matmul"], small=[(7, 19), (19, 2 * TILE_COLUMNS)])
PRODUCTS = {
    "hybrid script": TEXTBOOK,
    "te, no schedule": replace(TEXTBOOK, kernel=expression),
    "ir_builder, flat indices": replace(TEXTBOOK, kernel=built),
    "te, scheduled by hand": replace(TEXTBOOK, kernel=by_hand),
}
_kernel = cache(hybrid.kernel)


def _formulations(row: str, workload: Workload) -> Formulations:
    return {"": by_hand if workload.kernel is by_hand else _kernel(workload.kernel)}


ADAPTER = Adapter(_formulations)


def main(arguments: list[str]) -> int:
    rounds = parse_rounds(arguments, "frontends", __doc__, default=3)
    peers = {"numpy": PEERS["numpy"], OURS: Peer("hybrid", "benchmarks.frontends:ADAPTER")}
    results = run_rounds("benchmarks.frontends:PRODUCTS", list(PRODUCTS), peers, rounds)
    print(report.paragraphs(report.comparison(results), report.setting(list(peers), rounds)))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
