"""The rewrite that looks through a nest's operands first, so that its minima and maxima need not watch for NaN."""

import math
from dataclasses import dataclass, replace

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32
from hybrid.ir.traversal import Names, allocated, clone, find, statements, substitute, touched, transform, written
from hybrid.transforms.rewrites.step import Step, replace_loop

_UNWATCHFUL = {"min": "lesser", "max": "greater"}
_BOTH = frozenset({-1, 1})
Infinities = frozenset[int]  # the signs of those that a value may be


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
class Screen(Step):
    """The nest is written twice. The first copy runs if its operands are such that no term of an extremum is NaN.

    The second is named `careful`.
    """

    careful: str

    def describe(self) -> str:
        return f"look for NaN before {self.loop}, and not in each of its terms"

    def apply(self, program: ir.Program) -> ir.Program:
        nest, _ = self.editable(program, self.loop)
        self.require_new(program, self.careful)
        updates, changing = extrema_of(nest), written((nest,)) | allocated((nest,))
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

        names = Names(program)
        counter = ir.Var(names.fresh(self.careful))
        suspect = ir.Buffer(names.fresh("suspect"), BOOL)
        read = touched([update.value for update in updates]) - changing  # the others only reach tests and integers
        tensors = sorted((tensor for tensor in read if tensor.dtype.is_float), key=lambda tensor: tensor.name)
        looks = [stmt for tensor in tensors for stmt in _look(tensor, allowed, suspect, names)]
        careful = replace(nest, var=counter, body=substitute(clone(nest.body, names), {nest.var: counter}))
        unwatchful = transform(nest, lambda node: quick.get(node, node) if isinstance(node, ir.Update) else node)
        choice = ir.If(ir.Load(suspect), (careful,), (unwatchful,))
        screened = replace_loop(
            program, self.loop, ir.Allocate(suspect), ir.Store(suspect, (), build.FALSE), *looks, choice
        )
        self.require_written(screened, list(statements(looks)), nest)
        return screened


def _look(tensor: ir.Buffer, allowed: Infinities, suspect: ir.Buffer, names: Names) -> ir.Block:
    counters = build.counters_for(tensor, names)
    value: ir.Expr = ir.Load(tensor, counters)
    value = build.cast(value, FLOAT32) if value.dtype.is_half else value
    below, above = (build.const(bound, value.dtype) for bound in (-math.inf, math.inf))
    tests = [
        build.op("ge" if -1 in allowed else "gt", value, below),
        build.op("le" if 1 in allowed else "lt", value, above),
    ]
    return build.nest(counters, tensor.shape, [ir.Update(suspect, (), build.op("invert", build.all_of(tests)), "or")])
