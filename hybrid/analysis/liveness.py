"""Whether the contents that a buffer has before a block can matter. Unknown means that they can."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from hybrid.analysis import solver
from hybrid.analysis.affine import Instance, Question
from hybrid.analysis.places import Guard, Path, Place, loops_on, nested_blocks, operand_paths, scope_of
from hybrid.analysis.solver import Set
from hybrid.ir import build, linear
from hybrid.ir.nodes import Break, Buffer, If, Indices, Load, Program, Stmt, Store, Update, Var, While, Window
from hybrid.ir.traversal import buffers_in, jumps, operands, reach, touched

_MOST_PIECES = 64  # pairs in a subtraction. It multiplies them, and isl's own cap does not see that coming


@dataclass(frozen=True)
class _Event:
    writes: bool
    indices: Indices
    path: Path
    stmt: Stmt


def reads_old_contents(place: Place, block: Sequence[Stmt], buffer: Buffer) -> bool:
    """Whether the block can read an element that it has not yet written."""
    return _may_have_exposed_read(place, buffer, _events(block, buffer))


def reads_unwritten(program: Program, readers: Sequence[Stmt], among: set[Buffer] | None = None) -> Buffer | None:
    """A buffer of which one of these statements may read an element that nothing has written, if there is one.

    The readers are the program's own nodes. The statements nested in them do not count.
    """
    read = {stmt.buffer for stmt in readers if isinstance(stmt, Update)}
    read |= touched([operand for stmt in readers for operand in operands(stmt)])
    identities = set(map(id, readers))
    for buffer in sorted((among or read) - set(program.inputs), key=lambda buffer: buffer.name):
        block, place = scope_of(program, buffer)
        events = [event for event in _events(block, buffer) if event.writes or id(event.stmt) in identities]
        if _may_have_exposed_read(place, buffer, events):
            return buffer
    return None


def overwrites(place: Place, block: Sequence[Stmt], buffer: Buffer) -> bool:
    """Whether the block is sure to store to every element."""
    loop_vars = [Var(f"element {axis}") for axis in range(len(buffer.shape))]
    final_read = build.nest(loop_vars, buffer.shape, [Store(buffer, tuple(loop_vars), Load(buffer, tuple(loop_vars)))])
    events = [event for event in _events(block, buffer) if event.writes] + list(_events(final_read, buffer))
    return not _may_have_exposed_read(place, buffer, events)


def _events(block: Sequence[Stmt], buffer: Buffer, path: Path = ()) -> Iterator[_Event]:
    """The buffer's reads and stores, in the order of the text."""
    for stmt in block:
        if buffer in buffers_in(stmt):
            for node, inner in operand_paths(stmt, path):
                if isinstance(node, Load | Window) and node.buffer == buffer:
                    yield _Event(False, reach(node), inner, stmt)
            if isinstance(stmt, Store | Update) and stmt.buffer == buffer:
                yield _Event(isinstance(stmt, Store), stmt.indices, path, stmt)
            for nested, frame in nested_blocks(stmt):
                yield from _events(nested, buffer, (*path, frame))
            # An element that is stored on every way through a branch or a `while` is written after it.
            if (isinstance(stmt, While) or (isinstance(stmt, If) and stmt.otherwise)) and not jumps((stmt,)):
                yield from (_Event(True, indices, path, stmt) for indices in _always_stored((stmt,), buffer))
        if jumps((stmt,)):
            path = (*path, Guard())


def _always_stored(block: Sequence[Stmt], buffer: Buffer) -> set[Indices]:
    elements = set()
    for stmt in block:
        if isinstance(stmt, Store) and stmt.buffer == buffer and not touched(stmt.indices):
            elements.add(stmt.indices)
        elif isinstance(stmt, If):
            elements |= _always_stored(stmt.then, buffer) & _always_stored(stmt.otherwise, buffer)
        elif isinstance(stmt, While) and stmt.condition == build.TRUE:
            elements |= set.intersection(*(list(_stored_at_breaks(stmt.body, buffer)) or [set()]))
    return elements


def _stored_at_breaks(block: Sequence[Stmt], buffer: Buffer) -> Iterator[set[Indices]]:
    """For each break that leaves the block, the elements that it is sure to have stored by then."""
    for position, stmt in enumerate(block):
        if isinstance(stmt, Break):
            yield _always_stored(block[:position], buffer)
        for arm in (stmt.then, stmt.otherwise) if isinstance(stmt, If) else ():
            yield from (inner | _always_stored(block[:position], buffer) for inner in _stored_at_breaks(arm, buffer))


def _common_length(first: Path, second: Path) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((depth for depth, (a, b) in enumerate(pairs) if a is not b), len(pairs))


def _plainly_covers(store: _Event, read: _Event) -> bool:
    """The common case, settled without isl: the same element was stored on the way to the read."""
    is_same = store.indices == read.indices
    return is_same and _common_length(store.path, read.path) == len(store.path) and not touched(read.indices)


def _may_have_exposed_read(place: Place, buffer: Buffer, events: Iterable[_Event]) -> bool:
    return solver.decide(lambda: _has_exposed_read(Question(place), buffer, events), unknown=True)


def _has_exposed_read(question: Question, buffer: Buffer, events: Iterable[_Event]) -> bool:
    """A store that comes later in the text can only run first in a loop that they share, so it goes nest by nest."""
    stores: list[tuple[int, _Event]] = []
    for _, group in groupby(enumerate(events), lambda pair: id(next(iter(loops_on(pair[1].path)), pair[1]))):
        nest = list(group)
        stores += [(position, event) for position, event in nest if event.writes]
        for position, read in nest:
            if read.writes or any(at < position and _plainly_covers(store, read) for at, store in reversed(stores)):
                continue
            reader = Instance(question, read.path, "read")
            reads = solver.all_of([question.context(), reader.domain(read.path), reader.touches(read.indices)])
            exposed = solver.forget(reads, reader.unknowns).intersect(question.element_within(buffer.shape))
            for at, store in stores:
                if exposed.is_empty():
                    break
                if not linear.plainly_differ(store.indices, read.indices):
                    covered = _covered(question, store, reader, read.path, at < position)
                    if exposed.n_basic_set() * covered.n_basic_set() > _MOST_PIECES:
                        return True
                    exposed = exposed.subtract(covered)
            if not exposed.is_empty():
                return True
    return False


def _covered(question: Question, store: _Event, reader: Instance, read_path: Path, store_is_first: bool) -> Set:
    """The reader's iterations and elements for which this store has surely run."""
    writer = Instance(question, store.path, "store")
    common = _common_length(store.path, read_path)
    constraints = [writer.touches(store.indices)]
    if not writer.exact:
        return solver.any_of(())
    # We cannot tell when a data-dependent frame is entered, but a read in the same visit shows that it was.
    pinned = 0
    for depth, frame in enumerate(store.path):
        constraints.append(writer.frame(frame))
        if not writer.exact:
            pinned, writer.exact = depth + 1, True
    if pinned > common:
        return solver.any_of(())
    same = [writer.loop_var(loop).eq_set(reader.loop_var(loop)) for loop in loops_on(store.path[:pinned])]
    shared = [(writer.loop_var(loop), reader.loop_var(loop)) for loop in loops_on(store.path[pinned:common])]
    earlier = solver.precedes(shared, or_equal=store_is_first)
    return solver.forget(solver.all_of([*constraints, *same, earlier]), [*writer.loop_vars.values(), *writer.unknowns])
