"""Residuals: values that the forward pass keeps in extra outputs, so that the backward pass need not compute them.

A value stays private to its iteration, and is copied out. Where the backward pass recomputes the block, the copy runs
the other way, and pruning then drops the work that made the value:

    for i:                          for i:
        total = sum(exp(x[i, :]))       total = total_kept[i]
        total_kept[i] = total           (the adjoint statements)

Every candidate is tried at once. One stays if the work that it saves is worth its memory.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from hybrid.analysis.places import Guard, Place, loops_on, statement_paths
from hybrid.analysis.ranges import LARGEST_SIZE, Ranges
from hybrid.analysis.softmax import as_online_softmax
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import Names, replace_each, transform
from hybrid.ir.traversal import blocks, find, jumps, loops_in, operands, touched, value_operands, walk, written
from hybrid.transforms.autodiff.activity import BEATS, is_saved, reached, value_only
from hybrid.transforms.autodiff.forward import MEANING
from hybrid.transforms.autodiff.layout import Layout, Point, with_zero_fills
from hybrid.transforms.autodiff.pruning import prune
from hybrid.transforms.autodiff.tapes import axis_for, typical_elements
from hybrid.transforms.passes.pipeline import run_passes

# Work counts one for each lane of each instruction.
BYTE_PRICE = 16  # to write a byte and read it back. It rises in proportion, once residuals outgrow the arguments
LEAST_WORK = 2**18  # that pays for one more array in two calls
MOST_BYTES = 2**28
_UNKNOWN_TRIPS = 32


@dataclass(frozen=True)
class _Candidate:
    source: ir.Buffer
    after: Point
    residual: ir.Buffer
    entry: ir.Indices  # where this iteration's copy goes


def with_residuals(program: ir.Program, reverse: Callable[[ir.Program, int], ir.Program]) -> ir.Program:
    """With the residuals as its last outputs. `reverse` gives the unpruned backward pass of a program with so many."""
    is_scheduled = any(loop.fixed or loop.hint or loop.thread for loop in loops_in(program.body))
    if is_scheduled or find(program.body, ir.Call) or work_of(program) < LEAST_WORK:
        return program
    program = run_passes(program, MEANING)
    layout, price, work = Layout(program), _Price(program), work_of(program)
    candidates = [each for each in _candidates(layout) if price([each.residual]) < work]
    if not candidates:
        return program
    residuals = [each.residual for each in candidates]
    chosen = _worthwhile(reverse(_copying(layout, candidates), len(residuals)), residuals, price, residuals)
    return _copying(layout, [each for each in candidates if each.residual in chosen])


def _candidates(layout: Layout) -> Iterator[_Candidate]:
    """Each float buffer, as it is when the statements of its block have finished a value that a later one reads.

    Both passes have to come to the same iterations, so no float may decide which those are.
    """
    names, uncertain = Names(layout.program), _made_from_floats(layout.program)
    # The backward pass rescales once, so it has no use for what each term's rescaling made.
    online = filter(None, map(as_online_softmax, loops_in(layout.program.body)))
    gone = {buffer for each in online for buffer in written(each.rescaling) - {*each.state}}
    for point in layout.points:
        if not (isinstance(point.stmt, ir.Allocate) and (source := point.stmt.buffer).dtype.is_float) or source in gone:
            continue
        control = [operand for outer in point.outer for operand in operands(outer.stmt)]
        if _has_floats(control) or touched(control) & uncertain or any(map(_ends_early, point.outer)):
            continue
        loops = [(layout.place(outer), outer.stmt) for outer in point.outer if isinstance(outer.stmt, ir.For)]
        axes, block = [axis for loop in loops if (axis := axis_for(*loop))], layout.following(point)
        if len(axes) < len(loops) or not loops_in([each.stmt for each in block]):
            continue
        users = [each for each in block if source in touched(each.stmt)]
        for writer, reader in pairwise(users):
            if source in writer.written and (source not in reader.written or _is_reworked(source, writer, reader)):
                shape = (*(extent for _, extent in axes), *source.shape)
                yield _Candidate(source, writer, build.twin(source, "_kept", names, shape), tuple(i for i, _ in axes))


def _ends_early(point: Point) -> bool:
    return isinstance(point.stmt, ir.While) or (isinstance(point.stmt, ir.For) and bool(jumps(point.stmt.body)))


def _is_reworked(source: ir.Buffer, writer: Point, reader: Point) -> bool:
    """Whether one loop computes values that the next replaces, as `s[j] = exp(s[j] - m)` does."""
    is_read = any(load.buffer == source for load in find(reader.stmt, ir.Load))
    return is_read and len(loops_in((writer.stmt,))) > len(source.shape)


def _has_floats(exprs: Sequence[ir.Expr]) -> bool:
    return any(isinstance(node, ir.Expr) and node.dtype.is_float for node in walk(exprs))


def _flows(program: ir.Program) -> Iterator[tuple[ir.Buffer, list[ir.Expr]]]:
    """Each write's buffer, with what decides its value and whether it happens."""
    for stmt, path in statement_paths(program.body):
        if isinstance(stmt, ir.Store | ir.Update):
            tests = [frame.condition for frame in path if isinstance(frame, Guard) and frame.condition]
            bounds = [operand for loop in loops_on(path) for operand in operands(loop)]
            yield stmt.buffer, [*operands(stmt), *tests, *bounds]


def _feeds(program: ir.Program) -> defaultdict[ir.Buffer, list[ir.Buffer]]:
    feeds: defaultdict[ir.Buffer, list[ir.Buffer]] = defaultdict(list)
    for buffer, exprs in _flows(program):
        for source in touched(exprs):
            feeds[source].append(buffer)
    return feeds


def _made_from_floats(program: ir.Program) -> set[ir.Buffer]:
    """What is written in a loop that may end at any time counts too."""
    direct = {buffer for buffer, exprs in _flows(program) if _has_floats(exprs)}
    return reached(direct.union(*(p.written for p in Layout(program).points if _ends_early(p))), _feeds(program))


def _copying(layout: Layout, candidates: Sequence[_Candidate]) -> ir.Program:
    outputs = (*layout.program.outputs, *(each.residual for each in candidates))
    names = Names(replace(layout.program, outputs=outputs))
    copies: dict[Point, list[ir.Stmt]] = defaultdict(list)
    for each in candidates:
        element = build.loop_vars_for(each.source, names)
        copy = ir.Store(each.residual, (*each.entry, *element), ir.Load(each.source, element))
        copies[each.after] += build.nest(element, each.source.shape, [copy])
    program = replace(layout.edited({}, after=copies), outputs=outputs)
    return with_zero_fills(program, {buffer for each in candidates for buffer in (each.source, each.residual)}, names)


def restoring(taped: ir.Program, residuals: Collection[ir.Buffer]) -> ir.Program:
    """The residuals are inputs, and the statements that filled them read them."""
    if not residuals:
        return taped
    unsafe = _compared_with_their_terms(taped)

    def turned(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if not (isinstance(node, ir.Store) and node.buffer in residuals):
            return node
        value = node.value.otherwise if is_saved(node.value) else node.value
        if not isinstance(value, ir.Load) or value.buffer in taped.inputs or unsafe(value.buffer):
            return ()
        return value_only(ir.Store(value.buffer, value.indices, ir.Load(node.buffer, node.indices)))

    outputs = tuple(output for output in taped.outputs if output not in residuals)
    return replace(taped, inputs=(*taped.inputs, *residuals), outputs=outputs, body=transform(taped.body, turned))


def _compared_with_their_terms(program: ir.Program) -> Callable[[ir.Buffer], bool]:
    """Whether a value meets one that it was made from, as in `m = max(m, s)` and then `if s == m`.

    The two passes may round a sum differently, so such a test could fail if only one side were computed again.
    """
    feeds = _feeds(program)
    tests = (op for op in find(program.body, ir.Op) if op.dtype is BOOL and len(op.args) == 2)
    compared = [touched(op) for op in tests if op.args[0].dtype.is_float and all(map(touched, op.args))]
    rounded = {buffer for buffer, exprs in _flows(program) if any(map(_rounds, walk(exprs)))}
    rounded |= {stmt.buffer for stmt in find(program.body, ir.Update) if _rounds(stmt)}

    def is_compared(kept: ir.Buffer) -> bool:
        after = reached([kept], feeds)
        if not (met := [sides for sides in compared if sides & after]):
            return False
        terms = [each for each in rounded - {kept} if kept in reached([each], feeds)]
        around = reached(terms, defaultdict(list, {b: users for b, users in feeds.items() if b != kept})) - {kept}
        return any(sides & around for sides in met)

    return is_compared


def _rounds(node: ir.Expr | ir.Stmt) -> bool:
    if isinstance(node, ir.Update):
        return node.buffer.dtype.is_float and node.op not in BEATS
    return isinstance(node, ir.Op) and node.dtype.is_float and node.name not in BEATS


class _Price:
    """Of keeping some residuals, as work."""

    def __init__(self, program: ir.Program) -> None:
        self._place = Place(program)
        self._given = max(1, self._bytes((*program.inputs, *program.outputs)))

    def __call__(self, residuals: Collection[ir.Buffer]) -> float:
        size = self._bytes(residuals)
        scarcity = size if size > MOST_BYTES else max(1, size / self._given)
        return LEAST_WORK * len(residuals) + BYTE_PRICE * size * scarcity

    def _bytes(self, buffers: Collection[ir.Buffer]) -> int:
        return sum(typical_elements(self._place, buffer.shape) * buffer.dtype.size for buffer in buffers)


def _worthwhile(
    reverse: ir.Program, residuals: Sequence[ir.Buffer], price: _Price, among: Sequence[ir.Buffer]
) -> set[ir.Buffer]:
    """Gives one up for as long as that costs nothing. Those before it, which were not read, may then be."""

    def outcome(offered: set[ir.Buffer]) -> tuple[float, set[ir.Buffer], set[ir.Buffer]]:
        withheld = set(residuals) - offered
        body = replace_each(reverse.body, ir.Store, lambda store: () if touched(store.value) & withheld else store)
        pruned = prune(replace(reverse, body=body))
        read = touched(pruned.body) & offered
        return work_of(pruned) + price(read), offered, read

    cost, offered, read = outcome(set(among))
    nothing = outcome(set()) if read else None
    while read:
        best = min((outcome(offered - {each}) for each in residuals if each in read), key=lambda each: each[0])
        if best[0] > cost:
            break
        cost, offered, read = best
    if nothing and cost < nothing[0]:
        return read
    # Giving up a dear one only brings in another that it was made from, so all that are as dear go together.
    dearest = max((price([each]) for each in read), default=0)
    cheaper = [each for each in among if price([each]) < dearest]
    return _worthwhile(reverse, residuals, price, cheaper) if len(read) > 1 and cheaper else set()


def work_of(program: ir.Program) -> float:
    def of_block(block: ir.Block, ranges: Ranges) -> float:
        total = 0.0
        for stmt in block:
            if isinstance(stmt, ir.For):
                most = ranges.interval(ranges.ceiling(extent := linear.extent(stmt)) or extent)[1]
                trips = _UNKNOWN_TRIPS if most >= LARGEST_SIZE else max(most, 0)
                total += trips * of_block(stmt.body, ranges.within(stmt))
            else:
                total += _instructions(stmt) + sum(of_block(inner, ranges) for inner in blocks(stmt))
        return total

    return of_block(program.body, Ranges.typical(program))


def _instructions(node: ir.Expr | ir.Stmt) -> int:
    """Of float arithmetic. A sum's addition is fused with its term."""
    own = OPERATORS[node.name].cost if isinstance(node, ir.Op) and node.args[0].dtype.is_float else 0
    total = own + sum(map(_instructions, value_operands(node)))
    return max(total, 1) if isinstance(node, ir.Update) else total
