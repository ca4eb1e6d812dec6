"""One matrix product: in many spellings, from each frontend, in fractal layouts, and at several sizes."""

import platform
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.random import Generator

import hybrid
from benchmarks.rows import (
    Array,
    Row,
)
from benchmarks.tables.core import CORE
from hybrid import te
from hybrid.library import fractal_matmul

TILE_ROWS, TILE_COLUMNS = 4, 64
# A layout's axes: capitals count blocks of rows and of columns, small letters the rows and columns in a block.
AXES = {"zZ": "RCrc", "zN": "CRrc", "nZ": "RCcr", "nN": "CRcr"}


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


def _spelled(order: str = "ijk", left: str = "i, k", right: str = "k, j") -> Row:
    """The product with its loops in this order, and with these subscripts."""
    a, b = left.split(", "), right.split(", ")
    extents = {"i": f"a.shape[{a.index('i')}]", "j": f"b.shape[{b.index('j')}]", "k": f"a.shape[{a.index('k')}]"}
    lines = [
        f"c = output_tensor(({extents['i']}, {extents['j']}), a.dtype)",
        *(f"{' ' * depth}for {axis} in range({extents[axis]}):" for depth, axis in enumerate(order)),
        f"   c[i, j] += a[{left}] * b[{right}]",
        "return c",
    ]
    small = [tuple({"i": 7, "j": 37, "k": 19}[axis] for axis in axes) for axes in (a, b)]
    reference = partial(np.einsum, f"{''.join(a)},{''.join(b)}->ij", optimize=True)
    return replace(_TEXTBOOK, kernel="\n ".join(["def product(a, b):", *lines]), small=small, reference=reference)


def _transposed(rows: int, columns: int) -> Callable[[Generator], Array]:
    return lambda rng: rng.standard_normal((columns, rows), "float32").T


def _fractal(left: str, right: str, result: str) -> Row:
    in_x, in_y = AXES[left].translate(str.maketrans("Cc", "Kk")), AXES[right].translate(str.maketrans("Rr", "Kk"))
    return CORE["matmul_f16"].against(
        kernel=partial(fractal_matmul, left_format=left, right_format=right, out_format=result),
        shapes=[(64, 64, 16, 16)] * 2,
        small=[(2, 2, 16, 16)] * 2,
        reference=partial(np.einsum, f"{in_x},{in_y}->{AXES[result]}", optimize=True),
        routes=["call"],
        baseline="plain",
        operations=None,
    )


def _sized(m: int, k: int, n: int, target: float) -> Row:
    return CORE["matmul"].against("numpy", shapes=[(m, k), (k, n)], target=target)


_TEXTBOOK, _SQUARE = CORE["matmul"].against(baseline="textbook"), (1024, 1024)
SPELLINGS = {
    "textbook": _TEXTBOOK,
    **{f"order_{order}": _spelled(order) for order in ("ijk", "ikj", "jik", "jki", "kij", "kji")},
    "a[k,i]": _spelled(left="k, i"),
    "b[j,k]": _spelled(right="j, k"),
    "view_a.T": replace(_TEXTBOOK, shapes=[_transposed(*_SQUARE), _SQUARE], small=[_transposed(7, 19), (19, 37)]),
    "view_b.T": replace(_TEXTBOOK, shapes=[_SQUARE, _transposed(*_SQUARE)], small=[(7, 19), _transposed(19, 37)]),
}

_SCRIPT = CORE["matmul"].against("numpy", small=[(7, 19), (19, 2 * TILE_COLUMNS)])
FRONTENDS = {
    "script": _SCRIPT,
    "te": replace(_SCRIPT, kernel=expression),
    "ir_builder": replace(_SCRIPT, kernel=built),
    "te_scheduled_by_hand": replace(_SCRIPT, kernel=by_hand, routes=["call"]),
}

_LAYOUTS = ("zZ_nZ_zN", "zZ_nZ_zZ", "zN_nZ_zN", "zZ_zZ_zN", "zZ_zN_zN", "nN_nZ_zN", "nZ_nN_nN")  # left, right, result
FRACTAL = {"plain": CORE["matmul_f16"].against(), **{names: _fractal(*names.split("_")) for names in _LAYOUTS}}

_SIZES = {"256": (256,) * 3, "1024": (1024,) * 3, "4096": (4096,) * 3, "1000x777x515": (1000, 777, 515)}
SIZES = {name: _sized(*sizes, 0.95) for name, sizes in _SIZES.items()}
AVX2 = {
    name: _sized(*sizes, 0.8) for name, sizes in _SIZES.items() if name != "4096" and platform.machine() == "x86_64"
}
