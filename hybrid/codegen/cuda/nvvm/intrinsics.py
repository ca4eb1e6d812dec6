"""Each intrinsic's type and its instructions, in terms that need no numba."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.codegen.cuda.abi import MOST_BLOCKS
from hybrid.codegen.cuda.nvvm import memory, numbers, threads
from hybrid.codegen.cuda.nvvm.memory import Group, Pointer
from hybrid.codegen.function import Intrinsic
from hybrid.ir.dtypes import BOOL, FLOAT32, INT64, DType
from hybrid.ir.operators import OPERATORS

Type = DType | Group | Pointer
_PAIR = DType.UINT32  # of 16-bit floats


@dataclass(frozen=True)
class Definition:
    result: Type | tuple[DType, ...] | None
    emit: Callable[..., Any]  # from a GpuEmitter and the arguments; it gives a list for a tuple


def define(intrinsic: Intrinsic, operands: Sequence[Type]) -> Definition:
    found = _on_numbers(intrinsic, operands) or _on_memory(intrinsic, operands) or _on_threads(intrinsic, operands)
    assert found, (intrinsic, operands)
    return found


def _on_numbers(intrinsic: Intrinsic, operands: Sequence[Type]) -> Definition | None:
    match intrinsic.family, intrinsic.parameters:
        case "op", (str(name), DType() as dtype) if set(operands[name == "select" :]) == {dtype}:
            result = OPERATORS[name].result(dtype) if name in OPERATORS else dtype
            return Definition(result, lambda e, *args: numbers.operate(e, name, dtype, *args))
        case "convert", (DType() as source, DType() as target) if operands[0] is source:
            return Definition(target, lambda e, value: numbers.convert(e, value, source, target))
        case "literal", (DType() as dtype,):
            return Definition(dtype, lambda e, value: numbers.literal(e, dtype, value))
        case "constant", (DType() as dtype, str(spelling)):
            return Definition(dtype, lambda e: numbers.constant(e, dtype, spelling))
        case "divide", (str(name), DType() as dtype):
            return Definition(INT64, lambda e, *args: numbers.divide(e, name, dtype, *args))
        case "narrow", ():
            return Definition(INT64, numbers.narrow)
    return None


def _on_memory(intrinsic: Intrinsic, operands: Sequence[Type]) -> Definition | None:
    match intrinsic.family, intrinsic.parameters, operands:
        case "pointer" | "input" as family, (DType() as dtype,), _:
            made = Pointer(dtype, "global" if family == "pointer" else family)
            return Definition(made, lambda e, address: e.builder.inttoptr(address, made.type))
        case "local", (DType() as dtype, int(count)), _:
            return Definition(made := Pointer(dtype, "local"), lambda e: memory.local(e, made, count))
        case "shared", (DType() as dtype, int(offset), _, int(total)), _:
            return Definition(made := Pointer(dtype, "shared"), lambda e: memory.shared(e, made, offset, total))
        case "load", (), (Pointer() as pointer, _):
            group = Group(pointer.dtype, 1)
            return Definition(pointer.dtype, lambda e, *element: group.unpack(e, pointer.load(e, group, *element))[0])
        case "load_wide", (int(count),), (Pointer() as pointer, _):
            group = Group(pointer.dtype, count)
            return Definition(
                (pointer.dtype,) * count, lambda e, *element: group.unpack(e, pointer.load(e, group, *element))
            )
        case "load_packed", (int(count),), (Pointer() as pointer, _):
            return Definition(
                group := Group(pointer.dtype, count), lambda e, *element: pointer.load(e, group, *element)
            )
        case "store" | "store_wide", _, (Pointer() as pointer, _, *stored) if set(stored) == {pointer.dtype}:
            group = Group(pointer.dtype, len(stored))
            return Definition(
                None, lambda e, base, at, *elements: pointer.store(e, group, base, at, group.pack(e, elements))
            )
        case "store_packed", _, (Pointer() as pointer, _, Group() as group) if group.dtype is pointer.dtype:
            return Definition(None, lambda e, *args: pointer.store(e, group, *args))
        case "blank", (DType() as dtype, int(count)), _:
            return Definition(group := Group(dtype, count), lambda _: group.type(None))
        case "atomic", (str(op),), (Pointer() as pointer, _, term) if term is pointer.dtype:
            return Definition(None, lambda e, *args: pointer.atomic(e, op, *args))
        case "report", (), _:
            return Definition(None, memory.report)
        case "has_fault", (), _:
            return Definition(BOOL, memory.has_fault)
    return None


def _on_threads(intrinsic: Intrinsic, operands: Sequence[Type]) -> Definition | None:
    match intrinsic.family, intrinsic.parameters, operands:
        case "thread_index", (int(count),), _:
            return Definition(INT64, lambda e: threads.index(e, "tid", count))
        case "block_index", (), _:
            return Definition(INT64, lambda e: threads.index(e, "ctaid", MOST_BLOCKS))
        case "sync_block", (), _:
            return Definition(None, threads.sync_block)
        case "sync_team", (int(lanes),), _:
            return Definition(None, lambda e: threads.sync_team(e, lanes))
        case "any_in_block", (), _:
            return Definition(BOOL, threads.any_in_block)
        case "any_in_team", (int(lanes),), _:
            return Definition(BOOL, lambda e, failed: threads.any_in_team(e, lanes, failed))
        case "shuffle", (int(lanes),), (dtype, _):
            return Definition(dtype, lambda e, *args: threads.shuffle(e, lanes, *args))
        case "pack", (), _:
            return Definition(_PAIR, threads.pack)
        case "mma", (DType() as half,), _:
            return Definition((FLOAT32,) * 4, lambda e, *args: threads.mma(e, half, args))
        case "load_squares", (int(count), order), (Pointer(space="shared") as pointer, _):
            transposed, element = order == "transposed", pointer.element
            return Definition(
                (_PAIR,) * count,
                lambda e, base, at: threads.load_squares(e, count, transposed, pointer.at(e, base, at, element)),
            )
    return None
