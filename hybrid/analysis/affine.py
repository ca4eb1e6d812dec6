"""Turns indices and conditions into isl constraints.

Every loop variable, size and unknown value is a named isl parameter, so sets from different statements combine by name.
Whatever is not affine becomes a fresh unknown. That can only add solutions, and it clears `exact`.
"""

from collections.abc import Sequence
from itertools import count

from hybrid.analysis.places import Guard, Path, Place, loops_on
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.analysis.solver import Affine, Set, all_of, any_of, choose, number, parameter
from hybrid.ir import linear
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.nodes import Break, Cast, Check, Const, Expr, For, Op, Select, Stmt, Var, Window, remembered
from hybrid.ir.operators import OPPOSITE
from hybrid.ir.traversal import Access, jumps, reach, touched, unstable, variables

_MOST_PIECES = 64  # of a set
_MOST_CASES = 12  # of a piecewise value


@remembered
def _may_break(loop: For) -> bool:
    return any(isinstance(jump, Break) for jump in jumps(loop.body))


class Question:
    """Names the parameters of one question about code at `place`, whose own loops are held fixed.

    Given all of that `code`, a load of what it never changes has one value throughout.
    """

    def __init__(self, place: Place, code: Sequence[Stmt] = ()) -> None:
        self.place, self._code = place, code
        self._names: dict[object, str] = {}
        self._unknowns = count()
        self.hidden: set[Var] = set()  # inside expressions that are not affine, and have a parameter of their own

    def name(self, key: object) -> str:
        return self._names.setdefault(key, f"p{len(self._names)}")

    def unknown(self) -> str:
        return f"u{next(self._unknowns)}"

    def is_invariant(self, expr: Expr) -> bool:
        return bool(self._code) and not touched(expr) & unstable(self._code)

    def context(self) -> Set:
        program = self.place.program
        sizes = [parameter(self.name(size)) for size, _ in program.sizes]
        smallest, largest = number(program.smallest_size), number(LARGEST_SIZE)
        limits = [size.ge_set(smallest).intersect(size.le_set(largest)) for size in sizes]
        return all_of([*limits, Instance(self, (), "").domain(self.place.path)])

    def typical(self) -> Set:
        """Where each size has its typical value. For examples, never for proofs."""
        return all_of(parameter(self.name(size)).eq_set(number(value)) for size, value in self.place.program.sizes)

    def is_exact(self, access: Access, path: Path) -> bool:
        """Whether isl is told all about when the access is made, and which element it touches."""
        instance = Instance(self, path, "")
        instance.domain(path)
        instance.touches(reach(access))
        return instance.exact and not isinstance(access, Window)

    def free_loop_vars(self) -> list[str]:
        """The loop variables around the place that really take every value which the constraints so far allow."""
        instance = Instance(self, (), "")
        instance.domain(self.place.path)
        loop_vars = [loop.var for loop in loops_on(self.place.path)] if instance.exact else []
        return [self.name(loop_var) for loop_var in loop_vars if loop_var not in self.hidden]

    def element(self, rank: int) -> list[Affine]:
        return [parameter(self.name(("element", axis))) for axis in range(rank)]

    def element_within(self, shape: tuple[Expr, ...]) -> Set:
        extents = map(Instance(self, (), "").value, shape)
        pairs = zip(self.element(len(shape)), extents, strict=True)
        return all_of(axis.ge_set(number(0)).intersect(axis.lt_set(extent)) for axis, extent in pairs)


class Instance:
    """One execution of a node at the end of `path`. Instances with the same label share their loop variables."""

    def __init__(self, question: Question, path: Path, label: str) -> None:
        self._question, self._label = question, label
        loops = loops_on(path)
        self._ranges = question.place.ranges.within(*loops)
        self.loop_vars = {loop.var: question.name((loop.var, label)) for loop in loops}
        self.unknowns: list[str] = []
        self.exact = True

    def loop_var(self, loop: For) -> Affine:
        return self.value(loop.var)

    def domain(self, path: Path) -> Set:
        """Each failed `==` doubles its pieces, so past a limit a guard is left out."""
        domain = all_of(())
        for frame in path:
            narrower = domain.intersect(self.frame(frame))
            if isinstance(frame, Guard) and narrower.n_basic_set() > _MOST_PIECES:
                self.exact = False
            else:
                domain = narrower
        return domain

    def frame(self, frame: For | Guard) -> Set:
        if isinstance(frame, Guard):
            return self.truth(frame.condition, frame.holds)
        if _may_break(frame):
            self.exact = False
        loop_var = self.loop_var(frame)
        return self._compare("ge", loop_var, frame.start).intersect(self._compare("lt", loop_var, frame.stop))

    def touches(self, indices: tuple[Expr, ...]) -> Set:
        """Where the indices name the question's element."""
        element = self._question.element(len(indices))
        return all_of(axis.eq_set(self.value(index)) for axis, index in zip(element, indices, strict=True))

    def _compare(self, name: str, left: Affine, right: Expr) -> Set:
        # One convex set for the usual `loop_var < min(a, b)`, where isl's own min would split it in two.
        if isinstance(right, Op) and (name, right.name) in (("lt", "min"), ("ge", "max")):
            return all_of(self._compare(name, left, arg) for arg in right.args)
        return getattr(left, f"{name}_set")(self.value(right))

    def truth(self, condition: Expr | None, holds: bool = True) -> Set:
        match condition:
            case Const(value):
                return all_of(()) if value == holds else any_of(())
            case Op("invert", (inner,)):
                return self.truth(inner, not holds)
            case Op("and" | "or" as name, args):
                combine = all_of if holds == (name == "and") else any_of
                return combine(self.truth(arg, holds) for arg in args)
            case Select(test, then, otherwise):
                arms = ((True, then), (False, otherwise))
                return any_of(self.truth(test, taken).intersect(self.truth(arm, holds)) for taken, arm in arms)
            case Op(name, (a, b)) if name in OPPOSITE and a.dtype is INT64:
                return self._compare(name if holds else OPPOSITE[name], self.value(a), b)
        self.exact = False
        return all_of(())

    def value(self, expr: Expr) -> Affine:
        match expr:
            case Const(value):
                return number(int(value))
            case Var():
                return parameter(self.loop_vars.get(expr) or self._question.name(expr))
            case Check(value):
                return self.value(value)
            case Op(name, args) if not self._ranges.may_wrap(expr):
                # The length of a slice between two unknowns has many cases, and those of its uses multiply.
                if (result := self._arithmetic(name, args)) is not None and result.n_piece() <= _MOST_CASES:
                    return result
            case Select(condition, then, otherwise):
                was_exact, self.exact = self.exact, True
                taken = self.truth(condition)
                decidable, self.exact = self.exact, was_exact
                if decidable:
                    return choose(taken, self.value(then), self.value(otherwise))
            case Cast(value) if value.dtype is BOOL:
                return self.value(Select(value, Const(1), Const(0)))
        if not touched(expr) and not variables(expr) & self.loop_vars.keys():
            self._question.hidden |= variables(expr)
            return parameter(self._question.name(expr))  # unknown, but the same for every instance
        self.exact = False
        # The guards around the place, which have no label, may have read an older value.
        if self._label and not variables(expr) & self.loop_vars.keys() and self._question.is_invariant(expr):
            return parameter(self._question.name(expr))
        self.unknowns.append(self._question.unknown())
        return parameter(self.unknowns[-1])

    def _arithmetic(self, name: str, args: tuple[Expr, ...]) -> Affine | None:
        match name, args:
            case "add" | "sub" | "min" | "max", (a, b):
                return getattr(self.value(a), name)(self.value(b))
            case "mul", (a, b) if isinstance(a, Const) or isinstance(b, Const):
                return self.value(a).mul(self.value(b))
            case "mul", _ if not touched(args) and not variables(args) & self.loop_vars.keys():
                constant, factors = linear.monomial(Op(name, args, INT64))
                self._question.hidden |= variables(args)
                return parameter(self._question.name(frozenset(factors.items()))).mul(number(constant))
            case "floordiv", (a, Const(divisor) as b) if divisor:
                return self.value(a).div(self.value(b)).floor()
            case "mod", (a, Const(divisor) as b) if divisor:
                whole, by = self.value(a), self.value(b)
                return whole.sub(whole.div(by).floor().mul(by))
            case "neg", (a,):
                return self.value(a).neg()
            case "abs", (a,):
                inner = self.value(a)
                return inner.max(inner.neg())
            case "wrap", (a, b):
                index = self.value(a)
                return choose(index.lt_set(number(0)), index.add(self.value(b)), index)
        return None
