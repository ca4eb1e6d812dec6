"""A scan along the lanes of a vector. Its links are combined in a tree, and then applied to the carried value.

From vector to vector, a float sum is compensated and a linear recurrence is a float64, so rounding errors build up
less than in the loop. Where regrouping could make or lose a NaN or an infinity, or magnify what cancels, the vector's
links run again in order. So do all links that cannot be regrouped.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from hybrid.analysis.scans import DELAY, LINEAR, Link, Scan
from hybrid.codegen import syntax
from hybrid.codegen.cpu.expressions import Expressions
from hybrid.codegen.syntax import Operand
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, INT32
from hybrid.ir.traversal import find

Emit = Callable[[ir.Block, Expressions], None]


class LaneScans:
    """For one vector loop, and made just ahead of it. Every lane must be active."""

    def __init__(self, scans: Sequence[Scan], width: int, here: Expressions) -> None:
        self._scans = {scan: _LaneScan(scan, width, here) for scan in scans}

    def block(self, body: ir.Block, here: Expressions, emit: Emit) -> None:
        """The statements see a vector of the scalar's values: before its link, and then after it."""
        done, after = 0, dict[Scan, ast.expr]()
        for position in sorted({at for scan in self._scans for at in (scan.first, scan.last)}):
            emit(body[done:position], here)
            done = position
            for scan in (scan for scan in self._scans if scan.first == position):
                before, after[scan] = self._scans[scan].run(here)
                here = replace(here, loaded=here.loaded | {scan.state: before})
            for scan in (scan for scan in self._scans if scan.last == position):
                here, done = replace(here, loaded=here.loaded | {scan.state: after[scan]}), position + 1
        emit(body[done:], here)


class _LaneScan:
    def __init__(self, scan: Scan, width: int, outside: Expressions) -> None:
        self._scan, self._width, self._dtype = scan, width, scan.state.dtype
        self._code = code = outside.code
        self._scalar = code.identifier(scan.store.buffer.name)
        self._is_rounded = bool(self._dtype.is_float and scan.link and scan.link.op in ("add", LINEAR))
        self._fine = code.fresh(f"{self._scalar}_fine")  # what a sum has lost, or a linear recurrence's float64
        self._restart()

    def _restart(self) -> None:
        code, link = self._code, self._scan.link
        if link and self._is_rounded:
            nothing = build.identity("add", self._dtype)
            code.assign(self._fine, code.convert(self._scalar, FLOAT64) if link.scale else code.constant(nothing))

    def run(self, here: Expressions) -> tuple[ast.expr, ast.expr]:
        """Gives each lane's value before its link, and after it. The scalar is left as the last lane's."""
        assert here.lanes
        assert not here.lanes.mask
        code, link, width = self._code, self._scan.link, self._width
        start, after = code.named(code.convert(self._scalar, self._dtype, width), "start"), code.fresh("after")
        if link is None:
            code.assign(after, start)
            self._in_order(after, here)
        else:
            lane = here.lanes.varying.var
            exact, term = (code.named(here.like(lane, each)) if each else None for each in (link.scale, link.term))
            scale = exact and code.named(code.convert(exact, self._dtype, width))
            scales, terms = self._prefixes(link.op, scale, term)
            if self._is_rounded:
                carried = self._recurrence(exact, scales, terms, after) if exact else self._sum(terms, after)
                for is_safe in code.arms(self._is_safe(link, scale, after), True, False):
                    if is_safe:
                        code.assign([self._scalar, self._fine], ast.Tuple(carried, ast.Load()))
                    else:
                        self._in_order(after, here)
            else:
                code.assign(after, self._linked(link.op, scales, terms, start))
                scale, term = (each and self._last(each) for each in (scales, terms))
                code.assign(self._scalar, self._linked(link.op, scale, term, self._scalar))
        return code.named(self._shuffled("shifted", [width, *range(width - 1)], after, start)), syntax.node(after)

    def _prefixes(self, op: str, scale: ast.expr | None, term: ast.expr | None) -> tuple[ast.expr | None, ...]:
        """In groups of 2, 4, 8 lanes, each lane of the upper half takes in the last of the lower: Sklansky's tree.

        A sum of terms that are not negative then never falls from one lane to the next.
        """
        code, lanes = self._code, range(self._width)
        for half in (1 << level for level in range(self._width.bit_length() - 1) if op != DELAY):
            lower = f"last_of_{half}", [lane - lane % (2 * half) + half - 1 for lane in lanes]
            upper = f"upper_{half}", [lane + self._width * bool(lane & half) for lane in lanes]
            if term:
                joined = self._linked(op, scale, term, self._shuffled(*lower, term, term))
                term = code.named(self._shuffled(*upper, term, joined))
            if scale:
                joined = code.op("mul", scale, self._shuffled(*lower, scale, scale))
                scale = code.named(self._shuffled(*upper, scale, joined))
        return scale, term

    # The next two give the scalar and its finer part, worked out apart from the vector, which would be slower.

    def _sum(self, terms: ast.expr | None, after: str) -> list[ast.expr]:
        assert terms
        code, total = self._code, self._scalar
        code.assign(after, code.op("add", total, code.op("add", self._fine, terms)))
        added = code.named(code.op("add", self._fine, self._last(terms)))
        new = code.named(code.op("add", total, added))
        return [new, code.op("neg", code.op("sub", code.op("sub", new, total), added))]

    def _recurrence(
        self, exact: ast.expr, scales: ast.expr | None, terms: ast.expr | None, after: str
    ) -> list[ast.expr]:
        assert scales
        code = self._code
        code.assign(after, self._linked(LINEAR, scales, terms, code.convert(self._fine, self._dtype)))
        scale = self._last(scales) if self._dtype is FLOAT64 else code.call("reduce", ("mul",), exact)
        term = terms and code.convert(self._last(terms), FLOAT64)
        return [self._last(after), self._linked(LINEAR, scale, term, self._fine)]

    def _linked(self, op: str, scale: ast.expr | None, term: ast.expr | None, value: Operand) -> ast.expr:
        code = self._code
        if scale and term and self._is_rounded:
            return code.op("fma", scale, value, term)
        if scale:
            return code.op("add", code.op("mul", scale, value), term) if term else code.op("mul", scale, value)
        assert term
        return term if op == DELAY else code.op(op, value, term)

    def _last(self, vector: Operand) -> ast.expr:
        return self._code.call("lane", (), vector, self._width - 1)

    def _shuffled(self, name: str, order: Sequence[int], first: Operand, second: Operand) -> ast.expr:
        return self._code.call("shuffle", tuple(order), first, second, name=name)

    def _is_safe(self, link: Link, scale: ast.expr | None, after: str) -> ast.expr:
        """No product of scales may leave the normal numbers. A running product that does must stay out of them."""
        code, least = self._code, float(np.finfo(self._dtype.numpy).tiny)

        def test(name: str, value: Operand, bound: float) -> ast.expr:
            return code.op(name, value, code.constant(build.const(bound, self._dtype)))

        tests = [code.op("isfinite", after)]
        if scale:
            size, smallest = code.named(code.op("abs", scale)), least ** (1 / self._width)
            tests.append(code.op("or", test("ge", size, smallest), test("eq", size, 0)))
            tests.append(test("le", size, 1 if link.term else 1 / smallest))
        if not link.term:
            was_zero = test("eq", code.convert(self._fine, self._dtype, self._width), 0)
            tests.append(code.op("or", test("ge", code.op("abs", after), least), was_zero))
        fails = code.op("invert", reduce(lambda a, b: code.op("and", a, b), tests))
        holds = code.op("invert", code.call("any", (), fails))
        # A sum that is NaN stays so, however it is grouped.
        return code.call("likely", (), holds if scale else code.op("or", holds, code.op("isnan", self._scalar)))

    def _in_order(self, after: str, here: Expressions) -> None:
        code, scan, lane = self._code, self._scan, self._code.fresh("lane")
        varying = (each for each in find(scan.store.value, ir.Load) if here.varies(each) and each != scan.state)
        operands: dict[ir.Expr, ast.expr] = {each: code.call("lane", (), here.value(each), lane) for each in varying}
        with code.loop(lane, syntax.call("range", self._width)):
            code.assign(self._scalar, replace(here, lanes=None, loaded=operands).value(scan.store.value))
            numbers = code.call("count", (self._width,), code.constant(build.const(0, INT32)))
            is_this = code.op("eq", numbers, code.convert(lane, INT32))
            code.assign(after, code.op("select", is_this, self._scalar, after))
        self._restart()
