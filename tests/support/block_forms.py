"""Programs in block form, written by hand so that they do not depend on what the planner chooses today.

A loop's name gives its kind: `b...` is BLOCK, `t64...` is THREAD with a width of 64, `v4...` is VECTOR, `u4...` is
UNROLL and `m...` is MATRIX. Updates of a tensor whose name ends in `_atomic` are atomic.
"""

import re
from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import transform
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.pipeline import run_passes
from hybrid.transforms.passes.reductions import recognise_reductions
from hybrid.transforms.passes.scalars import inline_scalars
from hybrid.transforms.passes.simplify import simplify
from hybrid.transforms.passes.storage import privatise, remove_dead_fills
from tests.support.stages import translated

KINDS = {"b": LoopKind.BLOCK, "t": LoopKind.THREAD, "v": LoopKind.VECTOR, "u": LoopKind.UNROLL, "m": LoopKind.MATRIX}
_PROVE = (simplify, remove_proved_checks, privatise, inline_scalars)
CASES = {}


def block_form(function, *args, strict=False):
    def kind(node):
        if isinstance(node, ir.For) and (named := re.fullmatch(r"([btvum])(\d*)[a-z]?(_\d+)?", node.name)):
            return replace(node, kind=KINDS[named[1]], width=int(named[2] or 1))
        return node

    def atomic(node):
        return replace(node, atomic=True) if isinstance(node, ir.Update) and "_atomic" in node.buffer.name else node

    program = translated(function, *args, strict=strict)
    passes = (*_PROVE, *_PROVE, simplify, recognise_reductions, remove_dead_fills)
    program = run_passes(replace(program, body=transform(program.body, kind)), passes)
    return replace(program, body=transform(program.body, atomic))


def floats(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def integers(high, *shape, dtype="int32"):
    return np.random.default_rng(high).integers(0, high, shape).astype(dtype)


def case(*inputs, barriers=0, name=None):
    def register(function):
        CASES[name or function.__name__] = function, inputs, barriers
        return function

    return register


def built(name):
    function, inputs, _ = CASES[name]
    return block_form(function, *inputs), inputs


@case(floats(3, 50))
def strided_phase(x):
    y = output_tensor(x.shape, x.dtype)
    for b in range(3):
        for t16 in range(50):
            y[b, t16] = x[b, t16] * 2 + b
    return y


@case(floats(8, 12), barriers=1)
def transpose_in_tiles(x):
    y = output_tensor((12, 8), x.dtype)
    for bi in range(2):
        for bj in range(3):
            tile = allocate((4, 5), x.dtype)
            for t16i in range(4):
                for t16j in range(4):
                    tile[t16i, t16j] = x[4 * bi + t16i, 4 * bj + t16j]
            for t16k in range(4):
                for t16l in range(4):
                    y[4 * bj + t16k, 4 * bi + t16l] = tile[t16l, t16k]
    return y


@case(floats(8, 12), floats(12, 8), barriers=2)
def tiled_product(p, q):
    r = output_tensor((8, 8), p.dtype)
    for b in range(1):
        acc = allocate((8, 8), p.dtype)
        for t64i in range(8):
            for t64j in range(8):
                acc[t64i, t64j] = 0.0
        for step in range(3):
            left = allocate((8, 4), p.dtype)
            right = allocate((4, 8), p.dtype)
            for t32 in range(32):
                left[t32 // 4, t32 % 4] = p[t32 // 4, 4 * step + t32 % 4]
            for t8 in range(8):
                for v4 in range(4):
                    right[t8 // 2, 4 * (t8 % 2) + v4] = q[4 * step + t8 // 2, 4 * (t8 % 2) + v4]
            for t64k in range(8):
                for t64l in range(8):
                    for k in range(4):
                        acc[t64k, t64l] += left[t64k, k] * right[k, t64l]
        for t64m in range(8):
            for t64n in range(8):
                r[t64m, t64n] = acc[t64m, t64n]
    return r


@case(floats(2, 150), barriers=2)
def normalise_rows(x):
    y = output_tensor(x.shape, x.dtype)
    for b in range(2):
        peak = x[b, 0]
        for t96a in range(150):
            peak = max(peak, x[b, t96a])
        total = 0.0
        for t96b in range(150):
            y[b, t96b] = exp(x[b, t96b] - peak)
            total += y[b, t96b]
        for t96c in range(150):
            y[b, t96c] = y[b, t96c] / total
    return y


@case(floats(4, 64), barriers=2)
def reduction_in_a_loop(x):
    y = output_tensor((4,), x.dtype)
    for b in range(1):
        for row in range(4):
            total = 0.0
            for t64 in range(64):
                total += x[row, t64]
            y[row] = total
    return y


@case(floats(11, 13))
def short_rows(x):
    y = output_tensor(x.shape, x.dtype)
    for b in range(1):
        for t16 in range(11):
            total = 0.0
            for t4a in range(13):
                total += x[t16, t4a]
            for t4b in range(13):
                y[t16, t4b] = x[t16, t4b] - total
    return y


@case(floats(7, 8), barriers=2)
def reversed_rows(x):
    y = output_tensor(x.shape, x.dtype)
    for b in range(1):
        for t24 in range(7):
            row = allocate((8,), x.dtype)
            for t8a in range(8):
                row[t8a] = x[t24, t8a]
            for t8b in range(8):
                y[t24, t8b] = row[7 - t8b]
    return y


@case(floats(6, 9), barriers=1)
def reduction_over_teams(x):
    y = output_tensor((1,), x.dtype)
    for b in range(1):
        overall = 0.0
        for t64 in range(6):
            peak = x[t64, 0]
            for t16 in range(9):
                peak = max(peak, x[t64, t16])
            overall += peak
        y[0] = overall
    return y


@case(integers(9, 32), barriers=2)
def doubling_scan(x):
    for b in range(1):
        distance = 1
        while distance < 32:
            earlier = allocate((32,), x.dtype)
            for t32a in range(32):
                earlier[t32a] = x[(t32a - distance) % 32] if t32a >= distance else 0
            for t32b in range(32):
                x[t32b] += earlier[t32b]
            distance = 2 * distance & 63
    return x


@case(floats(2, 40), barriers=1)
def scalar_from_one_thread(x):
    y = output_tensor(x.shape, x.dtype)
    for b in range(2):
        for t64a in range(40):
            if t64a == 7:
                y[b, 0] = x[b, t64a]
        for t64b in range(1, 40):
            y[b, t64b] = x[b, t64b] * y[b, 0]
    return y


@case(integers(6, 3, 40), np.zeros(6, "int32"), barriers=2)
def histogram(x, counts_atomic):
    for b in range(3):
        own_atomic = allocate((6,), "int32")
        for t32a in range(6):
            own_atomic[t32a] = 0
        for t32b in range(40):
            own_atomic[abs(x[b, t32b]) % 6] += 1
        for t32c in range(6):
            counts_atomic[t32c] += own_atomic[t32c]
    return counts_atomic


@case(floats(37))
def guarded_vectors(x):
    y = output_tensor(x.shape, x.dtype)
    for b in range(2):
        for t8 in range(8):
            for v4 in range(4):
                if 32 * b + 4 * t8 + v4 < 37:
                    twice = x[32 * b + 4 * t8 + v4] * 2
                    if twice < 0:
                        twice = -twice
                    y[32 * b + 4 * t8 + v4] = twice
    return y


@case(floats(3, 12, dtype="float16"))
def padded_rows(x):
    y = output_tensor((4, 16), x.dtype)
    for b in range(1):
        for t4 in range(4):
            for v4 in range(16):
                if t4 < 3 and v4 < 10:
                    y[t4, v4] = x[t4, v4]
                else:
                    y[t4, v4] = 0.0
    return y


@case(floats(5, 8), integers(5, 3))
def gathered_rows(x, index):
    y = output_tensor((3, 8), x.dtype)
    for b in range(3):
        row = index[b]
        for t2 in range(2):
            for v4 in range(4):
                y[b, 4 * t2 + v4] = x[row, 4 * t2 + v4]
    return y


@case(floats(3, 24, dtype="float16"), integers(99, 3, 24, dtype="int8"), floats(3, 24, dtype="float64"))
def vectors_of_each_size(x, n, total):
    y = output_tensor(x.shape, x.dtype)
    for b in range(1):
        for t4 in range(3):
            for v8 in range(24):
                y[t4, v8] = x[t4, v8]
                n[t4, v8] += n[t4, v8] // 3
                total[t4, v8] += x[t4, v8]
    return y


@case(floats(4, 20))
def sweeps_on_the_host(x):
    for step in range(1, 4):
        for b in range(2):
            for t32 in range(10):
                x[step, 10 * b + t32] += x[step - 1, 19 - 10 * b - t32]
    if x[3, 0] > x[3, 1]:
        x[0, 0] = 5.0
    return x


@case(floats(3, 6))
def jumps_in_blocks_and_threads(x):
    for b in range(3):
        for k in range(2):
            x[b, 5] += k
            if b == 1:
                break
    for bc in range(3):
        for t4 in range(6):
            for k in range(4):
                if x[bc, t4] > k:
                    break
                x[bc, t4] -= 1
    return x


TENSOR_CORES = """
def tensor_cores(p, q):
    r = output_tensor((30, 16), "float32")
    for b in range(1):
        acc = allocate((2, 2, 16, 8), "float32")
        for t64a in range(2):
            for tile in range(2):
                for ma in range(16):
                    for j in range(8):
                        acc[t64a, tile, ma, j] = 1.0
        left = allocate((32, 32 + {padding}), p.dtype)
        right = allocate((32, 32 + {padding}), p.dtype)
        for t64i in range(32):
            for t64j in range(32):
                left[t64i, t64j] = p[t64i, t64j]
                right[t64i, t64j] = q[t64i, t64j]
        for t64b in range(2):
            for tile in range(2):
                for mb in range(16):
                    for j in range(8):
                        for k in range(16):
                            acc[t64b, tile, mb, j] += float32(left[{left}]) * float32(right[{right}])
        for t64c in range(2):
            for tile in range(2):
                for mc in range(16):
                    for j in range(8):
                        if 16 * t64c + mc < 30:
                            r[16 * t64c + mc, 8 * tile + j] = acc[t64c, tile, mc, j]
    return r
"""
_ROW, _COLUMN, _DEPTH = "16 * t64b + mb", "8 * tile + j", "16 + k"
for _name, _dtype, _padding, _left, _right in (
    ("mma_rows_by_columns", "float16", 8, f"{_ROW}, {_DEPTH}", f"{_DEPTH}, {_COLUMN}"),
    ("mma_transposed", bfloat16, 8, f"{_DEPTH}, {_ROW}", f"{_COLUMN}, {_DEPTH}"),
    ("mma_unaligned", "float16", 1, f"{_ROW}, {_DEPTH}", f"{_DEPTH}, {_COLUMN}"),
):
    _inputs = floats(32, 32, dtype=_dtype), floats(32, 32, dtype=_dtype)[::-1].copy()
    case(*_inputs, barriers=1, name=_name)(TENSOR_CORES.format(padding=_padding, left=_left, right=_right))


@case(floats(12), np.arange(240).reshape(6, 40) % 12, barriers=None)
def lookups_then_reductions(table, index):
    y = output_tensor((2, 3), table.dtype)
    for b in range(2):
        for row in range(3):
            total = 0.0
            for t64 in range(40):
                total += table[index[3 * b + row, t64]]
            y[b, row] = total
    return y


@case(floats(12), np.arange(240).reshape(6, 40) % 12, barriers=None)
def lookups_in_teams(table, index):
    y = output_tensor((1,), table.dtype)
    for b in range(1):
        overall = 0.0
        for t32 in range(6):
            peak = table[0]
            for t8 in range(40):
                peak = max(peak, table[index[t32, t8]])
            overall += peak
        y[0] = overall
    return y


@case(np.arange(1, 13), np.arange(240).reshape(6, 40) % 12, barriers=None)
def lookups_that_end_a_loop(table, index):
    """With rubbish for a step, in shared memory or in a temporary, the loops would not end."""
    y = output_tensor((6, 40), table.dtype)
    steps = allocate((6, 40), table.dtype)
    for b in range(6):
        own = allocate((40,), table.dtype)
        for t64a in range(40):
            own[t64a] = table[index[b, t64a]]
        for t64b in range(40):
            left = 30
            while left > 0:
                left -= own[39 - t64b]
            steps[b, t64b] = 78 - left
    for bc in range(6):
        for t64c in range(40):
            y[bc, t64c] = 0
            while steps[5 - bc, t64c] == 77:
                y[bc, t64c] += 1
    return y


FAULTING = [name for name in CASES if name.startswith("lookups")]


def with_a_stray_index(name, cell):
    program, (table, index) = built(name)
    index = index.copy()
    index[cell] = 12
    return program, (table, index)


def reductions(dtype, atomic):
    """Each of the dtype's reducers over two warps: into a scalar, or atomically into neighbouring cells."""
    t, reducers = ir.Var("t"), [row.name for row in OPERATORS.values() if row.identity and row.takes(dtype)]
    x, y = ir.Buffer("x", dtype, (ir.Const(40),)), ir.Buffer("y", dtype, (ir.Const(len(reducers)),))
    cells = [ir.Load(y, (ir.Const(number),)) for number in range(len(reducers))]
    totals = cells if atomic else [ir.Load(ir.Buffer(f"total_{name}", dtype)) for name in reducers]
    terms = (
        ir.Update(c.buffer, c.indices, ir.Load(x, (t,)), op, atomic) for c, op in zip(totals, reducers, strict=True)
    )
    body = (ir.For(t, build.ZERO, x.shape[0], tuple(terms), LoopKind.THREAD, 64),)
    for total, cell in () if atomic else zip(totals, cells, strict=True):
        body = (ir.Allocate(total.buffer), ir.Store(total.buffer, (), cell), *body, ir.Store(y, cell.indices, total))
    program = ir.Program("reductions", (x, y), (), (ir.For(ir.Var("b"), build.ZERO, build.ONE, body, LoopKind.BLOCK),))
    values = np.resize([1, -1, 3, 1, -5, 1, 1], 40) * (np.arange(40) != 33 if dtype is BOOL else 1)
    return program, (values.astype(dtype.numpy), np.ones(len(reducers), dtype.numpy))
