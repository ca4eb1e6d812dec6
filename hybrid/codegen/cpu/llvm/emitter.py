"""Where the CPU's instructions are its own."""

from llvmlite import ir

from hybrid.codegen.llvm import elementary
from hybrid.codegen.llvm.emitter import I8, I16, I32, Emitter, call_intrinsic, lanes_of, llvm_type, several
from hybrid.ir.dtypes import DType


class CpuEmitter(Emitter):
    def elementary(self, name: str, *args: ir.Value) -> ir.Value:
        return elementary.emit(name, self.builder, args, self.features)

    def dot_product(self, name: str, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value | None:
        """`total` plus each lane's dot product, where x86 has an instruction that multiplies and adds neighbours."""
        features, lanes, b = self.features, lanes_of(first), self.builder
        if name == "dot_bytes":
            most = 16 if "avx512vnni" in features else 8 if "avxvnni" in features else 0
        else:
            most = 16 if "avx512bw" in features else 8 if "avx2" in features else 0
        if min(lanes, most) < 4:
            return None
        if lanes > most:
            halves = [range(lanes // 2), range(lanes // 2, lanes)]
            low, high = (
                self.dot_product(name, *(self.shuffle(x, half) for x in (first, second, total))) for half in halves
            )
            return self.shuffle(low, range(lanes), high)
        if name == "dot_bytes":
            operands = [b.bitcast(word, several(I8, 4 * lanes)) for word in (first, second)]
            return call_intrinsic(b, f"x86.avx512.vpdpbusd.{32 * lanes}", total.type, [total, *operands], [])
        instruction = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[lanes]
        operands = [b.bitcast(word, several(I16, 2 * lanes)) for word in (first, second)]
        return b.add(total, call_intrinsic(b, instruction, several(I32, lanes), operands, []))

    def saturated(self, value: ir.Value, target: DType) -> ir.Value | None:
        if lanes_of(value) > 1:
            return None  # on x86 LLVM takes the vector form of the intrinsic apart, lane by lane
        name, to = "fptosi.sat" if target.is_signed else "fptoui.sat", llvm_type(target)
        return call_intrinsic(self.builder, name, to, [value], [to, value.type])
