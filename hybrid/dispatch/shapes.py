"""When to compile for exact shapes, and when for a range of them.

A kernel's first two sets of shapes get code of their own. After that, the extents and strides that have changed are
left to run time. Code planned for ten rows is poor for a million, so each variant serves one band of sizes.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from hybrid.analysis.ranges import LARGEST_SIZE, Ranges
from hybrid.errors import OutOfRoom
from hybrid.frontends.signature import Leaf, Size, TensorArgument, Translation, specialised
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.interpreter import evaluate
from hybrid.ir.nodes import SMALLEST_SIZE
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import allocated, loops_in, operands, statements, touched, variables, walk
from hybrid.runtime.builds import typical_size
from hybrid.transforms.passes.simplify import simplify_expr

Described = tuple[Leaf, ...]
EXACT_VARIANTS = 2
# Where an integer changes its meaning: as an extent, as a small exponent, or by outgrowing a dtype.
_THRESHOLDS = (-(2**31), -(2**15), -(2**7), -1, 0, 1, 2, 3, 4, 5, 2**7, 2**8, 2**15, 65505, 2**16, 2**31, 2**32)


def _map_numbers(arguments: Described, change: Callable[[int], int | Size]) -> Described:
    def numbers(items: tuple[int | Size, ...]) -> tuple[int | Size, ...]:
        return tuple(change(item) if isinstance(item, int) else item for item in items)

    return tuple(
        replace(leaf, shape=numbers(leaf.shape), strides=leaf.strides and numbers(leaf.strides))
        if isinstance(leaf, TensorArgument)
        else leaf
        for leaf in arguments
    )


class ShapeHistory:
    def __init__(self) -> None:
        self._exact: dict[Hashable, list[list[int]]] = {}
        self._changed: dict[Hashable, set[int]] = {}

    def generalise(self, arguments: Described, among: Described | None = None) -> tuple[Described, tuple[int, ...]]:
        """The arguments to compile for, and the values that their sizes have in this call.

        `among` is a looser description of the same call, for the earlier calls to be compared by.
        """
        numbers: list[int] = []

        def note(number: int) -> int:
            numbers.append(number)
            return 0

        family = _map_numbers(among or arguments, note)
        exact = self._exact.setdefault(family, [])
        if numbers not in exact and len(exact) < EXACT_VARIANTS:
            exact.append(numbers)
        if numbers in exact:
            return arguments, ()
        changed = self._changed.setdefault(family, set())
        changed |= {place for earlier in exact for place, number in enumerate(numbers) if number != earlier[place]}
        # Numbers that have always differed by the same amount, such as n and n + 1, share a size.
        groups: dict[tuple[int, ...], list[int]] = {}
        for place in sorted(changed):
            if SMALLEST_SIZE <= abs(numbers[place]) <= LARGEST_SIZE:
                growth = tuple(abs(numbers[place]) - abs(earlier[place]) for earlier in exact)
                groups.setdefault(growth, []).append(place)
        sizes = tuple(min(abs(numbers[place]) for place in group) for group in groups.values())
        loose: list[int | Size] = list(numbers)
        for number, (group, size) in enumerate(zip(groups.values(), sizes, strict=True)):
            for place in group:
                loose[place] = Size(number, typical_size(size), abs(numbers[place]) - size, negated=numbers[place] < 0)
        remaining = iter(loose)
        return _map_numbers(arguments, lambda _: next(remaining)), sizes


class SizeClasses:
    """Whether a hybrid function's translation for run-time sizes may serve a call, in place of the exact one.

    Given exact shapes, the frontend folds what depends only on them. It then skips branches, gives variables narrower
    types, and refuses shapes that do not fit. So the two translations are compared. That takes milliseconds, and is
    done once for each class of sizes: those on which every formula of the sizes alone would fold in the same way.
    """

    def __init__(self, general: Translation) -> None:
        self.general, self._formulas = general, _formulas(general.program)
        self._served: dict[Hashable, bool] = {}

    def serves(self, sizes: Sequence[int], exact: Callable[[], Translation]) -> bool:
        """Raises what `exact` does."""
        sizes = self.general.with_typical_capacities(sizes)
        values = {var.name: size for (var, _), size in zip(self.general.program.sizes, sizes, strict=True)}
        key = tuple(_outcome(formula, values) for formula in self._formulas)
        if key not in self._served:
            self._served[key] = _means_the_same(self.general, sizes, exact())
        return self._served[key]


def _formulas(program: ir.Program) -> list[ir.Expr]:
    """The expressions that read nothing but sizes: the largest ones, and the conditions inside those."""
    sizes = {size for size, _ in program.sizes}
    stores = [stmt for stmt in statements(program.body) if isinstance(stmt, ir.Store) and not stmt.buffer.shape]
    counts, named = Counter(store.buffer for store in stores), dict[ir.Buffer, ir.Expr]()

    def resolved(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return named.get(node.buffer, node) if isinstance(node, ir.Load) else node

    def is_formula(expr: ir.Expr) -> bool:
        return not touched(expr) and variables(expr) <= sizes

    def formulas(expr: ir.Expr) -> Iterator[ir.Expr]:
        if not is_formula(expr):
            for operand in operands(expr):
                yield from formulas(operand)
        elif variables(expr):
            yield expr
            yield from (node for node in walk(expr) if isinstance(node, ir.Op) and node.dtype is BOOL)

    for store in stores:
        if counts[store.buffer] == 1 and is_formula(value := transform(store.value, resolved)):
            named[store.buffer] = value
    body = transform(program.body, resolved)
    roots = [operand for stmt in statements(body) for operand in operands(stmt)]
    roots += [*map(linear.extent, loops_in(body))]
    roots += [extent for buffer in (*program.outputs, *allocated(body)) for extent in buffer.shape]
    return list(dict.fromkeys(formula for root in roots for formula in formulas(root)))


def _outcome(formula: ir.Expr, values: dict[str, int]) -> int | None:
    try:
        return bisect_right(_THRESHOLDS, evaluate(formula, values))
    except (ArithmeticError, IndexError, OutOfRoom, ValueError):  # a check in it fails
        return None


def _means_the_same(general: Translation, sizes: Sequence[int], exact: Translation) -> bool:
    """Folding also changes a program's form, so the two need only have the same types and faults."""
    given, wanted = specialised(general.program, sizes), specialised(exact.program, exact.with_typical_capacities())
    outputs = [[(buffer.dtype, buffer.shape) for buffer in each.outputs] for each in (given, wanted)]
    return (
        (general.returns, outputs[0]) == (exact.returns, outputs[1])
        and _typed_work(exact.program) <= _typed_work(general.program)
        and _certain_faults(given) <= _certain_faults(wanted)
    )


def _typed_work(program: ir.Program) -> set[Hashable]:
    """Each operator on data, by its place in the source, with the dtype that it works in."""
    return {
        (node.span, node.name, node.args[0].dtype)
        for node in walk(program.body)
        if isinstance(node, ir.Op) and touched(node)
    }


def _certain_faults(program: ir.Program) -> set[Hashable]:
    """Those that are raised whenever they are reached."""

    def condition(node: ir.Assert | ir.Check) -> ir.Expr:
        return node.condition if isinstance(node, ir.Assert) else simplify_expr(build.passes(node), Ranges({}, {}))

    tests = (
        node
        for node in walk(program.body)
        if isinstance(node, ir.Assert | ir.Check) and node.fault.error is not OutOfRoom
    )
    return {(node.span, node.fault.error) for node in tests if condition(node) == build.FALSE}
