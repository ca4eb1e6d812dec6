"""A hybrid function called on te tensors: it is translated, and its loops become one operation of the graph."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hybrid.analysis.ranges import Ranges
from hybrid.frontends import signature
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import (
    PADDED_FORM,
    Argument,
    ConstantArgument,
    NeedsImplicit,
    NeedsValue,
    Result,
    ScalarArgument,
    Size,
    Translation,
)
from hybrid.frontends.te.tensor import HybridOp, Tensor
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.context import TYPICAL_SIZE, Lowered
from hybrid.frontends.tir.datatypes import element_of
from hybrid.frontends.tir.expr import ExprOp, FloatImm, IntImm, PrimExpr, SizeVar, StringImm, Var
from hybrid.frontends.tir.stmt import AssertStmt
from hybrid.frontends.tir.view import Viewer, view
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, DType
from hybrid.ir.rebuilding import Names, map_blocks, map_operands
from hybrid.ir.traversal import may_fault, touched, written
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.pipeline import run_passes
from hybrid.transforms.passes.scalars import inline_scalars
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.passes.storage import privatise, remove_dead_fills


def declare(source: Source, arguments: Mapping[str, Any], strict: bool) -> Tensor | list[Tensor]:
    """The tensors that the function returns: a list, unless there is just one."""
    given, translation = _translated(source, arguments, strict)
    program, returns = translation.program, translation.returns
    if not returns:
        raise source.error(source.tree, f"{program.name} returns no tensor", "Return the tensors that it writes.")
    inputs = [given.leaves[position] for position in translation.input_positions]
    changed = [tensor for tensor, buffer in zip(inputs, program.inputs, strict=True) if buffer in written(program.body)]
    for tensor in (tensor for tensor in changed if sum(other is tensor for other in inputs) > 1):
        raise source.error(source.tree, f"the kernel writes `{tensor.name}`, which it is given twice", "Pass a copy.")
    results = translation.results
    if translation.capacities or any(result.is_trimmed for result in results):
        problem = f"a length in {program.name} depends on data, but a te graph must know shapes ahead"
        raise source.error(source.tree, problem, PADDED_FORM)
    if any(result.is_complex or result.kind == "list" for result in results):
        problem = f"{program.name} returns a list or complex numbers, which no te tensor can hold"
        raise source.error(source.tree, problem, "Return real arrays.")
    # An operation's outputs start at zero anyway, and the loops of a fill would be among its axes.
    program = replace(program, body=without_zero_fills(program.body, program.outputs))
    program, numbers = _with_copies(program, translation, results)
    op = _operation(run_passes(program, _TIDY), translation, given, inputs)
    tensors = [op.output(number) for number in numbers]
    return tensors[0] if len(tensors) == 1 else tensors


class SymbolicArguments:
    """te tensors, variables and constants, described as the script frontend's arguments.

    `deciding` are the positions of the scalars that a shape has been found to depend on.
    """

    def __init__(self, source: Source, arguments: Mapping[str, Any], deciding: Collection[int]) -> None:
        self._source, self._deciding = source, deciding
        self.leaves: list[Any] = []
        self.sizes: list[PrimExpr] = []  # by number
        self.assumed: list[PrimExpr] = []  # the sizes that are no extent, and so might be negative
        self._note_extents(list(arguments.values()))
        self.described = {name: self._describe(name, value) for name, value in arguments.items()}

    def _note_extents(self, value: object) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self._note_extents(item)
        elif isinstance(value, Tensor):
            for extent in value.shape:
                self._extent(extent)

    def _describe(self, name: str, value: object) -> Argument:
        if isinstance(value, list | tuple):
            return tuple(self._describe(name, item) for item in value)
        position = len(self.leaves)
        self.leaves.append(value.asobject() if isinstance(value, ExprOp) and not isinstance(value, Tensor) else value)
        match self.leaves[-1]:
            case Tensor() as tensor:
                return signature.TensorArgument(
                    position, element_of(tensor.dtype), tuple(map(self._extent, tensor.shape))
                )
            case StringImm(value=text):
                return ConstantArgument(text)
            case IntImm() | FloatImm() as constant:
                return ConstantArgument(_number(constant))
            case PrimExpr() as expr:
                return self._variable(name, expr, position)
        return ConstantArgument(value)

    def _variable(self, name: str, expr: PrimExpr, position: int) -> Argument:
        dtype, is_extent = element_of(expr.dtype), self._number_of(expr) is not None
        if dtype.is_integer and (is_extent or isinstance(expr, SizeVar) or position in self._deciding):
            self.assumed += [] if is_extent or isinstance(expr, SizeVar) else [expr]
            return self._size(expr)
        if position in self._deciding:
            problem = f"`{name}` is a {dtype} variable, but the structure of the kernel depends on its value"
            raise self._source.error(self._source.tree, problem, "Pass a constant.")
        return ScalarArgument(position, dtype, weak=dtype is DType.INT32)

    def _extent(self, extent: PrimExpr) -> int | Size:
        return extent.value if isinstance(extent, IntImm) else self._size(extent)

    def _size(self, expr: PrimExpr) -> Size:
        """An extent such as `2 * n` is a size of its own. What it has to do with `n` is seen again in lowering."""
        if (number := self._number_of(expr)) is None:
            number = len(self.sizes)
            self.sizes.append(expr)
        return Size(number, TYPICAL_SIZE)

    def _number_of(self, expr: PrimExpr) -> int | None:
        return next((number for number, size in enumerate(self.sizes) if functor.structural_equal(size, expr)), None)


def _number(constant: IntImm | FloatImm) -> object:
    """A constant of TVM's default dtype is what a Python literal becomes, so it is weak as a literal is."""
    dtype = element_of(constant.dtype)
    if dtype is BOOL:
        return bool(constant.value)
    return constant.value if dtype in (DType.INT32, FLOAT32) else dtype.convert(constant.value)


def _translated(source: Source, arguments: Mapping[str, Any], strict: bool) -> tuple[SymbolicArguments, Translation]:
    deciding: set[int] = set()
    while True:
        given = SymbolicArguments(source, arguments, deciding)
        try:
            return given, translate(source, given.described, strict, smallest_size=0)
        except NeedsValue as need:
            deciding |= need.positions
        except NeedsImplicit:
            problem = "a kernel that is given te tensors cannot capture an array, or draw random numbers"
            raise source.error(source.tree, problem, "Pass those values in a placeholder.") from None


def without_zero_fills(block: ir.Block, buffers: Iterable[ir.Buffer]) -> ir.Block:
    """Without the statements that fill these buffers, which are known to start at zero, before any other use."""
    kept = list(block)
    for buffer in buffers:
        position = next((at for at, stmt in enumerate(kept) if buffer in touched(stmt)), None)
        if position is not None and _stores_zeros(kept[position], buffer):
            del kept[position]
    return tuple(kept)


def _stores_zeros(stmt: ir.Stmt, buffer: ir.Buffer) -> bool:
    while isinstance(stmt, ir.For) and len(stmt.body) == 1:
        stmt = stmt.body[0]
    is_zero = isinstance(stmt, ir.Store) and stmt.buffer == buffer and stmt.value == build.const(0, buffer.dtype)
    return is_zero and not may_fault(stmt)


def _with_copies(
    program: ir.Program, translation: Translation, results: tuple[Result, ...]
) -> tuple[ir.Program, list[int]]:
    """The number of each result's output. An input that is returned gets one too, so that its readers come later."""
    names, numbers = Names(program), []
    for result in results:
        numbers.append(len(program.outputs) if result.kind == "argument" else result.index)
        if result.kind == "argument":
            original = program.inputs[translation.input_positions.index(result.index)]
            copy = replace(original, name=names.fresh(f"{original.name}_result"))
            element = build.loop_vars_for(copy, names)
            loops = build.nest(element, copy.shape, [ir.Store(copy, element, ir.Load(original, element))], program.span)
            program = replace(program, outputs=(*program.outputs, copy), body=program.body + loops)
    return program, numbers


def _operation(
    program: ir.Program, translation: Translation, given: SymbolicArguments, inputs: list[Tensor]
) -> HybridOp:
    scalars = zip(program.scalars, translation.scalar_positions, strict=True)
    meanings = {var: given.leaves[position] for var, position in scalars}
    meanings |= {var: size for (var, _), size in zip(program.sizes, given.sizes, strict=True)}
    variables = {Var(var.name, meaning.dtype): var for var, meaning in meanings.items()}
    values = {shown: meanings[var] for shown, var in variables.items()}
    extents = Viewer(Lowered(program, (), {}, variables, {})).expr
    buffers = {
        Buffer([functor.substitute(extents(extent), values) for extent in each.shape], each.dtype, each.name): each
        for each in (*program.inputs, *program.outputs)
    }
    body = functor.substitute(view(Lowered(program, tuple(buffers), buffers, variables, {})).body, values)
    for size in given.assumed:
        body = AssertStmt(size >= 0, f"a size, `{size!r}`, is negative", body, program.span, error="ValueError")
    ins, outs = [*buffers][: len(inputs)], [*buffers][len(inputs) :]
    return HybridOp(program.name, inputs, ins, outs, body, program.strict)


def _simplify_expressions(program: ir.Program) -> ir.Program:
    """Unlike `simplify`, keeps the user's loops and branches: a schedule may name a loop of one trip."""

    def visit(block: ir.Block, ranges: Ranges) -> ir.Block:
        result = []
        for stmt in (map_operands(each, lambda expr: simplify_expr(expr, ranges)) for each in block):
            inner = ranges.within(stmt) if isinstance(stmt, ir.For) else ranges
            result.append(map_blocks(stmt, partial(visit, ranges=inner)))
        return tuple(stmt for stmt in result if not _does_nothing(stmt))

    return replace(program, body=visit(program.body, Ranges.of(program)))


def _does_nothing(stmt: ir.Stmt) -> bool:
    """Such as what is left of a temporary's fill, once the temporary has moved into a loop."""
    is_empty_loop = isinstance(stmt, ir.For) and not stmt.body
    return is_empty_loop or (isinstance(stmt, ir.Assert) and stmt.condition == build.TRUE)


_PROVE = (_simplify_expressions, remove_proved_checks, privatise, inline_scalars)
_TIDY = (*_PROVE, *_PROVE, remove_dead_fills, _simplify_expressions)
