"""Lets a reduction of `x[mask]` go through `x` under the mask, so that nothing has to be counted, found or copied.

    v = x[x > 0]            for i in range(n):
    (v * v).sum()               if x[i] > 0: total += x[i] * x[i]

The selection is still translated, and is dropped at the end if nothing else has used it.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from hybrid.frontends.script.values import Elementwise, View, buffers_read
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import map_blocks
from hybrid.ir.traversal import allocated, jumps, touched, written

Array = View | Elementwise


class _Writer(Protocol):
    block: list[ir.Stmt]
    region: object

    def last(self) -> ir.Stmt | None: ...
    def since(self, mark: ir.Stmt) -> list[ir.Stmt] | None: ...


@dataclass(frozen=True)
class Source:
    """A vector has the elements of `whole` at which a mask of the same shape holds."""

    whole: Array
    mask: Array


class Compactions:
    def __init__(self, writer: _Writer) -> None:
        self._writer = writer
        self._sources: dict[Array, tuple[Source, object, ir.Stmt]] = {}  # with the region and the statement before
        self._groups: list[list[ir.Stmt]] = []
        self.is_bypassed = False  # whether any reduction has gone to a source

    def note(self, vector: Array, source: Source | None) -> None:
        if source and (mark := self._writer.last()):
            self._sources[vector] = source, self._writer.region, mark

    def source_of(self, vector: object) -> Source | None:
        """None if there is none, or if either may have changed."""
        if not (self._sources and isinstance(vector, Array) and vector in self._sources):
            return None
        source, region, mark = self._sources[vector]
        since = self._writer.since(mark) if region is self._writer.region else None
        reads = buffers_read([vector, source.whole, source.mask])
        return None if since is None or jumps(since) or reads & written(since) else source

    @contextmanager
    def droppable(self) -> Iterator[None]:
        """What is emitted in here only makes values."""
        block, start = self._writer.block, len(self._writer.block)
        yield
        self._groups.append(block[start:])

    def without_unused(
        self, block: ir.Block, pruned: Callable[[ir.Block], ir.Block], results: Collection[ir.Buffer]
    ) -> ir.Block:
        """`pruned` drops the scalars that nothing reads."""
        for group in reversed(self._groups) if self.is_bypassed else ():
            trial = _without(block, set(map(id, group)))
            if (written(group) | allocated(group)).isdisjoint({*touched(pruned(trial)), *results}):
                block = trial
        return pruned(block)


def _without(block: ir.Block, dropped: set[int]) -> ir.Block:
    return tuple(map_blocks(stmt, lambda inner: _without(inner, dropped)) for stmt in block if id(stmt) not in dropped)
