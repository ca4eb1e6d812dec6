"""Rewrites that make one test outside a nest, so that the usual case runs without a test in every iteration."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from hybrid.analysis.places import Place
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32
from hybrid.ir.rebuilding import Names, clone, clone_loop, replace_each
from hybrid.ir.traversal import find, loops_in, statements, touched, unstable, variables
from hybrid.transforms.rewrites.lengths import Limit as Limit
from hybrid.transforms.rewrites.step import Step, replace_loop

_UNWATCHFUL = {"min": "lesser", "max": "greater"}
_BOTH = frozenset({-1, 1})
Infinities = frozenset[int]  # the signs of those that a value may be


@dataclass(frozen=True)
class Specialise(Step):
    """The loop's body is written twice. The first copy runs where each loop in `whole` goes its whole length."""

    whole: tuple[str, ...]
    summary = "give the whole tiles of {loop} their own code"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        inner = {each.name: each for each in loops_in(loop.body)}
        lengths: dict[ir.Expr, ir.Const] = {}
        for name in self.whole:
            length = linear.whole_length(inner[name]) if name in inner else None
            if length is None or variables(inner[name].stop) & {each.var for each in inner.values()}:
                raise self.refusal(f"{name} is not a tile whose length is known at the start of the body", loop)
            lengths[inner[name].stop] = length

        whole = replace_each(loop.body, ir.For, lambda each: replace(each, stop=lengths.get(each.stop, each.stop)))
        test = build.all_of(build.op("eq", stop, length) for stop, length in lengths.items())
        versions = ir.If(test, whole, clone(loop.body, Names(program)))
        return replace_loop(program, self.loop, replace(loop, body=(versions,)))


def extrema_of(nest: ir.For) -> list[ir.Update]:
    return [update for update in find(nest, ir.Update) if update.op in _UNWATCHFUL and update.buffer.dtype.is_float]


@dataclass(frozen=True)
class _Operands:
    """What follows if no fixed tensor has a NaN, or an infinity other than these."""

    changing: set[ir.Buffer]
    allowed: Infinities

    def without_nan(self, expr: ir.Expr) -> tuple[ir.Expr, Infinities] | None:
        """If the expression cannot be NaN: a cheaper spelling of it, and the infinities that it can be."""
        match expr:
            case _ if not expr.dtype.is_float:
                return expr, Infinities()
            case ir.Const(value) if not math.isnan(value):
                return expr, Infinities([int(math.copysign(1, value))] if math.isinf(value) else [])
            case ir.Load(buffer) if buffer not in self.changing:
                return expr, self.allowed
            case ir.Cast(value, dtype) if inner := self.without_nan(value):
                widens = value.dtype.is_float and value.dtype.size < dtype.size
                return replace(expr, value=inner[0]), inner[1] if widens else _BOTH
            case ir.Op(name, args) if len(known := [*filter(None, map(self.without_nan, args))]) == len(args):
                args, signs = tuple(arg for arg, _ in known), [each for _, each in known]
                if name in _UNWATCHFUL:
                    return replace(expr, name=_UNWATCHFUL[name], args=args[::-1]), signs[0] | signs[1]
                if (infinities := _infinities(name, signs)) is not None:
                    return replace(expr, args=args), infinities
        return None


def _infinities(name: str, operands: list[Infinities]) -> Infinities | None:
    """None if the result may be NaN. Any arithmetic may overflow."""
    match name, operands:
        case "neg", [signs]:
            return Infinities(-sign for sign in signs)
        case "abs" | "square", _:
            return Infinities([1])
        case "add", [left, right] if not any(-sign in right for sign in left):
            return _BOTH
        case "sub", [left, right] if not left & right:
            return _BOTH
        case "mul", [left, right] if not left | right:
            return _BOTH
    return None


@dataclass(frozen=True)
class VersionOnOperands(Step):
    """The nest is written twice. The second copy is named `careful`, and runs if an operand has a suspect element."""

    careful: str

    def _versioned(
        self,
        program: ir.Program,
        nest: ir.For,
        quick: ir.For,
        tensors: Iterable[ir.Buffer],
        is_suspect: Callable[[ir.Expr], ir.Expr],
        names: Names,
    ) -> ir.Program:
        suspect, looks = ir.Buffer(names.fresh("suspect"), BOOL), ir.Block()
        for tensor in sorted(tensors, key=lambda tensor: tensor.name):
            element = ir.Load(tensor, loop_vars := build.loop_vars_for(tensor, names))
            test = is_suspect(build.cast(element, FLOAT32) if tensor.dtype.is_half else element)
            looks += build.nest(loop_vars, tensor.shape, [ir.Update(suspect, (), test, "or")])
        choice = ir.If(ir.Load(suspect), (clone_loop(nest, self.careful, names),), (quick,))
        start = ir.Allocate(suspect), ir.Store(suspect, (), build.FALSE)
        versioned = replace_loop(program, self.loop, *start, *looks, choice)
        self.require_written(versioned, list(statements(looks)), nest)
        return versioned


@dataclass(frozen=True)
class VersionOnNan(VersionOnOperands):
    """The first copy runs if its operands are such that no term of an extremum is NaN."""

    summary = "look for NaN before {loop}, and not in each of its terms"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.careful)
        updates, changing = extrema_of(nest), unstable((nest,))
        if program.strict:
            raise self.refusal("strict=True keeps the sign of a zero", nest)
        # An infinity that never wins is common, as the length of a missing edge, so it is let through if it can be.
        losing = Infinities(1 if update.op == "min" else -1 for update in updates)
        for allowed in (_BOTH, losing, Infinities()):
            terms = [_Operands(changing, allowed).without_nan(update.value) for update in updates]
            if updates and all(terms):
                break
        else:
            raise self.refusal("it has no extremum whose terms the operands can vouch for", nest)
        quick = {
            u: replace(u, op=_UNWATCHFUL[u.op], value=term[0]) for u, term in zip(updates, terms, strict=True) if term
        }

        def is_suspect(value: ir.Expr) -> ir.Expr:
            below, above = (build.const(bound, value.dtype) for bound in (-math.inf, math.inf))
            is_above = build.op("ge" if -1 in allowed else "gt", value, below)
            return build.op("invert", build.op("and", is_above, build.op("le" if 1 in allowed else "lt", value, above)))

        read = touched([update.value for update in updates]) - changing  # the others only reach tests and integers
        unwatchful = replace_each(nest, ir.Update, lambda update: quick.get(update, update))
        floats = [tensor for tensor in read if tensor.dtype.is_float]
        return self._versioned(program, nest, unwatchful, floats, is_suspect, names)
