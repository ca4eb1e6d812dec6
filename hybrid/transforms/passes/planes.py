"""Structure of arrays: a temporary of pairs, such as complex numbers, becomes two tensors that vectors read densely.

t: float64[n, 2]                ->      t_0: float64[n]
y[i] = t[i, 0] * t[i, 1]                t_1: float64[n]
                                        y[i] = t_0[i] * t_1[i]
"""

from dataclasses import replace

from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, transform
from hybrid.ir.traversal import Access, accesses, allocated

_PARTS = (ir.Const(0), ir.Const(1))


def split_pairs(program: ir.Program) -> ir.Program:
    pairs = {buffer for buffer in allocated(program.body) if _holds_pairs(buffer)}
    for access in accesses(program.body) if pairs else ():
        if access.buffer in pairs and (isinstance(access, ir.Window) or access.indices[-1] not in _PARTS):
            pairs.remove(access.buffer)
    if not pairs:
        return program
    names = Names(program)
    planes = {
        buffer: [replace(buffer, name=names.fresh(f"{buffer.name}_{n}"), shape=buffer.shape[:-1]) for n in range(2)]
        for buffer in sorted(pairs, key=lambda buffer: buffer.name)
    }

    def split(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.Allocate) and node.buffer in planes:
            return tuple(replace(node, buffer=plane) for plane in planes[node.buffer])
        if isinstance(node, Access) and node.buffer in planes:
            return replace(node, buffer=planes[node.buffer][_PARTS.index(node.indices[-1])], indices=node.indices[:-1])
        return node

    return replace(program, body=transform(program.body, split))


def _holds_pairs(buffer: ir.Buffer) -> bool:
    return buffer.dtype.is_float and len(buffer.shape) > 1 and buffer.shape[-1] == ir.Const(2) and not buffer.strides
