"""Running a program with tensors whose lengths depend on data. Each is given room, and more if that runs out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.dispatch.arguments import as_number
from hybrid.dispatch.launcher import Launcher
from hybrid.driver.cache import Runnable
from hybrid.errors import OutOfRoom, ShapeError, describe
from hybrid.frontends.signature import Result, Translation, size_sources
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import evaluate, interpret
from hybrid.ir.rebuilding import Names
from hybrid.runtime.buffers import Array
from hybrid.runtime.cuda.array import Storage
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.executable import FUNCTIONS

Capacities = dict[str, int]
Typical = tuple[tuple[str, int], ...]  # the capacities to plan for, where they are not the program's own
T = TypeVar("T")

_FIRST = 16
_CHEAP = 1 << 20  # up to here, a run that is wasted costs more than room that is
_PLANNED = (1 << 16, 1 << 20, 1 << 24)  # code is planned again when a capacity has reached one of these


def first_capacities(translation: Translation, fixed: Capacities) -> Capacities:
    return {var.name: _FIRST for var in translation.capacity_vars if var.name not in fixed}


def with_room(
    translation: Translation, capacities: Capacities, written: Sequence[Storage], run: Callable[[Capacities], T]
) -> T:
    """`run`, with these capacities or larger ones. Each run finds the written arrays as they were at first."""
    before = [array.copy() for array in written]
    while True:
        try:
            return run(capacities)
        except OutOfRoom as fault:
            name, needed = fault.capacity, fault.needed
        for array, saved in zip(written, before, strict=True):
            array[...] = saved
        if (old := capacities.get(name)) is None:
            problem = f"{translation.program.name} needs a length of {needed}, but is given a shorter result"
            raise ShapeError(problem, translation.program.span, "Give it the results of the call on these arguments.")
        if max(needed, old + 1) > LARGEST_SIZE:
            raise _hopeless(translation, needed)
        capacities = capacities | {name: min(max(needed + needed // 8, old * (4 if old < _CHEAP else 2)), LARGEST_SIZE)}


def _typical(translation: Translation, capacities: Capacities) -> Typical:
    reached = (
        (var.name, [n for n in _PLANNED if n <= capacities.get(var.name, 0)]) for var in translation.capacity_vars
    )
    return tuple((name, steps[-1]) for name, steps in reached if steps)


def planned_for(program: ir.Program, typical: Typical) -> ir.Program:
    return replace(program, sizes=tuple((var, dict(typical).get(var.name, n)) for var, n in program.sizes))


def _hopeless(translation: Translation, length: int) -> MemoryError:
    problem = f"{translation.program.name} has no memory for a tensor whose length, from its data, is about {length:,}"
    return MemoryError(describe(problem, translation.program.span, "Check the values that decide the length."))


class GrowingLauncher(Launcher):
    """Its attributes are those of `current`, the launcher for the capacities that last sufficed.

    Once they are large, later calls get code that is planned for them.
    """

    _latest: tuple[Capacities, Launcher]

    def __init__(
        self,
        translation: Translation,
        compiled: Callable[[Typical], Runnable],
        sizes: Sequence[int],
        device: Device | None,
        copied: Sequence[int],
        fixed: Capacities,
        remembered: Capacities,
    ) -> None:
        """`fixed` follow from the arguments' shapes. `remembered` is shared by the launchers of one program."""
        self._settings, self._compiled = (translation, sizes, device, copied), compiled
        self._fixed, self._remembered = fixed, remembered
        self.typical = _typical(translation, remembered | fixed)
        self._least = first_capacities(translation, fixed)
        self._adopt(self._least, self._sized(self._least))

    @property
    def current(self) -> Launcher:
        return self._latest[1]

    def run(self, leaves: Sequence[Any], out: Sequence[Any] | None = None) -> Sequence[Storage]:
        translation, (latest, launcher) = self.translation, self._latest
        self.check_writes([leaves[position] for position in translation.input_positions])
        written, tried = [leaves[position] for position in translation.written], self._least

        def run(capacities: Capacities) -> Sequence[Storage]:
            nonlocal tried
            tried = capacities
            sized = launcher if capacities == latest else self._sized(capacities)
            outputs = sized.run(leaves, out)
            if sized is not launcher:
                typical, self.typical = self.typical, _typical(translation, capacities | self._fixed)
                self._adopt(capacities, sized if typical == self.typical else self._sized(capacities))
                self._remembered.update(capacities)
            return outputs

        guess = {name: self._remembered.get(name, n) for name, n in self._least.items()}
        # What other calls needed may be far too much for this one, as when their rows were shorter.
        for start in (guess, self._least)[guess == self._least :]:
            try:
                return with_room(translation, start, written, run)
            except MemoryError:
                if not tried:
                    raise
        raise _hopeless(translation, max(tried.values()))

    def _sized(self, capacities: Capacities) -> Launcher:
        (translation, sizes, device, copied), executable = self._settings, self._compiled(self.typical)
        chosen = [(capacities | self._fixed)[var.name] for var in translation.capacity_vars]
        try:
            return Launcher(translation, executable, (*sizes, *chosen), device, copied)
        except ShapeError:
            if capacities == self._least:
                raise
            raise MemoryError from None

    def _adopt(self, capacities: Capacities, launcher: Launcher) -> None:
        vars(self).update(vars(launcher), _latest=(capacities, launcher))


def fixed_capacities(
    translation: Translation, sizes: Sequence[int], leaves: Sequence[Any] | Mapping[int, Any]
) -> Capacities:
    """Those that its inputs show. A backward pass is given arrays with as much room as its forward pass had."""
    program = translation.program
    pairs = zip(program.inputs, map(leaves.__getitem__, translation.input_positions), strict=True)
    shapes = {buffer: leaf.shape for buffer, leaf in pairs if getattr(leaf, "ndim", None) == len(buffer.shape)}
    known = {var: size for (var, _), size in zip(program.sizes, sizes, strict=False)}
    values, fixed = {var.name: size for var, size in known.items()}, {}
    for size, buffer, axis, slope, rest in size_sources([*shapes], set(known)):
        room = (shapes[buffer][axis] - evaluate(rest, values)) // evaluate(slope, values)
        values[size.name] = fixed[size.name] = max(room, ir.SMALLEST_SIZE)
    return fixed


def interpreted(translation: Translation, program: ir.Program, leaves: Mapping[int, Any]) -> list[Array]:
    """The outputs of the translation's program, or one with the same meaning, from the IR's interpreter."""
    program = replace(program, body=(*program.body, *_padding(program, translation.function_results)))
    inputs = [leaves[position] for position in translation.input_positions]
    numbers = (*(as_number(leaves[position]) for position in translation.scalar_positions), *translation.constants)
    scalars = {var.name: number for var, number in zip(program.scalars, numbers, strict=True)}
    written = [leaves[position] for position in translation.written if translation.capacities]
    fixed = fixed_capacities(translation, (), leaves)
    return with_room(
        translation,
        first_capacities(translation, fixed),
        written,
        lambda capacities: interpret(program, inputs, scalars | capacities | fixed, FUNCTIONS),
    )


def _padding(program: ir.Program, results: Sequence[Result]) -> list[ir.Stmt]:
    """Writes the elements of the outputs that no result has, since the interpreter reports any that are undefined."""
    names, stmts = Names(program), list[ir.Stmt]()
    for number, output in enumerate(program.outputs):
        own = [result for result in results if result.kind != "argument" and result.index == number]
        if not own or not all(result.is_trimmed for result in own):
            continue
        at = build.loop_vars_for(output, names)
        body: ir.Block = (ir.Store(output, at, build.const(0, output.dtype)),)
        for result in own:
            is_unused: ir.Expr = build.FALSE
            for index, length in zip(at, result.extents, strict=False):
                if length is not None:
                    is_unused = build.op("or", is_unused, build.op("ge", index, ir.Load(program.outputs[length])))
            body = (ir.If(is_unused, body),)
        stmts += build.nest(at, output.shape, body, program.span)
    return stmts
