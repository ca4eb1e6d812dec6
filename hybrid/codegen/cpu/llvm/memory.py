"""Loads and stores of scalars and vectors. None reaches past the first and last elements or rows of its lanes."""

from dataclasses import dataclass

from llvmlite import ir

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.codegen.llvm.emitter import I1, I32, I64, Emitter, call_intrinsic, constant, lanes_of, llvm_type, numbers
from hybrid.ir.dtypes import BOOL, FLOAT32, DType

_LINE = 64  # bytes


def stored_type(dtype: DType, lanes: int = 1) -> ir.Type:
    return llvm_type(DType.UINT8 if dtype is BOOL else dtype, lanes)


@dataclass(frozen=True)
class Memory:
    emit: Emitter
    base: ir.Value
    dtype: DType
    constant: bool  # nothing writes it during the call, so LLVM may move and merge its loads

    def _at(self, offset: ir.Value, lanes: int = 1) -> ir.Value:
        b = self.emit.builder
        return b.bitcast(b.gep(self.base, [offset]), stored_type(self.dtype, lanes).as_pointer())

    def _from_stored(self, value: ir.Value) -> ir.Value:
        return self.emit.builder.icmp_unsigned("!=", value, constant(value.type, 0)) if self.dtype is BOOL else value

    def _to_stored(self, value: ir.Value) -> ir.Value:
        return self.emit.builder.zext(value, stored_type(BOOL, lanes_of(value))) if self.dtype is BOOL else value

    def _masked_load(self, name: str, lanes: int, pointer: ir.Value, mask: ir.Value) -> ir.Value:
        zeros = constant(stored_type(self.dtype, lanes), 0)
        args, overloads = [pointer, I32(self.dtype.size), mask, zeros], [zeros.type, pointer.type]
        return self._from_stored(call_intrinsic(self.emit.builder, f"masked.{name}", zeros.type, args, overloads))

    def _masked_store(self, name: str, data: ir.Value, pointer: ir.Value, mask: ir.Value) -> None:
        args = [data, pointer, I32(self.dtype.size), mask]
        call_intrinsic(self.emit.builder, f"masked.{name}", ir.VoidType(), args, [data.type, pointer.type])

    def _hidden(self, mask: ir.Value) -> ir.Value:
        """For AVX, LLVM 22 loads the whole of a register whose part of a mask it finds to be false, or aborts."""
        emit, lanes, width = self.emit, lanes_of(mask), 32 // self.dtype.size
        is_split = "avx" in emit.features and "avx512f" not in emit.features and width <= 8 and lanes > width
        if isinstance(mask, ir.Constant) or not is_split or lanes % width:
            return mask
        kind = ir.VectorType(ir.IntType(8 * self.dtype.size), width)
        identity = ir.InlineAsm(ir.FunctionType(kind, [kind]), "", "=x,0")
        hidden = constant(ir.VectorType(kind.element, lanes), 0)
        for start in range(0, lanes, width):
            part = emit.builder.sext(emit.shuffle(mask, range(start, start + width)), kind)
            part = emit.builder.call(identity, [part], attrs=("readnone", "nounwind"))
            order = [lanes + lane - start if 0 <= lane - start < width else lane for lane in range(lanes)]
            hidden = emit.shuffle(hidden, order, emit.shuffle(part, [lane % width for lane in range(lanes)]))
        return emit.builder.icmp_signed("<", hidden, constant(hidden.type, 0))

    def load(self, offset: ir.Value, lanes: int, mask: ir.Value | None = None) -> ir.Value:
        b, pointer = self.emit.builder, self._at(offset, lanes)
        if mask is not None:
            return self._masked_load("load", lanes, pointer, self._hidden(mask))
        value = b.load(pointer, align=self.dtype.size)
        if self.constant:
            value.set_metadata("invariant.load", b.module.add_metadata([]))
        return self._from_stored(value)

    def store(self, offset: ir.Value, value: ir.Value, mask: ir.Value | None = None) -> None:
        data, pointer = self._to_stored(value), self._at(offset, lanes_of(value))
        if mask is None:
            self.emit.builder.store(data, pointer, align=self.dtype.size)
            return
        if "avx512f" in self.emit.features and self.dtype.size < 8 and self.dtype is not FLOAT32:
            # LLVM 22 writes the whole wide element when it sees that a truncating store has only one active lane.
            mask = self.emit.opaque(mask)
        self._masked_store("store", data, pointer, mask)

    def store_first(self, count: int, offset: ir.Value, value: ir.Value) -> None:
        """In pieces, where a masked store would take a dozen cycles, as AVX2's does on AMD's processors."""
        if "avx512f" in self.emit.features:
            self.store(offset, value, numbers(I1, [lane < count for lane in range(lanes_of(value))]))
        elif count == 1:
            self.store(offset, self.emit.builder.extract_element(value, I32(0)))
        else:
            self.store(offset, self.emit.shuffle(value, range(count)))

    def store_non_temporal(self, offset: ir.Value, value: ir.Value) -> None:
        """Past the caches, if the vector covers whole lines. Other threads may not see it before a `fence`."""
        b, lanes = self.emit.builder, lanes_of(value)
        if not b.module.triple.startswith("x86") or lanes * self.dtype.size % _LINE:
            self.store(offset, value)
            return
        pointer = self._at(offset, lanes)
        is_aligned = b.icmp_unsigned("==", b.and_(b.ptrtoint(pointer, I64), I64(_LINE - 1)), I64(0))
        with b.if_else(is_aligned) as (aligned, unaligned):
            with aligned:
                # LLVM would merge two plain stores into an ordinary one.
                store = b.store(self._to_stored(value), pointer, align=_LINE)
                store.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
                b.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            with unaligned:
                self.store(offset, value)

    def store_interleaved(self, step: int, offset: ir.Value, group: ir.Value, mask: ir.Value | None = None) -> None:
        """The first lane of each vector of the group, then, `step` further on, the second of each, and so on."""
        fields = [self.emit.builder.extract_value(group, number) for number in range(group.type.count)]
        emit, count, lanes = self.emit, len(fields), lanes_of(fields[0])
        if not step == count <= SHUFFLED_STRIDE:
            self._store_columns(step, offset, fields, mask)
            return
        joined = fields + fields[-1:] * ((1 << (count - 1).bit_length()) - count)
        while len(joined) > 1:
            pairs = zip(joined[::2], joined[1::2], strict=True)
            joined = [emit.shuffle(a, range(2 * lanes_of(a)), b) for a, b in pairs]
        for start in range(0, count * lanes, lanes):
            elements = range(start, start + lanes)
            part = emit.shuffle(joined[0], [element % count * lanes + element // count for element in elements])
            active = None if mask is None else emit.shuffle(mask, [element // count for element in elements])
            self.store(emit.builder.add(offset, I64(start)), part, active)

    def prefetch(self, lanes: int, offset: ir.Value) -> None:
        """Asks for the lines of a vector. It never faults, wherever they are."""
        b = self.emit.builder
        for lane in range(0, lanes, _LINE // self.dtype.size):
            pointer = self._at(b.add(offset, I64(lane)))
            call_intrinsic(b, "prefetch", ir.VoidType(), [pointer, I32(0), I32(3), I32(1)], [pointer.type])

    def load_spaced(self, lanes: int, step: int, offset: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        """For a short step: whole vectors, and a shuffle."""
        emit, b = self.emit, self.emit.builder
        if step == 1:
            return self.load(offset, lanes, mask)
        if step == -1:
            backwards = range(lanes - 1, -1, -1)
            flipped = None if mask is None else emit.shuffle(mask, backwards)
            return emit.shuffle(self.load(b.sub(offset, I64(lanes - 1)), lanes, flipped), backwards)
        span, last = lanes << (step - 1).bit_length(), (lanes - 1) * step
        if mask is None and "avx512bw" not in emit.features:
            # A masked load would be slow, or taken apart if its elements are narrow. Two whole loads overlap instead.
            half = span // 2
            back = last + 1 - half
            first, second = self.load(offset, half), self.load(b.add(offset, I64(back)), half)
            return emit.shuffle(first, [p if p < half else p - back + half for p in range(0, last + 1, step)], second)
        if mask is None:
            wanted = numbers(I1, [position <= last for position in range(span)])
        else:
            order = [p // step if p % step == 0 and p <= last else lanes for p in range(span)]
            wanted = emit.shuffle(mask, order, constant(mask.type, 0))
        return emit.shuffle(self.load(offset, span, wanted), range(0, last + 1, step))

    def load_field(self, lanes: int, step: int, field: int, offset: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        """One element of each lane's row. The rows are read whole, so that all their fields share that load."""
        length, rows = abs(step), list(range(lanes))[:: 1 if step > 0 else -1]
        start = self.emit.builder.add(offset, I64(min(0, (lanes - 1) * step) - field))
        wanted = None if mask is None else self.emit.shuffle(mask, [row for row in rows for _ in range(length)])
        return self.emit.shuffle(self.load(start, lanes * length, wanted), [row * length + field for row in rows])

    def load_words(self, lanes: int, offset: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        """Neighbouring elements, read as int32."""
        each = 4 // self.dtype.size
        elements = None if mask is None else self.emit.shuffle(mask, [at // each for at in range(lanes * each)])
        return self.emit.builder.bitcast(self.load(offset, lanes * each, elements), llvm_type(DType.INT32, lanes))

    def _lane(self, offset: ir.Value, step: ir.Value, lane: int) -> ir.Value:
        return self.emit.builder.add(offset, self.emit.builder.mul(step, I64(lane)))

    # One element at a time, which on most processors beats their own gather and scatter.
    def load_strided(self, lanes: int, offset: ir.Value, step: ir.Value) -> ir.Value:
        vector = constant(llvm_type(self.dtype, lanes), 0)
        for lane in range(lanes):
            vector = self.emit.builder.insert_element(vector, self.load(self._lane(offset, step, lane), 1), I32(lane))
        return vector

    def store_strided(self, offset: ir.Value, value: ir.Value, step: ir.Value) -> None:
        for lane in range(lanes_of(value)):
            self.store(self._lane(offset, step, lane), self.emit.builder.extract_element(value, I32(lane)))

    def _pointers(self, offsets: ir.Value) -> ir.Value:
        pointers = self.emit.builder.gep(self.base, [offsets], source_etype=stored_type(self.dtype))
        pointers.type = ir.VectorType(self.base.type, lanes_of(offsets))  # llvmlite takes it for a scalar
        return pointers

    def gather(self, offsets: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        active = mask or constant(llvm_type(BOOL, lanes_of(offsets)), 1)
        return self._masked_load("gather", lanes_of(offsets), self._pointers(offsets), active)

    def scatter(self, offsets: ir.Value, value: ir.Value, mask: ir.Value | None = None) -> None:
        active = mask or constant(llvm_type(BOOL, lanes_of(offsets)), 1)
        self._masked_store("scatter", self._to_stored(value), self._pointers(offsets), active)

    def load_columns(self, lanes: int, count: int, offset: ir.Value, step: ir.Value) -> list[ir.Value]:
        """The first `count` columns of `lanes` rows that are `step` apart."""
        rows = [self.load(self._lane(offset, step, lane), count) for lane in range(lanes)]
        while len(rows) > count:
            pairs = [(rows[at], rows[at + count]) for at in range(len(rows)) if not at // count % 2]
            rows = [self.emit.shuffle(a, range(2 * lanes_of(a)), b) for a, b in pairs]
        return transposed(self.emit, rows)

    def _store_columns(self, step: int, offset: ir.Value, columns: list[ir.Value], mask: ir.Value | None) -> None:
        """Each lane has a short row, `step` after that of the lane before."""
        emit, count, lanes = self.emit, len(columns), lanes_of(columns[0])
        side = 1 << (count - 1).bit_length()
        width = max(side, min(lanes, _LINE // self.dtype.size))  # so that no shuffle reaches across registers
        in_row = numbers(I1, [element < count for element in range(side)])
        for first in range(0, lanes, width):
            order = [min(lane, lanes - 1) for lane in range(first, first + width)]
            squares = transposed(emit, [emit.shuffle(columns[min(at, count - 1)], order) for at in range(side)])
            for lane in range(first, min(first + width, lanes)):
                at, start = self._lane(offset, I64(step), lane), (lane - first) // side * side
                if mask is not None:
                    active = emit.builder.and_(in_row, emit.shuffle(mask, [lane] * side))
                    self.store(at, emit.shuffle(squares[lane % side], range(start, start + side)), active)
                else:
                    self.store(at, emit.shuffle(squares[lane % side], range(start, start + count)))


def transposed(emit: Emitter, rows: list[ir.Value]) -> list[ir.Value]:
    """Transposes each square that the rows make side by side, by exchanging ever smaller blocks across its diagonal."""
    rows, lanes = list(rows), lanes_of(rows[0])
    size = len(rows) // 2
    while size:
        upper = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        lower = [lanes + lane if lane & size else lane + size for lane in range(lanes)]
        for top in (row for row in range(len(rows)) if not row & size):
            a, b = rows[top], rows[top + size]
            rows[top], rows[top + size] = emit.shuffle(a, upper, b), emit.shuffle(a, lower, b)
        size //= 2
    return rows
