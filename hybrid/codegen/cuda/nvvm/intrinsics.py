"""Each intrinsic's type and its instructions, in terms that need no numba."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from hybrid.codegen.cuda.abi import MOST_BLOCKS, WARP
from hybrid.codegen.cuda.nvvm import emitter as gpu
from hybrid.codegen.cuda.nvvm import memory
from hybrid.codegen.cuda.nvvm.emitter import SINGLE, VOID, GpuEmitter
from hybrid.codegen.cuda.nvvm.memory import Group, Pointer
from hybrid.codegen.function import Intrinsic
from hybrid.codegen.llvm import arithmetic
from hybrid.codegen.llvm.emitter import I32, I64, call_external
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.operators import OPERATORS

Type = DType | Group | Pointer
_PAIR = DType.UINT32  # of 16-bit floats
# The result's type, and what emits it from a GpuEmitter and the arguments. That gives a list for a tuple.
Definition = tuple[Type | tuple[DType, ...] | None, Callable[..., Any]]


def define(intrinsic: Intrinsic, operands: Sequence[Type]) -> Definition:
    match intrinsic.family, intrinsic.parameters, operands:
        case "op", (str(name), DType() as dtype), _ if set(operands[name == "select" :]) == {dtype}:
            result = OPERATORS[name].result(dtype) if name in OPERATORS else dtype
            return result, lambda e, *args: gpu.operate(e, name, dtype, *args)
        case "convert", (DType() as source, DType() as target), (given,) if given is source:
            return target, lambda e, value: gpu.convert(e, value, source, target)
        case "literal", (DType() as dtype,), _:
            return dtype, lambda e, value: arithmetic.convert(e, value, FLOAT64 if dtype.is_float else INT64, dtype)
        case "constant", (DType() as dtype, str(spelling)), _:
            return dtype, lambda e: gpu.exact_constant(e, dtype, spelling)
        case "divide", (str(name), DType() as dtype), _:
            return INT64, lambda e, *args: gpu.divide(e, name, dtype, *args)
        case "narrow", (), _:
            return INT64, lambda e, index: e.builder.sext(e.builder.trunc(index, I32), I64)
        case "pointer" | "input" as family, (DType() as dtype,), _:
            made = Pointer(dtype, "global" if family == "pointer" else family)
            return made, lambda e, address: e.builder.inttoptr(address, made.type)
        case "local", (DType() as dtype, int(count)), _:
            return (made := Pointer(dtype, "local")), lambda e: memory.local(e, made, count)
        case "shared", (DType() as dtype, int(offset), _, int(total)), _:
            return (made := Pointer(dtype, "shared")), lambda e: memory.shared(e, made, offset, total)
        case "load", (), (Pointer() as pointer, _):
            group = Group(pointer.dtype, 1)
            return pointer.dtype, lambda e, *element: group.unpack(e, pointer.load(e, group, *element))[0]
        case "load_wide", (int(count),), (Pointer() as pointer, _):
            group = Group(pointer.dtype, count)
            return (pointer.dtype,) * count, lambda e, *element: group.unpack(e, pointer.load(e, group, *element))
        case "load_packed", (int(count),), (Pointer() as pointer, _):
            return (group := Group(pointer.dtype, count)), lambda e, *element: pointer.load(e, group, *element)
        case "store" | "store_wide", _, (Pointer() as pointer, _, *stored) if set(stored) == {pointer.dtype}:
            group = Group(pointer.dtype, len(stored))
            return None, lambda e, base, at, *elements: pointer.store(e, group, base, at, group.pack(e, elements))
        case "store_packed", _, (Pointer() as pointer, _, Group() as group) if group.dtype is pointer.dtype:
            return None, lambda e, *args: pointer.store(e, group, *args)
        case "blank", (DType() as dtype, int(count)), _:
            return (group := Group(dtype, count)), lambda _: group.type(None)
        case "atomic", (str(op),), (Pointer() as pointer, _, term) if term is pointer.dtype:
            return None, lambda e, *args: pointer.atomic(e, op, *args)
        case "report", (), _:
            return None, memory.report
        case "has_fault", (), _:
            return BOOL, memory.has_fault
        case "thread_index", (int(count),), _:
            return INT64, lambda e: _index(e, "tid", count)
        case "block_index", (), _:
            return INT64, lambda e: _index(e, "ctaid", MOST_BLOCKS)
        case "sync_block", (), _:
            return None, lambda e: _call(e, "barrier0", VOID)
        case "sync_team", (int(lanes),), _:
            return None, lambda e: _call(e, "bar.warp.sync", VOID, _members(e, lanes))
        case "any_in_block", (), _:
            return BOOL, lambda e, failed: _vote(e, None, failed)
        case "any_in_team", (int(lanes),), _:
            return BOOL, lambda e, failed: _vote(e, lanes, failed)
        case "shuffle", (int(lanes),), (dtype, _):
            return dtype, lambda e, *args: _shuffle(e, lanes, *args)
        case "pack", (), _:
            return _PAIR, _pack
        case "mma", (DType() as half,), _:
            return (FLOAT32,) * 4, lambda e, *args: _mma(e, half, args)
        case "load_squares", (int(count), order), (Pointer(space="shared") as pointer, _):
            return (_PAIR,) * count, lambda e, *row: _load_squares(e, count, order == "transposed", pointer.at(e, *row))
    raise AssertionError((intrinsic, operands))


def _call(emit: GpuEmitter, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    return call_external(emit.builder, f"llvm.nvvm.{name}", result, args)


def _index(emit: GpuEmitter, register: str, count: int) -> ir.Value:
    b = emit.builder
    value = _call(emit, f"read.ptx.sreg.{register}.x", I32)
    value.set_metadata("range", b.module.add_metadata([I32(0), I32(count)]))
    return b.zext(value, I64)


def _members(emit: GpuEmitter, lanes: int) -> ir.Value:
    """The mask of the lanes in this thread's team."""
    b = emit.builder
    first = b.and_(_call(emit, "read.ptx.sreg.tid.x", I32), I32(WARP - lanes))
    return b.shl(I32(2**lanes - 1), first)


def _vote(emit: GpuEmitter, lanes: int | None, failed: ir.Value) -> ir.Value:
    """Of a team, or of the block. `barrier`, unlike `bar`, lets threads arrive from different places."""
    vote = "bar.warp.sync $2; vote.sync.any.pred anyone, mine, $2;" if lanes else "barrier.red.or.pred anyone, 0, mine;"
    members = [_members(emit, lanes)] if lanes else []
    text = f"{{ .reg .pred mine, anyone; setp.ne.u32 mine, $1, 0; {vote} selp.u32 $0, 1, 0, anyone; }}"
    return emit.builder.icmp_unsigned("!=", emit.ptx(text, [I32], emit.builder.zext(failed, I32), *members), I32(0))


def _shuffle(emit: GpuEmitter, lanes: int, value: ir.Value, distance: ir.Value) -> ir.Value:
    """The value of the lane whose number differs by these bits. It goes as one or two words."""
    b = emit.builder
    bits = value.type if isinstance(value.type, ir.IntType) else I32 if value.type == SINGLE else I64
    rest = b.trunc(distance, I32), _members(emit, lanes)

    def exchanged(word: ir.Value) -> ir.Value:
        return emit.ptx(f"shfl.sync.bfly.b32 $0, $1, $2, {WARP - 1}, $3;", [I32], word, *rest)

    whole = b.bitcast(value, bits)
    if bits != I64:
        return b.bitcast(b.trunc(exchanged(b.zext(whole, I32)), bits), value.type)
    low, high = (b.zext(exchanged(b.trunc(b.lshr(whole, I64(shift)), I32)), I64) for shift in (0, 32))
    return b.bitcast(b.or_(low, b.shl(high, I64(32))), value.type)


def _pack(emit: GpuEmitter, low: ir.Value, high: ir.Value) -> ir.Value:
    b = emit.builder
    return b.or_(b.zext(low, I32), b.shl(b.zext(high, I32), I32(16)))


def _mma(emit: GpuEmitter, half: DType, operands: Sequence[ir.Value]) -> list[ir.Value]:
    kind = "f16" if half is DType.FLOAT16 else "bf16"
    registers = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    sums = emit.ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};", [SINGLE] * 4, *operands)
    return [emit.builder.extract_value(sums, n) for n in range(4)]


def _load_squares(emit: GpuEmitter, count: int, transposed: bool, row: ir.Value) -> list[ir.Value]:
    b, results = emit.builder, ", ".join(f"${n}" for n in range(count))
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{{results}}}, [${count}];"
    pairs = emit.ptx(text, [I32] * count, b.trunc(b.ptrtoint(row, I64), I32))
    return [b.extract_value(pairs, n) for n in range(count)]
