"""The way in: a function is run on placeholders, and the tensors that it returns become a program."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybrid.frontends.script.captures import Captures
from hybrid.frontends.script.source import Source
from hybrid.frontends.signature import Argument, ConstantArgument, Result, Size, TensorArgument, Translation
from hybrid.frontends.sizes import map_buffers
from hybrid.frontends.te.declarations import placeholder
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.frontends.te.tensor import Tensor
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.expr import SizeVar
from hybrid.frontends.traced.containers import untagged
from hybrid.frontends.traced.returned import Returned
from hybrid.frontends.traced.running import run
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, find


def translate(source: Source, arguments: Mapping[str, Argument], strict: bool = False) -> Translation:
    """The arguments' containers are tagged, and their numbers are all constants.

    With sizes among them the result is only a candidate: see `sizes.agrees`.
    """
    stand_ins = _StandIns()
    value, references = run(source, {name: untagged(stand_ins.make(name, each)) for name, each in arguments.items()})
    inputs, returned = stand_ins.tensors, Returned.of(value, stand_ins.tensors, source)
    outputs = [tensor for tensor in dict.fromkeys(returned.tensors) if tensor not in inputs]
    lowered = lower_schedule(returned.schedule, [*inputs, *outputs], source.tree.name, strict=strict)
    for var in lowered.variables.keys() - stand_ins.sizes.values():
        remedy = "Take sizes from the inputs' shapes, and pass numbers as arguments."
        raise source.error(source.tree, f"nothing gives the variable `{var.name}` a value", remedy)
    program = replace(stand_ins.laid_out(lowered), span=source.span(source.tree))
    results = tuple(
        Result("argument", inputs[tensor].position) if tensor in inputs else Result("output", outputs.index(tensor))
        for tensor in returned.tensors
    )
    captures = Captures()  # taken now, so that what the function itself changes does not make it stale
    for key, read in references.readings.items():
        captures.watch(key, read)
    positions = tuple(argument.position for argument in inputs.values())
    return Translation(program, positions, (), results[0] if returned.is_single else results, captures.unchanged)


class _StandIns:
    def __init__(self) -> None:
        self.tensors: dict[Tensor, TensorArgument] = {}
        self.sizes: dict[int, SizeVar] = {}
        self._names = Names()

    def make(self, name: str, argument: Argument) -> Any:
        match argument:
            case TensorArgument(_, dtype, shape):
                tensor = placeholder([*map(self._extent, shape)], str(dtype), self._names.fresh(name))
                self.tensors[tensor] = argument
                return tensor
            case ConstantArgument(value):
                return value
        assert isinstance(argument, tuple), argument
        return tuple(self.make(name, item) for item in argument)

    def _extent(self, extent: int | Size) -> object:
        if isinstance(extent, int):
            return extent
        return self.sizes.setdefault(extent.number, SizeVar(f"size{extent.number}")) + extent.offset

    def laid_out(self, lowered: Lowered) -> ir.Program:
        """The program with the arguments' strides, and its sizes in the order of their numbers."""
        program, names = lowered.program, Names(lowered.program)
        known = {number: lowered.variables[var] for number, var in self.sizes.items()}
        typical: dict[int, int] = {}
        for argument in self.tensors.values():
            for size in (each for each in (*argument.shape, *(argument.strides or ())) if isinstance(each, Size)):
                typical[size.number] = size.typical
                if size.number not in known:
                    known[size.number] = ir.Var(names.fresh(f"size{size.number}"))

        def stride(step: int | Size) -> ir.Expr:
            if isinstance(step, int):
                return ir.Const(step)
            return linear.mul(linear.add(known[step.number], step.offset), -1 if step.negated else 1)

        # An input whose address is taken stays dense. The call then copies it.
        addressed = {window.buffer for window in find(program.body, ir.Window) if window.passed_as == "address"}
        strided = {
            buffer: replace(buffer, strides=tuple(map(stride, argument.strides)))
            for buffer, argument in zip(program.inputs, self.tensors.values(), strict=True)
            if argument.strides and buffer not in addressed
        }
        sizes = tuple((known[number], typical[number]) for number in sorted(known))
        program = replace(program, sizes=sizes, smallest_size=ir.SMALLEST_SIZE)
        return map_buffers(program, lambda buffer: strided.get(buffer, buffer)) if strided else program
