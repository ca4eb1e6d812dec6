"""Copies between strided arrays on one device.

No planner takes part, as one schedule suits every copy: each block moves a tile. Where the two arrays are laid out in
different orders, the tile goes through shared memory, so that both the loads and the stores are coalesced.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from hybrid.codegen.cuda.abi import Module
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.runtime import native, store
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.builds import generated
from hybrid.runtime.cuda.interface import Device, Stream
from hybrid.runtime.cuda.scripts import Frames, LoadedModule, Script

_THREADS = 256
_TILE_BITS = 10  # a tile has up to 2**10 elements
_WIDEST = 8  # bytes in an element

Strides = tuple[int, ...]


class _Axis(NamedTuple):
    extent: int
    source: int  # strides
    target: int


class _Tiling(NamedTuple):
    """All that a copy's code depends on. The axes are in the target's order, the fastest last."""

    itemsize: int
    tile: tuple[int, ...]
    source_order: tuple[int, ...]


_scripts: BoundedCache[tuple[object, ...], Script] = BoundedCache(1024)
_modules: BoundedCache[tuple[Device, _Tiling], LoadedModule] = BoundedCache(64)


def strided_copy(
    device: Device,
    shape: tuple[int, ...],
    itemsize: int,
    source: tuple[int, Strides],
    target: tuple[int, Strides],
    stream: Stream,
) -> None:
    """Each array is an address and its strides in bytes. They are not empty, and do not overlap."""
    (source_address, source_strides), (target_address, target_strides) = source, target
    alignment = math.gcd(_WIDEST, source_address, target_address)
    key = device, shape, itemsize, source_strides, target_strides, alignment
    if (script := _scripts.get(key)) is None:
        axes = [_Axis(*each) for each in zip(shape, source_strides, target_strides, strict=True)]
        script = _scripts[key] = _script(device, *_simplified(axes, itemsize, alignment))
    script.run(script.frames.filled((source_address, target_address)), stream)


def _simplified(axes: Sequence[_Axis], itemsize: int, alignment: int) -> tuple[list[_Axis], int]:
    """The same copy with the fewest axes and the widest elements, and their size. Its strides count those."""
    merged = [_Axis(itemsize, 1, 1)]  # the bytes of an element are an axis too
    for axis in sorted((axis for axis in axes if axis.extent > 1), key=lambda axis: abs(axis.target)):
        inner = merged[0]
        if (axis.source, axis.target) == (inner.extent * inner.source, inner.extent * inner.target):
            merged[0] = inner._replace(extent=inner.extent * axis.extent)
        else:
            merged.insert(0, axis)
    *outer, run = merged
    size = math.gcd(alignment, run.extent, *(stride for axis in outer for stride in (axis.source, axis.target)))
    outer = [_Axis(axis.extent, axis.source // size, axis.target // size) for axis in outer]
    return outer if outer and run.extent == size else [*outer, _Axis(run.extent // size, 1, 1)], size


def _script(device: Device, axes: Sequence[_Axis], itemsize: int) -> Script:
    target_order = range(len(axes))
    # A broadcast axis counts as the slowest: nothing is gained by reading along it.
    source_order = sorted(target_order, key=lambda at: -(abs(axes[at].source) or math.inf))
    if source_order[-1] == target_order[-1] or not axes[-1].source:
        source_order = list(target_order)
    tile = [1] * len(axes)
    for order in islice(cycle((target_order, source_order)), _TILE_BITS):
        if short := [at for at in order if tile[at] < axes[at].extent]:
            tile[short[-1]] *= 2
    tiling = _Tiling(itemsize, tuple(tile), tuple(source_order))
    if (module := _modules.get((device, tiling))) is None:
        program = _program(tiling)
        module = _modules[device, tiling] = LoadedModule(_generated(program), Frames(program), device)
    values = {f"{name}{at}": value for at, axis in enumerate(axes) for name, value in axis._asdict().items()}
    script = module.script(values)
    assert script is not None
    return script


def _generated(program: ir.Program) -> Module:
    with native.compiling():
        key = store.key_of(repr(program), (*store.SOURCES, "transforms"))
        return store.remembered(key, lambda: generated(program, general=True))


def _program(tiling: _Tiling) -> ir.Program:
    """In block form. The strides are variables that a script binds, as it does the extents."""
    itemsize, tile, source_order = tiling
    target_order, dtype = tuple(range(len(tile))), DType(f"uint{8 * itemsize}")
    shape, source_strides, target_strides, blocks = (
        tuple(ir.Var(f"{name}{at}") for at in target_order) for name in (*_Axis._fields, "block")
    )
    source = ir.Buffer("source", dtype, shape, source_strides)
    target = ir.Buffer("target", dtype, shape, target_strides)
    staged, threads = _shared_tile(tiling, dtype), min(_THREADS, math.prod(tile))
    corner = tuple(map(linear.mul, blocks, tile))

    def within(indices: Iterable[ir.Expr]) -> ir.Expr:
        return build.all_of(build.op("lt", *pair) for pair in zip(indices, shape, strict=True))

    def phase(reads: ir.Buffer, writes: ir.Buffer, order: Sequence[int], guarded: bool) -> ir.Stmt:
        local = tuple(ir.Var(f"{writes.name}_{'edge' if guarded else 'thread'}{at}") for at in target_order)
        indices = dict.fromkeys((source, target), tuple(map(linear.add, corner, local))) | {staged: local}
        stmt: ir.Stmt = ir.Store(writes, indices[writes], ir.Load(reads, indices[reads]))
        stmt = ir.If(within(indices[source]), (stmt,)) if guarded else stmt
        for at in reversed(order):
            stmt = ir.For(local[at], build.ZERO, ir.Const(tile[at]), (stmt,), ir.LoopKind.THREAD, threads)
        return stmt

    def step(reads: ir.Buffer, writes: ir.Buffer, order: Sequence[int]) -> ir.Stmt:
        """A whole tile needs no guards, so that a thread has all of its loads in flight at once."""
        is_whole = within(linear.add(first, length - 1) for first, length in zip(corner, tile, strict=True))
        return ir.If(is_whole, (phase(reads, writes, order, False),), (phase(reads, writes, order, True),))

    body: ir.Block = (step(source, target, target_order),)
    if source_order != target_order:
        body = ir.Allocate(staged), step(source, staged, source_order), step(staged, target, target_order)
    for at in reversed(target_order):
        body = (ir.For(blocks[at], build.ZERO, linear.ceil_div(shape[at], tile[at]), body, ir.LoopKind.BLOCK),)
    return ir.Program("copy", (source, target), (), body, sizes=tuple(zip(shape, tile, strict=True)), smallest_size=1)


def _shared_tile(tiling: _Tiling, dtype: DType) -> ir.Buffer:
    """In the source's order. The target's fastest axis has an odd stride, so that a warp reads from all the banks."""
    strides, span = {}, 1
    for at in reversed(tiling.source_order):
        strides[at] = span | (at == len(tiling.tile) - 1)
        span = strides[at] * tiling.tile[at]
    in_order = tuple(ir.Const(strides[at]) for at in sorted(strides))
    return ir.Buffer("tile", dtype, tuple(map(ir.Const, tiling.tile)), in_order, "shared")
