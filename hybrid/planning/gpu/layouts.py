"""Arranges a sum of products so that its main loop copies whole vectors, and works out next to no indices.

A convolution's channels become its innermost terms, so that all of a stage belongs to one tap of the window.
A factor that is used often, but lies badly, is copied by a launch of its own: turned, or else padded.
"""

from dataclasses import replace

from hybrid.analysis.contractions import Term, masked_load
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.traversal import find, loops_in, results_of, variables
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import collapsed_if_constant, names_of
from hybrid.planning.gpu.tiles import term_counts
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.rewrites import Stage, ZeroPad

_MOST_PADDING = 1 / 8  # of the terms
# Multiply-adds for each element, that pay for its trip through memory. Tensor cores lose far more by a poor layout.
_USES_ON_TENSOR_CORES, _USES = 256, 1024
_LAUNCH = 8  # elements for each thread of the device, that could be copied in the time of a launch
_LOOSE = 2  # times the sectors of a contiguous load, which threads that copy single elements can bear


class Layout:
    def __init__(self, costs: GpuCosts, batch: list[str], sides: list[list[str]], dtype: DType | None) -> None:
        """The loops make a perfect nest. `sides` may take another order, and `dtype` is the tensor cores'."""
        self._costs, self._schedule, self._batch, self._dtype = costs, costs.schedule, batch, dtype
        self.sides = sides

    def arrange(self, reduction: list[str]) -> bool:
        """Gives whether whole vectors of both factors can now be copied."""
        terms = self._joined(self._with_channels_last(reduction))
        for number in range(2):
            if not self._lies_well(self._factor(terms[-1], number), terms[-1]):
                self._turn(terms, number) or self._pack(terms, number)
        return all(self._lies_well(self._factor(terms[-1], number), terms[-1]) for number in range(2))

    @property
    def _free(self) -> list[str]:
        return [*self._batch, *self.sides[0], *self.sides[1]]

    def _factor(self, innermost: str, number: int) -> ir.Expr:
        term = Term.of(self._schedule.loop(innermost).body)
        assert term
        return term.factors[number]

    def _side_of(self, factor: ir.Expr) -> list[str]:
        return max(self.sides, key=lambda side: sum(ir.Var(name) in variables(factor) for name in side))

    def _multiple(self, count: int) -> int | None:
        """The longest stage that so many terms nearly fill."""
        return next((n for n in term_counts(self._dtype) if -count % n <= count * _MOST_PADDING), None)

    def _with_channels_last(self, names: list[str]) -> list[str]:
        """Where the innermost loop is a short window, a long loop takes its place, if each factor can be read so."""
        costs, loops = self._costs, [self._schedule.loop(name) for name in names]
        if costs.trips(loops[-1]) >= term_counts(self._dtype)[-1]:
            return names
        factors = [self._factor(names[-1], number) for number in range(2)]
        for loop in sorted((loop for loop in loops if self._multiple(costs.trips(loop))), key=costs.trips)[::-1]:
            if all(self._lies_well(each, loop.name) or self._pays(names, self._elements(each)) for each in factors):
                return self._schedule.try_reorder([*(name for name in names if name != loop.name), loop.name], names)
        return names

    def _joined(self, names: list[str]) -> list[str]:
        """One loop, where it can be, of a whole number of stages."""
        if len(names) > 1:
            self._pad(names[-1], self._multiple(self._costs.trips(self._schedule.loop(names[-1]))))
        names = collapsed_if_constant(self._schedule, names)
        count = self._costs.trips(self._schedule.loop(names[-1]))
        self._pad(names[-1], self._multiple(count) or term_counts(self._dtype)[-1])
        return names

    def _pad(self, name: str, multiple: int | None) -> None:
        loop, place = self._schedule.find(name)
        if multiple and place.ranges.tails(loop, multiple) != set():
            self._schedule.tries(ZeroPad(name, multiple))

    def _runs_along(self, factor: ir.Expr, name: str) -> bool:
        loop = self._schedule.loop(name)
        if self._dtype:
            return self._costs.copy_width(factor, loop) * factor.dtype.size == VECTOR_BYTES
        loads = (load for load in find(factor, ir.Load) if loop.var in variables(load))
        return max((self._costs.waste(load, loop.var) for load in loads), default=_LOOSE + 1) <= _LOOSE

    def _ways(self, factor: ir.Expr, terms: str) -> list[str]:
        """The loops along which it may lie. Tensor cores take bytes only along the terms."""
        side = self._side_of(factor)[-1]
        return [terms] if self._dtype and self._dtype.size == 1 else [terms, side] if self._dtype else [side, terms]

    def _lies_well(self, factor: ir.Expr, terms: str) -> bool:
        return any(self._runs_along(factor, name) for name in self._ways(factor, terms))

    def _elements(self, factor: ir.Expr) -> int:
        return sum(self._costs.bytes(load.buffer) // load.dtype.size for load in find(factor, ir.Load))

    def _pays(self, terms: list[str], elements: int) -> bool:
        gpu, work = self._costs.target, self._costs.trips(*map(self._schedule.loop, (*self._free, *terms)))
        moved = elements + _LAUNCH * gpu.busy_threads
        guess = work >= moved * (_USES_ON_TENSOR_CORES if self._dtype else _USES) and 2 * elements <= gpu.scratch_bytes
        return self._schedule.choices.whether(f"a copy of {elements} elements for {self._free[0]}", guess)

    def _turn(self, terms: list[str], number: int) -> bool:
        """A copy of its tensor has another axis last. With few results, its side may take another order too."""
        schedule, factor = self._schedule, self._factor(terms[-1], number)
        if not (copy := masked_load(factor)) or not self._pays(terms, self._elements(factor)):
            return False
        load, side, nest = copy[0], self._side_of(factor), schedule.loop(self._free[0])
        if load.buffer in results_of((nest,)):
            return False
        results = self._costs.trips(*map(schedule.loop, self._free))
        ways = self._ways(factor, terms[-1])
        for name in ways + side[:-1] * (side[-1] in ways and results < self._elements(factor)):
            for last in reversed(range(len(load.indices))):
                axes = (*(axis for axis in range(len(load.indices)) if axis != last), last)
                turned = replace(load.buffer, shape=tuple(load.buffer.shape[axis] for axis in axes), strides=None)
                element = ir.Load(turned, tuple(load.indices[axis] for axis in axes))
                if self._runs_along(build.select(build.all_of(copy[1]), element, build.const(0, load.dtype)), name):
                    if name in side:
                        side.append(side.pop(side.index(name)))
                        schedule.reorder(self._free)
                    step = Stage(self._free[0], load.buffer.name, schedule.fresh(f"{load.buffer.name}_turned"), axes)
                    return schedule.tries(step)
        return False

    def _pack(self, terms: list[str], number: int) -> bool:
        """Its values are worked out ahead, in rows of terms that the padding has made whole vectors."""
        schedule, factor = self._schedule, self._factor(terms[-1], number)
        axes = [loop for loop in loops_in((schedule.loop(self._free[0]),)) if loop.var in variables(factor)]
        if not (self._dtype and self._pays(terms, self._costs.trips(*axes))):
            return False
        name = next((load.buffer.name for load in find(factor, ir.Load)), "factor")
        return schedule.tries(schedule.pack(self._free[0], factor, names_of(axes), f"{name}_packed"))
