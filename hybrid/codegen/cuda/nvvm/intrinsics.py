"""Each intrinsic's type and its instructions, in terms that need no numba."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir

from hybrid.codegen.cuda.abi import ALIGNMENT, MOST_BLOCKS, MOST_STATIC_BYTES, WARP, Status
from hybrid.codegen.cuda.nvvm import emitter as gpu
from hybrid.codegen.cuda.nvvm.emitter import SINGLE, VOID, GpuEmitter
from hybrid.codegen.function import Intrinsic
from hybrid.codegen.llvm import arithmetic
from hybrid.codegen.llvm.emitter import I8, I32, I64, call_external, lanes_of, llvm_type, several
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.generations import Shape
from hybrid.ir.operators import OPERATORS

_ADDRESS_SPACES = {"local": 0, "input": 1, "global": 1, "shared": 3}
_ORDER = "monotonic"
_SIGN = 1 << 31  # of a float32's bits
# The bits of 2**-100. A subnormal number is under half of its last place, and no sum with it is subnormal.
_LEAST_SAFE_TERM = 27 << 23
_WORD = DType.UINT32  # a register of a tensor core's factors
_FACTORS = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16", DType.INT8: "s8", DType.UINT8: "u8"}


@dataclass(frozen=True)
class Group:
    """Neighbouring elements in one access. PTX has no vectors of more than four, so small ones go in words."""

    dtype: DType
    count: int

    @property
    def size(self) -> int:
        return self.count * self.dtype.size

    @property
    def type(self) -> ir.Type:
        unit = llvm_type(self.dtype) if self.dtype.size >= 4 else ir.IntType(8 * min(4, self.size))
        return several(unit, max(1, self.size // max(4, self.dtype.size)))

    def unpack(self, emit: GpuEmitter, whole: ir.Value) -> list[ir.Value]:
        b, units, bits = emit.builder, lanes_of(whole), 8 * self.dtype.size
        elements = [b.extract_element(whole, I32(n)) for n in range(units)] if units > 1 else [whole]
        if units < self.count:
            shifts = range(0, elements[0].type.width, bits)
            elements = [b.trunc(b.lshr(word, word.type(by)), ir.IntType(bits)) for word in elements for by in shifts]
        return [b.icmp_unsigned("!=", element, I8(0)) for element in elements] if self.dtype is BOOL else elements

    def pack(self, emit: GpuEmitter, values: Sequence[ir.Value]) -> ir.Value:
        b, whole = emit.builder, ir.Constant(self.type, None)
        units, parts = lanes_of(whole), [b.zext(value, I8) if self.dtype is BOOL else value for value in values]
        if (each := self.count // units) > 1:
            unit = self.type.element if units > 1 else self.type
            placed = [b.shl(b.zext(part, unit), unit(n % each * part.type.width)) for n, part in enumerate(parts)]
            parts = [reduce(b.or_, placed[first : first + each]) for first in range(0, self.count, each)]
        if units == 1:
            return parts[0]
        for n, part in enumerate(parts):
            whole = b.insert_element(whole, part, I32(n))
        return whole


@dataclass(frozen=True)
class Pointer:
    """A kind of pointer. An "input" is to global memory that the kernel does not write."""

    dtype: DType
    space: str

    @property
    def element(self) -> ir.Type:
        return Group(self.dtype, 1).type

    @property
    def type(self) -> ir.Type:
        return self.type_to(self.element)

    def type_to(self, target: ir.Type) -> ir.Type:
        return target.as_pointer(_ADDRESS_SPACES[self.space])

    def at(self, emit: GpuEmitter, base: ir.Value, offset: ir.Value, target: ir.Type | None = None) -> ir.Value:
        element = emit.builder.gep(base, [offset], inbounds=True)
        return emit.builder.bitcast(element, self.type_to(target)) if target else element

    def load(self, emit: GpuEmitter, group: Group, base: ir.Value, offset: ir.Value) -> ir.Value:
        b = emit.builder
        whole = b.load(self.at(emit, base, offset, group.type), align=group.size)
        if self.space == "input":  # so it goes through the read-only cache, and may be moved past stores
            whole.set_metadata("invariant.load", b.module.add_metadata([]))
        return whole

    def store(self, emit: GpuEmitter, group: Group, base: ir.Value, offset: ir.Value, whole: ir.Value) -> None:
        emit.builder.store(whole, self.at(emit, base, offset, group.type), align=group.size)

    def atomic(self, emit: GpuEmitter, op: str, base: ir.Value, offset: ir.Value, value: ir.Value) -> None:
        b, dtype, pointer = emit.builder, self.dtype, self.at(emit, base, offset)
        instruction = {"lesser": "min", "greater": "max"}.get(op, op)
        if (dtype, op, self.space) == (FLOAT32, "add", "global"):
            self._add_without_flushing(emit, b.ptrtoint(pointer, I64), value)
        elif dtype.is_float and op == "add":
            emit.ptx(f"red.{self.space}.add.f{8 * dtype.size} [$0], $1;", [], b.ptrtoint(pointer, I64), value)
        elif dtype.is_integer and dtype.size >= 4 and op != "mul":
            unsigned = instruction in ("min", "max") and not dtype.is_signed
            b.atomic_rmw("u" * unsigned + instruction, pointer, value, _ORDER)
        else:
            self._swap_until_done(emit, op, b.ptrtoint(pointer, I64), value)

    def _add_without_flushing(self, emit: GpuEmitter, address: ir.Value, term: ir.Value) -> None:
        """`red.global.add.f32` takes subnormal numbers as zero, which changes no sum that has a large enough term.

        Zero is a common term, and changes only -0.0, so it is one swap for which nothing waits. Tiny terms take a loop.
        """
        b = emit.builder
        bits = b.bitcast(term, I32)
        size = b.and_(bits, I32(_SIGN - 1))
        tests = f".reg .pred large, zero; setp.ge.u32 large, $2, {_LEAST_SAFE_TERM}; setp.eq.u32 zero, $2, 0;"
        updates = f"@large red.global.add.f32 [$0], $1; @zero atom.global.cas.b32 _, [$0], {_SIGN}, $3;"
        emit.ptx(f"{{ {tests} {updates} }}", [], address, term, size, bits)
        with b.if_then(b.icmp_unsigned("<", b.sub(size, I32(1)), I32(_LEAST_SAFE_TERM - 1)), likely=False):
            self._swap_until_done(emit, "add", address, term, I32(-_SIGN))  # a plain load would race with `red`

    def _swap_until_done(
        self, emit: GpuEmitter, op: str, address: ir.Value, value: ir.Value, guess: ir.Value | None = None
    ) -> None:
        """Compare-and-swap, on the aligned word that holds the element, until it succeeds or would change nothing.

        A `guess` at the word saves the first load. The update must change it.
        """
        b, bits, one = emit.builder, ir.IntType(8 * self.dtype.size), Group(self.dtype, 1)
        word = I64 if bits == I64 else I32
        within = b.and_(address, I64(word.width // 8 - 1 if bits != word else 0))
        pointer, shift = b.inttoptr(b.sub(address, within), self.type_to(word)), b.shl(b.trunc(within, word), word(3))
        others = b.not_(b.shl(b.zext(bits(-1), word), shift))
        first, before = b.load(pointer) if guess is None else guess, b.block
        again, attempt, done = map(b.append_basic_block, ("swap", "swap.attempt", "swap.end"))
        b.branch(again)
        b.position_at_end(again)
        expected = b.phi(word)
        old = one.unpack(emit, b.bitcast(b.trunc(b.lshr(expected, shift), bits), self.element))[0]
        new = b.bitcast(one.pack(emit, [gpu.operate(emit, op, self.dtype, old, value)]), bits)
        wanted = b.or_(b.and_(expected, others), b.shl(b.zext(new, word), shift))
        b.cbranch(b.icmp_unsigned("==", wanted, expected), done, attempt)
        b.position_at_end(attempt)
        outcome = b.cmpxchg(pointer, expected, wanted, _ORDER)
        expected.add_incoming(first, before)
        expected.add_incoming(b.extract_value(outcome, 0), b.block)
        b.cbranch(b.extract_value(outcome, 1), done, again)
        b.position_at_end(done)


def _local(emit: GpuEmitter, pointer: Pointer, count: int) -> ir.Value:
    with emit.builder.goto_entry_block():
        space = emit.builder.alloca(ir.ArrayType(pointer.element, max(count, 1)))
    return emit.builder.bitcast(space, pointer.type)


def _shared(emit: GpuEmitter, pointer: Pointer, offset: int, total: int) -> ir.Value:
    module = emit.builder.module
    if (space := module.globals.get("shared_memory")) is None:
        static = total if total <= MOST_STATIC_BYTES else 0  # an external array of no length is the dynamic memory
        space = ir.GlobalVariable(module, ir.ArrayType(I8, static), "shared_memory", _ADDRESS_SPACES["shared"])
        space.align = ALIGNMENT
        if static == total:
            space.linkage, space.initializer = "internal", space.value_type(ir.Undefined)
    return emit.builder.bitcast(emit.builder.gep(space, [I64(0), I64(offset)]), pointer.type)


def _report(emit: GpuEmitter, status: ir.Value, fault: ir.Value, value: ir.Value, bound: ir.Value) -> None:
    b = emit.builder
    words = {word: b.gep(status, [I64(int(word))]) for word in Status}
    with b.if_then(b.extract_value(b.cmpxchg(words[Status.FAULT], I64(0), fault, _ORDER), 1)):
        b.store(value, words[Status.VALUE])
        b.store(bound, words[Status.BOUND])


def _has_fault(emit: GpuEmitter, status: ir.Value) -> ir.Value:
    b = emit.builder
    return b.icmp_unsigned("!=", b.load(b.gep(status, [I64(int(Status.FAULT))])), I64(0))


Type = DType | Group | Pointer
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
            return (made := Pointer(dtype, "local")), lambda e: _local(e, made, count)
        case "shared", (DType() as dtype, int(offset), _, int(total)), _:
            return (made := Pointer(dtype, "shared")), lambda e: _shared(e, made, offset, total)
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
            return None, _report
        case "has_fault", (), _:
            return BOOL, _has_fault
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
        case "copy_async", (int(count),), (Pointer(space="shared") as pointer, _, *_):
            size = count * pointer.dtype.size  # a masked source may lie outside its buffer
            return None, lambda e, base, at, source, offset, mask=None: _copy_async(
                e, size, pointer.at(e, base, at), e.builder.gep(source, [offset]), mask
            )
        case "commit_copies", (), _:
            return None, lambda e: e.ptx("cp.async.commit_group;", [])
        case "wait_for_copies", (int(pending),), _:
            return None, lambda e: e.ptx(f"cp.async.wait_group {pending};", [])
        case "pack", (), (DType() as dtype, *_):
            return _WORD, lambda e, *parts: Group(dtype, len(parts)).pack(e, parts)
        case "mma", (int(rows), int(columns), int(terms), DType() as left, DType() as right), (*_, DType() as total):
            return (total,) * (rows * columns // WARP), lambda e, *args: _mma(
                e, (rows, columns, terms), left, right, args
            )
        case "load_squares", (int(count), order), (Pointer(space="shared") as pointer, _):
            return (_WORD,) * count, lambda e, *row: _load_squares(e, count, order == "transposed", pointer.at(e, *row))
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


def _mma(emit: GpuEmitter, shape: Shape, left: DType, right: DType, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """The operands are the registers of the left factor, the right factor and the sums. Integer sums wrap."""
    rows, columns, terms = shape
    total, sums = "f32" if left.is_float else "s32", rows * columns // WARP
    counts = sums, *(side * terms * left.size // 4 // WARP for side in (rows, columns)), sums
    numbers = iter(range(sum(counts)))
    registers = ", ".join("{" + ", ".join(f"${next(numbers)}" for _ in range(count)) + "}" for count in counts)
    name = f"mma.sync.aligned.m{rows}n{columns}k{terms}.row.col.{total}.{_FACTORS[left]}.{_FACTORS[right]}.{total}"
    results = emit.ptx(f"{name} {registers};", [operands[-1].type] * sums, *operands)
    return [emit.builder.extract_value(results, n) for n in range(sums)]


def _copy_async(emit: GpuEmitter, size: int, target: ir.Value, source: ir.Value, mask: ir.Value | None) -> None:
    """Only the widest copy can go past the L1 cache."""
    b, text = emit.builder, f"cp.async.{'cg' if size == ALIGNMENT else 'ca'}.shared.global [$0], [$1], {size}"
    addresses = b.trunc(b.ptrtoint(target, I64), I32), b.ptrtoint(source, I64)
    if mask is None:
        emit.ptx(f"{text};", [], *addresses)
    else:
        emit.ptx(f"{text}, $2;", [], *addresses, b.select(mask, I32(size), I32(0)))


def _load_squares(emit: GpuEmitter, count: int, transposed: bool, row: ir.Value) -> list[ir.Value]:
    b, results = emit.builder, ", ".join(f"${n}" for n in range(count))
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{{results}}}, [${count}];"
    pairs = emit.ptx(text, [I32] * count, b.trunc(b.ptrtoint(row, I64), I32))
    return [b.extract_value(pairs, n) for n in range(count)]
