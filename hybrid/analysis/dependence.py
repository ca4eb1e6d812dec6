"""Which executions of statements must keep their order, because they touch one element and one of them writes it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product

from hybrid.analysis import solver
from hybrid.analysis.affine import Instance, Question
from hybrid.analysis.bounds import is_in_range
from hybrid.analysis.delinearisation import delinearised_vars, with_unit_step
from hybrid.analysis.places import Path, Place, access_paths, loops_on
from hybrid.analysis.solver import Affine, Set
from hybrid.ir import traversal
from hybrid.ir.nodes import Buffer, Expr, For, Load, Numbering, Stmt, Update, Var
from hybrid.ir.operators import may_reorder
from hybrid.ir.traversal import Access

_READ, _WRITE = "read", "write"
_NO_ITERATIONS: tuple[int, ...] = ()
_Sites = dict[str, list[tuple[Access, Path]]]  # by role: read, write, or the name of a reducer
_Order = Callable[[list[Affine], list[Affine]], Set]


@dataclass(frozen=True)
class Dependence:
    """A conflict that could not be ruled out. It is only known to happen if it has `iterations`."""

    buffer: Buffer
    reducer: str | None  # set if all that conflicts is updates by this operator, whose order is free
    search: Callable[[], tuple[int, ...]] = field(compare=False, repr=False)  # put off, as only messages need it

    @property
    def iterations(self) -> tuple[int, ...]:
        """The loop variables of two iterations that are proved to collide, or nothing."""
        return self.search()

    def describe(self, numbering: Numbering = (0, 1)) -> str:
        """For a loop as the user wrote it, pass its `numbering`."""
        name = self.buffer.name
        verb = "accumulate into" if self.reducer else "write and use"
        clash = f"{verb} the same element of {name}" if self.buffer.shape else f"{verb} {name}"
        if not self.iterations:
            sharing = f"share an element of {name}" if self.buffer.shape else f"share {name}"
            return f"it could not be proved that different iterations never {clash if self.reducer else sharing}"
        if numbering is None:
            return f"different iterations {clash}"
        earlier, later = (numbering[0] + numbering[1] * loop_var for loop_var in self.iterations)
        return f"iterations {earlier} and {later} {clash}"


def carried(place: Place, loop: For) -> list[Dependence]:
    """The conflicts between different iterations of a loop. With none, the iterations can run in any order."""

    def conflicts(loop: For) -> list[Dependence]:
        return _conflicts(place, [loop], loop.body, loop.body, lambda a, b: a[0].ne_set(b[0]))

    found = conflicts(loop)
    if found and (dense := with_unit_step(place, loop)):
        left = {dependence.buffer for dependence in conflicts(dense)}
        return [dependence for dependence in found if dependence.buffer in left]
    return found


def reversed_by(place: Place, loops: Sequence[For], order: Sequence[int]) -> list[Dependence]:
    """The conflicts whose order would change if perfectly nested loops were permuted."""

    def swaps(a: list[Affine], b: list[Affine]) -> Set:
        before = solver.precedes(zip(a, b, strict=True))
        return before.intersect(solver.precedes((b[position], a[position]) for position in order))

    return _conflicts(place, loops, loops[-1].body, loops[-1].body, swaps)


def backward(place: Place, loop: For, first: Sequence[Stmt], second: Sequence[Stmt]) -> list[Dependence]:
    """The conflicts between `second` in one iteration and `first` in a later one.

    These are the pairs that run in one order when the two share a loop, and in the other when each has its own.
    """
    return _conflicts(place, [loop], first, second, lambda a, b: a[0].gt_set(b[0]))


def overtaken(place: Place, nest: For, ranked: Sequence[tuple[tuple[Stmt, Path], Expr]]) -> Buffer | None:
    """A buffer with a conflict whose order would change if the nest's statements ran by rank, if there is one.

    The statements come in the order of the text, each with its path from the nest's place, and its rank.
    """
    shared = traversal.written((nest,)) - traversal.allocated((nest,))
    question = Question(place)
    sites = [_sites((stmt,), shared, place.program.strict) for (stmt, _), _ in ranked]

    @cache
    def executions(number: int, buffer: Buffer, role: str, label: str) -> Set:
        return _footprint(question, loops_on(ranked[number][0][1]), sites[number][buffer][role], label)

    @cache
    def swapped(first: int, second: int) -> Set:
        ((_, path), rank), ((_, other_path), other_rank) = ranked[first], ranked[second]
        a, b = Instance(question, path, "a"), Instance(question, other_path, "b")
        common = [(a.loop_var(loop), b.loop_var(loop)) for loop in loops_on(path) if loop.var in b.loop_vars]
        order = solver.precedes(common, or_equal=first < second).intersect(a.value(rank).gt_set(b.value(other_rank)))
        return solver.all_of([a.domain(path), b.domain(other_path), question.context(), order])

    def collides(buffer: Buffer, first: int, second: int) -> bool:
        return any(
            not solver.all_of(
                [executions(first, buffer, role, "a"), executions(second, buffer, other, "b"), swapped(first, second)]
            ).is_empty()
            for role, other in product(sites[first][buffer], sites[second][buffer])
            if role != other or role == _WRITE
        )

    for buffer in sorted(shared, key=lambda buffer: buffer.name):
        pairs = product([number for number, own in enumerate(sites) if buffer in own], repeat=2)
        if any(solver.decide(partial(collides, buffer, *pair), unknown=True) for pair in pairs):
            return buffer
    return None


def disturbs(place: Place, writers: Sequence[Stmt], users: Sequence[Stmt]) -> Buffer | None:
    """A buffer of which `writers` may write an element that `users` touch, if there is one."""
    for buffer in sorted(traversal.written(writers) & traversal.touched(users), key=lambda buffer: buffer.name):
        stores = [site for site in access_paths(writers, buffer) if not isinstance(site[0], Load)]
        if _may_meet(place, stores, access_paths(users, buffer)):
            return buffer
    return None


def _may_meet(place: Place, first: list[tuple[Access, Path]], second: list[tuple[Access, Path]]) -> bool:
    def overlap() -> bool:
        question = Question(place)
        reached = _footprint(question, [], first, "a"), _footprint(question, [], second, "b")
        return not solver.all_of([question.context(), *reached]).is_empty()

    return solver.decide(overlap, unknown=True)


def sole_reducer(uses: Sequence[Access]) -> str | None:
    """The operator, if all of the accesses are updates by the same one."""
    operators = {use.op if isinstance(use, Update) else None for use in uses}
    return operators.pop() if len(operators) == 1 else None


def can_be_scalar(place: Place, block: Sequence[Stmt], element: Load) -> bool:
    """Whether a scalar can stand in for an element throughout a block, wherever the block spells it the same way."""
    if traversal.variables(element) & traversal.vars_of(traversal.loops_in(block)) or traversal.touched(
        element.indices
    ) & traversal.unstable(block):
        return False
    if traversal.may_fault(element) or not is_in_range(place, element):
        return False
    others = [site for site in access_paths(block, element.buffer) if traversal.reach(site[0]) != element.indices]
    return not (others and _may_meet(place, others, [(element, ())]))


def _conflicts(
    place: Place, loops: Sequence[For], first: Sequence[Stmt], second: Sequence[Stmt], order: _Order
) -> list[Dependence]:
    both = (*first, *second)
    shared = traversal.written(both) - traversal.allocated(both)
    strict = place.program.strict
    earlier, later = _sites(first, shared, strict), _sites(second, shared, strict)
    found = []
    for buffer in sorted(earlier.keys() & later.keys(), key=lambda buffer: buffer.name):
        sites = [site for group in (earlier[buffer], later[buffer]) for role in group.values() for site in role]
        equal = delinearised_vars(place, loops, sites)
        if len(equal) < len(loops):
            question = Question(place, (*loops, *both))
            ask = partial(_clashes, question, loops, equal, earlier[buffer], later[buffer], order)
            assumed: set[str | None] = {None}
            if reducers := solver.decide(ask, unknown=assumed):
                reducer = reducers.pop() if len(reducers) == 1 else None  # no single operator describes several
                search = partial(_witness, place, loops, buffer, reducer, earlier[buffer], later[buffer], order)
                found.append(Dependence(buffer, reducer, cache(partial(solver.decide, search, _NO_ITERATIONS))))
    return found


def _sites(block: Sequence[Stmt], buffers: set[Buffer], strict: bool) -> dict[Buffer, _Sites]:
    sites: dict[Buffer, _Sites] = defaultdict(lambda: defaultdict(list))
    for node, path in access_paths(block):
        if node.buffer in buffers:
            role = _READ if isinstance(node, Load) else _WRITE
            if isinstance(node, Update) and may_reorder(node.buffer.dtype, strict):
                role = node.op
            sites[node.buffer][role].append((node, path))
    return sites


def _footprint(question: Question, loops: Sequence[For], sites: list[tuple[Access, Path]], label: str) -> Set:
    """Relates the loop variables of `loops` to the elements that the accesses touch."""
    parts, domains = [], {}
    distinct = {(traversal.reach(access), *map(id, path)): (traversal.reach(access), path) for access, path in sites}
    for indices, path in distinct.values():
        if (key := tuple(map(id, path))) not in domains:
            instance = Instance(question, (*loops, *path), label)
            domains[key] = instance, instance.domain((*loops, *path)), len(instance.unknowns)
        instance, domain, count = domains[key]
        reached = domain.intersect(instance.touches(indices))
        inner_loop_vars = [instance.loop_vars[loop.var] for loop in loops_on(path)]
        parts.append(solver.forget(reached, inner_loop_vars + instance.unknowns))
        del instance.unknowns[count:]
    return solver.any_of(parts).coalesce()


def _clashes(
    question: Question, loops: Sequence[For], equal: set[Var], first: _Sites, second: _Sites, order: _Order
) -> set[str | None]:
    """The operators whose updates may meet in an element, or just None if any other two accesses may."""
    a, b = ([solver.parameter(question.name((loop.var, label))) for loop in loops] for label in "ab")
    same = (x.eq_set(y) for x, y, loop in zip(a, b, loops, strict=True) if loop.var in equal)
    pairs = solver.all_of([question.context(), order(a, b), *same])
    later = {role: _footprint(question, loops, sites, "b") for role, sites in second.items()}
    reducers: set[str | None] = set()
    for role, sites in first.items():
        earlier = _footprint(question, loops, sites, "a").intersect(pairs)
        for other, reached in later.items():
            if role == other == _READ or earlier.intersect(reached).is_empty():
                continue
            if _reducer(role, other) is None:
                return {None}
            reducers.add(role)
    return reducers


def _reducer(role: str, other: str) -> str | None:
    return role if role == other != _WRITE else None


def _witness(
    place: Place,
    loops: Sequence[For],
    buffer: Buffer,
    reducer: str | None,
    first: _Sites,
    second: _Sites,
    order: _Order,
) -> tuple[int, ...]:
    """Two iterations of the first loop that collide if they make their accesses, whatever the sizes and scalars are.

    What isl only approximates could give a collision that never happens, so only exact accesses count. The two
    are chosen from those that run at the program's typical sizes.
    """
    question = Question(place)
    names = [[question.name((loop.var, label)) for loop in loops] for label in "ab"]
    a, b = (list(map(solver.parameter, side)) for side in names)
    wanted, pairs = [side[0] for side in names], solver.all_of([question.context(), order(a, b), a[0].ne_set(b[0])])
    element = [question.name(("element", axis)) for axis in range(len(buffer.shape))]

    def reached(sites: list[tuple[Access, Path]], label: str) -> Set:
        exact = [(use, path) for use, path in sites if question.is_exact(use, (*loops, *path))]
        return _footprint(question, loops, exact, label).intersect(question.element_within(buffer.shape))

    for role, other in product(first, second):
        if role == other == _READ or _reducer(role, other) != reducer:
            continue
        one, two = reached(first[role], "a"), reached(second[other], "b")
        chosen = [*question.free_loop_vars(), *names[0][1:], *names[1][1:]]
        meet = solver.forget(solver.all_of([pairs, one, two]), chosen + element)
        run = solver.forget(solver.all_of([pairs, solver.forget(one, element), solver.forget(two, element)]), chosen)
        sure = solver.keep(meet.intersect(question.typical()), wanted).subtract(solver.keep(run.subtract(meet), wanted))
        if not sure.is_empty():
            return tuple(sorted(solver.example(sure, wanted)))
    return ()
