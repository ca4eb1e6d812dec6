"""Pointers, and what is done through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from hybrid.codegen.cuda.abi import ALIGNMENT, Status
from hybrid.codegen.cuda.nvvm.emitter import GpuEmitter, operate
from hybrid.codegen.llvm.emitter import I8, I32, I64, lanes_of, llvm_type, several
from hybrid.ir.dtypes import BOOL, DType

_ADDRESS_SPACES = {"local": 0, "input": 1, "global": 1, "shared": 3}
_ORDER = "monotonic"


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
        if dtype.is_float and op == "add":
            emit.ptx(f"red.{self.space}.add.f{8 * dtype.size} [$0], $1;", [], b.ptrtoint(pointer, I64), value)
        elif dtype.is_integer and dtype.size >= 4 and op != "mul":
            unsigned = instruction in ("min", "max") and not dtype.is_signed
            b.atomic_rmw("u" * unsigned + instruction, pointer, value, _ORDER)
        else:
            self._swap_until_done(emit, op, b.ptrtoint(pointer, I64), value)

    def _swap_until_done(self, emit: GpuEmitter, op: str, address: ir.Value, value: ir.Value) -> None:
        """Compare-and-swap, on the aligned word that holds the element."""
        b, bits, one = emit.builder, ir.IntType(8 * self.dtype.size), Group(self.dtype, 1)
        word = I64 if bits == I64 else I32
        within = b.and_(address, I64(word.width // 8 - 1 if bits != word else 0))
        pointer, shift = b.inttoptr(b.sub(address, within), self.type_to(word)), b.shl(b.trunc(within, word), word(3))
        others = b.not_(b.shl(b.zext(bits(-1), word), shift))
        first, before = b.load(pointer), b.block
        again, done = b.append_basic_block("swap"), b.append_basic_block("swap.end")
        b.branch(again)
        b.position_at_end(again)
        expected = b.phi(word)
        old = one.unpack(emit, b.bitcast(b.trunc(b.lshr(expected, shift), bits), self.element))[0]
        new = b.bitcast(one.pack(emit, [operate(emit, op, self.dtype, old, value)]), bits)
        outcome = b.cmpxchg(pointer, expected, b.or_(b.and_(expected, others), b.shl(b.zext(new, word), shift)), _ORDER)
        expected.add_incoming(first, before)
        expected.add_incoming(b.extract_value(outcome, 0), b.block)
        b.cbranch(b.extract_value(outcome, 1), done, again)
        b.position_at_end(done)


def local(emit: GpuEmitter, pointer: Pointer, count: int) -> ir.Value:
    with emit.builder.goto_entry_block():
        space = emit.builder.alloca(ir.ArrayType(pointer.element, max(count, 1)))
    return emit.builder.bitcast(space, pointer.type)


def shared(emit: GpuEmitter, pointer: Pointer, offset: int, total: int) -> ir.Value:
    module = emit.builder.module
    if (space := module.globals.get("shared_memory")) is None:
        space = ir.GlobalVariable(module, ir.ArrayType(I8, total), "shared_memory", _ADDRESS_SPACES["shared"])
        space.linkage, space.align, space.initializer = "internal", ALIGNMENT, space.value_type(ir.Undefined)
    return emit.builder.bitcast(emit.builder.gep(space, [I64(0), I64(offset)]), pointer.type)


def report(emit: GpuEmitter, status: ir.Value, fault: ir.Value, value: ir.Value, bound: ir.Value) -> None:
    b = emit.builder
    words = {word: b.gep(status, [I64(int(word))]) for word in Status}
    with b.if_then(b.extract_value(b.cmpxchg(words[Status.FAULT], I64(0), fault, _ORDER), 1)):
        b.store(value, words[Status.VALUE])
        b.store(bound, words[Status.BOUND])


def has_fault(emit: GpuEmitter, status: ir.Value) -> ir.Value:
    b = emit.builder
    return b.icmp_unsigned("!=", b.load(b.gep(status, [I64(int(Status.FAULT))])), I64(0))
