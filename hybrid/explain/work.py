"""The arithmetic that a program does and the memory that it touches, counted from its loops before scheduling."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hybrid.analysis.frequencies import Frequencies, Values, known
from hybrid.analysis.places import loops_on, operand_paths, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir import traversal
from hybrid.ir.operators import OPPOSITE
from hybrid.ir.traversal import Access, touched, variables

_SMALL = ("", " thousand", " million", " billion", " trillion")
_BYTES = (" bytes", " kB", " MB", " GB", " TB")
_PLAIN_NAMES = {"lesser": "min", "greater": "max", "pow_half": "sqrt"} | dict.fromkeys(OPPOSITE, "compare")


@dataclass
class Work:
    operations: Counter[str] = field(default_factory=Counter)  # by operator
    read: dict[ir.Buffer, int] = field(default_factory=dict)  # bytes, counting each element once
    written: dict[ir.Buffer, int] = field(default_factory=dict)
    is_most: bool = False  # a branch may skip some of it
    open_loop: ir.Stmt | None = None  # one whose length depends on the data. Then the operations mean nothing


def work_of(program: ir.Program, block: ir.Block, values: Values) -> Work:
    """For the program's body, or for one of its outermost loops."""
    counts = Frequencies(block, values)
    work = Work(is_most=counts.is_most, open_loop=counts.open_loop)
    elements: dict[tuple[bool, ir.Buffer, tuple[ir.Expr, ...]], float] = {}
    for stmt, path in statement_paths(block):
        if not counts.runs(stmt, path):
            continue
        for operator in data_operators(stmt):
            work.operations[operator] += round(counts.runs(stmt, path))
        choices = (node for node, _ in operand_paths(stmt) if isinstance(node, ir.Select))
        work.is_most |= any(list(data_operators(arm)) for each in choices for arm in (each.then, each.otherwise))
        for access in (stmt, *(node for node, _ in operand_paths(stmt))):
            if isinstance(access, Access) and not ir.in_register(program, access.buffer):
                repeats = (counts.trips(loop) for loop in loops_on(path) if _repeats(access, loop))
                reached = math.inf if isinstance(access, ir.Window) else counts.runs(stmt, path) / math.prod(repeats)
                key = isinstance(access, ir.Store | ir.Update), access.buffer, access.indices
                elements[key] = max(elements.get(key, 0), reached)
                if isinstance(access, ir.Update):
                    elements[False, *key[1:]] = elements[key]
    for (is_write, buffer, _), count in elements.items():
        totals, most = work.written if is_write else work.read, size_in_bytes(buffer, values)
        more = most if work.open_loop else round(min(count * buffer.dtype.size, most))
        totals[buffer] = min(totals.get(buffer, 0) + more, most)
    return work


def size_in_bytes(buffer: ir.Buffer, values: Values) -> int:
    """A broadcast axis takes no room."""
    axes = zip(buffer.shape, buffer.strides or buffer.shape, strict=True)
    extents = (known(extent, values) for extent, stride in axes if not buffer.strides or stride != ir.Const(0))
    return buffer.dtype.size * math.prod(1 if extent is None else max(extent, 0) for extent in extents)


def _repeats(access: Access, loop: ir.For) -> bool:
    """Whether every iteration revisits the same elements. An index may depend on it through a scalar or a bound."""
    if any(not buffer.shape for buffer in touched(access.indices)):
        return False
    used = variables(access.indices)
    starts = [
        inner.start for inner in traversal.statements(loop.body) if isinstance(inner, ir.For) and inner.var in used
    ]
    return loop.var not in used | variables(starts)


def data_operators(node: ir.Expr | ir.Stmt) -> Iterator[str]:
    """Those that work on data, not on induction variables and indices."""
    match node:
        case ir.For():
            return
        case ir.Update(value=ir.Op("neg", (term,)), op="add"):
            yield from ("sub", *data_operators(term))
            return
        case ir.Update(op=name):
            yield name
        case ir.Op(name) if traversal.find(node, ir.Load) or node.dtype.is_float:
            yield name
    for operand in traversal.value_operands(node):
        yield from data_operators(operand)


def _scaled(number: float, units: tuple[str, ...]) -> str:
    rounded = float(f"{number:.3g}")
    power = next((power for power in range(len(units)) if rounded < 1000 ** (power + 1)), len(units) - 1)
    return f"{rounded / 1000**power:,g}{units[power]}"


def _amount(number: float) -> str:
    return f"{round(number):,}" if number < 10_000 else _scaled(number, _SMALL)


def _operations(count: int) -> str:
    return f"{_amount(count)} operation{'s' * (count != 1)}"


def byte_count(count: int) -> str:
    return _scaled(count, _BYTES)


def brief(work: Work) -> str:
    """For the margin. It counts scratch tensors too."""
    if work.open_loop:
        return "its work depends on the data"
    moved = sum(max(work.read.get(each, 0), work.written.get(each, 0)) for each in work.read | work.written)
    if not work.operations.total():
        return f"no arithmetic, {'at most ' * work.is_most}{byte_count(moved)} moved"
    return f"{'at most ' * work.is_most}{_operations(work.operations.total())}, {byte_count(moved)} moved"


def totals(work: Work, program: ir.Program, names_tensors: bool) -> Iterator[str]:
    """What no schedule can avoid: the arithmetic, and the bytes of the arguments and results."""
    read = {buffer: count for buffer, count in work.read.items() if buffer in program.inputs}
    written = {buffer: count for buffer, count in work.written.items() if buffer in program.inputs + program.outputs}
    most = "at most " * (work.is_most or work.open_loop is not None)
    operations, moved = work.operations.total(), sum(read.values()) + sum(written.values())
    if work.open_loop:
        line = f" at line {work.open_loop.span.line}" if work.open_loop.span else ""
        yield f"arithmetic: unknown, because the data decide the length of the loop{line}"
    else:
        yield f"arithmetic: {most}{_operations(operations)} ({_mix(work)})" if operations else "arithmetic: none"
    traffic = (_traffic(counts, verb, names_tensors) for counts, verb in ((read, "read"), (written, "written")))
    yield f"memory: {most}{' and '.join(traffic)}, counting each element once"
    if operations and moved and not work.open_loop:
        yield f"operations for each byte: {operations / moved:,.{0 if operations > 100 * moved else 2}f}"


def _mix(work: Work) -> str:
    counts: dict[str, int] = {}
    for operator, count in work.operations.most_common():
        name = _PLAIN_NAMES.get(operator, operator)
        counts[name] = counts.get(name, 0) + count
    return ", ".join(f"{_amount(count)} {name}" for name, count in counts.items() if count)


def _traffic(counts: Mapping[ir.Buffer, int], verb: str, names_tensors: bool) -> str:
    names = f" ({', '.join(buffer.name for buffer in counts)})" if names_tensors else ""
    return f"{byte_count(sum(counts.values()))} {verb}{names}" if counts else f"nothing {verb}"
