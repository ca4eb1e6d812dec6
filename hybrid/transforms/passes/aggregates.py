"""Scalar replacement of aggregates: the parts of a temporary that only constants choose become buffers of their own.

The elements of a small tensor become scalars, which stay in registers. A tensor of pairs, such as complex numbers,
becomes two that vectors read densely.

    v: float64[2]                   v_0, v_1: float64
    t: float64[n, 2]        ->      t_0, t_1: float64[n]
    v[1] = t[i, 0] * t[i, 1]        v_1 = t_0[i] * t_1[i]
"""

import math
from dataclasses import replace
from itertools import product

from hybrid.analysis.regions import as_map
from hybrid.ir import nodes as ir
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import Names, map_blocks, transform
from hybrid.ir.traversal import Access, accesses, allocated, touched

_MOST_SCALARS = 128
_Choices = dict[ir.Buffer, list[ir.Indices]]  # for a buffer, the constants on its last axes that name each part


def split_aggregates(program: ir.Program) -> ir.Program:
    dense = sorted((each for each in allocated(program.body) if not each.strides), key=lambda buffer: buffer.name)
    small = {each: elements for each in dense if (elements := _elements(each))}
    whole = _chosen_by_constants(_with_fills_unrolled(program.body, small), small)
    pairs: _Choices = {each: [(ir.Const(0),), (ir.Const(1),)] for each in dense if _holds_pairs(each)}
    choices = _chosen_by_constants(program.body, pairs) | whole
    if not choices:
        return program
    names = Names(program)
    parts = {buffer: {at: _part(buffer, at, names) for at in each} for buffer, each in choices.items()}

    def split(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.Allocate) and node.buffer in parts:
            return tuple(replace(node, buffer=part) for part in parts[node.buffer].values())
        if isinstance(node, Access) and node.buffer in parts:
            kept = 0 if node.buffer in whole else -1
            return replace(node, buffer=parts[node.buffer][node.indices[kept:]], indices=node.indices[:kept])
        return node

    return replace(program, body=transform(_with_fills_unrolled(program.body, whole), split))


def _elements(buffer: ir.Buffer) -> list[ir.Indices]:
    """Those of a small tensor, unless the user has said which memory it is in."""
    lengths = [int(extent.value) for extent in buffer.shape if isinstance(extent, ir.Const)]
    if buffer.scope or not 0 < len(lengths) == len(buffer.shape) or math.prod(lengths) > _MOST_SCALARS:
        return []
    return list(product(*(map(ir.Const, range(length)) for length in lengths)))


def _holds_pairs(buffer: ir.Buffer) -> bool:
    return buffer.dtype.is_float and len(buffer.shape) > 1 and buffer.shape[-1] == ir.Const(2)


def _chosen_by_constants(block: ir.Block, choices: _Choices) -> _Choices:
    """The buffers whose accesses all end in one of their choices."""
    left = dict(choices)
    for use in accesses(block) if choices else ():
        if (own := left.get(use.buffer)) and (isinstance(use, ir.Window) or use.indices[-len(own[0]) :] not in own):
            del left[use.buffer]
    return left


def _with_fills_unrolled(block: ir.Block, elements: _Choices) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        if not isinstance(stmt, ir.For | ir.While | ir.If) or touched(stmt).isdisjoint(elements):
            result.append(stmt)
        elif (fill := as_map(stmt)) and fill.buffer in elements and isinstance(fill.value, ir.Const):
            result += (ir.Store(fill.buffer, at, fill.value, span=stmt.span) for at in elements[fill.buffer])
        else:
            result.append(map_blocks(stmt, lambda inner: _with_fills_unrolled(inner, elements)))
    return tuple(result)


def _part(buffer: ir.Buffer, at: ir.Indices, names: Names) -> ir.Buffer:
    return replace(buffer, name=names.fresh("_".join([buffer.name, *map(show, at)])), shape=buffer.shape[: -len(at)])
